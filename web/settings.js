// Winnow's page in ComfyUI's Settings. The ids are permanent: users' settings files hold them, and the server reads one.

import { toast } from "./comfyui.js";
import { checkAliases, Refusal } from "./server.js";

export const ON_OPEN = "Winnow.Migration.OnOpen";
export const ALIASES = "Winnow.Migration.Aliases";
/** By the name of the widget that each one sets. */
export const NEW_NODE = {
  sparsity: "Winnow.NewNodes.Sparsity",
  precision: "Winnow.NewNodes.Precision",
  quality: "Winnow.NewNodes.Quality",
};

const TYPING_PAUSE_MS = 1000;

let typing;
let shownProblem = null;
let dismissProblem;

/** Shows each problem once, in place of the last. With null, it only takes that away. */
export function showAliasProblem(problem) {
  if (problem === shownProblem) return;
  shownProblem = problem;
  dismissProblem?.();
  dismissProblem = problem ? toast("warn", "Winnow ignores your aliases", problem) : undefined;
}

function aliasesChanged(text, previous) {
  if (previous === undefined) return; // the page is loading
  clearTimeout(typing); // the field reports every key
  typing = setTimeout(async () => {
    try {
      await checkAliases(text);
      showAliasProblem(null);
    } catch (error) {
      showAliasProblem(error instanceof Refusal ? error.message : null);
    }
  }, TYPING_PAUSE_MS);
}

const PAGE = [
  {
    id: NEW_NODE.sparsity,
    category: ["Winnow", "New nodes", "Sparsity"],
    name: "Sparsity",
    tooltip: "For Winnow Attention nodes that you add. Loaded, pasted and cloned nodes keep their own values.",
    type: "boolean",
    defaultValue: true,
  },
  {
    id: NEW_NODE.precision,
    category: ["Winnow", "New nodes", "Precision"],
    name: "Precision",
    tooltip: "auto picks an 8-bit mode that suits your GPU. fp8 needs an RTX 40 or newer. 16-bit is the most exact.",
    type: "combo",
    options: ["auto", "fp8", "int8", "16-bit"],
    defaultValue: "auto",
  },
  {
    id: NEW_NODE.quality,
    category: ["Winnow", "New nodes", "Quality"],
    name: "Quality",
    tooltip: "draft is the fastest, and high the closest to the clip without Winnow. custom is set on the node.",
    type: "combo",
    options: ["balanced", "draft", "high", "custom"],
    defaultValue: "balanced",
  },
  {
    id: ON_OPEN,
    category: ["Winnow", "Old workflows", "OnOpen"],
    name: "Convert missing attention nodes on opening",
    tooltip: "For attention nodes of packs that are not installed. An installed node is converted only if you agree.",
    type: "combo",
    options: ["ask", "always", "never"],
    defaultValue: "ask",
  },
  {
    id: ALIASES,
    category: ["Winnow", "Old workflows", "Aliases"],
    name: "Aliases for renamed or forked nodes",
    tooltip: "Pairs of a node's id and the known id to treat it as, with commas between the pairs.",
    type: "text",
    attrs: { placeholder: "MyFork = PathchSageAttentionKJ", spellcheck: false, style: "width: 22rem" },
    defaultValue: "",
    onChange: aliasesChanged,
  },
];

// The panel lists a group's settings by falling sortOrder.
export const SETTINGS = PAGE.map((entry, index) => ({ ...entry, sortOrder: PAGE.length - index }));

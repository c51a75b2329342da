// Opens an API-format file without losing its old attention nodes.
//
// The frontend drops the nodes of such a file that are not installed, or their outputs. So a placeholder type stands
// in for each while the file loads, and the result is then opened as an ordinary workflow with missing nodes.

import { widgetOf } from "../comfyui.js";
import { KEPT_VALUES } from "./kept_values.js";
import { isInstalled, mayBeAttention } from "./saved_workflow.js";

const ID_WIDGET = "id in the file";

const linksOf = (entry) => Object.entries(entry.inputs ?? {}).filter(([, value]) => Array.isArray(value));
const valuesOf = (entry) => Object.entries(entry.inputs ?? {}).filter(([, value]) => !Array.isArray(value));

/** An alias may be given later, to any node that patches or loads a model. */
const mayBeConverted = ({ class_type: type, inputs }) =>
  mayBeAttention(type) || ["model", "model_name", "ckpt_name"].some((name) => name in (inputs ?? {}));

/** `created` gets each node of the type, with its entry in `prompt`. */
function placeholderType(type, prompt, created) {
  const links = Object.values(prompt).flatMap(linksOf);
  const slots = links.filter(([, [id]]) => prompt[id]?.class_type === type).map(([, [, slot]]) => slot);
  const entries = Object.values(prompt).filter((entry) => entry.class_type === type);
  const inputs = new Set(entries.flatMap(linksOf).map(([name]) => name));

  return class extends window.LiteGraph.LGraphNode {
    static title = type;

    constructor(title) {
      super(title);
      for (const name of inputs) this.addInput(name, "*");
      for (let slot = 0; slot <= Math.min(Math.max(0, ...slots), 100); slot++) this.addOutput(`output ${slot + 1}`, "*");
      // The loader renumbers nodes, so each learns through a widget which entry it stands for.
      this.addWidget("text", ID_WIDGET, "", (id) => {
        this.properties[KEPT_VALUES] = Object.fromEntries(valuesOf(prompt[id]));
        created.set(this, prompt[id]);
      });
    }

    /** As frontend 1.62 saves a missing node's values, and reads them to put ComfyUI's replacement in its place. */
    onSerialize(data) {
      data.widgets_values_named = { ...this.properties[KEPT_VALUES] };
    }
  };
}

/** The loader rounds a primitive's number to the widget's step, which would turn a ratio of 0.875 into 0.9. */
function undoRounding(node, entry, prompt) {
  for (const [name, [id]] of linksOf(entry)) {
    const origin = node.getInputNode(node.findInputSlot(name));
    const value = prompt[id]?.inputs?.value;
    if (origin && widgetOf(origin, "value") && typeof value === "number") widgetOf(origin, "value").value = value;
  }
}

/** Calls `load` with the prompt to open. Returns its result, and whether any placeholder was needed. */
export async function withPlaceholders(prompt, load) {
  const missing = Object.values(prompt).filter((entry) => entry.class_type && !isInstalled(entry.class_type));
  const types = new Set(missing.filter(mayBeConverted).map((entry) => entry.class_type));
  const old = Object.entries(prompt).filter(([, entry]) => types.has(entry.class_type));
  const marked = old.map(([id, entry]) => [id, { ...entry, inputs: { ...entry.inputs, [ID_WIDGET]: id } }]);
  const created = new Map();
  for (const type of types) window.LiteGraph.registerNodeType(type, placeholderType(type, prompt, created));
  try {
    const result = await load({ ...prompt, ...Object.fromEntries(marked) });
    for (const [node, entry] of created) undoRounding(node, entry, prompt);
    return { result, placeholders: created.size > 0 };
  } finally {
    for (const type of types) window.LiteGraph.unregisterNodeType(type);
  }
}

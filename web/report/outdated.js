// Tells when a result is no longer that of the Winnow Attention nodes on the canvas.

import { app } from "../comfyui.js";
import { controlOf, findNodes } from "../nodes/graph_nodes.js";

/** The Parameters panel and Nodes 2.0 announce an edit only at the next click, so what depends on one must look. */
export const POLL_MS = 250;

const CHANGED = "This is from before Winnow Attention was changed. Run again to see the change.";

/** `ran` has the inputs of the nodes in the prompt, by id. A linked input is a list there, and cannot be compared. */
function hasChanged(ran) {
  const active = findNodes(["WinnowAttention"]).filter(({ node, hosts }) => [...hosts, node].every(({ mode }) => !mode));
  const differs = (use, [name, value]) => !Array.isArray(value) && (controlOf(use, name).widget?.value ?? value) !== value;
  const hasOtherInputs = (use) => !ran[use.key] || Object.entries(ran[use.key]).some((input) => differs(use, input));
  return active.length !== Object.keys(ran).length || active.some(hasOtherInputs);
}

export function markIfChanged(panel) {
  const applies = panel.inputs && !panel.outdated && panel.workflow === app.rootGraph.id;
  return applies && hasChanged(panel.inputs) ? { ...panel, outdated: CHANGED } : panel;
}

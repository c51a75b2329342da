// Puts first what a new user needs first: the demo among Winnow's templates, and Winnow Attention among its nodes.

import { api } from "./comfyui.js";

/** ComfyUI lists a pack's templates in the file system's order. */
export function sortTemplates() {
  const fetchTemplates = api.getWorkflowTemplates;
  api.getWorkflowTemplates = async function (...args) {
    const packs = await fetchTemplates.apply(this, args);
    for (const names of Object.values(packs)) if (names.includes("winnow_demo")) names.sort();
    return packs;
  };
}

/** Among equal matches the search prefers the shortest name, so for "winnow" this node would come last. */
export function rankAttentionFirst(definitions) {
  const index = definitions.findIndex(({ name }) => name === "WinnowAttention");
  if (index < 0) return;
  const postProcessSearchScores = ([match, position, , closeness]) => [match, 0, position, 0, closeness];
  definitions[index] = { ...definitions[index], postProcessSearchScores };
}

// Puts first what a new user needs first: the demo among the templates, a template's note, and Winnow Attention.

import { api, app } from "./comfyui.js";

/** ComfyUI lists a pack's templates in the file system's order. */
export function sortTemplates() {
  const fetchTemplates = api.getWorkflowTemplates;
  api.getWorkflowTemplates = async function (...args) {
    const packs = await fetchTemplates.apply(this, args);
    for (const names of Object.values(packs)) if (names.includes("winnow_demo")) names.sort();
    return packs;
  };
}

/** The frontend zooms out until a whole template fits, where no text can be read. Ours open on their note. */
export function keepTemplatesReadable() {
  const { loadGraphData } = app;
  app.loadGraphData = async function (...args) {
    const [workflow, , , , options] = args;
    const isOurs = options?.openSource === "template" && workflow?.nodes?.some(({ type }) => type === "WinnowAttention");
    const view = isOurs && structuredClone(workflow.extra?.ds);
    const result = await loadGraphData.apply(this, args);
    if (view) {
      Object.assign(app.canvas.ds, view);
      app.canvas.setDirty(true, true);
    }
    return result;
  };
}

/** Among equal matches the search prefers the shortest name, so for "winnow" this node would come last. */
export function rankAttentionFirst(definitions) {
  const index = definitions.findIndex(({ name }) => name === "WinnowAttention");
  if (index < 0) return;
  const postProcessSearchScores = ([match, position, , closeness]) => [match, 0, position, 0, closeness];
  definitions[index] = { ...definitions[index], postProcessSearchScores };
}

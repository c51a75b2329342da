// Lists Winnow's templates by name, which puts the demo first. ComfyUI lists them in the file system's order.

import { api } from "./comfyui.js";

export function sortTemplates() {
  const fetchTemplates = api.getWorkflowTemplates;
  api.getWorkflowTemplates = async function (...args) {
    const packs = await fetchTemplates.apply(this, args);
    for (const names of Object.values(packs)) if (names.includes("winnow_demo")) names.sort();
    return packs;
  };
}

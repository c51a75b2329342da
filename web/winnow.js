// Registers Winnow with the frontend. ComfyUI imports every script under this folder, and only this one acts on import.

import { app } from "./comfyui.js";
import { convertEverything } from "./conversion/convert.js";
import { openingHooks, watchOpenings } from "./conversion/opening.js";
import { greyIgnoredInputs } from "./nodes/ignored_inputs.js";
import { applyPreferences } from "./nodes/new_nodes.js";
import { SETTINGS } from "./settings.js";
import { sidebarTab } from "./sidebar/tab.js";
import { sortTemplates } from "./templates.js";

const CONVERT = "Winnow.ConvertAttentionNodes";

app.registerExtension({
  name: "Winnow",
  settings: SETTINGS,
  commands: [
    { id: CONVERT, label: "Convert Attention Nodes to Winnow", icon: "pi pi-sync", function: convertEverything },
  ],
  menuCommands: [{ path: ["Edit"], commands: [CONVERT] }],

  init: sortTemplates,

  setup() {
    watchOpenings();
    app.extensionManager.registerSidebarTab(sidebarTab());
  },

  nodeCreated(node) {
    if (node.comfyClass !== "WinnowAttention") return;
    applyPreferences(node);
    greyIgnoredInputs(node);
  },

  ...openingHooks,
});

// Registers Winnow with the frontend. ComfyUI imports every script in this folder, and only this one acts on import.

import { convertEverything } from "./convert.js";
import { app } from "./host.js";
import { greyIgnoredInputs } from "./ignored_inputs.js";
import { applyPreferences } from "./new_nodes.js";
import { afterConfigureGraph, beforeConfigureGraph, watchOpenings } from "./opening.js";
import { SETTINGS } from "./settings.js";
import { sidebarTab } from "./sidebar.js";

const CONVERT = "Winnow.ConvertAttentionNodes";

app.registerExtension({
  name: "Winnow",
  settings: SETTINGS,
  commands: [
    { id: CONVERT, label: "Convert Attention Nodes to Winnow", icon: "pi pi-sync", function: convertEverything },
  ],
  menuCommands: [{ path: ["Edit"], commands: [CONVERT] }],

  setup() {
    watchOpenings();
    app.extensionManager.registerSidebarTab(sidebarTab());
  },

  nodeCreated(node) {
    if (node.comfyClass !== "WinnowAttention") return;
    applyPreferences(node);
    greyIgnoredInputs(node);
  },

  beforeConfigureGraph,
  afterConfigureGraph,
});

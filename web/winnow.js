// Registers Winnow with the frontend. ComfyUI imports every script under this folder, and only this one acts on import.

import { app } from "./comfyui.js";
import { convertEverything } from "./conversion/convert.js";
import { loaded, openingHooks, watchOpenings } from "./conversion/opening.js";
import { keepTemplatesReadable, rankAttentionFirst, sortTemplates } from "./finding.js";
import { greyIgnoredInputs } from "./nodes/ignored_inputs.js";
import { applyPreferences } from "./nodes/new_nodes.js";
import { addPanel, followPanels } from "./nodes/panels.js";
import { followReports, refreshReport } from "./report/latest.js";
import { SETTINGS } from "./settings.js";
import { element } from "./sidebar/dom.js";
import { watchPrecisions } from "./sidebar/nodes.js";
import { sidebarTab } from "./sidebar/tab.js";

const CONVERT = "Winnow.ConvertAttentionNodes";

app.registerExtension({
  name: "Winnow",
  settings: SETTINGS,
  commands: [
    { id: CONVERT, label: "Convert Attention Nodes to Winnow", icon: "pi pi-sync", function: convertEverything },
  ],
  menuCommands: [{ path: ["Edit"], commands: [CONVERT] }],

  init: sortTemplates,
  beforeRegisterVueAppNodeDefs: rankAttentionFirst,

  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("winnow.css", import.meta.url) }));
    watchOpenings();
    keepTemplatesReadable();
    app.extensionManager.registerSidebarTab(sidebarTab());
    followReports();
    followPanels();
    loaded.addEventListener("workflow", refreshReport);
    loaded.addEventListener("workflow", watchPrecisions);
  },

  nodeCreated(node) {
    addPanel(node);
    if (node.comfyClass !== "WinnowAttention") return;
    applyPreferences(node);
    greyIgnoredInputs(node);
  },

  ...openingHooks,
});

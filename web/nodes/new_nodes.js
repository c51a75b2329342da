// Gives a node that the user adds the values chosen in Settings. What a workflow computes never depends on them.

import { setting, widgetOf } from "../comfyui.js";
import { NEW_NODE } from "../settings.js";

let suspended = 0;

/** For `build`, which makes saved nodes without configuring them, as the loader of API-format files does. */
export async function withoutPreferences(build) {
  suspended += 1;
  try {
    return await build();
  } finally {
    suspended -= 1;
  }
}

export function applyPreferences(node) {
  if (suspended) return;
  const defaults = new Map();
  for (const [name, id] of Object.entries(NEW_NODE)) {
    const widget = widgetOf(node, name);
    const value = setting(id);
    if (!(widget.options.values ?? [true, false]).includes(value)) continue;
    defaults.set(widget, widget.value);
    widget.value = value;
  }

  // A loaded, pasted or cloned node is created like a new one, then configured. Its save may lack some values.
  const configure = node.configure;
  node.configure = function (...args) {
    for (const [widget, value] of defaults) widget.value = value;
    defaults.clear();
    return configure.apply(this, args);
  };
}

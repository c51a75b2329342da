// Gives a node that the user adds the values chosen in Settings. What a workflow computes never depends on them.

import { setting, widgetOf } from "../comfyui.js";
import { NEW_NODE } from "../settings.js";

let suspended = false;

/** For `build`, which makes saved nodes without configuring them, as the loader of API-format files does. */
export function withoutPreferences(build) {
  suspended = true;
  try {
    return build();
  } finally {
    suspended = false;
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

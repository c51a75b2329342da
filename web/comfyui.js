// The frontend's objects, and short ways to its services.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

export { api, app };

export const setting = (id) => app.extensionManager.setting.get(id);

/** The undo history of the workflow in front. There is none until the page has loaded its first. */
export const changeTracker = () => app.extensionManager.workflow.activeWorkflow?.changeTracker;

export const widgetOf = (node, name) => node.widgets?.find((widget) => widget.name === name);

/** Calls `listener` after `object[method]`, and keeps what other extensions have put there. */
export function after(object, method, listener) {
  const original = object[method];
  object[method] = function (...args) {
    const result = original?.apply(this, args);
    listener(...args);
    return result;
  };
}

const TOAST_MS = 15000;
let toastCount = 0;

/** Returns a function that takes the toast away early. */
export function toast(severity, summary, detail) {
  const toasts = app.extensionManager.toast;
  if (toasts.dismiss) {
    const id = toasts[severity === "warn" ? "warning" : severity](summary, { description: detail, duration: TOAST_MS });
    return () => toasts.dismiss(id);
  }
  const message = { id: `winnow-${++toastCount}`, severity, summary, detail, life: TOAST_MS }; // older frontends
  toasts.add(message);
  return () => toasts.remove?.(message);
}

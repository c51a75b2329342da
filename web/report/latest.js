// The report of the latest prompt that had to do with Winnow, kept up to date for the sidebar and the nodes.

import { api } from "../comfyui.js";
import { latestReport } from "../server.js";

/** Sends a "change" event whose `detail` is `{ report }` or `{ error }`. */
export const latest = new EventTarget();

let requests = 0;
let announced;

async function refresh() {
  const request = ++requests;
  const detail = await latestReport().then(
    (report) => ({ report }),
    ({ message }) => ({ error: message }),
  );
  const text = JSON.stringify(detail);
  if (request !== requests || text === announced) return; // drawing it again would close what the user has unfolded
  announced = text;
  latest.dispatchEvent(new CustomEvent("change", { detail }));
}

export function followReports() {
  // Unlike execution_success, this comes once the prompt is in ComfyUI's history, and also for other clients' prompts.
  api.addEventListener("status", ({ detail }) => detail && refresh());
  refresh();
}

// The report of the latest prompt that had to do with Winnow, kept up to date for the sidebar and the nodes.

import { api, app, toast } from "../comfyui.js";
import { latestReport } from "../server.js";

/** Sends a "change" event whose `detail` is `{ workflow, report }` or `{ error }`. */
export const latest = new EventTarget();

let requests = 0;
let announced;
/** The prompt that this page last queued, until the mistakes in its inputs have been shown. */
let ownPrompt;

/** They are in the report too, but the workflow may have no Winnow Report, and the sidebar may be closed. */
function showMistakes({ prompt_id, mistakes }) {
  if (prompt_id !== ownPrompt || !mistakes?.length) return;
  ownPrompt = undefined;
  toast("warn", "Check Winnow Attention", mistakes.join(" "));
}

export async function refreshReport() {
  const request = ++requests;
  const workflow = app.rootGraph.id;
  const detail = await latestReport(workflow).then(
    (report) => ({ workflow, report }),
    ({ message }) => ({ error: message }),
  );
  const text = JSON.stringify(detail);
  if (request !== requests || text === announced) return;
  announced = text;
  if (detail.report) showMistakes(detail.report);
  latest.dispatchEvent(new CustomEvent("change", { detail }));
}

export function followReports() {
  api.addEventListener("execution_start", ({ detail }) => (ownPrompt = detail.prompt_id));
  api.addEventListener("executed", ({ detail }) => detail?.output?.winnow && refreshReport());
  // Unlike execution_success, this comes once the prompt is in ComfyUI's history, and also for other clients' prompts.
  api.addEventListener("status", ({ detail }) => detail && refreshReport());
  refreshReport();
}

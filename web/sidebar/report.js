// The sidebar's report of the latest prompt that had to do with Winnow.

import { app } from "../comfyui.js";
import { latest } from "../report/latest.js";
import { markIfChanged } from "../report/outdated.js";
import { panelView, timeOf } from "../report/view.js";
import { element, hint, section, warning } from "./dom.js";

/** By a workflow's id, which is all that the server knows of it. A name outlasts its tab. */
const names = new Map();

function caption({ workflow, time }) {
  const { activeWorkflow, openWorkflows } = app.extensionManager.workflow;
  const open = [activeWorkflow, ...openWorkflows].find((one) => workflow && one?.activeState?.id === workflow);
  if (open) names.set(workflow, open.filename);
  return `${names.get(workflow) ?? (workflow ? "Another workflow" : "A prompt from the API")} · ${timeOf(time)}`;
}

export function reportSection() {
  const content = element("div", { class: "winnow-stack" });
  let fetched = {};
  let shown;

  function refresh() {
    const { report, error } = fetched;
    const panel = report?.time ? markIfChanged({ ...report, nodes: null }) : null;
    const text = JSON.stringify([panel, panel && caption(panel), error]);
    if (text === shown) return; // drawing it again would close what the user has unfolded
    shown = text;
    if (error) content.replaceChildren(warning(`The report could not be fetched: ${error}`));
    else content.replaceChildren(panel ? panelView(panel, caption) : hint("Nothing has run with Winnow yet."));
  }

  latest.addEventListener("change", ({ detail }) => {
    fetched = detail;
    refresh();
  });
  return { element: section("Last report", content), refresh };
}

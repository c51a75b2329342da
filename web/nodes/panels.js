// The panel on Winnow Report, Compare and Capture. It is no input: it is neither saved nor queued.

import { app } from "../comfyui.js";
import { latest } from "../report/latest.js";
import { markIfChanged, POLL_MS } from "../report/outdated.js";
import { panelView } from "../report/view.js";
import { element, hint } from "../sidebar/dom.js";
import { findNodes } from "./graph_nodes.js";

const KINDS = {
  WinnowReport: { size: [420, 620], empty: "After a run: how much sooner it finished, how close it is, what to try." },
  WinnowCompare: { size: [420, 620], empty: "After a run: both clips, how close they are, and each quality so far." },
  WinnowCapture: { size: [320, 330], empty: "After a run: what was saved, and the command that measures it." },
};
const MIN_HEIGHT = 140;

/** For each node, its panel's element and the JSON text that this shows. */
const panels = new WeakMap();
/** The server's panels, by workflow and node. A node's own output cannot know what the rest of its run measured. */
const byWorkflow = new Map();

function show(node, panel) {
  const shown = panels.get(node);
  const text = JSON.stringify(panel);
  if (!shown || shown.text === text) return;
  shown.text = text;
  shown.content.replaceChildren(panel ? panelView(panel) : hint(KINDS[node.comfyClass].empty));
}

function showPanels() {
  const known = byWorkflow.get(app.rootGraph.id) ?? {};
  const found = new Map(); // a subgraph that is used twice has one node for both uses
  for (const { node, key } of findNodes(Object.keys(KINDS))) found.set(node, known[key] ?? found.get(node));
  for (const [node, panel] of found) show(node, panel ? markIfChanged(panel) : null);
}

export function followPanels() {
  latest.addEventListener("change", ({ detail: { workflow, report } }) => {
    if (report) byWorkflow.set(workflow, report.nodes);
    showPanels();
  });
  setInterval(showPanels, POLL_MS); // also for the nodes that Undo and a change of tab make anew
}

export function addPanel(node) {
  const kind = KINDS[node.comfyClass];
  if (!kind) return;
  const content = element("div", { class: "winnow winnow-scroll", tabindex: 0, "data-capture-wheel": true });
  const frame = element("div", { class: "winnow-frame" }, content);
  const options = { serialize: false, hideInPanel: true, getMinHeight: () => MIN_HEIGHT };
  node.addDOMWidget("panel", "winnow", frame, options).serialize = false;
  node.setSize(kind.size); // a saved size replaces it
  panels.set(node, { content });
  show(node, null);
}

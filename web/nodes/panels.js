// The panel on Winnow Report, Compare and Capture. It is no input: it is neither saved nor queued.

import { after, app } from "../comfyui.js";
import { latest } from "../report/latest.js";
import { panelView } from "../report/view.js";
import { element, hint } from "../sidebar/dom.js";
import { findNodes } from "./graph_nodes.js";

const KINDS = {
  WinnowReport: { size: [420, 620], empty: "After a run: how much sooner it finished, how close it is, what to try." },
  WinnowCompare: { size: [420, 500], empty: "After a run: the two clips beside their difference, and how close they are." },
  WinnowCapture: { size: [320, 330], empty: "After a run: what was saved, and the command that measures it." },
};
const MIN_HEIGHT = 140;

/** For each node, its panel's element and the JSON text that this shows. */
const panels = new WeakMap();
/**
 * By workflow and node, what no output can carry: Capture runs before the sampler that it saves from, and Report never
 * runs after a cancelled one.
 */
const afterwards = new Map();

const outputsKey = (node) => (node.graph.isRootGraph ? node.id : `${node.graph.id}:${node.id}`);

function show(node, text) {
  const panel = panels.get(node);
  if (!panel || panel.text === text) return;
  panel.text = text;
  panel.content.replaceChildren(text ? panelView(JSON.parse(text)) : hint(KINDS[node.comfyClass].empty));
}

/** The frontend keeps each tab's outputs through undo and changes of tab, but makes the nodes anew. */
export function showPanels() {
  for (const { node, key } of findNodes(Object.keys(KINDS))) {
    const outputs = app.nodeOutputs[outputsKey(node)];
    const later = afterwards.get(app.rootGraph.id)?.[key];
    show(node, later ? JSON.stringify(later) : (outputs?.winnow?.[0] ?? null));
  }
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
  after(node, "onExecuted", (outputs) => outputs?.winnow && show(node, outputs.winnow[0]));
}

/** Newer frontends drop a cached output that arrives before they know its prompt. */
function restoreOutputs(texts) {
  for (const { node, key } of findNodes(Object.keys(KINDS))) {
    const outputs = app.nodeOutputs[outputsKey(node)];
    if (texts[key]) app.nodeOutputs[outputsKey(node)] = { ...outputs, winnow: [texts[key]] };
  }
}

latest.addEventListener("change", ({ detail: { report } }) => {
  if (!report?.workflow) return;
  afterwards.set(report.workflow, report.nodes);
  if (report.workflow === app.rootGraph.id) restoreOutputs(report.outputs);
  showPanels();
});

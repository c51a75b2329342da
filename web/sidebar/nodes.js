// The sidebar's list of Winnow Attention nodes, with their switches.

import { app } from "../comfyui.js";
import { controlOf, findNodes, setControl, showOnCanvas } from "../nodes/graph_nodes.js";
import { element, hint, section } from "./dom.js";

const IDLE_MODES = { 2: "muted", 4: "bypassed" };
const FP8 = { label: "FP8", name: "precision", on: "fp8", off: "auto" };
const SWITCHES = [{ label: "Sparsity", name: "sparsity", on: true, off: false }, FP8];

/** By id: the graph moves a node to the end of its list when it is clicked. */
const attentionNodes = () =>
  findNodes(["WinnowAttention"]).sort((a, b) => a.key.localeCompare(b.key, "en", { numeric: true }));

/** The precision that each node had when last seen. Undo makes the nodes anew, so it is not taken for an edit. */
const lastSeen = new WeakMap();
/** The precision that fp8 replaced, by the place of the node that holds the widget. */
const replaced = new Map();
const placeOf = ({ owner, widget }) => [app.rootGraph.id, owner.graph.id, owner.id, widget.name].join(" ");

/** fp8 can be chosen anywhere, also while the sidebar is closed. */
export function watchPrecisions() {
  for (const use of attentionNodes()) {
    const control = controlOf(use, FP8.name);
    if (!control.widget) continue;
    const { owner, widget } = control;
    const seen = lastSeen.get(owner) ?? {};
    const before = seen[widget.name] ?? FP8.on;
    if (widget.value === FP8.on && before !== FP8.on) replaced.set(placeOf(control), before);
    lastSeen.set(owner, { ...seen, [widget.name]: widget.value });
  }
}

function describeSwitch(use, kind) {
  const { widget, owner, source } = controlOf(use, kind.name);
  if (!widget) return { kind, linked: true, note: `set by ${source?.title ?? "a link"}` };
  const value = typeof widget.value === "string" ? widget.value : null;
  const note = [value, owner === use.node ? null : `on ${owner.title}`].filter(Boolean).join(", ");
  return { kind, checked: widget.value === kind.on, note };
}

function describe(use) {
  const { node, hosts, key } = use;
  const idle = [...hosts, node].map(({ mode }) => IDLE_MODES[mode]).find(Boolean);
  const place = hosts.length ? `in ${hosts.map(({ title }) => title).join(" › ")}` : null;
  return {
    key,
    title: node.title,
    details: [`#${key}`, place, idle].filter(Boolean).join(" · "),
    switches: SWITCHES.map((kind) => describeSwitch(use, kind)),
  };
}

/** Undo makes every node anew, so a row holds only its key. */
const find = (key) => attentionNodes().find((use) => use.key === key);

function flip(key, { name, on, off }) {
  const use = find(key);
  const control = use && controlOf(use, name);
  if (!control?.widget) return;
  watchPrecisions();
  setControl(control, control.widget.value === on ? (replaced.get(placeOf(control)) ?? off) : on);
  watchPrecisions();
}

// A button, as ComfyUI ignores Ctrl+Z while a checkbox has the focus.
function switchRow(key, { kind, checked = false, linked, note }) {
  const toggle = element("button", {
    type: "button",
    role: "switch",
    class: "winnow-switch",
    "aria-label": kind.label,
    "aria-checked": checked,
    "data-focus": `${key} ${kind.name}`,
    disabled: linked ? "" : null,
    onclick: () => flip(key, kind),
  });
  return element("label", { class: "winnow-row" }, kind.label, element("span", { class: "winnow-hint" }, note), toggle);
}

function card({ key, title, details, switches }) {
  const onclick = () => find(key) && showOnCanvas(find(key));
  const attributes = { type: "button", class: "winnow-title", title: "Show on the canvas", "data-focus": key, onclick };
  return element(
    "div",
    { class: "winnow-card", role: "group", "aria-label": `${title} #${key}` },
    element("button", attributes, title),
    hint(details),
    switches.map((one) => switchRow(key, one)),
  );
}

export function nodesSection() {
  const cards = element("div", { class: "winnow-stack" });
  let shown;

  function refresh() {
    watchPrecisions();
    const described = attentionNodes().map(describe);
    if (JSON.stringify(described) === shown) return; // a button that is replaced mid-click loses the click
    shown = JSON.stringify(described);
    const focus = cards.contains(document.activeElement) && document.activeElement.dataset.focus;
    const none = hint("This workflow has none. Add one between the model's loader and the sampler.");
    cards.replaceChildren(...(described.length ? described.map(card) : [none]));
    [...cards.querySelectorAll("button")].find((one) => one.dataset.focus === focus)?.focus();
  }

  return { element: section("Winnow Attention", cards), refresh };
}

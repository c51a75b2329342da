// The sidebar's list of Winnow nodes, with their switches.

import { app } from "../comfyui.js";
import { controlOf, setControl, showOnCanvas, winnowNodes } from "../nodes/graph_nodes.js";
import { element, hint, section } from "./dom.js";

const IDLE_MODES = { 2: "muted", 4: "bypassed" };
const SWITCHES = [
  { label: "Sparsity", name: "sparsity", on: true, off: false },
  { label: "FP8", name: "precision", on: "fp8", off: "auto" },
];

/** What a switch replaced when it went on, so that FP8 on and off again leaves int8 as it was. */
const replaced = new Map();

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
    switches: node.comfyClass === "WinnowAttention" ? SWITCHES.map((kind) => describeSwitch(use, kind)) : [],
  };
}

/** Undo makes every node anew, so a row holds only its key. */
const find = (key) => winnowNodes().find((use) => use.key === key);

function flip(key, { name, on, off }) {
  const use = find(key);
  const control = use && controlOf(use, name);
  if (!control?.widget) return;
  const { value } = control.widget;
  const memory = `${app.rootGraph.id} ${key} ${name}`;
  if (value !== on) replaced.set(memory, value);
  setControl(control, value === on ? (replaced.get(memory) ?? off) : on);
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
    const described = winnowNodes().map(describe);
    if (JSON.stringify(described) === shown) return; // a button that is replaced mid-click loses the click
    shown = JSON.stringify(described);
    const focus = cards.contains(document.activeElement) && document.activeElement.dataset.focus;
    const none = hint("This workflow has none. Add Winnow Attention between the model's loader and the sampler.");
    cards.replaceChildren(...(described.length ? described.map(card) : [none]));
    [...cards.querySelectorAll("button")].find((one) => one.dataset.focus === focus)?.focus();
  }

  return { element: section("Nodes", cards), refresh };
}

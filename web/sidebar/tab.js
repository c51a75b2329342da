// The Winnow tab: its sections, and when they are brought up to date. They keep their content while it is closed.

import { api } from "../comfyui.js";
import { loaded } from "../conversion/opening.js";
import { POLL_MS } from "../report/outdated.js";
import { conversionSection } from "./conversion.js";
import { doctorSection } from "./doctor.js";
import { element } from "./dom.js";
import { nodesSection, watchPrecisions } from "./nodes.js";
import { reportSection } from "./report.js";

/** The frontend's shortcuts and the canvas listen on the whole page, and would take these keys from a control. */
function keepActivationKeys(event) {
  if ([" ", "Enter"].includes(event.key) && !(event.ctrlKey || event.metaKey || event.altKey)) event.stopPropagation();
}

export function sidebarTab() {
  const nodes = nodesSection();
  const report = reportSection();
  const root = element(
    "div",
    { class: "winnow winnow-sidebar", onkeydown: keepActivationKeys },
    element("h2", {}, "Winnow"),
    nodes.element,
    report.element,
    doctorSection(),
    conversionSection(),
  );

  function refresh() {
    if (root.isConnected) for (const part of [nodes, report]) part.refresh();
  }

  setInterval(refresh, POLL_MS);
  loaded.addEventListener("workflow", refresh); // at once: the previous workflow's cards would switch this one's nodes
  api.addEventListener("graphChanged", refresh);
  api.addEventListener("graphChanged", watchPrecisions);

  // The frontend calls this at each of its own renders, and may hand over an element that another tab has filled.
  function render(container) {
    if (root.parentElement === container) return;
    container.replaceChildren(root);
    nodes.refresh();
    report.refresh();
  }

  const destroy = () => root.remove();
  return { id: "winnow", title: "Winnow", tooltip: "Winnow", icon: "pi pi-filter", type: "custom", render, destroy };
}

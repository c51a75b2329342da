// The Winnow tab: its sections, and when they are brought up to date. They keep their content while it is closed.

import { api } from "../comfyui.js";
import { loaded } from "../conversion/opening.js";
import { conversionSection } from "./conversion.js";
import { doctorSection } from "./doctor.js";
import { element } from "./dom.js";
import { nodesSection } from "./nodes.js";
import { reportSection } from "./report.js";

const PROMPT_ENDINGS = ["execution_success", "execution_error", "execution_interrupted"];

/** The frontend's shortcuts and the canvas listen on the whole page, and would take these keys from a control. */
function keepActivationKeys(event) {
  if ([" ", "Enter"].includes(event.key) && !(event.ctrlKey || event.metaKey || event.altKey)) event.stopPropagation();
}

export function sidebarTab() {
  document.head.append(element("link", { rel: "stylesheet", href: new URL("sidebar.css", import.meta.url) }));
  const nodes = nodesSection();
  const report = reportSection();
  const root = element(
    "div",
    { class: "winnow-sidebar", onkeydown: keepActivationKeys },
    element("h2", {}, "Winnow"),
    nodes.element,
    report.element,
    doctorSection(),
    conversionSection(),
  );

  const refresh = () => root.isConnected && nodes.refresh();
  api.addEventListener("graphChanged", refresh);
  loaded.addEventListener("workflow", refresh);
  for (const ending of PROMPT_ENDINGS) api.addEventListener(ending, () => root.isConnected && report.refresh());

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

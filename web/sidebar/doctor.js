// The sidebar's "Check my GPU": the verdict and the next step, then each precision, then the facts for a bug report.

import { answerView, fold } from "../report/view.js";
import { doctor } from "../server.js";
import { button, element, hint, section, warning } from "./dom.js";

const HEADLINES = { ready: "Ready", limited: "Partly ready", unavailable: "Not ready" };

function modeRow({ name, result, detail }) {
  const cell = element("td", { "data-result": result }, result, detail ? hint(detail) : null);
  return element("tr", {}, element("th", { scope: "row" }, name), cell);
}

/** The Clipboard API is missing on a page that is not secure, such as ComfyUI on another machine in the house. */
function copyButton(text) {
  const copy = button("Copy the bug report", () => {
    const listener = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
      event.stopImmediatePropagation(); // the canvas would copy its selected nodes over it
    };
    window.addEventListener("copy", listener, true);
    copy.textContent = document.execCommand("copy") ? "Copied" : "Not copied: select the text below";
    window.removeEventListener("copy", listener, true);
  });
  return copy;
}

function findings({ status, verdict, next_step, modes, command, text }) {
  const tone = status === "ready" ? "good" : "warning";
  const forReport = [
    element("pre", { tabindex: 0 }, text),
    hint("To compile and test every mode, run:"),
    element("code", {}, command),
  ];
  return [
    answerView({ label: "Verdict", headline: HEADLINES[status], sentences: [verdict], tone }),
    next_step ? answerView({ label: "Next step", sentences: [next_step], tone: "plain" }) : null,
    modes.length ? element("table", {}, modes.map(modeRow)) : null,
    copyButton(text),
    fold("Full text, for a bug report", false, forReport),
  ].filter(Boolean);
}

export function doctorSection() {
  const result = element("div", { class: "winnow-stack", role: "status" });
  const start = button("Check my GPU", async () => {
    result.replaceChildren(hint("Checking…"));
    try {
      result.replaceChildren(...findings(await doctor()));
    } catch (error) {
      result.replaceChildren(warning(`The check did not finish: ${error.message}`));
    }
    result.scrollIntoView({ block: "nearest" });
  });
  return section("This machine", start, result);
}

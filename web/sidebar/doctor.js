// The sidebar's "Check my GPU": the findings of `winnow doctor`.

import { doctor } from "../server.js";
import { button, element, hint, section, warning } from "./dom.js";

const distinct = (values) => [...new Set(values)];

function table(checks) {
  const methods = distinct(checks.map(({ method }) => method));
  const heading = (scope, text) => element("th", { scope }, text);
  const cell = ({ status }) => element("td", { "data-status": status }, status);
  const rows = distinct(checks.map(({ precision }) => precision)).map((precision) =>
    element("tr", {}, heading("row", precision), checks.filter((check) => check.precision === precision).map(cell)),
  );
  return element("table", {}, element("tr", {}, ["", ...methods].map((text) => heading("col", text))), rows);
}

function problems(checks) {
  return distinct(checks.map(({ problem }) => problem).filter(Boolean)).map((problem) => {
    const modes = checks.filter((check) => check.problem === problem).map((one) => `${one.precision} ${one.method}`);
    return warning(`${modes.length === checks.length ? "Every mode" : modes.join(", ")}: ${problem}`);
  });
}

function deviceCard(device, { machine, checks }) {
  const here = checks.filter((check) => check.device === device);
  const gpu = machine.gpus.find((one) => one.device === device);
  return element(
    "div",
    { class: "winnow-card" },
    element("h4", {}, gpu?.name ?? (machine.gpus.length ? "CPU" : "No GPU found")),
    hint(`On ${device} with ${here[0].engine} · PyTorch ${machine.torch} (${machine.torch_build})`),
    device === "cpu" ? warning("No kernel ran on a GPU. These results are the CPU's.") : null,
    table(here),
    problems(here),
  );
}

function findings(answer) {
  const { machine, checks, text } = answer;
  const explained = checks.some(({ problem }) => problem?.includes(machine.triton_problem));
  return [
    ...distinct(checks.map(({ device }) => device)).map((device) => deviceCard(device, answer)),
    ...(machine.triton_problem && !explained ? [warning(machine.triton_problem)] : []),
    element("details", {}, element("summary", {}, "Full text, for a bug report"), element("pre", { tabindex: 0 }, text)),
  ];
}

export function doctorSection() {
  const result = element("div", { class: "winnow-stack", role: "status" });
  const start = button("Check my GPU", async () => {
    if (start.getAttribute("aria-disabled")) return;
    start.setAttribute("aria-disabled", true); // `disabled` would drop the keyboard's focus
    result.replaceChildren(hint("Checking. The first time compiles each mode, which can take minutes."));
    try {
      result.replaceChildren(...findings(await doctor()));
    } catch (error) {
      result.replaceChildren(warning(`The check did not finish: ${error.message}`));
    } finally {
      start.removeAttribute("aria-disabled");
    }
  });
  return section("This machine", start, result);
}

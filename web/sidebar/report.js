// The sidebar's report of the latest prompt that sampled with Winnow.

import { latestReport } from "../server.js";
import { element, hint, list, section, warning } from "./dom.js";

const passCard = ({ title, warnings, lines }) =>
  element("div", { class: "winnow-card" }, element("h4", {}, title), warnings.map(warning), list(lines));

export function reportSection() {
  const cards = element("div", { class: "winnow-stack" });
  let requests = 0;

  async function refresh() {
    const request = ++requests;
    const content = await latestReport().then(
      ({ passes }) => (passes.length ? passes.map(passCard) : [hint("No prompt has sampled with Winnow yet.")]),
      (error) => [warning(`The report could not be fetched: ${error.message}`)],
    );
    if (request === requests) cards.replaceChildren(...content);
  }

  return { element: section("Last report", cards), refresh };
}

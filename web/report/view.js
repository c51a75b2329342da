// Draws what the server has worded: a report, a comparison or a capture's outcome. The nodes and the sidebar share it.

import { api } from "../comfyui.js";
import { element, hint, list } from "../sidebar/dom.js";

export const fold = (summary, open, ...content) =>
  element("details", { open: open ? "" : null }, element("summary", {}, summary), ...content);

/** `seconds` is since 1970. The date is left out if it is today's. */
export function timeOf(seconds) {
  const time = new Date(1000 * seconds);
  const today = time.toDateString() === new Date().toDateString();
  return time.toLocaleString(undefined, { dateStyle: today ? undefined : "medium", timeStyle: "medium" });
}

export function answerView({ label, headline, sentences, tone, command }) {
  return element(
    "div",
    { class: "winnow-answer", role: "group", "aria-label": label, "data-tone": tone },
    element("p", { class: "winnow-label" }, label),
    headline ? element("h4", {}, headline) : null,
    sentences.map((sentence) => element("p", {}, sentence)),
    command ? element("code", {}, command) : null,
  );
}

/** The picture has one pixel for each step and layer, and is stretched to the room that there is. */
function heatMap({ title, picture, steps, layers, legend }) {
  const key = ({ colours, label }) => {
    const swatch = element("i", { style: `background: linear-gradient(90deg, ${colours[0]}, ${colours.at(-1)})` });
    return element("span", {}, swatch, label);
  };
  return element(
    "figure",
    { class: "winnow-map" },
    element("figcaption", {}, title),
    element("img", { src: picture, alt: title, draggable: false }),
    hint(`Steps 0 to ${steps - 1} across, layers 0 to ${layers - 1} down`),
    element("p", { class: "winnow-hint winnow-legend" }, legend.map(key)),
  );
}

function passView({ title, summary, lines, maps }) {
  const heatMaps = element("div", { class: "winnow-maps" }, maps.map(heatMap));
  const heading = [element("strong", {}, title), element("br"), summary];
  return element("div", { class: "winnow-pass" }, fold(heading, false, heatMaps, list(lines)));
}

function pictureView({ file, caption }) {
  const href = api.apiURL(`/view?${new URLSearchParams(file)}`);
  const link = element("a", { href, target: "_blank" }, element("img", { src: href, alt: caption, draggable: false }));
  return element("figure", {}, link, hint(caption));
}

/** `caption` gives the line that says which run a report is of. */
export function panelView(panel, caption = ({ time }) => `Run at ${timeOf(time)}`) {
  const { answers, picture, passes = [], time, earlier } = panel;
  return element(
    "div",
    { class: "winnow-panel" },
    time ? hint(caption(panel)) : null,
    picture ? pictureView(picture) : null,
    answers.map(answerView),
    passes.length ? element("p", { class: "winnow-label" }, "Details") : null,
    passes.map(passView),
    earlier ? fold("Earlier run, for comparison", !passes.length, panelView(earlier, caption)) : null,
  );
}

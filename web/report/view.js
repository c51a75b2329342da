// Draws what the server has worded: a report, a comparison or a capture's outcome. The nodes and the sidebar share it.

import { api } from "../comfyui.js";
import { element, hint, list, warning } from "../sidebar/dom.js";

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

/** Over the whole page, until a click or Escape. */
function enlarge(src, alt) {
  const attributes = { class: "winnow winnow-enlarged", "aria-label": alt, onclose: () => dialog.remove() };
  const dialog = element("dialog", { ...attributes, onclick: () => dialog.close() }, element("img", { src, alt }));
  dialog.onkeydown = (event) => event.stopPropagation(); // the canvas behind it has shortcuts of its own
  document.body.append(dialog);
  dialog.showModal();
}

function pictureView({ file, caption }) {
  const src = api.apiURL(`/view?${new URLSearchParams(file)}`);
  const alt = "The reference, the result and their difference";
  const attributes = { type: "button", class: "winnow-picture", onclick: () => enlarge(src, alt) };
  return element("figure", {}, element("button", attributes, element("img", { src, alt, draggable: false })), hint(caption));
}

function tableView(rows) {
  if (!rows.length) return null;
  const headings = ["Quality", "Time", "PSNR", "Closeness"].map((text) => element("th", { scope: "col" }, text));
  const row = ({ settings, time, psnr, closeness, current }) => {
    const cells = [time, psnr, closeness].map((text) => element("td", {}, text));
    return element("tr", { "aria-current": current ? "true" : null }, element("th", { scope: "row" }, settings), cells);
  };
  const caption = element("caption", { class: "winnow-label" }, "Measured against this reference");
  return element("table", { class: "winnow-trials" }, caption, element("tr", {}, headings), rows.map(row));
}

/** `caption` gives the line that says which run a report is of. */
export function panelView(panel, caption = ({ time }) => `Run at ${timeOf(time)}`) {
  const { answers, picture, tables = [], passes = [], time, outdated, finished, earlier } = panel;
  return element(
    "div",
    { class: "winnow-panel", "data-outdated": outdated ? "" : null },
    outdated ? warning(outdated) : null,
    time ? hint(caption(panel)) : null,
    picture ? pictureView(picture) : null,
    tables.map(tableView),
    answers.map(answerView),
    passes.length ? element("p", { class: "winnow-label" }, "Details") : null,
    passes.map(passView),
    earlier ? fold("Earlier run, for comparison", !(passes.length && finished), panelView(earlier, caption)) : null,
  );
}

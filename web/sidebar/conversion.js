// The sidebar's button for the convert command, and the notes on the workflow in front.

import { convertEverything } from "../conversion/convert.js";
import { conversions, currentNotes } from "../conversion/notes.js";
import { loaded } from "../conversion/opening.js";
import { button, element, hint, list, section } from "./dom.js";

export function conversionSection() {
  const notes = element("div", { class: "winnow-stack" });
  function refresh() {
    const lines = currentNotes();
    notes.replaceChildren(...(lines.length ? [hint("Notes on converting this workflow"), list(lines)] : []));
  }
  conversions.addEventListener("notes", refresh);
  loaded.addEventListener("workflow", refresh);
  return section("Other attention nodes", button("Convert to Winnow…", convertEverything), notes);
}

// The sidebar's way to the convert command, and the notes of the last conversion.

import { conversions, convertEverything } from "../conversion/convert.js";
import { button, element, hint, list, section } from "./dom.js";

export function conversionSection() {
  const notes = element("div", { class: "winnow-stack" });
  conversions.addEventListener("notes", ({ detail }) => {
    notes.replaceChildren(...(detail.length ? [hint("Notes from the last conversion"), list(detail)] : []));
  });
  return section("Other attention nodes", button("Convert to Winnow…", convertEverything), notes);
}

// Asks whether to convert. The frontend's own prompt is shared by every question, and an extension cannot close it.

import { element, list } from "../sidebar/dom.js";

document.head.append(element("link", { rel: "stylesheet", href: new URL("dialog.css", import.meta.url) }));

/** Resolves to true or false for the user's answer, or to null if `signal` withdraws the question. */
export function confirm({ title, notes, hint }, signal) {
  if (signal.aborted) return Promise.resolve(null);
  return new Promise((resolve) => {
    function answer(value) {
      dialog.close();
      dialog.remove();
      resolve(value);
    }
    const dialog = element(
      "dialog",
      {
        class: "winnow-dialog",
        role: "dialog",
        "aria-modal": "true",
        "aria-label": title,
        oncancel: () => answer(false),
        onkeydown: (event) => event.stopPropagation(), // or the canvas behind would act on it
      },
      element("h2", {}, title),
      element("div", { tabindex: "0" }, list(notes)),
      element("p", {}, hint),
      element(
        "footer",
        {},
        element("button", { type: "button", onclick: () => answer(false) }, "Cancel"),
        element("button", { type: "button", autofocus: "", onclick: () => answer(true) }, "Confirm"),
      ),
    );
    signal.addEventListener("abort", () => answer(null), { once: true });
    document.body.append(dialog);
    dialog.showModal();
  });
}

// The notes of each open workflow's conversions, for the sidebar and for messages.

import { changeTracker, toast } from "../comfyui.js";

const NOTES_IN_A_TOAST = 2;

const notesByTab = new WeakMap(); // a tab is known by its undo history, which lives until the tab is closed

/** Sends a "notes" event when the workflow in front gets new ones. */
export const conversions = new EventTarget();

export const currentNotes = () => notesByTab.get(changeTracker()) ?? [];

export const nodeCount = (count) => `${count} attention node${count === 1 ? "" : "s"}`;

/** Earlier notes stay, unless there is a new one about the same node. */
export function keepNotes({ notes }) {
  const nodeOf = (note) => note.split(" ", 2)[1]; // "Node 12 ..."
  const renewed = new Set(notes.map(nodeOf));
  notesByTab.set(changeTracker(), [...currentNotes().filter((note) => !renewed.has(nodeOf(note))), ...notes]);
  conversions.dispatchEvent(new Event("notes"));
}

/** For notes that no dialog has shown. */
export function announce({ changed, left, notes }) {
  const rest = notes.length - NOTES_IN_A_TOAST;
  const lines = notes.slice(0, NOTES_IN_A_TOAST).concat(rest > 0 ? [`${rest} more in the Winnow sidebar.`] : []);
  const outcomes = [changed && `converted ${nodeCount(changed)}`, left && `could not convert ${nodeCount(left)}`];
  const summary = outcomes.filter(Boolean).join(", and ") || "found nothing to convert";
  keepNotes({ notes });
  toast(left ? "warn" : "info", `Winnow ${summary}`, lines.join("\n\n"));
}

// Whether the user has answered the offer to convert the workflow in front. The answer outlasts a reload.

import { app, changeTracker } from "../comfyui.js";

const KEY = "Winnow.DecidedWorkflows";
const MOST_IDS = 200;

// By each tab's undo history. Copies of a file have the same id, so the stored ids serve only after a reload.
const decidedByTab = new WeakMap();

function storedIds() {
  try {
    return [...JSON.parse(localStorage.getItem(KEY))];
  } catch {
    return []; // nothing is stored yet, or storage is switched off
  }
}

export const isDecided = () => decidedByTab.get(changeTracker()) ?? storedIds().includes(app.rootGraph.id);

/** For a workflow with no question to answer: it is not looked at again until the page reloads. */
export const markChecked = () => decidedByTab.set(changeTracker(), true);

export function markDecided(decided = true) {
  const { id } = app.rootGraph;
  const others = storedIds().filter((other) => other !== id);
  decidedByTab.set(changeTracker(), decided);
  try {
    localStorage.setItem(KEY, JSON.stringify((decided ? [id, ...others] : others).slice(0, MOST_IDS)));
  } catch {
    // Storage is full or switched off, which only costs a repeated question.
  }
}

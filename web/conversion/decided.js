// Whether the user has answered the offer to convert the workflow in front. The answer outlasts a reload.

import { app, changeTracker } from "../comfyui.js";

const KEY = "Winnow.DecidedWorkflows";
const MOST_IDS = 400;

// By each tab's undo history. Copies of a file have the same id, so the stored ids serve only after a reload.
const decidedByTab = new WeakMap();

function storedIds() {
  try {
    return [...JSON.parse(localStorage.getItem(KEY))];
  } catch {
    return []; // nothing is stored yet, or storage is switched off
  }
}

/** The id follows a workflow that is renamed. The path serves a file with no id, which gets another at each load. */
const idsInFront = () => [app.rootGraph.id, app.extensionManager.workflow.activeWorkflow.path];

export const isDecided = () => decidedByTab.get(changeTracker()) ?? storedIds().some((id) => idsInFront().includes(id));

/** For a workflow with no question to answer: it is not looked at again until the page reloads. */
export const markChecked = () => decidedByTab.set(changeTracker(), true);

export function markDecided(decided = true) {
  const ids = idsInFront();
  const others = storedIds().filter((other) => !ids.includes(other));
  decidedByTab.set(changeTracker(), decided);
  try {
    localStorage.setItem(KEY, JSON.stringify((decided ? [...ids, ...others] : others).slice(0, MOST_IDS)));
  } catch {
    // Storage is full or switched off, which only costs a repeated question.
  }
}

// Converting a workflow's attention nodes: asks the server, then the user, and puts the result on the canvas.

import { app, changeTracker, setting, toast } from "../comfyui.js";
import { migrate } from "../server.js";
import { ALIASES, showAliasProblem } from "../settings.js";
import { markDecided } from "./decided.js";

const NOTES_IN_A_TOAST = 2;

/** Sends a "notes" event, with the notes as its detail, for each conversion. */
export const conversions = new EventTarget();

export const currentWorkflow = () => JSON.parse(JSON.stringify(app.rootGraph.serialize()));

const nodes = (count) => `${count} attention node${count === 1 ? "" : "s"}`;

/** `convert` is "missing", "broken" or "all". */
export async function propose(workflow, convert) {
  const answer = await migrate(workflow, setting(ALIASES) ?? "", convert);
  if (answer.alias_problem) showAliasProblem(answer.alias_problem);
  return answer;
}

export function showFailure(error) {
  toast("warn", "Winnow could not convert this workflow", error.message);
}

export function keepNotes({ notes }) {
  conversions.dispatchEvent(new CustomEvent("notes", { detail: notes }));
}

/** For notes that no dialog has shown. */
export function announce(answer) {
  const { changed, notes } = answer;
  const rest = notes.length - NOTES_IN_A_TOAST;
  const lines = notes.slice(0, NOTES_IN_A_TOAST).concat(rest > 0 ? [`${rest} more in the Winnow sidebar.`] : []);
  keepNotes(answer);
  toast("info", changed ? `Winnow converted ${nodes(changed)}` : "Winnow found nothing to convert", lines.join("\n\n"));
}

export async function agreed(answer) {
  const broken = answer.broken.map(({ type, package: name }) => `${type} cannot run here: it needs ${name}.`);
  const yes = await app.extensionManager.dialog.confirm({
    title: `Convert ${nodes(answer.changed)} to Winnow?`,
    message: [...broken, "Notes on the converted workflow:"].join("\n"),
    itemList: answer.notes,
    hint: "Your file stays as it is until you save.",
  });
  if (yes) keepNotes(answer);
  return Boolean(yes);
}

/** Replaces the workflow in front, as one step that Undo takes back. */
export async function replaceWorkflow(workflow) {
  const { id } = app.rootGraph;
  const tracker = changeTracker();
  markDecided(id); // or coming back to this tab would convert what the user has undone
  // app.loadGraphData would make it the tab's saved state, with no way back. Redo loads a state as an edit.
  tracker.redoQueue = [{ ...workflow, id }];
  await tracker.redo();
  tracker.activeState = currentWorkflow(); // loading fills in sizes and slots, which would count as a second edit
}

/** The command. It also converts nodes that are installed, and ComfyUI's own. */
export async function convertEverything() {
  try {
    const tracker = changeTracker();
    const answer = await propose(currentWorkflow(), "all");
    if (!answer.changed) return announce(answer);
    if (changeTracker() !== tracker) return;
    if (await agreed(answer)) await replaceWorkflow(answer.workflow);
  } catch (error) {
    showFailure(error);
  }
}

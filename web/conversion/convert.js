// Converts the workflow in front: asks the server, then the user, and puts the result on the canvas.
//
// Every way in reads the canvas, with the values that kept_values.js has saved from being dropped.

import { app, changeTracker, setting, toast } from "../comfyui.js";
import { migrate } from "../server.js";
import { ALIASES, showAliasProblem } from "../settings.js";
import { markDecided } from "./decided.js";
import { confirm } from "./dialog.js";
import { announce, keepNotes, nodeCount } from "./notes.js";
import { currentWorkflow, serialisedCanvas } from "./saved_workflow.js";

let running = new AbortController();

/** Ends the conversion that is under way, and closes its dialog. Returns the signal for the next one. */
export function startOver() {
  running.abort();
  running = new AbortController();
  return running.signal;
}

/** The canvas as text, less the view, so that panning is no edit. */
const contents = (workflow) => JSON.stringify({ ...workflow, extra: { ...workflow.extra, ds: null } });

/** The server's answer about the canvas. `scope` is "missing", "broken" or "all". Throws if `signal` is aborted. */
export async function propose(scope, signal) {
  const workflow = currentWorkflow();
  const answer = await migrate({
    workflow,
    aliases: setting(ALIASES) ?? "",
    convert: scope,
    prefer_named: Boolean(window.LiteGraph.namedValuesRestore),
  });
  signal.throwIfAborted();
  showAliasProblem(answer.alias_problem);
  return { ...answer, scope, source: contents(workflow) };
}

/** Whether the user agrees to the conversion. Throws if `signal` withdraws the question. */
export async function ask(answer, signal) {
  const broken = answer.broken.map(({ type, package: name }) => `${type} cannot run here: it needs ${name}.`);
  const title = `Convert ${nodeCount(answer.changed)} to Winnow?`;
  const hint = "Undo takes it back, and your file stays as it is until you save. The Edit menu can convert it later.";
  const agreed = await confirm({ title, notes: [...broken, ...answer.notes], hint }, signal);
  signal.throwIfAborted();
  markDecided();
  return agreed;
}

const MOST_RETRIES = 3;

/** Puts `answer` on the canvas. If that has been edited since, it is converted anew. Returns the answer that was used. */
export async function apply(answer, signal) {
  for (let retries = 0; answer.source !== contents(currentWorkflow()); retries++) {
    if (retries === MOST_RETRIES) throw new Error("The workflow keeps changing. Try again from the Edit menu.");
    answer = await propose(answer.scope, signal);
  }
  markDecided(); // or coming back to this tab would convert what the user has undone
  keepNotes(answer);
  if (answer.changed) await replaceWorkflow(answer.workflow);
  return answer;
}

/** As one step that Undo takes back, where the frontend's undo history is as we know it. */
async function replaceWorkflow(workflow) {
  const tracker = changeTracker();
  if (!Array.isArray(tracker.redoQueue) || !tracker.redo) {
    return app.loadGraphData(workflow, false, false, app.extensionManager.workflow.activeWorkflow);
  }
  // loadGraphData makes a workflow the tab's saved state, with no way back. Redo loads one as an edit.
  tracker.captureCanvasState?.();
  tracker.redoQueue = [workflow];
  await tracker.redo();
  // Loading fills in sizes and slots, which would count as a second edit.
  if (changeTracker() === tracker) tracker.activeState = serialisedCanvas();
}

export function showFailure(error) {
  if (error.name !== "AbortError") toast("warn", "Winnow could not convert this workflow", error.message);
}

/** The command. It also converts nodes that are installed, and ComfyUI's own. */
export async function convertEverything() {
  const signal = startOver();
  try {
    const answer = await propose("all", signal);
    if (!answer.changed) announce(answer);
    else if (await ask(answer, signal)) await apply(answer, signal);
  } catch (error) {
    showFailure(error);
  }
}

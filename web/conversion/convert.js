// Converts the workflow in front: asks the server, then the user, and puts the result on the canvas.
//
// Every way in reads the canvas, with the values that kept_values.js has saved from being dropped.

import { app, changeTracker, setting, toast } from "../comfyui.js";
import { migrate } from "../server.js";
import { ALIASES, showAliasProblem } from "../settings.js";
import { firstDifference, queuedPrompt } from "./check.js";
import { markDecided } from "./decided.js";
import { confirm } from "./dialog.js";
import { announce, keepNotes, nodeCount } from "./notes.js";
import { currentWorkflow, serialisedCanvas } from "./saved_workflow.js";

let running = new AbortController();

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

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
  const prompt = await queuedPrompt(); // first, as it copies the values of primitives into the widgets that they feed
  signal.throwIfAborted();
  const workflow = currentWorkflow();
  const answer = await migrate({
    workflow,
    prompt,
    aliases: setting(ALIASES) ?? "",
    convert: scope,
    prefer_named: Boolean(window.LiteGraph.namedValuesRestore),
  });
  signal.throwIfAborted();
  showAliasProblem(null); // so that one which was shown before is shown again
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
  if (answer.changed) await replaceChecked(answer);
  keepNotes(answer);
  return answer;
}

/** Frontends differ in how they load a workflow, so the result is held to the prompt that is due, or else undone. */
async function replaceChecked({ workflow, prompt }) {
  const tracker = changeTracker();
  const undo = await replaceWorkflow(workflow);
  const edits = tracker.undoQueue?.length;
  // Only the workflow in front has a prompt, and the user may have left this one while it loaded.
  while (changeTracker() !== tracker) {
    if (!app.extensionManager.workflow.openWorkflows.some((tab) => tab.changeTracker === tracker)) return;
    await pause(200);
  }
  const difference = await queuedPrompt().then((found) => firstDifference(prompt, found), (error) => error.message);
  if (!difference || tracker.undoQueue?.length !== edits) return; // or the user has already undone or edited it
  await undo();
  throw new Error(`${difference} So the conversion was undone. Replace the node with Winnow Attention by hand.`);
}

/** As one step that Undo takes back, where the frontend's undo history is as we know it. Returns that Undo. */
async function replaceWorkflow(workflow) {
  const tracker = changeTracker();
  const [original, tab] = [currentWorkflow(), app.extensionManager.workflow.activeWorkflow];
  if (!Array.isArray(tracker.redoQueue) || !tracker.redo) {
    await app.loadGraphData(workflow, false, false, tab);
    return () => app.loadGraphData(original, false, false, tab);
  }
  // loadGraphData makes a workflow the tab's saved state, with no way back. Redo loads one as an edit.
  tracker.captureCanvasState?.();
  tracker.activeState = original;
  tracker.redoQueue = [workflow];
  await tracker.redo();
  // Loading fills in sizes and slots, which would count as a second edit.
  if (changeTracker() === tracker) tracker.activeState = serialisedCanvas();
  return async () => {
    await tracker.undo();
    tracker.redoQueue = [];
  };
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

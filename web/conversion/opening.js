// Converts attention nodes that cannot run here, or offers to, once a workflow is open and in front.
//
// Any load withdraws the offer that is showing. A tab that loses its offer so gets it again when the user comes back.

import { app, changeTracker, setting } from "../comfyui.js";
import { withoutPreferences } from "../nodes/new_nodes.js";
import { ON_OPEN } from "../settings.js";
import { withPlaceholders } from "./api_files.js";
import { apply, ask, pause, propose, showFailure, startOver } from "./convert.js";
import { isDecided, markChecked, markDecided } from "./decided.js";
import { keepValues, placeKeptValues } from "./kept_values.js";
import { announce } from "./notes.js";
import { isInstalled, oldTypes, serialisedCanvas } from "./saved_workflow.js";
import { watchUnpacking } from "./unpacking.js";

const PATIENCE_MS = 2000;

/** Sends a "workflow" event whenever the canvas has been filled anew, whatever the cause. */
export const loaded = new EventTarget();

let loadsStarted = 0;
let loadsRunning = 0;
let leavesSubgraph = false;

/** Nodes that are installed but lack their kernels always need a yes, whatever the setting. */
async function offer(signal) {
  const missing = await propose("missing", signal);
  if (setting(ON_OPEN) === "always" && missing.changed) {
    announce(await apply(missing, signal));
    if (!missing.broken.length) return;
    signal = startOver();
  }
  const answer = missing.broken.length ? await propose("broken", signal) : missing;
  if (answer.changed) {
    if (await ask(answer, signal)) await apply(answer, signal);
  } else {
    markChecked();
    if (answer.notes.length) announce(answer);
  }
}

async function workflowShown() {
  loaded.dispatchEvent(new Event("workflow"));
  if (setting(ON_OPEN) === "never" || !changeTracker() || isDecided()) return;
  const types = oldTypes(serialisedCanvas());
  if (!types.length) return markChecked();
  const signal = startOver();
  try {
    await offer(signal);
  } catch (error) {
    if (!signal.aborted) markChecked();
    if (!types.every(isInstalled)) throw error; // otherwise the workflow may well run as it is
  }
}

/** Runs `load`. `opensFile` tells a file that is opened from a tab that is shown again, or from Undo. */
async function watched(load, opensFile) {
  startOver();
  loadsStarted += 1;
  loadsRunning += 1;
  let result;
  try {
    result = await load();
  } finally {
    loadsRunning -= 1;
  }
  if (opensFile && changeTracker()) markDecided(false);
  if (loadsRunning > 0) return result;
  const shown = workflowShown().catch(showFailure);
  // Files that are dropped together open one after the other, and each should be converted before the next.
  if (opensFile && setting(ON_OPEN) === "always") await Promise.race([shown, pause(PATIENCE_MS)]);
  return result;
}

const tabState = () => changeTracker()?.activeState;

/** Older frontends return from loadApiJson before the file has its tab. The `previous` state may have the same nodes. */
async function untilInItsTab(previous) {
  const types = (nodes) => nodes?.map(({ type }) => type).sort().join();
  const isThere = () => tabState() !== previous && types(tabState()?.nodes) === types(app.rootGraph.nodes);
  for (let waited = 0; waited < PATIENCE_MS; waited += 20) {
    await pause(waited && 20);
    if (isThere()) return true;
  }
  return false;
}

/** The extension hooks neither say why a workflow is loaded, nor when it is done, so the two loaders are wrapped. */
export function watchOpenings() {
  const { loadGraphData, loadApiJson } = app;
  const tabs = app.extensionManager.workflow;
  watchUnpacking();

  app.loadGraphData = function (...args) {
    leavesSubgraph = Boolean(app.canvas.subgraph);
    const restoresTab = loadsStarted === 0 || tabs.openWorkflows.some((tab) => tab.path === args[3]?.path);
    return watched(() => loadGraphData.apply(this, args), !restoresTab);
  };

  app.loadApiJson = function (prompt, ...rest) {
    let previous;
    const load = (prompt) => {
      const result = withoutPreferences(() => loadApiJson.call(this, prompt, ...rest));
      previous = tabState(); // not sooner: the loader begins by storing the last edits in it
      return result;
    };
    return watched(async () => {
      const { result, placeholders } = await withPlaceholders(prompt, load);
      const isAlone = (await untilInItsTab(previous)) && loadsRunning === 1;
      // This turns the placeholders into missing nodes, which the frontend reports as it does any others.
      if (placeholders && isAlone) await loadGraphData.call(this, serialisedCanvas(), false, false, tabs.activeWorkflow);
      return result;
    }, true);
  };
}

export const openingHooks = {
  async beforeConfigureGraph(workflow) {
    keepValues(workflow);
    // Leaving a subgraph puts the previous workflow's id in the page's address. If the router gets there only after
    // this workflow is built, it loads the previous one over it.
    if (leavesSubgraph) await pause(0);
  },
  afterConfigureGraph: (missingTypes, context) => placeKeptValues(context?.graph),
  // Newer frontends switch tabs without loadGraphData, and call only these two.
  beforeLoadGraph: () => void startOver(),
  afterLoadGraph: () => void (loadsRunning || workflowShown().catch(showFailure)),
};

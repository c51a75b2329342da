// Converts attention nodes that cannot run here, or offers to, when a workflow is opened.
//
// While beforeConfigureGraph runs, the canvas is already empty but still belongs to the previous tab, which would
// record that emptiness at the next click. So questions wait until the workflow is open.

import { api, app, changeTracker, setting } from "../comfyui.js";
import { withoutPreferences } from "../nodes/new_nodes.js";
import { ON_OPEN } from "../settings.js";
import { agreed, announce, currentWorkflow, propose, replaceWorkflow, showFailure } from "./convert.js";
import { isDecided, markDecided } from "./decided.js";

const PATIENCE_MS = 2000; // then the workflow opens as it is, and a late answer is applied to it there
const NO_ID = "00000000-0000-0000-0000-000000000000";

/** Sends a "workflow" event whenever the canvas has been filled anew, whatever the cause. */
export const loaded = new EventTarget();

let loads = 0;
let edits = 0;
let configuring; // what afterConfigureGraph is to follow up

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const inTime = (promise) => Promise.race([promise.catch(() => null), pause(PATIENCE_MS)]);
const isInstalled = (type) => type in window.LiteGraph.registered_node_types;
const nodesOf = (graph) => [graph, ...(graph.definitions?.subgraphs ?? [])].flatMap((part) => part.nodes ?? []);
const outline = (graph) => JSON.stringify([graph.id, nodesOf(graph).map(({ id, type }) => [id, type])]);

/** Undo and redo configure the graph without clearing it first. */
function isUndo(graph) {
  return app.rootGraph.nodes.length > 0 || (graph.id === app.rootGraph.id && graph.id !== NO_ID);
}

/** Whether the user is back at a tab, after a switch or a reload. */
function isReturn(graph) {
  const { openWorkflows } = app.extensionManager.workflow;
  const sought = outline(graph);
  return loads === 1 || openWorkflows.some(({ activeState }) => activeState && outline(activeState) === sought);
}

/** The workflow to use in place of the one that `answer` is about, if any. Installed nodes always need a yes. */
async function choose(workflow, answer, { stale = () => false, quiet = false, onQuestion = () => {} } = {}) {
  const wider = answer.broken.length ? await propose(workflow, "broken") : answer;
  if (stale()) return null;
  const automatic = setting(ON_OPEN) === "always" && answer.changed > 0;
  if (wider.changed > (automatic ? answer.changed : 0)) {
    const yes = await agreed(wider);
    if (stale()) return null;
    onQuestion();
    if (yes) return wider.workflow;
  }
  if (automatic || (!wider.changed && wider.notes.length && !quiet)) announce(automatic ? answer : wider);
  return automatic ? answer.workflow : null;
}

/** Once `workflow` is open. The file is a better source than the canvas, which drops what missing nodes promote. */
async function followUp({ workflow, proposal, quiet }) {
  const load = loads;
  const stale = () => load !== loads;
  const editsBefore = edits;
  let answer = await (proposal ?? propose(workflow, "missing"));
  while (changeTracker()?.constructor.isLoadingGraph ?? true) await pause(20);
  if (stale()) return;
  if (edits !== editsBefore) {
    workflow = currentWorkflow();
    answer = await propose(workflow, "missing");
  }
  const chosen = await choose(workflow, answer, { stale, quiet, onQuestion: () => markDecided(app.rootGraph.id) });
  if (chosen) await replaceWorkflow(chosen);
}

/** Waits for `promise` while the previous tab records nothing. */
async function unrecorded(promise) {
  const trackers = changeTracker()?.constructor ?? {};
  trackers.isLoadingGraph = true;
  try {
    return await promise;
  } finally {
    trackers.isLoadingGraph = false;
  }
}

export async function beforeConfigureGraph(graph) {
  loads += 1;
  configuring = undefined;
  try {
    if (setting(ON_OPEN) === "never" || isUndo(graph) || !nodesOf(graph).length) return;
    const quiet = isReturn(graph);
    if (quiet && isDecided(graph.id)) return;

    const workflow = JSON.parse(JSON.stringify(graph)); // configuring changes it
    configuring = { workflow, quiet };
    if (setting(ON_OPEN) !== "always" || nodesOf(graph).every(({ type }) => isInstalled(type))) return;

    const proposal = (configuring.proposal = propose(workflow, "missing"));
    const answer = await unrecorded(inTime(proposal));
    if (!answer?.changed) return;
    Object.assign(graph, structuredClone(answer.workflow));
    announce(answer);
    configuring = answer.broken.length ? { workflow: answer.workflow, quiet: true } : undefined;
  } catch (error) {
    showFailure(error);
  }
}

export function afterConfigureGraph() {
  loaded.dispatchEvent(new Event("workflow"));
  if (configuring) followUp(configuring).catch(showFailure);
  configuring = undefined;
}

/** The loader of API-format files drops the nodes that it does not know, so here the question comes first. */
async function openApiFile(workflow, open) {
  const proposal = propose(workflow, "missing");
  const late = !(await inTime(proposal));
  if (late) await open(workflow);
  const load = loads;
  const chosen = await proposal
    .then((answer) => choose(workflow, answer, { stale: () => load !== loads }))
    .catch(showFailure);
  if (chosen || !late) await open(chosen ?? workflow);
}

export function watchOpenings() {
  api.addEventListener("graphChanged", () => (edits += 1));

  // API-format files pass through no extension hook.
  const loadApiJson = app.loadApiJson;
  app.loadApiJson = function (workflow, ...rest) {
    const open = (chosen) => {
      loads += 1;
      const result = withoutPreferences(() => loadApiJson.call(this, chosen, ...rest));
      return Promise.resolve(result).then(() => void loaded.dispatchEvent(new Event("workflow")));
    };
    if (setting(ON_OPEN) === "never") return open(workflow);
    if (!Object.values(workflow).every((node) => isInstalled(node.class_type))) return openApiFile(workflow, open);
    return open(workflow).then(() => void followUp({ workflow: currentWorkflow() }).catch(showFailure));
  };
}

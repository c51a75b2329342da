// Reads a workflow as JSON: from a file, or from the canvas.

import { app, setting, widgetOf } from "../comfyui.js";
import { ALIASES } from "../settings.js";

/** Matches every id that the server converts or has a note for, and Winnow's own. */
export const ATTENTION_ID = /attn|attention|DiffusionModelLoader|WanVideoModelLoader|LoaderKJ/i;

/** The property in which the frontend sets aside the entries of `proxyWidgets` that it cannot turn into inputs. */
export const QUARANTINE = "proxyWidgetErrorQuarantine";

/** The frontend takes these characters out of a missing node's id. An alias in the wrong case gets a note. */
const loosely = (text) => text.replace(/[&<>"'`=]/g, "").toLowerCase();

export const isInstalled = (type) => type in window.LiteGraph.registered_node_types;

export const mayBeAttention = (type) =>
  Boolean(type) && (ATTENTION_ID.test(type) || loosely(setting(ALIASES) ?? "").includes(loosely(String(type))));

/** The workflow itself, and every subgraph that it defines. */
export const graphsOf = (workflow) => [workflow, ...(workflow.definitions?.subgraphs ?? []).flatMap(graphsOf)];

export const nodesOf = (workflow) => graphsOf(workflow).flatMap((graph) => graph.nodes ?? []);

/** The ids of other packs' nodes that the server may have something to say about. */
export const oldTypes = (workflow) =>
  nodesOf(workflow)
    .map(({ type }) => type)
    .filter((type) => mayBeAttention(type) && type !== "WinnowAttention");

export const serialisedCanvas = () => JSON.parse(JSON.stringify(app.rootGraph.serialize()));

/**
 * A missing node is serialised as it was loaded, so its sockets are brought up to date from the links. `onlyBroken`
 * is for a file, whose links may count slots in another way: it spares the nodes whose links all exist.
 */
export function refreshSockets(graph, { onlyBroken = false } = {}) {
  const links = (graph.links ?? []).map((link) =>
    Array.isArray(link) ? link : [link.id, link.origin_id, link.origin_slot, link.target_id, link.target_slot],
  );
  const leaving = Map.groupBy(links, ([, id, slot]) => `${id} ${slot}`);
  const entering = new Map(links.map(([link, , , id, slot]) => [`${id} ${slot}`, link]));
  const ids = new Set(links.map(([link]) => link));
  for (const { id, inputs, outputs } of (graph.nodes ?? []).filter(({ type }) => !isInstalled(type))) {
    if (onlyBroken && (inputs ?? []).every(({ link }) => link == null || ids.has(link))) continue;
    outputs?.forEach((output, slot) => (output.links = (leaving.get(`${id} ${slot}`) ?? []).map(([link]) => link)));
    inputs?.forEach((input, slot) => (input.link = entering.get(`${id} ${slot}`) ?? null));
  }
}

/** Frontend 1.47 keeps a promoted widget's first value in the quarantine, and on loading prefers it to any edit. */
function dropStaleValues(graph, live) {
  for (const { id, properties } of (graph.nodes ?? []).filter(({ properties }) => properties?.[QUARANTINE])) {
    const isStale = ({ originalEntry: [source, name] }) => source === "-1" && widgetOf(live.getNodeById(id), name);
    properties[QUARANTINE] = properties[QUARANTINE].filter((entry) => !isStale(entry));
  }
}

/** The workflow in front, as the user sees it. */
export function currentWorkflow() {
  const workflow = serialisedCanvas();
  for (const graph of graphsOf(workflow)) {
    refreshSockets(graph);
    dropStaleValues(graph, graph === workflow ? app.rootGraph : app.rootGraph.subgraphs.get(graph.id));
  }
  return workflow;
}

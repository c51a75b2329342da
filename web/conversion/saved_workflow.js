// Reads a workflow as JSON: from a file, or from the canvas.

import { app, setting } from "../comfyui.js";
import { ALIASES } from "../settings.js";

/** Matches every id that the server converts or has a note for, and Winnow's own. */
export const ATTENTION_ID = /attn|attention|DiffusionModelLoader|WanVideoModelLoader|LoaderKJ/i;

/** The frontend takes these characters out of a missing node's id. */
const sanitised = (text) => text.replace(/[&<>"'`=]/g, "");

export const isInstalled = (type) => type in window.LiteGraph.registered_node_types;

export const mayBeAttention = (type) =>
  Boolean(type) && (ATTENTION_ID.test(type) || sanitised(setting(ALIASES) ?? "").includes(sanitised(String(type))));

/** The workflow itself, and every subgraph that it defines. */
export const graphsOf = (workflow) => [workflow, ...(workflow.definitions?.subgraphs ?? []).flatMap(graphsOf)];

export const nodesOf = (workflow) => graphsOf(workflow).flatMap((graph) => graph.nodes ?? []);

/** The ids of other packs' nodes that the server may have something to say about. */
export const oldTypes = (workflow) =>
  nodesOf(workflow)
    .map(({ type }) => type)
    .filter((type) => mayBeAttention(type) && type !== "WinnowAttention");

export const serialisedCanvas = () => JSON.parse(JSON.stringify(app.rootGraph.serialize()));

/** The workflow in front. A missing node is serialised as it was loaded, so its sockets are brought up to date. */
export function currentWorkflow() {
  const workflow = serialisedCanvas();
  for (const graph of graphsOf(workflow)) {
    const links = (graph.links ?? []).map((link) =>
      Array.isArray(link) ? link : [link.id, link.origin_id, link.origin_slot, link.target_id, link.target_slot],
    );
    for (const node of (graph.nodes ?? []).filter(({ type }) => !isInstalled(type))) {
      const linksAt = (end, slot) =>
        links.filter((link) => String(link[end]) === String(node.id) && link[end + 1] === slot).map(([id]) => id);
      node.outputs?.forEach((output, slot) => (output.links = linksAt(1, slot)));
      node.inputs?.forEach((input, slot) => (input.link = linksAt(3, slot)[0] ?? null));
    }
  }
  return workflow;
}

// Finds the workflow's Winnow nodes, and the widget that really decides each of their inputs.

import { app, widgetOf } from "../comfyui.js";

/**
 * One `{ node, hosts, key }` for each use of a node of these types. `hosts` are the subgraph nodes around it, outermost
 * first, and `key` is its id in a prompt.
 */
export function findNodes(types, graph = app.rootGraph, hosts = []) {
  return graph.nodes.flatMap((node) => {
    if (node.isSubgraphNode?.()) {
      const circular = hosts.some((host) => host.subgraph === node.subgraph);
      return circular ? [] : findNodes(types, node.subgraph, [...hosts, node]);
    }
    return types.includes(node.comfyClass) ? [{ node, hosts, key: [...hosts, node].map(({ id }) => id).join(":") }] : [];
  });
}

/** `{ widget, owner }`, which for a promoted input is on a subgraph node; or `{ source }` if a node's output feeds it. */
export function controlOf({ node, hosts }, name) {
  let control = { owner: node, widget: widgetOf(node, name) };
  let input = node.inputs.find((slot) => slot.name === name);
  for (let depth = hosts.length - 1, graph = node.graph; input?.link != null; depth--) {
    const link = graph.getLink(input.link);
    if (!link) break;
    if (!link.originIsIoNode) return { source: graph.getNodeById(link.origin_id) };
    const host = hosts[depth];
    input = host.inputs[link.origin_slot];
    graph = host.graph;
    const widget = input && host.getWidgetFromSlot(input);
    if (widget) control = { owner: host, widget };
  }
  return control;
}

/** As one step that Undo takes back. */
export function setControl({ owner, widget }, value) {
  const previous = widget.value;
  app.canvas.emitBeforeChange();
  try {
    widget.value = value;
    widget.callback?.(value, app.canvas, owner);
    owner.onWidgetChanged?.(widget.name, value, previous, widget);
  } finally {
    app.canvas.emitAfterChange();
  }
  app.canvas.setDirty(true, true);
}

export function showOnCanvas({ node, hosts }) {
  const { canvas } = app;
  if (canvas.graph !== node.graph) {
    if (hosts.length) canvas.openSubgraph(node.graph, hosts.at(-1));
    else canvas.setGraph(node.graph);
  }
  canvas.selectItems([node]);
  // Entering a graph restores its last view, which would replace this one.
  requestAnimationFrame(() => canvas.centerOnNode(node));
}

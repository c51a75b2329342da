// Keeps the values that the frontend drops when it opens a workflow with a missing node.
//
// A missing node has no widgets. So a Primitive that feeds it loses its value, and so does a subgraph node that
// promotes one of its widgets, whose later values then land in the wrong widgets. These values are held in a property
// of their node instead, where they survive Undo, a reload and a save, and where the conversion reads them.

import { app, widgetOf } from "../comfyui.js";
import { graphsOf, isInstalled, mayBeAttention, nodesOf } from "./saved_workflow.js";

/** `{ widget name: value }`. migration/formats/ui_graph.py has the same name. */
export const KEPT_VALUES = "winnow_kept_values";

const PRIMITIVE_WIDGETS = ["value", "control_after_generate"];
const zip = (names, values) => values.map((value, index) => [names[index], value]).filter(([name]) => name);

/** The subgraph's inputs that feed widgets, in the order of their saved values, each with its `[node id, widget]`s. */
function promotedInputs(subgraph) {
  const widgetByLink = new Map(
    (subgraph.nodes ?? []).flatMap(({ id, inputs }) =>
      (inputs ?? []).filter(({ widget }) => widget).map(({ link, widget }) => [link, [id, widget.name]]),
    ),
  );
  const targetsOf = ({ linkIds }) => (linkIds ?? []).map((id) => widgetByLink.get(id)).filter(Boolean);
  const inputs = (subgraph.inputs ?? []).map((input) => ({ name: input.name, targets: targetsOf(input) }));
  return inputs.filter(({ targets }) => targets.length);
}

/** `[name, value]` for the values in the node's list. null says that the inner widget's own value counts. */
function listedValues(node, subgraph) {
  const values = Array.isArray(node.widgets_values) ? node.widgets_values : [];
  if (!subgraph) return zip(PRIMITIVE_WIDGETS, values);
  const { proxyWidgets, previewExposures, [KEPT_VALUES]: kept = {} } = node.properties ?? {};
  const inputs = promotedInputs(subgraph).filter(({ name }) => !(name in kept));
  const unset = inputs.map(({ name }) => [name, null]);
  if (proxyWidgets?.length) {
    // Older saves give the order here, as an inner node's id and its widget, or as -1 and an input of the subgraph.
    const isFor = ([id, widget], { name, targets }) => [[-1, name], ...targets].some((to) => `${to}` === `${id},${widget}`);
    const names = proxyWidgets.map((proxy) => inputs.find((input) => isFor(proxy, input))?.name);
    return [...unset, ...zip(names, values)];
  }
  if (inputs.length === values.length) return inputs.map(({ name }, index) => [name, values[index]]);
  // A frontend that writes previewExposures saves every value, so this file has lost some already.
  return values.length || previewExposures ? [] : unset;
}

/** Those that the frontend has set aside itself, and prefers to the list. */
const quarantinedValues = (node) =>
  (node.properties?.proxyWidgetErrorQuarantine ?? [])
    .filter(({ originalEntry, hostValue }) => originalEntry?.[0] === "-1" && hostValue !== undefined)
    .map(({ originalEntry, hostValue }) => [originalEntry[1], hostValue]);

/** Before the frontend builds `workflow`: copies every value that might be dropped. */
export function keepValues(workflow) {
  const nodes = nodesOf(workflow);
  const subgraphs = new Map(graphsOf(workflow).slice(1).map((subgraph) => [subgraph.id, subgraph]));
  const anyMissing = nodes.some(({ type }) => !isInstalled(type) && !subgraphs.has(type));
  const atRisk = anyMissing && nodes.some(({ type }) => mayBeAttention(type));
  if (!atRisk && !nodes.some((node) => node.properties?.[KEPT_VALUES])) return;
  for (const node of nodes.filter(({ type }) => type === "PrimitiveNode" || subgraphs.has(type))) {
    const values = Object.fromEntries([...listedValues(node, subgraphs.get(node.type)), ...quarantinedValues(node)]);
    const named = window.LiteGraph.namedValuesRestore ? node.widgets_values_named : null;
    node.properties = { ...node.properties, [KEPT_VALUES]: { ...values, ...named, ...node.properties?.[KEPT_VALUES] } };
  }
}

/** After it has: puts each value into the widget of its name, and goes on keeping those that have none. */
export function placeKeptValues(graph = app.rootGraph) {
  for (const node of [graph, ...graph.subgraphs.values()].flatMap(({ nodes }) => nodes)) {
    if (!node.properties?.[KEPT_VALUES]) continue;
    const kept = Object.entries(node.properties[KEPT_VALUES]);
    const dropped = kept.filter(([name]) => !widgetOf(node, name));
    for (const [name, value] of kept) {
      if (widgetOf(node, name) && value != null) widgetOf(node, name).value = value;
    }
    const isWholePrimitive = node.type === "PrimitiveNode" && widgetOf(node, "value"); // only a number has a control
    if (dropped.length && !isWholePrimitive) node.properties[KEPT_VALUES] = Object.fromEntries(dropped);
    else delete node.properties[KEPT_VALUES];
  }
}

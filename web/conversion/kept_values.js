// Keeps the values that the frontend drops when it opens a workflow with a missing node.
//
// A missing node has no widgets. So a Primitive that feeds it loses its value, and so does a subgraph node that
// promotes one of its widgets, whose later values then land in the wrong widgets. These values are held in a property
// of their node instead, where they survive Undo, a reload and a save, and where the conversion reads them.

import { app, widgetOf } from "../comfyui.js";
import { graphsOf, isInstalled, nodesOf, oldTypes, QUARANTINE, refreshSockets } from "./saved_workflow.js";

/** `{ widget name: value }`. migration/formats/ui_graph.py has the same name. */
export const KEPT_VALUES = "winnow_kept_values";

export const PRIMITIVE_WIDGETS = ["value", "control_after_generate"];
const BY_PRIMITIVE = "value of primitive ";
const zip = (names, values) => values.map((value, index) => [names[index], value]).filter(([name]) => name);

/** A function from a subgraph's id to its inputs that feed widgets, in order, each with its `[node id, widget]`s. */
function promotedInputsOf(subgraphs) {
  const found = new Map();
  return function inputsOf(subgraphId) {
    if (found.has(subgraphId)) return found.get(subgraphId);
    found.set(subgraphId, []); // for a subgraph that contains itself
    const { nodes, inputs } = subgraphs.get(subgraphId);
    const widgetsOf = ({ id, type, inputs }) => {
      const inner = subgraphs.has(type) && new Set(inputsOf(type).map(({ name }) => name));
      const sockets = (inputs ?? []).filter(({ name, widget }) => (inner ? inner.has(name) : widget));
      return sockets.map(({ link, name, widget }) => [link, [id, widget?.name ?? name]]);
    };
    const widgetByLink = new Map((nodes ?? []).flatMap(widgetsOf));
    const widgetsFedBy = ({ linkIds }) => (linkIds ?? []).map((id) => widgetByLink.get(id)).filter(Boolean);
    const all = (inputs ?? []).map((input) => ({ name: input.name, targets: widgetsFedBy(input) }));
    return found.set(subgraphId, all.filter(({ targets }) => targets.length)).get(subgraphId);
  };
}

/** `[name, value]` for the values in the node's list. null says that the inner widget's own value counts. */
function listedValues(node, promotedInputs) {
  const values = Array.isArray(node.widgets_values) ? node.widgets_values : [];
  if (!promotedInputs) return zip(PRIMITIVE_WIDGETS, values);
  const { proxyWidgets, previewExposures, [KEPT_VALUES]: kept = {} } = node.properties ?? {};
  const inputs = promotedInputs.filter(({ name }) => !(name in kept));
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
  (node.properties?.[QUARANTINE] ?? [])
    .filter(({ originalEntry, hostValue }) => originalEntry?.[0] === "-1" && hostValue !== undefined)
    .map(({ originalEntry, hostValue }) => [originalEntry[1], hostValue]);

/** The frontend replaces a proxied PrimitiveNode with an input. Until that has its name, the value goes by the node. */
function proxiedPrimitives(node, subgraph) {
  return (node.properties?.proxyWidgets ?? []).flatMap(([id, name], index) => {
    const source = name === "value" && subgraph?.nodes?.find((inner) => String(inner.id) === String(id));
    if (source?.type !== "PrimitiveNode") return [];
    return [[BY_PRIMITIVE + id, node.widgets_values?.[index] ?? source.widgets_values?.[0]]];
  });
}

/** Older saves hold null for a proxy, which frontend 1.62 takes as its value. One past the list's end has none. */
function dropNulls(node) {
  const [proxies, values] = [node.properties.proxyWidgets, node.widgets_values];
  if (!proxies?.length || !Array.isArray(values)) return;
  const having = (hasValue) => proxies.filter((_, index) => (values[index] != null) === hasValue);
  node.properties.proxyWidgets = [...having(true), ...having(false)];
  node.widgets_values = values.filter((value) => value != null);
}

/** Frontend 1.47 may build subgraphs in their saved order, and one built before those in it loses their values. */
function sortInnermostFirst(definitions, subgraphs) {
  const [seen, sorted] = [new Set(), new Map()];
  function visit(subgraph) {
    if (!subgraph || seen.has(subgraph)) return;
    seen.add(subgraph);
    for (const { type } of subgraph.nodes ?? []) visit(subgraphs.get(type));
    sorted.set(subgraph, sorted.size);
  }
  definitions.forEach(visit);
  definitions.sort((one, other) => sorted.get(one) - sorted.get(other));
}

/** Before the frontend builds `workflow`: copies every value that might be dropped. */
export function keepValues(workflow) {
  const nodes = nodesOf(workflow);
  const subgraphs = new Map(graphsOf(workflow).slice(1).map((subgraph) => [subgraph.id, subgraph]));
  // An alias may be given later, to any missing node that gives a model.
  const isMissing = (type) => !isInstalled(type) && !subgraphs.has(type);
  const mayBeAliased = ({ type, outputs }) => isMissing(type) && outputs?.[0]?.type === "MODEL";
  if (!oldTypes(workflow).length && !nodes.some((node) => mayBeAliased(node) || node.properties?.[KEPT_VALUES])) return;
  sortInnermostFirst(workflow.definitions?.subgraphs ?? [], subgraphs);
  for (const graph of graphsOf(workflow)) refreshSockets(graph, { onlyBroken: true });
  const inputsOf = promotedInputsOf(subgraphs);
  for (const node of nodes.filter(({ type }) => type === "PrimitiveNode" || subgraphs.has(type))) {
    const subgraph = subgraphs.get(node.type);
    const listed = listedValues(node, subgraph && inputsOf(node.type));
    const values = Object.fromEntries([...listed, ...proxiedPrimitives(node, subgraph), ...quarantinedValues(node)]);
    const named = window.LiteGraph.namedValuesRestore ? node.widgets_values_named : null;
    node.properties = { ...node.properties, [KEPT_VALUES]: { ...values, ...named, ...node.properties?.[KEPT_VALUES] } };
    dropNulls(node);
  }
}

/** The `[node, input name]`s that a subgraph node's input feeds. */
export function targetsOf({ subgraph }, name) {
  const links = subgraph.inputs.find((input) => input.name === name)?.linkIds.map((id) => subgraph.getLink(id)) ?? [];
  const ends = links.filter(Boolean).map((link) => [subgraph.getNodeById(link.target_id), link.target_slot]);
  return ends.filter(([node, slot]) => node?.inputs[slot]).map(([node, slot]) => [node, node.inputs[slot].name]);
}

/** What a promoted widget with no value of its own shows. */
function innerValue(node, name) {
  const widgets = node.isSubgraphNode() ? targetsOf(node, name).map((target) => widgetOf(...target)) : [];
  return widgets.find(Boolean)?.value;
}

function placeInto(node) {
  const inputName = (name) =>
    name.startsWith(BY_PRIMITIVE)
      ? node.subgraph.getNodeById(name.slice(BY_PRIMITIVE.length))?.properties.proxyBypassedToSubgraphInput
      : name;
  const kept = Object.entries(node.properties[KEPT_VALUES]).map(([name, value]) => [inputName(name), value]);
  const dropped = kept.filter(([name]) => name && !widgetOf(node, name));
  for (const [name, value] of kept) {
    const widget = widgetOf(node, name);
    if (widget) widget.value = value ?? innerValue(node, name) ?? widget.value;
  }
  const isWholePrimitive = node.type === "PrimitiveNode" && widgetOf(node, "value"); // only a number has a control
  if (dropped.length && !isWholePrimitive) node.properties[KEPT_VALUES] = Object.fromEntries(dropped);
  else delete node.properties[KEPT_VALUES];
}

/** After it has: puts each value into the widget of its name, and goes on keeping those that have none. */
export function placeKeptValues(graph = app.rootGraph, done = new Set()) {
  if (done.has(graph)) return;
  done.add(graph);
  for (const node of graph.nodes) {
    if (node.isSubgraphNode()) placeKeptValues(node.subgraph, done); // first, as an outer widget may show its value
    if (node.properties?.[KEPT_VALUES]) placeInto(node);
  }
}

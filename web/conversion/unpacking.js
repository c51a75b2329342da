// Keeps a subgraph node's values for its missing nodes when it is unpacked.
//
// The frontend hands each promoted value down to the inner widget. A missing node has none, so here the value goes
// into that node's kept values.

import { KEPT_VALUES, placeKeptValues, PRIMITIVE_WIDGETS, targetsOf } from "./kept_values.js";
import { QUARANTINE } from "./saved_workflow.js";

/** A proxy of a proxy is `[node, "8: steps"]` or `[node, "steps", "8"]`, where 8 is the node further in. */
function parsed([id, name, innerId]) {
  const [, prefix, widget] = name.match(/^(?:\s*(\d+)\s*:\s*)*(.*)$/s);
  return { id: String(id), name: widget, innerId: prefix ?? innerId };
}

const originOf = ({ graph }, input) => graph.getNodeById(graph.getLink(input?.link)?.origin_id);

/** The values that have no widget on `host`, each as `{ node, name, innerId, value }`. */
function valuesWithin(host) {
  const kept = Object.entries(host.properties[KEPT_VALUES] ?? {}).flatMap(([input, own]) => {
    // The frontend links a PrimitiveNode to only one missing node.
    const origin = originOf(host, host.inputs.find(({ name }) => name === input));
    const value = origin?.type === "PrimitiveNode" ? origin.properties[KEPT_VALUES]?.value : own;
    return targetsOf(host, input).map(([node, name]) => ({ node, name, value }));
  });
  const proxied = (host.properties[QUARANTINE] ?? []).map(({ originalEntry, hostValue: value }) => {
    const { id, name, innerId } = parsed(originalEntry);
    return { node: host.subgraph.getNodeById(id), name, innerId, value };
  });
  return [...proxied, ...kept].filter(({ node, value }) => node && value != null);
}

/** The properties that give `node` the value. An inner subgraph node may hold it in its own quarantine. */
function withValue({ node, name, innerId, value }) {
  const entries = node.properties[QUARANTINE] ?? [];
  const index = entries.findIndex(({ originalEntry }) => {
    const proxy = parsed(originalEntry);
    return proxy.id !== "-1" && proxy.name === name && [undefined, proxy.id, proxy.innerId].includes(innerId);
  });
  const quarantine = index < 0 ? {} : { [QUARANTINE]: entries.with(index, { ...entries[index], hostValue: value }) };
  const isProxied = index >= 0 && !node.inputs.some((input) => input.name === name);
  return isProxied ? quarantine : { ...quarantine, [KEPT_VALUES]: { ...node.properties[KEPT_VALUES], [name]: value } };
}

/** Returns a function that takes the change back. Frontend 1.47 copies a missing node from its last serialisation. */
function setProperties(node, changes) {
  const holders = [node.properties, node.last_serialization && (node.last_serialization.properties ??= {})];
  const originals = holders.filter(Boolean).map((holder) => [holder, { ...holder }]);
  for (const [holder] of originals) Object.assign(holder, changes);
  return () => {
    for (const [holder, original] of originals) {
      for (const key of Object.keys(changes)) key in original ? (holder[key] = original[key]) : delete holder[key];
    }
  };
}

/** A PrimitiveNode takes its widgets from what it feeds, so it loses its value when it is linked to a missing node. */
function primitiveValues(nodes) {
  const primitives = nodes.filter((node) => node?.type === "PrimitiveNode");
  const widgetsOf = (node) => (node.widgets ?? []).filter(({ name }) => PRIMITIVE_WIDGETS.includes(name));
  return primitives.flatMap((node) => widgetsOf(node).map(({ name, value }) => ({ node, name, value })));
}

/** The inner nodes hold the values only while they are copied out, since other instances share them. */
export function watchUnpacking() {
  const { prototype } = window.LGraph;
  const { unpackSubgraph } = prototype;
  if (!unpackSubgraph) return;
  prototype.unpackSubgraph = function (host, ...rest) {
    const inner = host.subgraph?.nodes ?? [];
    const lacksWidgets = ({ properties }) => properties[KEPT_VALUES] || properties[QUARANTINE];
    if (![host, ...inner].some(lacksWidgets)) return unpackSubgraph.call(this, host, ...rest);
    const give = (each) => setProperties(each.node, withValue(each));
    primitiveValues(Array.from(host.inputs, (input) => originOf(host, input))).forEach(give);
    const restores = [...primitiveValues(inner), ...valuesWithin(host)].map(give);
    try {
      return unpackSubgraph.call(this, host, ...rest);
    } finally {
      for (const restore of restores.reverse()) restore();
      placeKeptValues();
    }
  };
}

// Checks a conversion by its result: the prompt that the frontend would queue, against the one that the server expects.

import { app } from "../comfyui.js";

/** Hides `object[key]` behind `value`. Returns a function that brings it back. */
function mask(object, key, value) {
  const own = Object.getOwnPropertyDescriptor(object, key);
  Object.defineProperty(object, key, { value, configurable: true });
  return () => (own ? Object.defineProperty(object, key, own) : delete object[key]);
}

/**
 * The prompt of the workflow in front, with each widget's plain value. At Run, widgets and extensions roll dice for
 * dynamic prompts and seeds, and upload pictures, and frontend 1.47 edits what it has saved of missing nodes.
 * None of that happens here.
 */
export async function queuedPrompt() {
  const graph = app.rootGraph;
  const nodes = [graph, ...graph.subgraphs.values()].flatMap(({ nodes }) => nodes);
  const widgets = nodes.flatMap((node) => node.widgets ?? []).filter((widget) => widget.serializeValue);
  const masks = widgets.map((widget) => mask(widget, "serializeValue", undefined));
  try {
    const unmask = mask(graph, "serialize", () => ({ nodes: [], links: [] }));
    const pending = Object.getPrototypeOf(app).graphToPrompt.call(app); // which serialises the graph at once
    unmask();
    return JSON.parse(JSON.stringify((await pending).output));
  } catch (error) {
    throw new Error(`ComfyUI cannot make a prompt of this workflow, to check it by (${error.message}).`);
  } finally {
    for (const unmask of masks.reverse()) unmask();
  }
}

/** Other widgets only show something, such as the last run's text, and a missing node has none that mean anything. */
function isDeclared(type, name) {
  const { required, optional } = window.LiteGraph.registered_node_types[type]?.nodeData?.input ?? {};
  return name.split(".")[0] in { ...required, ...optional };
}

function inWords(value) {
  if (Array.isArray(value)) return `output ${value[1] + 1} of node ${value[0]}`;
  return value == null ? "nothing" : JSON.stringify(value);
}

/** A sentence on the first difference between the two prompts, or null if they would run alike. */
export function firstDifference(due, found) {
  for (const id of new Set([...Object.keys(due), ...Object.keys(found)])) {
    if (!due[id]) return `Node ${id} would run, where it should not.`;
    if (!found[id]) return `Node ${id} would no longer run.`;
    const type = found[id].class_type;
    if (type && type !== due[id].class_type) return `Node ${id} would be ${type}, not ${due[id].class_type}.`;
    for (const name of Object.keys({ ...due[id].inputs, ...found[id].inputs })) {
      const values = [found[id].inputs[name], due[id].inputs[name]];
      const [is, should] = values.map(inWords);
      if (is !== should && (values.some(Array.isArray) || isDeclared(type, name))) {
        return `Node ${id} would get ${is.slice(0, 80)} for ${name}, where it should get ${should.slice(0, 80)}.`;
      }
    }
  }
  return null;
}

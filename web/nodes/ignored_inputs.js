// Greys out the widgets that a node's other choices leave without effect. They are saved and queued all the same.

import { after, widgetOf } from "../comfyui.js";

/** Each input's `ignored_when`, from the schema: the values of other inputs, any one of which makes it idle. */
function rulesOf(node) {
  const { required, optional } = node.constructor.nodeData.input;
  return Object.entries({ ...required, ...optional })
    .filter(([, [, options]]) => options?.ignored_when)
    .map(([name, [, options]]) => [name, Object.entries(options.ignored_when)]);
}

export function greyIgnoredInputs(node) {
  const rules = rulesOf(node);
  const linked = (name) => node.inputs.some((input) => input.name === name && input.link != null);
  // A linked value is not known until the prompt runs.
  const holds = ([name, values]) => !linked(name) && values.includes(widgetOf(node, name).value);

  function refresh() {
    for (const [name, conditions] of rules) widgetOf(node, name).disabled = !linked(name) && conditions.some(holds);
  }

  for (const name of new Set(rules.flatMap(([, conditions]) => conditions.map(([name]) => name)))) {
    after(widgetOf(node, name), "callback", refresh);
  }
  for (const event of ["onAdded", "onConfigure", "onConnectionsChange"]) after(node, event, refresh);
  // A subgraph copies the state of a widget as it promotes it, and its copy would stay grey for good.
  after(node, "onConnectInput", (slot) => {
    const widget = widgetOf(node, node.inputs[slot]?.name);
    if (widget) widget.disabled = false;
    queueMicrotask(refresh);
  });
  refresh();
}

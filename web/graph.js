// Graph helpers. Switching tabs or undoing may recreate every node, so lasting state is keyed by ids and not by node.
import { app } from "../../scripts/app.js";

// Yields [executionId, node] for every node of the open workflow. Inside a subgraph, the id is "host:inner".
export function* iterateNodes(graph = app.rootGraph, prefix = "") {
  for (const node of graph.nodes) {
    yield [`${prefix}${node.id}`, node];
    if (node.subgraph) yield* iterateNodes(node.subgraph, `${prefix}${node.id}:`);
  }
}

export const listNodes = (...types) =>
  [...iterateNodes()].map(([, node]) => node).filter((node) => types.includes(node.type));

// Calls `listener` after a workflow is loaded or its tab is selected. Newer frontends load nothing for a tab.
export function addGraphOpenListener(name, listener) {
  const defer = () => void setTimeout(listener); // The tab becomes the active one after both events.
  const setup = () => app.canvas.canvas.addEventListener("litegraph:set-graph", defer);
  app.registerExtension({ name: `${name}.GraphOpenListener`, setup, afterConfigureGraph: defer });
}

export const findWidget = (node, name) => node.widgets?.find((widget) => widget.name == name);

// Calls `listener` before each call of `object[name]`, which need not exist.
export function prependListener(object, name, listener) {
  const original = object[name];
  object[name] = function (...values) {
    listener.apply(this, values);
    return original?.apply(this, values);
  };
}

// A read-only text widget that is as tall as its text. ComfyUI's own shows three lines, and breaks inside words.
import { findWidget } from "./graph.js";

const WIDGET_NAME = "splatent_text", MARGIN = 6;
const STYLE = `color: var(--input-text); font-size: 12px; line-height: 15px; padding: 0 9px;
  white-space: pre-line; overflow-wrap: anywhere;`;

// Keeps a node's spare height, if it had any when the text appeared, and otherwise fits the node to its widgets.
function fitNodeHeight(node, originalHeight) {
  node.setSize([node.size[0], Math.max(originalHeight, node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
}

function addTextWidget(node) {
  const container = document.createElement("div"), paragraph = container.appendChild(document.createElement("div"));
  paragraph.style.cssText = STYLE;
  const originalHeight = node.size[1];
  let height = 0;
  const widget = node.addDOMWidget(WIDGET_NAME, WIDGET_NAME, container, {
    getValue: () => paragraph.textContent,
    getMinHeight: () => height,
    getMaxHeight: () => height,
    hideOnZoom: false,
    margin: MARGIN,
    serialize: false,
  });
  const observer = new ResizeObserver(() => {
    if (!paragraph.offsetHeight) return; // The node is off screen or collapsed.
    height = paragraph.offsetHeight + 2 * MARGIN;
    fitNodeHeight(node, originalHeight);
  });
  observer.observe(paragraph);
  const removeFromNode = () => {
    observer.disconnect();
    node.removeWidget(widget);
    fitNodeHeight(node, originalHeight);
  };
  return Object.assign(widget, { serialize: false, paragraph, removeFromNode });
}

// An empty `text` removes the widget.
export function showText(node, text, isError) {
  const widget = findWidget(node, WIDGET_NAME);
  if (!text) return widget?.removeFromNode();
  const { paragraph } = widget ?? addTextWidget(node);
  if (paragraph.textContent != text) paragraph.textContent = text; // Assigning would drop the user's selection.
  paragraph.style.boxShadow = isError ? "inset 3px 0 var(--error-text)" : "";
}

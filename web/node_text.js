// Routes the text that nodes/frontend.py sends to the nodes of the workflow that queued the job.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";
import { addGraphOpenListener, iterateNodes, prependListener } from "./graph.js";
import { showText } from "./text_widget.js";

const messagesByWorkflowId = new Map(); // Each value maps an execution id to { text, is_error, is_running }.
let job = {};

// A subgraph's host node shows the messages of the nodes inside it.
function showMessages() {
  const messages = [...(messagesByWorkflowId.get(app.rootGraph.id) ?? [])];
  for (const [nodeId, node] of iterateNodes()) {
    const own = messages.filter(([id, { text }]) => text && `${id}:`.startsWith(`${nodeId}:`)).map(([, own]) => own);
    showText(node, own.map(({ text }) => text).join("\n"), own.some(({ is_error }) => is_error));
  }
}

// Resolves to undefined for a job that was queued through the API with no workflow.
async function fetchWorkflowId(promptId) {
  const response = await api.fetchApi(`/jobs/${encodeURIComponent(promptId)}`);
  return (await response.json()).workflow_id;
}

// Calls `update(messages, detail)` for each event, in order, with the messages of the job's workflow.
function addJobListener(eventType, update) {
  api.addEventListener(eventType, async ({ detail }) => {
    if (job.promptId != detail.prompt_id) {
      const workflowId = fetchWorkflowId(detail.prompt_id).catch(() => undefined);
      job = { promptId: detail.prompt_id, workflowId: Promise.resolve(job.workflowId).then(() => workflowId) };
    }
    const workflowId = await job.workflowId;
    if (!workflowId) return;
    if (!messagesByWorkflowId.has(workflowId)) messagesByWorkflowId.set(workflowId, new Map());
    update(messagesByWorkflowId.get(workflowId), detail);
    showMessages();
  });
}

function clearNodeMessage(node) {
  for (const [nodeId, other] of iterateNodes())
    if (other == node && messagesByWorkflowId.get(app.rootGraph.id)?.delete(nodeId)) showText(node, "");
}

addGraphOpenListener("Splatent.NodeText", showMessages);
app.registerExtension({
  name: "Splatent.NodeText",
  setup() {
    addJobListener("execution_start", (messages) => messages.clear());
    addJobListener("splatent.text", (messages, message) => messages.set(message.node, message));
    addJobListener("executed", (messages, { node, output }) => {
      if (output?.splatent_text) messages.set(node, { text: [...new Set(output.splatent_text.flat())].join("\n") });
    });
    // A server that has crashed sends no last message.
    api.addEventListener("reconnecting", () => {
      for (const messages of messagesByWorkflowId.values())
        for (const [nodeId, { is_running }] of messages) if (is_running) messages.delete(nodeId);
      showMessages();
    });
  },
  nodeCreated(node) {
    if (!node.comfyClass?.startsWith("Splatent")) return;
    for (const widget of node.widgets ?? []) prependListener(widget, "callback", () => clearNodeMessage(node));
  },
});

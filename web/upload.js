// Adds an upload button and drag and drop to Load Views and Load Photos, for a video, a zip, a directory or photos.
import { app } from "../../scripts/app.js";
import { addGraphOpenListener, findWidget, listNodes, prependListener } from "./graph.js";
import { collectDroppedFiles, pairWithNames, postFiles } from "./upload_request.js";

const NODE_TYPES = ["SplatentLoadViews", "SplatentLoadPhotos"], BUTTON_LABEL = "upload, or drop files here";
// By tab, as copies of a workflow have the same ids: each node's latest upload, until the node has taken its `name`.
const uploadsByTab = new WeakMap();

const getActiveTab = () => app.extensionManager.workflow.activeWorkflow ?? app;
const getUploads = (tab = getActiveTab()) => uploadsByTab.get(tab) ?? uploadsByTab.set(tab, new Map()).get(tab);
const getUploadKey = (node) => `${node.graph?.id}/${node.id}`;
const showToast = (options) => app.extensionManager.toast.add({ summary: "Upload", ...options });

// Updates the open workflow's nodes. An upload that ends in another tab waits here until that tab is opened.
function updateNodes() {
  for (const node of listNodes(...NODE_TYPES)) {
    const upload = getUploads().get(getUploadKey(node)), source = findWidget(node, "folder");
    findWidget(node, "upload").label = upload && !upload.name ? `cancel the upload (${upload.percent}%)` : BUTTON_LABEL;
    if (upload?.name) {
      getUploads().delete(getUploadKey(node));
      if (!source.options.values.includes(upload.name)) source.options.values.push(upload.name);
      source.value = upload.name;
      source.callback?.(upload.name);
    }
    node.setDirtyCanvas(true);
  }
}

// Returns whether there was an upload to cancel.
function cancelUpload(node) {
  getUploads().get(getUploadKey(node))?.controller.abort();
  if (!getUploads().delete(getUploadKey(node))) return false;
  updateNodes();
  return true;
}

// `files` may be a promise. The upload is registered at once, so that the order of the user's choices decides.
function startUpload(node, files) {
  cancelUpload(node);
  const uploads = getUploads(), key = getUploadKey(node), upload = { controller: new AbortController(), percent: 0 };
  const updateUpload = (fields) => (Object.assign(upload, fields), updateNodes());
  uploads.set(key, upload);
  upload.completion = Promise.resolve(files)
    .then((files) => postFiles(files, upload.controller.signal, (percent) => updateUpload({ percent })))
    .then((name) => updateUpload({ name }), (error) => {
      if (upload.controller.signal.aborted) return;
      uploads.delete(key);
      updateNodes();
      showToast({ severity: "error", detail: error.message });
    });
  updateNodes();
}

// Resolves to whether the open workflow can run: its uploads have succeeded, and it is still open.
async function waitForUploads() {
  const activeNodes = listNodes(...NODE_TYPES).filter((node) => node.mode == LiteGraph.ALWAYS);
  const pending = activeNodes.map((node) => getUploads().get(getUploadKey(node))).filter(Boolean);
  if (!pending.length) return true;
  const tab = getActiveTab();
  showToast({ severity: "info", detail: "The run starts when the upload ends.", life: 5000 });
  await Promise.all(pending.map(({ completion }) => completion));
  if (pending.every(({ name }) => name) && getActiveTab() == tab) return waitForUploads();
  const reason = getActiveTab() == tab ? "the upload did not finish" : "its workflow is no longer open";
  showToast({ severity: "warn", detail: `The run did not start, as ${reason}. Press Run again.`, life: 10000 });
  return false;
}

function chooseFiles(node) {
  const input = Object.assign(document.createElement("input"), { type: "file", multiple: true });
  input.onchange = () => input.files.length && startUpload(node, pairWithNames(input.files));
  input.click();
}

addGraphOpenListener("Splatent.Upload", updateNodes);
app.registerExtension({
  name: "Splatent.Upload",
  setup() {
    const queuePrompt = app.queuePrompt.bind(app);
    app.queuePrompt = async (...values) => (await waitForUploads()) && queuePrompt(...values);
  },
  nodeCreated(node) {
    if (!NODE_TYPES.includes(node.comfyClass)) return;
    const onClick = () => cancelUpload(node) || chooseFiles(node);
    const button = node.addWidget("button", "upload", null, onClick, { serialize: false });
    Object.assign(button, { label: BUTTON_LABEL, serialize: false });
    prependListener(findWidget(node, "folder"), "callback", () => cancelUpload(node));
    node.onDragOver = (event) => event.dataTransfer.types.includes("Files");
    node.onDragDrop = ({ dataTransfer }) => (startUpload(node, collectDroppedFiles(dataTransfer)), true);
  },
});

// Keeps Load Scene's list of files current. ComfyUI reads it once, when the page loads.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";
import { findWidget, listNodes } from "./graph.js";

const NODE_TYPE = "SplatentLoadScene";
const isSceneFile = (name) => /\.safetensors$/i.test(name);

// A node that shows the placeholder for an empty list takes the first file.
async function refreshSceneLists() {
  if (!listNodes(NODE_TYPE).length) return;
  const definitions = await (await api.fetchApi(`/object_info/${NODE_TYPE}`)).json();
  const [, { options }] = definitions[NODE_TYPE].input.required.file;
  for (const node of listNodes(NODE_TYPE)) {
    const widget = findWidget(node, "file");
    widget.options.values = options;
    if (!isSceneFile(widget.value) && isSceneFile(options[0])) {
      widget.value = options[0];
      widget.callback?.(options[0]);
    }
    node.setDirtyCanvas(true);
  }
}

app.registerExtension({
  name: "Splatent.SceneList",
  setup() {
    api.addEventListener("executed", ({ detail: { output } }) => {
      if (output?.files?.some(({ filename }) => isSceneFile(filename))) refreshSceneLists();
    });
  },
  nodeCreated(node) {
    if (node.comfyClass == NODE_TYPE) setTimeout(refreshSceneLists); // The node is not in the graph yet.
  },
  refreshComboInNodes: refreshSceneLists,
});

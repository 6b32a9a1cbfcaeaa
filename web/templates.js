// Lists the quick start first among this pack's templates, and opens each at a zoom at which text is drawn.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";

const FIRST_TEMPLATE = "splatent_quick_start";

// The server lists templates in directory order, which is arbitrary on macOS and Linux.
const getUnsortedTemplates = api.getWorkflowTemplates;
api.getWorkflowTemplates = async function (...args) {
  const namesByPack = await getUnsortedTemplates.apply(this, args);
  for (const names of Object.values(namesByPack))
    if (names.includes(FIRST_TEMPLATE))
      names.sort((a, b) => (b == FIRST_TEMPLATE) - (a == FIRST_TEMPLATE) || a.localeCompare(b));
  return namesByPack;
};

// The Templates dialog ignores a workflow's saved viewport, and zooms out until the graph fills 75% of the window.
let savedViewport;

app.registerExtension({
  name: "Splatent.Templates",
  beforeConfigureGraph({ extra }) {
    savedViewport = extra?.splatent_template && structuredClone(extra.ds);
    delete extra?.splatent_template; // From now on, the viewport is the user's.
  },
  // At the default size of 10 px, a note is illegible once the whole graph is in view.
  loadedGraphNode({ properties, widgets }) {
    const fontSize = Number(properties?.splatent_font_size);
    if (fontSize) widgets?.[0]?.element?.style.setProperty("--comfy-textarea-font-size", `${fontSize}px`);
  },
  afterConfigureGraph() {
    if (!savedViewport || app.canvas.ds.scale >= savedViewport.scale) return;
    Object.assign(app.canvas.ds, savedViewport);
    app.canvas.setDirty(true, true);
  },
});

// Builds one plan in ComfyUI's page, and returns it as [UI-format workflow, API-format workflow].
async ({ groups, note }) => {
  const NODE_WIDTH = 280, NOTE_WIDTH = 370, COLUMN_GAP = 24, GROUP_PADDING = 12, GROUP_GAP = 8, TOP = 76, ROW_GAP = 44;
  const GROUP_COLOURS = ["#3f789e", "#8A8", "#a1309b", "#b58b2a"];
  // Free height under a node: for the text that a Splatent node gains, and for previews.
  const TEXT_HEIGHT = 58, LOADER_TEXT_HEIGHT = 110, PREVIEW_HEIGHT = 230;
  const PREVIEW_TYPES = [
    ...["FitGaussians", "BakeSplat", "SetSubject", "AddViews", "RepaintScene", "PlotCameras"].map((name) => `Splatent${name}`),
    "KSampler", "SaveImage", "SaveVideo", "PreviewImage", "MaskPreview",
  ];
  const VIEWER_TYPES = ["PreviewGaussianSplat", "SaveGaussianSplat", "SaveGLB"];
  const VIEWER_SIZE = [480, 560], PROMPT_HEIGHT = 100, NOTE_FONT_SIZE = 17;
  // The frontend draws no text below a zoom of 8 / 14. The origin clears the sidebar and the toolbar, in pixels.
  const ZOOM = 0.6, ORIGIN = [68, 100], MAX_HEIGHT = 1040;

  // The frontend caches widget values by graph id and node id, so each workflow needs a new graph id.
  await app.loadGraphData({ id: crypto.randomUUID(), version: 0.4, nodes: [], links: [], last_node_id: 0, last_link_id: 0 });
  const specs = groups.flatMap(([_, columns]) => columns.flat());
  const nodes = Object.fromEntries(specs.map((spec) => [spec.key, app.graph.add(LiteGraph.createNode(spec.class_type))]));

  function setInput(node, name, value) {
    if (String(value).startsWith("@")) {
      const [source, output] = value.slice(1).split(".");
      if (!nodes[source].connect(Number(output ?? 0), node, node.findInputSlot(name))) throw `${node.type}.${name}`;
      return;
    }
    if (value.url) node.properties.models = [value];
    node.widgets.find((widget) => widget.name == name).value = value.url ? value.name : value;
  }

  // Returns the height that the node needs. Call it after setInput, as a combo's value can add widgets.
  function resizeNode(node, { title, is_collapsed }) {
    const height = node.type == "CLIPTextEncode" ? PROMPT_HEIGHT : node.computeSize()[1];
    node.title = title || node.title;
    node.setSize(VIEWER_TYPES.includes(node.type) ? VIEWER_SIZE : [NODE_WIDTH, height]);
    if (is_collapsed) node.collapse();
    const textHeight = /^SplatentLoad(Views|Photos)/.test(node.type) ? LOADER_TEXT_HEIGHT : TEXT_HEIGHT;
    const growth = PREVIEW_HEIGHT * PREVIEW_TYPES.includes(node.type) + textHeight * node.type.startsWith("Splatent");
    return is_collapsed ? 0 : node.size[1] + growth;
  }

  for (const { key, inputs } of specs)
    for (const [name, values] of Object.entries(inputs))
      for (const value of [values].flat()) setInput(nodes[key], name, value);

  let x = NOTE_WIDTH + GROUP_GAP, bottom = 0;
  const groupExtents = groups.map(([_, columns]) => {
    const left = x;
    x += GROUP_PADDING;
    for (const column of columns) {
      let y = TOP;
      for (const spec of column) {
        nodes[spec.key].pos = [x, y];
        y += resizeNode(nodes[spec.key], spec) + ROW_GAP;
      }
      x += Math.max(...column.map(({ key }) => nodes[key].size[0])) + COLUMN_GAP;
      bottom = Math.max(bottom, Math.min(y - ROW_GAP + GROUP_PADDING, MAX_HEIGHT));
    }
    x += GROUP_PADDING - COLUMN_GAP + GROUP_GAP;
    return [left, x - GROUP_GAP - left];
  });
  groupExtents.forEach(([left, width], index) => {
    const group = new LiteGraph.LGraphGroup(groups[index][0]);
    app.graph.add(group);
    Object.assign(group, { pos: [left, 0], size: [width, bottom], color: GROUP_COLOURS[index] });
  });
  const noteNode = app.graph.add(LiteGraph.createNode("MarkdownNote"));
  Object.assign(noteNode, { title: "Read me", pos: [0, LiteGraph.NODE_TITLE_HEIGHT] });
  noteNode.setSize([NOTE_WIDTH, bottom - LiteGraph.NODE_TITLE_HEIGHT]);
  noteNode.widgets[0].value = note;
  noteNode.properties.splatent_font_size = NOTE_FONT_SIZE;

  const workflow = JSON.parse(JSON.stringify(app.graph.serialize()));
  delete workflow.id;
  // web/templates.js reads `splatent_template` and `splatent_font_size`.
  workflow.extra = { ds: { scale: ZOOM, offset: ORIGIN.map((pixels) => Math.round(pixels / ZOOM)) }, splatent_template: true };
  await app.loadGraphData({ ...structuredClone(workflow), id: crypto.randomUUID() });
  return [workflow, (await app.graphToPrompt()).output];
}

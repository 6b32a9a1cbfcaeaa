"""Opens, edits, runs and measures the shipped workflows in ComfyUI's page."""

import json
from itertools import combinations

import av
import numpy as np
import torch
from support.browser import drop_files, get_widget_expression, queue_prompt, wait_for_outcome
from support.comfy_server import ROOT
from support.graphs import SMALL_WIDGET_VALUES

TEMPLATE_NAMES = sorted(path.stem.removeprefix("splatent_") for path in (ROOT / "workflows").glob("*.json"))
VIEWPORT = {"width": 1280, "height": 800}
_SMALL_TEMPLATE_VALUES = SMALL_WIDGET_VALUES | {"max_photos": 3, "resolution_level": 0, "azimuth_count": 2}
_SMALL_TEMPLATE_VALUES |= {"elevation_count": 1, "quality": "draft", "max_gaussians": 1000}
_ERROR_KEYS = "node_type", "exception_message", "traceback"

_BOUNDS_SCRIPT = """() => {
    app.canvas.draw(true, true);
    const {scale, offset} = app.canvas.ds;
    return app.graph.nodes.map(node => {
        const [x, y, width, height] = node.getBounding(), [left, top] = [x + offset[0], y + offset[1]];
        return [`${node.title} #${node.id}`, [left, top, left + width, top + height].map(value => value * scale)];
    });
}"""


def load_workflow(name, directory="workflows"):
    return json.loads((ROOT / directory / f"splatent_{name}.json").read_text())


class Editor:
    """The open graph. A node is named by its title, which must be unique."""

    def __init__(self, server, page):
        self.server, self.page, self._events = server, page, {}
        page.set_viewport_size(VIEWPORT)
        page.keyboard.press("Escape")
        page.evaluate("app.canvas.maximumFps = 2")  # With no GPU, redrawing a progress bar takes a whole core.
        page.evaluate(
            """() => { window.findNode = title => {
                const nodes = app.graph.findNodesByTitle(title);
                if (nodes.length != 1) throw new Error(`${nodes.length} nodes have the title ${title}`);
                return nodes[0];
            } }"""
        )

    def open_template(self, name):
        """Open it as the Templates dialog does."""
        script = "([workflow, name]) => app.loadGraphData(workflow, true, true, name, {openSource: 'template'})"
        self.page.evaluate(script, [load_workflow(name), name])

    def shrink_graph(self):
        """Reduce image sizes, frame counts and step counts. Links stay as they are."""
        self.set_widgets(**_SMALL_TEMPLATE_VALUES)
        for node in self.export_prompt().values():
            inputs, title = node["inputs"], node["_meta"]["title"]
            is_large = isinstance(inputs.get("width"), int) and inputs["width"] > 96
            if is_large or inputs.get("video_model", "none") != "none":
                self.set_widgets(title, width=96, height=64)
            if inputs.get("max_frames"):
                self.set_widgets(title, max_frames=5)
            if node["class_type"] == "MoGeInference":
                self.set_widgets("Load Photos", max_photos=1)
            if node["class_type"] == "SplatToMesh":
                self.set_widgets(title, resolution=64, min_component=0)
            if inputs.get("isolate"):  # A subject cannot be told from its floor in fewer pixels.
                self.set_widgets(max_side=96, max_views=12)

    def open_small_template(self, name, recipe=""):
        """`recipe` is the instruction of the template's note that the caller will follow."""
        self.open_template(name)
        assert recipe in self.get_note()
        self.shrink_graph()

    def get_note(self):
        return self.page.evaluate("findNode('Read me').widgets[0].value")

    def set_widgets(self, title=None, /, **values):
        """Set the named widgets of one node, or of every node that has them."""
        script = """([title, values]) => (title ? [findNode(title)] : app.graph.nodes)
            .flatMap(node => node.widgets ?? []).filter(widget => widget.name in values)
            .map(widget => (widget.value = values[widget.name], widget.name))"""
        changed_names = self.page.evaluate(script, [title, values])
        assert title is None or set(changed_names) == set(values)

    def add_node(self, class_type, title=None, /, **values):
        """Add a node with its default widgets and `values`, and return its title."""
        script = "([type, title]) => app.graph.add(LiteGraph.createNode(type, title ?? undefined)).title"
        title = self.page.evaluate(script, [class_type, title])
        self.set_widgets(title, **values)
        return title

    def connect_sockets(self, source, output_name, target, input_name):
        script = """([source, output, target, input]) =>
            !!findNode(source).connect(output, findNode(target), findNode(target).findInputSlot(input))"""
        assert self.page.evaluate(script, [source, output_name, target, input_name])

    def remove_link(self, title, input_name):
        assert self.page.evaluate("([title, input]) => findNode(title).disconnectInput(input)", [title, input_name])

    def select_node(self, title):
        self.page.evaluate("title => (app.canvas.selectNode(findNode(title)), app.canvas.canvas.focus())", title)

    def export_prompt(self):
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def drop_files(self, title, *paths):
        """Drop files on a loader, and wait for their upload."""
        source = get_widget_expression(f"findNode({json.dumps(title)})", "folder") + ".value"
        old_source = self.page.evaluate(source)
        drop_files(self.page, f"findNode({json.dumps(title)})", *paths)
        self.page.wait_for_function(f"old => {source} != old", arg=old_source, timeout=120_000, polling=100)

    def run_graph(self):
        """Run the graph, and return the sorted paths of its new files in the output directory."""
        output_directory = self.server.base / "output"
        old_paths = set(output_directory.rglob("*.*"))
        with self.page.expect_response(lambda r: r.url.endswith("/prompt") and r.request.method == "POST") as response:
            queue_prompt(self.page)
        queued = response.value.json()
        assert response.value.ok and not queued["node_errors"], queued
        outcome, route = wait_for_outcome(self.page), f"/history/{queued['prompt_id']}"
        while not (history := self.server.call_api(route)):  # The entry is stored after the last event.
            self.page.wait_for_timeout(50)
        self._events = dict(history[queued["prompt_id"]]["status"]["messages"])
        assert outcome == "execution_success", [self._events[outcome].get(key) for key in _ERROR_KEYS]
        return sorted(set(output_directory.rglob("*.*")) - old_paths)

    def is_cached(self, title):
        """Whether the last run reused the node's result."""
        return (
            self.page.evaluate("title => `${findNode(title).id}`", title) in self._events["execution_cached"]["nodes"]
        )

    def evaluate_outputs(self, *outputs):
        """Run the graph, and return the value of each (title, output name)."""
        for index, output in enumerate(outputs):
            self.connect_sockets(*output, self.add_node("ProbeSave", f"Probe {index}"), "value")
        self.run_graph()
        script = "index => app.nodeOutputs[findNode(`Probe ${index}`).id].files[0].filename"
        values = [torch.load(self.server.base / "output" / self.page.evaluate(script, i)) for i in range(len(outputs))]
        self.page.evaluate("app.graph.findNodesByType('ProbeSave').forEach(node => app.graph.remove(node))")
        return values

    def wait_for_previews(self):
        """Wait until each node that output an image or a video shows it. That is when the node grows."""
        script = """() => (app.canvas.draw(true, true), app.graph.nodes.every(node =>
            !app.nodeOutputs[node.id]?.images || node.imgs?.length || node.videoContainer?.firstChild))"""
        self.page.wait_for_function(script, polling=100)

    def get_node_bounds(self):
        """The left, top, right and bottom of each node by title, in window pixels."""
        return dict(self.page.evaluate(_BOUNDS_SCRIPT))

    def list_overlaps(self):
        return [
            (first, second)
            for (first, a), (second, b) in combinations(self.get_node_bounds().items(), 2)
            if a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
        ]


def decode_frames(path):
    """(N, H, W, 3) floats in 0..255, from a video or an image."""
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(float)

"""Draw the README's image of the graph, as a screenshot of the four main nodes in a real ComfyUI."""

import sys
import tempfile
from io import BytesIO
from pathlib import Path

from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.comfy_server import ROOT, open_browser_page, start_server  # noqa: E402

GRAPH_SCRIPT = """() => {
    app.graph.clear();
    const names = ["LoadViews", "FitGaussians", "CameraPath", "ReferenceRefine"];
    const [views, fit, path, refine] = names.map((name, index) => {
        const node = app.graph.add(LiteGraph.createNode("Splatent" + name));
        node.pos = [130 + 320 * index, index == 2 ? 300 : 240];
        node.setSize([270, node.computeSize()[1]]);
        return node;
    });
    const links = [[views, fit, "views"], [fit, path, "scene"], [fit, refine, "scene"], [path, refine, "cameras"]];
    for (const [source, target, input] of links) source.connect(0, target, target.findInputSlot(input));
    Object.assign(app.canvas.ds, {scale: 1, offset: [0, 0]});
    app.canvas.draw(true, true);
    const {x, y} = app.canvas.canvas.getBoundingClientRect();
    const bottom = Math.max(...app.graph.nodes.map(node => node.pos[1] + node.size[1]));
    return {x: x + 110, y: y + 170, width: 1270, height: bottom - 150};
}"""

if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as base,
        start_server(Path(base), Path(base)) as server,
        open_browser_page(server) as page,
    ):
        page.locator("#splash-loader").wait_for(state="hidden")
        page.get_by_test_id("queue-button").wait_for()
        screenshot = page.screenshot(clip=page.evaluate(GRAPH_SCRIPT))
        Image.open(BytesIO(screenshot)).save(ROOT / "docs/graph.webp", quality=85)

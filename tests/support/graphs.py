"""Graphs that the node tests share."""

import json

import torch
from support.comfy_server import VAE_FILE, Graph

RENDER_SPLAT_SETTINGS = {
    "frames": 1,
    "splat_scale": 1,
    "sharpen": 1,
    "headlight_shading": 0,
    "opacity_threshold": 0,
    "render_style": "color",
    "background": "#000000",
}
"""Widget values with which ComfyUI's Render Splat draws a splat unaltered."""


class SceneGraph(Graph):
    """Loads, encodes, fits and splats four views. Tests share these nodes, so the server caches the fit."""

    def __init__(self):
        self.vae = self.add_node("VAELoader", vae_name=VAE_FILE)()
        self.load = self.add_node("SplatentLoadViews", folder="four views", max_side=96)
        self.encode = self.add_node("SplatentEncodeLatents", views=self.load(), vae=self.vae)
        self.scene = self.add_node("SplatentFitGaussians", views=self.encode(), preset="fast", seed=0)()
        self.cameras = self.load(1)
        self.splat = self.add_node("SplatentSplatCamera", scene=self.scene, cameras=self.cameras)

    def with_vae(self, vae):
        self[self.encode()[0]]["inputs"]["vae"] = vae
        return self

    def add_grid_refine(self, references=3, refiner="splatent_checkpoint.pkl", weight_dtype="fp32", **inputs):
        defaults = {
            "model": self.add_node("SplatentLoadRefiner", refiner=refiner, weight_dtype=weight_dtype)(),
            "conditioning": self.add_node("ProbePrompt", width=1024)(),
            "latent": self.splat(),
            "input_gain": 1.0,
        }
        inputs = defaults | inputs | {"scene": self.scene, "cameras": self.cameras, "references": references}
        return self.add_node("SplatentGridRefine", **inputs)()


def evaluate_links(server, graph, *links):
    """Run `graph` and return the value of each link."""
    for link in links:
        graph.add_node("ProbeSave", value=link)
    return [torch.load(path) for path in server.run_graph(graph)]


SMALL_WIDGET_VALUES = {"max_side": 64, "frames": 2, "preset": "fast", "steps": 2, "max_views": 6, "resolution": 140}


def load_api_workflow(path):
    return Graph(json.loads((path.parent / "api" / path.name).read_text()))

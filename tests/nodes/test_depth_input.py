import pytest
import torch
from support.comfy_server import Graph
from support.graphs import evaluate_links

from splatent_core.demo import trace_depth


def test_depth_geometry_changes_the_fit_and_a_wrong_count_is_named(server, views):
    depth = torch.stack([trace_depth(camera).float() for camera in views.cameras[range(4)]])
    torch.save({"depth": 3 * depth}, server.base / "input/depth.pt")
    torch.save(depth[:3, ..., None].nan_to_num(), server.base / "input/three_depths.pt")
    graph = Graph()
    load = graph.add_node("SplatentLoadViews", folder="four views", max_side=160)

    def add_fit(file_name=None):
        inputs = {"depth": graph.add_node("ProbeLoad", name=file_name)()} if file_name else {}
        scene = graph.add_node("SplatentFitGaussians", views=load(), preset="fast", seed=0, **inputs)()
        return graph.add_node("SplatentSplatCamera", scene=scene, cameras=load(1))(1)

    assert not torch.equal(*evaluate_links(server, graph, add_fit(), add_fit("depth.pt")))
    with pytest.raises(RuntimeError, match="3 maps, but there are 4 views"):
        evaluate_links(server, graph, add_fit("three_depths.pt"))

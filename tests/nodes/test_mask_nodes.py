"""Mask Views and Erase Object in a graph."""

import pytest
from support.graphs import SceneGraph, evaluate_links


def add_rectangle_mask(graph, x, y, width, height):
    background = graph.add_node("SolidMask", value=0.0, width=96, height=56)()
    rectangle = graph.add_node("SolidMask", value=1.0, width=width, height=height)()
    return graph.add_node("MaskComposite", destination=background, source=rectangle, x=x, y=y, operation="add")()


def add_holes(graph, scene):
    return graph.add_node("SplatentReferenceRefine", scene=scene, cameras=graph.cameras)(2)


def test_mask_views_leaves_holes_where_no_photo_is_usable(server):
    graph = SceneGraph()
    mask = add_rectangle_mask(graph, 0, 0, 96, 20)
    views = graph.add_node("SplatentMaskViews", views=graph.load(), mask=mask, mode="ignore")()
    scene = graph.add_node("SplatentFitGaussians", views=views, preset="fast", seed=0)()
    [holes] = evaluate_links(server, graph, add_holes(graph, scene))
    assert holes[:, :12].mean() > 0.9 and holes[:, 30:].mean() < 0.1


def test_erase_object_leaves_holes_and_checks_the_mask_count(server):
    graph = SceneGraph()
    camera = graph.add_node("SplatentPickCameras", cameras=graph.cameras, start=1, count=1, step=1)()
    inputs = {"scene": graph.scene, "mask": add_rectangle_mask(graph, 38, 12, 24, 24)}
    scene = graph.add_node("SplatentEraseObject", cameras=camera, **inputs)()
    before, after = evaluate_links(server, graph, add_holes(graph, graph.scene), add_holes(graph, scene))
    assert before[1, 12:36, 38:62].mean() < 0.05 < 0.3 < after[1, 12:36, 38:62].mean() and after[1, :, :20].mean() < 0.1
    scene = graph.add_node("SplatentEraseObject", cameras=graph.cameras, **inputs)()
    with pytest.raises(RuntimeError, match="1 masks for 4 cameras"):
        evaluate_links(server, graph, add_holes(graph, scene))

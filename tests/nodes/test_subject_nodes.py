"""Set Subject and Crop Scene in a graph."""

from support.graphs import Graph, evaluate_links

from splatent_core.formats.scene_file import save_scene

BOX = {"width": 1.0, "height": 0.3, "depth": 1.0, "right": 0.0, "up": 0.05, "forward": 0.0, "rotation": 0.0}


def load_demo_scene(server, scene):
    """Return a graph, and links to the demo scene and to two cameras."""
    save_scene(scene, server.base / "input/subject_demo.safetensors")
    graph = Graph()
    loaded = graph.add_node("SplatentLoadScene", file="subject_demo.safetensors")()
    cameras = graph.add_node(
        "SplatentCameraDome", scene=loaded, azimuth_count=2, elevation_count=1, width=96, height=64
    )
    return graph, loaded, cameras()


def test_transparent_subject_has_rgba_images_and_a_new_background_keeps_its_alpha(server, scene):
    graph, loaded, cameras = load_demo_scene(server, scene)
    links = []
    for settings in ({"background": "transparent", "shadow": 0.6}, {"background": "#00ff00"}):
        subject = graph.add_node("SplatentSetSubject", scene=loaded, isolate=True, **settings)()
        refine = graph.add_node("SplatentReferenceRefine", scene=subject, cameras=cameras)
        links += [refine(1), refine(6)]
    rgba, alpha, green, green_alpha = evaluate_links(server, graph, *links)
    assert rgba.shape == (2, 64, 96, 4) and green[0, 0, 0].tolist() == [0, 1, 0] and (alpha == green_alpha).all()
    assert 0.1 < alpha.mean() < rgba[..., 3].mean() < 0.7


def test_crop_scene_keeps_a_box_and_previews_it(server, scene):
    graph, loaded, cameras = load_demo_scene(server, scene)
    crop = graph.add_node("SplatentCropScene", scene=loaded, invert=False, **BOX)
    refine = graph.add_node("SplatentReferenceRefine", scene=crop(), cameras=cameras)
    alpha, preview = evaluate_links(server, graph, refine(6), crop(1))
    assert preview.shape == (4, 104, 160, 3) and 0.1 < alpha.mean() < 0.7

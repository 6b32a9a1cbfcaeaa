"""Bake Splat in ComfyUI, rendered by ComfyUI's own Render Splat."""

from support.graphs import RENDER_SPLAT_SETTINGS, SceneGraph, evaluate_links

from splatent_core.measure.metrics import compute_psnr


def test_render_splat_shows_a_baked_splat_sharper_than_the_fit(server):
    graph = SceneGraph()
    camera = graph.add_node("SplatentPickCameras", cameras=graph.cameras, start=1, count=1, step=1)()
    viewer = graph.add_node("SplatentCamerasToViewer", scene=graph.scene, cameras=camera)
    splats = (
        graph.add_node("SplatentSceneToSplat", scene=graph.scene)(),
        graph.add_node("SplatentBakeSplat", scene=graph.scene, quality="draft", max_gaussians=0, sh_degree=0)(),
    )
    renders = [
        graph.add_node(
            "RenderSplat", splat=splat, camera_info=viewer(), width=viewer(1), height=viewer(2), **RENDER_SPLAT_SETTINGS
        )()
        for splat in splats
    ]
    photos, (plain,), (baked,) = evaluate_links(server, graph, graph.load(2), *renders)
    assert compute_psnr(baked, photos[1]) > compute_psnr(plain, photos[1]) + 1

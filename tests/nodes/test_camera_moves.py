"""Camera Path and chained Camera Moves, run from the page."""

import pytest
from support.browser import open_graph, run_prompt
from support.comfy_server import Graph
from support.subjects import create_statue_scene, measure_bounds

from splatent_core.formats.scene_file import save_scene
from splatent_core.formats.source import load_cameras
from splatent_core.motions import MOTIONS


def test_motions_and_chained_moves_stay_on_the_subject(server, page):
    scene = create_statue_scene(elevations=(0, 30), aim=(0, 0, -0.25), radii=(0.05, 0.08, 0.12))
    save_scene(scene, server.base / "input/statue.safetensors")
    graph, landscape = Graph(), {"width": 112, "height": 64}
    loaded = graph.add_node("SplatentLoadScene", file="statue.safetensors")()

    def add_move(**inputs):
        return graph.add_node("SplatentCameraMove", scene=loaded, frames=10, **inputs)()

    links = {"eased": add_move(push=0.3, after=add_move(orbit=30), **landscape)}
    links["linear"] = add_move(orbit=-720, easing="linear", after=add_move(orbit=720, easing="linear"), **landscape)
    for motion in MOTIONS:
        links[motion] = graph.add_node("SplatentCameraPath", scene=loaded, motion=motion, frames=20, **landscape)()
    for name, link in links.items():
        graph.add_node("SplatentSaveCameras", scene=loaded, cameras=link, filename_prefix=f"moves/{name}")
    open_graph(page, graph, "moves")
    assert run_prompt(page) == "execution_success"
    paths = {name: load_cameras(next((server.base / "output/moves").glob(f"{name}_*.json"))) for name in links}
    for name, path in paths.items():
        assert path.sizes == ((112, 64),) * 20 and measure_bounds(path, scene.subject).abs().max() < 1, name
    assert measure_bounds(paths["orbit"], scene.subject).abs().max() == pytest.approx(0.85, abs=0.02)
    speeds = paths["eased"].centres.diff(dim=0).norm(dim=1)
    assert speeds[5:15].min() > 0.5 * speeds.mean()

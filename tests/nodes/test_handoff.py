import torch
from support.graphs import SceneGraph

from splatent_core.formats.splats.files import read_splats


def test_saved_splat_is_the_connected_one(server):
    graph = SceneGraph()
    splat = graph.add_node("SplatentSceneToSplat", scene=graph.scene)()
    inputs = {"scene": graph.scene, "cameras": graph.cameras, "fps": 24, "filename_prefix": "handoff/shot"}
    graph.add_node("SplatentSaveCameras", splat=splat, **inputs)
    ply_file = graph.add_node("SplatToFile3D", splat=splat, format="ply")()
    graph.add_node("SaveGLB", mesh=ply_file, filename_prefix="handoff/expected")
    *paths, ply_path = server.run_graph(graph)
    assert [path.name for path in paths] == ["shot_00001_.gltf", "shot_00001_.json", "shot_00001_splat.glb"]
    actual, expected = read_splats(paths[2]), read_splats(ply_path)
    assert torch.equal(actual.means, expected.means) and torch.allclose(actual.scales, expected.scales)

"""Camera paths and scenes as inputs to ComfyUI's native video and 3D nodes."""

import json
import math

import torch
from support.comfy_server import Graph
from support.graphs import SceneGraph, evaluate_links

from splatent_core.formats.scene_file import save_scene


def test_wan_embedding_matches_the_native_node_for_the_same_poses(server, scene):
    save_scene(scene, server.base / "input/for_wan.safetensors")
    for preset, roll_angle, translation in (("ClockWise (CW)", math.pi / 3, 0), ("Pan Right", 0, 1.5)):
        frames = []
        for t in (index / 9 for index in range(9)):
            cos, sin = math.cos(roll_angle * t), math.sin(roll_angle * t)
            pose = [cos, sin, 0, translation * t * scene.space.unit, sin, -cos, 0, 0, 0, 0, -1, 0]
            frames.append({"camera_to_world": pose, "fov": math.degrees(2 * math.atan(72 / 128))})
        document = {"render_width": 256, "render_height": 144, "camera_path": frames}
        (server.base / "input/camera_path.json").write_text(json.dumps(document))
        graph = Graph()
        cameras = graph.add_node("SplatentLoadViews", folder="camera_path.json", max_side=256)(1)
        wan_camera = graph.add_node(
            "SplatentWanCamera",
            scene=graph.add_node("SplatentLoadScene", file="for_wan.safetensors")(),
            cameras=cameras,
        )
        native = graph.add_node(
            "WanCameraEmbedding",
            camera_pose=preset,
            width=wan_camera(1),
            height=wan_camera(2),
            length=wan_camera(3),
            fy=128 / 144,
        )
        actual, expected = evaluate_links(server, graph, wan_camera(), native())
        assert actual.shape == (1, 24, 3, 144, 256) and torch.allclose(actual, expected, atol=1e-4)


def test_tracks_cameras_and_splats_pass_through_the_nodes(server):
    graph = SceneGraph()
    path = graph.add_node("SplatentCameraPath", scene=graph.scene, motion="dolly", frames=4)()
    tracker = graph.add_node("SplatentSceneTracks", scene=graph.scene, cameras=path, count=8)
    tracks = tracker()
    prompt, vae = graph.add_node("ProbePrompt", width=4096)(), graph.add_node("ProbeVae", family="Wan21")()
    size = {"width": tracker(1), "height": tracker(2), "length": tracker(3), "batch_size": 1, "strength": 1}
    size["start_image"] = graph.splat(1)
    moved = graph.add_node("WanMoveTrackToVideo", positive=prompt, negative=prompt, vae=vae, tracks=tracks, **size)(2)
    imported = graph.add_node(
        "SplatentSceneFromSplat", splat=graph.add_node("SplatentSceneToSplat", scene=graph.scene)()
    )()
    orbit = graph.add_node("SplatentCameraPath", scene=imported, motion="orbit", frames=2, width=64)()
    passes = graph.add_node("SplatentReferenceRefine", scene=imported, cameras=orbit)
    actual, latent, *planes = evaluate_links(server, graph, tracks, moved, *map(passes, range(1, 7)))
    assert actual["track_path"].shape == (5, 8, 2) and latent["samples"].shape == (1, 16, 2, 6, 12)
    assert actual["track_visibility"][0].all() and actual["track_path"][0, :, 1].max() < 48
    assert [plane.shape[3:] for plane in planes] == [(3,), (), (3,), (), (3,), ()] and planes[0].std() > 0.02
    graph = SceneGraph()
    graph.add_node("SplatentSaveCameras", scene=graph.scene, cameras=graph.cameras, fps=24, filename_prefix="a/camera")
    assert [file.name for file in server.run_graph(graph)] == ["camera_00001_.gltf", "camera_00001_.json"]

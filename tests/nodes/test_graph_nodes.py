"""Interoperability with ComfyUI's native nodes and its cache."""

import shutil
from dataclasses import replace

import pytest
import torch
from support.comfy_server import Graph
from support.graphs import SceneGraph, evaluate_links

from splatent_core.corrections import Corrections
from splatent_core.formats.captures.colmap import write_colmap
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.gaussians import Gaussians, convert_rgb_to_sh
from splatent_core.measure.metrics import compute_psnr

LATENT_SHAPES = {
    "SDXL": (4, 7, 12),
    "Flux": (16, 7, 12),
    "Flux2": (128, 3, 6),
    "Wan21": (16, 1, 7, 12),
    "QwenImage": (16, 1, 7, 12),
}


def add_sampler(graph, family, latent):
    prompt = graph.add_node("ProbePrompt", width=768)()
    settings = {"seed": 0, "steps": 1, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 0.5}
    model = graph.add_node("ProbeModel", family=family)()
    return graph.add_node("KSampler", model=model, positive=prompt, negative=prompt, latent_image=latent, **settings)()


@pytest.mark.parametrize("family", LATENT_SHAPES)
def test_ksampler_accepts_latents_of_every_vae_family(server, family):
    graph = SceneGraph()
    vae = graph.add_node("ProbeVae", family=family)()
    encoded = graph.add_node("SplatentEncodeScene", scene=graph.scene, vae=vae)
    scene = graph.add_node("SplatentRepaintScene", scene=encoded(), latent=encoded(1), vae=vae)()
    camera = graph.add_node("SplatentPickCameras", cameras=graph.cameras, start=-1, count=1, step=1)()
    splatted = graph.add_node("SplatentSplatCamera", scene=scene, cameras=camera)()
    refined = graph.add_node("SplatentReferenceRefine", scene=graph.scene, cameras=camera, vae=vae)
    native = graph.add_node("VAEEncode", pixels=refined(1), vae=vae)()
    actual = [
        v["samples"]
        for v in evaluate_links(server, graph, refined(), native, splatted, add_sampler(graph, family, splatted))
    ]
    assert all(samples.shape == (1, *LATENT_SHAPES[family]) and samples.isfinite().all() for samples in actual)
    assert (actual[0] - actual[1]).norm() < 0.02 * actual[1].norm() and not torch.equal(actual[2], actual[3])
    graph = SceneGraph()
    wrong = graph.add_node("SplatentDecode", latent=graph.splat(), vae=graph.add_node("ProbeVae", family=family)())()
    with pytest.raises(RuntimeError, match=r"does not match the LATENT: .*\(SD or SDXL\)"):
        evaluate_links(server, graph, wrong)


def test_a_video_vae_encodes_a_path_as_one_clip(server):
    graph = SceneGraph()
    vae = graph.add_node("ProbeVae", family="Wan21")()
    path = graph.add_node("SplatentCameraPath", scene=graph.scene, motion="dolly", frames=8)()
    clip = graph.add_node("SplatentReferenceRefine", scene=graph.scene, cameras=path, vae=vae, as_clip=True)()
    noise = graph.add_node("SplatentSceneNoise", scene=graph.scene, cameras=path, noise_seed=0)()
    links = add_sampler(graph, "Wan21", clip), graph.add_node("SplatentDecode", latent=clip, vae=vae)()
    latent, frames, noise = evaluate_links(
        server, graph, *links, graph.add_node("ProbeNoise", noise=noise, latent=clip)()
    )
    assert latent["samples"].shape == noise.shape == (1, 16, 3, 7, 12) and frames.shape == (9, 56, 96, 3)


def test_scene_noise_follows_a_sliced_batch(server):
    graph = SceneGraph()
    noise = graph.add_node("SplatentSceneNoise", scene=graph.scene, cameras=graph.cameras, noise_seed=3)()
    part = graph.add_node("LatentFromBatch", samples=graph.splat(), batch_index=2, length=2)()
    links = [graph.add_node("ProbeNoise", noise=noise, latent=latent)() for latent in (graph.splat(), part)]
    whole, sliced = evaluate_links(server, graph, *links)
    assert torch.equal(whole[2:], sliced) and abs(whole.std() - 1) < 0.1


def test_scene_is_saved_and_loaded_only_inside_comfyui_directories(server, tmp_path):
    graph = SceneGraph()
    graph.add_node("SplatentSaveScene", scene=graph.scene, filename_prefix="kept/a scene")
    (file,) = server.run_graph(graph)
    assert len(load_scene(file).views) == 4
    graph = SceneGraph()
    loaded = graph.add_node("SplatentLoadScene", file=f"kept/{file.name}")
    reloaded_image = graph.add_node("SplatentSplatCamera", scene=loaded(), cameras=loaded(1))(1)
    assert torch.equal(*evaluate_links(server, graph, reloaded_image, graph.splat(1)))
    (server.base / "output/link").symlink_to(tmp_path)
    for name in ("../x", str(tmp_path / "x"), "link/x"):
        graph = SceneGraph()
        graph.add_node("SplatentSaveScene", scene=graph.scene, filename_prefix=name)
        with pytest.raises(RuntimeError, match="inside ComfyUI's output folder"):
            server.run_graph(graph)
    (tmp_path / "x").write_bytes(file.read_bytes())
    for name in (str(tmp_path / "x"), "link/x"):
        graph = Graph()
        with pytest.raises(RuntimeError, match="outside"):
            evaluate_links(server, graph, graph.add_node("SplatentLoadScene", file=name)())


@pytest.mark.parametrize("size", [(160, 104), (104, 160)])
def test_native_render_splat_matches_splat_camera(server, scene, size):
    """Compares the centroids of three separate Gaussians, because Render Splat's depth sort is approximate."""
    means = scene.space.to_local_points(torch.tensor([[0.3, 0, 0.7], [-0.2, 0.3, 1], [0, -0.3, 0.4]]).double()).float()
    dots = Gaussians(
        means, torch.full((3, 3), 0.015), torch.ones(3, 4), torch.full((3,), 0.9), convert_rgb_to_sh(torch.eye(3))
    )
    dot_scene = replace(
        scene, gaussians=dots, latent_features=torch.zeros(3, 4), subject=means, background=(0.0, 0.0, 0.0)
    )
    save_scene(
        replace(dot_scene, render_scale=1.0, corrections=Corrections.create_identity(30)),
        server.base / "input/demo.safetensors",
    )
    graph, frame = Graph(), dict(zip(("width", "height"), size, strict=True))
    loaded = graph.add_node("SplatentLoadScene", file="demo.safetensors")()
    camera_settings = {
        "mode": "orbit",
        "mode.yaw": 50,
        "mode.pitch": 20,
        "mode.distance": 17,
        "roll": 10,
        "fov": 45,
        "zoom": 1.2,
    }
    camera_settings |= {"target_x": 0.1, "target_y": 0, "target_z": 0, "camera_type": "perspective"}
    camera_info = graph.add_node("CreateCameraInfo", **camera_settings)()
    cameras = graph.add_node(
        "SplatentCamerasFromViewer", scene=loaded, camera_info=camera_info, frames=0, loop=False, **frame
    )()
    round_trip_info = graph.add_node("SplatentCamerasToViewer", scene=loaded, cameras=cameras)()
    render_settings = {"frames": 1, "splat_scale": 1, "sharpen": 1, "headlight_shading": 0, "opacity_threshold": 0}
    render_settings |= {
        "render_style": "color",
        "background": "#000000",
        "splat": graph.add_node("SplatentSceneToSplat", scene=loaded)(),
    }
    renders = [
        graph.add_node("RenderSplat", camera_info=camera, **render_settings, **frame)()
        for camera in (camera_info, round_trip_info)
    ]
    actual = graph.add_node("SplatentSplatCamera", scene=loaded, cameras=cameras)(1)
    (native,), (round_trip,), (actual,) = evaluate_links(server, graph, *renders, actual)
    pixels = torch.stack(torch.meshgrid(*map(torch.arange, size[::-1]), indexing="ij"), 2).float()
    expected, actual = (
        torch.einsum("hwc,hwi->ci", image**4 / (image**4).sum((0, 1)), pixels) for image in (native, actual)
    )
    assert (expected - 0.5 - actual).abs().max() < 0.2, "Render Splat has its pixel centres at integer coordinates"
    assert compute_psnr(native, round_trip) > 45


def test_a_list_of_viewer_cameras_becomes_a_path(server):
    graph = SceneGraph()
    viewer_cameras = graph.add_node("SplatentCamerasToViewer", scene=graph.scene, cameras=graph.cameras)
    frame = {"width": viewer_cameras(1), "height": viewer_cameras(2), "frames": 7, "loop": False}
    path = graph.add_node("SplatentCamerasFromViewer", scene=graph.scene, camera_info=viewer_cameras(), **frame)()
    frames, photos = evaluate_links(
        server, graph, graph.add_node("SplatentSplatCamera", scene=graph.scene, cameras=path)(1), graph.splat(1)
    )
    assert len(frames) == 7 and compute_psnr(frames[[0, -1]], photos[[0, -1]]) > 28


def test_images_and_depth_maps_become_views(server, dense_views):
    images, K = torch.stack(dense_views.photos) / 255, dense_views.cameras.K[None]
    geometry = {
        "image": images,
        "depth": 1 + images[..., 0],
        "intrinsics": K,
        "extrinsics": dense_views.cameras.world_to_camera[None, :, :3],
    }
    torch.save(images[:5], server.base / "input/images.pt")
    torch.save(geometry, server.base / "input/geometry.pt")
    graph = Graph()
    estimated = graph.add_node(
        "SplatentEstimateCameras", images=graph.add_node("ProbeLoad", name="images.pt")(), max_side=240
    )
    from_depth = graph.add_node(
        "SplatentViewsFromDepth", geometry=graph.add_node("ProbeLoad", name="geometry.pt")(), max_side=240
    )
    assert [batch.shape for batch in evaluate_links(server, graph, estimated(2), from_depth(2))] == [
        (5, 160, 240, 3),
        (8, 160, 240, 3),
    ]


def test_changing_a_camera_widget_never_refits(server):
    executed = []
    for amount in (0.5, 0.6):
        graph = SceneGraph()
        path = graph.add_node("SplatentCameraPath", scene=graph.scene, motion="orbit", frames=3, amount=amount)()
        graph.add_node("SplatentPlotCameras", scene=graph.scene, cameras=path)
        executed.clear()
        server.run_graph(
            graph, lambda event_type, details: executed.append(details["node"]) if event_type == "executing" else None
        )
    assert path[0] in executed and graph.scene[0] not in executed


def test_linked_values_and_cameras_are_validated(server, scene):
    far = replace(scene.views.cameras[0], world_to_camera=torch.eye(4).double()[None], names=("other.jpg",))
    far.world_to_camera[0, 2, 3] = -1e3
    write_colmap(replace(scene.views.select_views([0]), cameras=far), server.base / "input/other space")
    values_by_name = {"nan": torch.nan, "zero": 0, "mask": torch.full((1, 8, 8), torch.nan)}
    for name, value in values_by_name.items():
        torch.save(value, server.base / f"input/{name}.pt")

    def assert_rejected(message, node, **inputs):
        graph = SceneGraph()
        links = {name: graph.add_node("ProbeLoad", name=f"{name}.pt")() for name in values_by_name}
        links |= {
            "own": graph.cameras,
            "other": graph.add_node("SplatentLoadViews", folder="other space", max_side=96)(1),
        }
        output = graph.add_node(node, scene=graph.scene, **{name: links.get(v, v) for name, v in inputs.items()})(0)
        with pytest.raises(RuntimeError, match=message):
            evaluate_links(server, graph, output)

    assert_rejected("`fov` is nan", "SplatentCameraPath", motion="orbit", frames=2, fov="nan")
    assert_rejected("`count` is 0, but must be from 1 to 4096", "SplatentSceneTracks", cameras="own", count="zero")
    assert_rejected("`mask` holds NaN", "SplatentSetSubject", cameras="own", mask="mask")
    assert_rejected("another world space", "SplatentSplatCamera", cameras="other")


def test_connecting_an_output_neither_refits_nor_gives_a_stale_result(server):
    executed = []
    for output_count in (1, 3, 1):
        graph = SceneGraph()
        for link in (graph.splat(1), graph.load(2), graph.splat(3))[:output_count]:
            graph.add_node("ProbeSave", value=link)
        executed.append([])
        paths = server.run_graph(
            graph, lambda event_type, details: event_type == "executing" and executed[-1].append(details["node"])
        )
        assert [torch.load(path).shape for path in paths] == [(4, 56, 96, 3)] * output_count
    assert graph.scene[0] not in executed[1] + executed[2]


def test_an_idle_decode_node_does_not_require_a_vae(server):
    graph = SceneGraph()
    refine = graph.add_node("SplatentReferenceRefine", scene=graph.scene, cameras=graph.cameras)
    graph.add_node("VAEDecode", samples=refine(0), vae=graph.vae)
    assert evaluate_links(server, graph, refine(1))[0].shape == (4, 56, 96, 3)


def test_an_unavailable_output_of_a_cached_loader_fails_on_every_run(server, colmap_project):
    shutil.copytree(colmap_project, server.base / "input/no photos", ignore=shutil.ignore_patterns("*.png"))
    graph = Graph()
    load = graph.add_node("SplatentLoadViews", folder="no photos", max_side=96)
    graph.add_node("PreviewAny", source=load(1))
    server.run_graph(graph)
    graph.add_node("PreviewImage", images=load(2))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="execution_error PreviewImage .*00000.png is missing"):
            server.run_graph(graph)

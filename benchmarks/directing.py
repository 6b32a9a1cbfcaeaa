"""Time the library call behind each camera-direction node, on a small and a large ray-traced capture."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from splatent_core.demo import create_demo_cameras, render_views, trace_depth
from splatent_core.direct.conditioning import compute_point_tracks, compute_wan_embedding
from splatent_core.direct.framing import Framing
from splatent_core.direct.move import Move, camera_move
from splatent_core.direct.stabilise import stabilise_source_cameras
from splatent_core.direct.subject import set_subject
from splatent_core.direct.upright import to_upright_gaussians
from splatent_core.fit.fitting import fit
from splatent_core.fit.imported import create_scene_from_splat
from splatent_core.fit.single_photo import create_scene_from_photo
from splatent_core.formats.outputs.gltf import write_gltf
from splatent_core.media.depth_maps import create_view_from_depth_map
from splatent_core.raster.backends import choose_backend
from splatent_core.refine.passes import PASS_NAMES
from splatent_core.refine.renderer import Renderer
from splatent_core.refine.stacking import stack_frames
from splatent_core.splat import Splatter
from splatent_core.views import Timeline


def create_jobs(scale: float, frame_count: int, output_directory: Path) -> dict[str, Callable[[], object]]:
    backend, views = choose_backend(), render_views(create_demo_cameras().scale_resolution(scale))
    timeline = Timeline(
        create_demo_cameras(10 * frame_count).scale_resolution(scale), torch.arange(10 * frame_count).double() / 30
    )
    scene = fit(replace(views, timeline=timeline), backend, "fast")
    splatter, move, camera = Splatter(scene, backend), Move(elevation=15, push=0.3), views.cameras[0]
    path = camera_move(scene, move, frame_count, 0, Framing(round(640 * scale))).crop_to_multiple(16)
    depth = trace_depth(camera)
    geometry = {"image": views.photos[0][None] / 255, "depth": depth[None]}
    return {
        "Camera Move": lambda: camera_move(scene, move, frame_count),
        "Source Cameras, for ten times the frames": lambda: stabilise_source_cameras(scene),
        "Set Subject": lambda: set_subject(splatter, None, None, (1.0, 1.0, 1.0)),
        "Views from Depth, one photo": lambda: create_scene_from_photo(*create_view_from_depth_map(geometry, 8192)),
        "Scene from Splat": lambda: create_scene_from_splat(to_upright_gaussians(scene), backend),
        "Cameras to Wan": lambda: compute_wan_embedding(scene, path),
        "Scene Tracks": lambda: compute_point_tracks(splatter, path, 64),
        "Save Cameras": lambda: write_gltf(path, 24, output_directory / "camera.gltf"),
        "Reference Refine": lambda: stack_frames(Renderer(splatter), path),
        "The same, with every pass": lambda: stack_frames(Renderer(splatter), path, PASS_NAMES),
    }


def time_job(job: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        small, large = create_jobs(0.5, 17, Path(directory)), create_jobs(2, 81, Path(directory))
        print("| Work | 17 frames at 320 px | 81 frames at 1280 px |\n|---|---|---|")
        for name in small:
            print(f"| {name} | {time_job(small[name]):.2f} | {time_job(large[name]):.2f} |")

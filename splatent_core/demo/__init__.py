"""A scene that needs no download: ray-traced photos of a still life, with their cameras."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..cameras import Cameras
from ..ops.rotations import convert_rotvecs_to_matrices
from ..progress import Progress, ignore_progress, map_progress_range, run_cancellable
from ..views import DEFAULT_MAX_SIDE, Timeline, Views

IMAGE_SIZE = (640, 432)
VIEW_COUNT = 30
_POINTS_PER_VIEW = 150
_VIDEO_FRAME_COUNT, _VIDEO_FRAME_RATE, _KEYFRAME_INTERVAL = 121, 24, 6
_SHAKE_RADIANS = 0.006


def create_demo_cameras(count: int = VIEW_COUNT, max_side: int = DEFAULT_MAX_SIDE, phase: float = 0.0) -> Cameras:
    """A hand-held orbit of the table. `phase` offsets it in units of the camera spacing: 0.5 gives the midpoints."""
    angles = (torch.arange(count, dtype=torch.float64) + phase) * (2 * math.pi / count)
    radii, heights = 2.35 + 0.12 * (2 * angles).sin(), 1.55 + 0.16 * (5 * angles).sin()
    centres = torch.stack([radii * angles.cos(), radii * angles.sin(), heights], 1)
    K = centres.new_tensor([[600, 0, IMAGE_SIZE[0] / 2], [0, 600, IMAGE_SIZE[1] / 2], [0, 0, 1]])
    cameras = Cameras.from_look_at(
        centres, centres.new_tensor([0, 0, 0.68]), centres.new_tensor([0, 0, 1]), K, IMAGE_SIZE
    )
    cameras = Cameras(tuple(f"{name}.png" for name in cameras.names), cameras.sizes, cameras.K, cameras.world_to_camera)
    return cameras.scale_resolution(min(1.0, max_side / max(IMAGE_SIZE))).crop_to_multiple(8)


def render_demo_views(max_side: int = DEFAULT_MAX_SIDE, progress: Progress = ignore_progress) -> Views:
    return render_views(create_demo_cameras(max_side=max_side), max_side, progress)


def render_demo_video(max_side: int = DEFAULT_MAX_SIDE, progress: Progress = ignore_progress) -> Views:
    """The keyframes and the timeline of a silent, shaky walk around half of the table."""
    path = create_demo_cameras(2 * _VIDEO_FRAME_COUNT, max_side)[range(_VIDEO_FRAME_COUNT)]
    shake = torch.randn(len(path), 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rotations = convert_rotvecs_to_matrices(_SHAKE_RADIANS * shake) @ path.rotations
    cameras = replace(Cameras.from_poses(rotations, path.centres, path.K[0], path.size), names=path.names)
    timeline = Timeline(cameras, torch.arange(len(path), dtype=torch.float64) / _VIDEO_FRAME_RATE, len(path))
    keyframes = cameras[range(0, len(path), _KEYFRAME_INTERVAL)]
    return replace(render_views(keyframes, max_side, progress), timeline=timeline)


def trace_view(camera: Cameras, primitives: NDArray[np.float64] | None = None) -> tuple[Tensor, Tensor]:
    """Ray-trace one camera. Return its (H, W, 3) uint8 image and (H, W, 3) world positions, NaN for the sky."""
    from . import layout
    from .ray_tracer import trace_image

    (width, height), primitives = camera.size, layout.create_primitives() if primitives is None else primitives
    photo, points = np.empty((height, width, 3), np.uint8), np.empty((height, width, 3))
    trace_image(camera.centres[0].numpy(), camera.back_projections[0].contiguous().numpy(), primitives, photo, points)
    return torch.from_numpy(photo), torch.from_numpy(points)


def trace_depth(camera: Cameras, primitives: NDArray[np.float64] | None = None) -> Tensor:
    """(H, W) ground-truth depth along the camera's z axis, NaN for the sky."""
    return (trace_view(camera, primitives)[1] - camera.centres) @ camera.rotations[0, 2]


def render_views(
    cameras: Cameras,
    max_side: int = DEFAULT_MAX_SIDE,
    progress: Progress = ignore_progress,
    primitives: NDArray[np.float64] | None = None,
) -> Views:
    """Ray-trace the scene from cameras inside its courtyard. Random surface points substitute for SfM points."""
    from ..raster.cpu.threads import get_thread_count, map_parallel

    results = {}

    def render_view(index: int) -> None:
        photo, points = trace_view(cameras[index], primitives)
        pixel_indices = np.random.default_rng(index).integers(photo[..., 0].numel(), size=_POINTS_PER_VIEW)
        results[index] = photo, points.view(-1, 3)[pixel_indices], photo.view(-1, 3)[pixel_indices]

    count = len(cameras)
    for batch in cameras.split_batches(get_thread_count()):
        batch_progress = map_progress_range(progress, batch[0] / count, (batch[-1] + 1) / count)
        run_cancellable(lambda: map_parallel(render_view, batch), batch_progress)  # noqa: B023 (called at once)
        batch_progress(1, 1)
    photos, points, colours = (tuple(results[i][part] for i in range(count)) for part in range(3))
    is_surface = torch.cat(points).isfinite().all(1)
    return Views(cameras, photos, torch.cat(points)[is_surface], torch.cat(colours)[is_surface], max_side)

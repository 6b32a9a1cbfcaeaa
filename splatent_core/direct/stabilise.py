"""The camera path of a scene's source video, with one camera per frame and optional stabilisation."""

from dataclasses import replace

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from ..cameras import Cameras, compute_pose_distances
from ..errors import SplatentError
from ..ops.rotations import convert_rotvecs_to_matrices
from ..scene import Scene
from .framing import Framing, scale_focal_length
from .scene_layout import estimate_scene_layout
from .timeline import Timing, get_frame_rate, list_sample_times, sample_timeline

DEFAULT_SMOOTHING = 0.25
WAN_FRAME_RATE = 16.0
_MAX_ZOOM, _COVERED_FRAME_FRACTION, _COVERING_VIEW_COUNT = 1.3, 0.9, 12


def stabilise_source_cameras(
    scene: Scene,
    smoothing: float = DEFAULT_SMOOTHING,
    level: bool = True,
    framing: Framing | None = None,
    timing: Timing | None = None,
) -> tuple[Cameras, float]:
    """Return a camera for each frame of the scene's video, and the frame rate.

    `smoothing` is the standard deviation of a Gaussian filter, in seconds. `level` removes roll about the optical axis.
    The cameras are zoomed in to hide the borders that stabilisation exposes. For a video model, the default frame rate
    is the model's.
    """
    if (timeline := scene.views.timeline) is None:
        raise SplatentError("This scene has no video camera path. Fit it from a video, or from a batch of frames.")
    framing, timing = framing or Framing(), timing or Timing()
    frame_rate = timing.frame_rate or (get_frame_rate(timeline) if framing.video_model == "none" else WAN_FRAME_RATE)
    times = list_sample_times(timeline, replace(timing, frame_rate=frame_rate))
    original = sample_timeline(timeline, times[: len(times) - framing.count_excess_frames(len(times))])
    rows = torch.cat([original.rotations.flatten(1), original.centres, original.K.flatten(1)], 1).numpy()
    stabilised = _unpack_cameras(_smooth_rows(rows, smoothing * frame_rate), original)
    stabilised = _remove_roll(stabilised, estimate_scene_layout(scene).up) if level else stabilised
    zoom = _find_crop_zoom(stabilised, original, scene)
    return framing.reframe_cameras(scale_focal_length(stabilised, zoom)), frame_rate


def _smooth_rows(rows: np.ndarray, sigma: float) -> np.ndarray:
    """Filter (N, C) `rows` along axis 0 with a Gaussian of `sigma` rows.

    Odd reflection pads both ends, which preserves the velocity there.
    """
    if not (margin := min(round(4 * sigma), len(rows) - 1)):
        return rows
    padded = np.pad(rows, ((margin, margin), (0, 0)), "reflect", reflect_type="odd")
    return gaussian_filter1d(padded, margin / 4, 0)[margin:-margin]


def _unpack_cameras(rows: np.ndarray, template: Cameras) -> Cameras:
    """Build cameras from (N, 21) rows of rotation, centre and K. Rotations are re-orthonormalised by SVD."""
    matrices, centres, K = torch.from_numpy(rows).split([9, 3, 9], 1)
    left, _, right = torch.linalg.svd(matrices.reshape(-1, 3, 3))
    return replace(Cameras.from_poses(left @ right, centres, template.K[0], template.size), K=K.reshape(-1, 3, 3))


def _remove_roll(cameras: Cameras, up: Tensor) -> Cameras:
    """Rotate each camera about its optical axis so that its x axis is perpendicular to `up`."""
    right, down, forward = (cameras.rotations @ up).unbind(1)
    # Roll is undefined for a camera that looks along `up`, so the correction fades out near that direction.
    rolls = torch.atan2(right, -down) * (3 * (1 - forward.square())).clamp(max=1)
    rotations = cameras.rotations @ convert_rotvecs_to_matrices(cameras.rotations[:, 2] * rolls[:, None]).mT
    return replace(Cameras.from_poses(rotations, cameras.centres, cameras.K[0], cameras.size), K=cameras.K)


def _find_crop_zoom(stabilised: Cameras, original: Cameras, scene: Scene) -> float:
    """Return the smallest zoom, up to `_MAX_ZOOM`, at which each corner is in its original frame or a nearby photo.

    Corners are unprojected to the scene's typical depth. The condition must hold for `_COVERED_FRAME_FRACTION` of the
    frames; in the others, farther photos fill the borders.
    """
    photo_cameras = scene.views.merge_extra_views().cameras
    cameras, sources = map(scene.space.to_local_cameras, (stabilised, Cameras.concatenate([photo_cameras, original])))
    nearest = compute_pose_distances(cameras, sources[range(len(photo_cameras))]).argsort(1)[:, :_COVERING_VIEW_COUNT]
    indices = torch.cat([nearest, torch.arange(len(photo_cameras), len(sources))[:, None]], 1)
    projections, sizes = sources.projections[indices], sources.K.new_tensor(sources.sizes)[indices, :, None]
    width, height = cameras.size
    corners = cameras.K.new_tensor([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    for zoom in np.arange(1, _MAX_ZOOM, 0.01).tolist():
        points = cameras.centres[..., None] + scale_focal_length(cameras, zoom).back_projections @ corners
        pixels, depths = (projections[..., :3] @ points[:, None] + projections[..., 3:]).split([2, 1], 2)
        is_inside = (((2 * pixels / depths / sizes - 1).abs() < 1.001) & (depths > 0)).all(2)
        if is_inside.any(1).all(1).double().mean() >= _COVERED_FRAME_FRACTION:
            return zoom
    return _MAX_ZOOM

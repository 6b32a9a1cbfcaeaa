"""Views from a depth network's cameras and depth maps: ComfyUI's DA3_GEOMETRY and MOGE_GEOMETRY."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras, compute_focal_length
from ..errors import SplatentError
from ..ops.images import crop_centre, resize_images, to_uint8
from ..views import Views
from ..warping import unproject_disparity
from .limits import SIDE_MULTIPLE

_MAX_POINT_COUNT, _MAX_POINTS_PER_VIEW = 400_000, 40_000
_MIN_CONFIDENCE_QUANTILE = 0.05
"""Points with a confidence below this quantile are dropped."""
_DEPTH_EDGE_RATIO = 1.15
"""The depth ratio between neighbouring pixels that counts as a discontinuity."""
_DEFAULT_FOV = 50
"""Degrees across the shorter side."""
_MIN_DISPARITY_RATIO = 0.01
"""The minimum disparity as a fraction of the median. Sky and invalid pixels are clamped to it."""


def create_view_from_depth_map(geometry: Mapping[str, Any], max_side: int, fov: float = 0) -> tuple[Views, Tensor]:
    """Return the geometry's first image as a view with an identity pose, and its (1, 1, H, W) disparity.

    A non-zero `fov`, in degrees across the shorter side, overrides the geometry's intrinsics.
    """
    image = geometry["image"][:1, ..., :3].float().cpu().movedim(-1, 1)
    depth = geometry["depth"][:1, None].float().cpu()
    (height, width), is_valid = image.shape[2:], depth.isfinite() & (depth > 0)
    if geometry.get("sky") is not None:
        is_valid &= geometry["sky"][:1, None].cpu() < 0.5
    if geometry.get("mask") is not None:
        is_valid &= geometry["mask"][:1, None].cpu() > 0.5
    if not is_valid.any():
        raise SplatentError("This geometry has no depth anywhere. Try another photo, or another depth model.")
    disparity = torch.where(is_valid, 1 / depth, 0).clamp(min=_MIN_DISPARITY_RATIO / float(depth[is_valid].median()))
    focals = [compute_focal_length(min(width, height), math.radians(fov or _DEFAULT_FOV))] * 2
    if not fov and geometry.get("intrinsics") is not None:
        # The intrinsics refer to an image of size (2·cx, 2·cy).
        (fx, _, cx), (_, fy, cy), _ = geometry["intrinsics"].reshape(-1, 3, 3)[0].tolist()
        focals = [fx * width / (2 * cx), fy * height / (2 * cy)] if min(fx, fy, cx, cy) > 0 else focals
    K = torch.tensor([[[focals[0], 0, width / 2], [0, focals[1], height / 2], [0, 0, 1]]], dtype=torch.float64)
    camera = Cameras(("00000.png",), ((width, height),), K, torch.eye(4, dtype=torch.float64)[None])
    camera = camera.scale_resolution(min(max_side / max(width, height), 1))
    photo = to_uint8(resize_images(image, camera.size, "bicubic")[0])
    empty_points = torch.zeros(0, 3, dtype=torch.float64)
    views = Views(camera, (photo,), empty_points, empty_points.byte(), max_side).crop_to_multiple(SIDE_MULTIPLE)
    return views, crop_centre(F.interpolate(disparity, camera.size[::-1], mode="nearest-exact"), views.cameras.size)


def create_views_from_depth_maps(geometry: Mapping[str, Any], max_side: int) -> Views:
    """Return the views of a multi-view geometry, with a point cloud unprojected from its depth maps.

    `geometry` has `image` (N, H, W, C), `depth` (N, H, W), `intrinsics` (1, N, 3, 3), world-to-camera `extrinsics`
    (1, N, 3 or 4, 4) and, optionally, `confidence` (N, H, W).
    """
    if geometry.get("mode") == "mono" or any(geometry.get(key) is None for key in ("extrinsics", "intrinsics")):
        raise SplatentError("This geometry has no cameras. Give one image, or run Depth Anything 3 in multiview mode.")
    images, depths = geometry["image"][..., :3].float().cpu().movedim(-1, 1), geometry["depth"].float().cpu()[:, None]
    K, poses = (geometry[key][0].double().cpu() for key in ("intrinsics", "extrinsics"))
    count, _, height, width = images.shape
    if not count == len(depths) == len(K) == len(poses):
        raise SplatentError(f"This geometry has {count} images, {len(depths)} depth maps and {len(poses)} cameras.")
    if not (
        poses.isfinite().all() and K.isfinite().all() and poses[:, :3, :3].det().min() > 0.5 and K[:, :2, 2].min() > 0
    ):
        raise SplatentError("This geometry's cameras are not finite, or are singular: its pose estimate failed.")
    # The intrinsics refer to the network's input size, (2·cx, 2·cy). Rescale them to the image size.
    K = torch.cat([K[:, :2] * K.new_tensor([[width], [height]]) / (2 * K[:, :2, 2:]), K[:, 2:]], 1)
    poses = torch.cat([poses[:, :3], poses.new_tensor([0, 0, 0, 1]).expand(count, 1, 4)], 1)
    cameras = Cameras(tuple(f"{index:05d}.png" for index in range(count)), ((width, height),) * count, K, poses)

    sampling_cameras = cameras.scale_resolution(
        cameras.compute_downscale_factor(min(_MAX_POINT_COUNT // count, _MAX_POINTS_PER_VIEW))
    )
    grid_shape = sampling_cameras.size[::-1]
    depths = F.interpolate(depths, grid_shape, mode="nearest-exact").nan_to_num(0, 0, 0)
    # Drop flying pixels: networks interpolate depth across discontinuities.
    max_depths, min_depths = F.max_pool2d(depths, 3, 1, 1), -F.max_pool2d(-depths, 3, 1, 1)
    is_flying_pixel = (max_depths > _DEPTH_EDGE_RATIO * depths) & (min_depths * _DEPTH_EDGE_RATIO < depths)
    is_valid = (depths > 0) & ~is_flying_pixel
    if geometry.get("confidence") is not None:
        confidence = F.interpolate(geometry["confidence"].float().cpu()[:, None], grid_shape, mode="nearest-exact")
        is_valid &= confidence >= confidence.nanquantile(_MIN_CONFIDENCE_QUANTILE)
    points = unproject_disparity(sampling_cameras, 1 / depths.double()).movedim(1, -1)[is_valid[:, 0]]
    colours = torch.stack([to_uint8(image) for image in resize_images(images, sampling_cameras.size)])[is_valid[:, 0]]

    cameras = cameras.scale_resolution(min(max_side / max(width, height), 1))
    photos = tuple(to_uint8(resize_images(image[None], cameras.size, "bicubic")[0]) for image in images)
    view_indices = is_valid.nonzero()[:, 0]
    views = Views(cameras, photos, points, colours, max_side, point_view_indices=view_indices)
    return views.crop_to_multiple(SIDE_MULTIPLE)

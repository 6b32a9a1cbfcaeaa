"""Creating a scene from an imported Gaussian splat."""

import math
from dataclasses import replace
from functools import partial

import torch
from scipy.spatial.transform import Rotation

from ..cameras import Cameras, LocalSpace, compute_focal_length
from ..corrections import Corrections
from ..errors import SplatentError
from ..gaussians import Gaussians
from ..ops.images import to_uint8
from ..progress import Progress, ignore_progress, map_progress_range, run_cancellable, track_progress
from ..raster.reference.backend import Backend
from ..scene import Scene
from ..splat import Splatter
from ..views import DEFAULT_MAX_SIDE, Views
from .latents import fit_latent_features

_RING_CAMERA_COUNT, _RING_IMAGE_SIZE, _RING_FOV, _RING_ELEVATION = 8, (768, 768), math.radians(45), math.radians(15)
_CHUNK_SIZE = 1 << 16
_DEFAULT_UP = (0.0, -1.0, 0.0)
_MAX_OBJECT_RADIUS_RATIO = 5
"""A splat is one object if the 99th percentile of its distances from the median is below this multiple of the 10th."""


def create_scene_from_splat(
    gaussians: Gaussians,
    backend: Backend,
    views: Views | None = None,
    progress: Progress = ignore_progress,
    up: tuple[float, ...] = _DEFAULT_UP,
    camera: Cameras | None = None,
) -> Scene:
    """Create a scene whose world space is the coordinate frame of `gaussians`.

    Without `views`, the input views are rendered from `camera`, or from a ring of cameras about the `up` axis. Unless
    some Gaussians are invalid, the scene shares their SH, quaternion and opacity tensors without copying.
    """
    gaussians = _drop_invalid(gaussians)
    indices = gaussians.opacities.nonzero()[:, 0]
    indices = indices[:: len(indices) // 20_000 + 1]
    points = gaussians.means[indices].double()
    if len(points) < 4 or not points.std(0).any():
        raise SplatentError("This splat is empty: it has fewer than 4 visible Gaussians, or all are at one position.")
    scale, extent = gaussians.scales[indices].amax(1).median(), (points.amax(0) - points.amin(0)).norm()
    if scale > extent:
        raise SplatentError(
            f"This splat's typical Gaussian has a scale of {scale:.3g}, but the whole splat is only {extent:.3g} "
            "across. Its scales are damaged, or in another unit than its positions."
        )
    if views is None:
        return _create_scene_without_photos(gaussians, points, backend, progress, up, camera)
    depths = torch.cat(
        [
            projected[2, is_in_view]
            for projected, is_in_view in (view_camera.project_points(points) for view_camera in views.cameras)
        ]
    )
    if len(depths) < 0.01 * len(points) * len(views):
        raise SplatentError("These views do not look at this splat. Use the cameras that it was trained from.")
    space = LocalSpace(views.cameras.centres.mean(0), float(depths.median()))
    extra_corrections = Corrections.create_identity(len(views.extra_views)) if views.extra_views else None
    scene = Scene(
        views,
        space,
        _to_local_space(gaussians, space),
        1.0,
        Corrections.create_identity(len(views)),
        extra_corrections=extra_corrections,
    )
    return fit_latent_features(scene, backend, progress)


def _drop_invalid(gaussians: Gaussians) -> Gaussians:
    """Remove Gaussians with a non-finite value, a zero quaternion or a negative opacity.

    A non-finite value makes its row's sum non-finite, so testing sums avoids a mask as large as the SH tensor.
    """
    is_valid = gaussians.quaternions.any(1) & gaussians.opacities.isfinite() & (gaussians.opacities >= 0)
    is_valid &= gaussians.colour_sh.sum((1, 2)).isfinite()
    for values in (gaussians.means, gaussians.scales, gaussians.quaternions):
        is_valid &= values.sum(1).isfinite()
    return gaussians if is_valid.all() else gaussians[is_valid]


def _to_local_space(gaussians: Gaussians, space: LocalSpace) -> Gaussians:
    means = torch.cat([space.to_local_points(chunk).float() for chunk in gaussians.means.split(_CHUNK_SIZE)])
    return replace(gaussians, means=means, scales=gaussians.scales / space.unit)


def _create_scene_without_photos(
    gaussians: Gaussians,
    points: torch.Tensor,
    backend: Backend,
    progress: Progress,
    up: tuple[float, ...],
    stored_camera: Cameras | None,
) -> Scene:
    """Create a scene whose input views are renders, because camera paths are defined relative to input cameras.

    `points` is an (M, 3) sample of the means. `stored_camera` replaces the ring if any of them is in its view.
    """
    distances = (points - points.median(0).values).norm(dim=1)
    inner_radius, median_radius, outer_radius = (
        distances.quantile(distances.new_tensor([0.1, 0.5, 0.99])).clamp(min=1e-9).tolist()
    )
    is_object = outer_radius < _MAX_OBJECT_RADIUS_RATIO * inner_radius
    centre = points.quantile(points.new_tensor([0.01, 0.99]), dim=0).mean(0) if is_object else points.median(0).values
    space = LocalSpace(
        centre, 1.1 * outer_radius / math.sin(_RING_FOV / 2) if is_object else min(median_radius, outer_radius / 3)
    )
    angles = torch.arange(_RING_CAMERA_COUNT).double() * (2 * math.pi / _RING_CAMERA_COUNT)
    focal = compute_focal_length(_RING_IMAGE_SIZE[0], _RING_FOV)
    offsets = torch.stack([angles.sin(), torch.full_like(angles, -math.tan(_RING_ELEVATION)), -angles.cos()], 1)
    K = centre.new_tensor([[focal, 0, _RING_IMAGE_SIZE[0] / 2], [0, focal, _RING_IMAGE_SIZE[1] / 2], [0, 0, 1]])
    offsets = torch.from_numpy(Rotation.align_vectors([up], [_DEFAULT_UP])[0].apply(offsets.numpy()))
    cameras = Cameras.from_look_at(centre + space.unit * offsets, centre, centre.new_tensor(up), K, _RING_IMAGE_SIZE)
    if stored_camera is not None:
        projected, is_visible = stored_camera.project_points(points)
        if is_visible.any():
            cameras = stored_camera.scale_resolution(min(DEFAULT_MAX_SIDE / max(stored_camera.size), 1))
            is_object = False
            space = LocalSpace(cameras.centres[0], float(projected[2, is_visible].quantile(0.1)))
    views = Views(cameras, (), points[:0], points[:0].byte())
    scene = Scene(
        views,
        space,
        _to_local_space(gaussians, space),
        1.0,
        Corrections.create_identity(len(cameras)),
        has_photos=False,
    )
    if is_object:
        scene = replace(scene, subject=space.to_local_points(points[::10]).float(), background=(1.0, 1.0, 1.0))
    splatter = Splatter(scene, backend)

    def render_photo(camera: Cameras) -> torch.Tensor:
        return to_uint8(splatter.render_batch(*splatter.correct_cameras(camera)).image[0])

    # Render one view at a time to limit memory. Even one render is slow if many Gaussians cover the whole image, so
    # each is cancellable.
    photos = tuple(
        run_cancellable(
            partial(render_photo, camera),
            map_progress_range(progress, index / len(cameras), (index + 1) / len(cameras)),
        )
        for index, camera in enumerate(track_progress(list(cameras), progress))
    )
    return replace(scene, views=replace(views, photos=photos))

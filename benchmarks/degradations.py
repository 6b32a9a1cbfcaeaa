"""Deterministic degradations that simulate the defects of real captures."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from scipy.spatial.transform import Rotation

from splatent_core.cameras import build_pose_matrices
from splatent_core.views import Views


def remove_points(views: Views) -> Views:
    return replace(views, points=views.points[:0], point_colours=views.point_colours[:0])


def add_exposure_drift(views: Views) -> Views:
    """Vary brightness by ±15% over the capture, and the red-blue balance by ±5%."""
    phase = torch.arange(len(views))[:, None] * (2 * math.pi / len(views))
    gains = (0.15 * (2 * phase).sin() + 0.05 * (3 * phase).cos() * torch.tensor([1, 0, -1])).exp()
    photos = (photo * gain for photo, gain in zip(views.photos, gains, strict=True))
    return replace(views, photos=tuple(photo.round().clamp(0, 255).byte() for photo in photos))


def add_pose_noise(views: Views) -> Views:
    """Add Gaussian pose noise. Standard deviations per axis: 0.1°, and 0.1% of the median distance to the points."""
    cameras = views.cameras
    noise = torch.randn(2, len(views), 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rotations = torch.from_numpy(Rotation.from_rotvec(0.1 * noise[0].numpy(), degrees=True).as_matrix())
    translations = 0.001 * torch.cdist(cameras.centres, views.points).median() * noise[1]
    poses = build_pose_matrices(rotations @ cameras.rotations, cameras.centres + translations)
    return replace(views, cameras=replace(cameras, world_to_camera=poses))


def add_transient_occluder(views: Views) -> Views:
    """Cover an eighth of the middle photo with a striped ellipse."""
    index = len(views) // 2
    photo = views.photos[index].clone()
    y, x = torch.meshgrid(*(torch.linspace(-1, 1, side) for side in photo.shape[:2]), indexing="ij")
    occluder_mask = (x / 0.2) ** 2 + ((y - 0.2) / 0.8) ** 2 < 1
    stripes = torch.where((40 * y).sin()[..., None] > 0, torch.tensor([170, 40, 40]), torch.tensor([30, 40, 90]))
    photo[occluder_mask] = stripes.byte()[occluder_mask]
    return replace(views, photos=(*views.photos[:index], photo, *views.photos[index + 1 :]))


DEGRADATIONS: dict[str, Callable[[Views], Views]] = {
    "no-points": remove_points,
    "exposure": add_exposure_drift,
    "poses": add_pose_noise,
    "passer-by": add_transient_occluder,
}

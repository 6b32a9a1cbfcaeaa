"""A synthetic scene with a known subject, for tests of camera paths. It needs no fit. The z axis points up."""

import torch
import torch.nn.functional as F

from splatent_core.cameras import Cameras, LocalSpace
from splatent_core.corrections import Corrections
from splatent_core.gaussians import Gaussians
from splatent_core.scene import Scene
from splatent_core.views import Views

UP = torch.tensor([0, 0, 1.0], dtype=torch.float64)


def create_statue_scene(azimuths=range(0, 360, 30), elevations=(20,), aim=(0, 0, 0), radii=(0.08, 0.13, 0.2)):
    """An ellipsoid at the origin, set as the subject, inside a sphere of radius 2.

    Portrait cameras at distance 1 look at `aim`. Angles are in degrees.
    """
    directions = F.normalize(torch.randn(1_000, 3, generator=torch.Generator().manual_seed(0)))
    directions = torch.cat([directions, -directions])
    subject = directions * torch.tensor(radii)
    means = torch.cat([subject, 2 * directions])
    ones = torch.ones(len(means), 4)
    gaussians = Gaussians(means, 0.005 * ones[:, :3], ones, ones[:, 0], ones[:, None, :3])
    elevations, azimuths = torch.cartesian_prod(UP.new_tensor(elevations), UP.new_tensor(azimuths)).deg2rad().T
    centres = torch.stack([elevations.cos() * azimuths.cos(), elevations.cos() * azimuths.sin(), elevations.sin()], 1)
    K = UP.new_tensor([[96, 0, 32], [0, 96, 56], [0, 0, 1]])
    cameras = Cameras.from_look_at(centres, UP.new_tensor(aim), UP, K, (64, 112))
    photos = (torch.zeros(112, 64, 3, dtype=torch.uint8),) * len(cameras)
    views = Views(cameras, photos, means[:0].double(), photos[0][0, :0], 112)
    return Scene(views, LocalSpace(0 * UP, 1), gaussians, 1, Corrections.create_identity(len(cameras)), subject=subject)


def measure_bounds(cameras, points):
    """Return (N, 2, 2) lower and upper bounds of x and y in each frame, from -1 to 1 at the borders."""
    pixels = torch.stack([camera.project_points(points.double())[0][:2] for camera in cameras])
    return torch.stack(pixels.aminmax(dim=2), 1) / pixels.new_tensor(cameras.size) * 2 - 1


def measure_extents(cameras, points):
    return measure_bounds(cameras, points).abs().amax((1, 2))

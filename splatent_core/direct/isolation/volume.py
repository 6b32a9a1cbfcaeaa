"""A subject's solid shape, as a signed distance field on a voxel grid: negative inside, in units of voxels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.spatial import ConvexHull
from torch import Tensor

from ...cameras import Cameras
from ...gaussians import Gaussians, convert_rgb_to_sh

_VOXEL_COUNT, _MAX_SIDE = 400_000, 160
_PADDING = 0.1
"""The grid extends past the subject's points by this fraction of their longest side."""
_TRUNCATION = 3
"""A depth map affects the voxels up to this far behind its surface."""
_SOLID_PRIOR = 0.06
"""The fraction of the views that every voxel counts as solid in, so that a gap in one depth map drills no hole."""
_MIN_PART_FRACTION = 0.02
"""A connected part is kept if it holds at least this fraction of the subject's points."""


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    origin: Tensor
    """(3,) centre of the first voxel, in the local space."""
    axes: Tensor
    """(3, 3) orthonormal rows. The last is the support's normal."""
    voxel_size: float
    shape: tuple[int, ...]

    @classmethod
    def from_points(cls, points: Tensor, normal: Tensor, min_voxel_size: float) -> VoxelGrid:
        """Return a grid around (P, 3) `points`, aligned with `normal` and with their principal axis across it."""
        tangents = torch.linalg.svd(normal[None]).Vh[1:]
        principal_axis = torch.linalg.eigh((points @ tangents.T).T.cov()).eigenvectors[:, 1] @ tangents
        axes = torch.stack([principal_axis, torch.linalg.cross(normal, principal_axis), normal])
        low, high = (points @ axes.T).aminmax(dim=0)
        padding = max(_PADDING * float((high - low).max()), 6 * min_voxel_size)
        sides = high - low + 2 * padding
        voxel_size = max(float(sides.prod() / _VOXEL_COUNT) ** (1 / 3), float(sides.max()) / _MAX_SIDE, min_voxel_size)
        return cls((low - padding) @ axes, axes, voxel_size, tuple((sides / voxel_size + 1).long().tolist()))

    @cached_property
    def centres(self) -> Tensor:
        """(X, Y, Z, 3) voxel centres in the local space."""
        indices = torch.meshgrid(*(torch.arange(float(side)) for side in self.shape), indexing="ij")
        return self.to_points(torch.stack(indices, 3))

    def to_points(self, coordinates: Tensor) -> Tensor:
        return self.origin + self.voxel_size * coordinates @ self.axes

    def to_coordinates(self, points: Tensor) -> Tensor:
        return (points - self.origin) @ self.axes.T / self.voxel_size

    def find_covered_points(self, points: Tensor) -> Tensor:
        """Return the (P,) mask of the (P, 3) `points` inside the grid."""
        coordinates = self.to_coordinates(points)
        return ((coordinates >= 0) & (coordinates <= torch.tensor(self.shape) - 1)).all(1)

    def sample_field(self, field: Tensor, points: Tensor) -> Tensor:
        """Interpolate an (X, Y, Z) `field` at (P, 3) `points`. Outside the grid, the nearest value is used."""
        positions = 2 * self.to_coordinates(points) / (torch.tensor(self.shape) - 1) - 1
        samples = F.grid_sample(field[None, None], positions.flip(1)[None, None, None], "bilinear", "border", True)
        return samples.flatten()

    def compute_hull_distances(self, points: Tensor) -> Tensor:
        """Return the field of the convex hull of (P, 3) `points`."""
        offsets = torch.tensor(list(itertools.product((-0.1, 0.1), repeat=3)))  # Qhull rejects flat point sets.
        coordinates = (self.to_coordinates(points)[:, None] + offsets).flatten(0, 1)
        normals, constants = torch.from_numpy(ConvexHull(coordinates.numpy()).equations).float().split([3, 1], 1)
        # The field is smooth, so a third of the resolution is enough.
        sides = (torch.linspace(0, side - 1, side // 3 + 2) for side in self.shape)
        samples = torch.stack(torch.meshgrid(*sides, indexing="ij"), 3)
        distances = torch.stack([(layer @ normals.T + constants.T).amax(2) for layer in samples])
        return F.interpolate(distances[None, None], self.shape, mode="trilinear", align_corners=True)[0, 0]

    def extract_solid(self, field: Tensor, points: Tensor) -> Tensor:
        """Return the (X, Y, Z) bool mask of the parts of `field` that hold the (P, 3) `points`, without cavities."""
        is_solid = np.pad(field.numpy()[1:-1, 1:-1, 1:-1] < 0, 1)
        labels = ndimage.label(is_solid, np.ones((3, 3, 3)))[0]
        voxels = self.to_coordinates(points).round().long().clamp(min=0).minimum(torch.tensor(self.shape) - 1)
        point_labels = ndimage.maximum_filter(labels, 3)[tuple(voxels.T.numpy())]
        counts = np.bincount(point_labels[point_labels > 0], minlength=labels.max() + 1)
        empty_labels = ndimage.label(counts[labels] <= _MIN_PART_FRACTION * counts.max())[0]
        return torch.from_numpy(empty_labels != empty_labels[0, 0, 0])

    def create_surface_discs(self, field: Tensor) -> Gaussians:
        """Return a grey, flat Gaussian on the zero level of `field` for each voxel on the solid's boundary."""
        is_solid = field.numpy() < 0
        voxels = torch.from_numpy(is_solid & ~ndimage.binary_erosion(is_solid)).nonzero()
        gradients = torch.stack([component[tuple(voxels.T)] for component in torch.gradient(field)], 1)
        distances = (-field[tuple(voxels.T)] / gradients.norm(dim=1).clamp(min=1e-6)).clamp(max=1)
        normals = F.normalize(gradients)
        means = self.to_points(voxels + distances[:, None] * normals)
        normals = normals @ self.axes
        x, y, z = (normals * torch.where(normals[:, 2:] < 0, -1, 1)).T
        return Gaussians(
            means,
            torch.tensor([0.6, 0.6, 0.05]).mul(self.voxel_size).repeat(len(means), 1),
            torch.stack([1 + z, -y, x, 0 * z], 1),  # Rotates the z axis onto the normal.
            torch.full((len(means),), 0.9),
            convert_rgb_to_sh(torch.full_like(means, 0.5)),
        )


def compute_signed_distances(is_inside: Tensor) -> Tensor:
    """Return the distance to the boundary of a 2D or 3D bool mask, negative inside it."""
    mask = is_inside.numpy()
    if mask.all() or not mask.any():
        return torch.where(is_inside, -1.0, 1.0) * max(mask.shape)
    boundary = mask & ndimage.binary_dilation(~mask)
    distances = torch.from_numpy(ndimage.distance_transform_edt(~boundary)).float()
    return torch.where(is_inside, -distances, distances) - 0.5


def smooth_field(field: Tensor, sigma: float) -> Tensor:
    return torch.from_numpy(ndimage.gaussian_filter(field.numpy(), sigma, truncate=3))


def sample_image(camera: Cameras, image: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (P,) values of an (H, W) `image` at (P, 3) `points`, NaN outside it, and the points' depths."""
    (x, y, depths), is_inside = camera.project_points(points)
    height, width = image.shape
    values = image.flatten()[torch.where(is_inside, y.long() * width + x.long(), 0).clamp_(max=image.numel() - 1)]
    return values.masked_fill_(~is_inside, torch.nan), depths


def fuse_depth_maps(
    grid: VoxelGrid, is_candidate: Tensor, cameras: Sequence[Cameras], depth_maps: Sequence[Tensor]
) -> Tensor:
    """Return a truncated field in -1..1 of (H, W) `depth_maps`. What no camera sees is solid, if `is_candidate`."""
    points = grid.centres[is_candidate]
    weights = torch.full((len(points),), _SOLID_PRIOR * len(cameras))
    sums = -weights
    for camera, depth_map in zip(cameras, depth_maps, strict=True):
        surface_depths, depths = sample_image(camera, depth_map, points)
        distances = (surface_depths - depths) / (_TRUNCATION * grid.voxel_size)
        is_seen = distances > -1
        sums += torch.where(is_seen, distances.clamp(max=1), 0)
        weights += is_seen
    return torch.ones(grid.shape).masked_scatter_(is_candidate, sums / weights)


def carve_silhouettes(
    grid: VoxelGrid,
    is_candidate: Tensor,
    cameras: Sequence[Cameras],
    distance_maps: Sequence[Tensor],
    outlier_count: int,
) -> Tensor:
    """Return fields of the visual hull of (H, W) signed `distance_maps`, which are in pixels and NaN if unknown.

    The field at index i, up to `outlier_count`, ignores the i views that place each voxel furthest outside. All are
    negative where `is_candidate` is false.
    """
    points = grid.centres[is_candidate]
    largest = torch.full((outlier_count + 1, len(points)), -4.0 * _TRUNCATION)
    for camera, distance_map in zip(cameras, distance_maps, strict=True):
        distances, depths = sample_image(camera, distance_map, points)
        distances = (distances * depths / (camera.K[0, 0, 0] * grid.voxel_size)).nan_to_num_(-torch.inf)
        for row in largest:  # Insertion into a sorted list.
            distances, row[:] = row.minimum(distances), row.maximum(distances)
    return torch.full((len(largest), *grid.shape), -4.0 * _TRUNCATION).masked_scatter_(is_candidate, largest)

"""Coloured point clouds, from which Gaussians are initialized."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from scipy.spatial import KDTree
from torch import Tensor

from ..cameras import Cameras
from ..gaussians import Gaussians, convert_rgb_to_sh


@dataclass(frozen=True, eq=False)
class PointCloud:
    points: Tensor
    """(N, 3)"""
    colours: Tensor
    """(N, 3) RGB in 0..1."""

    def __len__(self) -> int:
        return len(self.points)

    def __add__(self, other: PointCloud) -> PointCloud:
        return PointCloud(torch.cat([self.points, other.points]), torch.cat([self.colours, other.colours]))

    def __getitem__(self, selection: Tensor) -> PointCloud:
        return PointCloud(self.points[selection], self.colours[selection])

    def sample_points(self, count: int) -> PointCloud:
        """Return at most `count` points, drawn at random without replacement."""
        return self[torch.randperm(len(self))[:count]]

    def sort_spatially(self) -> PointCloud:
        """Sort in k-d tree order, so that kernels can cull whole blocks of consecutive points outside the frustum."""
        return self[torch.tensor(KDTree(self.points.numpy(), leafsize=16, balanced_tree=False).indices)]

    def compute_neighbour_distances(self) -> Tensor:
        """(N,): each point's root-mean-square distance to its three nearest neighbours."""
        points = self.points.cpu().numpy()
        tree = KDTree(points, balanced_tree=False)
        distances = torch.from_numpy(tree.query(points, k=[2, 3, 4], workers=torch.get_num_threads())[0]).float()
        return distances.square().mean(1).sqrt().clamp(1e-4, 1.0).to(self.points.device)

    def to_gaussians(self, opacity: float, cameras: Cameras | None = None) -> Gaussians:
        """Create one isotropic Gaussian per point, whose scale is the distance to its neighbours.

        With `cameras`, the scale is limited to 2% of the distance to the nearest camera.
        """
        radii = self.compute_neighbour_distances()
        if cameras is not None:
            radii = radii.minimum(0.02 * cameras.compute_min_distances(self.points)).clamp(min=1e-6)
        identity_quaternions = self.points.new_tensor([1, 0, 0, 0]).repeat(len(self), 1)
        opacities = torch.full_like(radii, opacity)
        return Gaussians(
            self.points, radii[:, None].repeat(1, 3), identity_quaternions, opacities, convert_rgb_to_sh(self.colours)
        )

    def carve_empty_space(self, cameras: Cameras, opacities: list[Tensor]) -> PointCloud:
        """Remove the points that project to a transparent pixel in any camera's (H, W) opacity mask.

        If at most 5% of the points (or 3 points) would remain, the masks are inconsistent and no point is removed.
        """
        is_occupied = torch.ones_like(self.points[:, 0], dtype=torch.bool)
        for camera, opacity in zip(cameras, opacities, strict=True):
            projected, is_in_view = camera.project_points(self.points)
            x, y = projected[:2, is_in_view].long()
            is_occupied[is_in_view] &= opacity[y, x] > 0.1
        return self[is_occupied] if is_occupied.sum() > max(0.05 * len(self), 3) else self

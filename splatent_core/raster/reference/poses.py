"""Projection and reprojection matrices of one fit step, with pose corrections applied."""

from dataclasses import replace

from torch import Tensor

from ...cameras import Cameras
from ...corrections import apply_pose_offsets
from ...warping import UNIT_SIZE, compute_reprojection_matrices


def compute_view_matrices(
    cameras: Cameras, unit_cameras: Cameras, offsets: Tensor, indices: Tensor, neighbours: Tensor
) -> tuple[Tensor, Tensor]:
    """(B, 3, 4) projections of the views at (B,) `indices`, and (B, K, 3, 4) transfers to their (B, K) `neighbours`.

    A transfer maps a pixel's (x, y, 1, disparity) to homogeneous coordinates, −1 to 1 across the neighbour.
    `unit_cameras` are `cameras` resized to 1×1. Both results are differentiable in the (V, 6) pose `offsets`.
    """
    corrected = apply_pose_offsets(cameras, offsets)
    targets = corrected.select_on_device(indices, UNIT_SIZE)  # Neither result depends on the targets' size.
    corrected_unit_cameras = replace(unit_cameras, world_to_camera=corrected.world_to_camera)
    sources = corrected_unit_cameras.select_on_device(neighbours.flatten(), UNIT_SIZE)
    return targets.projections, compute_reprojection_matrices(targets, sources)

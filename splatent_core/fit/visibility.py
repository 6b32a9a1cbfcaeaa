"""Which sparse points each view observes, and the scene area that follows from it. Captures store no point tracks."""

import torch
from torch import Tensor

from ..cameras import Cameras

_MAX_PAIR_COUNT = 4_000_000
"""Points are subsampled so that cameras times points stays below this value."""
_MAX_DEPTH_RATIO, _RATIO_QUANTILE = 2.5, 0.1
"""A camera observes a point in its frustum unless another camera has the point this many times as near: in a
walk-through, such a point is usually behind a wall. Ratios are relative to this quantile of the camera's own, so a
wide shot among close-ups keeps its points."""


def project_observed_points(points: Tensor, cameras: Cameras) -> tuple[Tensor, Tensor]:
    """Project a subsample of the (P, 3) `points` into V cameras.

    Returns (V, 3, M) pixel x, pixel y and depth, and a (V, M) mask of the points that each camera observes.
    """
    points = points[:: len(points) * len(cameras) // _MAX_PAIR_COUNT + 1]
    projected, is_inside = map(torch.stack, zip(*(camera.project_points(points) for camera in cameras), strict=True))
    if not len(points):
        return projected, is_inside
    depths = projected[:, 2].masked_fill(~is_inside, torch.inf)
    ratios = (depths / depths.amin(0)).masked_fill(~is_inside, torch.nan)
    return projected, ratios < _MAX_DEPTH_RATIO * ratios.nanquantile(_RATIO_QUANTILE, 1, keepdim=True)


def count_views_for_area(points: Tensor, cameras: Cameras, views_per_area: float) -> int:
    """Return `views_per_area` times the area that the cameras cover.

    The unit of area is one view's footprint: the area is 1 if all cameras observe the same points, V if no two of V
    cameras share a point, and 0 with no points.
    """
    is_observed = project_observed_points(points, cameras)[1]
    inverse_multiplicities = is_observed.float() @ is_observed.sum(0).clamp(min=1).reciprocal()
    return round(views_per_area * float((inverse_multiplicities / is_observed.sum(1).clamp(min=1)).sum()))


def list_observed_points(points: Tensor, cameras: Cameras) -> list[Tensor]:
    """Return, for each camera, the (3, M) pixel x, pixel y and depth of the points that it observes."""
    return [projected[:, mask] for projected, mask in zip(*project_observed_points(points, cameras), strict=True)]

"""Finds the floor, table or wall that a subject rests on."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...scene import Plane

_CANDIDATE_COUNT, _MAX_POINT_COUNT = 500, 4_000
_MIN_INLIER_FRACTION = 0.15
_UP_BONUS = 0.3
"""A level plane's score is raised by this fraction, so that a floor is preferred to a wall of similar size."""
_REFINEMENT_WIDTHS = (4, 3, 2, 2, 1.5, 1, 1, 1)
"""The half-width of the slab that each least-squares refinement uses, in units of the thickness."""


def fit_support_plane(
    points: Tensor, resting_points: Tensor, viewpoint: Tensor, up: Tensor, thickness: float
) -> Plane | None:
    """Fit a plane that faces `viewpoint` to (P, 3) `points` by RANSAC. None if it has too few inliers.

    `resting_points` behind a candidate lower its score: a support has none, unlike a plane through the subject.
    """
    if len(points) < 10:
        return None
    points, resting_points = (part[:: len(part) // _MAX_POINT_COUNT + 1] for part in (points, resting_points))
    first, second, third = points[
        torch.randint(len(points), (3, _CANDIDATE_COUNT), generator=torch.Generator().manual_seed(0))
    ]
    normals = F.normalize(torch.linalg.cross(second - first, third - first))
    normals = normals * ((viewpoint - first) * normals).sum(1, keepdim=True).sign()
    offsets = (normals * first).sum(1, keepdim=True)
    inlier_fractions = ((normals @ points.T - offsets).abs() < thickness).float().mean(1) * normals.norm(dim=1)
    behind_fractions = (normals @ resting_points.T - offsets < -3 * thickness).float().mean(1)
    best = int((inlier_fractions * (1 + _UP_BONUS * (normals @ up).clamp(min=0)) - behind_fractions).argmax())
    plane = Plane(first[best], normals[best], thickness)
    # Reflections lie beneath a glossy floor, and pull the best candidate down. Refining moves it to the densest slab.
    for width in _REFINEMENT_WIDTHS:
        inliers = points[plane.compute_heights(points).abs() < width * thickness]
        if len(inliers) < 3:
            return None
        origin = inliers.mean(0)
        normal = torch.linalg.svd(inliers - origin, full_matrices=False).Vh[2]
        plane = Plane(origin, normal if normal @ plane.normal > 0 else -normal, float((inliers @ normal).std()))
    return plane if len(inliers) >= _MIN_INLIER_FRACTION * len(points) else None

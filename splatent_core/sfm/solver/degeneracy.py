"""Detects degenerate camera motion from matches alone. Without parallax, the mapper would produce spurious depth.

The labels are `still` (static camera), `flat` (a 2D similarity transform), `turning` (pure rotation), and the empty
string for motion with parallax.
"""

import numpy as np
import pycolmap
from scipy.spatial.transform import Rotation

from .features import ImagePair, Matches
from .graph import MatchGraph
from .mapping import get_focal_length

_SAMPLED_PAIR_COUNT, _MIN_MATCH_COUNT = 24, 40
_INLIER_PIXELS, _MIN_INLIER_RATIO = 2.0, 0.9
"""A homography fits a pair if `_MIN_INLIER_RATIO` of the matches are within `_INLIER_PIXELS` of it."""
_REFERENCE_SIDE = 640
"""For images with a longer side than this, `_INLIER_PIXELS` scales with the side."""
_MAX_ANISOTROPY = 0.012
"""The largest anisotropic scaling that noise and lens distortion were found to add to a rotation or a 2D motion."""


class SolverError(Exception):
    """The images do not determine valid cameras. The argument is an error code, which `sfm.reporting` translates."""


def detect_degenerate_motion(graph: MatchGraph) -> str:
    """Return the label of a video's motion, from the tracks between a sample of its keyframes."""
    if len(graph) < 3:
        return "still" if all(len(tracks) >= _MIN_MATCH_COUNT for tracks in graph.track_ids) else ""
    labels = []
    for first in np.unique(np.linspace(0, len(graph) - 2, _SAMPLED_PAIR_COUNT).astype(int)):
        # Use the widest pair that shares enough tracks, to maximise parallax.
        second, min_count = first, max(_MIN_MATCH_COUNT, len(graph.track_ids[first]) // 4)
        while second + 1 < len(graph) and len(graph.match_tracks(first, second + 1)) >= min_count:
            second += 1
        if second > first:
            labels.append(_classify_pair(graph, (first, second), graph.match_tracks(first, second)))
    return _combine_labels(labels)


def is_pure_rotation(graph: MatchGraph) -> bool:
    """Whether the descriptor matches show that all photos were taken from one position."""
    pairs = [pair for pair, matches in graph.matches.items() if len(matches) >= _MIN_MATCH_COUNT]
    sample = pairs[:: len(pairs) // (4 * _SAMPLED_PAIR_COUNT) + 1]
    return _combine_labels([_classify_pair(graph, pair, graph.matches[pair]) for pair in sample]) == "turning"


def _combine_labels(labels: list[str]) -> str:
    """Return a degenerate label only if at least `_MIN_INLIER_RATIO` of the pairs are degenerate."""
    if not labels or labels.count("") > (1 - _MIN_INLIER_RATIO) * len(labels):
        return ""
    return "turning" if labels.count("turning") > len(labels) / 4 else "flat"


def _classify_panorama_pair(graph: MatchGraph, pair: ImagePair, matches: Matches) -> str:
    first, second = (
        graph.get_camera(image).cam_ray_from_img(graph.points[image][indices])
        for image, indices in zip(pair, matches.T, strict=True)
    )
    errors = np.linalg.norm(Rotation.align_vectors(second, first)[0].apply(first) - second, axis=1)
    tolerance = _INLIER_PIXELS / get_focal_length(graph.get_camera(pair[0]))
    return "turning" if np.mean(errors < tolerance) >= _MIN_INLIER_RATIO else ""


def _classify_pair(graph: MatchGraph, pair: ImagePair, matches: Matches) -> str:
    if any(graph.get_camera(image).is_spherical() for image in pair):
        return _classify_panorama_pair(graph, pair, matches)
    sizes = [np.array([camera.width, camera.height]) for camera in map(graph.get_camera, pair)]
    first, second = (
        (graph.points[pair[index]][matches[:, index]] - sizes[index] / 2) / sizes[index].max() for index in (0, 1)
    )
    tolerance = _INLIER_PIXELS * max(1 / _REFERENCE_SIDE, 1 / sizes[0].max())
    homography = pycolmap.estimate_homography_matrix(
        first, second, pycolmap.RANSACOptions(max_error=tolerance, random_seed=0)
    )
    if homography is None or homography["num_inliers"] < _MIN_INLIER_RATIO * len(first):
        return ""
    # As complex numbers, a 2D similarity transform is a·z + b.
    before, after = (points[homography["inlier_mask"]] @ [1, 1j] for points in (first, second))
    design_matrix = np.stack([before, np.ones_like(before)], 1)
    if np.abs(design_matrix @ np.linalg.lstsq(design_matrix, after, rcond=None)[0] - after).mean() < tolerance / 3:
        return "flat"
    # Pure rotation gives K·R·K⁻¹. Any other homography comes from a plane seen from two positions.
    intrinsics = np.array([np.diag([focal, focal, 1]) for focal in np.geomspace(0.3, 5, 200)])
    singular_values = np.linalg.svd(np.linalg.inv(intrinsics) @ homography["H"] @ intrinsics, compute_uv=False)
    return "turning" if (singular_values[:, 0] / singular_values[:, 2]).min() < 1 + _MAX_ANISOTROPY else ""

"""Joins fragments: the separate models that the mapper builds where it cannot register across a gap."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pycolmap
from numpy.typing import NDArray

from .graph import MatchGraph
from .mapping import (
    NEIGHBOUR_COUNT,
    Model,
    compute_duration,
    drop_outliers,
    list_registered_images,
    run_bundle_adjustment,
    unproject_at_neighbour_depth,
)

_MIN_LINK_COUNT, _MIN_INLIER_RATIO = 25, 0.2
_MAX_ALIGNMENT_ERROR = 0.05
"""The RANSAC threshold of the similarity transform, as a fraction of the median distance from camera to point."""
_MAX_LINK_ERROR_PIXELS = 2.0
"""The limit on the median reprojection error of the links after bundle adjustment."""


class _Links(NamedTuple):
    """L matches between the images of two fragments. Axis 1 is the fragment."""

    keypoints: NDArray[np.int64]
    """(L, 2, 2) image index and keypoint index."""
    positions: NDArray[np.float64]
    """(L, 2, 3) in each fragment's own world space."""


def join_fragments(fragments: Sequence[Model], graph: MatchGraph) -> list[Model]:
    """Merge the fragments that `graph.matches` connects. Return the remaining ones by descending duration."""
    remaining, rejected = list(fragments), set[tuple[Model, Model]]()
    while True:
        remaining.sort(key=lambda model: -compute_duration(model, graph))
        if (pair := next((pair for pair in combinations(remaining, 2) if pair not in rejected), None)) is None:
            return remaining
        if merged := _join_pair(*pair, graph):
            remaining = [merged, *(model for model in remaining if model not in pair)]
        else:
            rejected.add(pair)


def _join_pair(first: Model, second: Model, graph: MatchGraph) -> Model | None:
    """Return both fragments in the space of `first`, or None if no similarity transform explains their matches."""
    first_images = set(list_registered_images(first))
    second_images = set(list_registered_images(second)) - first_images
    if not second_images:
        return first
    if (links := _find_links((first, second), (first_images, second_images), graph)) is None:
        return None
    targets, sources = links.positions[:, 0], links.positions[:, 1]
    centres = np.array([first.image(image + 1).projection_center() for image in links.keypoints[:, 0, 0]])
    max_error = _MAX_ALIGNMENT_ERROR * np.median(np.linalg.norm(targets - centres, axis=1))
    result = pycolmap.estimate_sim3d_robust(
        sources, targets, pycolmap.RANSACOptions(max_error=max_error, random_seed=0)
    )
    if result is None or result["num_inliers"] < max(_MIN_LINK_COUNT, _MIN_INLIER_RATIO * len(targets)):
        return None
    aligned = Model(second)
    aligned.transform(result["tgt_from_src"])
    merged = Model()
    _copy_images(first, first_images, merged, graph)
    _copy_images(aligned, second_images, merged, graph)
    keypoints = links.keypoints[result["inlier_mask"]].tolist()
    for pair, position in zip(keypoints, targets[result["inlier_mask"]], strict=True):
        _link_keypoints(merged, pair, position)
    for loss_scale in (10.0, 1.5):
        run_bundle_adjustment(merged, loss_scale, 15)
    errors = [max(_compute_keypoint_error(merged, *keypoint) for keypoint in pair) for pair in keypoints]
    if not np.median(errors) < _MAX_LINK_ERROR_PIXELS:
        return None
    drop_outliers(merged, 4)
    return merged


def _find_links(models: tuple[Model, Model], images: tuple[set[int], set[int]], graph: MatchGraph) -> _Links | None:
    keypoints, positions = [], []
    for pair, matches in graph.matches.items():
        if pair[1] in images[0]:
            pair, matches = pair[::-1], matches[:, ::-1]
        if not (pair[0] in images[0] and pair[1] in images[1]):
            continue
        sides = list(zip(models, pair, matches.T, strict=True))
        if all(model.image(image + 1).num_points3D >= NEIGHBOUR_COUNT for model, image, _ in sides):
            keypoints.append(np.stack([np.broadcast_to(pair, matches.shape), matches], 2))
            points = [unproject_at_neighbour_depth(model, i, graph.points[i][indices]) for model, i, indices in sides]
            positions.append(np.stack(points, 1))
    return _Links(np.concatenate(keypoints), np.concatenate(positions)) if keypoints else None


def _copy_images(source: Model, images: set[int], target: Model, graph: MatchGraph) -> None:
    """Copy `images`, with all their keypoints in `graph`, and the 3D points that at least two of them observe."""
    for index in sorted(images):
        image = source.image(index + 1)
        if not target.exists_camera(image.camera_id):
            target.add_camera_with_trivial_rig(image.camera)
        copy = pycolmap.Image(image.name, graph.points[index], image.camera_id, image.image_id)
        target.add_image_with_trivial_frame(copy, image.cam_from_world())
    for point in source.points3D.values():
        elements = [element for element in point.track.elements if element.image_id - 1 in images]
        if len(elements) > 1:
            target.add_point3D(point.xyz, pycolmap.Track(elements), point.color)


def _link_keypoints(model: Model, pair: list[list[int]], position: NDArray[np.float64]) -> None:
    """Make two (image index, keypoint index) observe one 3D point, created at `position` if neither has one."""
    elements = [pycolmap.TrackElement(image + 1, index) for image, index in pair]
    keypoints = [model.image(image + 1).point2D(index) for image, index in pair]
    point_ids = sorted({keypoint.point3D_id for keypoint in keypoints if keypoint.has_point3D()})
    unused = [element for element, keypoint in zip(elements, keypoints, strict=True) if not keypoint.has_point3D()]
    if not point_ids:
        model.add_point3D(position, pycolmap.Track(elements), np.full(3, 128, np.uint8))
    elif unused:
        model.add_observation(point_ids[0], unused[0])
    elif len(point_ids) == 2:
        model.merge_points3D(*point_ids)


def _compute_keypoint_error(model: Model, image_index: int, keypoint_index: int) -> float:
    """The reprojection error in pixels, or infinity if the keypoint has no 3D point in front of the camera."""
    image = model.image(image_index + 1)
    keypoint = image.point2D(keypoint_index)
    pixel = image.project_point(model.point3D(keypoint.point3D_id).xyz) if keypoint.has_point3D() else None
    return np.inf if pixel is None else float(np.hypot(*(pixel - keypoint.xy)))

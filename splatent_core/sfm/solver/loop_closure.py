"""Loop closure for videos: matches keyframes that are far apart in time but have similar estimated poses.

Selecting pairs by appearance alone would merge the opposite sides of a symmetric subject.
"""

import numpy as np
import pycolmap
from numpy.typing import NDArray

from ..workload import ADJUSTMENT_COST, PAIR_MATCHING_COST
from .features import MIN_MATCH_COUNT, FeatureOptions, ImagePair, find_verified_matches
from .graph import MatchGraph
from .mapping import (
    NEIGHBOUR_COUNT,
    Model,
    drop_outliers,
    get_observations,
    list_registered_images,
    run_bundle_adjustment,
    unproject_at_neighbour_depth,
)
from .progress import ProgressStage

_MAX_ANGLE, _MAX_DISTANCE = np.radians(30), 0.6
"""Limits between a loop's two cameras: in radians, and in multiples of the median depth."""
_MAX_DRIFT = 0.45
"""The largest reprojection error of a loop match before adjustment, as a fraction of the image's longer side."""
_MIN_LOOP_LENGTH, _MIN_LOOP_SPACING = 8, 4
"""In keyframes: between the two ends of a loop, and between one loop and the next."""
_FEATURE_OPTIONS = FeatureOptions(2048)


def close_loops(model: Model, graph: MatchGraph, stage: ProgressStage) -> int:
    """Add 3D points that link the ends of each loop, rerun bundle adjustment, and return the number of loops."""
    registered = [i for i in list_registered_images(model) if model.image(i + 1).num_points3D > NEIGHBOUR_COUNT]
    pairs = _find_loop_candidates(model, graph, {image: _compute_median_depth(model, image) for image in registered})
    images = sorted({image for pair in pairs for image in pair})
    matching_cost, adjustment_cost = PAIR_MATCHING_COST * len(pairs), 2 * ADJUSTMENT_COST * len(graph)
    feature_stage = stage.create_substage(matching_cost + adjustment_cost)
    features = dict(zip(images, graph.compute_features(images, _FEATURE_OPTIONS, feature_stage), strict=True))
    closed_count = 0
    for first, second in stage.create_substage(adjustment_cost).track_progress(pairs, matching_cost):
        image_pair = model.image(first + 1), model.image(second + 1)
        matches = find_verified_matches(features[first], features[second], (image_pair[0].camera, image_pair[1].camera))
        pixels = features[first].points[matches[:, 0]], features[second].points[matches[:, 1]]
        if len(matches) >= MIN_MATCH_COUNT:
            points = unproject_at_neighbour_depth(model, first, pixels[0])
            camera = image_pair[1].camera
            expected = camera.img_from_cam(image_pair[1].cam_from_world() * points)
            is_inlier = np.hypot(*(expected - pixels[1]).T) < _MAX_DRIFT * max(camera.width, camera.height)
            if is_inlier.sum() >= max(MIN_MATCH_COUNT, len(is_inlier) / 2):
                _add_points(model, image_pair, points[is_inlier], (pixels[0][is_inlier], pixels[1][is_inlier]))
                closed_count += 1
    if closed_count:
        for loss_scale in stage.track_progress((30.0, 1.5), adjustment_cost):
            run_bundle_adjustment(model, loss_scale, 25)
        drop_outliers(model, 4)
    return closed_count


def _compute_median_depth(model: Model, image: int) -> float:
    points = get_observations(model, image)[2]
    is_panorama = model.image(image + 1).camera.is_spherical()
    return float(np.median(np.linalg.norm(points, axis=1) if is_panorama else points[:, 2]))


def _find_loop_candidates(model: Model, graph: MatchGraph, depths: dict[int, float]) -> list[ImagePair]:
    """Pair keyframes with the earlier keyframe of the closest pose, unless many tracks already connect the two.

    `depths` maps each image index to the median depth of its points.
    """
    images = list(depths)
    axes = np.array([model.image(image + 1).viewing_direction() for image in images])
    centres, pairs = np.array([model.image(image + 1).projection_center() for image in images]), []
    for index in range(_MIN_LOOP_LENGTH, len(images)):
        earlier = slice(index - _MIN_LOOP_LENGTH + 1)
        angles = np.arccos((axes[earlier] @ axes[index]).clip(-1, 1)) / _MAX_ANGLE
        angles *= not graph.get_camera(images[index]).is_spherical()  # A panorama sees every direction.
        distances = np.linalg.norm(centres[earlier] - centres[index], axis=1) / (_MAX_DISTANCE * depths[images[index]])
        costs = np.maximum(angles, distances)
        # Exclude the run of nearby keyframes that directly precedes this one.
        distant = np.flatnonzero(costs > 1)
        if len(distant) and costs[best := costs[: distant[-1] + 1].argmin()] < 1:
            pairs.append((costs[best], images[best], images[index]))
    selected: list[ImagePair] = []
    for _, first, second in sorted(pairs):
        is_new = all(abs(second - other) >= _MIN_LOOP_SPACING for _, other in selected)
        if is_new and len(graph.match_tracks(first, second)) < 4 * MIN_MATCH_COUNT:
            selected.append((first, second))
    return sorted(selected)


def _add_points(
    model: Model, image_pair: tuple[pycolmap.Image, ...], points: NDArray, pixels: tuple[NDArray, ...]
) -> None:
    for point, *pixel_pair in zip(points, *pixels, strict=True):
        track = pycolmap.Track()
        for image, pixel in zip(image_pair, pixel_pair, strict=True):
            track.add_element(image.image_id, image.num_points2D())
            image.points2D.append(pycolmap.Point2D(pixel))
        model.add_point3D(point, track, np.full(3, 128, np.uint8))

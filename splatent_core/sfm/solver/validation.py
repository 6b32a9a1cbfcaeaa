"""Validates a reconstruction: removes unreliable cameras, checks consistency with the tracks, and detects zoom."""

import numpy as np
import pycolmap

from .graph import MatchGraph
from .mapping import Model, compute_image_error, list_registered_images, run_bundle_adjustment

_MIN_POINT_COUNT = 15
_WEAK_POINT_RATIO, _WEAK_ERROR_RATIO = 0.3, 2.0
"""A keyframe is weakly constrained, as by blur, if its point count is below and its reprojection error is above these
multiples of the medians."""
_JUMP_STEP_RATIO, _MIN_JUMP_DISTANCE = 5.0, 0.05
"""A camera is an outlier if its distance to both neighbours exceeds `_JUMP_STEP_RATIO` times both their separation and
the median step, and also `_MIN_JUMP_DISTANCE` times the standard deviation of all camera centres."""
_MIN_TRACK_LENGTH = 4
"""In keyframes. Tracks of at least this length are expected to be triangulated."""
_HIGH_INLIER_RATIO, _LOW_INLIER_RATIO, _MAX_ERROR_PIXELS = 0.8, 0.4, 1.2
"""A model is consistent above the high inlier ratio. A moving subject lowers the ratio, so the low one is accepted if
the mean reprojection error is below `_MAX_ERROR_PIXELS`."""
_MIN_ZOOM_RATIO, _MAX_ZOOM_ERROR_RATIO = 1.1, 0.8
"""Zoom is detected if per-image focal lengths vary by `_MIN_ZOOM_RATIO` (90th over 10th percentile), and reduce the
reprojection error to at most `_MAX_ZOOM_ERROR_RATIO` of its value with shared intrinsics."""


def drop_unreliable_images(model: Model, clips: list[range]) -> dict[int, str]:
    """Deregister weakly constrained images and position outliers. Return `weak` or `jumps` by image index.

    `clips` holds the image indices of each tracked clip.
    """
    images = list_registered_images(model)
    dropped = {image: "weak" for image in images if model.image(image + 1).num_points3D < _MIN_POINT_COUNT}
    for clip in clips:
        if len(keyframes := [image for image in images if image in clip and image not in dropped]) > 4:
            dropped |= _find_unreliable_keyframes(model, keyframes)
    for image in dropped:
        model.deregister_frame(model.image(image + 1).frame_id)
    return dropped


def _find_unreliable_keyframes(model: Model, images: list[int]) -> dict[int, str]:
    counts, errors = np.array(
        [(model.image(index + 1).num_points3D, compute_image_error(model, index)) for index in images]
    ).T
    is_weak = (counts < _WEAK_POINT_RATIO * np.median(counts)) & (errors > _WEAK_ERROR_RATIO * np.median(errors))
    centres = np.array([model.image(image + 1).projection_center() for image in images])
    steps, skips = (np.linalg.norm(centres[offset:] - centres[:-offset], axis=1) for offset in (1, 2))
    # The first and last cameras have one neighbour, so their baseline is the adjacent step.
    distances = np.r_[steps[0], np.minimum(steps[:-1], steps[1:]), steps[-1]]
    baselines = np.r_[steps[1], skips, steps[-2]]
    limit = np.maximum(
        _JUMP_STEP_RATIO * np.maximum(baselines, np.median(steps)),
        _MIN_JUMP_DISTANCE * np.linalg.norm(centres.std(0)),
    )
    reasons = {images[index]: "weak" for index in np.flatnonzero(is_weak)}
    return reasons | {images[index]: "jumps" for index in np.flatnonzero(distances > limit)}


def is_consistent(model: Model, graph: MatchGraph) -> bool:
    """Whether a static scene and the cameras explain the tracks."""
    inlier_ratio = _compute_inlier_ratio(model, graph)
    return inlier_ratio > _HIGH_INLIER_RATIO or (
        inlier_ratio > _LOW_INLIER_RATIO and _compute_model_error(model) < _MAX_ERROR_PIXELS
    )


def _compute_inlier_ratio(model: Model, graph: MatchGraph) -> float:
    """The fraction of long-track observations in registered keyframes that have a 3D point."""
    lengths, inlier_count, total = np.bincount(np.concatenate(graph.track_ids)), 0, 0
    for image in list_registered_images(model):
        long_tracks = np.flatnonzero(lengths[graph.track_ids[image]] >= _MIN_TRACK_LENGTH)
        inlier_count += int(np.isin(long_tracks, model.image(image + 1).get_observation_point2D_idxs()).sum())
        total += len(long_tracks)
    return inlier_count / total if total else 1.0


def fit_zoom_model(model: Model) -> Model | None:
    """Return a copy of `model` with per-image intrinsics if the focal length varies, and otherwise None."""
    if any(camera.is_spherical() for camera in model.cameras.values()):
        return None
    zoom_model, images = Model(), [model.image(image + 1) for image in list_registered_images(model)]
    for image in images:
        camera = pycolmap.Camera(**image.camera.todict() | {"camera_id": image.image_id})
        zoom_model.add_camera_with_trivial_rig(camera)
        pixels = np.array([point.xy for point in image.points2D])
        copy = pycolmap.Image(image.name, pixels, camera.camera_id, image.image_id)
        zoom_model.add_image_with_trivial_frame(copy, image.cam_from_world())
    for point in model.points3D.values():
        zoom_model.add_point3D(point.xyz, point.track, point.color)
    run_bundle_adjustment(zoom_model, 1.5, 6)
    low, high = np.quantile([camera.focal_length for camera in zoom_model.cameras.values()], [0.1, 0.9])
    if high < _MIN_ZOOM_RATIO * low:
        return None
    if _compute_model_error(zoom_model) > _MAX_ZOOM_ERROR_RATIO * _compute_model_error(model):
        return None
    run_bundle_adjustment(zoom_model, 1.5, 150)  # Shared intrinsics are a poor initialisation, so convergence is slow.
    return zoom_model


def _compute_model_error(model: Model) -> float:
    model.update_point_3d_errors()
    return model.compute_mean_reprojection_error()

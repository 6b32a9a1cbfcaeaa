"""Chooses between a perspective and a fisheye camera model."""

import numpy as np
import pycolmap

from .graph import MatchGraph
from .mapping import Model, get_observations, list_registered_images, run_bundle_adjustment
from .progress import ProgressStage
from .registration import map_longest_model

_MIN_BARREL_DISTORTION = 0.08
"""A lens may be a fisheye if it moves the image corners inwards by this fraction of their undistorted radius."""
_INLIER_PIXELS, _MIN_SCORE_RATIO = 1.0, 1.05
_MIN_IMAGE_COUNT = 5
"""Fewer images do not determine a distortion."""


def fit_fisheye_model(
    model: Model | None, graph: MatchGraph, is_tracked: bool, is_valid: bool, later_cost: float
) -> Model | None:
    """Map again with fisheye cameras, and return the result if it explains more observations than `model`.

    That is tried for the lenses with strong barrel distortion, or for all lenses unless `is_valid`.
    """
    barrel_ids = {id_ for id_, camera in model.cameras.items() if _has_barrel_distortion(camera)} if model else set()
    candidates = {
        index
        for index, camera in graph.cameras.items()
        if camera.model_name == "SIMPLE_RADIAL" and (camera.camera_id in barrel_ids or not (is_valid or barrel_ids))
    }
    if not candidates:
        return None
    original_cameras = graph.cameras
    graph.cameras = original_cameras | {index: _create_fisheye_camera(graph.cameras[index]) for index in candidates}
    fisheye_model = map_longest_model(graph, is_tracked, ProgressStage("Trying a fisheye lens", later_cost))
    graph.cameras = original_cameras
    if fisheye_model is None or fisheye_model.num_reg_images() < _MIN_IMAGE_COUNT:
        return None
    run_bundle_adjustment(fisheye_model, 0.5, 25)
    # With large coefficients, the fisheye model can imitate a perspective lens.
    if not any(
        camera.is_perspective_fisheye() and _has_barrel_distortion(camera) for camera in fisheye_model.cameras.values()
    ):
        return None
    return fisheye_model if _compute_score(fisheye_model) > _MIN_SCORE_RATIO * _compute_score(model) else None


def _has_barrel_distortion(camera: pycolmap.Camera) -> bool:
    if camera.is_spherical():
        return False
    x, y = camera.width / 2, camera.height / 2
    distorted_x = camera.img_from_cam(np.array([[x, y, camera.focal_length]]))[0, 0] - camera.principal_point_x
    return bool(distorted_x < (1 - _MIN_BARREL_DISTORTION) * x)


def _create_fisheye_camera(camera: pycolmap.Camera) -> pycolmap.Camera:
    """An equidistant lens that spans 2 radians across the longer side, like an action camera's."""
    size = camera.width, camera.height
    fisheye = pycolmap.Camera.create_from_model_name(camera.camera_id, "RADIAL_FISHEYE", max(size) / 2, *size)
    fisheye.has_prior_focal_length = True  # The mapper requires it to start, and still refines the focal length.
    return fisheye


def _compute_score(model: Model | None) -> float:
    """The number of observations, each weighted from 1 at no reprojection error to 0 at `_INLIER_PIXELS`."""
    score = 0.0
    for image in list_registered_images(model):
        assert model is not None
        _, pixels, points = get_observations(model, image)
        errors = np.hypot(*(model.image(image + 1).camera.img_from_cam(points) - pixels).T)
        score += float(np.nansum((1 - errors / _INLIER_PIXELS).clip(min=0)))
    return score

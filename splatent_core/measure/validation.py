"""Checks that separately supplied test views are held out from a scene, and show that scene."""

import logging
from pathlib import PurePosixPath

import torch

from ..cameras import compute_pose_distances, sample_diverse_views
from ..direct.world_space import check_world_space
from ..errors import SplatentError
from ..splat import Splatter
from ..views import Views

_SAME_POSE_DISTANCE, _SAME_PHOTO_DISTANCE = 1e-4, 0.02
"""Pose distances within which a view counts as an input.

The second applies to views of the same name, whose pose a later solve may have refined.
"""
_SAMPLE_COUNT, _SAMPLE_PIXEL_COUNT = 8, 1_500
_MIN_CORRELATION = 0.3
"""Between render and photo. On six real captures: at least 0.49 for held-out views, at most 0.23 across captures."""


def select_test_views(splatter: Splatter, views: Views) -> Views:
    """Return the `views` that are not inputs of the scene. Raises if there are none, or if they do not show it."""
    scene = splatter.scene
    check_world_space(scene, views.cameras)
    inputs = scene.merge_extra_views().views.cameras
    distances = compute_pose_distances(
        scene.space.to_local_cameras(views.cameras), scene.space.to_local_cameras(inputs)
    )
    input_stems = [PurePosixPath(name).stem for name in inputs.names]
    indices = []
    for index, (name, row) in enumerate(zip(views.cameras.names, distances, strict=True)):
        nearby_stems = {input_stems[nearby] for nearby in (row < _SAME_PHOTO_DISTANCE).nonzero()[:, 0].tolist()}
        if not scene.has_photos or (row.min() > _SAME_POSE_DISTANCE and PurePosixPath(name).stem not in nearby_stems):
            indices.append(index)
    if not indices:
        raise SplatentError(
            f"All {len(views)} test views are inputs of the scene, so none is held out. Give other views, or pass the "
            "capture with --holdout."
        )
    if len(indices) < len(views):
        message = "Splatent: %d of %d views are inputs of the scene, and are not scored."
        logging.getLogger("splatent").warning(message, len(views) - len(indices), len(views))
    views = views.select_views(indices)
    if (correlation := _compute_correlation(splatter, views)) < _MIN_CORRELATION:
        raise SplatentError(
            f"The test photos do not resemble the scene from their cameras (correlation {correlation:.2f}, expected "
            f"{_MIN_CORRELATION} or more). They are of another capture, or in another world space."
        )
    return views


def _compute_correlation(splatter: Splatter, views: Views) -> float:
    """The mean correlation in brightness between thumbnails of the renders and of the photos."""
    correlations = []
    for index in sample_diverse_views(views.cameras, _SAMPLE_COUNT):
        camera = splatter.to_local_cameras(views.cameras[index])
        render = splatter.render_coarse(camera, camera.compute_downscale_factor(_SAMPLE_PIXEL_COUNT)).colour[0].cpu()
        size = render.shape[2], render.shape[1]
        is_valid = views.get_matte(index, render.device, size)[1] > 0.5
        pair = torch.stack([render, views.get_image(index, render.device, size)]).mean(1)
        correlations.append(torch.corrcoef(pair[:, is_valid])[0, 1].nan_to_num())
    return float(torch.stack(correlations).mean())

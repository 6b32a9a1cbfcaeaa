"""Selects between a COLMAP model and a transforms.json that describe the same photos."""

import logging
import math
from pathlib import Path

import torch
from scipy.spatial.transform import Rotation

from ...cameras import Cameras
from ...errors import SplatentError
from .capture import Capture
from .finder import MIN_PHOTO_COUNT, ImageFinder

_MAX_ROUNDING_ERROR, _MAX_SOLVER_ERROR = 1e-3, 0.1
"""The largest pose error between two exports of one reconstruction, and between two independent reconstructions."""


def select_current_capture(model: Capture, transforms: Capture, finder: ImageFinder) -> Capture:
    """Return the capture that matches the photos on disk.

    Some tools rename the photos and leave a COLMAP model that has the old names.
    """
    model_indices = _map_photos_to_indices(model, finder)
    transforms_indices = _map_photos_to_indices(transforms, finder)
    shared_paths = [path for path in model_indices if path in transforms_indices]
    error = math.inf
    if len(shared_paths) >= MIN_PHOTO_COUNT:
        model_cameras = model.cameras[[model_indices[path] for path in shared_paths]]
        error = _measure_pose_error(
            model_cameras, transforms.cameras[[transforms_indices[path] for path in shared_paths]]
        )
    if error < _MAX_ROUNDING_ERROR:
        return transforms if len(transforms_indices) > len(model_indices) else model
    model_coverage = len(model_indices) / len(model.records)
    transforms_coverage = len(transforms_indices) / len(transforms.records)
    if model_coverage == transforms_coverage:
        if _MAX_SOLVER_ERROR < error < math.inf:
            raise SplatentError(
                f"{transforms.file} and the COLMAP model in {model.file} give the same photos different poses. "
                "Delete the one that is out of date."
            )
        return model
    current, stale = (model, transforms) if model_coverage > transforms_coverage else (transforms, model)
    message = "Splatent: used %s, as %s names photos that are absent"
    logging.getLogger("splatent").warning(message, _describe_capture(current, model), _describe_capture(stale, model))
    return current


def _describe_capture(capture: Capture, model: Capture) -> str:
    return "the COLMAP model" if capture is model else capture.file.name


def _map_photos_to_indices(capture: Capture, finder: ImageFinder) -> dict[Path, int]:
    """Map the path of each existing photo to its view index in `capture`."""
    return {
        copies[0]: index for index, record in enumerate(capture.records) if (copies := finder.find_copies(record.name))
    }


def _measure_pose_error(first: Cameras, second: Cameras) -> float:
    """Return the median pose error after similarity alignment.

    A camera's error is the larger of its angle in radians and its distance relative to the mean radius of the centres.
    """
    offsets = Rotation.from_matrix((first.rotations.mT @ second.rotations).numpy())
    alignment = offsets.mean()
    angles = torch.from_numpy((offsets * alignment.inv()).magnitude())
    centres = [cameras.centres - cameras.centres.mean(0) for cameras in (first, second)]
    centres = [points / points.norm(dim=1).mean().clamp(min=1e-12) for points in centres]
    distances = (centres[0] - centres[1] @ torch.from_numpy(alignment.as_matrix()).T).norm(dim=1)
    return float(torch.maximum(angles, distances).median())

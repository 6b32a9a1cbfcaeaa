"""Reader for transforms.json, as written by nerfstudio, instant-ngp, DL3DV and Blender exporters."""

import json
import logging
import math
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from ...cameras import compute_focal_length
from ...errors import SplatentError
from ...media.photos import read_photo_size
from ...system.allowed_roots import list_path_suffixes
from .capture import Capture, NoPosesError, ViewRecord, flip_axes, parse_matrix, report_parse_errors
from .finder import ImageFinder
from .lens import Lens
from .point_cloud import read_ply_points

_PERSPECTIVE_MODELS = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
_FISHEYE_MODELS = ("OPENCV_FISHEYE", "FISHEYE", "SIMPLE_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE")
_UNSUPPORTED_KEYS = (
    "equirectangular",
    "from_mitsuba",
    "ftheta_p1",
    "latlong",
    "orthographic",
    "sk_y",
    "transform_matrix_end",
    "transform_matrix_start",
)
"""Keys that select an unsupported projection or pose convention. A frame that sets one is rejected."""
_DISTORTION_PARAMS = ("k1", "k2", "k3", "k4", "p1", "p2")


def read_transforms(file: Path, finder: ImageFinder) -> Capture:
    """Read the frames and the optional PLY point cloud.

    nerfstudio's `applied_transform` is inverted, which restores the world space of the original COLMAP model.
    """
    with report_parse_errors(file):
        document = json.loads(file.read_bytes())
        if not isinstance(document, dict) or not any(map(_has_pose, document.get("frames") or ())):
            raise NoPosesError(file)
        to_world = parse_matrix(document.get("applied_transform", torch.eye(4).tolist())).inverse()
        frames = sorted(
            (frame for frame in _list_frames(document, file, finder) if _has_pose(frame[1])), key=itemgetter(0)
        )
        resolved = [(name, values, finder.find_photo(name)) for name, values in frames]
        # The image size comes from the photo or from `w` and `h`. Skip frames that have neither.
        records = [
            _create_view_record(name, values, photo, to_world)
            for name, values, photo in resolved
            if photo or "w" in values
        ]
        if frames and not records:
            finder.require_photo(frames[0][0])
        if len(records) < len(frames):
            message = "Splatent: skipped %d of %d cameras, whose photos are absent"
            logging.getLogger("splatent").warning(message, len(frames) - len(records), len(frames))
        ply_candidates = (file.parent / suffix for suffix in list_path_suffixes(document.get("ply_file_path") or ""))
        if (ply_path := next(filter(Path.is_file, ply_candidates), None)) is None:
            return Capture(file, records)
        points = read_ply_points(finder.allowed.check_path(ply_path))
        points[:, :3] = points[:, :3] @ to_world[:3, :3].T + to_world[:3, 3]
        return Capture(file, records, points)


def read_mask_paths(file: Path, finder: ImageFinder) -> dict[Path | None, str]:
    """Map each photo's path to its frame's `mask_path`."""
    with report_parse_errors(file):
        frames = _list_frames(json.loads(file.read_bytes()), file, finder)
        return {finder.find_photo(name): str(values["mask_path"]) for name, values in frames if values.get("mask_path")}


def _has_pose(frame: Any) -> bool:
    return isinstance(frame, dict) and bool(frame.get("transform_matrix") or frame.get("transform_matrix_start"))


def _list_frames(document: dict[str, Any], file: Path, finder: ImageFinder) -> list[tuple[str, dict[str, Any]]]:
    """Return each frame's photo name, and its values merged over the document's top-level defaults."""
    return [(finder.resolve_name(frame["file_path"], file), document | frame) for frame in document["frames"]]


def _create_view_record(name: str, values: dict[str, Any], photo: Path | None, to_world: torch.Tensor) -> ViewRecord:
    if unsupported := [key for key in _UNSUPPORTED_KEYS if values.get(key)]:
        raise SplatentError(
            f"The camera of {name} has `{unsupported[0]}`, which is not supported. Export plain cameras."
        )
    width, height = round(float(values.get("w", 0))), round(float(values.get("h", 0)))
    # If (cx, cy) is outside (w, h), use the photo's size: exporters get the size wrong more often.
    if photo and not (float(values.get("cx", 0)) < width and float(values.get("cy", 0)) < height):
        width, height = read_photo_size(photo)

    def get_focal_length(axis: str, side: int) -> float | None:
        if f"fl_{axis}" in values:
            return float(values[f"fl_{axis}"])
        if f"{axis}_fov" in values:
            return compute_focal_length(side, math.radians(float(values[f"{axis}_fov"])))
        angle = values.get(f"camera_angle_{axis}")
        return None if angle is None else compute_focal_length(side, float(angle))

    fx, fy = get_focal_length("x", width), get_focal_length("y", height)
    focal = fy if fx is None else fx
    if focal is None:
        raise KeyError("fl_x")
    model = values.get("camera_model", "OPENCV")
    is_fisheye = model in _FISHEYE_MODELS or bool(values.get("is_fisheye"))
    if not is_fisheye and model not in _PERSPECTIVE_MODELS:
        raise SplatentError(f"The camera of {name} has the {model} lens model, which is not supported.")
    coefficients = {key: float(values[key]) for key in (*_DISTORTION_PARAMS, "k5", "k6", "sx1", "sy1") if key in values}
    if (distortion_params := values.get("distortion_params")) is not None:
        coefficients |= zip(_DISTORTION_PARAMS, map(float, distortion_params), strict=True)
    coefficients["skew"] = float(values.get("sk_x", 0)) / (focal or 1)
    principal_point = float(values.get("cx", width / 2)), float(values.get("cy", height / 2))
    pose = to_world @ flip_axes(parse_matrix(values["transform_matrix"]))
    mask_path = str(values["mask_path"]) if values.get("mask_path") else None
    intrinsics = focal, focal if fy is None else fy, *principal_point
    lens = Lens.from_parameters(coefficients, is_fisheye)
    return ViewRecord(name, (width, height), intrinsics, pose, lens, mask_path)

"""Reads and writes nerfstudio's camera path JSON, which holds target cameras and no photos."""

import json
import math
from pathlib import Path

import torch

from ...cameras import Cameras, compute_focal_length
from ...system.files import write_atomically
from .capture import (
    Capture,
    ViewRecord,
    compute_centred_poses,
    compute_vertical_fovs,
    flip_axes,
    parse_matrix,
    report_parse_errors,
)
from .finder import ImageFinder


def read_camera_path(file: Path, finder: ImageFinder) -> Capture:
    """Read a path. A dataparser_transforms.json beside it maps nerfstudio's normalized space to world space."""
    to_world, scale = torch.eye(4, dtype=torch.float64), 1.0
    if (dataparser_path := file.with_name("dataparser_transforms.json")).is_file():
        with report_parse_errors(finder.allowed.check_path(dataparser_path)):
            dataparser_transform = json.loads(dataparser_path.read_bytes())
            to_world = parse_matrix(dataparser_transform["transform"]).inverse()
            scale = float(dataparser_transform["scale"])
    with report_parse_errors(file):
        document, records = json.loads(file.read_bytes()), []
        if document.get("camera_type", "perspective") != "perspective":
            raise ValueError(f"the camera type {document['camera_type']} is not supported")
        width, height = round(float(document["render_width"])), round(float(document["render_height"]))
        for index, frame in enumerate(document["camera_path"]):
            focal = compute_focal_length(height, math.radians(float(frame["fov"])))
            pose = flip_axes(parse_matrix(frame["camera_to_world"]))
            pose[:3, 3] /= scale
            records.append(
                ViewRecord(f"{index:05d}", (width, height), (focal, focal, width / 2, height / 2), to_world @ pose)
            )
    return Capture(file, records, has_photos=False)


def write_camera_path(cameras: Cameras, fps: float, path: Path) -> None:
    width, height = cameras.size
    pairs = zip(compute_centred_poses(cameras), compute_vertical_fovs(cameras).tolist(), strict=True)
    frames = [
        {"camera_to_world": pose.flatten().tolist(), "fov": math.degrees(fov), "aspect": width / height}
        for pose, fov in pairs
    ]
    document = {"camera_type": "perspective", "render_width": width, "render_height": height, "fps": fps}
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document | {"seconds": len(frames) / fps, "camera_path": frames}))

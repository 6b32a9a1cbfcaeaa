"""Reader for the cameras.json that the reference 3D Gaussian Splatting trainer writes beside a model."""

import json
from pathlib import Path

from .capture import Capture, ViewRecord, parse_matrix, report_parse_errors
from .finder import ImageFinder


def read_splatting_cameras(file: Path, finder: ImageFinder) -> Capture:
    with report_parse_errors(file):
        records = []
        for entry in json.loads(file.read_bytes()):
            width, height = round(float(entry["width"])), round(float(entry["height"]))
            principal_point = float(entry.get("cx", width / 2)), float(entry.get("cy", height / 2))
            intrinsics = float(entry["fx"]), float(entry["fy"]), *principal_point
            pose = parse_matrix(
                [[*row, offset] for row, offset in zip(entry["rotation"], entry["position"], strict=True)]
            )
            records.append(ViewRecord(finder.resolve_name(entry["img_name"], file), (width, height), intrinsics, pose))
    return Capture(file, sorted(records, key=lambda record: record.name))

"""Writes an animated camera as a glTF 2.0 file with an embedded buffer."""

import base64
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...cameras import Cameras
from ...ops.rotations import convert_matrices_to_quaternions
from ...system.files import write_atomically
from ..captures.capture import compute_centred_poses, compute_vertical_fovs
from ..gltf import GLTF_AXES, build_gltf_document

_NEAR_PLANE, _FAR_PLANE = 0.01, 1_000
"""In typical depths."""
_POINTER_EXTENSION = "KHR_animation_pointer"


def write_gltf(cameras: Cameras, fps: float, path: Path, typical_depth: float = 1.0) -> None:
    """Write one keyframe per camera. `cameras` use y down and glTF uses y up, so the file stores (x, −y, −z).

    `typical_depth`, in the unit of `cameras`, sets the clipping planes.
    """
    poses, fovs, (width, height) = compute_centred_poses(cameras), compute_vertical_fovs(cameras), cameras.size
    poses[:, :3] = GLTF_AXES @ poses[:, :3]
    quaternions = convert_matrices_to_quaternions(poses[:, :3, :3]).roll(-1, 1)
    # q and −q are the same rotation. Keep signs continuous, or interpolation would take the long arc.
    quaternions[1:] *= torch.where((quaternions[1:] * quaternions[:-1]).sum(1, keepdim=True) < 0, -1, 1).cumprod(0)
    tracks: list[tuple[dict[str, Any], Tensor]] = [
        ({"node": 0, "path": "translation"}, poses[:, :3, 3]),
        ({"node": 0, "path": "rotation"}, quaternions),
    ]
    if has_zoom := not torch.allclose(fovs, fovs[0]):
        pointer = {_POINTER_EXTENSION: {"pointer": "/cameras/0/perspective/yfov"}}
        tracks.append(({"path": "pointer", "extensions": pointer}, fovs[:, None]))
    arrays = [(torch.arange(len(cameras))[:, None] / fps).float(), *(values.float() for _, values in tracks)]
    # Blender's importer sets neither the resolution nor the frame rate, so the name states them.
    name = f"Camera {width}x{height} {fps:.5g} fps"
    node = {"name": name, "camera": 0, "translation": arrays[1][0].tolist(), "rotation": arrays[2][0].tolist()}
    document, buffer = build_gltf_document(arrays, node)
    document["buffers"][0]["uri"] = f"data:application/octet-stream;base64,{base64.b64encode(buffer).decode()}"
    perspective = {"yfov": float(fovs[0]), "aspectRatio": width / height}
    perspective |= {"znear": _NEAR_PLANE * typical_depth, "zfar": _FAR_PLANE * typical_depth}
    document["cameras"] = [{"type": "perspective", "perspective": perspective}]
    samplers = [{"input": 0, "output": index + 1} for index in range(len(tracks))]
    channels = [{"sampler": index, "target": target} for index, (target, _) in enumerate(tracks)]
    document["animations"] = [{"samplers": samplers, "channels": channels}]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document | ({"extensionsUsed": [_POINTER_EXTENSION]} if has_zoom else {})))

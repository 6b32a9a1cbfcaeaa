"""Binary glTF with the KHR_gaussian_splatting extension. Unlike PLY and SPZ, it defines its up axis and its unit."""

import json
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import SplatentError
from ...gaussians import SH_C0, Gaussians
from ..captures.capture import report_parse_errors
from ..captures.ply_file import MAX_PLY_BYTES
from ..gltf import ACCESSOR_TYPES, FLOAT_COMPONENT_TYPE, GLTF_AXES, build_gltf_document
from .rotation import rotate_gaussians

_EXTENSION = "KHR_gaussian_splatting"
_HEADER, _CHUNK_HEADER = struct.Struct("<4sII"), struct.Struct("<I4s")
_MAGIC, _VERSION = b"glTF", 2
_POINTS_MODE = 0
_DISPLAY_GAMMA = 2.2
_GEOMETRY_SIZES = {"POSITION": 3, f"{_EXTENSION}:SCALE": 3, f"{_EXTENSION}:ROTATION": 4, f"{_EXTENSION}:OPACITY": 1}
_SH_NAMES = [f"{_EXTENSION}:SH_DEGREE_{degree}_COEF_{index}" for degree in range(4) for index in range(2 * degree + 1)]
_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", FLOAT_COMPONENT_TYPE: "<f4"}
_IDENTITY_TRANSFORM = {
    "translation": [0, 0, 0],
    "rotation": [0, 0, 0, 1],
    "scale": [1, 1, 1],
    "matrix": np.eye(4).flatten().tolist(),
}


def encode_glb(gaussians: Gaussians) -> bytes:
    """Return the file's content. `gaussians` are finite, on the CPU, have unit quaternions, and use y down."""
    gaussians = rotate_gaussians(gaussians, GLTF_AXES)
    geometry = gaussians.means, gaussians.scales, gaussians.quaternions.roll(-1, 1), gaussians.opacities[:, None]
    attributes = dict(zip(_GEOMETRY_SIZES, geometry, strict=True))
    attributes |= zip(_SH_NAMES, gaussians.colour_sh.unbind(1), strict=False)
    # An importer without the extension shows points of these colours, which glTF defines as linear.
    attributes["COLOR_0"] = (0.5 + SH_C0 * gaussians.colour_sh[:, 0]).clamp(0, 1) ** _DISPLAY_GAMMA
    document, buffer = build_gltf_document(list(attributes.values()), {"name": "Splat", "mesh": 0})
    primitive = {
        "attributes": {name: index for index, name in enumerate(attributes)},
        "mode": _POINTS_MODE,
        "extensions": {_EXTENSION: {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}},
    }
    text = json.dumps(document | {"meshes": [{"primitives": [primitive]}], "extensionsUsed": [_EXTENSION]}).encode()
    text += b" " * (-len(text) % 4)
    chunks = [_CHUNK_HEADER.pack(len(text), b"JSON"), text, _CHUNK_HEADER.pack(len(buffer), b"BIN"), buffer]
    return b"".join([_HEADER.pack(_MAGIC, _VERSION, _HEADER.size + sum(map(len, chunks))), *chunks])


def read_glb_splats(path: Path) -> Gaussians:
    """Read a file with one uncompressed, untransformed splat primitive. The result uses y down."""
    with report_parse_errors(path, MAX_PLY_BYTES):
        document, buffer = _split_chunks(path.read_bytes())
        primitives = [primitive for mesh in document.get("meshes", ()) for primitive in mesh["primitives"]]
        splats = [primitive for primitive in primitives if _EXTENSION in primitive.get("extensions", ())]
        if len(splats) != 1:
            raise SplatentError(f"{path} has {len(splats)} {_EXTENSION} primitives. Expected 1.")
        if _is_splat_transformed(document):
            raise SplatentError(f"{path} has a node transform. Apply it, or export the splat as a PLY.")
        attributes = splats[0]["attributes"]

        def read_attribute(name: str, size: int) -> Tensor:
            return _read_accessor(document, buffer, attributes[name], size)

        means, scales, xyzw, opacities = (read_attribute(*item) for item in _GEOMETRY_SIZES.items())
        band_count = max(math.isqrt(sum(name in attributes for name in _SH_NAMES)) ** 2, 1)
        colour_sh = torch.stack([read_attribute(name, 3) for name in _SH_NAMES[:band_count]], 1)
        if any(len(values) != len(means) for values in (scales, xyzw, opacities, colour_sh)):
            raise ValueError("its attributes have different counts")
        return rotate_gaussians(Gaussians(means, scales, xyzw.roll(1, 1), opacities[:, 0], colour_sh), GLTF_AXES)


def _split_chunks(content: bytes) -> tuple[dict[str, Any], memoryview]:
    """Return the JSON document and the binary buffer."""
    start = _HEADER.size + _CHUNK_HEADER.size
    if len(content) < start or _HEADER.unpack_from(content) != (_MAGIC, _VERSION, len(content)):
        raise ValueError(f"it has no glTF 2.0 header that states its size of {len(content):,} bytes")
    end = start + _CHUNK_HEADER.unpack_from(content, _HEADER.size)[0]
    return json.loads(content[start:end]), memoryview(content)[end + _CHUNK_HEADER.size :]


def _is_splat_transformed(document: dict[str, Any]) -> bool:
    nodes = [node for node in document.get("nodes", ()) if "mesh" in node or "children" in node]
    return any(node.get(name, value) != value for node in nodes for name, value in _IDENTITY_TRANSFORM.items())


def _read_accessor(document: dict[str, Any], buffer: memoryview, index: int, size: int) -> Tensor:
    """Return an accessor's (N, `size`) float values."""
    accessor = document["accessors"][index]
    view, dtype = (
        document["bufferViews"][accessor["bufferView"]],
        np.dtype(_COMPONENT_DTYPES[accessor["componentType"]]),
    )
    if accessor["type"] != ACCESSOR_TYPES[size] or view["buffer"] != 0 or "sparse" in accessor:
        raise ValueError(f"accessor {index} is not a dense {ACCESSOR_TYPES[size]} array in the file's own buffer")
    offset = view.get("byteOffset", 0) + accessor.get("byteOffset", 0)
    strides = max(view.get("byteStride", 0), size * dtype.itemsize), dtype.itemsize
    values = np.ndarray((accessor["count"], size), dtype, buffer, offset, strides).astype(np.float32)
    return torch.from_numpy(values / np.iinfo(dtype.name).max if accessor.get("normalized") else values)

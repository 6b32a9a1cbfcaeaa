"""The parts of glTF 2.0 that camera files and splat files share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

GLTF_AXES = torch.diag(torch.tensor([1.0, -1.0, -1.0], dtype=torch.float64))
"""The rotation between a splat's y-down axes and glTF's y-up axes, as in ComfyUI's meshes. It is its own inverse."""
FLOAT_COMPONENT_TYPE = 5126
ACCESSOR_TYPES = {1: "SCALAR", 3: "VEC3", 4: "VEC4"}


def build_gltf_document(arrays: Sequence[Tensor], node: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    """Return the JSON of a scene with one `node`, and its only buffer. Accessor i is the (N, C) `arrays[i]`."""
    contents = [array.float().numpy().astype("<f4", copy=False).tobytes() for array in arrays]
    accessors: list[dict[str, Any]] = []
    buffer_views, byte_count = [], 0
    for index, (array, content) in enumerate(zip(arrays, contents, strict=True)):
        accessor = {"bufferView": index, "componentType": FLOAT_COMPONENT_TYPE, "count": len(array)}
        accessors.append(accessor | {"type": ACCESSOR_TYPES[array.shape[1]]})
        buffer_views.append({"buffer": 0, "byteOffset": byte_count, "byteLength": len(content)})
        byte_count += len(content)
    # glTF requires bounds for positions and for keyframe times. Either is the first array.
    accessors[0] |= {"min": arrays[0].float().amin(0).tolist(), "max": arrays[0].float().amax(0).tolist()}
    document = {
        "asset": {"version": "2.0", "generator": "Splatent"},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [node],
        "accessors": accessors,
        "bufferViews": buffer_views,
        "buffers": [{"byteLength": byte_count}],
    }
    return document, b"".join(contents)

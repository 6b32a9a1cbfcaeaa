"""PlayCanvas's compressed splat PLY, which SuperSplat and gsplat export."""

import math

import numpy as np
import torch
from torch import Tensor

from ...gaussians import Gaussians, convert_rgb_to_sh
from ..captures.ply_file import PlyFile

_CHUNK_ROW_COUNT = 256
"""The number of consecutive Gaussians that share the quantisation bounds of one `chunk` row."""
_QUATERNION_ORDERS = torch.tensor([[3, 0, 1, 2], [0, 3, 1, 2], [0, 1, 3, 2], [0, 1, 2, 3]])
"""Row i is the permutation that moves the reconstructed largest component from the last index to index i."""


def decode_vertices(ply: PlyFile, gaussians: Gaussians) -> None:
    """Fill `gaussians` in place, except for the SH coefficients above degree 0."""
    chunks = ply.read_element("chunk")
    if len(chunks) * _CHUNK_ROW_COUNT < len(gaussians):
        raise ValueError(f"it has {len(chunks):,} chunks for {len(gaussians):,} Gaussians")
    for row_slice, rows in ply.iterate_batches("vertex"):
        bounds = chunks[np.arange(row_slice.start, row_slice.stop) // _CHUNK_ROW_COUNT]
        gaussians.means[row_slice] = _interpolate_bounds(
            _unpack_bit_fields(rows["packed_position"], (11, 10, 11)), bounds, "", "xyz"
        )
        gaussians.scales[row_slice] = _interpolate_bounds(
            _unpack_bit_fields(rows["packed_scale"], (11, 10, 11)), bounds, "scale_", "xyz"
        ).exp()
        gaussians.quaternions[row_slice] = _unpack_quaternions(rows["packed_rotation"])
        colours, opacities = _unpack_bit_fields(rows["packed_color"], (8, 8, 8, 8)).split([3, 1], 1)
        if "min_r" in ply.elements["chunk"].properties:  # Early files have no colour bounds.
            colours = _interpolate_bounds(colours, bounds, "", "rgb")
        gaussians.colour_sh[row_slice, :1], gaussians.opacities[row_slice] = convert_rgb_to_sh(colours), opacities[:, 0]


def dequantise_sh(levels: Tensor) -> Tensor:
    """Convert the `sh` element's values, which index 256 bins over −4..4, to SH coefficients."""
    return (levels + 0.5) / 32 - 4


def _unpack_bit_fields(words: np.ndarray, bit_counts: tuple[int, ...]) -> Tensor:
    """Return (N, fields) in 0..1. The first field is the most significant, and the last ends at bit 0."""
    widths = torch.tensor(bit_counts)
    masks = (1 << widths) - 1
    return (torch.from_numpy(words.astype(np.int64))[:, None] >> (widths.sum() - widths.cumsum(0)) & masks) / masks


def _interpolate_bounds(fractions: Tensor, bounds: np.ndarray, prefix: str, axes: str) -> Tensor:
    low, high = (
        torch.from_numpy(np.stack([bounds[f"{limit}_{prefix}{axis}"] for axis in axes], 1).astype(np.float32))
        for limit in ("min", "max")
    )
    return torch.lerp(low, high, fractions)


def _unpack_quaternions(words: np.ndarray) -> Tensor:
    """Decode (N, 4) quaternions: 2 bits index the omitted largest component, and the others take 10 bits each."""
    components = (_unpack_bit_fields(words, (10, 10, 10)) - 0.5) * math.sqrt(2)
    largest = (1 - components.square().sum(1, keepdim=True)).clamp(min=0).sqrt()
    orders = _QUATERNION_ORDERS[torch.from_numpy(words.astype(np.int64) >> 30 & 3)]
    return torch.cat([components, largest], 1).gather(1, orders)

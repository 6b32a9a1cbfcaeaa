"""Niantic's SPZ format, version 3: one gzip stream of quantised attribute arrays.

Coordinates are the PLY's, with y down, which is how SuperSplat and ComfyUI read them. Blender assumes y up.
"""

import gzip
import logging
import math
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...errors import SplatentError
from ...gaussians import Gaussians
from ..captures.capture import report_parse_errors
from ..captures.ply_file import MAX_PLY_BYTES

_HEADER = struct.Struct("<4sIIBBxx")
"""Magic number, version, Gaussian count, SH degree and the number of fractional bits of a position."""
_MAGIC, _VERSION = b"NGSP", 3
_MAX_FIXED_POINT = (1 << 23) - 1
_MAX_FRACTIONAL_BIT_COUNT = 24
_MAX_DISTANCE_RATIO = 500
"""The largest stored distance from the centre, in median distances. It bounds the 24-bit positions' step."""
_COLOUR_FACTOR = 0.15
_MIN_LOG_SCALE, _LOG_SCALE_STEP = -10, 1 / 16
_MAX_SCALE = math.exp(_MIN_LOG_SCALE + 255 * _LOG_SCALE_STEP)
_SH_STEP = 2
"""In levels of 1/128. Coarser values compress better."""
_MAX_CLAMPED_FRACTION = 0.05
_MAX_MAGNITUDE = 511
_STORED_COMPONENTS = torch.tensor([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])
"""Row i has the indices of the xyzw components that are stored if component i is the largest."""
_COMPONENT_SHIFTS = torch.tensor([20, 10, 0])


def encode_spz(gaussians: Gaussians) -> bytes:
    """Return the file's content. `gaussians` are finite, on the CPU, and have unit quaternions."""
    gaussians = _contract_outliers(gaussians)
    positions, fractional_bit_count = _encode_positions(gaussians.means)
    scale_levels = (gaussians.scales.log() - _MIN_LOG_SCALE) / _LOG_SCALE_STEP
    _log_clamped_scales(scale_levels)
    arrays = [
        positions,
        _round_to_bytes(gaussians.opacities * 255),
        _round_to_bytes((gaussians.colour_sh[:, 0] * _COLOUR_FACTOR + 0.5) * 255),
        _round_to_bytes(scale_levels),
        _encode_quaternions(gaussians.quaternions),
        _round_to_bytes((gaussians.colour_sh[:, 1:] * (128 / _SH_STEP)).round_().mul_(_SH_STEP).add_(128)),
    ]
    degree = math.isqrt(gaussians.colour_sh.shape[1]) - 1
    header = _HEADER.pack(_MAGIC, _VERSION, len(gaussians), degree, fractional_bit_count)
    # The arrays have few repeated strings, so searching for them takes time and saves nothing.
    compressor = zlib.compressobj(wbits=16 + zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return b"".join([*map(compressor.compress, [header, *(array.tobytes() for array in arrays)]), compressor.flush()])


def read_spz_splats(path: Path) -> Gaussians:
    """Read version 2, which ComfyUI writes, or version 3. SH coefficients above degree 3 are dropped."""
    with report_parse_errors(path, MAX_PLY_BYTES), path.open("rb") as file:
        if file.peek(4).startswith(_MAGIC):
            raise SplatentError(f"{path} has SPZ version 4 or later. Expected version 2 or 3. Export it as a PLY.")
        stream = gzip.GzipFile(fileobj=file)
        magic, version, count, degree, fractional_bit_count = _HEADER.unpack(_read_rows(stream, 1, _HEADER.size))
        if magic != _MAGIC or version not in (2, 3):
            raise ValueError(f"its header has {magic!r}, version {version}. Expected {_MAGIC!r}, version 2 or 3")
        band_count = (degree + 1) ** 2
        row_sizes = (9, 1, 3, 3, 3 if version == 2 else 4, 3 * (band_count - 1))
        if count * sum(row_sizes) > MAX_PLY_BYTES // 4:
            raise ValueError(f"its header states {count:,} Gaussians of SH degree {degree}, which is too many")
        arrays = [_read_rows(stream, count, row_size) for row_size in row_sizes]
        positions, opacities, colours, scales, rotations, sh_rest = map(torch.from_numpy, arrays)
        low, middle, high = positions.view(count, 3, 3).unbind(2)
        means = (low.int() | middle.int() << 8 | high.to(torch.int8).int() << 16) * 0.5**fractional_bit_count
        colour_sh = torch.empty(count, min(band_count, 16), 3)
        colour_sh[:, 0] = (colours / 255 - 0.5) / _COLOUR_FACTOR
        colour_sh[:, 1:].copy_(sh_rest.view(count, band_count - 1, 3)[:, :15]).div_(128).sub_(1)
        scales = (scales * _LOG_SCALE_STEP + _MIN_LOG_SCALE).exp()
        return Gaussians(means, scales, _decode_quaternions(rotations), opacities[:, 0] / 255, colour_sh)


def _read_rows(stream: gzip.GzipFile, row_count: int, row_size: int) -> np.ndarray:
    """Return the next bytes as a (`row_count`, `row_size`) array, or raise ValueError."""
    try:
        content = bytearray(stream.read(row_count * row_size))
        stream.peek(1)  # At the end of the stream, this verifies the checksum.
    except zlib.error as error:
        raise ValueError(error) from error
    if len(content) != row_count * row_size:
        raise ValueError(f"an array has {len(content):,} of its {row_count * row_size:,} bytes")
    return np.frombuffer(content, np.uint8).reshape(row_count, row_size)


def _contract_outliers(gaussians: Gaussians) -> Gaussians:
    """Scale very distant Gaussians towards the centre, which keeps their appearance from near the centre.

    All positions share one fixed-point format, so a single outlier would otherwise set the precision of the rest.
    Gaussians that exceed the largest storable scale are contracted too, to no less than a tenth of the limit.
    """
    centre = gaussians.means.median(0).values
    distances = (gaussians.means - centre).norm(dim=1, keepdim=True)
    max_distance = _MAX_DISTANCE_RATIO * float(distances.median())
    if not 0 < max_distance / 10 < distances.max():
        return gaussians
    scale_factors = _MAX_SCALE / gaussians.scales.amax(1, keepdim=True)
    factors = scale_factors.maximum(max_distance / 10 / distances).minimum(max_distance / distances).clamp(max=1)
    means = torch.where(factors < 1, centre + (gaussians.means - centre) * factors, gaussians.means)
    return replace(gaussians, means=means, scales=gaussians.scales * factors)


def _encode_positions(means: Tensor) -> tuple[np.ndarray, int]:
    """Return (N, 3, 3) bytes of little-endian 24-bit fixed-point values, and their number of fractional bits."""
    max_coordinate = float(means.abs().max())
    if max_coordinate > _MAX_FIXED_POINT:
        raise SplatentError(
            f"SPZ stores coordinates up to {_MAX_FIXED_POINT:,}, but one is {max_coordinate:,.0f}. Write a .ply file."
        )
    bit_count = min(int(math.log2(_MAX_FIXED_POINT / max(max_coordinate, 1e-9))), _MAX_FRACTIONAL_BIT_COUNT)
    words = (means * 2.0**bit_count).round().numpy().astype("<i4", order="C")
    return words.view(np.uint8).reshape(-1, 3, 4)[..., :3], bit_count


def _log_clamped_scales(scale_levels: Tensor) -> None:
    largest_levels = scale_levels.amax(1)
    fraction = float(((largest_levels < 0) | (largest_levels > 255)).float().mean())
    if fraction > _MAX_CLAMPED_FRACTION:
        message = "Splatent: %.0f%% of the scales are outside SPZ's range of %.1g to %.0f units. A PLY keeps them."
        logging.getLogger("splatent").warning(message, 100 * fraction, math.exp(_MIN_LOG_SCALE), _MAX_SCALE)


def _round_to_bytes(levels: Tensor) -> np.ndarray:
    return levels.round_().clamp_(0, 255).byte().numpy()


def _encode_quaternions(quaternions: Tensor) -> np.ndarray:
    """Return (N,) words: 2 bits index the omitted largest component, and each other has a sign and 9 bits."""
    xyzw = quaternions.roll(-1, 1)
    largest_indices = xyzw.abs().argmax(1, keepdim=True)
    components = xyzw.gather(1, _STORED_COMPONENTS[largest_indices[:, 0]]) * xyzw.gather(1, largest_indices).sign()
    fields = (components.abs() * (math.sqrt(2) * _MAX_MAGNITUDE)).round().long() | (components < 0).long() << 9
    return (largest_indices[:, 0] << 30 | (fields << _COMPONENT_SHIFTS).sum(1)).numpy().astype("<u4")


def _decode_quaternions(rows: Tensor) -> Tensor:
    """Return (N, 4) wxyz quaternions from (N, 4) bytes, or from version 2's (N, 3), which always omit w."""
    if rows.shape[1] == 3:
        components, omitted_indices = rows / 127.5 - 1, torch.full((len(rows),), 3)
    else:
        words = torch.from_numpy(rows.numpy().view("<u4").astype(np.int64))
        fields, omitted_indices = words >> _COMPONENT_SHIFTS, words[:, 0] >> 30
        components = (fields & _MAX_MAGNITUDE) * (1 - 2 * (fields >> 9 & 1)) / (math.sqrt(2) * _MAX_MAGNITUDE)
    omitted = (1 - components.square().sum(1, keepdim=True)).clamp(min=0).sqrt()
    return omitted.repeat(1, 4).scatter_(1, _STORED_COMPONENTS[omitted_indices], components).roll(1, 1)

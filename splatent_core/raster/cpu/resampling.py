"""Separable upsampling inside kernels, with the bilinear and bicubic filters of `ops.images`."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...ops.images import CUBIC_COEFFICIENTS
from .jit import FloatArray, IndexRange, Int32Array, compile_inline
from .simd.memory import load
from .simd.vector import SIMD_WIDTH, SimdFloat


class Taps(NamedTuple):
    """Source indices and weights along one axis. Both are (taps, length), with the length padded to whole vectors."""

    indices: Int32Array
    weights: FloatArray


@lru_cache(64)
def create_taps(length: int, source_length: int, mode: str = "bilinear") -> Taps:
    """The filter that upsamples an axis from `source_length` to `length`. `mode` is "bilinear" or "bicubic"."""
    positions = (np.arange(length + -length % SIMD_WIDTH) + 0.5) * (source_length / length) - 0.5
    fractions = positions % 1
    weights = np.stack([1 - fractions, fractions])
    if mode == "bicubic":
        weights = np.array(CUBIC_COEFFICIENTS).T @ np.vander(fractions, 4).T
    indices = np.floor(positions) + np.arange(1 - len(weights) // 2, 1 + len(weights) // 2)[:, None]
    return Taps(indices.clip(0, source_length - 1).astype(np.int32), weights.astype(np.float32, order="C"))


@compile_inline
def get_source_rows(taps: Taps, rows: IndexRange) -> IndexRange:
    """The rows of the source that the output's `rows` read."""
    return taps.indices[0, rows[0]], taps.indices[-1, rows[1] - 1] + 1


@compile_inline
def resample_rows(source: FloatArray, rows: IndexRange, taps: Taps, output: FloatArray) -> None:
    """Filter some `rows` of a plane along x, into the first rows of `output`."""
    indices, weights = taps
    for row in range(*rows):
        line, result = source[row], output[row - rows[0]]
        for x in range(len(result)):
            result[x] = weights[0, x] * line[np.uint32(indices[0, x])] + weights[1, x] * line[np.uint32(indices[1, x])]
        for tap in range(2, len(indices), 2):
            first, second = indices[tap], indices[tap + 1]
            for x in range(len(result)):
                result[x] += (
                    weights[tap, x] * line[np.uint32(first[x])] + weights[tap + 1, x] * line[np.uint32(second[x])]
                )


@compile_inline
def resample_column(
    planes: FloatArray, plane: int, first_row: int, taps: Taps, y: int, x: int, tap_count: int
) -> SimdFloat:
    """Filter along y one of the `planes` that `resample_rows` has filled, for the pixels from (x, y) on."""
    start, stride = (plane * planes.shape[1] - first_row) * planes.shape[2] + x, planes.shape[2]
    result = load(planes, start + taps.indices[0, y] * stride) * taps.weights[0, y]
    for tap in range(1, tap_count):
        result += load(planes, start + taps.indices[tap, y] * stride) * taps.weights[tap, y]
    return result

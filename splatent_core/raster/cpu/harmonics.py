"""Spherical harmonics (SH) up to degree 3 and their adjoint, vectorised over 16 Gaussians, without autograd."""

import math

import numpy as np
from torch import Tensor

from ...gaussians import SH_C0
from .buffers import to_numpy
from .jit import FloatArray, compile_inline, compile_kernel
from .simd.arithmetic import absolute, broadcast, mask_greater, sqrt
from .simd.memory import load, load_partial, store, store_partial
from .simd.vector import SIMD_WIDTH
from .tasks import TaskQueue, claim_tasks, count_chunks, get_chunk_range
from .threads import launch_kernel

_SQUARED_NORMS = 1, 3, 3, 3, 15, 15, 5 / 4, 15, 15 / 4, 35 / 8, 105, 21 / 8, 7 / 4, 21 / 8, 105 / 4, 35 / 8
_NORMS = np.array([SH_C0 * math.sqrt(squared_norm) for squared_norm in _SQUARED_NORMS], np.float32)
_MAX_BAND_COUNT = len(_NORMS)
_TILE_SIZE = 256
"""Gaussians whose basis is computed at once, so that each row of coefficients is then read as one long run."""


def evaluate_sh(coefficients: Tensor, means: Tensor, centres: Tensor) -> Tensor:
    values = means.new_zeros(len(centres), coefficients.shape[2], len(means))
    _launch_product(to_numpy(coefficients.permute(1, 2, 0)), means, centres, values.numpy(), is_adjoint=False)
    return values


def accumulate_sh_adjoint(bands: Tensor, means: Tensor, centres: Tensor, values: Tensor) -> None:
    _launch_product(bands.numpy(), means, centres, to_numpy(values), is_adjoint=True)


def _launch_product(bands: FloatArray, means: Tensor, centres: Tensor, values: FloatArray, is_adjoint: bool) -> None:
    arguments = bands, to_numpy(means.T), to_numpy(centres), values, is_adjoint
    launch_kernel(_multiply_by_basis, count_chunks(len(means)), *arguments)


@compile_inline
def _store_basis(means: FloatArray, centre: FloatArray, first: int, end: int, basis: FloatArray) -> None:
    """Fill (16, _TILE_SIZE) `basis` for the directions from `centre` to the means `first` to `end`."""
    count = means.shape[1]
    for start in range(first, end, SIMD_WIDTH):
        x = load_partial(means, start, end - start) - centre[0]
        y = load_partial(means, count + start, end - start) - centre[1]
        z = load_partial(means, 2 * count + start, end - start) - centre[2]
        inverse_length = 1 / sqrt(x * x + y * y + z * z + 1e-12)
        x, y, z = x * inverse_length, y * inverse_length, z * inverse_length
        xx, yy, zz = x * x, y * y, z * z
        up_to_degree_2 = broadcast(1), 0 - y, z, 0 - x, x * y, 0 - y * z, 3 * zz - 1, 0 - x * z, xx - yy
        degree_3 = (
            y * (yy - 3 * xx),
            x * y * z,
            y * (1 - 5 * zz),
            z * (5 * zz - 3),
            x * (1 - 5 * zz),
            z * (xx - yy),
            x * (3 * yy - xx),
        )
        for band, polynomial in enumerate(up_to_degree_2 + degree_3):
            store(basis, band * _TILE_SIZE + start - first, polynomial * _NORMS[band])


@compile_kernel
def _multiply_by_basis(
    queue: TaskQueue, bands: FloatArray, means: FloatArray, centres: FloatArray, values: FloatArray, is_adjoint: bool
) -> None:
    """Add the SH of (K, C, N) `bands` to (V, C, N) `values`, or with `is_adjoint`, the transposed product."""
    (band_count, channel_count, count), basis = bands.shape, np.empty((_MAX_BAND_COUNT, _TILE_SIZE), np.float32)
    source, target = (values, bands) if is_adjoint else (bands, values)
    for chunk in claim_tasks(queue):
        chunk_start, chunk_end = get_chunk_range(chunk, count)
        for first in range(chunk_start, chunk_end, _TILE_SIZE):
            end = min(first + _TILE_SIZE, chunk_end)
            for view in range(len(centres)):
                _store_basis(means, centres[view], first, end, basis)
                for band in range(band_count):
                    for channel in range(channel_count):
                        rows = (view * channel_count + channel) * count, (band * channel_count + channel) * count
                        source_row, target_row = rows if is_adjoint else (rows[1], rows[0])
                        for start in range(first, end, SIMD_WIDTH):
                            factor = load_partial(source, source_row + start, end - start)
                            if mask_greater(absolute(factor), 0):  # Invisible Gaussians have no gradient.
                                total = load_partial(target, target_row + start, end - start)
                                total += factor * load(basis, band * _TILE_SIZE + start - first)
                                store_partial(target, target_row + start, end - start, total)

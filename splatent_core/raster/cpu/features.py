"""Rendering of features whose channel count is a multiple of 16, vectorised over channels.

The geometry is fixed, so the blend weights are computed once and each render is a sparse matrix product.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...cameras import Size
from ..reference.projection import Splats
from .buffers import BufferPool, to_numpy
from .composite import CompositePass
from .composite_kernels import list_blend_weights
from .jit import FloatArray, IndexRange, Int32Array, compile_inline, compile_kernel
from .records import BLOCK_SIZE, CHANNEL_COUNT
from .simd.memory import load, prefetch, store
from .simd.vector import SIMD_WIDTH
from .threads import get_thread_count, map_parallel


class _SparseWeights(NamedTuple):
    """One view's blend weights as a CSR matrix. Row i is splat `splat_ids[i]`, and its entries end at `ends[i]`."""

    splat_ids: Int32Array
    ends: Int32Array
    pixel_ids: Int32Array
    weights: FloatArray


class SparseFeatureRenderer:
    """A `FeatureRenderer` for fixed `splats`. Its images are average-pooled by `oversampling`, which is 1 or 2."""

    def __init__(self, splats: Splats, oversampling: int) -> None:
        self._size = splats.size[0] // oversampling, splats.size[1] // oversampling
        pixels, (view_count, splat_count) = _get_block_pixel_ids(splats.size, oversampling), splats.depths.shape
        zero_features = np.zeros((view_count, CHANNEL_COUNT, splat_count), np.float32)
        bands = CompositePass(
            to_numpy(splats.gaussians2d), to_numpy(splats.depths), zero_features, splats.size, BufferPool(), 1
        ).bands

        def list_weights(view: int) -> _SparseWeights:
            record_slice = slice(*bands.record_starts[view : view + 2])
            blocks = bands.blocks[bands.block_starts[view] :]
            order, transmittance = bands.order[record_slice], (pixels >= 0).astype(np.float32)
            block_list = bands.block_ends[record_slice], blocks
            sparse_weights = list_blend_weights(
                bands.records[record_slice],
                order,
                bands.block_origins,
                transmittance,
                *block_list,
                pixels,
                oversampling,
            )
            return _SparseWeights(bands.splat_ids[record_slice][order], *sparse_weights)

        self._views = map_parallel(list_weights, range(view_count))

    def render_features(self, features: Tensor) -> Tensor:
        """(V, C, h, w) images of (N, C) features."""
        images, values = torch.zeros(len(self._views), *self._size[::-1], features.shape[1]), to_numpy(features)
        map_parallel(
            lambda view: _scatter_features(*self._views[view], values, images.numpy()[view]), range(len(images))
        )
        return images.movedim(-1, 1)

    def accumulate_adjoint(self, features: Tensor, transform: Callable[[Tensor], Tensor], sums: Tensor) -> None:
        """Add Wᵀ · transform(W · features) to (N, C) `sums`, where W is the matrix of blend weights."""
        images, task_count = to_numpy(transform(self.render_features(features)).movedim(1, -1)), get_thread_count()

        def gather_range(task: int) -> None:
            splat_range = len(sums) * task // task_count, len(sums) * (task + 1) // task_count
            for weights, image in zip(self._views, images, strict=True):
                _gather_pixels(*weights, image, splat_range, sums.numpy())

        map_parallel(gather_range, range(task_count))


@lru_cache(16)
def _get_block_pixel_ids(size: Size, oversampling: int) -> Int32Array:
    """(blocks, 16): the index of the pooled pixel for each pixel of each 4×4 block, or −1 outside the image."""
    width, height = size
    y, x = np.mgrid[: height + -height % BLOCK_SIZE, : width + -width % BLOCK_SIZE]
    pooled = np.where((x < width) & (y < height), y // oversampling * (width // oversampling) + x // oversampling, -1)
    return (
        pooled.reshape(len(y) // BLOCK_SIZE, BLOCK_SIZE, -1, BLOCK_SIZE)
        .swapaxes(1, 2)
        .reshape(-1, SIMD_WIDTH)
        .astype(np.int32)
    )


@compile_inline
def _prefetch_row(rows: FloatArray, splat_ids: Int32Array, rank: int) -> None:
    """Prefetch the row for `rank + 2`. Splats are in depth order, so row access is random."""
    for channel in range(0, rows.shape[1], SIMD_WIDTH):
        prefetch(rows, splat_ids[min(rank + 2, len(splat_ids) - 1)] * rows.shape[1] + channel)


@compile_kernel
def _scatter_features(
    splat_ids: Int32Array,
    ends: Int32Array,
    pixel_ids: Int32Array,
    weights: FloatArray,
    features: FloatArray,
    image: FloatArray,
) -> None:
    """Add the weighted (N, C) `features` to an (h, w, C) `image`."""
    channel_count = features.shape[1]
    for rank in range(len(splat_ids)):
        _prefetch_row(features, splat_ids, rank)
        for channel in range(0, channel_count, SIMD_WIDTH):
            values = load(features, splat_ids[rank] * channel_count + channel)
            for entry in range(np.uint32(ends[rank - 1] if rank else 0), np.uint32(ends[rank])):
                offset = pixel_ids[entry] * channel_count + channel
                store(image, offset, load(image, offset) + values * weights[entry])


@compile_kernel
def _gather_pixels(
    splat_ids: Int32Array,
    ends: Int32Array,
    pixel_ids: Int32Array,
    weights: FloatArray,
    image: FloatArray,
    splat_range: IndexRange,
    sums: FloatArray,
) -> None:
    """Add the weighted pixels of an (h, w, C) `image` to the rows of (N, C) `sums` that are in `splat_range`."""
    channel_count = sums.shape[1]
    for rank in range(len(splat_ids)):
        _prefetch_row(sums, splat_ids, rank)
        if splat_range[0] <= splat_ids[rank] < splat_range[1]:
            for channel in range(0, channel_count, SIMD_WIDTH):
                values = load(sums, splat_ids[rank] * channel_count + channel)
                for entry in range(np.uint32(ends[rank - 1] if rank else 0), np.uint32(ends[rank])):
                    values += load(image, pixel_ids[entry] * channel_count + channel) * weights[entry]
                store(sums, splat_ids[rank] * channel_count + channel, values)

"""Alpha compositing of 2D splats on the CPU: buffer allocation, work partitioning and the autograd function.

A block is 4×4 pixels. A band is a range of block rows of one view, and is the unit of parallel work.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...cameras import Size
from ..reference.projection import Splats, composite_channel_groups
from . import bands
from .buffers import BufferPool, to_numpy
from .composite_kernels import BACKWARD_PLANES, FORWARD_PLANES
from .jit import FloatArray, Int64Array
from .records import BLOCK_SIZE, CHANNEL_COUNT, accumulate_gradients, compute_bounding_boxes
from .simd.vector import SIMD_WIDTH
from .tasks import count_chunks
from .threads import count_bands_per_image, launch_kernel

_INITIAL_BLOCK_CAPACITY = 1 << 24
"""Initial capacity of the visible-block list. Occluded splats use no entries, so their boxes may cover far more."""


class CompositePass:
    """A forward pass, and the state that its backward pass needs.

    Takes (V, 6, N) gaussians2d, (V, N) depths and (V, 4, N) features. `image` is (V, 5, H, W), with alpha last.
    `band_count` is per view, and 0 chooses it from the thread count.
    """

    def __init__(
        self,
        gaussians2d: FloatArray,
        depths: FloatArray,
        features: FloatArray,
        size: Size,
        buffers: BufferPool,
        band_count: int = 0,
    ) -> None:
        (view_count, splat_count), (columns, rows) = depths.shape, (-(-side // BLOCK_SIZE) for side in size)
        self._gaussians2d, self._buffers, self._grid = gaussians2d, buffers, (view_count, rows, columns)
        boxes, chunk_count = buffers.get_empty("boxes", view_count, 4, splat_count), count_chunks(splat_count)
        histograms = np.zeros((chunk_count, view_count, 3, rows + 2), np.int64)
        launch_kernel(compute_bounding_boxes, chunk_count, gaussians2d, columns, boxes, histograms)
        row_bounds, counts, areas = _split_into_bands(
            histograms.sum(0), band_count or min(count_bands_per_image(view_count), rows)
        )

        record_starts = _compute_offsets(counts)
        records = buffers.get_empty("records", record_starts[-1], SIMD_WIDTH)
        keys = buffers.get_empty("keys", 2, record_starts[-1], dtype=np.int64)
        splat_ids, order, block_ends = buffers.get_empty("lists", 3, record_starts[-1], dtype=np.int32)
        canvases = buffers.get_empty("canvases", *self._grid, FORWARD_PLANES, SIMD_WIDTH)
        self.image = buffers.get_empty("image", view_count, CHANNEL_COUNT + 1, *size[::-1])
        splats = gaussians2d, boxes, features, depths.view(np.int32)
        capacity = _INITIAL_BLOCK_CAPACITY // len(areas) + 1
        while True:
            block_starts, overflowed = _compute_offsets(np.minimum(areas, capacity)), np.zeros(1, np.int64)
            blocks = buffers.get_empty("blocks", block_starts[-1], dtype=np.int32)
            block_origins = _get_block_origins(rows, columns)
            self.bands = bands.Bands(
                row_bounds, record_starts, records, splat_ids, order, block_ends, block_starts, blocks, block_origins
            )
            launch_kernel(
                bands.rasterize_forward, len(areas), splats, self.bands, keys, canvases, self.image, overflowed
            )
            if not overflowed[0]:
                return
            capacity *= 4

    def backward(self, grad_image: FloatArray) -> FloatArray:
        """(V, 10, N) gradients of the gaussians2d, then the features. Overwrites the records, so call it once."""
        layout, (view_count, _, splat_count) = self.bands, self._gaussians2d.shape
        del self.bands
        canvases = self._buffers.get_empty("canvases", *self._grid, BACKWARD_PLANES, SIMD_WIDTH)
        launch_kernel(bands.rasterize_backward, len(layout.record_starts) - 1, layout, canvases, self.image, grad_image)
        grads = self._buffers.get_empty("grads", view_count, 6 + CHANNEL_COUNT, splat_count)
        launch_kernel(
            accumulate_gradients,
            count_chunks(splat_count),
            layout.records,
            layout.splat_ids,
            layout.record_starts,
            self._gaussians2d,
            grads,
        )
        return grads


def _split_into_bands(histograms: Int64Array, band_count: int) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Split each view into bands of about equal bounding-box area.

    `histograms` is (V, 3, rows + 2): per block row, the boxes that start, those that end, and the change in their total
    width. Returns (V, band_count + 1) row bounds, and each band's splat count and box area in blocks.
    """
    started, ended, widths = histograms[..., :-1].cumsum(-1).swapaxes(0, 1)
    cumulative_area = widths.cumsum(-1)
    row_bounds = (
        cumulative_area[:, None] * band_count < cumulative_area[:, -1:, None] * np.arange(band_count + 1)[:, None]
    ).sum(-1)
    row_bounds[:, -1] = cumulative_area.shape[1] - 1
    view, top, bottom = np.arange(len(row_bounds))[:, None], row_bounds[:, :-1], row_bounds[:, 1:]
    counts = (started[view, bottom] - ended[view, top]) * (bottom > top)
    return row_bounds, counts.ravel(), (cumulative_area[view, bottom] - cumulative_area[view, top]).ravel()


def _compute_offsets(lengths: Int64Array) -> Int64Array:
    return np.concatenate([[0], lengths.cumsum()])


@lru_cache(16)
def _get_block_origins(rows: int, columns: int) -> FloatArray:
    """(2, rows × columns): x and y of each block's top left corner, in pixels."""
    return (BLOCK_SIZE * np.mgrid[:rows, :columns][::-1].reshape(2, -1)).astype(np.float32, order="C")


def composite_splats(splats: Splats, features: Tensor) -> Tensor:
    """Composite (V, C, N) features front to back into a (V, C + 1, H, W) image, with alpha last."""

    def composite_group(group: Tensor) -> Tensor:
        padding = CHANNEL_COUNT - group.shape[1]
        group = F.pad(group, (0, 0, padding, 0)) if padding else group
        image = _Composite.apply(splats.gaussians2d, splats.depths, group, splats.size)
        return image[:, padding:] if padding else image

    return composite_channel_groups(composite_group, features, CHANNEL_COUNT)


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gaussians2d: Tensor, depths: Tensor, features: Tensor, size: Size) -> Tensor:
        ctx.composite_pass = CompositePass(
            to_numpy(gaussians2d), to_numpy(depths), to_numpy(features), size, BufferPool()
        )
        return torch.from_numpy(ctx.composite_pass.image)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        grads = torch.from_numpy(ctx.composite_pass.backward(to_numpy(gradient)))
        return grads[:, :6], None, grads[:, 6:], None

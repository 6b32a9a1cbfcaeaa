"""Rasterization kernels. A task renders one band of one view, or backpropagates it, independently of the others.

A block is 4×4 pixels, a band is a range of block rows, and a record is one splat's parameters within one band.
"""

from typing import NamedTuple

from . import canvas, composite_kernels
from .jit import FloatArray, Int32Array, Int64Array, compile_kernel
from .records import pack_records, sort_by_depth
from .tasks import TaskQueue, claim_tasks


class Bands(NamedTuple):
    """Each band's records and block list, concatenated. Bands are ordered by view, then from top to bottom."""

    row_bounds: Int64Array
    """(V, bands + 1): the first block row of each band, followed by the row count."""
    record_starts: Int64Array
    """Each band's offset in `records`, `splat_ids`, `order` and `block_ends`, followed by the total length."""
    records: FloatArray
    """(records, 16)"""
    splat_ids: Int32Array
    """The splat index of each record."""
    order: Int32Array
    """Record indices within the band, sorted front to back."""
    block_ends: Int32Array
    """For each entry of `order`, the end of its range in the band's part of `blocks`."""
    block_starts: Int64Array
    """Each band's offset in `blocks`, followed by the total length."""
    blocks: Int32Array
    """The indices of the blocks in which each record is visible."""
    block_origins: FloatArray
    """(2, blocks): x and y of each block's top left corner, in pixels."""


@compile_kernel
def rasterize_forward(
    queue: TaskQueue,
    splats: tuple[FloatArray, FloatArray, FloatArray, Int32Array],
    bands: Bands,
    keys: Int64Array,
    canvases: FloatArray,
    image: FloatArray,
    overflowed: Int64Array,
) -> None:
    """Pack, sort and composite each band's splats into `image`, (V, 5, H, W): four features, then alpha.

    `splats` holds (V, 6, N) gaussians2d, (V, 4, N) bounding boxes, (V, 4, N) features and (V, N) depths viewed as
    int32. `keys` and `canvases` are scratch memory. Sets `overflowed[0]` if `bands.blocks` is too short.
    """
    gaussians2d, boxes, features, depth_bits = splats
    for task in claim_tasks(queue):
        view, band = divmod(task, bands.row_bounds.shape[1] - 1)
        rows = bands.row_bounds[view, band], bands.row_bounds[view, band + 1]
        first, end = bands.record_starts[task], bands.record_starts[task + 1]
        records, splat_ids, order = bands.records[first:end], bands.splat_ids[first:end], bands.order[first:end]
        blocks = bands.blocks[bands.block_starts[task] : bands.block_starts[task + 1]]
        pack_records(gaussians2d, boxes, features, view, rows, records, splat_ids)
        sort_by_depth(depth_bits[view], splat_ids, keys[0, first:end], keys[1, first:end], order)
        canvas.clear_band(canvases[view], rows)
        if not composite_kernels.composite_forward(
            records, order, bands.block_origins, canvases[view], bands.block_ends[first:end], blocks
        ):
            overflowed[0] = 1
        canvas.write_image(canvases[view], rows, image[view])


@compile_kernel
def rasterize_backward(
    queue: TaskQueue, bands: Bands, canvases: FloatArray, image: FloatArray, grad_image: FloatArray
) -> None:
    """Overwrite each of `bands.records` with its gradient moments, given the (V, 5, H, W) `grad_image`."""
    for task in claim_tasks(queue):
        view, band = divmod(task, bands.row_bounds.shape[1] - 1)
        rows = bands.row_bounds[view, band], bands.row_bounds[view, band + 1]
        first = bands.record_starts[task]
        end = bands.record_starts[task + 1]
        blocks = bands.blocks[bands.block_starts[task] :]
        canvas.clear_band(canvases[view], rows)
        canvas.load_gradient(image[view], grad_image[view], rows, canvases[view])
        records, order, block_ends = bands.records[first:end], bands.order[first:end], bands.block_ends[first:end]
        composite_kernels.composite_backward(records, order, bands.block_origins, canvases[view], block_ends, blocks)

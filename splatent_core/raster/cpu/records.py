"""Binning of splats into bands, depth sorting, and accumulation of the bands' gradients.

A block is 4×4 pixels and a band is a range of block rows. A record holds the parameters of one splat that overlaps a
band, in 16 floats: one cache line.
"""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ..reference.projection import MIN_ALPHA
from .jit import FloatArray, IndexRange, Int32Array, Int64Array, compile_inline, compile_kernel
from .simd.arithmetic import absolute, broadcast, clamp, floor, log2, mask_first, mask_greater, select_greater, sqrt
from .simd.memory import load_partial, store, store_partial
from .simd.vector import SIMD_WIDTH, SimdFloat
from .tasks import TaskQueue, claim_tasks, get_chunk_range

BLOCK_SIZE = 4
CHANNEL_COUNT = 4
X, Y, XX, XY, YY, CONSTANT, LEFT, RIGHT, TOP, BOTTOM, FEATURES = range(11)
"""Record fields: the centre, log2 alpha's coefficients of dx², dx·dy, dy² and 1, the box in blocks, the features."""
LOG2_MIN_ALPHA = np.float32(math.log2(MIN_ALPHA))
_LOG2_E = math.log2(math.e)
_RADIX_BITS = 11


@compile_inline
def _compute_block_range(centre: SimdFloat, radius: SimdFloat, block_count: int) -> tuple[SimdFloat, SimdFloat]:
    """The half-open range of blocks that have a pixel centre within `radius` pixels of `centre`."""
    first, last = (centre - radius + 0.5) * (1 / BLOCK_SIZE), (centre + radius - 0.5) * (1 / BLOCK_SIZE)
    return floor(clamp(first, 0, block_count)), floor(clamp(last + 1, 0, block_count))


@compile_inline
def load_gaussians2d(gaussians2d: FloatArray, view: int, start: int, remaining: int) -> tuple[SimdFloat, ...]:
    """x, y, the conic's a, b and c, and opacity of the 16 splats from `start`."""
    count = gaussians2d.shape[2]
    offset = view * 6 * count + start
    x, y = load_partial(gaussians2d, offset, remaining), load_partial(gaussians2d, offset + count, remaining)
    a = load_partial(gaussians2d, offset + 2 * count, remaining)
    b = load_partial(gaussians2d, offset + 3 * count, remaining)
    return (
        x,
        y,
        a,
        b,
        load_partial(gaussians2d, offset + 4 * count, remaining),
        load_partial(gaussians2d, offset + 5 * count, remaining),
    )


@compile_kernel
def compute_bounding_boxes(
    queue: TaskQueue, gaussians2d: FloatArray, columns: int, boxes: FloatArray, histograms: Int64Array
) -> None:
    """Fill (V, 4, N) `boxes`: left, right, top and bottom, in blocks. The bottom is 0 if a splat overlaps no block.

    `histograms` is (chunks, V, 3, rows + 2). It counts the boxes that start (at index top + 1), those that end (at
    bottom), and the change in their total width (at top + 1 and bottom + 1). Its prefix sums give the work in a band.
    """
    (view_count, _, count), rows = gaussians2d.shape, histograms.shape[3] - 2
    for chunk in claim_tasks(queue):
        first, end = get_chunk_range(chunk, count)
        for view in range(view_count):
            for start in range(first, end, SIMD_WIDTH):
                remaining = end - start
                x, y, a, b, c, opacity = load_gaussians2d(gaussians2d, view, start, remaining)
                log2_ratio = log2(clamp(opacity, 1e-6, 1)) - LOG2_MIN_ALPHA
                extent_scale = log2_ratio * (2 / _LOG2_E) / clamp(a * c - b * b, 1e-20, math.inf)
                radius_x, radius_y = sqrt(extent_scale * c), sqrt(extent_scale * a)
                first_x, end_x = _compute_block_range(x, radius_x, columns)
                top, bottom = _compute_block_range(y, radius_y, rows)
                area = (end_x - first_x) * (bottom - top) * mask_first(remaining)
                area = select_greater(math.inf, absolute(x + y + radius_x + radius_y), area, 0)
                box = first_x, end_x, top, select_greater(area, 0, bottom, 0)
                for side in range(4):
                    store_partial(boxes, (4 * view + side) * count + start, remaining, box[side])
                mask = mask_greater(area, 0)
                while mask:
                    splat = np.uint64(start + trailing_zeros(mask))
                    top_bin, bottom_bin = np.uint64(boxes[view, 2, splat] + 1), np.uint64(boxes[view, 3, splat])
                    width = np.int64(boxes[view, 1, splat] - boxes[view, 0, splat])
                    histograms[chunk, view, 0, top_bin] += 1
                    histograms[chunk, view, 1, bottom_bin] += 1
                    histograms[chunk, view, 2, top_bin] += width
                    histograms[chunk, view, 2, bottom_bin + np.uint64(1)] -= width
                    mask &= mask - 1


@compile_inline
def pack_records(
    gaussians2d: FloatArray,
    boxes: FloatArray,
    features: FloatArray,
    view: int,
    band: IndexRange,
    records: FloatArray,
    splat_ids: Int32Array,
) -> None:
    """Fill `records` and `splat_ids` for each splat that overlaps `band`, in index order. Boxes are clipped to it."""
    count, fields, record_count = gaussians2d.shape[2], np.empty((FEATURES, SIMD_WIDTH), np.float32), 0
    for start in range(0, count, SIMD_WIDTH):
        remaining, box = count - start, 4 * view * count + start
        top = clamp(load_partial(boxes, box + 2 * count, remaining), band[0], band[1])
        bottom = clamp(load_partial(boxes, box + 3 * count, remaining), band[0], band[1])
        mask = mask_greater(bottom, top)
        if not mask:
            continue
        x, y, a, b, c, opacity = load_gaussians2d(gaussians2d, view, start, remaining)
        coefficients = a * (-_LOG2_E / 2), b * -_LOG2_E, c * (-_LOG2_E / 2), log2(clamp(opacity, 1e-6, 1))
        sides = load_partial(boxes, box, remaining), load_partial(boxes, box + count, remaining), top, bottom
        for field, values in enumerate((x, y, *coefficients, *sides)):
            store(fields, field * SIMD_WIDTH, values)
        while mask:
            index, lane = np.uint64(record_count), np.uint64(trailing_zeros(mask))
            splat_ids[index] = splat = np.uint64(start) + lane
            for field in range(FEATURES):
                records[index, field] = fields[field, lane]
            for channel in range(CHANNEL_COUNT):
                records[index, FEATURES + channel] = features[view, channel, splat]
            mask, record_count = mask & (mask - 1), record_count + 1


@compile_inline
def sort_by_depth(
    depth_bits: Int32Array, splat_ids: Int32Array, keys: Int64Array, scratch: Int64Array, order: Int32Array
) -> None:
    """Fill `order` with record indices by ascending depth.

    A stable radix sort, several times as fast as numpy's. Positive floats have the same order as their bit patterns.
    """
    mask = (1 << _RADIX_BITS) - 1
    for index in range(len(splat_ids)):
        keys[index] = (np.int64(depth_bits[np.uint32(splat_ids[index])]) << 31) | index
    offsets = np.empty(mask + 1, np.uint32)
    for shift in range(31, 62, _RADIX_BITS):
        for digit in range(mask + 1):
            offsets[digit] = 0
        for index in range(len(keys)):
            offsets[(keys[index] >> shift) & mask] += 1
        prefix_sum = 0
        for digit in range(mask + 1):
            offsets[digit], prefix_sum = prefix_sum, prefix_sum + offsets[digit]
        for index in range(len(keys)):
            digit = (keys[index] >> shift) & mask
            scratch[offsets[digit]] = keys[index]
            offsets[digit] += 1
        keys, scratch = scratch, keys
    for index in range(len(splat_ids)):
        order[index] = keys[index] & 0x7FFFFFFF


@compile_inline
def _find_lower_bound(splat_ids: Int32Array, low: int, high: int, splat: int) -> int:
    """The first index in low..high whose id is at least `splat`. `np.searchsorted` takes a second to compile."""
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if splat_ids[middle] < splat else (low, middle)
    return low


@compile_kernel
def accumulate_gradients(
    queue: TaskQueue,
    moments: FloatArray,
    splat_ids: Int32Array,
    record_starts: Int64Array,
    gaussians2d: FloatArray,
    grads: FloatArray,
) -> None:
    """Reduce the records' moments to (V, 10, N) `grads` of the gaussians2d, then the features.

    A record's moments are the sums of log alpha's gradient times dx, dy, dx², dx·dy, dy² and 1, then the features'
    gradients. `record_starts` has each band's first record, ordered by view.
    """
    view_count, field_count, count = grads.shape
    band_count = (len(record_starts) - 1) // view_count
    for chunk in claim_tasks(queue):
        first, end = get_chunk_range(chunk, count)
        for view in range(view_count):
            for field in range(field_count):
                for splat in range(np.uint64(first), np.uint64(end)):
                    grads[view, field, splat] = 0
            for band in range(view * band_count, (view + 1) * band_count):
                low = _find_lower_bound(splat_ids, record_starts[band], record_starts[band + 1], first)
                for index in range(
                    np.uint64(low), np.uint64(_find_lower_bound(splat_ids, low, record_starts[band + 1], end))
                ):
                    for field in range(6 + CHANNEL_COUNT):
                        grads[view, field, np.uint32(splat_ids[index])] += moments[index, field]
            for start in range(first, end, SIMD_WIDTH):
                remaining, row = end - start, view * field_count * count + start
                _, _, a, b, c, opacity = load_gaussians2d(gaussians2d, view, start, remaining)
                dx, dy = load_partial(grads, row, remaining), load_partial(grads, row + count, remaining)
                # The conic of an invisible splat may be NaN.
                magnitude = absolute(dx) + absolute(dy)
                store_partial(grads, row, remaining, select_greater(magnitude, 0, a * dx + b * dy, 0))
                store_partial(grads, row + count, remaining, select_greater(magnitude, 0, b * dx + c * dy, 0))
                factors = broadcast(-0.5), broadcast(-1), broadcast(-0.5), 1 / clamp(opacity, MIN_ALPHA, 1)
                for field in range(4):
                    offset = row + (2 + field) * count
                    store_partial(grads, offset, remaining, load_partial(grads, offset, remaining) * factors[field])

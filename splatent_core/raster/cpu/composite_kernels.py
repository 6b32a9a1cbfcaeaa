"""Compositing loops: splat by splat in depth order, over blocks of 4×4 pixels.

A canvas is (block rows, block columns, planes, 16), so one splat touches few cache lines. Plane 0 is transmittance.
Branches cost more than arithmetic here, so a splat's visible blocks are first listed without branching, and the
backward pass reuses that list.

`records` has one row of parameters per splat, `order` sorts the rows front to back, and `origins` is each block's top
left corner in pixels. `blocks` lists the visible blocks, and `block_ends[rank]` is where those of `order[rank]` end.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from .jit import FloatArray, Int32Array, compile_inline, compile_kernel
from .records import (
    BLOCK_SIZE,
    BOTTOM,
    CHANNEL_COUNT,
    CONSTANT,
    FEATURES,
    LEFT,
    LOG2_MIN_ALPHA,
    RIGHT,
    TOP,
    XX,
    XY,
    YY,
    X,
    Y,
)
from .simd.arithmetic import broadcast, exp2, mask_greater, reduce_sums, select_greater, sum_2x2
from .simd.memory import load, prefetch, store
from .simd.vector import LANE_INDICES, SIMD_WIDTH, SimdFloat

FORWARD_PLANES, BACKWARD_PLANES = 1 + CHANNEL_COUNT, 2 + CHANNEL_COUNT
_LANE_X, _LANE_Y = LANE_INDICES % BLOCK_SIZE + 0.5, LANE_INDICES // BLOCK_SIZE + 0.5
_MIN_TRANSMITTANCE = np.float32(2e-4)
"""A block is skipped once the transmittance of all its pixels is below this."""
_PREFETCH_DISTANCE = 4
_MASK_BITS = 63
"""The number of blocks tested per batch, one bit each in an int64 mask."""


@compile_inline
def _load_splat(records: FloatArray, order: Int32Array, rank: int) -> tuple[Any, Any]:
    """The index and footprint of the record at depth `rank`. Access is random, so a later record is prefetched."""
    prefetch(records, SIMD_WIDTH * order[min(rank + _PREFETCH_DISTANCE, len(order) - 1)])
    splat = np.uint32(order[rank])
    x, y = load(_LANE_X, 0) - records[splat, X], load(_LANE_Y, 0) - records[splat, Y]
    return splat, (x, y, records[splat, XX], records[splat, XY], records[splat, YY], records[splat, CONSTANT])


@compile_inline
def _load_features(records: FloatArray, splat: Any) -> tuple[float, ...]:
    return (
        records[splat, FEATURES],
        records[splat, FEATURES + 1],
        records[splat, FEATURES + 2],
        records[splat, FEATURES + 3],
    )


@compile_inline
def _evaluate_splat(footprint: Any, origins: FloatArray, block: Any) -> tuple[SimdFloat, SimdFloat, SimdFloat]:
    """dx and dy from the splat's centre to each pixel of `block`, and log2 of alpha there."""
    x, y, xx, xy, yy, constant = footprint
    dx, dy = x + origins[0, block], y + origins[1, block]
    return dx, dy, (dx * xx + dy * xy) * dx + (dy * dy * yy + constant)


@compile_inline
def _blend_block(log2_alpha: SimdFloat, canvas: FloatArray, offset: Any) -> tuple[SimdFloat, SimdFloat, SimdFloat]:
    """Multiply a block's transmittance by 1 − alpha. Returns alpha, the previous transmittance and their product."""
    alpha, transmittance = select_greater(log2_alpha, LOG2_MIN_ALPHA, exp2(log2_alpha), 0.0), load(canvas, offset)
    weight = alpha * transmittance
    # Tiny values are flushed to zero, because arithmetic on denormals is slow.
    store(canvas, offset, select_greater(transmittance, 1e-12, transmittance - weight, 0.0))
    return alpha, transmittance, weight


@compile_inline
def composite_forward(
    records: FloatArray,
    order: Int32Array,
    origins: FloatArray,
    canvas: FloatArray,
    block_ends: Int32Array,
    blocks: Int32Array,
) -> bool:
    """Composite the records, and fill `blocks` and `block_ends`. Returns False if `blocks` is too short."""
    columns, entry_count, candidates = canvas.shape[1], 0, np.empty(_MASK_BITS, np.uint32)
    for rank in range(len(order)):
        splat, footprint = _load_splat(records, order, rank)
        left, width = int(records[splat, LEFT]), int(records[splat, RIGHT] - records[splat, LEFT])
        top, bottom = int(records[splat, TOP]), int(records[splat, BOTTOM])
        area = width * (bottom - top)
        block = top * columns + left
        box_column = 0
        features = _load_features(records, splat)
        if entry_count + area > len(blocks):
            return False
        while area > 0:
            mask = 0
            for bit in range(min(area, _MASK_BITS)):
                log2_alpha = _evaluate_splat(footprint, origins, np.uint64(block))[2]
                transmittance = load(canvas, block * FORWARD_PLANES * SIMD_WIDTH)
                lane_mask = mask_greater(log2_alpha, LOG2_MIN_ALPHA) & mask_greater(transmittance, _MIN_TRANSMITTANCE)
                mask |= (lane_mask != 0) << bit
                candidates[bit], wraps = block, box_column + 1 == width
                block, box_column = block + 1 + wraps * (columns - width), (box_column + 1) * (not wraps)
            while mask:
                visible_block = candidates[np.uint64(trailing_zeros(mask))]
                blocks[np.uint64(entry_count)], offset = visible_block, visible_block * FORWARD_PLANES * SIMD_WIDTH
                weight = _blend_block(_evaluate_splat(footprint, origins, visible_block)[2], canvas, offset)[2]
                for channel in range(CHANNEL_COUNT):
                    plane = offset + (1 + channel) * SIMD_WIDTH
                    store(canvas, plane, load(canvas, plane) + weight * features[channel])
                mask, entry_count = mask & (mask - 1), entry_count + 1
            area -= _MASK_BITS
        block_ends[rank] = entry_count
    return True


@compile_inline
def composite_backward(
    records: FloatArray,
    order: Int32Array,
    origins: FloatArray,
    canvas: FloatArray,
    block_ends: Int32Array,
    blocks: Int32Array,
) -> None:
    """Overwrite each record, while it is in cache, with its gradient moments.

    The moments are the sums of log alpha's gradient times dx, dy, dx², dx·dy, dy² and 1, then the four features'
    gradients. Canvas planes 1 to 4 hold the image's gradient, and plane 5 its dot product with the image. Subtracting
    each splat's contribution from that product leaves the splats behind it, so this pass also runs front to back.
    """
    first = 0
    for rank in range(len(order)):
        splat, footprint = _load_splat(records, order, rank)
        if first == block_ends[rank]:
            store(records, splat * SIMD_WIDTH, broadcast(0.0))
            continue
        red, green, blue, fourth = _load_features(records, splat)
        d_1 = d_x = d_y = d_xx = d_xy = d_yy = d_red = d_green = d_blue = d_fourth = broadcast(0.0)
        for entry in range(first, block_ends[rank]):
            block = np.uint32(blocks[np.uint64(entry)])
            offset = block * BACKWARD_PLANES * SIMD_WIDTH
            dx, dy, log2_alpha = _evaluate_splat(footprint, origins, block)
            alpha, transmittance, weight = _blend_block(log2_alpha, canvas, offset)
            r, g = load(canvas, offset + SIMD_WIDTH), load(canvas, offset + 2 * SIMD_WIDTH)
            b, f = load(canvas, offset + 3 * SIMD_WIDTH), load(canvas, offset + 4 * SIMD_WIDTH)
            d_red, d_green = d_red + r * weight, d_green + g * weight
            d_blue, d_fourth = d_blue + b * weight, d_fourth + f * weight
            contribution = (r * red + g * green + b * blue + f * fourth) * weight
            remaining = load(canvas, offset + 5 * SIMD_WIDTH)
            store(canvas, offset + 5 * SIMD_WIDTH, remaining - contribution)
            # The gradient of log alpha. Behind an opaque pixel, `remaining` is only rounding error.
            d_log = select_greater(
                transmittance, _MIN_TRANSMITTANCE, (contribution - remaining * alpha) / (1.0 - alpha), 0.0
            )
            d_log_x, d_log_y = d_log * dx, d_log * dy
            d_1, d_x, d_y = d_1 + d_log, d_x + d_log_x, d_y + d_log_y
            d_xx, d_xy, d_yy = d_xx + d_log_x * dx, d_xy + d_log_x * dy, d_yy + d_log_y * dy
        first = block_ends[rank]
        sums = d_x, d_y, d_xx, d_xy, d_yy, d_1, d_red, d_green, d_blue, d_fourth
        store(records, splat * SIMD_WIDTH, reduce_sums(sums))


@compile_kernel
def list_blend_weights(
    records: FloatArray,
    order: Int32Array,
    origins: FloatArray,
    canvas: FloatArray,
    block_ends: Int32Array,
    blocks: Int32Array,
    pixels: Int32Array,
    pooling: int,
) -> tuple[Int32Array, Int32Array, FloatArray]:
    """The blend weights as a CSR matrix with one row per splat: row ends, pixel indices and weights.

    `canvas` has only the transmittance plane. `pixels` is (blocks, 16), the output pixel of each lane. Weights are
    averaged over squares of side `pooling`, which is 1 or 2.
    """
    capacity = block_ends[-1] * SIMD_WIDTH // pooling**2 if len(block_ends) else 0
    corner_lanes = 0xFFFF if pooling == 1 else 0x0505
    weight_ends = np.empty_like(block_ends)
    pixel_ids = np.empty(capacity, np.int32)
    weights = np.empty(capacity, np.float32)
    first, entry_count, scratch = 0, 0, np.empty(SIMD_WIDTH, np.float32)
    for rank in range(len(order)):
        footprint = _load_splat(records, order, rank)[1]
        for entry in range(first, block_ends[rank]):
            block = np.uint32(blocks[np.uint64(entry)])
            weight = _blend_block(_evaluate_splat(footprint, origins, block)[2], canvas, block * SIMD_WIDTH)[2]
            weight = weight if pooling == 1 else sum_2x2(weight) * 0.25
            store(scratch, 0, weight)
            mask = mask_greater(weight, 0) & corner_lanes
            while mask:
                lane = np.uint64(trailing_zeros(mask))
                pixel_ids[np.uint64(entry_count)], weights[np.uint64(entry_count)] = pixels[block, lane], scratch[lane]
                mask, entry_count = mask & (mask - 1), entry_count + 1
        first, weight_ends[rank] = block_ends[rank], entry_count
    return weight_ends, pixel_ids, weights

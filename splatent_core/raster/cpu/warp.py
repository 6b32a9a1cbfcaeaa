"""Composition of full-size frames from a coarse render and warped reference photos, in one kernel.

When a photo is sampled, one SIMD vector holds a row of a pixel's 4×4 bicubic taps: four pixels of RGB plus padding.
"""

from itertools import accumulate

import numba
import numpy as np
import torch
import torch.nn.functional as F
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from ...ops.images import CUBIC_COEFFICIENTS
from ..reference.warp import GAUSSIAN_COLOUR_WEIGHT, Composition
from .buffers import to_numpy
from .jit import FloatArray, Int64Array, compile_inline, compile_kernel
from .resampling import Taps, create_taps, get_source_rows, resample_column, resample_rows
from .simd.arithmetic import broadcast, clamp, floor, mask_greater, select_greater
from .simd.memory import gather_8, load, prefetch, store, store_partial, to_pointer
from .simd.transfer import reproject_pixels
from .simd.vector import LANE_INDICES, SIMD_WIDTH, SimdFloat
from .tasks import TaskQueue, claim_tasks, get_band
from .threads import launch_kernel

_BORDER = 3
_BAND_HEIGHT = 32
_CUBIC = np.array(CUBIC_COEFFICIENTS, np.float32)
_CUBIC_BY_LANE = _CUBIC.repeat(4, 1)


def prepare_source(image: Tensor) -> Tensor:
    """Convert a (1, 3, H, W) image to (H + 6, W + 6, 4), with replicate padding so that no tap needs clamping."""
    padded = F.pad(image, (_BORDER,) * 4, "replicate")[0]
    return torch.stack([*padded, padded[0]], -1)


def compose_frames(composition: Composition) -> tuple[Tensor, Tensor, Tensor]:
    """(F, 3, H, W) images, (F, H, W) hole masks and (F, H, W) disparity. Images are channels-last, as in ComfyUI."""
    size, frame_count = composition.size, len(composition.colour)
    layers = [layer for layers in composition.layers for layer in layers]
    rows = [(layer.reference_index, layer.source.data_ptr(), *layer.source.shape[:2]) for layer in layers]
    tables = (
        np.array([0, *accumulate(map(len, composition.layers))], np.int64),
        np.array(rows, np.int64).reshape(-1, 4),
        np.array([layer.factor for layer in layers], np.float32),
    )
    filters = (composition.colour, "bicubic"), (composition.disparity, "bilinear"), (composition.fill, "bilinear")
    taps = tuple(create_taps(size[axis], planes.shape[3 - axis], mode) for planes, mode in filters for axis in (0, 1))
    inputs = tuple(map(to_numpy, (*composition[1:6], composition.gains)))
    images = np.empty((frame_count, *size[::-1], 3), np.float32)
    holes, disparity = np.empty((2, frame_count, *size[::-1]), np.float32)
    task_count, outputs = frame_count * -(-size[1] // _BAND_HEIGHT), (images, holes, disparity)
    launch_kernel(_compose_bands, task_count, inputs, tables, taps, composition.hole_threshold, outputs)
    return torch.from_numpy(images).movedim(-1, 1), torch.from_numpy(holes), torch.from_numpy(disparity)


@compile_inline
def _split_position(position: SimdFloat, padded_side: int) -> tuple[SimdFloat, SimdFloat]:
    """The padded index of the first bicubic tap and the interpolation fraction, for a `position` in −1..1."""
    side = padded_side - 2 * _BORDER
    pixel = clamp((position + 1) * (side / 2) - 0.5, -1, side) + (_BORDER - 1)
    return floor(pixel), pixel - floor(pixel)


@compile_inline
def _accumulate_bicubic(
    layer: Int64Array, u: SimdFloat, v: SimdFloat, weight: SimdFloat, sums: FloatArray, scratch: FloatArray
) -> None:
    """For each lane with a positive `weight`, add its weighted bicubic taps at (u, v) to its row of `sums`.

    `layer` holds the reference index and the source image's address, height and width.
    """
    source, stride = numba.carray(to_pointer(layer[1]), layer[2] * layer[3] * 4, np.float32), 4 * layer[3]
    (column, fraction_x), (row, fraction_y) = _split_position(u, layer[3]), _split_position(v, layer[2])
    for tap in range(4):
        row_weight = broadcast(_CUBIC[0, tap])
        for power in range(1, 4):
            row_weight = row_weight * fraction_y + _CUBIC[power, tap]
        store(scratch, tap * SIMD_WIDTH, row_weight * weight)
    for field, values in enumerate((row, column, fraction_x)):
        store(scratch, (4 + field) * SIMD_WIDTH, values)
    cubic = load(_CUBIC_BY_LANE, 0), load(_CUBIC_BY_LANE, SIMD_WIDTH), load(_CUBIC_BY_LANE, 2 * SIMD_WIDTH)
    active = mask_greater(weight, 0)
    while active:
        lane = np.uint64(trailing_zeros(active))
        start, t = int(scratch[4, lane]) * stride + 4 * int(scratch[5, lane]), scratch[6, lane]
        prefetch(source, start + 4 * stride)
        blended = load(source, start) * scratch[0, lane]
        for tap in range(1, 4):
            blended += load(source, start + tap * stride) * scratch[tap, lane]
        offset, column_weights = np.int64(lane) * SIMD_WIDTH, ((cubic[0] * t + cubic[1]) * t + cubic[2]) * t
        store(sums, offset, load(sums, offset) + blended * (column_weights + load(_CUBIC_BY_LANE, 3 * SIMD_WIDTH)))
        active &= active - 1


@compile_kernel
def _compose_bands(
    queue: TaskQueue,
    inputs: tuple[FloatArray, ...],
    tables: tuple[Int64Array, Int64Array, FloatArray],
    taps: tuple[Taps, ...],
    hole_threshold: float,
    outputs: tuple[FloatArray, ...],
) -> None:
    """Each task upsamples the low-resolution rows that its band needs along x, then interpolates them along y."""
    colours, disparities, weights, fills, transfers, gains = inputs
    (layer_offsets, layers, factors), (images, holes, full_disparities) = tables, outputs
    colour_x, colour_y, disparity_x, disparity_y, fill_x, fill_y = taps
    _, height, width, _ = images.shape
    band_shape = _BAND_HEIGHT + 4, fill_x.indices.shape[1]
    coarse, small = np.empty((4, *band_shape), np.float32), np.empty((4 + weights.shape[1], *band_shape), np.float32)
    sums, scratch = np.empty((SIMD_WIDTH, SIMD_WIDTH), np.float32), np.empty((7, SIMD_WIDTH), np.float32)
    active_layers = np.empty(len(layers), np.int64)
    for task in claim_tasks(queue):
        frame, rows = get_band(task, -(-height // _BAND_HEIGHT), height)
        coarse_rows, small_rows, active_count = get_source_rows(colour_y, rows), get_source_rows(fill_y, rows), 0
        for plane in range(3):
            resample_rows(colours[frame, plane], coarse_rows, colour_x, coarse[plane])
        resample_rows(disparities[frame, 0], coarse_rows, disparity_x, coarse[3])
        for plane in range(4):
            resample_rows(fills[frame, plane], small_rows, fill_x, small[plane])
        for index in range(layer_offsets[frame], layer_offsets[frame + 1]):
            weight_plane = weights[frame, layers[index, 0]]
            if weight_plane[small_rows[0] : small_rows[1]].any():
                resample_rows(weight_plane, small_rows, fill_x, small[4 + layers[index, 0]])
                active_layers[active_count], active_count = index, active_count + 1
        for y in range(*rows):
            for x in range(0, width, SIMD_WIDTH):
                disparity, total_weight = resample_column(coarse, 3, coarse_rows[0], disparity_y, y, x, 2), broadcast(0)
                for lane in range(SIMD_WIDTH):
                    store(sums, lane * SIMD_WIDTH, total_weight)
                for position in range(active_count):
                    index = active_layers[position]
                    reference = layers[index, 0]
                    weight = resample_column(small, 4 + reference, small_rows[0], fill_y, y, x, 2) * factors[index]
                    if mask_greater(weight, 0):
                        u, v, _ = reproject_pixels(transfers[frame, reference], x, y, disparity)
                        _accumulate_bicubic(layers[index], u, v, weight, sums, scratch)
                        total_weight += weight
                starts = load(LANE_INDICES, 0) * SIMD_WIDTH
                first, second = gather_8(sums, 0, starts, 0, starts), gather_8(sums, 8, starts, 0, starts)
                coverage = resample_column(small, 3, small_rows[0], fill_y, y, x, 2)
                for channel in range(3):
                    colour = resample_column(coarse, channel, coarse_rows[0], colour_y, y, x, 4)
                    colour *= 1 - (1 - GAUSSIAN_COLOUR_WEIGHT) * total_weight
                    colour += first[channel] + first[4 + channel] + second[channel] + second[4 + channel]
                    fill = resample_column(small, channel, small_rows[0], fill_y, y, x, 2)
                    store(
                        scratch,
                        channel * SIMD_WIDTH,
                        clamp((fill + (colour - fill) * coverage) * gains[frame, channel], 0, 1),
                    )
                offset, remaining = (frame * height + y) * width + x, width - x
                for lane in range(min(remaining, SIMD_WIDTH)):
                    for channel in range(3):
                        images[frame, y, np.uint64(x + lane), channel] = scratch[channel, lane]
                store_partial(holes, offset, remaining, select_greater(hole_threshold, coverage, 1, 0))
                store_partial(full_disparities, offset, remaining, disparity)

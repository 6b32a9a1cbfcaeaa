"""The fused L1 and SSIM loss, with its gradient.

The separable Gaussian window is applied row by row. `rings` holds a ring buffer of the most recent rows for each
blurred quantity, and `lines` holds one vertically blurred row for each, with one vector of zeros on either side.
"""

import numpy as np

from ...ops.images import SSIM_CONSTANTS, SSIM_TAPS
from ..reference.losses import SSIM_WEIGHT
from .jit import FloatArray, IndexRange, compile_inline, compile_kernel
from .simd.arithmetic import absolute, broadcast, mask_first, reduce_sum, sign
from .simd.memory import load, load_partial, store, store_partial
from .simd.vector import SIMD_WIDTH, SimdFloat
from .tasks import TaskQueue, claim_tasks, get_band

_TAPS = np.array(SSIM_TAPS, np.float32)
_RADIUS, _TAP_COUNT = len(_TAPS) // 2, len(_TAPS)
_C1, _C2 = SSIM_CONSTANTS
_MOMENT_COUNT, _PARTIAL_COUNT = 4, 3


@compile_inline
def _blur_vertically(rings: FloatArray, lines: FloatArray, x: int, plane: int, slot: int, values: SimdFloat) -> None:
    """Store 16 pixels in the ring buffer of `plane`, at `slot` (row modulo tap count), and blur it into `lines`."""
    ring = x * (_MOMENT_COUNT + _PARTIAL_COUNT) * _TAP_COUNT + plane * _TAP_COUNT * SIMD_WIDTH
    blurred = values * _TAPS[0]
    for lag in range(1, _TAP_COUNT):
        blurred += load(rings, ring + (slot - lag + _TAP_COUNT * (slot < lag)) * SIMD_WIDTH) * _TAPS[lag]
    store(rings, ring + slot * SIMD_WIDTH, values)
    store(lines, plane * lines.shape[1] + SIMD_WIDTH + x, blurred)


@compile_inline
def _blur_horizontally(lines: FloatArray, x: int, plane: int) -> SimdFloat:
    centre = plane * lines.shape[1] + SIMD_WIDTH + x
    blurred = load(lines, centre) * _TAPS[_RADIUS]
    for shift in range(1, _RADIUS + 1):
        blurred += (load(lines, centre - shift) + load(lines, centre + shift)) * _TAPS[_RADIUS + shift]
    return blurred


@compile_kernel
def compute_loss_and_gradient(
    queue: TaskQueue, images: FloatArray, photos: FloatArray, gradient: FloatArray, losses: FloatArray
) -> None:
    """Fill `gradient` for (V, C, H, W) `images`. `losses` is (V × C, bands), and its sum is the loss."""
    (_, channel_count, height, width), band_count = images.shape, losses.shape[1]
    vector_count, weight = -(-width // SIMD_WIDTH), 1 / (channel_count * height * width)
    rings = np.empty(vector_count * (_MOMENT_COUNT + _PARTIAL_COUNT) * _TAP_COUNT * SIMD_WIDTH, np.float32)
    lines = np.zeros((_MOMENT_COUNT + _PARTIAL_COUNT, (vector_count + 2) * SIMD_WIDTH), np.float32)
    for task in claim_tasks(queue):
        plane, band = get_band(task, band_count, height)
        index, weights = divmod(plane, channel_count), ((1 - SSIM_WEIGHT) * weight, SSIM_WEIGHT * weight)
        for offset in range(0, len(rings), SIMD_WIDTH):
            store(rings, offset, broadcast(0))
        losses[plane, task % band_count] = _process_band(
            images[index], photos[index], band, weights, rings, lines, gradient[index]
        )


@compile_inline
def _process_band(
    image: FloatArray,
    photo: FloatArray,
    band: IndexRange,
    weights: tuple[float, float],
    rings: FloatArray,
    lines: FloatArray,
    gradient: FloatArray,
) -> float:
    """Return the loss of the rows in `band` of one (H, W) plane, and fill their `gradient`. `rings` must be zeroed.

    Rows stream through three stages, so the data stays in cache: moments, SSIM's partial derivatives, and the gradient.
    """
    height, width = image.shape
    (l1_weight, ssim_weight), loss = weights, 0.0
    for row in range(max(band[0] - 2 * _RADIUS, 0), band[1] + 2 * _RADIUS):
        slot, offset, sums = row % _TAP_COUNT, min(row, height - 1) * width, broadcast(0)
        for x in range(0, width, SIMD_WIDTH):
            inside = mask_first((width - x) * (row < height))
            a = load_partial(image, offset + x, width - x) * inside
            b = load_partial(photo, offset + x, width - x) * inside
            moments = a, b, a * a + b * b, a * b
            for plane in range(_MOMENT_COUNT):
                _blur_vertically(rings, lines, x, plane, slot, moments[plane])
        for x in range(0, width, SIMD_WIDTH):
            inside = mask_first((width - x) * (0 <= row - _RADIUS < height))
            a, b = _blur_horizontally(lines, x, 0), _blur_horizontally(lines, x, 1)
            luminance, luminance_scale = 2 * a * b + _C1, inside / (a * a + b * b + _C1)
            structure = 2 * (_blur_horizontally(lines, x, 3) - a * b) + _C2
            structure_scale = 1 / (_blur_horizontally(lines, x, 2) - a * a - b * b + _C2)
            similarity = luminance * luminance_scale * structure * structure_scale
            sums += ssim_weight * (band[0] <= row - _RADIUS < band[1]) * (inside - similarity)
            d_mean = b * (structure - luminance) * luminance_scale * structure_scale + a * similarity * (
                structure_scale - luminance_scale
            )
            partials = d_mean, 0 - similarity * structure_scale, luminance * luminance_scale * structure_scale
            for plane in range(_PARTIAL_COUNT):
                _blur_vertically(rings, lines, x, _MOMENT_COUNT + plane, slot, partials[plane])
        offset = (row - 2 * _RADIUS) * width
        for x in range(0, width * (offset >= band[0] * width), SIMD_WIDTH):
            a, b = load_partial(image, offset + x, width - x), load_partial(photo, offset + x, width - x)
            sums += l1_weight * absolute(a - b)
            d_ssim = _blur_horizontally(lines, x, _MOMENT_COUNT) + a * _blur_horizontally(lines, x, _MOMENT_COUNT + 1)
            d_ssim += b * _blur_horizontally(lines, x, _MOMENT_COUNT + 2)
            store_partial(gradient, offset + x, width - x, l1_weight * sign(a - b) - 2 * ssim_weight * d_ssim)
        loss += reduce_sum(sums)
    return loss

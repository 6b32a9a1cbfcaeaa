"""Conversion between (C, H, W) images and the compositor's canvas.

A canvas is (block rows, block columns, planes, 16), with one vector per plane of each 4×4 pixel block. Plane 0 is
transmittance and planes 1 to 4 are features. A `band` is a half-open range of block rows.
"""

import numpy as np

from .jit import FloatArray, IndexRange, compile_inline
from .records import BLOCK_SIZE, CHANNEL_COUNT
from .simd.arithmetic import broadcast
from .simd.memory import store
from .simd.vector import SIMD_WIDTH


@compile_inline
def _copy_row(source: FloatArray, source_stride: int, target: FloatArray, target_stride: int, width: int) -> None:
    """Copy a row of `width` pixels. Groups of four pixels are contiguous, and the strides are between groups."""
    for group in range(width // BLOCK_SIZE):
        source_offset, target_offset = np.uint64(group * source_stride), np.uint64(group * target_stride)
        values = (
            source[source_offset],
            source[source_offset + np.uint64(1)],
            source[source_offset + np.uint64(2)],
            source[source_offset + np.uint64(3)],
        )
        for pixel in range(BLOCK_SIZE):
            target[target_offset + np.uint64(pixel)] = values[pixel]
    for pixel in range(width % BLOCK_SIZE):
        target[width // BLOCK_SIZE * target_stride + pixel] = source[width // BLOCK_SIZE * source_stride + pixel]


@compile_inline
def _get_row(canvas: FloatArray, plane: int, y: int) -> FloatArray:
    """A flat view of `canvas` that starts at the first pixel of image row `y` in `plane`."""
    return canvas[y // BLOCK_SIZE].ravel()[plane * SIMD_WIDTH + y % BLOCK_SIZE * BLOCK_SIZE :]


@compile_inline
def clear_band(canvas: FloatArray, band: IndexRange) -> None:
    """Set transmittance to 1 and all other planes to 0."""
    _, columns, planes, _ = canvas.shape
    for block in range(band[0] * columns, band[1] * columns):
        for plane in range(planes):
            store(canvas, (block * planes + plane) * SIMD_WIDTH, broadcast(1.0 if plane == 0 else 0.0))


@compile_inline
def write_image(canvas: FloatArray, band: IndexRange, image: FloatArray) -> None:
    """Write the band to a (5, H, W) image: four features, then alpha. Plane 0 goes to channel −1."""
    _, height, width = image.shape
    for y in range(band[0] * BLOCK_SIZE, min(band[1] * BLOCK_SIZE, height)):
        for plane in range(1 + CHANNEL_COUNT):
            _copy_row(_get_row(canvas, plane, y), canvas.shape[2] * SIMD_WIDTH, image[plane - 1, y], BLOCK_SIZE, width)
        alpha = image[CHANNEL_COUNT, y]
        for x in range(width):
            alpha[x] = np.float32(1) - alpha[x]


@compile_inline
def load_gradient(image: FloatArray, gradient: FloatArray, band: IndexRange, canvas: FloatArray) -> None:
    """Fill planes 1 to 4 with the features' gradient, and plane 5 with its per-pixel dot product with `image`.

    Alpha's gradient enters the dot product like a background colour, weighted by the final transmittance.
    """
    _, height, width = image.shape
    product, stride = np.empty(width, np.float32), canvas.shape[2] * SIMD_WIDTH
    for y in range(band[0] * BLOCK_SIZE, min(band[1] * BLOCK_SIZE, height)):
        for x in range(width):
            value = gradient[CHANNEL_COUNT, y, x] * (image[CHANNEL_COUNT, y, x] - np.float32(1))
            for channel in range(CHANNEL_COUNT):
                value += gradient[channel, y, x] * image[channel, y, x]
            product[x] = value
        for channel in range(CHANNEL_COUNT):
            _copy_row(gradient[channel, y], BLOCK_SIZE, _get_row(canvas, 1 + channel, y), stride, width)
        _copy_row(product, BLOCK_SIZE, _get_row(canvas, 1 + CHANNEL_COUNT, y), stride, width)

"""Corner detection (Shi and Tomasi 1994) and pyramidal Lucas-Kanade tracking (Bouguet 2001).

A pyramid is a (levels, H + 2·BORDER, W + 2·BORDER) array. Each level occupies the top left of its plane, with replicate
padding, so windows need no bounds checks. Pixel centres are at +0.5, so coordinates halve exactly per level.
"""

import math

import numpy as np

from ..raster.cpu.jit import FloatArray, compile_inline, compile_kernel
from ..raster.cpu.simd.arithmetic import broadcast, mask_first, reduce_sum, sqrt
from ..raster.cpu.simd.memory import load, store
from ..raster.cpu.simd.vector import SIMD_WIDTH, SimdFloat
from ..raster.cpu.tasks import TaskQueue, claim_tasks

BORDER = 2 * SIMD_WIDTH
WINDOW_SIZE = 15
_RADIUS = WINDOW_SIZE // 2
_MAX_ITERATIONS, _STEP_TOLERANCE = 20, 0.01
_MIN_EIGENVALUE = 1e-3
"""Minimum for the smaller eigenvalue of a window's mean structure tensor, in (grey levels per pixel)²."""
POINTS_PER_TASK = 32


@compile_inline
def _pad_level(plane: FloatArray, height: int, width: int) -> None:
    for y in range(BORDER, BORDER + height):
        for x in range(BORDER):
            plane[y, x], plane[y, BORDER + width + x] = plane[y, BORDER], plane[y, BORDER + width - 1]
    for y in range(BORDER):
        for x in range(width + 2 * BORDER):
            plane[y, x], plane[BORDER + height + y, x] = plane[BORDER, x], plane[BORDER + height - 1, x]


@compile_kernel
def build_pyramid(grey: np.ndarray, pyramid: FloatArray) -> None:
    """Fill `pyramid` from an (H, W) image. Each level is downsampled by 2 with a [1, 3, 3, 1] filter."""
    height, width = grey.shape
    for y in range(height):
        row = pyramid[0, BORDER + y, BORDER:]
        for x in range(width):
            row[x] = grey[y, x]
    _pad_level(pyramid[0], height, width)
    line = np.empty(width + 4, np.float32)
    for level in range(1, len(pyramid)):
        finer, height, width = pyramid[level - 1], (height + 1) // 2, (width + 1) // 2
        for y in range(height):
            top, row = BORDER + 2 * y - 1, pyramid[level, BORDER + y, BORDER:]
            a, b = finer[top, BORDER - 1 :], finer[top + 1, BORDER - 1 :]
            c, d = finer[top + 2, BORDER - 1 :], finer[top + 3, BORDER - 1 :]
            for x in range(2 * width + 2):
                line[x] = a[x] + d[x] + np.float32(3) * (b[x] + c[x])
            for x in range(width):
                row[x] = (line[2 * x] + line[2 * x + 3] + np.float32(3) * (line[2 * x + 1] + line[2 * x + 2])) / 64
        _pad_level(pyramid[level], height, width)


@compile_kernel
def compute_corner_responses(pyramid: FloatArray, responses: FloatArray) -> None:
    """Fill `responses` with the smaller eigenvalue of the 5×5 structure tensor.

    `responses` is (H, W), with W rounded up to a multiple of the SIMD width.
    """
    (height, width), stride = responses.shape, pyramid.shape[2]
    length = width + 2 * SIMD_WIDTH
    columns = np.empty((3, length), np.float32)
    for y in range(height):
        for x in range(0, length, SIMD_WIDTH):
            xx = xy = yy = broadcast(0)
            for row in range(y - 2, y + 3):
                offset = (BORDER + row) * stride + BORDER - SIMD_WIDTH + x
                dx = load(pyramid, offset + 1) - load(pyramid, offset - 1)
                dy = load(pyramid, offset + stride) - load(pyramid, offset - stride)
                xx, xy, yy = xx + dx * dx, xy + dx * dy, yy + dy * dy
            store(columns, x, xx)
            store(columns, length + x, xy)
            store(columns, 2 * length + x, yy)
        for x in range(0, width, SIMD_WIDTH):
            xx = xy = yy = broadcast(0)
            for offset in range(SIMD_WIDTH + x - 2, SIMD_WIDTH + x + 3):
                xx = xx + load(columns, offset)
                xy = xy + load(columns, length + offset)
                yy = yy + load(columns, 2 * length + offset)
            store(responses, y * width + x, (xx + yy - sqrt((xx - yy) * (xx - yy) + 4 * xy * xy)) * (1 / 200))


@compile_inline
def _locate_window(pyramid: FloatArray, level: int, x: float, y: float) -> tuple[int, float, float]:
    """The flat offset of the top left pixel of the window around (x, y), and the bilinear fractions in x and y."""
    left, top = math.floor(x - 0.5), math.floor(y - 0.5)
    offset = (level * pyramid.shape[1] + BORDER + top - _RADIUS) * pyramid.shape[2] + BORDER + left - _RADIUS
    return offset, x - 0.5 - left, y - 0.5 - top


@compile_inline
def _sample_row(pyramid: FloatArray, offset: int, fraction_x: float, fraction_y: float) -> SimdFloat:
    stride = pyramid.shape[2]
    upper = load(pyramid, offset) * (1 - fraction_x) + load(pyramid, offset + 1) * fraction_x
    return (
        upper * (1 - fraction_y)
        + (load(pyramid, offset + stride) * (1 - fraction_x) + load(pyramid, offset + stride + 1) * fraction_x)
        * fraction_y
    )


@compile_inline
def _track_point(
    previous: FloatArray, current: FloatArray, size: tuple[int, int], start: tuple[float, ...], patch: FloatArray
) -> tuple[float, float, float]:
    """Track one point. `start` is (x, y, flow_x, flow_y), with an initial flow estimate, and `patch` is scratch.

    Returns the new x and y, and the RMS intensity error divided by the window's RMS gradient. That residual is NaN if
    the point is lost. Gradients are made zero-mean, so a brightness offset does not move the point.
    """
    x, y, flow_x, flow_y = start
    stride = previous.shape[2]
    inside = mask_first(WINDOW_SIZE)
    area = WINDOW_SIZE * WINDOW_SIZE
    residual = math.nan
    for level in range(len(previous) - 1, -1, -1):
        scale = 1 / (1 << level)
        offset, fraction_x, fraction_y = _locate_window(previous, level, x * scale, y * scale)
        sum_x = sum_y = xx = xy = yy = broadcast(0)
        for row in range(WINDOW_SIZE):
            row_offset = offset + row * stride
            dx = (
                (
                    _sample_row(previous, row_offset + 1, fraction_x, fraction_y)
                    - _sample_row(previous, row_offset - 1, fraction_x, fraction_y)
                )
                * inside
                * 0.5
            )
            dy = (
                (
                    _sample_row(previous, row_offset + stride, fraction_x, fraction_y)
                    - _sample_row(previous, row_offset - stride, fraction_x, fraction_y)
                )
                * inside
                * 0.5
            )
            store(patch, 3 * row * SIMD_WIDTH, _sample_row(previous, row_offset, fraction_x, fraction_y))
            store(patch, (3 * row + 1) * SIMD_WIDTH, dx)
            store(patch, (3 * row + 2) * SIMD_WIDTH, dy)
            sum_x, sum_y, xx, xy, yy = sum_x + dx, sum_y + dy, xx + dx * dx, xy + dx * dy, yy + dy * dy
        mean_x, mean_y = reduce_sum(sum_x) / area, reduce_sum(sum_y) / area
        a = reduce_sum(xx) / area - mean_x**2
        b = reduce_sum(xy) / area - mean_x * mean_y
        c = reduce_sum(yy) / area - mean_y**2
        if a + c - math.hypot(a - c, 2 * b) < 2 * _MIN_EIGENVALUE:
            residual = math.nan
            continue
        for _ in range(_MAX_ITERATIONS):
            if not (0 < x + flow_x < size[0] and 0 < y + flow_y < size[1]):
                return math.nan, math.nan, math.nan
            offset, fraction_x, fraction_y = _locate_window(current, level, (x + flow_x) * scale, (y + flow_y) * scale)
            error_sum = error_dx = error_dy = error_squares = broadcast(0)
            for row in range(WINDOW_SIZE):
                error = (
                    load(patch, 3 * row * SIMD_WIDTH)
                    - _sample_row(current, offset + row * stride, fraction_x, fraction_y)
                ) * inside
                error_dx += error * load(patch, (3 * row + 1) * SIMD_WIDTH)
                error_dy += error * load(patch, (3 * row + 2) * SIMD_WIDTH)
                error_sum, error_squares = error_sum + error, error_squares + error * error
            mean = reduce_sum(error_sum) / area
            p, q = reduce_sum(error_dx) / area - mean * mean_x, reduce_sum(error_dy) / area - mean * mean_y
            step_x, step_y = (c * p - b * q) / (a * c - b * b), (a * q - b * p) / (a * c - b * b)
            flow_x, flow_y = flow_x + step_x / scale, flow_y + step_y / scale
            residual = math.sqrt(max(reduce_sum(error_squares) / area - mean * mean, 0) / (a + c))
            if step_x * step_x + step_y * step_y < (_STEP_TOLERANCE * (1 + 2 * level)) ** 2:
                break
    if not (0 < x + flow_x < size[0] and 0 < y + flow_y < size[1]):
        return math.nan, math.nan, math.nan
    return x + flow_x, y + flow_y, residual


@compile_kernel
def track_points(
    queue: TaskQueue,
    previous: FloatArray,
    current: FloatArray,
    size: tuple[int, int],
    points: FloatArray,
    initial_flow: FloatArray,
    results: FloatArray,
) -> None:
    """Track (N, 2) `points` from pyramid `previous` to `current`, starting from (N, 2) `initial_flow`.

    Fills (N, 4) `results` with x, y, the residual and the forward-backward error in pixels, which is infinite for a
    lost point.
    """
    patch = np.empty(3 * WINDOW_SIZE * SIMD_WIDTH, np.float32)
    for task in claim_tasks(queue):
        for index in range(task * POINTS_PER_TASK, min((task + 1) * POINTS_PER_TASK, len(points))):
            x: float
            y: float
            x, y = np.float64(points[index, 0]), np.float64(points[index, 1])
            flow_x, flow_y = np.float64(initial_flow[index, 0]), np.float64(initial_flow[index, 1])
            results[index, 3] = math.inf
            for is_backward in range(2):
                source, target = (current, previous) if is_backward else (previous, current)
                x, y, residual = _track_point(source, target, size, (x, y, flow_x, flow_y), patch)
                if math.isnan(residual):
                    break
                if is_backward:
                    results[index, 3] = math.hypot(x - points[index, 0], y - points[index, 1])
                else:
                    results[index, 0], results[index, 1], results[index, 2] = x, y, residual
                    flow_x, flow_y = -flow_x, -flow_y

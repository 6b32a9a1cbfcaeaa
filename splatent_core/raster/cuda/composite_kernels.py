"""Front-to-back alpha compositing and its gradient, with one block per tile and one thread per pixel.

A record is a splat's 2D mean (x, y), conic (a, b, c) and opacity, followed by its features. A tile's records are those
at `record_ids[offsets[tile] : offsets[tile + 1]]`.
"""

import warp as wp

from ..reference.projection import MIN_ALPHA
from .binning import TILE_SIZE
from .launch import create_module

TILE_PIXEL_COUNT = TILE_SIZE * TILE_SIZE
CHANNEL_COUNTS = (4, 16)
"""The feature channel counts that kernels are compiled for."""
MIN_TRANSMITTANCE = 1e-5
"""A tile terminates early once the transmittance of all its pixels is below this."""
FORWARD_BATCH, BACKWARD_BATCH = 64, 32
"""The number of records that a block loads into shared memory at a time."""
PADDED_BATCH = BACKWARD_BATCH + 1
"""The padding avoids bank conflicts in shared memory."""
UNROLL_COUNT = 4
"""The number of records in one unrolled iteration. Their alphas are independent, which hides latency."""


@wp.func
def compute_alpha(dx: float, dy: float, a: float, b: float, c: float, opacity: float, is_valid: bool) -> float:
    alpha = opacity * wp.exp(-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy)
    return wp.where(is_valid and alpha >= MIN_ALPHA, alpha, 0.0)


@wp.func
def get_tile_index(planes: wp.array4d[float], view: int, tile_row: int, tile_column: int) -> int:
    row_count = (planes.shape[2] + TILE_SIZE - 1) // TILE_SIZE
    return (view * row_count + tile_row) * ((planes.shape[3] + TILE_SIZE - 1) // TILE_SIZE) + tile_column


def _create_kernels(channel_count: int) -> tuple[wp.Kernel, wp.Kernel]:
    """The forward and backward kernels. Launch both with dim=(views, tile rows, tile columns, TILE_PIXEL_COUNT)."""
    record_size, Features = 6 + channel_count, wp.types.vector(channel_count, float)
    options = {"block_dim": TILE_PIXEL_COUNT, "max_unroll": BACKWARD_BATCH}

    @create_module(f"composite_forward_{channel_count}", **options)
    def composite_forward(
        records: wp.array2d[float], record_ids: wp.array[int], offsets: wp.array[int], planes: wp.array4d[float]
    ) -> None:
        view, tile_row, tile_column, lane = wp.tid()
        tile = get_tile_index(planes, view, tile_row, tile_column)
        column, row = tile_column * TILE_SIZE + lane % TILE_SIZE, tile_row * TILE_SIZE + lane // TILE_SIZE
        x, y, is_inside = float(column) + 0.5, float(row) + 0.5, column < planes.shape[3] and row < planes.shape[2]
        begin, end = int(offsets[tile]), int(offsets[tile + 1])
        transmittance, features = wp.where(is_inside, 1.0, 0.0), Features()
        while begin < end:
            indices = wp.tile_load(record_ids, shape=FORWARD_BATCH, offset=begin, storage="shared")
            batch = wp.tile_load_indexed(records, indices, shape=(FORWARD_BATCH, record_size), storage="shared")
            count = wp.min(FORWARD_BATCH, end - begin)
            for first in range(0, count, UNROLL_COUNT):
                for step in range(UNROLL_COUNT):
                    i = first + step
                    dx, dy = x - batch[i, 0], y - batch[i, 1]
                    alpha = compute_alpha(dx, dy, batch[i, 2], batch[i, 3], batch[i, 4], batch[i, 5], i < count)
                    weight = transmittance * alpha
                    for channel in range(channel_count):
                        features[channel] += weight * batch[i, 6 + channel]
                    transmittance -= weight
            begin = wp.where(wp.tile_max(wp.tile(transmittance))[0] > MIN_TRANSMITTANCE, begin + FORWARD_BATCH, end)
        if is_inside:
            for channel in range(channel_count):
                planes[view, channel, row, column] = features[channel]
            planes[view, channel_count, row, column] = 1.0 - transmittance

    @create_module(f"composite_backward_{channel_count}", **options)
    def composite_backward(
        records: wp.array2d[float],
        record_ids: wp.array[int],
        offsets: wp.array[int],
        planes: wp.array4d[float],
        grad_planes: wp.array4d[float],
        grad_records: wp.array2d[float],
    ) -> None:
        """Process each batch in two phases: one thread per pixel computes weights, then one per record sums them.

        This needs no cross-thread reduction and few atomic additions.
        """
        view, tile_row, tile_column, lane = wp.tid()
        tile = get_tile_index(planes, view, tile_row, tile_column)
        column, row = tile_column * TILE_SIZE + lane % TILE_SIZE, tile_row * TILE_SIZE + lane // TILE_SIZE
        x, y = float(column) + 0.5, float(row) + 0.5
        # `remainder` is the part of dot(planes, grad_planes) that the records behind the current one contribute.
        transmittance, remainder, grad_alpha, gradient = float(0.0), float(0.0), float(0.0), Features()
        if column < planes.shape[3] and row < planes.shape[2]:
            transmittance, grad_alpha = 1.0, float(grad_planes[view, channel_count, row, column])
            remainder = grad_alpha * planes[view, channel_count, row, column]
            for channel in range(channel_count):
                gradient[channel] = grad_planes[view, channel, row, column]
                remainder += gradient[channel] * planes[view, channel, row, column]
        pixel_gradients = wp.tile_empty(shape=TILE_PIXEL_COUNT, dtype=Features, storage="shared")
        wp.tile_scatter_masked(pixel_gradients, lane, gradient, True)
        # For each pixel and record: the blend weight, and the gradient of log(alpha).
        pairs = wp.tile_empty(shape=(TILE_PIXEL_COUNT, PADDED_BATCH), dtype=wp.vec2, storage="shared")
        begin, end = int(offsets[tile]), int(offsets[tile + 1])
        while begin < end:
            indices = wp.tile_load(record_ids, shape=BACKWARD_BATCH, offset=begin, storage="shared")
            batch = wp.tile_load_indexed(records, indices, shape=(BACKWARD_BATCH, record_size), storage="shared")
            count = wp.min(BACKWARD_BATCH, end - begin)
            for first in range(0, count, UNROLL_COUNT):
                weights, grad_log_alphas = wp.vec4(), wp.vec4()
                for step in range(UNROLL_COUNT):
                    i = first + step
                    dx, dy = x - batch[i, 0], y - batch[i, 1]
                    alpha = compute_alpha(dx, dy, batch[i, 2], batch[i, 3], batch[i, 4], batch[i, 5], i < count)
                    weight, product = transmittance * alpha, grad_alpha
                    for channel in range(channel_count):
                        product += gradient[channel] * batch[i, 6 + channel]
                    remainder -= weight * product
                    grad_log_alpha = weight * product - remainder * alpha / (1.0 - alpha)
                    weights[step] = weight
                    grad_log_alphas[step] = wp.where(transmittance > MIN_TRANSMITTANCE, grad_log_alpha, 0.0)
                    transmittance -= weight
                for step in range(UNROLL_COUNT):
                    pair = wp.vec2(weights[step], grad_log_alphas[step])
                    wp.tile_scatter_masked(pairs, lane, first + step, pair, True)
            owned, first_pixel = lane % BACKWARD_BATCH, lane // BACKWARD_BATCH * BACKWARD_BATCH
            if owned < count:
                left = float(tile_column * TILE_SIZE) + 0.5 - batch[owned, 0]
                top = float(tile_row * TILE_SIZE + first_pixel // TILE_SIZE) + 0.5 - batch[owned, 1]
                moments, second_moments, grad_features = wp.vec3(), wp.vec3(), Features()
                for pixel in range(BACKWARD_BATCH):
                    u, v = left + float(pixel % TILE_SIZE), top + float(pixel // TILE_SIZE)
                    entry = pairs[first_pixel + pixel, owned]
                    moment = entry[1] * wp.vec3(u, v, 1.0)
                    moments += moment
                    second_moments += wp.vec3(moment[0] * u, moment[0] * v, moment[1] * v)
                    grad_features += entry[0] * pixel_gradients[first_pixel + pixel]
                if moments[2] != 0.0 or wp.length_sq(grad_features) > 0.0:
                    index = indices[owned]
                    wp.atomic_add(grad_records, index, 0, batch[owned, 2] * moments[0] + batch[owned, 3] * moments[1])
                    wp.atomic_add(grad_records, index, 1, batch[owned, 3] * moments[0] + batch[owned, 4] * moments[1])
                    wp.atomic_add(grad_records, index, 2, -0.5 * second_moments[0])
                    wp.atomic_add(grad_records, index, 3, -second_moments[1])
                    wp.atomic_add(grad_records, index, 4, -0.5 * second_moments[2])
                    wp.atomic_add(grad_records, index, 5, moments[2] / batch[owned, 5])
                    for channel in range(channel_count):
                        wp.atomic_add(grad_records, index, 6 + channel, grad_features[channel])
            begin = wp.where(wp.tile_max(wp.tile(transmittance))[0] > MIN_TRANSMITTANCE, begin + BACKWARD_BATCH, end)

    return composite_forward, composite_backward


KERNELS = {channel_count: _create_kernels(channel_count) for channel_count in CHANNEL_COUNTS}

"""Device functions that several kernels share: reprojection and image sampling."""

from typing import Any

import warp as wp

from ...warping import MIN_DEPTH

Matrix34: Any = wp.types.matrix((3, 4), float)


@wp.func
def load_vec3(planes: wp.array3d[float], first_plane: int, row: int, column: int) -> wp.vec3:
    return wp.vec3(
        planes[first_plane, row, column], planes[first_plane + 1, row, column], planes[first_plane + 2, row, column]
    )


@wp.func
def reproject_pixel(transfer: Matrix34, column: int, row: int, disparity: float) -> wp.vec3:
    """Apply a transfer matrix to a target pixel. Returns (x, y, ratio of source to target disparity).

    x and y run from −1 to 1 across the source image. Points behind the source camera are moved outside that range.
    """
    position = transfer @ wp.vec4(float(column) + 0.5, float(row) + 0.5, 1.0, disparity)
    ratio, shift = 1.0 / wp.max(position[2], MIN_DEPTH), wp.where(position[2] < MIN_DEPTH, 4.0, 0.0)
    return wp.vec3(position[0] * ratio + shift, position[1] * ratio + shift, ratio)


@wp.func
def compute_border_distance(position: wp.vec3) -> float:
    """The distance of a −1..1 position from the image border: 1 at the centre, and negative outside."""
    return 1.0 - wp.max(wp.abs(position[0]), wp.abs(position[1]))


@wp.func
def sample_pixel(image: wp.array2d[Any], x: float, y: float):  # type: ignore[no-untyped-def]  # noqa: ANN201
    """Bilinear sample with pixel centres at integers and border padding. Warp infers the generic return type."""
    last_column, last_row = image.shape[1] - 1, image.shape[0] - 1
    u, v = wp.clamp(x, 0.0, float(last_column)), wp.clamp(y, 0.0, float(last_row))
    left, top = wp.clamp(int(u), 0, last_column), wp.clamp(int(v), 0, last_row)
    right, bottom, s = wp.min(left + 1, last_column), wp.min(top + 1, last_row), u - float(left)
    upper = wp.lerp(image[top, left], image[top, right], s)
    lower = wp.lerp(image[bottom, left], image[bottom, right], s)
    return wp.lerp(upper, lower, v - float(top))


@wp.func
def convert_to_pixel(coordinate: float, length: int) -> float:
    """From −1..1 across `length` pixels to the coordinates of `sample_pixel`."""
    return (coordinate + 1.0) * 0.5 * float(length) - 0.5


@wp.func
def sample_position(image: wp.array2d[wp.vec4], position: wp.vec3) -> wp.vec4:
    """Bilinear sample at a −1..1 position, like `grid_sample` with border padding and `align_corners=False`."""
    x, y = convert_to_pixel(position[0], image.shape[1]), convert_to_pixel(position[1], image.shape[0])
    return sample_pixel(image, x, y)


@wp.func
def scale_pixel(index: int, length: int, source_length: int) -> float:
    """The source coordinate that a resize from `source_length` to `length` pixels samples for pixel `index`."""
    return (float(index) + 0.5) * (float(source_length) / float(length)) - 0.5


@wp.func
def count_window_pixels(row: int, column: int, height: int, width: int) -> float:
    """The number of pixels of a 3×3 window that are inside the image."""
    row_count = wp.min(row + 2, height) - wp.max(row - 1, 0)
    return float(row_count * (wp.min(column + 2, width) - wp.max(column - 1, 0)))


@wp.func
def average_window(plane: wp.array2d[float], row: int, column: int) -> float:
    """The mean over the part of a 3×3 window that is inside the image."""
    height, width, total = plane.shape[0], plane.shape[1], float(0.0)
    for tap in range(9):
        y, x = row + tap // 3 - 1, column + tap % 3 - 1
        if y >= 0 and y < height and x >= 0 and x < width:
            total += plane[y, x]
    return total / count_window_pixels(row, column, height, width)

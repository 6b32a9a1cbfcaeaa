"""A small ray tracer that renders the demo scene independently of the Gaussian rasterizer. Z is up.

`primitives` has one row per primitive. Its columns are the centre (0-2), half extents (3-5), cosine and sine of the
rotation about z (6, 7), bounding radius (8), shape (9), material (10) and tint (11-13).
"""

import math

import numpy as np
from numpy.typing import NDArray

from ..raster.cpu.jit import compile_inline, compile_kernel
from .materials import BRICK, GLOSSY, TILES, Vec3, sample_material, sample_noise

Float64Array = NDArray[np.float64]

SPHERE, CYLINDER, BOX = range(3)
WALL_RADIUS, WALL_HEIGHT = 5.2, 3.0
_SUN_DIRECTION = (0.48, -0.36, 0.8)
_MAX_DISTANCE, _REFLECTANCE = 1e9, 0.45
_FLOOR, _WALL, _SKY = -1, -2, -3
# A rotated grid: four samples that share no row or column.
_SUBPIXEL_OFFSETS = ((0.375, 0.125), (0.875, 0.375), (0.625, 0.875), (0.125, 0.625))


@compile_inline
def _dot(a: Vec3, b: Vec3) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compile_inline
def _add_scaled(origin: Vec3, direction: Vec3, distance: float) -> Vec3:
    return origin[0] + distance * direction[0], origin[1] + distance * direction[1], origin[2] + distance * direction[2]


@compile_inline
def _rotate_z(v: Vec3, cosine: float, sine: float) -> Vec3:
    return cosine * v[0] + sine * v[1], cosine * v[1] - sine * v[0], v[2]


@compile_inline
def _translate_to_primitive(point: Vec3, primitives: Float64Array, index: int) -> Vec3:
    return point[0] - primitives[index, 0], point[1] - primitives[index, 1], point[2] - primitives[index, 2]


@compile_inline
def _intersect_slab(origin: float, direction: float, half_width: float) -> tuple[float, float]:
    """The distances at which a ray enters and exits the interval ±`half_width` on one axis."""
    inverse = 1 / (direction + 1e-12)
    middle, extent = -origin * inverse, half_width * abs(inverse)
    return middle - extent, middle + extent


@compile_inline
def _intersect_cylinder(origin: Vec3, direction: Vec3, radius: float) -> tuple[float, float]:
    """The distances at which a ray enters and exits an infinite cylinder around the z axis."""
    a = direction[0] ** 2 + direction[1] ** 2 + 1e-12
    b = origin[0] * direction[0] + origin[1] * direction[1]
    discriminant = b * b - a * (origin[0] ** 2 + origin[1] ** 2 - radius * radius)
    if discriminant < 0:
        return _MAX_DISTANCE, -_MAX_DISTANCE
    return (-b - math.sqrt(discriminant)) / a, (-b + math.sqrt(discriminant)) / a


@compile_inline
def _intersect_primitives(origin: Vec3, direction: Vec3, primitives: Float64Array) -> tuple[float, int]:
    """The distance to the nearest primitive and its index, or `_MAX_DISTANCE` and `_SKY`."""
    nearest, hit = _MAX_DISTANCE, _SKY
    for index in range(len(primitives)):
        o = _translate_to_primitive(origin, primitives, index)
        b = _dot(o, direction)
        discriminant = b * b - _dot(o, o) + primitives[index, 8] ** 2
        if discriminant < 0:  # The ray misses the bounding sphere.
            continue
        t_enter, t_exit = _intersect_slab(o[2], direction[2], primitives[index, 5])
        if primitives[index, 9] == SPHERE:
            t_enter, t_exit = -b - math.sqrt(discriminant), _MAX_DISTANCE
        elif primitives[index, 9] == CYLINDER:
            near, far = _intersect_cylinder(o, direction, primitives[index, 3])
            t_enter, t_exit = max(t_enter, near), min(t_exit, far)
        else:
            o = _rotate_z(o, primitives[index, 6], primitives[index, 7])
            d = _rotate_z(direction, primitives[index, 6], primitives[index, 7])
            for axis in range(2):
                near, far = _intersect_slab(o[axis], d[axis], primitives[index, 3 + axis])
                t_enter, t_exit = max(t_enter, near), min(t_exit, far)
        if 1e-5 < t_enter < min(t_exit, nearest):
            nearest, hit = t_enter, index
    return nearest, hit


@compile_inline
def _compute_normal(local: Vec3, primitives: Float64Array, index: int) -> Vec3:
    x, y, z = local[0] / primitives[index, 3], local[1] / primitives[index, 4], local[2] / primitives[index, 5]
    if primitives[index, 9] == SPHERE:
        return x, y, z
    if abs(z) > 0.9999:
        return 0.0, 0.0, math.copysign(1.0, z)
    if primitives[index, 9] == BOX:
        x, y = (math.copysign(1.0, x), 0.0) if abs(x) > abs(y) else (0.0, math.copysign(1.0, y))
    return _rotate_z((x, y, 0.0), primitives[index, 6], -primitives[index, 7])


@compile_inline
def _compute_ambient_visibility(point: Vec3, normal: Vec3, primitives: Float64Array, hit: int) -> float:
    """1 minus the ambient occlusion at `point`. Each primitive other than `hit` is approximated by a sphere."""
    visibility = 1.0
    for index in range(len(primitives)):
        if index != hit:
            o = _translate_to_primitive(point, primitives, index)
            distance2, radius2 = _dot(o, o), min(primitives[index, 3], primitives[index, 5]) * primitives[index, 4]
            visibility *= 1 - min(max(-_dot(o, normal), 0.0) * radius2 / (distance2 * math.sqrt(distance2)), 0.8)
    return visibility


@compile_inline
def _shade_ray(origin: Vec3, direction: Vec3, primitives: Float64Array) -> tuple[Vec3, float, bool]:
    """The radiance along a ray, the hit distance (0 for the sky), and whether the hit is a glossy top face."""
    distance, hit = _intersect_primitives(origin, direction, primitives)
    if direction[2] < 0 and -origin[2] / direction[2] < distance:
        distance, hit = -origin[2] / direction[2], _FLOOR
    wall_distance = _intersect_cylinder(origin, direction, WALL_RADIUS)[1]
    if wall_distance < distance and origin[2] + wall_distance * direction[2] < WALL_HEIGHT:
        distance, hit = wall_distance, _WALL
    if hit == _SKY:
        cloud = sample_noise((6 * direction[0], 6 * direction[1], 20 * direction[2])) ** 2
        return (0.3 + 0.6 * cloud, 0.5 + 0.4 * cloud, 0.9), 0.0, False
    point = _add_scaled(origin, direction, distance)
    if hit == _FLOOR:
        normal, colour = (0.0, 0.0, 1.0), sample_material(TILES, point, (1.0, 1.0, 1.0))
    elif hit == _WALL:
        normal = (-point[0] / WALL_RADIUS, -point[1] / WALL_RADIUS, 0.0)
        colour = sample_material(BRICK, point, (0.62, 0.3, 0.2))
    else:
        local = _rotate_z(_translate_to_primitive(point, primitives, hit), primitives[hit, 6], primitives[hit, 7])
        normal = _compute_normal(local, primitives, hit)
        colour = sample_material(
            int(primitives[hit, 10]), local, (primitives[hit, 11], primitives[hit, 12], primitives[hit, 13])
        )
    sun = max(_dot(normal, _SUN_DIRECTION), 0.0)
    if sun > 0 and _intersect_primitives(_add_scaled(point, normal, 1e-3), _SUN_DIRECTION, primitives)[1] != _SKY:
        sun = 0.0
    sky = (0.46 + 0.08 * normal[2]) * _compute_ambient_visibility(point, normal, primitives, hit)
    radiance = (
        colour[0] * (sun + 0.92 * sky),
        colour[1] * (0.9 * sun + 0.96 * sky),
        colour[2] * (0.72 * sun + 1.1 * sky),
    )
    return radiance, distance, hit >= 0 and primitives[hit, 10] == GLOSSY and normal[2] > 0.9


@compile_kernel
def trace_image(
    centre: Float64Array,
    pixel_to_ray: Float64Array,
    primitives: Float64Array,
    photo: NDArray[np.uint8],
    points: Float64Array,
) -> None:
    """Fill an (H, W, 3) `photo`, and (H, W, 3) `points` with each pixel's world position, or NaN for the sky.

    `centre` is the camera position. The (3, 3) `pixel_to_ray` maps (x, y, 1) to a world-space direction.
    """
    origin = (centre[0], centre[1], centre[2])
    m = pixel_to_ray
    for row in range(photo.shape[0]):
        for column in range(photo.shape[1]):
            radiance = point = (0.0, 0.0, 0.0)
            for dx, dy in _SUBPIXEL_OFFSETS:
                pixel = (column + dx, row + dy, 1.0)
                ray = (_dot(m[0], pixel), _dot(m[1], pixel), _dot(m[2], pixel))
                ray = _add_scaled((0.0, 0.0, 0.0), ray, 1 / math.sqrt(_dot(ray, ray)))
                colour, distance, is_glossy = _shade_ray(origin, ray, primitives)
                if is_glossy:
                    reflection = _shade_ray(
                        _add_scaled(origin, ray, distance - 1e-3), (ray[0], ray[1], -ray[2]), primitives
                    )[0]
                    colour = _add_scaled(_add_scaled(colour, colour, -_REFLECTANCE), reflection, _REFLECTANCE)
                radiance = _add_scaled(radiance, colour, 1 / len(_SUBPIXEL_OFFSETS))
                point = _add_scaled(origin, ray, distance if distance > 0 else math.nan)
            for channel in range(3):
                photo[row, column, channel] = 255 * min(max(radiance[channel], 0.0), 1.0) ** (1 / 2.2)
                points[row, column, channel] = point[channel]

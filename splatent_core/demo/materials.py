"""Procedural solid textures for the demo scene, in linear RGB."""

import math

import numpy as np

from ..raster.cpu.jit import compile_inline

Vec3 = tuple[float, float, float]

TILES, BRICK, WOOD, MARBLE, STRIPES, CHECKERBOARD, GLOBE, LEAVES, PLAIN, GLOSSY = range(10)
_NOISE_TABLE = np.random.default_rng(0).random(1 << 12)


@compile_inline
def _hash_cell(x: int, y: int, z: int) -> float:
    """A deterministic pseudo-random value in 0..1 for an integer lattice point."""
    return _NOISE_TABLE[(x * 73 + y * 1181 + z * 2459) & 4095]


@compile_inline
def _interpolate_colours(a: Vec3, b: Vec3, t: float) -> Vec3:
    t = min(max(t, 0.0), 1.0)
    return a[0] + t * (b[0] - a[0]), a[1] + t * (b[1] - a[1]), a[2] + t * (b[2] - a[2])


@compile_inline
def _scale_vec3(v: Vec3, factor: float) -> Vec3:
    return v[0] * factor, v[1] * factor, v[2] * factor


@compile_inline
def sample_noise(p: Vec3) -> float:
    """Value noise in 0..1."""
    x, y, z = math.floor(p[0]), math.floor(p[1]), math.floor(p[2])
    u, v, w = p[0] - x, p[1] - y, p[2] - z
    value = 0.0
    for corner in range(8):
        i, j, k = corner & 1, corner >> 1 & 1, corner >> 2
        value += _hash_cell(x + i, y + j, z + k) * (u if i else 1 - u) * (v if j else 1 - v) * (w if k else 1 - w)
    return value


@compile_inline
def _sample_tiles(p: Vec3) -> Vec3:
    column, row = math.floor(p[0] / 0.6), math.floor(p[1] / 0.6)
    u, v = abs(p[0] / 0.6 - column - 0.5), abs(p[1] / 0.6 - row - 0.5)
    if max(u, v) > 0.48:
        return 0.16, 0.14, 0.12
    colour = (0.66, 0.58, 0.46)
    if (column + row) & 1:
        petals = math.hypot(u, v) - 0.26 - 0.09 * math.cos(8 * math.atan2(v, u))
        colour = (0.04, 0.2, 0.32) if petals < 0 else colour
        colour = (0.75, 0.42, 0.08) if math.hypot(u, v) < 0.09 else colour
    elif u + v < 0.44:
        colour = (0.5, 0.17, 0.08) if u + v > 0.3 or u + v < 0.16 else colour
    return _scale_vec3(colour, 0.75 + 0.35 * _hash_cell(column, row, 0))


@compile_inline
def _sample_bricks(p: Vec3, tint: Vec3) -> Vec3:
    row = math.floor(p[2] / 0.22)
    column = math.atan2(p[1], p[0]) * 36 / math.pi + 0.5 * row
    if p[2] / 0.22 - row < 0.1 or column - math.floor(column) < 0.04:
        return 0.6, 0.56, 0.5
    return _interpolate_colours(
        _scale_vec3(tint, 0.55), (0.8, 0.55, 0.36), _hash_cell(math.floor(column) % 72, row, 5) ** 2
    )


@compile_inline
def sample_material(material: int, p: Vec3, tint: Vec3) -> Vec3:
    """The albedo of `material` at the object-space point `p`. `tint` is the base colour."""
    if material == PLAIN:
        return tint
    fine_noise = sample_noise(_scale_vec3(p, 14.0 if material <= BRICK else 34.0))
    coarse_noise = 0.7 * sample_noise(_scale_vec3(p, 1.1 if material == BRICK else 6.0)) + 0.3 * sample_noise(
        _scale_vec3(p, 15.0)
    )
    cream = (0.85, 0.8, 0.68)
    if material == TILES:
        colour = _sample_tiles(p)
    elif material == BRICK:
        is_ivy = coarse_noise + 0.25 * fine_noise - 0.05 * p[2] > 0.66
        colour = (
            _interpolate_colours((0.02, 0.08, 0.02), (0.2, 0.4, 0.06), 2 * fine_noise - 0.5)
            if is_ivy
            else _sample_bricks(p, tint)
        )
    elif material == WOOD:
        rings = 9 * sample_noise((1.2 * p[0], 9 * p[1], 9 * p[2]))
        colour = _scale_vec3(tint, (0.6 + 0.5 * (rings % 1)) * (0.3 if (p[1] + 0.11) % 0.22 < 0.012 else 1.0))
    elif material in (MARBLE, GLOSSY):
        colour = _interpolate_colours(tint, cream, abs(math.sin(9 * (p[0] + p[2]) + 11 * coarse_noise)) ** 0.7)
    elif material == STRIPES:
        zigzag = abs(math.atan2(p[1], p[0]) * 5 / math.pi % 1 - 0.5)
        colour = tint if (9 * p[2] + zigzag) % 1 < 0.55 else cream
    elif material == CHECKERBOARD:
        cell = math.floor(p[0] / 0.09 + 0.5) + math.floor(p[1] / 0.09 + 0.5) + math.floor(p[2] / 0.09 + 0.5)
        colour = tint if cell & 1 else cream
    elif material == GLOBE:
        land = _interpolate_colours((0.1, 0.35, 0.06), (0.7, 0.55, 0.2), 6 * (coarse_noise - 0.56))
        colour = land if coarse_noise > 0.54 else _interpolate_colours(tint, (0.15, 0.5, 0.7), 6 * (coarse_noise - 0.4))
    else:
        colour = (
            (0.9, 0.25, 0.3)
            if fine_noise > 0.8
            else _interpolate_colours(_scale_vec3(tint, 0.15), tint, 2.5 * coarse_noise - 0.8)
        )
    return _scale_vec3(colour, 0.82 + 0.3 * fine_noise)

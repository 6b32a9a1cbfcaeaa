"""The primitives of the demo scene: a still life on a table in a round courtyard. The z axis points up."""

import math

import numpy as np
from numpy.typing import NDArray

from .materials import CHECKERBOARD, GLOBE, LEAVES, MARBLE, STRIPES, WOOD, Vec3
from .ray_tracer import BOX, CYLINDER, SPHERE

_TABLE_HEIGHT = 0.5


def create_primitive(
    shape: int, base: Vec3, half_extents: Vec3, material: int, tint: Vec3, yaw_degrees: float = 0.0
) -> list[float]:
    """Pack a primitive whose bottom centre is `base` into the ray tracer's 14 values.

    They are: centre (3), half extents (3), cosine and sine of the yaw, bounding radius, shape, material and tint (3).
    """
    yaw = math.radians(yaw_degrees)
    radius = half_extents[0] if shape == SPHERE else math.hypot(*half_extents)
    return [
        base[0],
        base[1],
        base[2] + half_extents[2],
        *half_extents,
        math.cos(yaw),
        math.sin(yaw),
        radius,
        shape,
        material,
        *tint,
    ]


def create_primitives() -> NDArray[np.float64]:
    top, oak, clay = _TABLE_HEIGHT, (0.5, 0.26, 0.1), (0.55, 0.16, 0.06)
    table = [
        create_primitive(CYLINDER, (0, 0, 0), (0.36, 0.36, 0.21), MARBLE, (0.2, 0.2, 0.22)),
        create_primitive(CYLINDER, (0, 0, 0.42), (1.0, 1.0, 0.04), WOOD, oak),
        create_primitive(CYLINDER, (-0.12, 0.2, top), (0.14, 0.14, 0.05), MARBLE, (0.05, 0.05, 0.05)),
        create_primitive(SPHERE, (-0.12, 0.2, top + 0.07), (0.32, 0.32, 0.32), GLOBE, (0.02, 0.1, 0.42)),
        create_primitive(CYLINDER, (0.52, 0.3, top), (0.15, 0.15, 0.2), STRIPES, (0.02, 0.25, 0.35)),
        create_primitive(SPHERE, (0.52, 0.3, top + 0.34), (0.19, 0.19, 0.19), LEAVES, (0.2, 0.5, 0.08)),
        create_primitive(BOX, (0.25, -0.48, top), (0.27, 0.19, 0.04), MARBLE, (0.5, 0.03, 0.04), 20),
        create_primitive(BOX, (0.25, -0.48, top + 0.08), (0.22, 0.16, 0.035), WOOD, (0.05, 0.25, 0.18), -12),
        create_primitive(SPHERE, (0.25, -0.48, top + 0.15), (0.12, 0.12, 0.12), STRIPES, (0.9, 0.45, 0.02)),
        create_primitive(BOX, (-0.55, -0.35, top), (0.2, 0.2, 0.2), CHECKERBOARD, (0.55, 0.04, 0.05), 35),
        create_primitive(SPHERE, (-0.62, 0.48, top), (0.12, 0.12, 0.12), MARBLE, (0.25, 0.05, 0.4)),
    ]
    planters = []
    for degrees in (20, 110, 200, 290):
        x, y = 4.3 * math.cos(math.radians(degrees)), 4.3 * math.sin(math.radians(degrees))
        planters.append(create_primitive(CYLINDER, (x, y, 0), (0.35, 0.35, 0.25), STRIPES, clay))
        planters.append(create_primitive(SPHERE, (x, y, 0.4), (0.5, 0.5, 0.5), LEAVES, (0.14, 0.42, 0.06)))
    return np.array(table + planters)

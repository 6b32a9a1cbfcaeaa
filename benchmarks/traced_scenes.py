"""Ray-traced scenes with difficult features: a textureless wall, a glossy floor, thin rails and an underside."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from splatent_core.cameras import Cameras
from splatent_core.demo import create_demo_cameras, render_views
from splatent_core.demo.layout import create_primitive, create_primitives
from splatent_core.demo.materials import GLOSSY, PLAIN
from splatent_core.demo.ray_tracer import BOX, CYLINDER
from splatent_core.views import Views

TUNING_SEEDS, HELD_OUT_SEEDS = (0, 1), (2, 3)
"""No parameter was chosen by its score on the held-out seeds."""


def create_test_primitives(seed: int) -> NDArray[np.float64]:
    generator = np.random.default_rng(seed)
    azimuth, parts = generator.uniform(0, 360), []

    def to_cartesian(radius: float, degrees: float, height: float = 0) -> tuple[float, float, float]:
        angle = math.radians(azimuth + degrees)
        return radius * math.cos(angle), radius * math.sin(angle), height

    wall_colour, floor_colour = tuple(generator.uniform(0.4, 0.8, 3)), tuple(generator.uniform(0.05, 0.3, 3))
    wall_position = to_cartesian(generator.uniform(2.9, 3.4), 0)
    parts.append(create_primitive(BOX, wall_position, (0.05, 1.6, 1.1), PLAIN, wall_colour, azimuth))
    floor_position = to_cartesian(2.2, generator.uniform(90, 130))
    parts.append(create_primitive(BOX, floor_position, (1.1, 1.3, 0.005), GLOSSY, floor_colour, azimuth + 20))
    first_angle, radius = generator.uniform(190, 230), generator.uniform(1.3, 1.7)
    for rail in range(8):
        rail_position = to_cartesian(radius, first_angle + 8 * rail)
        parts.append(create_primitive(CYLINDER, rail_position, (0.014, 0.014, 0.4), PLAIN, (0.02, 0.02, 0.03)))
    return np.concatenate([create_primitives(), parts])


def trace_capture(seed: int) -> Views:
    """Trace the input views. The textureless wall gets no sparse points, as in structure from motion."""
    views = render_views(create_demo_cameras(phase=seed / 4), primitives=create_test_primitives(seed))
    wall = torch.from_numpy(create_test_primitives(seed)[len(create_primitives())])
    is_off_wall = ((views.points[:, :2] - wall[:2]) @ wall[6:8]).abs() > 0.06
    return replace(views, points=views.points[is_off_wall], point_colours=views.point_colours[is_off_wall])


def create_test_cameras(seed: int) -> Cameras:
    """Return four cameras on the captured path, then four off it: two below the table, one above and one close."""
    path_cameras = create_demo_cameras(phase=seed / 4 + 0.5)[[1, 9, 16, 24]]
    angles = seed + torch.tensor([0.3, 3.4, 1.9, 5], dtype=torch.float64)
    radii, heights = angles.new_tensor([[2.2, 2.0, 1.9, 1.4], [0.2, 0.3, 2.6, 1.2]])
    centres, up = torch.stack([radii * angles.cos(), radii * angles.sin(), heights], 1), angles.new_tensor([0, 0, 1])
    return Cameras.concatenate(
        [path_cameras, Cameras.from_look_at(centres, 0.5 * up, up, path_cameras.K[0], path_cameras.size)]
    )

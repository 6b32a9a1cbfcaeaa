"""Ray-traced product shots: one subject on a floor or a mat, with its true silhouette from any camera."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splatent_core.cameras import Cameras
from splatent_core.demo import render_views, trace_view
from splatent_core.demo.layout import create_primitive
from splatent_core.demo.materials import CHECKERBOARD, GLOBE, GLOSSY, LEAVES, MARBLE, PLAIN, STRIPES, WOOD
from splatent_core.demo.ray_tracer import BOX, CYLINDER, SPHERE
from splatent_core.views import Views

TUNING_SEEDS, HELD_OUT_SEEDS = (0, 1, 2), (3, 4, 5)
"""No parameter was chosen by its score on the held-out seeds."""
_MAT_HEIGHT, _IMAGE_SIZE, _FOCAL_LENGTH = 0.004, (640, 480), 620


def create_subject_primitives(seed: int) -> NDArray[np.float64]:
    """Return a subject and what it rests on. The seed selects its shape, materials, colours and yaw."""
    generator = np.random.default_rng(seed)
    yaw, tints = generator.uniform(0, 180), [tuple(generator.uniform(0.02, 0.7, 3)) for _ in range(5)]
    materials = generator.permutation([STRIPES, MARBLE, GLOBE, CHECKERBOARD, PLAIN]).tolist()
    radius, height = generator.uniform(0.18, 0.26), generator.uniform(0.3, 0.4)
    bottle = [
        (CYLINDER, (0, 0, 0), (radius, radius, height)),
        (CYLINDER, (0, 0, 2 * height), (0.07, 0.07, 0.09)),
    ]
    fruits = [(SPHERE, (x, y, 0), (radius,) * 3) for x, y in ((-radius, 0), (radius, 0), (0, 1.7 * radius))]
    parcel = [(BOX, (0, 0, 0), (0.6, radius, 0.1)), (SPHERE, (0, 0, 0.18), (0.16,) * 3)]
    parts = [
        create_primitive(*part, material, tint, yaw)
        for part, material, tint in zip((bottle, fruits, parcel)[seed % 3], materials, tints, strict=False)
    ]
    mat_material = (GLOSSY, WOOD, LEAVES, None, PLAIN, MARBLE)[seed % 6]
    if mat_material is not None:
        parts.append(create_primitive(BOX, (0, 0, 0), (1.3, 1.3, _MAT_HEIGHT / 2), mat_material, tints[-1], yaw + 25))
    return np.array(parts)


def create_ring_cameras(count: int, phase: float = 0.0, height_change: float = 0.0) -> Cameras:
    """A hand-held orbit. `phase` offsets it in units of the camera spacing."""
    angles = (torch.arange(count, dtype=torch.float64) + phase) * (2 * math.pi / count)
    radii, heights = 2.0 + 0.12 * (2 * angles).sin(), 1.25 + height_change + 0.16 * (5 * angles).sin()
    centres, up = torch.stack([radii * angles.cos(), radii * angles.sin(), heights], 1), angles.new_tensor([0, 0, 1])
    (width, height), focal_length = _IMAGE_SIZE, _FOCAL_LENGTH
    K = centres.new_tensor([[focal_length, 0, width / 2], [0, focal_length, height / 2], [0, 0, 1]])
    return Cameras.from_look_at(centres, 0.3 * up, up, K, _IMAGE_SIZE)


def trace_subject_capture(seed: int) -> Views:
    return render_views(create_ring_cameras(30), primitives=create_subject_primitives(seed))


def create_subject_test_cameras() -> Cameras:
    """Return four cameras between the captured ones, then two above and two below the captured ring."""
    rings = [create_ring_cameras(30, 0.5, change) for change in (0, 0.5, -0.4)]
    return Cameras.concatenate([rings[0][[1, 9, 16, 24]], rings[1][[5, 19]], rings[2][[12, 28]]])


def trace_subject_alpha(seed: int, camera: Cameras) -> Tensor:
    """Return the subject's (H, W) coverage of each pixel, from four samples."""
    points = trace_view(camera.scale_resolution(2), create_subject_primitives(seed))[1]
    is_subject = (points[..., 2] > 1.01 * _MAT_HEIGHT) & (points[..., :2].norm(dim=2) < 1)
    return torch.nn.functional.avg_pool2d(is_subject[None].float(), 2)[0]

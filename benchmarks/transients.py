"""The error that a moving object leaves in a traced walk, against the clean plate. Prints a Markdown table."""

import math
import time
from argparse import ArgumentParser
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splatent_core.cameras import Cameras, sample_diverse_views
from splatent_core.demo import create_demo_cameras, render_views, trace_view
from splatent_core.demo.layout import create_primitive, create_primitives
from splatent_core.demo.materials import PLAIN, STRIPES
from splatent_core.demo.ray_tracer import CYLINDER, SPHERE
from splatent_core.fit.fitting import fit
from splatent_core.fit.transients import mask_transients
from splatent_core.ops.images import to_float
from splatent_core.raster.backends import choose_backend
from splatent_core.raster.reference.backend import Backend
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.scene import Scene
from splatent_core.splat import Splatter
from splatent_core.views import Views

FRAME_COUNT, VIEW_COUNT, MAX_SIDE = 80, 40, 480
OBJECT_FRAMES = range(32, 48)
OBJECTS = ("hand", "pedestrian", "ball")
"""No parameter was chosen by its score on the ball."""
_SKIN = (0.7, 0.4, 0.28)


def create_walk_cameras(phase: float = 0.0) -> Cameras:
    """Return a walk half way around the table. A `phase` of 0.5 gives the cameras between its frames."""
    return create_demo_cameras(2 * FRAME_COUNT, MAX_SIDE, phase)[range(FRAME_COUNT)]


def create_frame_primitives(name: str, frame: float) -> NDArray[np.float64]:
    """Return the scene at `frame`, with the object `name` at its position on a line across the shot."""
    fraction = (frame - OBJECT_FRAMES[0]) / (len(OBJECT_FRAMES) - 1)
    angle = math.pi * frame / FRAME_COUNT

    def to_world(radius: float, offset: float, height: float) -> tuple[float, float, float]:
        cos, sin = math.cos(angle), math.sin(angle)
        return radius * cos - offset * sin, radius * sin + offset * cos, height

    if name == "hand":
        offset = 0.7 * (fraction - 0.5)
        parts = [
            create_primitive(SPHERE, to_world(1.6, offset, 1.1), (0.11, 0.11, 0.11), PLAIN, _SKIN),
            create_primitive(CYLINDER, to_world(1.6, offset, 0.6), (0.06, 0.06, 0.28), PLAIN, _SKIN),
        ]
    elif name == "pedestrian":
        offset = 3.4 * (0.5 - fraction)
        parts = [
            create_primitive(CYLINDER, to_world(-1.4, offset, 0), (0.24, 0.24, 0.55), STRIPES, (0.05, 0.1, 0.4)),
            create_primitive(SPHERE, to_world(-1.4, offset, 1.08), (0.15, 0.15, 0.15), PLAIN, _SKIN),
        ]
    else:
        position = to_world(0.85, 1.3 * (fraction - 0.5), 0.55 + 0.4 * abs(math.sin(4 * fraction)))
        parts = [create_primitive(SPHERE, position, (0.14, 0.14, 0.14), STRIPES, (0.7, 0.6, 0.1))]
    return np.concatenate([create_primitives(), parts])


def trace_walk(name: str) -> Views:
    """Trace the walk with the object `name`, and split it into views and extra views as Load Views does."""
    views = render_views(create_walk_cameras(), MAX_SIDE)
    photos = list(views.photos)
    for frame in OBJECT_FRAMES:
        photos[frame] = trace_view(views.cameras[frame], create_frame_primitives(name, frame))[0]
    views, indices = replace(views, photos=tuple(photos)), sample_diverse_views(views.cameras, VIEW_COUNT)
    extra_views = views.select_views([index for index in range(FRAME_COUNT) if index not in indices])
    extra_views = replace(extra_views, points=views.points[:0], point_colours=views.point_colours[:0])
    return replace(views.select_views(indices), extra_views=extra_views)


def trace_plates(name: str, phase: float) -> tuple[Cameras, Tensor, Tensor]:
    """Return the cameras that see the object, their (F, 3, H, W) clean plates, and (F, H, W) masks of the object."""
    frames = OBJECT_FRAMES[: -1 if phase else None]
    cameras, plates, masks = create_walk_cameras(phase)[frames], [], []
    for frame, camera in zip(frames, cameras, strict=True):
        plate, points = trace_view(camera)
        object_points = trace_view(camera, create_frame_primitives(name, frame + phase))[1]
        plates.append(to_float(plate))
        masks.append((points.nan_to_num() - object_points.nan_to_num()).norm(dim=2) > 1e-6)
    return cameras, torch.stack(plates), torch.stack(masks)


def measure_error(scene: Scene, backend: Backend, cameras: Cameras, plates: Tensor, masks: Tensor) -> float:
    """Return the mean absolute error of refined frames under `masks`, in 8-bit levels."""
    images = torch.stack([frame.image.cpu() for frame in ReferenceRefiner(Splatter(scene, backend)).frames(cameras)])
    return 255 * float((images - plates).abs().mean(1)[masks].mean())


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--objects", nargs="+", choices=OBJECTS, default=OBJECTS)
    parser.add_argument("--preset", default="balanced")
    options, backend = parser.parse_args(), choose_backend()
    print("| object | cameras | error without masks | with masks | ratio | fit, CPU s | masking, CPU s |")
    for name in options.objects:
        views, start_time = trace_walk(name), time.process_time()
        scene = fit(views, backend, options.preset, keep_moving=True)
        fit_end_time = time.process_time()
        masked_scene = mask_transients(scene, backend)
        seconds = f"{fit_end_time - start_time:.1f} | {time.process_time() - fit_end_time:.1f}"
        for label, phase in (("of the frames", 0.0), ("between frames", 0.5)):
            plates = trace_plates(name, phase)
            before, after = (measure_error(variant, backend, *plates) for variant in (scene, masked_scene))
            print(f"| {name} | {label} | {before:.1f} | {after:.1f} | {after / before:.2f} | {seconds} |", flush=True)


if __name__ == "__main__":
    main()

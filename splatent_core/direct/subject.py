"""Sets a scene's subject, from the geometry alone or from masks, and the background that it is shown on."""

import math
from dataclasses import replace

from PIL import ImageColor
from torch import Tensor

from ..cameras import Cameras
from ..errors import SplatentError
from ..fit.fitting import enable_seeded_optimization
from ..fit.latents import fit_latent_features
from ..progress import Progress, ignore_progress
from ..scene import TRANSPARENT, Scene
from ..splat import Splatter
from .isolation.masks import create_subject_masks
from .isolation.pipeline import isolate_subject
from .isolation.selection import compute_image_extents, estimate_ground, select_from_geometry, select_from_masks
from .scene_layout import SceneLayout, estimate_scene_layout

__all__ = ["compute_image_extents", "compute_robust_centre", "find_subject_points", "parse_colour", "set_subject"]


def find_subject_points(layout: SceneLayout) -> Tensor | None:
    """Return (P, 3) world-space points of the subject, or None if the scene has no distinct subject."""
    points = select_from_geometry(layout) if layout.scene.subject is None else layout.scene.subject
    return None if points is None else layout.scene.space.to_world_points(points)


def compute_robust_centre(points: Tensor) -> Tensor:
    """Return the (3,) centre of the bounding box of (P, 3) `points`, without the outer 2% on each side."""
    return points.quantile(points.new_tensor([0.02, 0.98]), dim=0).mean(0)


def parse_colour(text: str) -> tuple[float, ...]:
    """Parse a CSS colour into RGB in 0..1, or into TRANSPARENT if its alpha is 0."""
    if text.strip().lower() == "transparent":
        return TRANSPARENT
    try:
        levels = ImageColor.getrgb(text.strip())
    except ValueError as error:
        raise SplatentError(
            f"{text!r} is not a colour. Use a CSS name, a code such as #00ff00, or transparent."
        ) from error
    if not 0 <= min(levels) <= max(levels) <= 255:
        raise SplatentError(f"The colour {text!r} has the levels {levels}, but each must be from 0 to 255.")
    return TRANSPARENT if levels[3:] == (0,) else tuple(level / 255 for level in levels[:3])


def set_subject(
    splatter: Splatter,
    cameras: Cameras | None,
    masks: Tensor | None,
    background: tuple[float, ...] | None,
    *,
    length: float = 0.0,
    shadow: float = 0.0,
    progress: Progress = ignore_progress,
) -> Scene:
    """Return the scene with `subject` set, from (N, H, W) `masks` in N `cameras` or else from the geometry.

    With a `background` from `parse_colour`, all else is removed, and the subject has a contact shadow of the opacity
    `shadow`. `length` is the subject's longest side in metres, or 0 if it is unknown.
    """
    if not 0 <= length < math.inf:
        raise SplatentError(f"`length` is {length}, but must be a length in metres, or 0 if it is unknown.")
    if not 0 <= shadow <= 1:
        raise SplatentError(f"`shadow` is {shadow}, but must be from 0 to 1.")
    scene, layout = splatter.scene, estimate_scene_layout(splatter.scene)
    if masks is not None:
        if cameras is None and len(masks) == len(scene.views.captured_indices):
            cameras = scene.views.captured_cameras
        subject_masks = create_subject_masks(
            Splatter(scene.merge_extra_views(), splatter.backend), len(scene.views), cameras, masks
        )
        scene = replace(scene, subject=select_from_masks(splatter, layout, subject_masks), subject_masks=subject_masks)
    elif scene.subject is None:
        scene = replace(scene, subject=select_from_geometry(layout))
    if scene.subject is None:
        raise SplatentError("This scene has no clear subject. Connect a mask that shows it, and that mask's camera.")
    scene = replace(scene, subject_length=length or scene.subject_length * (masks is None))
    if background is None:
        return scene
    scene = isolate_subject(scene, splatter.backend, progress)
    ground = scene.ground or estimate_ground(scene, layout.up.float())
    result = replace(scene, background=background, ground=ground, shadow_opacity=shadow)
    if background[:3] == (scene.background or TRANSPARENT)[:3] or not scene.views.has_transparent_background:
        return result
    with enable_seeded_optimization(0):
        return fit_latent_features(result, splatter.backend)

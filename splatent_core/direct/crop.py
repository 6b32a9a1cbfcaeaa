"""Keeps or removes a box of a scene, in its Gaussians and in all its photos."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import SplatentError
from ..fit.masking import hide_pixels, render_selection_masks, select_gaussians
from ..gaussians import convert_rgb_to_sh
from ..ops.images import apply_box_blur, resize_images
from ..progress import Progress, ignore_progress, map_progress_range, track_progress
from ..raster.reference.backend import Backend
from ..scene import CropBox, Scene
from ..splat import Splatter
from ..surfaces import dilate_images
from ..views import redact_views
from ..warping import unproject_disparity
from .isolation.cutout import WHITE, apply_matte_to_photo, replace_photos, transfer_latents
from .isolation.selection import estimate_ground
from .isolation.window import Window
from .scene_layout import estimate_scene_layout
from .subject import compute_robust_centre
from .upright import UprightSpace, measure_subject_length

_MIN_REMAINING_COUNT, _MIN_SUBJECT_POINT_COUNT = 16, 4
_MIN_OCCLUSION = 0.3
"""A pixel is unusable if removed Gaussians hid this much of the alpha of the kept ones."""


@dataclass(frozen=True)
class Box:
    """An upright box, centred on the subject, or else on what the photos look at.

    Directions are those of the most central photo, and lengths are in units of its distance to that centre.
    """

    width: float = 1.0
    height: float = 1.0
    depth: float = 1.0
    right: float = 0.0
    up: float = 0.0
    forward: float = 0.0
    rotation: float = 0.0
    """In degrees about the box's vertical axis, anticlockwise from above."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not math.isfinite(value) or (name in ("width", "height", "depth") and value <= 0):
                raise SplatentError(f"The box's `{name}` is {value}. Sizes must exceed 0, and all values be finite.")

    def locate_in_scene(self, scene: Scene, invert: bool = False) -> CropBox:
        layout = estimate_scene_layout(scene)
        centre = scene.space.to_local_points(layout.focus_point if layout.is_walk_through else layout.pivot).float()
        centre = centre if scene.subject is None else compute_robust_centre(scene.subject)
        unit = float((scene.space.to_local_points(layout.central_camera.centres[0]) - centre).norm())
        axes = UprightSpace.from_scene_layout(scene).axes.float()
        centre = centre + unit * torch.tensor([self.right, -self.up, self.forward]).float() @ axes
        cosine, sine = math.cos(math.radians(self.rotation)), math.sin(math.radians(self.rotation))
        axes = torch.tensor([[cosine, 0, sine], [0, 1, 0], [-sine, 0, cosine]]) @ axes
        linear = axes * 2 / (unit * torch.tensor([[self.width], [self.height], [self.depth]]))
        return CropBox(torch.cat([linear, -linear @ centre[:, None]], 1), invert)


def crop_scene(scene: Scene, box: CropBox, backend: Backend, progress: Progress = ignore_progress) -> Scene:
    """Return the scene without the Gaussians that `box` removes, and with their pixels removed from every photo.

    What a box keeps is an object on white. What a box removes from a whole scene leaves holes where no photo saw
    behind it. Latents are kept, and are approximate near the cut.
    """
    is_kept = box.find_kept_points(scene.gaussians.means)
    if is_kept.sum() < _MIN_REMAINING_COUNT:
        advice = (
            "Make the box smaller, or turn `invert` off." if box.is_inverted else "Make the box larger, or move it."
        )
        raise SplatentError(f"The crop leaves {int(is_kept.sum())} of {len(is_kept):,} Gaussians. {advice}")
    result = replace(select_gaussians(scene, is_kept), crop_boxes=(*scene.crop_boxes, box))
    if scene.is_subject_alone and scene.ground is None:
        result = replace(result, ground=estimate_ground(scene, estimate_scene_layout(scene).up.float()))
    if is_kept.all():
        return result
    result = _crop_subject(result, box)
    is_cut_out = scene.is_isolated_object or not box.is_inverted
    result = replace(result, background=scene.background or WHITE) if is_cut_out else result
    if not scene.has_photos:
        return result
    splatter, photo_progress = Splatter(scene.merge_extra_views(), backend), map_progress_range(progress, 0, 0.8)
    if is_cut_out:
        result = replace_photos(result, _crop_photos_to_box(splatter, box, photo_progress))
    else:
        views = hide_pixels(
            replace(scene.views, encoding=None), render_selection_masks(splatter, ~is_kept, photo_progress)
        )
        result = replace(result, views=views, latent_features=None)
    result = replace(result, views=redact_views(result.views))
    return transfer_latents(result, scene, backend, map_progress_range(progress, 0.9, 1))


def _crop_subject(scene: Scene, box: CropBox) -> Scene:
    """Remove the subject's points that `box` removes. Its length changes in proportion, so exports keep their scale."""
    if scene.subject is None:
        return scene
    points = scene.subject[box.find_kept_points(scene.subject)]
    if len(points) < _MIN_SUBJECT_POINT_COUNT:
        return replace(scene, subject=None, subject_masks=None, subject_length=0.0)
    result = replace(scene, subject=points)
    ratio = measure_subject_length(result) / measure_subject_length(scene) if scene.subject_length else 0
    return replace(result, subject_length=ratio * scene.subject_length)


def _crop_photos_to_box(splatter: Splatter, box: CropBox, progress: Progress) -> list[tuple[Tensor, Tensor]]:
    """Return each view's photo over white and its matte, with only what `box` keeps."""
    scene, backend = splatter.scene, splatter.backend
    is_kept = box.find_kept_points(scene.gaussians.means)
    labelled = replace(scene.gaussians, colour_sh=convert_rgb_to_sh(is_kept.float()[:, None].expand(-1, 3)))
    kept = labelled[is_kept]
    points, labelled, kept, cutouts = kept.means, labelled.to(backend.device), kept.to(backend.device), []
    cameras, gains = splatter.input_cameras.to_device(points.device), splatter.input_gains.cpu()
    for index in track_progress(range(len(cameras)), progress):
        window = Window.from_points(cameras[index], points)
        camera = window.camera.scale_resolution(scene.render_scale).to_device(backend.device)
        visible_alpha, total_alpha = backend.render_gaussians(labelled, camera)[:, ::4].split(1, 1)
        disparity, alpha = backend.render_gaussians(kept, camera)[:, 3:].split(1, 1)
        surface = unproject_disparity(camera, (disparity + 1e-6) / (alpha + 1e-6))[0].flatten(1).T
        alpha = alpha * box.find_kept_points(surface).view_as(alpha)
        is_hidden, is_removed = dilate_images(torch.cat([alpha, total_alpha]) - visible_alpha, 1) > _MIN_OCCLUSION
        planes = resize_images(torch.cat([alpha[0], is_hidden, is_removed])[None], window.camera.size)
        image = window.read_image(scene.views.photos[index])[None].to(backend.device)
        alpha = apply_box_blur((backend.snap_to_edges(planes[:, :1] + 0.1, image) > 0.6).float(), 3)
        if scene.views.has_transparent_background:  # Away from the cut, the photo's own matte is more exact.
            alpha = alpha.maximum(1 - planes[:, 2:])
        matte = torch.cat([alpha[0], (planes[0, 1:2] == 0).float()]).cpu()
        cutouts.append(apply_matte_to_photo(scene.views, index, window, matte, gains[index], removes_fringe=False))
    return cutouts

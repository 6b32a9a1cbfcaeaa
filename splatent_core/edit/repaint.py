"""Replaces or edits a scene's appearance from latents, and keeps its geometry."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from ..cameras import Cameras
from ..errors import SplatentError
from ..gaussians import convert_rgb_to_sh
from ..ops.images import resize_images, to_float, to_uint8
from ..progress import Progress, ignore_progress, map_progress_range, track_progress
from ..raster.reference.backend import Backend
from ..refine.warp import ReferenceRefiner
from ..scene import Scene
from ..splat import Splatter
from ..vae import Vae
from .added_views import append_views, match_cameras_to_frames
from .changes import find_changes
from .encoding import encode_scene, get_cached_latents
from .grade import grade_scene
from .propagation import EditPropagator
from .recolour import get_fit_images, shift_colours

_LATENT_TOLERANCE = 0.015
"""Relative RMS error. Encoding in bfloat16 changes a photo's latent by up to 1%."""


def repaint_scene(
    scene: Scene,
    latents: Tensor,
    vae: Vae,
    backend: Backend,
    cameras: Cameras | None = None,
    progress: Progress = ignore_progress,
    masks: Tensor | None = None,
) -> Scene:
    """Return the scene with the appearance of (N, C, h, w) `latents`.

    Without `cameras` and `masks`, the latents replace the photos of all views. Otherwise they are edited frames, seen
    from `cameras` or else from the scene's views. Then only the regions in (1 or N, H, W) `masks` are propagated to the
    scene, or the detected changes if `masks` is None.
    """
    if masks is not None and len(masks) not in (1, len(latents)):
        raise SplatentError(f"There are {len(masks)} masks for {len(latents)} frames. Give one, or one for each.")
    captured_indices = scene.views.captured_indices
    indices = captured_indices if len(latents) == len(captured_indices) else list(range(len(scene.views)))
    size = latents.shape[3] * vae.ratio, latents.shape[2] * vae.ratio
    label = "the scene" if cameras is None else "`cameras`"
    edited_cameras = match_cameras_to_frames(
        cameras or scene.views.cameras[indices], len(latents), size, vae.ratio, label
    )
    is_replacement = cameras is None and masks is None
    if not is_replacement and scene.views.encoding is None:
        return _apply_edits(scene, edited_cameras, latents, masks, vae, backend, {}, progress)
    scene = replace(scene, views=scene.views.crop_to_multiple(vae.ratio))
    cached_latents, edit_progress = get_cached_latents(scene.views, vae), map_progress_range(progress, 0, 0.7)
    if is_replacement:
        scene = _replace_views(scene, indices, edited_cameras, latents, vae, backend, cached_latents, edit_progress)
    else:
        scene = _apply_edits(scene, edited_cameras, latents, masks, vae, backend, cached_latents, edit_progress)
    return encode_scene(scene, vae, backend, map_progress_range(progress, 0.7, 1), cached_latents)


def _replace_views(
    scene: Scene,
    indices: list[int],
    cameras: Cameras,
    latents: Tensor,
    vae: Vae,
    backend: Backend,
    cached_latents: dict[Tensor, Tensor],
    progress: Progress,
) -> Scene:
    """Replace the views at `indices` with the decoded `latents`, and add those to `cached_latents`.

    A photo is kept if its latent equals its encoding. After the first edited view, photos are compared only with cached
    latents, and are no longer encoded for the comparison.
    """
    photos, is_edited = [], False
    for index, latent in zip(track_progress(indices, map_progress_range(progress, 0, 0.6)), latents, strict=True):
        photo = scene.views.photos[index]
        expected = cached_latents.get(photo)
        if expected is None and not is_edited and scene.views.cameras.sizes[index] == cameras.size:
            expected = vae.encode(to_float(photo)[None])[0]
        if expected is None or not _is_same_latent(latent, expected):
            photo, is_edited = to_uint8(vae.decode(latent[None])[0]), True
        photos.append(photo)
        cached_latents[photo] = latent
    if not is_edited:
        return scene
    # The other views and the extra frames have the old appearance. They are dropped, because reprojecting the new
    # views into them would add no detail.
    if dropped_count := len(scene.views) - len(indices) + len(scene.views.extra_views or ()):
        message = "Splatent: %d added views and extra video frames were not repainted, and are removed from this scene."
        logging.getLogger("splatent").warning(message, dropped_count)
    old_views = scene.views.select_views(indices)
    mattes = old_views.mattes and tuple(
        to_uint8(resize_images(to_float(matte)[None], cameras.size)[0]) for matte in old_views.mattes
    )
    views = replace(old_views, cameras=cameras, photos=tuple(photos), encoding=None, mattes=mattes)
    scale = scene.render_scale * old_views.cameras.size[0] / cameras.size[0]
    corrections = scene.corrections[indices]
    scene = replace(scene, views=views, render_scale=scale, corrections=corrections, extra_corrections=None)
    images = get_fit_images(scene)
    mean_colour = torch.stack([image.mean((1, 2)) for image in images]).mean(0)
    opacities = (views.get_matte(index, mean_colour.device, scene.render_scale)[0] for index in range(len(views)))
    changes = [
        image - 1 + (1 - mean_colour[:, None, None]) * opacity for image, opacity in zip(images, opacities, strict=True)
    ]
    uniform_gaussians = replace(
        scene.gaussians, colour_sh=convert_rgb_to_sh(mean_colour.expand(len(scene.gaussians), 3))
    )
    return shift_colours(
        replace(scene, gaussians=uniform_gaussians), changes, backend, map_progress_range(progress, 0.6, 1)
    )


def _is_same_latent(actual: Tensor, expected: Tensor) -> bool:
    """Compare both the RMS error and the largest per-pixel error, because a small edit barely changes the RMS."""
    if actual.shape != expected.shape:
        return False
    errors, rms_norm = (actual - expected).norm(dim=0), expected.norm(dim=0).square().mean().sqrt()
    return bool(errors.square().mean().sqrt() <= _LATENT_TOLERANCE * rms_norm and errors.max() <= 0.25 * rms_norm)


def _apply_edits(
    scene: Scene,
    cameras: Cameras,
    latents: Tensor,
    masks: Tensor | None,
    vae: Vae,
    backend: Backend,
    cached_latents: dict[Tensor, Tensor],
    progress: Progress,
) -> Scene:
    """Apply edited frames to the scene. The result has no latents.

    The latents of frames that can become views unchanged are added to `cached_latents`.
    """
    scene = replace(scene, views=replace(scene.views, encoding=None), latent_features=None)
    images = [
        vae.decode(latent[None])[0]
        for latent in track_progress(latents.unbind(), map_progress_range(progress, 0, 0.25))
    ]
    decoded_images = images
    if masks is None or masks.min() >= 1:
        frames = list(ReferenceRefiner(Splatter(scene, backend)).frames(cameras))
        changes = find_changes(images, frames, vae, map_progress_range(progress, 0.25, 0.7))
        scene = grade_scene(scene, changes.grade) if changes.grade else scene
        masks, images = changes.masks if masks is None or changes.grade else masks, changes.images
    photos = list(map(to_uint8, images))
    for photo, latent, image, decoded_image in zip(photos, latents, images, decoded_images, strict=True):
        if image is decoded_image:
            cached_latents[photo] = latent
    masks = resize_images(masks[:, None].float().clamp(0, 1), cameras.size).expand(len(photos), -1, -1, -1)
    if not masks.any():
        return scene
    return _propagate_edits(scene, cameras, photos, masks, backend, map_progress_range(progress, 0.7, 1))


def _propagate_edits(
    scene: Scene, cameras: Cameras, edits: list[Tensor], masks: Tensor, backend: Backend, progress: Progress
) -> Scene:
    """Blend the masked regions of (H, W, 3) uint8 `edits` into every photo, and recolour the Gaussians.

    All photos are updated so that the reference views stay consistent wherever an edit is visible.
    """
    splatter, views = Splatter(scene, backend), scene.views
    propagator = EditPropagator(splatter, cameras, torch.stack(list(map(to_float, edits))), masks)
    # A fully masked frame replaces the input view that has its camera, or is appended as a new view if none has.
    input_indices = splatter.find_matching_inputs(cameras)
    whole_indices = [index for index, mask in enumerate(masks) if mask.min() == 1]
    replacements = {
        input_index: index
        for index in whole_indices
        if (input_index := input_indices[index]) is not None and views.cameras.sizes[input_index] == cameras.size
    }
    splatter_with_extras = Splatter(scene.merge_extra_views(), backend)
    photos = [
        edits[replacements[index]] if index in replacements else propagator.apply_edits(splatter_with_extras, index)
        for index in track_progress(
            range(len(splatter_with_extras.input_cameras)), map_progress_range(progress, 0, 0.6)
        )
    ]
    extra_views = views.extra_views and replace(views.extra_views, photos=tuple(photos[len(views) :]))
    old_images = get_fit_images(scene)
    scene = replace(scene, views=replace(views, photos=tuple(photos[: len(views)]), extra_views=extra_views))
    changes = list(map(torch.sub, get_fit_images(scene), old_images))
    scene = shift_colours(scene, changes, backend, map_progress_range(progress, 0.6, 1))
    if added_indices := [index for index in whole_indices if index not in replacements.values()]:
        scene = append_views(
            scene,
            cameras[added_indices],
            [edits[index] for index in added_indices],
            [],
            splatter.interpolate_corrections(cameras[added_indices]),
        )
    return scene

"""Propagates the masked regions of edited frames to the input photos that see the same surfaces."""

import torch
from torch import Tensor

from ..cameras import Cameras, compute_pose_distances
from ..ops.images import resize_images, to_uint8
from ..raster.reference.blend import RAY_WEIGHT, SAMPLE_COLOUR, VISIBILITY, compute_support
from ..refine.blend_inputs import (
    BLEND_PIXEL_COUNT,
    MIN_VISIBILITY,
    ReferenceCandidates,
    create_guides,
    create_reference_set,
    create_surface,
)
from ..splat import Splatter
from ..surfaces import dilate_images
from ..warping import UNIT_SIZE, reproject_view, sample_images


class EditPropagator:
    """Reprojects edited frames into input views through the scene's rendered depth."""

    def __init__(self, splatter: Splatter, cameras: Cameras, images: Tensor, masks: Tensor) -> None:
        """`images` are (N, 3, H, W) in 0..1, from N world-space `cameras`. (N, 1, H, W) `masks` mark the edits."""
        device = splatter.backend.device
        self._cameras, gains = splatter.correct_cameras(cameras)
        self._colours, self._masks = images.to(device) / gains, masks.to(device)
        guide_size = self._cameras.scale_resolution(self._cameras.compute_downscale_factor(BLEND_PIXEL_COUNT)).size
        disparity = torch.cat(
            [resize_images(splatter.render_coarse(camera).disparity, guide_size) for camera in self._cameras]
        )
        masks, ones = dilate_images(resize_images(self._masks, guide_size), 1), torch.ones_like(disparity)
        # The masks take the guides' colour channels, so `sample_references` reports where each edit is visible.
        self._guides = create_guides(disparity, masks.expand(-1, 3, -1, -1), ones, ones)
        self._unit_cameras = self._cameras.resize_to([UNIT_SIZE] * len(cameras))

    def apply_edits(self, splatter: Splatter, index: int) -> Tensor:
        """Return input photo `index` with the edits blended in, as (H, W, 3) uint8.

        If no edit is visible in that view, the original tensor itself is returned.
        """
        views, camera, device = splatter.scene.views, splatter.input_cameras[index], splatter.backend.device
        render = splatter.render_coarse(camera)
        small_camera = camera.scale_resolution(camera.compute_downscale_factor(BLEND_PIXEL_COUNT))
        surface = create_surface(small_camera, render, splatter.backend)
        distances = compute_pose_distances(camera, self._cameras)
        rows = torch.arange(len(self._cameras), device=device)[None]
        candidates = ReferenceCandidates(rows, distances, torch.ones_like(distances))
        references = create_reference_set(surface, self._unit_cameras, candidates, self._guides, rows)
        samples = splatter.backend.sample_references(surface, references)[0, :, :, None]
        is_visible = (samples[:, VISIBILITY] * samples[:, SAMPLE_COLOUR]).flatten(1).amax(1) > MIN_VISIBILITY
        if not is_visible.any():
            return views.photos[index]
        disparity, support = resize_images(render.disparity, camera.size), compute_support(samples[:, VISIBILITY])
        sums = torch.zeros(4, *camera.size[::-1], device=device)
        coverage = torch.zeros(1, *camera.size[::-1], device=device)
        for edit_index in is_visible.nonzero()[:, 0].tolist():
            positions = reproject_view(camera, disparity, self._cameras[edit_index])[0]
            colour = sample_images(self._colours[edit_index, None], positions, "bicubic")[0]
            mask = sample_images(self._masks[edit_index, None], positions)
            strength = (mask * resize_images(support[edit_index, None], camera.size))[0]
            weight = strength * resize_images(samples[edit_index, None, RAY_WEIGHT], camera.size)[0]
            sums, coverage = sums + torch.cat([colour * weight, weight]), coverage.maximum(strength)
        edit_colour = sums[:3] / sums[3:].clamp(min=1e-12) * splatter.input_gains[index]
        return to_uint8(views.get_image(index, device).lerp(edit_colour, coverage * views.get_matte(index, device)[:1]))

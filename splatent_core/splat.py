"""Rasterizes a scene's Gaussians to images or latents, without refinement."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .cameras import Cameras
from .corrections import CorrectionInterpolator, Corrections, is_walk
from .errors import SplatentError
from .frames import FrameBatch
from .ops.images import apply_box_blur, resize_images
from .ops.memory import RENDER_MEMORY_SETTINGS, run_with_oom_retry
from .raster.reference.backend import Backend
from .raster.reference.features import compute_latent_oversampling, estimate_splat_bytes
from .scene import NOT_ENCODED_MESSAGE, Scene
from .warping import unproject_disparity

_MAX_BATCH_SIZE = 48


class CoarseRender(NamedTuple):
    """A render at the resolution of the fit. Colour and disparity are inpainted where alpha is below 0.5."""

    colour: Tensor
    """(V, 3, h, w)"""
    disparity: Tensor
    """(V, 1, h, w) inverse depth, in the scene's local space."""
    alpha: Tensor
    """(V, 1, h, w)"""


class Splatter:
    """Holds a scene's Gaussians on a backend's device and renders them."""

    def __init__(self, scene: Scene, backend: Backend) -> None:
        self.scene, self.backend = scene, backend
        self._gaussians = scene.gaussians.to(backend.device)
        local_cameras = scene.space.to_local_cameras(scene.views.cameras)
        self._input_indices_by_name = {name: index for index, name in enumerate(local_cameras.names)}
        self.input_cameras = scene.corrections.apply_to_poses(local_cameras).to_device(backend.device)
        """The input cameras with their pose corrections, in local space."""
        self.input_gains = scene.corrections.compute_gains(backend.device)
        """(V, 3, 1, 1) exposure gains of the input views."""

    @cached_property
    def _interpolator(self) -> CorrectionInterpolator:
        """The views alone set an orbit's exposure. A walk's are too far apart, so its extra views take part."""
        scene = self.scene
        if is_walk(scene.space.to_local_cameras(scene.views.cameras)):
            scene = scene.merge_extra_views()
        return CorrectionInterpolator(scene.space.to_local_cameras(scene.views.cameras), scene.corrections)

    def correct_cameras(self, cameras: Cameras) -> tuple[Cameras, Tensor]:
        """Return world-space cameras pose-corrected in local space, and (N, 3, 1, 1) exposure gains, on the device."""
        corrections, device = self.interpolate_corrections(cameras), self.backend.device
        local_cameras = corrections.apply_to_poses(self.scene.space.to_local_cameras(cameras))
        return local_cameras.to_device(device), corrections.compute_gains(device)

    def to_local_cameras(self, cameras: Cameras) -> Cameras:
        """Return world-space cameras pose-corrected in local space, on the device."""
        return self.correct_cameras(cameras)[0]

    def compute_gains(self, cameras: Cameras) -> Tensor:
        return self.correct_cameras(cameras)[1]

    def estimate_frame_bytes(self, cameras: Cameras, channel_count: int = 4) -> int:
        """Estimate the peak memory needed to rasterize the largest frame of `cameras`."""
        pixel_count = cameras.max_pixel_count * self.scene.render_scale**2
        return estimate_splat_bytes(len(self._gaussians), round(pixel_count), channel_count)

    def split_batches(self, cameras: Cameras, channel_count: int = 4) -> list[list[int]]:
        """Split the camera indices into consecutive batches of one image size that fit in memory."""
        frame_bytes = self.estimate_frame_bytes(cameras, channel_count)
        return cameras.split_batches(self.backend.get_batch_size(_MAX_BATCH_SIZE, frame_bytes))

    def interpolate_corrections(self, cameras: Cameras) -> Corrections:
        """Return the exposure and pose corrections of world-space cameras.

        A camera that matches an input gets that input's exact correction, so that it reproduces its photo.
        """
        corrections = self._interpolator.interpolate_at(self.scene.space.to_local_cameras(cameras))
        for index, input_index in enumerate(self.find_matching_inputs(cameras)):
            if input_index is not None:
                corrections.log_gains[index] = self.scene.corrections.log_gains[input_index]
                corrections.offsets[index] = self.scene.corrections.offsets[input_index]
        return corrections

    def find_matching_inputs(self, cameras: Cameras) -> list[int | None]:
        """Return, for each world-space camera, the index of the input with the same name and pose, or None."""
        poses = self.scene.views.cameras.world_to_camera
        pairs = zip(map(self._input_indices_by_name.get, cameras.names), cameras.world_to_camera, strict=True)
        return [index if index is not None and torch.equal(poses[index], pose) else None for index, pose in pairs]

    def render_coarse(self, local_cameras: Cameras, scale: float | None = None) -> CoarseRender:
        """Render at `scale` times the cameras' size. The default is the scene's `render_scale`."""
        cameras = local_cameras.scale_resolution(scale or self.scene.render_scale)
        planes, alpha = self.backend.render_gaussians(self._gaussians, cameras).split([4, 1], 1)
        weight = (2 * alpha).clamp(max=1)
        filled = self.backend.fill_holes(planes * (weight / alpha.clamp(min=1e-6)), weight)
        colour, disparity = filled.split([3, 1], 1)
        if self.scene.views.has_transparent_background:
            colour = planes[:, :3] + (1 - alpha)  # Composite over white, as the photos are.
        return CoarseRender(colour, disparity, alpha)

    @cached_property
    def _features(self) -> Tensor:
        if self.scene.latent_features is None:
            raise SplatentError(NOT_ENCODED_MESSAGE)
        features = self.scene.latent_features + (self.scene.background_latent - self.scene.backdrop_latent)[:, 0, 0]
        return features.to(self.backend.device).contiguous()

    def render_latents(self, cameras: Cameras) -> Tensor:
        """Render (N, C, h, w) latents on the CPU. The world-space cameras are cropped to whole latent pixels."""
        channel_count, ratio = self._features.shape[1], self.scene.encoding.vae.ratio
        local_cameras = self.to_local_cameras(cameras.crop_to_multiple(ratio)).scale_resolution(1 / ratio)
        oversampling = compute_latent_oversampling(self.scene.render_scale, ratio)
        latents = torch.empty(len(local_cameras), channel_count, *local_cameras.size[::-1])

        def render_latent_batch(batch: list[int]) -> Tensor:
            batch_cameras = local_cameras[batch].scale_resolution(oversampling)
            splats = self.backend.project_gaussians(self._gaussians, batch_cameras)
            renderer = self.backend.create_feature_renderer(splats, oversampling, channel_count)
            return renderer.render_features(self._features).cpu()

        batches = self.split_batches(local_cameras, channel_count)
        for batch, batch_latents in run_with_oom_retry(batches, render_latent_batch, RENDER_MEMORY_SETTINGS):
            latents[batch[0] : batch[-1] + 1] = batch_latents
        return latents.add_(self.scene.backdrop_latent)

    def render_batch(self, cameras: Cameras, gains: Tensor) -> FrameBatch:
        """Render unrefined frames for local-space cameras of one size, with (F, 3, 1, 1) exposure `gains`."""
        render = self.render_coarse(cameras)
        planes = torch.cat([render.colour * gains, render.disparity, render.alpha], 1)
        colour, disparity, alpha = resize_images(planes, cameras.size).split([3, 1, 1], 1)
        holes = (alpha[:, 0] < 0.5).float() * (not self.scene.is_isolated_object)
        batch, alpha = FrameBatch(colour.clamp(0, 1), holes, disparity[:, 0], 1 - holes), alpha[:, 0].clamp(0, 1)
        return self.add_alpha(batch, alpha, cameras) if self.scene.is_isolated_object else batch

    def add_alpha(self, batch: FrameBatch, alpha: Tensor, cameras: Cameras) -> FrameBatch:
        """Attach (F, H, W) `alpha` to frames of an isolated object. The result is over white, as cut-out photos are."""
        image = batch.image if self.scene.views.has_transparent_background else 1 + alpha[:, None] * (batch.image - 1)
        if self.scene.crop_boxes:  # Gaussians reach past a box's faces, so the pixels are clipped too.
            points = unproject_disparity(cameras, batch.disparity[:, None].clamp(min=1e-6)).movedim(1, 3)
            is_kept = self.scene.find_uncropped_points(points.flatten(0, 2)).view_as(alpha)
            coverage = apply_box_blur(is_kept.float(), 3)
            image, alpha = 1 + coverage[:, None] * (image - 1), coverage * alpha
        disparity = self.mask_background_disparity(batch.disparity, alpha)
        return replace(batch, image=image, holes=batch.holes * (alpha > 0.5), disparity=disparity, alpha=alpha)

    def mask_background_disparity(self, disparity: Tensor, alpha: Tensor) -> Tensor:
        """Fade the disparity around an isolated object towards 0 (infinite depth). Other scenes are unchanged."""
        return disparity * (2 * alpha).clamp(1e-3, 1) if self.scene.is_isolated_object else disparity

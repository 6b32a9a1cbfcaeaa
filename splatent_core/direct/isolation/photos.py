"""Prepares each photo for segmentation: its window, the scene's depth, and the scene without the subject."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...cameras import Cameras
from ...ops.images import resize_images
from ...splat import Splatter
from .window import Window

_CPU = torch.device("cpu")


class SubjectPhoto(NamedTuple):
    """A photo's window on the host, at the resolution of its segmentation."""

    camera: Cameras
    image: Tensor
    """(3, h, w), with the exposure corrected."""
    clean_plate: Tensor
    """(3, h, w): the surroundings, rendered without the subject."""
    disparity: Tensor
    """(h, w), of the whole scene."""
    is_usable: Tensor
    """(h, w) bool."""
    mask: Tensor | None
    """(h, w) in 0..1: the user's mask, if it is to be followed exactly."""


class SubjectPhotos:
    def __init__(self, splatter: Splatter, points: Tensor, is_subject: Tensor, masks: Mapping[int, Tensor]) -> None:
        """The windows hold the (P, 3) `points`, and the (H, W) uint8 `masks`, which are by view index.

        Clean plates omit the Gaussians of the (N,) mask `is_subject`.
        """
        scene = splatter.scene
        self.cameras, self._gains = splatter.input_cameras.to_device(_CPU), splatter.input_gains.cpu()
        self.windows = [Window.from_points(camera, points, masks.get(i)) for i, camera in enumerate(self.cameras)]
        self._splatter, self._masks, self._surroundings = splatter, masks, None
        if not is_subject.all():
            self._surroundings = Splatter(replace(scene, gaussians=scene.gaussians[~is_subject]), splatter.backend)
        self._renders: dict[int, Tensor] = {}

    def render_window(self, index: int) -> None:
        """Render a view's disparity and clean plate at the resolution of the fit, unless that is already done."""
        if index not in self._renders:
            camera = self.windows[index].camera.to_device(self._splatter.backend.device)
            colour, disparity, alpha = self._splatter.render_coarse(camera)
            colour = self._surroundings.render_coarse(camera).colour if self._surroundings else torch.ones_like(colour)
            self._renders[index] = torch.cat([colour, (disparity * (alpha > 0.5)).clamp(min=1e-3)], 1).cpu()

    def load_photo(self, index: int, max_pixel_count: int) -> SubjectPhoto:
        """`render_window` must have been called. This uses no device, so it may run on any thread."""
        window, views = self.windows[index], self._splatter.scene.views
        camera = window.camera.scale_resolution(window.camera.compute_downscale_factor(max_pixel_count))
        render = resize_images(self._renders[index], camera.size)[0]
        is_usable = torch.ones_like(render[3], dtype=torch.bool)
        if views.mattes:
            is_usable = window.read_image(views.mattes[index][..., 1:], camera.size)[0] > 0.99
        image = window.read_image(views.photos[index], camera.size) / self._gains[index]
        mask = window.read_image(self._masks[index][..., None], camera.size)[0] if index in self._masks else None
        return SubjectPhoto(camera, image, render[:3], render[3], is_usable, mask)

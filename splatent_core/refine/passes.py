"""Auxiliary render passes: hole mask, depth, confidence, normals and alpha."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..cameras import Cameras
from ..errors import SplatentError
from ..frames import FrameBatch
from ..ops.images import resize_images
from ..ops.tensors import get_constant
from ..splat import Splatter
from ..surfaces import compute_norms
from .normals import MAX_NORMAL_PIXEL_COUNT, estimate_normals

PASS_NAMES = ("holes", "depth", "confidence", "normals", "alpha")
FILL_MODES = ("smooth", "grey")
DEPTH_RANGES = ("whole path", "each frame")
_RANGE_FRAME_COUNT, _RANGE_PIXEL_COUNT = 48, 6_000


@dataclass(frozen=True)
class PassSettings:
    fill: str = FILL_MODES[0]
    """How holes in the image are filled: one of FILL_MODES."""
    depth_range: str = DEPTH_RANGES[0]
    near: float = 0
    far: float = 0
    """The depths that map to white and black, in units of the median scene depth. For 0, `depth_range` applies."""

    def __post_init__(self) -> None:
        if self.fill not in FILL_MODES or self.depth_range not in DEPTH_RANGES:
            raise SplatentError(
                f"`fill` must be one of {FILL_MODES} and `depth_range` one of {DEPTH_RANGES}, "
                f"but they are {self.fill!r} and {self.depth_range!r}."
            )
        if min(self.near, self.far) < 0 or 0 < self.far <= self.near:
            raise SplatentError(
                f"`far` must exceed `near` and neither may be negative, but they are {self.far} and {self.near}."
            )

    def fill_holes(self, batch: FrameBatch) -> Tensor:
        """Return the batch's (F, 3, H, W) images, with holes filled according to `fill`."""
        return batch.image if self.fill == "smooth" else batch.image.masked_fill(batch.holes[:, None] > 0, 0.5)


class PassRenderer:
    """Computes the auxiliary passes for the frames of one camera path."""

    def __init__(self, splatter: Splatter, cameras: Cameras, settings: PassSettings) -> None:
        """`cameras` are in the local space."""
        self._splatter, self._cameras, self._settings = splatter, cameras, settings

    def compute_pass(self, name: str, batch: FrameBatch, indices: list[int]) -> Tensor:
        """Return the pass `name` as (F, 1 or 3, H, W) in 0..1, for a batch of the consecutive cameras at `indices`."""
        holes, size = batch.holes[:, None], self._cameras.sizes[indices[0]]
        if name == "holes":
            return holes
        if name == "confidence":
            return resize_images(batch.confidence[:, None], size).clamp(0, 1) * (1 - holes)
        if name == "alpha":
            return torch.ones_like(holes) if batch.alpha is None else batch.alpha[:, None]
        if name == "normals":
            return self._compute_normals(batch, self._cameras[indices])
        far, near = self._disparity_limits[indices[0] : indices[-1] + 1].T[..., None, None, None]
        disparity = self._splatter.backend.snap_to_edges(batch.disparity[:, None], batch.image)
        return disparity.sub_(far).div_((near - far).clamp(min=1e-6)).clamp_(0, 1)

    def _compute_normals(self, batch: FrameBatch, cameras: Cameras) -> Tensor:
        """Return camera-space normals as ControlNet expects: red is right, green is up, blue faces the camera."""
        scale = min(self._splatter.scene.render_scale, cameras.compute_downscale_factor(MAX_NORMAL_PIXEL_COUNT))
        coarse_cameras = cameras.scale_resolution(scale)
        normals = estimate_normals(coarse_cameras, resize_images(batch.disparity[:, None], coarse_cameras.size))
        normals = resize_images(normals * get_constant((-1, 1, 1), normals)[:, None, None], cameras.size)
        return normals.div_(2 * compute_norms(normals).clamp(min=1e-12)).add_(0.5)

    @cached_property
    def _disparity_limits(self) -> Tensor:
        """(N, 2): each frame's disparities that map to black and white.

        They are the 1st and 99th percentiles of a sample of frames, interpolated along the path to avoid flicker.
        """
        cameras, settings, splatter = self._cameras, self._settings, self._splatter
        sampled_cameras = cameras[
            torch.linspace(0, len(cameras) - 1, _RANGE_FRAME_COUNT).round().long().unique().tolist()
        ]
        batch_limits = []
        for batch_indices in splatter.split_batches(sampled_cameras):
            render = splatter.render_coarse(
                sampled_cameras[batch_indices],
                sampled_cameras[batch_indices].compute_downscale_factor(_RANGE_PIXEL_COUNT),
            )
            disparity = splatter.mask_background_disparity(render.disparity, render.alpha).flatten(1)
            sorted_disparity, outlier_count = disparity.sort(1).values, disparity.shape[1] // 100
            batch_limits.append(
                torch.stack([sorted_disparity[:, outlier_count], sorted_disparity[:, -1 - outlier_count]])
            )
        limits = torch.cat(batch_limits, 1)
        if settings.depth_range == "whole path":
            limits = torch.stack([limits[0].min(), limits[1].max()])[:, None]
        limits = torch.nn.functional.interpolate(limits[None], len(cameras), mode="linear", align_corners=True)[0].T
        for column, depth in enumerate((settings.far, settings.near)):
            if depth:
                limits[:, column].fill_(1 / depth)
        return limits

"""A fitted scene: the Gaussians and input views needed to render and refine from any camera."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from .cameras import Cameras, LocalSpace
from .corrections import Corrections
from .errors import SplatentError
from .gaussians import Gaussians
from .ops.images import to_float
from .vae import create_probe_image
from .views import Encoding, Views

NOT_ENCODED_MESSAGE = (
    "This scene has no latents. Connect Encode Latents between Load Views and Fit Latent Gaussians, "
    "or run `splatent fit` with a VAE."
)
TRANSPARENT = (1.0, 1.0, 1.0, 0.0)
"""A background for which IMAGEs have an alpha channel. Where there can be none, as in a LATENT, it is white."""
MAX_HINT_COUNT = 8
"""A subject is selected from at most this many masks."""
_COLOUR_FIT_VIEW_COUNT = 8


@dataclass(frozen=True, eq=False)
class Plane:
    origin: Tensor
    normal: Tensor
    """(3,) unit vector towards what rests on the plane."""
    noise: float = 0.0
    """The standard deviation of the heights of the points that the plane was fitted to."""

    def compute_heights(self, points: Tensor) -> Tensor:
        return (points - self.origin) @ self.normal


@dataclass(frozen=True, eq=False)
class CropBox:
    transform: Tensor
    """(3, 4) affine map from the scene's local space to coordinates in which the box spans -1..1 on each axis."""
    is_inverted: bool = False
    """Whether the inside is removed. Otherwise the outside is."""

    def find_kept_points(self, points: Tensor) -> Tensor:
        """Return the (P,) bool mask of the (P, 3) local-space `points` that the crop keeps, on their device."""
        linear, translation = self.transform.to(points).split([3, 1], 1)
        return ((linear @ points.T + translation).abs().amax(0) <= 1) != self.is_inverted


@dataclass(frozen=True, eq=False)
class SubjectMasks:
    cameras: Cameras
    """In world space, with the sizes of `images`."""
    images: tuple[Tensor, ...]
    """One (H, W) uint8 mask per camera, 255 on the subject."""


@dataclass(frozen=True, eq=False)
class Scene:
    views: Views
    space: LocalSpace
    gaussians: Gaussians
    """In the local coordinates of `space`, on the CPU."""
    render_scale: float
    """The resolution of the fit relative to the photos. The Gaussians render correctly at this scale."""
    corrections: Corrections
    """The exposure and pose correction of each view."""
    latent_features: Tensor | None = None
    """(N, C) unscaled latent per Gaussian, minus `background_latent`. Set if and only if the views are encoded."""
    extra_corrections: Corrections | None = None
    """The correction of each view in `views.extra_views`."""
    subject: Tensor | None = None
    """(P, 3) points sampled from the subject, in `space`, if the user has selected one."""
    background: tuple[float, ...] | None = None
    """TRANSPARENT or an RGB colour in 0..1, for a subject or a box that was isolated from its surroundings."""
    has_photos: bool = True
    """False if the views are only renders of the Gaussians, which add no detail as references."""
    subject_length: float = 0.0
    """The longest side of the subject's upright bounding box in metres, or 0 if it is unknown."""
    crop_boxes: tuple[CropBox, ...] = ()
    """The crops that have been applied to `gaussians` and to the mattes."""
    subject_masks: SubjectMasks | None = None
    """The masks that selected `subject`, until it is isolated."""
    ground: Plane | None = None
    """What an isolated subject rests on, in `space`."""
    shadow_opacity: float = 0.0
    """Of the contact shadow on `ground`, in 0..1."""

    def find_uncropped_points(self, points: Tensor) -> Tensor:
        """Return the (P,) bool mask of the (P, 3) local-space `points` that every crop keeps, on their device."""
        is_kept = torch.ones_like(points[:, 0], dtype=torch.bool)
        for box in self.crop_boxes:
            is_kept &= box.find_kept_points(points)
        return is_kept

    @property
    def is_isolated_object(self) -> bool:
        """Whether the scene is an object in empty space: an isolated subject, or photos with transparency."""
        return self.background is not None or self.views.has_transparent_background

    @property
    def is_subject_alone(self) -> bool:
        """Whether the scene is an isolated object with no floor. What a crop has kept may still have one."""
        has_kept_box = any(not box.is_inverted for box in self.crop_boxes)
        return self.ground is not None or (self.is_isolated_object and not has_kept_box)

    def merge_extra_views(self) -> Scene:
        """Return the scene with `views.extra_views` appended to its views. If there are any, latents are dropped."""
        if self.views.extra_views is None or self.extra_corrections is None:
            return self
        views, corrections = self.views.merge_extra_views(), self.corrections + self.extra_corrections
        return replace(self, views=views, corrections=corrections, latent_features=None, extra_corrections=None)

    @property
    def encoding(self) -> Encoding:
        if self.views.encoding is None:
            raise SplatentError(NOT_ENCODED_MESSAGE)
        return self.views.encoding

    @cached_property
    def background_latent(self) -> Tensor:
        """(C, 1, 1) latent of pixels that no Gaussian covers: the mean over the views' transparent pixels, or 0."""
        encoding, total, count = self.encoding, torch.zeros(self.encoding.vae.channels), 1e-6
        for index, latent in enumerate(encoding.latents if self.views.has_transparent_background else ()):
            is_background = self.views.get_matte(index, latent.device, 1 / encoding.vae.ratio)[0] < 0.01
            total, count = total + latent[:, is_background].sum(1), count + int(is_background.sum())
        return (total / count)[:, None, None]

    @cached_property
    def backdrop_latent(self) -> Tensor:
        """(C, 1, 1) latent that frames show in place of `background_latent`: that of any `background` colour."""
        if self.background is None:
            return self.background_latent
        latent = self.estimate_colour_latent(self.background)
        if self.views.has_transparent_background:
            latent += self.background_latent - self.estimate_colour_latent((1, 1, 1))
        return latent

    def estimate_colour_latent(self, colour: tuple[float, ...]) -> Tensor:
        """Return the approximate (C, 1, 1) latent of a uniform `colour`, without a VAE.

        Latents are close to affine in their pixels' mean colour. That map is fitted to the VAE's probe and a few views.
        """
        encoding, step = self.encoding, len(self.views) // _COLOUR_FIT_VIEW_COUNT + 1
        samples = [(create_probe_image(), encoding.vae.probe, torch.ones(1))]
        for index in range(0, len(self.views), step):
            photo, latent = to_float(self.views.photos[index]), encoding.latents[index]
            alpha, validity = self.views.get_matte(index, latent.device, (latent.shape[2], latent.shape[1]))
            is_exact = ((alpha - 0.5).abs() > 0.49) & (validity > 0.99)  # A cut-out's outline has estimated latents.
            samples.append((photo, latent, is_exact.flatten()))
        gram, moments = 1e-6 * torch.eye(4), torch.zeros(4, encoding.vae.channels)
        for image, latent, weights in samples:
            inputs = F.pad(F.avg_pool2d(image, encoding.vae.ratio).flatten(1) - 0.5, (0, 0, 0, 1), value=1.0)
            gram += (inputs * weights) @ inputs.T / inputs.shape[1]
            moments += (inputs * weights) @ latent.flatten(1).T / inputs.shape[1]
        return (torch.tensor([*(level - 0.5 for level in colour[:3]), 1]) @ torch.linalg.solve(gram, moments))[
            :, None, None
        ]

    def crop_to_latent_grid(self, cameras: Cameras) -> Cameras:
        """Crop the cameras to whole latent pixels if the scene is encoded. Otherwise return them unchanged."""
        return cameras.crop_to_multiple(self.views.encoding.vae.ratio) if self.views.encoding else cameras

"""Posed photos: the output of every capture reader and the input of every fit."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .cameras import Cameras, Size
from .ops.images import crop_centre, resize_images, to_float
from .progress import Progress, ignore_progress, track_progress
from .redaction import redact_photo, redact_points
from .vae import Vae, VaeFingerprint

DEFAULT_MAX_SIDE = 960
MIN_SIDE = 32
ADDED_VIEW_PREFIX = "added/"
"""The name prefix of views that an edit added to the captured ones."""


@dataclass(frozen=True, eq=False)
class Encoding:
    """The latents of a set of views, and the fingerprint of the VAE that encoded them."""

    vae: VaeFingerprint
    latents: tuple[Tensor, ...]
    """One unscaled (C, h, w) latent per view."""


@dataclass(frozen=True, eq=False)
class Audio:
    waveform: Tensor
    """(channels, samples) float32 in -1..1."""
    sample_rate: int


@dataclass(frozen=True, eq=False)
class Timeline:
    """The cameras of the F registered frames of a video. Each camera's name is its frame number."""

    cameras: Cameras
    seconds: Tensor
    """(F,) float64 timestamps. Frames of a ComfyUI IMAGE batch are one second apart."""
    frame_count: int = 0
    """The length of the whole video, including unregistered frames, or 0 if unknown."""
    audio: Audio | None = None
    """The video's audio, whose first sample is at 0 `seconds`. It is not saved."""


@dataclass(frozen=True, eq=False)
class Views:
    cameras: Cameras
    photos: tuple[Tensor, ...]
    """One undistorted (H, W, 3) uint8 image per camera."""
    points: Tensor
    """(P, 3) float64 point cloud in world space. P may be 0."""
    point_colours: Tensor
    """(P, 3) uint8 RGB."""
    max_side: int = DEFAULT_MAX_SIDE
    """The size limit in pixels that the photos were loaded with. Target cameras are loaded with the same limit."""
    encoding: Encoding | None = None
    mattes: tuple[Tensor, ...] | None = None
    """One (H, W, 2) uint8 per photo: alpha (0 is empty space, shown white) and validity (0 is masked out)."""
    extra_views: Views | None = None
    """Additional video frames that are not encoded. They are references, and the fit uses those that it needs."""
    timeline: Timeline | None = None
    point_view_indices: Tensor | None = None
    """(P,) index of the view whose depth map produced each point, if depth maps did. It is not saved."""

    def __len__(self) -> int:
        return len(self.cameras)

    @property
    def captured_indices(self) -> list[int]:
        """The indices of the views that no edit added, or all indices if edits added every view."""
        indices = [index for index, name in enumerate(self.cameras.names) if not name.startswith(ADDED_VIEW_PREFIX)]
        return indices or list(range(len(self)))

    @property
    def captured_cameras(self) -> Cameras:
        """The cameras of the captured views, without those that an edit added."""
        return self.cameras[self.captured_indices]

    def select_views(self, indices: Sequence[int]) -> Views:
        """Return the views at `indices`. `extra_views` is dropped, because it would leak held-out views."""
        encoding = self.encoding and replace(self.encoding, latents=tuple(self.encoding.latents[i] for i in indices))
        photos = tuple(self.photos[i] for i in indices)
        mattes = self.mattes and tuple(self.mattes[i] for i in indices)
        selected = replace(self, cameras=self.cameras[indices], photos=photos, encoding=encoding, mattes=mattes)
        return replace(selected, extra_views=None, point_view_indices=None)

    def merge_extra_views(self) -> Views:
        """Return these views with `extra_views` appended. If there are any, latents are dropped."""
        if self.extra_views is None:
            return self
        parts, mattes = (self, self.extra_views), None
        if any(part.mattes for part in parts):
            mattes = tuple(matte for part in parts for matte in part.mattes or map(create_opaque_matte, part.photos))
        cameras, photos = Cameras.concatenate([part.cameras for part in parts]), self.photos + self.extra_views.photos
        return replace(self, cameras=cameras, photos=photos, mattes=mattes, encoding=None, extra_views=None)

    @cached_property
    def has_transparent_background(self) -> bool:
        """Whether any photo has alpha below one half, so that the views show an object in empty space."""
        return any(matte[..., 0].min() < 128 for matte in self.mattes or ())

    def get_image(self, index: int, device: torch.device, resolution: float | Size = 1.0) -> Tensor:
        """Return a photo as (3, H, W) in 0..1. `resolution` is a (width, height) or a scale factor."""
        return _resize_to_float(self.photos[index], self._resolve_size(index, resolution), device)

    def get_matte(self, index: int, device: torch.device, resolution: float | Size = 1.0) -> Tensor:
        """Return (2, H, W) alpha and validity in 0..1. `resolution` is a (width, height) or a scale factor."""
        size = self._resolve_size(index, resolution)
        if self.mattes is None:
            return torch.ones(2, *size[::-1], device=device)
        return _resize_to_float(self.mattes[index], size, device)

    def _resolve_size(self, index: int, resolution: float | Size) -> Size:
        return resolution if isinstance(resolution, tuple) else self.cameras[index].scale_resolution(resolution).size

    def crop_to_multiple(self, multiple: int) -> Views:
        cameras = self.cameras.crop_to_multiple(multiple)
        if cameras.sizes == self.cameras.sizes:
            return self

        def crop_images(images: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(
                crop_centre(image.permute(2, 0, 1), size).permute(1, 2, 0).contiguous()
                for image, size in zip(images, cameras.sizes, strict=True)
            )

        mattes = self.mattes and crop_images(self.mattes)
        return replace(self, cameras=cameras, photos=crop_images(self.photos), encoding=None, mattes=mattes)

    def encode_latents(
        self, vae: Vae, progress: Progress = ignore_progress, cached_latents: Mapping[Tensor, Tensor] | None = None
    ) -> Views:
        """Return these views with latents, after cropping to whole latent pixels and inpainting masked pixels.

        `cached_latents` maps photos, by tensor identity, to their latents from this VAE.
        """
        views, cache = redact_views(replace(self, encoding=None).crop_to_multiple(vae.ratio)), cached_latents or {}
        latents = tuple(
            cache[photo] if photo in cache else vae.encode(to_float(photo)[None])[0]
            for photo in track_progress(views.photos, progress)
        )
        return replace(views, encoding=Encoding(VaeFingerprint.from_vae(vae), latents))


def create_opaque_matte(photo: Tensor) -> Tensor:
    """Return the (H, W, 2) matte of a photo that has no transparent or masked pixel."""
    return photo.new_full((*photo.shape[:2], 2), 255)


def redact_views(views: Views) -> Views:
    """Remove masked pixels, and all data derived from them. An unchanged photo keeps its tensor identity.

    Masked pixels are inpainted from their surroundings. Latents are dropped if any photo changes, because they encode
    the masked pixels.
    """
    views = replace(views, extra_views=views.extra_views and redact_views(views.extra_views))
    hidden_masks = [matte[..., 1] < 255 for matte in views.mattes or ()]
    if not any(mask.any() for mask in hidden_masks):
        return views
    photos = tuple(map(redact_photo, views.photos, hidden_masks))
    is_unchanged = all(map(operator.is_, photos, views.photos))
    is_kept, colours = redact_points(views.points, views.point_colours, views.cameras, photos, hidden_masks)
    return replace(
        views,
        photos=photos,
        encoding=views.encoding if is_unchanged else None,
        points=views.points[is_kept],
        point_colours=colours[is_kept],
        point_view_indices=None if views.point_view_indices is None else views.point_view_indices[is_kept],
    )


def _resize_to_float(image: Tensor, size: Size, device: torch.device) -> Tensor:
    """Resize (H, W, C) uint8 to (C, h, w) in 0..1 on `device`.

    Resizing precedes the conversion: uint8 resizes ten times as fast as float, and less is copied to the GPU.
    """
    return to_float(resize_images(image.permute(2, 0, 1)[None], size)[0].permute(1, 2, 0).to(device))

"""Matches frames to their cameras, and appends them to a scene as input views."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..cameras import Cameras
from ..corrections import Corrections
from ..errors import SplatentError
from ..scene import Scene
from ..views import ADDED_VIEW_PREFIX, Views

_VAE_RATIOS = (8, 16, 32, 64)


def match_cameras_to_frames(
    cameras: Cameras, frame_count: int, size: tuple[int, int], multiple: int, source_label: str
) -> Cameras:
    """Return `cameras` adjusted to frames of `size` (width, height).

    The frames may have been centre-cropped to a multiple of `multiple` or of a common VAE ratio, and then resized.
    `source_label` names the origin of the cameras in error messages.
    """
    if frame_count != len(cameras):
        raise SplatentError(
            f"There are {frame_count} frames, but {source_label} has {len(cameras)} cameras. Each needs one."
        )
    crops = [cameras.crop_to_multiple(ratio) for ratio in (1, multiple, *_VAE_RATIOS) if ratio <= min(cameras.size)]
    cropped = min(crops, key=lambda crop: (crop.size != size, abs(crop.size[0] / crop.size[1] - size[0] / size[1])))
    if abs(size[0] * cropped.size[1] / (size[1] * cropped.size[0]) - 1) > 0.03:
        shapes = f"{size[0]}×{size[1]} px, which is not the aspect ratio of the {cameras.size[0]}×{cameras.size[1]} px"
        raise SplatentError(f"The frames are {shapes} cameras of {source_label}.")
    return cropped.resize_to([size] * frame_count)


def append_views(
    scene: Scene, cameras: Cameras, photos: Sequence[Tensor], latents: Sequence[Tensor], corrections: Corrections
) -> Scene:
    """Return the scene with (H, W, 3) uint8 `photos` appended as views, under generated names.

    `latents` are ignored unless the scene's views are encoded. The Gaussians are unchanged.
    """
    old_views = scene.views
    names = tuple(f"{ADDED_VIEW_PREFIX}{len(old_views) + index:05d}.png" for index in range(len(cameras)))
    views = replace(
        old_views,
        cameras=Cameras.concatenate([old_views.cameras, replace(cameras, names=names)]),
        photos=(*old_views.photos, *photos),
        encoding=old_views.encoding and replace(old_views.encoding, latents=(*old_views.encoding.latents, *latents)),
        mattes=old_views.mattes and (*old_views.mattes, *(_estimate_matte(old_views, photo) for photo in photos)),
    )
    return replace(scene, views=views, corrections=scene.corrections + corrections)


def _estimate_matte(views: Views, photo: Tensor) -> Tensor:
    """Return an (H, W, 2) uint8 matte of opacity and validity. In a cut-out scene, white pixels are transparent."""
    is_opaque = (photo.amin(2) < 245) | (not views.has_transparent_background)
    return 255 * torch.stack([is_opaque, torch.ones_like(is_opaque)], 2).byte()

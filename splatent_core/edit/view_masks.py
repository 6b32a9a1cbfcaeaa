"""Applies a user's masks to views, and carries them to a video's extra views."""

import logging
from bisect import bisect
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import ConvexHull
from torch import Tensor

from ..errors import SplatentError
from ..fit.masking import hide_pixels
from ..ops.images import resize_images
from ..surfaces import dilate_images
from ..views import Views

MASK_MODES = ("ignore", "keep")
_SWEEP_SIDE, _SWEEP_MARGIN = 128, 4
"""Masks are carried at this width and height, with this margin in those pixels."""
_MAX_OBJECT_FRACTION = 0.4
"""A larger region of a mask is a background. It is not swept, because its convex hull would hide the whole frame."""


def mask_views(views: Views, masks: Tensor, mode: str = "ignore") -> Views:
    """Return `views` with the pixels inside ("ignore") or outside ("keep") the (N, H, W) `masks` marked as unusable.

    N is 1, the number of views, or the number of frames of the source video. Masks are in 0..1, and are stretched to
    each photo. Latents are dropped, because they encode the masked pixels.
    """
    if mode not in MASK_MODES:
        raise SplatentError(f"Unknown mode {mode!r}. Expected one of: {', '.join(MASK_MODES)}.")
    hidden_masks = list((masks.cpu() > 0.5) == (mode == "ignore"))
    names = views.merge_extra_views().cameras.names
    if len(masks) == 1:
        hidden_masks *= len(names)
    elif len(masks) == len(views):
        views, extra_masks = _carry_to_extra_views(views, hidden_masks)
        hidden_masks += extra_masks
    else:
        hidden_masks = [hidden_masks[number] for number in _get_frame_numbers(views, names, len(masks))]
    if all(mask.all() for mask in hidden_masks[: len(views)]):
        raise SplatentError(f"With `mode` {mode}, the mask leaves nothing of the photos. Check the mask and `mode`.")
    masked_views = hide_pixels(views, dict(enumerate(hidden_masks)))
    if views.encoding is None or masked_views.mattes is views.mattes:
        return masked_views
    message = "Splatent: the latents encode masked pixels, and are removed. Put Encode Latents after Mask Views."
    logging.getLogger("splatent").warning(message)
    return replace(masked_views, encoding=None)


def _get_frame_numbers(views: Views, names: tuple[str, ...], mask_count: int) -> list[int]:
    """Return the video frame number of each of `names`. Raises unless there is one mask for each frame."""
    paths = list(map(PurePosixPath, names))
    is_single_clip = all(path.stem.isdecimal() and not path.parent.name for path in paths)
    frame_count = views.timeline.frame_count if views.timeline and is_single_clip else 0
    if mask_count == frame_count and max(numbers := [int(path.stem) for path in paths]) < frame_count:
        return numbers
    alternative = f", or one for each of the video's {frame_count} frames" if frame_count else ""
    raise SplatentError(f"There are {mask_count} masks for {len(views)} views. Give one, one for each{alternative}.")


def _carry_to_extra_views(views: Views, hidden_masks: list[Tensor]) -> tuple[Views, list[Tensor]]:
    """Return `views`, and a mask for each remaining extra view, from the views before and after it in the video.

    An extra view is removed if only one of those two has a mask, because the object's position is then unknown.
    """
    if views.extra_views is None:
        return views, []
    order = sorted(range(len(views)), key=views.cameras.names.__getitem__)
    sorted_names, size = [views.cameras.names[index] for index in order], (_SWEEP_SIDE, _SWEEP_SIDE)
    small_masks = [resize_images(hidden_masks[index][None, None].float(), size)[0, 0] > 0 for index in order]
    empty_mask = torch.zeros(size, dtype=torch.bool)
    swept_masks = list(map(_sweep_masks, [empty_mask, *small_masks], [*small_masks, empty_mask]))
    extra_masks = [swept_masks[bisect(sorted_names, name)] for name in views.extra_views.cameras.names]
    indices = [index for index, mask in enumerate(extra_masks) if not mask.all()]
    extra_views = views.extra_views.select_views(indices) if indices else None
    return replace(views, extra_views=extra_views), [extra_masks[index] for index in indices]


def _sweep_masks(first: Tensor, second: Tensor) -> Tensor:
    """Return the pixels that the regions of two (h, w) bool masks cover on their way from one to the other."""
    if first.any() != second.any():
        return torch.ones_like(first)
    image = Image.fromarray((first | second).numpy())
    regions = _list_region_corners(first), _list_region_corners(second)
    for sources, targets in (regions, regions[::-1]):
        for source in sources if targets else ():
            distances = [np.linalg.norm(target.mean(0) - source.mean(0)) for target in targets]
            corners = np.concatenate([source, targets[np.argmin(distances)]])
            ImageDraw.Draw(image).polygon(corners[ConvexHull(corners).vertices].ravel().tolist(), 1)
    return dilate_images(torch.from_numpy(np.array(image)).float()[None], _SWEEP_MARGIN)[0] > 0


def _list_region_corners(mask: Tensor) -> list[np.ndarray]:
    """Return the (P, 2) x and y of the convex hull of each connected region that is not a background."""
    labels, count = ndimage.label(mask.numpy())
    hulls = []
    for label in range(1, count + 1):
        pixels = np.argwhere(labels == label)[:, ::-1]
        if len(pixels) < _MAX_OBJECT_FRACTION * labels.size:
            corners = (pixels[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]).reshape(-1, 2)
            hulls.append(corners[ConvexHull(corners).vertices])
    return hulls

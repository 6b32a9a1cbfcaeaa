"""Removes masked pixels from photos, and the colours derived from them from point clouds.

A pixel is hidden if the validity channel of its matte is below 255, and usable otherwise. Every replacement value
depends only on usable pixels, so redaction is idempotent.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .cameras import Cameras
from .ops.images import fill_holes, to_float, to_uint8

_FILL_TOLERANCE = 1
"""The difference in 8-bit levels that rounding may cause when two machines inpaint the same photo."""


def redact_photo(photo: Tensor, is_hidden: Tensor) -> Tensor:
    """Inpaint an (H, W, 3) uint8 photo under an (H, W) mask. If nothing changes, return the same tensor."""
    if not is_hidden.any():
        return photo
    weight = (~is_hidden).float()[None, None]
    redacted = to_uint8(fill_holes(to_float(photo) * weight, weight)[0])
    return photo if (redacted.short() - photo).abs().max() <= _FILL_TOLERANCE else redacted


def redact_points(
    points: Tensor, colours: Tensor, cameras: Cameras, photos: Sequence[Tensor], hidden_masks: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return a (P,) mask of the (P, 3) world points to keep, and their redacted (P, 3) uint8 colours.

    A point that projects onto more hidden than usable pixels lies on the masked object. Any other point that projects
    onto a hidden pixel may have that pixel's colour, so it gets the mean of its usable pixels. Occlusion is ignored.
    """
    hidden_counts, usable_counts = torch.zeros(2, len(points))
    sums = torch.zeros(len(points), 3)
    for camera, photo, mask in zip(cameras, photos, hidden_masks, strict=True):
        projected, is_inside = camera.project_points(points)
        indices = is_inside.nonzero()[:, 0]
        columns, rows = projected[:2, indices].long()
        is_usable = ~mask[rows, columns]
        hidden_counts[indices] += ~is_usable
        usable_counts[indices] += is_usable
        sums[indices] += photo[rows, columns] * is_usable[:, None]
    mean_colours = (sums / usable_counts.clamp(min=1)[:, None]).round().byte()
    return hidden_counts <= usable_counts, torch.where(hidden_counts[:, None] > 0, mean_colours, colours)

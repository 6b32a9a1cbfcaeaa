"""The part of a photo that shows the subject."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...cameras import Cameras
from ...ops.images import resize_images, to_float

_MARGIN, _MIN_SIDE = 0.08, 16
"""The margin is a fraction of the longer side of the subject's bounding rectangle."""


@dataclass(frozen=True, eq=False)
class Window:
    rows: slice
    columns: slice
    camera: Cameras
    """Sees exactly the window, at the photo's resolution."""

    @classmethod
    def from_points(cls, camera: Cameras, points: Tensor, mask: Tensor | None = None) -> Window:
        """Return the window around (P, 3) `points` and any (H, W) `mask` that is not empty.

        It is the whole photo if a point is behind the camera.
        """
        projected, size = camera.project_points(points)[0], torch.tensor(camera.size)
        low, high = projected[:2].aminmax(dim=1) if projected[2].min() > 0 else (0.0 * size, 1.0 * size)
        if mask is not None and mask.any():
            columns, rows = (mask.amax(axis).nonzero()[:, 0] for axis in (0, 1))
            low, high = (
                low.minimum(torch.stack([columns[0], rows[0]])),
                high.maximum(torch.stack([columns[-1], rows[-1]])),
            )
        margin = _MARGIN * (high.minimum(size) - low.clamp(min=0)).max().clamp(min=0) + 4
        low = (low - margin).minimum(size - _MIN_SIDE).clamp(min=0).long()
        high = (high + margin).maximum(low + _MIN_SIDE).minimum(size).long()
        (left, top), (right, bottom), K = low.tolist(), high.tolist(), camera.K.clone()
        K[0, :2, 2] -= low
        return cls(slice(top, bottom), slice(left, right), replace(camera, K=K, sizes=((right - left, bottom - top),)))

    def read_image(self, pixels: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """Return the window of (H, W, C) uint8 `pixels` as (C, h, w) in 0..1, resized to `size` if it is given."""
        return resize_images(to_float(pixels[self.rows, self.columns])[None], size or self.camera.size)[0]

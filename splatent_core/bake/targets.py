"""The photos that a bake trains on."""

from dataclasses import replace

import torch
from torch import Tensor

from ..cameras import Cameras
from ..fit.loop import Batch
from ..ops.tensors import select_rows
from ..splat import Splatter
from ..views import Views

_MARGIN_RATIO, _SIZE_MULTIPLE = 0.1, 16
"""A window is larger than the object by this fraction on each side, and its size is rounded up to this multiple."""


class BakeTargets:
    """A scene's photos and mattes as uint8 on the device, with their fitted cameras and exposure gains.

    The photos of an object in empty space are cropped to a window around it, so that no step renders only background.
    """

    def __init__(self, splatter: Splatter) -> None:
        views, device, cameras = splatter.scene.views, splatter.backend.device, splatter.input_cameras
        windows = [(0, 0, *size) for size in cameras.sizes]
        if views.has_transparent_background:
            windows = _find_object_windows(views)
        self.cameras: Cameras = _crop_cameras(cameras, windows)
        """In local space, with pose corrections."""
        self._gains = splatter.input_gains

        def crop_images(images: tuple[Tensor, ...]) -> list[Tensor]:
            return [
                image[top : top + height, left : left + width].permute(2, 0, 1).contiguous().to(device)
                for image, (left, top, width, height) in zip(images, windows, strict=True)
            ]

        self._images = {"photos": crop_images(views.photos)}
        if views.mattes:
            self._images["mattes"] = crop_images(views.mattes)

    def fetch_batch(self, indices: list[int]) -> Batch:
        """Return (V, 3, H, W) `photos`, (V, 3, 1, 1) `gains` and, if the views have them, (V, 2, H, W) `mattes`."""
        batch = {name: select_rows(images, indices) for name, images in self._images.items()}
        return batch | {"gains": select_rows(self._gains, indices)}


type _Window = tuple[int, int, int, int]
"""Left, top, width and height, in pixels."""


def _find_object_windows(views: Views) -> list[_Window]:
    """Return a window around the object in each photo. Photos of one size share a window size, and so a CUDA graph."""
    bounds = torch.stack([_find_object_bounds(matte) for matte in views.mattes or ()])
    extent = (bounds[:, 1] - bounds[:, 0]).amax(0) * (1 + 2 * _MARGIN_RATIO)
    photo_sizes = torch.tensor(views.cameras.sizes)
    sizes = ((extent / _SIZE_MULTIPLE).long() + 1).mul(_SIZE_MULTIPLE).minimum(photo_sizes)
    corners = ((bounds.sum(1) - sizes) // 2).clamp(min=0).minimum(photo_sizes - sizes)
    return [(left, top, width, height) for left, top, width, height in torch.cat([corners, sizes], 1).tolist()]


def _find_object_bounds(matte: Tensor) -> Tensor:
    """Return (2, 2): the first and the last x and y at which alpha is above 0, or zeros if there is none."""
    is_object = matte[..., 0] > 0
    columns, rows = (is_object.any(dim).nonzero()[:, 0] for dim in (0, 1))
    return torch.stack([columns[[0, -1]], rows[[0, -1]]], 1) if len(rows) else torch.zeros(2, 2, dtype=torch.long)


def _crop_cameras(cameras: Cameras, windows: list[_Window]) -> Cameras:
    K = cameras.K.clone()
    K[:, :2, 2] -= K.new_tensor([window[:2] for window in windows])
    return replace(cameras, sizes=tuple(window[2:] for window in windows), K=K)

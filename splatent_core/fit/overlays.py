"""Finds burnt-in timestamps and logos: detail that stays on the same pixels, and that no 3D scene explains."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ..cameras import sample_diverse_views
from ..ops.images import apply_box_blur, resize_images
from ..splat import Splatter

_PIXEL_COUNT, _VIEW_COUNT, _MIN_VIEW_COUNT = 60_000, 12, 6
_MIN_GRADIENT, _MIN_STATIC_FRACTION = 0.05, 0.7
"""A pixel is static if this fraction of the views have about its median gradient, and that is at least this strong."""
_MIN_CORNER_RATIO, _CORNER_WINDOW, _MIN_CORNER_COUNT = 0.4, 7, 30
"""An overlay has this many static pixels whose windows have gradients in all directions, unlike a horizon or a rim."""
_MAX_EXPLAINED_FRACTION = 0.5
"""Detail is part of the scene, as on the axis of an orbit, if nearly all renders reproduce more of it than this."""
_MARGIN, _LINE_MARGIN = 3, 14
"""In pixels: above and below, and to each side, where the changing digits of a timestamp may be."""


def find_overlays(splatter: Splatter) -> dict[int, Tensor]:
    """Return one (h, w) bool mask of the overlays for each input view of the most common size, or none."""
    views, device = splatter.scene.views, splatter.backend.device
    photo_size = views.cameras.most_common_size
    indices = [index for index, size in enumerate(views.cameras.sizes) if size == photo_size]
    if len(indices) < _MIN_VIEW_COUNT:
        return {}
    samples = [indices[position] for position in sample_diverse_views(views.cameras[indices], _VIEW_COUNT)]
    cameras = splatter.input_cameras[samples]
    size = cameras.scale_resolution(cameras.compute_downscale_factor(_PIXEL_COUNT)).size
    gradients = _compute_gradients(torch.stack([views.get_image(index, device, size) for index in samples]))
    gradients *= torch.stack([views.get_matte(index, device, size).amin(0, True) for index in samples]).cpu() > 0.99
    static_gradient = _find_static_gradient(gradients)
    is_corner = _find_corners(static_gradient).numpy()
    labels = ndimage.label(ndimage.maximum_filter(is_corner, (2 * _MARGIN + 1, 2 * _LINE_MARGIN + 1)))[0]
    boxes = [box for box in ndimage.find_objects(labels) if is_corner[box].sum() >= _MIN_CORNER_COUNT]
    if not boxes:
        return {}
    renders = torch.cat([resize_images(splatter.render_coarse(camera).colour, size) for camera in cameras])
    products = (_compute_gradients(renders * splatter.input_gains[samples]) * static_gradient).sum(1).numpy()
    energies, mask = static_gradient.square().sum(0).numpy(), np.zeros_like(is_corner)
    for rows, columns in boxes:
        explained_fractions = products[:, rows, columns].sum((1, 2)) / energies[rows, columns].sum()
        mask[rows, columns] |= np.quantile(explained_fractions, 0.25) < _MAX_EXPLAINED_FRACTION
    return dict.fromkeys(indices, torch.from_numpy(mask)) if mask.any() else {}


def _compute_gradients(images: Tensor) -> Tensor:
    """Return the (V, 2, h, w) central differences of the brightness of (V, 3, h, w) images, on the host."""
    padded = F.pad(images.mean(1, keepdim=True).cpu(), (1, 1, 1, 1), "replicate")
    return torch.cat(
        [padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]], 1
    )


def _find_static_gradient(gradients: Tensor) -> Tensor:
    """Return the (2, h, w) median of (V, 2, h, w) `gradients` at the static pixels, and 0 elsewhere."""
    median = gradients.median(0).values
    energy = median.square().sum(0)
    is_similar = (gradients - median).square().sum(1) < 0.25 * energy
    return median * ((is_similar.float().mean(0) >= _MIN_STATIC_FRACTION) & (energy > _MIN_GRADIENT**2))


def _find_corners(gradient: Tensor) -> Tensor:
    """Return the (h, w) mask of nonzero pixels of `gradient` whose structure tensor has two similar eigenvalues."""
    x, y = gradient
    xx, yy, xy = apply_box_blur(torch.stack([x * x, y * y, x * y]), _CORNER_WINDOW)
    return (4 * (xx * yy - xy * xy) > _MIN_CORNER_RATIO * (xx + yy) ** 2) & (gradient != 0).any(0)

"""Separates an object on a turntable from the static background of a fixed camera."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from ..ops.images import apply_box_blur, resize_images

ANALYSIS_SIDE = 640
"""The longer side, in pixels, of the images that `find_static_background` expects."""
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 4, 48
_MIN_TOLERANCE, _MAX_TOLERANCE, _NOISE_MARGIN = 3.0, 10.0, 1.5
"""Two blurred pixels show the same surface if no channel differs by more than a tolerance. It is `_NOISE_MARGIN` times
the 99th percentile of the static border's noise, within these bounds in 8-bit levels. Silhouettes use the upper bound:
a video codec adds more noise to the background that the object has just uncovered."""
_MAX_GAIN = 1.25
"""The largest change of exposure that is compensated."""
_BORDER_WIDTH, _MIN_STATIC_BORDER_RATIO = 6, 0.8
"""The camera is fixed if this fraction of the left, top and right borders never changes."""
_MIN_BACKGROUND_CONTRAST = 3
"""In 8-bit levels. A more uniform background has no features and looks the same from every side, so it is kept."""
_MIN_OBJECT_AREA, _MAX_OBJECT_AREA = 0.01, 0.85
_MIN_BACKGROUND_SUPPORT = 2
"""A colour is a pixel's background if this many samples agree on it, and a tenth of all."""
_PATCH_SIDE = 7
_MIN_COMPONENT_RATIO = 0.1
_FEATURE_MARGIN = 4
"""In pixels. Corners on the object's outline do not move with its surface."""


@dataclass(frozen=True, eq=False)
class StaticBackground:
    colours: Tensor
    """(3, H, W) each pixel's most frequent colour in 0..255, or infinity where no colour recurs."""
    swept_region: NDArray[np.bool_]
    """(H, W) pixels that the object covers in any image."""

    def compute_object_mask(self, pixels: Tensor) -> NDArray[np.bool_]:
        """Return the object's silhouette in (h, w, 3) uint8 `pixels`, at the background's resolution."""
        image = resize_images(pixels.permute(2, 0, 1)[None], self.swept_region.shape[::-1])[0]
        differs = _compute_difference(_match_exposure(_blur_image(image), self.colours), self.colours) > _MAX_TOLERANCE
        # The blur widened the silhouette by one pixel.
        return ndimage.binary_erosion(_fill_silhouette(differs.numpy() & self.swept_region), border_value=1)

    def compute_feature_mask(self, pixels: Tensor) -> NDArray[np.bool_]:
        """Return the (h, w) interior of the object in (h, w, 3) uint8 `pixels`."""
        interior = ndimage.binary_erosion(self.compute_object_mask(pixels), iterations=_FEATURE_MARGIN, border_value=1)
        return _resize_mask(interior, pixels)[..., 0].numpy() > 127

    def add_alpha(self, pixels: Tensor) -> Tensor:
        """Return (h, w, 3) uint8 `pixels` as RGBA, with a transparent background."""
        return torch.cat([pixels, _resize_mask(self.compute_object_mask(pixels), pixels)], 2)


def find_static_background(image_readers: Iterable[Callable[[], Tensor]]) -> StaticBackground | None:
    """Return the background if the camera is fixed and something moves in front of it.

    Each reader returns an (H, W, 3) uint8 image. An evenly spaced sample is read, until the camera is seen to move.
    """
    samples, stride, is_static = list[Tensor](), 1, torch.tensor(True)
    for index, read_image in enumerate(image_readers):
        if index % stride:
            continue
        image = _blur_image(read_image().permute(2, 0, 1))
        reference = samples[0] if samples else image
        samples.append(_match_exposure(image, reference))
        is_static = is_static & (
            _compute_difference(_get_border(samples[-1]), _get_border(reference)) <= _MAX_TOLERANCE
        )
        if is_static.float().mean() < _MIN_STATIC_BORDER_RATIO:
            return None
        if len(samples) > _MAX_SAMPLE_COUNT:
            samples, stride = samples[::2], 2 * stride
    if (
        len(samples) < _MIN_SAMPLE_COUNT
        or _get_border(samples[0])[:, is_static].std(1).max() < _MIN_BACKGROUND_CONTRAST
    ):
        return None
    stack = torch.stack(samples)
    borders = torch.stack([_get_border(sample)[:, is_static] for sample in samples])
    noise = float(_compute_difference(borders, borders.median(0).values).quantile(0.99))
    tolerance = min(max(_NOISE_MARGIN * noise, _MIN_TOLERANCE), _MAX_TOLERANCE)
    swept_region = _fill_silhouette((_compute_difference(stack.amax(0), stack.amin(0)) > 2 * tolerance).numpy())
    if not _MIN_OBJECT_AREA < swept_region.mean() < _MAX_OBJECT_AREA:
        return None
    colours = stack[0].clone()
    (box,) = ndimage.find_objects(swept_region.astype(np.uint8))
    modes = _find_most_frequent_colours(stack[:, :, *box], tolerance)
    colours[:, *box] = modes.where(torch.from_numpy(swept_region[box]), colours[:, *box])
    return StaticBackground(colours, swept_region)


def _find_most_frequent_colours(samples: Tensor, tolerance: float) -> Tensor:
    """Return the (3, H, W) mode of (N, 3, H, W) samples, or infinity where too few samples agree.

    Two samples agree at a pixel only within a whole patch that agrees. Single pixels of a moving surface often do.
    """
    levels, counts = samples.round().short(), np.ones((len(samples), *samples.shape[2:]), np.uint8)
    for index in range(1, len(samples)):
        agrees = ((levels[:index] - levels[index]).abs().amax(1) <= tolerance).numpy()
        agrees = ndimage.grey_opening(agrees, (1, _PATCH_SIDE, _PATCH_SIDE))
        counts[:index] += agrees
        counts[index] += agrees.sum(0, np.uint8)
    support, indices = torch.from_numpy(counts).max(0)
    colours = samples.gather(0, indices.expand(1, 3, -1, -1))[0]
    return colours.where(support >= max(_MIN_BACKGROUND_SUPPORT, len(samples) // 10), torch.inf)


def _blur_image(image: Tensor) -> Tensor:
    return apply_box_blur(image.float(), 3)


def _compute_difference(first: Tensor, second: Tensor) -> Tensor:
    """The largest absolute difference over the channels of (3, H, W), (3, P) or (N, 3, P) colours."""
    return (first - second).abs().amax(-2 if second.dim() == 2 else 0)


def _get_border(image: Tensor) -> Tensor:
    """Return the (3, P) pixels of the left, top and right borders. The turntable may cross the bottom one."""
    bands = image[:, :_BORDER_WIDTH], image[:, :, :_BORDER_WIDTH], image[:, :, -_BORDER_WIDTH:]
    return torch.cat([band.flatten(1) for band in bands], 1)


def _match_exposure(image: Tensor, reference: Tensor) -> Tensor:
    gains = ((_get_border(reference) + 1) / (_get_border(image) + 1)).median(1).values
    return image * gains.clamp(1 / _MAX_GAIN, _MAX_GAIN)[:, None, None]


def _fill_silhouette(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Remove specks and small components, and fill gaps and holes, where the object happens to match the background."""
    radius = max(max(mask.shape) // 120, 1)
    mask = ndimage.binary_opening(mask, np.ones((3, 3), bool))
    mask = ndimage.minimum_filter(
        ndimage.binary_fill_holes(ndimage.maximum_filter(mask, 2 * radius + 1)), 2 * radius + 1
    )
    labels, _ = ndimage.label(mask)
    areas = np.bincount(labels.ravel())
    return mask & (areas >= _MIN_COMPONENT_RATIO * areas[1:].max(initial=0))[labels]


def _resize_mask(mask: NDArray[np.bool_], pixels: Tensor) -> Tensor:
    """Return `mask` as (h, w, 1) uint8, at the size of (h, w, C) `pixels`."""
    levels = resize_images(255 * torch.from_numpy(mask)[None, None].float(), (pixels.shape[1], pixels.shape[0]))
    return levels[0, 0, :, :, None].round().byte()

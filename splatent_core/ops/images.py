"""Image operations on (..., C, H, W) tensors. A `size` is (width, height) in pixels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CUBIC_COEFFICIENTS = (-0.75, 1.25, -1.25, 0.75), (1.5, -2.25, 1.5, -0.75), (-0.75, 0.0, 0.75, 0.0), (0.0, 1.0, 0.0, 0.0)
"""torch's bicubic weights. Each column is one tap's polynomial in the fractional position, highest power first."""
DEFAULT_FILL_VALUE, MIN_FILL_WEIGHT = 0.5, 0.3
"""For `fill_holes`: the value if all weights are 0, and the weight at which a coarse pixel counts as fully valid."""


def to_float(photo: Tensor) -> Tensor:
    """Convert (H, W, 3) uint8 to (3, H, W) in 0..1."""
    return photo.permute(2, 0, 1).contiguous() / 255


def to_uint8(image: Tensor) -> Tensor:
    """Convert (3, H, W) in 0..1 to (H, W, 3) uint8 on the CPU."""
    return to_channels_last(image.clamp(0, 1).mul_(255).round_().byte()).cpu()


def to_channels_last(image: Tensor) -> Tensor:
    """Convert (C, H, W) to (H, W, C). On a CPU, stacking is several times as fast as a permuted copy."""
    return torch.stack(image.unbind(), -1)


def resize_images(images: Tensor, size: tuple[int, int], mode: str = "bilinear") -> Tensor:
    width, height = size
    if images.shape[-2:] == (height, width):
        return images
    return F.interpolate(images, (height, width), mode=mode, antialias=width < images.shape[-1])


def crop_centre(images: Tensor, size: tuple[int, int]) -> Tensor:
    width, height = size
    left, top = (images.shape[-1] - width) // 2, (images.shape[-2] - height) // 2
    return images[..., top : top + height, left : left + width]


def compute_gaussian_taps(sigma: float, radius: int) -> tuple[float, ...]:
    """Return the 2 × `radius` + 1 normalized weights of a 1D Gaussian filter."""
    return tuple(torch.softmax(-0.5 * (torch.arange(-radius, radius + 1.0) / sigma) ** 2, 0).tolist())


class _SeparableBlur(torch.autograd.Function):
    """Sums shifted copies, which on a CPU is ten times as fast as a grouped convolution.

    A symmetric filter is its own adjoint, so the backward pass is the same blur.
    """

    @staticmethod
    def forward(ctx: Any, images: Tensor, taps: tuple[float, ...]) -> Tensor:
        ctx.taps, radius = taps, len(taps) // 2
        for axis in (-1, -2):
            length = images.shape[axis]
            blurred = images * taps[radius]
            for shift in range(1, min(radius + 1, length)):
                for destination, source in ((0, shift), (shift, 0)):
                    overlap = images.narrow(axis, source, length - shift)
                    blurred.narrow(axis, destination, length - shift).add_(overlap, alpha=taps[radius + shift])
            images = blurred
        return images

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return apply_separable_blur(gradient, ctx.taps), None


def apply_separable_blur(images: Tensor, taps: tuple[float, ...]) -> Tensor:
    """Convolve both spatial axes with the symmetric 1D filter `taps`, with zero padding."""
    return _SeparableBlur.apply(images, taps)


def apply_box_blur(images: Tensor, width: int) -> Tensor:
    """Average over a `width` × `width` window, excluding the part outside the image."""
    if not images.is_cpu:  # Pooling is one kernel launch on a GPU, but slow on a CPU.
        planes = images.reshape(-1, *images.shape[-2:])
        return F.avg_pool2d(planes, width, 1, width // 2, count_include_pad=False).view(images.shape)
    taps = (1.0,) * width
    return apply_separable_blur(images, taps) / apply_separable_blur(images.new_ones(images.shape[-2:]), taps)


def fill_holes(weighted: Tensor, weight: Tensor, default_value: float = DEFAULT_FILL_VALUE) -> Tensor:
    """Inpaint by push-pull interpolation over an image pyramid.

    `weighted` is (N, C, H, W), premultiplied by the (N, 1, H, W) `weight` in 0..1. The result is not premultiplied.
    """
    levels = [torch.cat([weighted, weight], 1)]
    while max(size := levels[-1].shape[-2:]) > 1:
        # Adaptive pooling would fail on MPS unless the output size divides the input size.
        coarse = F.interpolate(levels[-1], [(side + 1) // 2 for side in size], mode="bilinear")
        levels.append(coarse / coarse[:, -1:].clamp(min=MIN_FILL_WEIGHT))
    coarsest = levels.pop()
    filled = (coarsest[:, :-1] + 1e-6 * default_value) / (coarsest[:, -1:] + 1e-6)
    for level in reversed(levels):
        filled = torch.addcmul(
            level[:, :-1], 1 - level[:, -1:], resize_images(filled, (level.shape[3], level.shape[2]))
        )
    return filled


SSIM_TAPS = compute_gaussian_taps(1.5, 5)
SSIM_CONSTANTS = 0.01**2, 0.03**2


def compute_ssim_map(first: Tensor, second: Tensor) -> Tensor:
    """Return the per-pixel SSIM of two images in 0..1, with the standard 11 px Gaussian window."""
    mean_a, mean_b, squares, product = apply_separable_blur(
        torch.stack([first, second, first * first + second * second, first * second]), SSIM_TAPS
    )
    mean_product, mean_squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    c1, c2 = SSIM_CONSTANTS
    luminance = (2 * mean_product + c1) / (mean_squares + c1)
    return luminance * (2 * (product - mean_product) + c2) / (squares - mean_squares + c2)

"""The photometric loss (L1 and SSIM) in Warp. Its explicit backward pass gathers, so it needs no atomic additions."""

from typing import Any

import torch
import warp as wp
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...ops.images import SSIM_CONSTANTS, SSIM_TAPS
from ..reference.losses import SSIM_WEIGHT
from .launch import create_module, launch_kernel

kernel = create_module("ssim")

TAP_COUNT = len(SSIM_TAPS)
RADIUS = TAP_COUNT // 2
TAPS = wp.constant(wp.types.vector(TAP_COUNT, float)(*SSIM_TAPS))
C1, C2 = SSIM_CONSTANTS


@wp.func
def blur_line(line: wp.array[wp.vec4], index: int, stride: int, position: int, length: int) -> wp.vec4:
    """Gaussian blur with zero padding at `line[index]`, along one axis of a flattened array.

    The axis has the given `stride` and `length`, and `index` is at `position` on it.
    """
    total = wp.vec4()
    for tap in range(TAP_COUNT):
        shift = wp.clamp(position + tap - RADIUS, 0, length - 1) - position
        total += wp.where(shift == tap - RADIUS, TAPS[tap], 0.0) * line[index + shift * stride]
    return total


@kernel
def blur_moment_rows(images: wp.array[float], photos: wp.array[float], width: int, moments: wp.array[wp.vec4]) -> None:
    index = wp.tid()
    column, total = index % width, wp.vec4()
    for tap in range(TAP_COUNT):
        shift = wp.clamp(column + tap - RADIUS, 0, width - 1) - column
        a, b = float(images[index + shift]), float(photos[index + shift])
        total += wp.where(shift == tap - RADIUS, TAPS[tap], 0.0) * wp.vec4(a, b, a * a + b * b, a * b)
    moments[index] = total


@kernel
def compute_pixel_losses(
    images: wp.array[float],
    photos: wp.array[float],
    moments: wp.array[wp.vec4],
    width: int,
    height: int,
    scale: float,
    losses: wp.array[float],
    partials: wp.array[wp.vec4],
) -> None:
    """Write each pixel's loss, and in `partials` the derivatives of SSIM by the four blurred moments.

    The moments of image a and photo b are (a, b, a² + b², a·b). The derivative by b's mean is unused, and left at 0.
    """
    index = wp.tid()
    m = blur_line(moments, index, width, index // width % height, height)
    squares, product = m[0] * m[0] + m[1] * m[1], m[0] * m[1]
    luminance_scale, structure_scale = 1.0 / (squares + C1), 1.0 / (m[2] - squares + C2)
    luminance, structure = (2.0 * product + C1) * luminance_scale, (2.0 * (m[3] - product) + C2) * structure_scale
    ssim = luminance * structure
    losses[index] = scale * wp.lerp(wp.abs(images[index] - photos[index]), 1.0 - ssim, SSIM_WEIGHT)
    grad_product = 2.0 * (structure * luminance_scale - luminance * structure_scale)
    grad_mean = m[1] * grad_product + 2.0 * m[0] * ssim * (structure_scale - luminance_scale)
    partials[index] = wp.vec4(grad_mean, 0.0, -ssim * structure_scale, 2.0 * luminance * structure_scale)


@kernel
def blur_partial_rows(partials: wp.array[wp.vec4], width: int, blurred: wp.array[wp.vec4]) -> None:
    index = wp.tid()
    blurred[index] = blur_line(partials, index, 1, index % width, width)


@wp.func
def compute_sign(value: float) -> float:
    """The sign of `value`, with 0 at 0, where `wp.sign` returns 1."""
    return wp.where(value == 0.0, 0.0, wp.sign(value))


@kernel
def compute_image_gradient(
    images: wp.array[float],
    photos: wp.array[float],
    blurred: wp.array[wp.vec4],
    grad_loss: wp.array[float],
    width: int,
    height: int,
    scale: float,
    grad_images: wp.array[float],
) -> None:
    index = wp.tid()
    a, b = float(images[index]), float(photos[index])
    grad_ssim = wp.dot(blur_line(blurred, index, width, index // width % height, height), wp.vec4(1.0, 0.0, 2.0 * a, b))
    grad_images[index] = grad_loss[0] * scale * wp.lerp(compute_sign(a - b), -grad_ssim, SSIM_WEIGHT)


def compute_photometric_loss(images: Tensor, photos: Tensor) -> Tensor:
    return _PhotometricLoss.apply(images, photos)


class _PhotometricLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, photos: Tensor) -> Tensor:
        ctx.shape, dim = images.shape, (images.numel(),)
        ctx.constants = width, _, _ = images.shape[3], images.shape[2], len(images) / images.numel()
        inputs = images.contiguous().view(-1), photos.contiguous().view(-1)
        (moments, partials), losses = images.new_empty(2, *dim, 4), images.new_empty(dim)
        launch_kernel(blur_moment_rows, dim, *inputs, width, moments)
        launch_kernel(compute_pixel_losses, dim, *inputs, moments, *ctx.constants, losses, partials)
        ctx.save_for_backward(*inputs, partials)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None]:
        images, photos, partials = ctx.saved_tensors
        blurred, gradient = torch.empty_like(partials), torch.empty_like(images)
        launch_kernel(blur_partial_rows, images.shape, partials, ctx.constants[0], blurred)
        arguments = images, photos, blurred, grad_loss.view(1), *ctx.constants, gradient
        launch_kernel(compute_image_gradient, images.shape, *arguments)
        return gradient.view(ctx.shape), None

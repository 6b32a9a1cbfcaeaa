"""Training losses on the CPU. The kernels compute each loss and its gradient together."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..reference.losses import SurfaceBatch
from . import ssim
from . import surface_kernels as kernels
from .buffers import BufferPool, to_numpy
from .jit import FloatArray
from .reprojection import get_padded_shape
from .simd.vector import SIMD_WIDTH
from .threads import count_bands_per_image, launch_kernel

_MIN_SSIM_BAND_HEIGHT = 40
"""In rows. Each band also processes a halo of ten rows above and below."""


class _PrecomputedLoss(torch.autograd.Function):
    """Attaches a loss value and its precomputed gradients to the autograd graph of `inputs`."""

    @staticmethod
    def forward(ctx: Any, loss: float, gradients: tuple[FloatArray, ...], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.tensor(loss)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = map(torch.from_numpy, ctx.gradients)
        return None, None, *(gradients if scale.item() == 1 else map(scale.mul, gradients))


def compute_photometric_loss(images: Tensor, photos: Tensor) -> Tensor:
    """The L1 and SSIM loss between (V, C, H, W) images and photos, summed over views."""
    gradient = torch.empty(images.shape).numpy()
    loss = _run_photometric_kernel(to_numpy(images), to_numpy(photos), gradient)
    return _PrecomputedLoss.apply(loss, (gradient,), images)


def _run_photometric_kernel(images: FloatArray, photos: FloatArray, gradient: FloatArray) -> float:
    view_count, channel_count, height, _ = images.shape
    plane_count = view_count * channel_count
    band_count = max(min(count_bands_per_image(plane_count), height // _MIN_SSIM_BAND_HEIGHT), 1)
    losses = np.empty((plane_count, band_count), np.float32)
    launch_kernel(ssim.compute_loss_and_gradient, losses.size, images, photos, gradient, losses)
    return float(losses.sum())


def compute_surface_loss(planes: Tensor, batch: SurfaceBatch, buffers: BufferPool) -> tuple[Tensor, Tensor]:
    """The photometric and depth losses, and (V, 2, 3) RGB sums of the render and the photo for exposure matching.

    `planes` is a (V, 5, H, W) render: RGB and disparity, both premultiplied by alpha, then alpha.
    """
    (view_count, _, height, width), neighbour_count = planes.shape, batch.neighbours.shape[1]
    size = height, width
    padded_shape = get_padded_shape(height, width)
    band_count = min(2 * count_bands_per_image(view_count), height)
    colour, photos, grad_colour = buffers.get_empty("colours", 3, view_count, 3, *size)
    errors, error_weights = buffers.get_padded(
        "errors", 2, view_count, neighbour_count, *padded_shape, inner_shape=size
    )
    depth = buffers.get_padded("depth", view_count, 2, *padded_shape, inner_shape=size)
    error_gradients = buffers.get_empty("error_gradients", view_count, neighbour_count, 3, *padded_shape)
    workspace = kernels.Workspace(colour, photos, grad_colour, depth, errors, error_weights, error_gradients)
    inputs = to_numpy(planes), tuple(map(to_numpy, batch)), workspace
    gradient = buffers.get_empty("grad_planes", *planes.shape)
    exposure = np.zeros((view_count, band_count, 2, 3, SIMD_WIDTH), np.float32)
    losses = np.zeros((view_count, band_count), np.float32)
    grad_transfers = np.zeros((view_count, band_count, neighbour_count, 3, 4, SIMD_WIDTH), np.float32)
    launch_kernel(kernels.prepare_loss_inputs, losses.size, *inputs, exposure)
    loss = _run_photometric_kernel(workspace.colour, workspace.photos, workspace.grad_colour)
    launch_kernel(kernels.select_neighbours, losses.size, size, workspace, losses)
    launch_kernel(kernels.backpropagate_loss, losses.size, *inputs, gradient, grad_transfers, losses)
    gradients = gradient, grad_transfers.sum(1).sum(-1)
    total = _PrecomputedLoss.apply(loss + float(losses.sum()), gradients, planes, batch.transfers)
    return total, torch.from_numpy(exposure.sum(1).sum(-1))

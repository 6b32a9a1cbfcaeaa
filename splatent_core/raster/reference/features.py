"""Rendering per-Gaussian features with fixed geometry, which is a linear map A from features to images."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from .projection import Compositor, Splats

_MAX_OVERSAMPLING = 2


class FeatureRenderer(Protocol):
    def render_features(self, features: Tensor) -> Tensor:
        """A · features: (V, C, h, w) images from (N, C) features."""

    def accumulate_adjoint(self, features: Tensor, transform: Callable[[Tensor], Tensor], sums: Tensor) -> None:
        """Add Aᵀ · transform(A · features) to the (N, C) `sums`. `transform` keeps the (V, C, h, w) shape."""


def compute_latent_oversampling(render_scale: float, ratio: int) -> int:
    """The factor by which latents are rasterized above their size, and then average-pooled.

    `render_scale` is the fit's resolution relative to the photos', and `ratio` is the VAE's downscale factor.
    Rasterized directly at latent size, Gaussians that were fitted at a higher resolution dilate and occlude others.
    """
    return min(max(round(render_scale * ratio), 1), _MAX_OVERSAMPLING)


def estimate_splat_bytes(gaussian_count: int, pixel_count: int, channel_count: int) -> int:
    """The approximate peak memory of rasterizing one view: splat records, their sort, tile lists and output planes."""
    return gaussian_count * (260 + 16 * channel_count) + pixel_count * (150 + 12 * channel_count)


class CompositingFeatureRenderer:
    """A FeatureRenderer over any compositor. Autograd computes the adjoint."""

    def __init__(self, splats: Splats, oversampling: int, composite: Compositor) -> None:
        self._splats, self._oversampling, self._composite = splats, oversampling, composite

    def render_features(self, features: Tensor) -> Tensor:
        planes = self._composite(self._splats, features.T.contiguous().expand(len(self._splats.depths), -1, -1))
        return torch.nn.functional.avg_pool2d(planes[:, :-1], self._oversampling)

    def accumulate_adjoint(self, features: Tensor, transform: Callable[[Tensor], Tensor], sums: Tensor) -> None:
        features = features.detach().requires_grad_()
        images = self.render_features(features)
        sums += torch.autograd.grad(images, features, transform(images.detach()))[0]

"""Autograd functions for projecting 3D Gaussians on the CPU, alone or fused with compositing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...cameras import Cameras, Size
from ...gaussians import Gaussians
from ..reference.projection import Splats
from . import projection_kernels as kernels
from .buffers import BufferPool, to_numpy
from .composite import CompositePass
from .jit import FloatArray
from .records import CHANNEL_COUNT
from .simd.vector import SIMD_WIDTH
from .tasks import count_chunks
from .threads import launch_kernel

_NO_STATISTICS = np.empty((0, 0), np.float32)


def project_gaussians(gaussians: Gaussians, cameras: Cameras) -> Splats:
    rows = torch.cat([gaussians.means.T, gaussians.scales.T, gaussians.quaternions.T, gaussians.opacities[None]])
    gaussians2d, depths = _Project.apply(rows, cameras.projections, cameras.size)
    return Splats(gaussians2d, depths, cameras.size)


def render_raw(raw: Tensor, projections: Tensor, size: Size, statistics: Tensor | None, buffers: BufferPool) -> Tensor:
    """Render (14, N) unactivated parameters with (V, 3, 4) projection matrices.

    Returns (V, 5, H, W): RGB and disparity, both premultiplied by alpha, then alpha. The backward pass adds each
    Gaussian's screen-space gradient norm and visible view count to the (2, N) `statistics`.
    """
    return _RenderRaw.apply(raw, projections, size, statistics, buffers)


class _ProjectionPass:
    """A forward projection of (11, N) or (14, N) parameter rows, and the state that its backward pass needs."""

    def __init__(self, rows: Tensor, projections: Tensor, size: Size, channel_count: int, buffers: BufferPool) -> None:
        view_count, gaussian_count = len(projections), rows.shape[1]
        self._inputs, self._buffers = (to_numpy(rows), to_numpy(projections), size), buffers
        self.gaussians2d = buffers.get_empty("gaussians2d", view_count, 6, gaussian_count)
        self.depths = buffers.get_empty("depths", view_count, gaussian_count)
        self.features = buffers.get_empty("features", view_count, channel_count, gaussian_count)
        launch_kernel(
            kernels.project_forward,
            count_chunks(gaussian_count),
            *self._inputs,
            self.gaussians2d,
            self.depths,
            self.features,
        )

    def backward(self, grads: FloatArray, statistics: FloatArray = _NO_STATISTICS) -> tuple[Tensor, Tensor]:
        """The gradients of the parameter rows and of the (V, 3, 4) projection matrices."""
        rows, projections, _ = self._inputs
        chunk_count, grad_rows = count_chunks(rows.shape[1]), self._buffers.get_empty("grad_rows", *rows.shape)
        sums = torch.zeros(chunk_count, *projections.shape, SIMD_WIDTH)
        launch_kernel(
            kernels.project_backward, chunk_count, *self._inputs, grads, (grad_rows, sums.numpy(), statistics)
        )
        return torch.from_numpy(grad_rows), sums.sum(0).sum(-1)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, projections: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        ctx.projection_pass = projection_pass = _ProjectionPass(rows, projections, size, 0, BufferPool())
        return torch.from_numpy(projection_pass.gaussians2d), torch.from_numpy(projection_pass.depths)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_gaussians2d: Tensor, grad_depths: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.projection_pass.backward(to_numpy(torch.cat([grad_gaussians2d, grad_depths[:, None]], 1))), None


class _RenderRaw(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, raw: Tensor, projections: Tensor, size: Size, statistics: Tensor | None, buffers: BufferPool
    ) -> Tensor:
        ctx.projection_pass = projection_pass = _ProjectionPass(raw, projections, size, CHANNEL_COUNT, buffers)
        ctx.composite_pass = CompositePass(
            projection_pass.gaussians2d, projection_pass.depths, projection_pass.features, size, buffers
        )
        ctx.statistics = _NO_STATISTICS if statistics is None else statistics.numpy()
        return torch.from_numpy(ctx.composite_pass.image)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.composite_pass.backward(to_numpy(gradient))
        return *ctx.projection_pass.backward(grads, ctx.statistics), None, None, None

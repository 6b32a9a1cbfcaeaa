"""Launching Warp kernels on torch tensors, and differentiating them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import warp as wp
from torch import Tensor
from torch.autograd.function import once_differentiable

MODULES: list[wp.Module] = []
"""Every module that `create_module` has made."""
_DEFAULT_OPTIONS = {"block_dim": 128, "fast_math": True, "enable_backward": False, "default_grid_stride": False}
ATOMIC_COPY_COUNT = 64
"""Copies of a small input whose gradient every thread adds to. More copies reduce contention between atomic adds."""

type Shape = tuple[int, ...]

wp.config.log_level = max(wp.config.log_level, wp.LOG_WARNING)


def create_module(name: str, **options: Any) -> Callable[..., Any]:
    """Create a Warp module (a compilation unit), and return a decorator that adds kernels to it.

    The name is explicit because Warp derives file names from the Python module's name, which in ComfyUI is a path.
    """
    module = wp.get_module(f"splatent_{name}")
    module.options.update(_DEFAULT_OPTIONS | options)
    MODULES.append(module)
    return partial(wp.kernel, module=module)


@cache
def get_warp_stream(stream: torch.cuda.Stream) -> wp.Stream:
    return wp.stream_from_torch(stream)


@contextmanager
def enable_cpu_blocks() -> Iterator[None]:
    """Let Warp's CPU device run a block's threads as fibres. The setting is global, so it is restored."""
    previous, wp.config.enable_cpu_blocks = wp.config.enable_cpu_blocks, True
    try:
        yield
    finally:
        wp.config.enable_cpu_blocks = previous


def get_block_dim(module: wp.Module, device: torch.device) -> int:
    """Threads per block. On a CPU it is 1, except for modules that set their own for Warp's tile API."""
    block_dim = module.options["block_dim"]
    return 1 if device.type != "cuda" and block_dim == _DEFAULT_OPTIONS["block_dim"] else block_dim


def launch_kernel(kernel: wp.Kernel, dim: Shape, *arguments: Any, gradients: Sequence[Any] = ()) -> None:
    """Launch on torch's current stream. With `gradients`, one for each argument, launch the adjoint kernel."""
    device = arguments[0].device
    inputs = _convert_arguments(kernel, arguments)
    options: dict[str, Any] = {"block_dim": get_block_dim(kernel.module, device)}
    if gradients:
        options |= {"adjoint": True, "adj_inputs": _convert_arguments(kernel, gradients)}
    if device.type == "cuda":
        wp.launch(kernel, dim, inputs, stream=get_warp_stream(torch.cuda.current_stream(device)), **options)
    else:
        with enable_cpu_blocks():
            wp.launch(kernel, dim, inputs, device="cpu", **options)


def _convert_arguments(kernel: wp.Kernel, values: Sequence[Any]) -> list[Any]:
    return [
        wp.from_torch(value, parameter.type.dtype, requires_grad=False, return_ctype=True)
        if isinstance(value, Tensor)
        else value
        for value, parameter in zip(values, kernel.adj.args, strict=True)
    ]


def expand_for_atomics(matrices: Tensor) -> Tensor:
    """Broadcast (..., 3, 4) to (..., ATOMIC_COPY_COUNT, 3, 4). Only the gradient is allocated, and autograd sums it."""
    return matrices.contiguous().unsqueeze(-3).expand(*matrices.shape[:-2], ATOMIC_COPY_COUNT, 3, 4)


def apply_kernel(kernel: wp.Kernel, dim: Shape, inputs: Sequence[Any], *output_shapes: Shape) -> tuple[Tensor, ...]:
    """Launch a kernel as an autograd function, with the backward pass that Warp generates.

    The kernel's last parameters are outputs of `output_shapes`, which are allocated and returned. No gradient flows
    through a sub-array such as `planes[view]`, so the kernel must index differentiable arrays in full.
    """
    return _DifferentiableKernel.apply(kernel, dim, output_shapes, *inputs)


class _DifferentiableKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: wp.Kernel, dim: Shape, shapes: Sequence[Shape], *inputs: Any) -> tuple[Tensor, ...]:
        outputs = tuple(map(inputs[0].new_empty, shapes))
        launch_kernel(kernel, dim, *inputs, *outputs)
        ctx.set_materialize_grads(False)
        ctx.kernel, ctx.dim = kernel, dim
        ctx.arguments = [value.detach() if isinstance(value, Tensor) else value for value in (*inputs, *outputs)]
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.arguments, ctx.needs_input_grad[3:], strict=False)
        grad_inputs = [value.new_zeros(value.shape) if needs_grad else None for value, needs_grad in inputs]
        dense = [gradient if gradient is None else gradient.contiguous() for gradient in grad_outputs]
        pairs = zip(ctx.arguments, [*grad_inputs, *dense], strict=True)
        gradients = [gradient if isinstance(value, Tensor) else value for value, gradient in pairs]
        launch_kernel(ctx.kernel, ctx.dim, *ctx.arguments, gradients=gradients)
        return None, None, None, *grad_inputs

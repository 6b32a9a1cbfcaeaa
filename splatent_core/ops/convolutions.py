"""Winograd convolutions through NNPACK, which on AVX2 CPUs are twice as fast as torch's default."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_VALUES_PER_STRIP = 1 << 23
"""Images are convolved in strips, because NNPACK never frees its workspace of several times the input size."""


def enable_fast_convolutions(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which float32 inference uses Winograd if it is faster. Results differ only by rounding."""
    is_faster = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    # The call is private, so a later torch may lack it.
    is_enabled = is_faster and hasattr(torch, "_nnpack_spatial_convolution") and torch.backends.nnpack.is_available()
    return _WinogradMode() if is_enabled else nullcontext()


class _WinogradMode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1) and _should_use_winograd(*args[:2]):
            return _compute_winograd_convolution(*args[:3])
        return func(*args, **(kwargs or {}))


def _should_use_winograd(images: Tensor, weight: Tensor) -> bool:
    """Accept only 3×3 float32 CPU inference, on images large enough to amortize the weight transform."""
    is_cpu_float32 = images.is_cpu and images.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    needs_gradient = torch.is_grad_enabled() and (images.requires_grad or weight.requires_grad)
    return (
        is_cpu_float32
        and not needs_gradient
        and weight.shape[2:] == (3, 3)
        and images.ndim == 4
        and images[0, 0].numel() > 2_000
    )


def _compute_winograd_convolution(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a 3×3 convolution of (N, C, H, W) images, with stride 1 and padding 1, in horizontal strips."""
    batch_size, channel_count, height, width = images.shape
    strip_height = max(_VALUES_PER_STRIP // (channel_count * width) // 6, 1) * 6
    result, weight = images.new_empty(batch_size, len(weight), height, width), weight.contiguous()
    for image, output in zip(images, result, strict=True):
        for top in range(0, height, strip_height):
            padding = (0, 0, int(top == 0), int(top + strip_height >= height))
            strip = F.pad(image[None, :, max(top - 1, 0) : top + strip_height + 1], padding).contiguous()
            output[:, top : top + strip_height] = torch._nnpack_spatial_convolution(strip, weight, bias, [0, 1])[0]
    return result

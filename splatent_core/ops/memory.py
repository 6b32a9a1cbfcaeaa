"""Free memory queries and out-of-memory (OOM) handling."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import psutil
import torch

from ..errors import SplatentError

_OOM_MESSAGE_FRAGMENTS = "out of memory", "can't allocate memory", "not enough memory", "bad_alloc"
RENDER_MEMORY_SETTINGS = "`max_side`, or the size of the cameras"
FIT_MEMORY_SETTINGS = "`preset` or `max_views`"
"""The settings that an OOM message tells the user to lower, for rendering and for fitting."""


class DeviceOutOfMemoryError(SplatentError, torch.OutOfMemoryError):
    """Also a `torch.OutOfMemoryError`, because ComfyUI unloads its models only for that type."""


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that torch could allocate now. Non-CUDA devices share host memory."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def allocate_frames(frame_count: int, size: tuple[int, int], channel_count: int) -> torch.Tensor:
    """Allocate uninitialized (frame_count, H, W, channel_count) float32 in host memory.

    Unlike torch, NumPy requests huge pages on Linux, which cause fewer page faults.
    """
    return torch.from_numpy(np.empty((frame_count, size[1], size[0], channel_count), np.float32))


def require_frame_memory(frame_count: int, size: tuple[int, int], channel_count: int) -> None:
    """Raise if float32 frames of `size` (width, height) would exceed the free host memory."""
    required_bytes = 4 * channel_count * frame_count * size[0] * size[1]
    free_bytes = get_free_memory(torch.device("cpu"))
    if required_bytes > free_bytes:
        raise SplatentError(
            f"{frame_count:,} frames of {size[0]}×{size[1]} px need {required_bytes / 2**30:,.1f} GB, which is "
            f"more memory than the {free_bytes / 2**30:,.1f} GB that is free. Lower `frames`, or their size."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator raises OutOfMemoryError. The CUDA driver, MPS and the CPU are detected by message."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(fragment in str(error).lower() for fragment in _OOM_MESSAGE_FRAGMENTS)
    )


@contextmanager
def wrap_oom_errors(setting_names: str) -> Iterator[None]:
    """Convert an OOM error in the block to one that tells the user to lower `setting_names`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, DeviceOutOfMemoryError) or not is_out_of_memory(error):
            raise
        raise DeviceOutOfMemoryError(f"The device ran out of memory. Lower {setting_names}.") from error


def run_with_oom_retry[T](
    batches: list[list[int]], process_batch: Callable[[list[int]], T], setting_names: str
) -> Iterator[tuple[list[int], T]]:
    """Yield (batch, `process_batch(batch)`) in order. A batch that runs out of memory is retried in two halves.

    If a single index runs out of memory, the error tells the user to lower `setting_names`.
    """
    for batch in batches:
        try:
            with wrap_oom_errors(setting_names):
                results = [(batch, process_batch(batch))]
        except DeviceOutOfMemoryError:
            if len(batch) == 1:
                raise
            results = []  # Retry outside this block, where the traceback no longer references the tensors.
        yield from results or run_with_oom_retry(
            [batch[: len(batch) // 2], batch[len(batch) // 2 :]], process_batch, setting_names
        )

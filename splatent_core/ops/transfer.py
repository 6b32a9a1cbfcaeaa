"""Device-to-host copies that overlap with computation."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

type Copies = list[tuple[Tensor, Tensor]]
"""Pairs of a destination on the host and a source of the same shape, with frames along the first axis."""

_MAX_THREAD_COUNT = 8
"""Page faults in newly allocated host memory cost more than the bus transfer, and threads handle them in parallel."""


@contextmanager
def copy_in_background() -> Iterator[Callable[[Copies], None]]:
    """Yield a function that starts a batch of copies and then waits for the previous batch.

    All copies are complete when the block exits.
    """
    pending: list[Future[None]] = []

    def finish_pending() -> None:
        while pending:
            pending.pop().result()

    def start_copies(copies: Copies) -> None:
        device = copies[0][1].device
        transfer_frame: Callable[[np.ndarray, Tensor], None]
        if device.type == "cuda":
            stream, sources = _get_copy_stream(device), [source.contiguous() for _, source in copies]
            stream.wait_stream(torch.cuda.current_stream(device))
            transfer_frame = partial(_download_frame, stream)
        else:  # NumPy copies on one thread. torch's OpenMP threads would busy-wait after the copy.
            transfer_frame, sources = _copy_frame, [source.cpu() for _, source in copies]
        frames = (
            zip(destination.numpy(), source, strict=True)
            for (destination, _), source in zip(copies, sources, strict=True)
        )
        started = [pool.submit(transfer_frame, *frame) for frame in chain.from_iterable(frames)]
        finish_pending()
        pending.extend(started)

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREAD_COUNT)) as pool:
        yield start_copies
        finish_pending()


def _copy_frame(destination: np.ndarray, source: Tensor) -> None:
    np.copyto(destination, source.numpy())


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _download_frame(stream: torch.cuda.Stream, destination: np.ndarray, source: Tensor) -> None:
    """Copy through one frame of pinned memory. Whole outputs are not pinned, because torch never frees it."""
    with torch.cuda.stream(stream):
        staging = source.to("cpu", non_blocking=True)
        stream.record_event().synchronize()
    _copy_frame(destination, staging)

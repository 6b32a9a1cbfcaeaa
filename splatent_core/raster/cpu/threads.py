"""The thread pool that runs kernels.

It uses Python threads, because numba's `parallel=True` loads a second OpenMP runtime and aborts on concurrent calls.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from ...progress import Progress, ignore_progress, track_progress

_TASKS_PER_CORE = 2
"""More tasks than cores balances the load on CPUs that have both fast and slow cores."""
_pool = ThreadPoolExecutor(thread_name_prefix="splatent")
_reserved_cores = ContextVar("reserved_cores", default=0)


def get_thread_count() -> int:
    return _reserved_cores.get() or torch.get_num_threads()


@contextmanager
def reserve_cores() -> Iterator[None]:
    """Limit torch to one thread. Its idle threads would spin-wait on the cores that the kernels need."""
    torch_threads, token = torch.get_num_threads(), _reserved_cores.set(get_thread_count())
    torch.set_num_threads(1)
    try:
        yield
    finally:
        _reserved_cores.reset(token)
        torch.set_num_threads(torch_threads)


def count_bands_per_image(image_count: int) -> int:
    """The number of row bands per image that gives every core at least `_TASKS_PER_CORE` tasks."""
    return -(-_TASKS_PER_CORE * get_thread_count() // image_count)


def launch_kernel(kernel: Callable[..., None], task_count: int, *arguments: Any, single_threaded: bool = False) -> None:
    """Call `kernel(queue, *arguments)` on each core, and wait for all calls.

    The kernel loops over `claim_tasks(queue)`, so there is no Python overhead per task.
    """
    queue = np.array([0, task_count], np.int64)
    worker_count = 0 if single_threaded else min(get_thread_count(), task_count) - 1
    futures = [_pool.submit(kernel, queue, *arguments) for _ in range(worker_count)]
    try:
        kernel(queue, *arguments)
    finally:
        for future in futures:
            if not future.cancel():
                future.result()


def map_parallel[T, Result](
    function: Callable[[T], Result], items: Sequence[T], progress: Progress = ignore_progress
) -> list[Result]:
    """A parallel `map` for long-running calls. Each call is single-threaded, in its kernels and in torch."""
    with reserve_cores(), ThreadPoolExecutor(get_thread_count()) as pool:
        try:
            futures = [pool.submit(function, item) for item in items]
            return [future.result() for future in track_progress(futures, progress)]
        finally:
            pool.shutdown(cancel_futures=True)

"""Seconds and peak memory of a stage, as a row of a Markdown table."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

HEADING = "| interface | input | stage | seconds | peak RAM, GB | peak VRAM, GB |\n|---|---|---|---|---|---|"


class StageTimer:
    """Measures the duration of stages, and the peak memory of this process or of the process `pid`."""

    def __init__(self, interface: str, case: str, pid: int | None = None) -> None:
        self._labels, self.process = (interface, case), psutil.Process(pid)
        self.seconds: dict[str, float] = {}

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        done, peak, uses_gpu = threading.Event(), [0], torch.cuda.is_initialized()

        def poll_memory() -> None:
            while not done.wait(0.02 if peak[0] else 0):
                try:
                    peak[0] = max(peak[0], self.process.memory_info().rss)
                except psutil.NoSuchProcess:
                    return

        poller = threading.Thread(target=poll_memory, daemon=True)
        if uses_gpu:
            torch.cuda.reset_peak_memory_stats()
        poller.start()
        start_time = time.perf_counter()
        try:
            yield
            if uses_gpu:
                torch.cuda.synchronize()
        finally:
            self.seconds[name] = time.perf_counter() - start_time
            done.set()
            poller.join()
        self.print_row(name, self.seconds[name], peak[0], torch.cuda.max_memory_allocated() if uses_gpu else 0)

    def time_call[T](self, name: str, function: Callable[[], T]) -> T:
        with self.time_stage(name):
            return function()

    def print_row(self, name: str, seconds: float, ram_bytes: int = 0, vram_bytes: int = 0) -> None:
        memory = (f"{size / 2**30:.1f}" if size else "" for size in (ram_bytes, vram_bytes))
        print("| " + " | ".join([*self._labels, name, f"{seconds:.3g}", *memory]) + " |", flush=True)

"""Estimate the serial fraction of a warm fit, by two methods that need no more cores than the machine has.

1. The fit runs on one thread, partitioned into tasks as for `--cores`, and each task is timed. Time outside the tasks
   is serial. Greedy scheduling of the tasks then models the fit on that many cores, without thread wake-up latency or
   memory contention.
2. Amdahl's law is solved for the serial fraction, from measured times on one core and on all (the Karp-Flatt metric).
"""

import heapq
import sys
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from splatent_core.fit.fitting import fit
from splatent_core.fit.presets import PRESETS
from splatent_core.formats.source import load_views
from splatent_core.raster.backends import choose_backend
from splatent_core.raster.cpu import threads


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


class SimulatedThreadPool:
    """Replaces the CPU backend's thread pool: runs tasks serially, and models their schedule on `core_count` cores."""

    def __init__(self, core_count: int) -> None:
        self.core_count, self.total_seconds, self.makespans = core_count, Counter[str](), Counter[str]()

    def launch_kernel(
        self, kernel: Callable[..., None], task_count: int, *arguments: Any, single_threaded: bool = False
    ) -> None:
        seconds = [time_call(kernel, np.array([task, task + 1]), *arguments)[0] for task in range(task_count)]
        if not single_threaded:
            self._record_durations(kernel, seconds)

    def map_parallel(self, function: Callable[[Any], Any], items: Sequence[Any], progress: Any = None) -> list[Any]:
        seconds, results = zip(*(time_call(function, item) for item in items), strict=True)
        self._record_durations(function, seconds)
        return list(results)

    def _record_durations(self, function: Callable[..., Any], durations: Sequence[float]) -> None:
        """Assign each task to the least loaded core, and add the total time and the makespan to the counters."""
        name, core_loads = f"{function.__module__.rpartition('.')[2]}.{function.__name__}", [0.0] * self.core_count
        for duration in durations:
            heapq.heapreplace(core_loads, core_loads[0] + duration)
        self.total_seconds[name] += sum(durations)
        self.makespans[name] += max(core_loads)

    def time_patched_call(self, function: Callable[[], Any]) -> float:
        """Return the seconds that `function` takes while this object replaces the thread pool."""
        replacements = {
            threads.launch_kernel: self.launch_kernel,
            threads.map_parallel: self.map_parallel,
            threads.get_thread_count: lambda: self.core_count,
        }
        with ExitStack() as stack:
            for module in [
                module for name, module in sys.modules.items() if name.startswith("splatent_core.raster.cpu")
            ]:
                for original, replacement in replacements.items():
                    if vars(module).get(original.__name__) is original:
                        stack.enter_context(patch.object(module, original.__name__, replacement))
            return time_call(function)[0]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--preset", choices=PRESETS, default="balanced")
    parser.add_argument("--cores", type=int, nargs="+", default=[8, 16])
    options = parser.parse_args()
    views, backend, available_count = load_views(options.source), choose_backend(name="numba"), torch.get_num_threads()
    fit(views.select_views(range(3)), backend, "fast")
    parallel_seconds = time_call(fit, views, backend, options.preset)[0]
    torch.set_num_threads(1)
    single_core_seconds = time_call(fit, views, backend, options.preset)[0]
    serial_fraction = (parallel_seconds / single_core_seconds - 1 / available_count) / (1 - 1 / available_count)
    print(
        f"One core: {single_core_seconds:.1f} s. {available_count} cores: {parallel_seconds:.1f} s, "
        f"so {serial_fraction:.1%} is serial by Amdahl's law."
    )
    for core_count in options.cores:
        pool = SimulatedThreadPool(core_count)
        seconds = pool.time_patched_call(lambda: fit(views, backend, options.preset))
        serial_seconds = seconds - pool.total_seconds.total()
        print(
            f"\nPartitioned for {core_count} cores, {serial_seconds:.2f} s is serial: "
            f"{serial_seconds / single_core_seconds:.1%} of the time on one."
        )
        print(f"The model gives {serial_seconds + pool.makespans.total():.1f} s.\n")
        print("| tasks | seconds | makespan |\n|---|---|---|")
        for name, seconds in pool.total_seconds.most_common():
            print(f"| {name} | {seconds:.2f} | {pool.makespans[name]:.2f} |")


if __name__ == "__main__":
    main()

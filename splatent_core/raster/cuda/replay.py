"""Recording a fit step as a CUDA graph and replaying it, which removes the Python overhead per step."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from ...progress import Progress
from ..reference.steps import Step, StepInputs, StepRunner
from .launch import get_warp_stream

type Task = Callable[[], None]
type Recorder = Callable[[Task], Task]
"""Runs the task, and returns a function that repeats its operations on the same memory."""

CAPACITY_HEADROOM = 1.4
"""A recorded step's buffer length, as a multiple of the largest count so far."""


class BufferCapacity:
    """The allocated length of buffers whose required length is computed on the device.

    A graph cannot read that count on the host, so the length is frozen while recording, and kernels flag overflows.
    """

    def __init__(self, device: torch.device) -> None:
        self.usage = torch.zeros(2, dtype=torch.int64, device=device)
        """Written by kernels: the largest count so far, and 1 if a count has exceeded its buffer."""
        self._fixed_length: int | None = None

    def get_length(self, count: Tensor) -> int:
        """The length to allocate for `count` entries. It synchronises with the device, unless the length is frozen."""
        return int(count) if self._fixed_length is None else self._fixed_length

    @contextmanager
    def freeze_length(self) -> Iterator[None]:
        self._fixed_length = round(CAPACITY_HEADROOM * int(self.usage[0]))
        try:
            yield
        finally:
            self._fixed_length = None

    def clear_overflow(self) -> bool:
        """Reset the overflow flag, and return whether it was set."""
        if has_overflowed := bool(self.usage[1]):
            self.usage[1].zero_()
        return has_overflowed


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    stream = torch.cuda.Stream(device)
    get_warp_stream(stream)  # Warp must not register a stream during its capture.
    return stream


class GraphRecorder:
    """A Recorder of CUDA graphs. Unlike `torch.cuda.graph`, it neither collects garbage nor empties torch's cache."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_graph: torch.cuda.CUDAGraph | None = None
        """Keeps alive the memory pool that all graphs share. No tensor in it outlives a step."""

    def __call__(self, task: Task) -> Task:
        graph, pool = torch.cuda.CUDAGraph(), self._last_graph.pool() if self._last_graph else None
        with torch.cuda.stream(_get_capture_stream(self._device)):
            # ComfyUI's server queries the device's memory from another thread.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                task()
            finally:
                graph.capture_end()
        self._last_graph = graph
        graph.replay()
        return graph.replay


class ReplayRunner(StepRunner):
    """For each variant and input shape, runs the first step eagerly, records the second, and replays the rest."""

    def __init__(self, recorder: Recorder, capacity: BufferCapacity, progress: Progress) -> None:
        super().__init__(progress)
        self._recorder, self._capacity = recorder, capacity
        self._state: Hashable = None
        self._recordings: dict[Hashable, tuple[StepInputs, Task] | None] = {}

    def run_segment(self, run_steps: Task, mutated: Sequence[Tensor]) -> None:
        """A replay that overflows its buffers drops splats, so its segment is rolled back and run again."""
        checkpoint = [tensor.detach().clone() for tensor in mutated]
        run_steps()
        while self._capacity.clear_overflow():
            self._recordings = {}
            for tensor, saved in zip(mutated, checkpoint, strict=True):
                tensor.detach().copy_(saved)
            run_steps()

    def run_step(self, step: Step, inputs: StepInputs, variant: Hashable, state: Hashable) -> None:
        if state != self._state:
            self._state, self._recordings = state, {}
        key = variant, *((name, value.shape) for name, value in inputs.items())
        if key not in self._recordings:
            self._recordings[key] = None
            super().run_step(step, inputs, variant, state)  # Warm-up: loads kernels, fills caches, measures the count.
        elif recording := self._recordings[key]:
            static_inputs, replay = recording
            for name, value in inputs.items():
                static_inputs[name].copy_(value)
            replay()
        else:
            static_inputs = {name: value.clone() for name, value in inputs.items()}
            with self._capacity.freeze_length():
                self._recordings[key] = static_inputs, self._recorder(lambda: step(static_inputs))

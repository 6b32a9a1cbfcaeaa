"""Tensors are freed by reference counting alone, because GPU memory pressure does not trigger garbage collection."""

import gc
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from support.helpers import QUICK_CONFIG, render_gaussians_only

from splatent_core.errors import SplatentError
from splatent_core.fit.fitting import fit
from splatent_core.motions import camera_path
from splatent_core.ops.memory import require_frame_memory, wrap_oom_errors
from splatent_core.refine.renderer import Renderer, RenderOptions
from splatent_core.refine.warp import ReferenceRefiner


def count_tensor_bytes():
    """Return the total storage size of all live tensors."""
    storages = (
        tensor.untyped_storage() for tensor in gc.get_objects() if type(tensor) in (torch.Tensor, torch.nn.Parameter)
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@contextmanager
def assert_memory_released():
    """Disable garbage collection, yield the initial tensor bytes, and assert that the block leaks under 10 kB."""
    gc.collect()
    gc.disable()
    try:
        initial_bytes = count_tensor_bytes()
        yield initial_bytes
        assert count_tensor_bytes() < initial_bytes + 10_000
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_cancelled_fit_frees_its_memory(views, backend):
    def cancel_halfway(done, total, preview=None):
        if done > total / 2:
            peaks.append(count_tensor_bytes())
            raise KeyboardInterrupt

    peaks, config = [], replace(QUICK_CONFIG, steps=20)
    fit(views.select_views(range(3)), backend, config)  # Warm up: kernel compilation creates reference cycles.
    with assert_memory_released() as initial_bytes, suppress(KeyboardInterrupt):
        fit(views, backend, config, progress=cancel_halfway)
    assert peaks[0] > initial_bytes + 1_000_000


@pytest.mark.parametrize("refined", [True, False])
@pytest.mark.slow
def test_memory_does_not_grow_with_path_length(scene, splatter, refined):
    camera, peaks = camera_path(scene, "orbit", 1), []
    deque(ReferenceRefiner(splatter).frames(camera), 0), deque(render_gaussians_only(splatter, camera), 0)
    for count in (8, 40):
        with assert_memory_released():
            frames = Renderer(splatter, RenderOptions("reference" if refined else "none")).render_frames(
                camera[[0] * count]
            )
            # The minimum, because a worker thread may still reference its last task for a moment.
            peaks.append(min(count_tensor_bytes() for index, _ in enumerate(frames) if index >= count - 3))
    assert peaks[1] < peaks[0] + 100_000


def test_frames_are_compared_with_free_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 << 30, available=1 << 30))
    require_frame_memory(10, (1920, 1080), 3)
    with pytest.raises(SplatentError, match="need 1.9 GB, which is more memory than the 1.0 GB that is free"):
        require_frame_memory(81, (1920, 1080), 3)


def test_the_cpu_allocators_error_names_a_setting():
    with pytest.raises(SplatentError, match="out of memory. Lower `frames`"), wrap_oom_errors("`frames`"):
        torch.empty(1 << 60, dtype=torch.uint8)

"""Recording and replaying fit steps. Without a GPU, `Tape` simulates a CUDA graph."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.helpers import CPU, QUICK_CONFIG, BlockVae
from support.rendering import compute_mean_psnr
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from splatent_core.bake.baking import bake_splat
from splatent_core.bake.presets import BakeConfig
from splatent_core.demo import render_demo_views
from splatent_core.fit.fitting import fit
from splatent_core.fit.presets import PaperFitConfig
from splatent_core.raster.backends import choose_backend

wp = pytest.importorskip("warp")

from splatent_core.raster.cuda import replay  # noqa: E402
from splatent_core.raster.cuda.backend import CudaBackend  # noqa: E402
from splatent_core.raster.cuda.launch import enable_cpu_blocks  # noqa: E402

SYNCHRONIZING_OPERATIONS = (
    "_local_scalar_dense",
    "nonzero",
    "lift_fresh",
    "masked_select",
    "unique",
    "linalg_inv",
    "is_nonzero",
)


class Tape(TorchDispatchMode):
    """Records torch operations and Warp launches, and replays them on the same memory. Rejects host synchronisation."""

    replay_count = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert not any(name in operation.__name__ for name in SYNCHRONIZING_OPERATIONS), (
            f"{operation} would synchronise with the host"
        )
        result = operation(*arguments, **options or {})
        if operation.namespace == "aten" and not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.calls.append((operation, arguments, options or {}, result))
        return result

    def record_launch(self, launch, *arguments, **options):
        self.calls.append((launch, arguments, options, None))
        launch(*arguments, **options)

    @torch.no_grad()
    @enable_cpu_blocks()
    def replay_calls(self):
        Tape.replay_count += 1
        for operation, arguments, options, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def record_on_tape(task):
    with Tape() as tape, patch.object(wp, "launch", partial(tape.record_launch, wp.launch)):
        task()
    return tape.replay_calls


class TapeBackend(CudaBackend):
    def create_recorder(self):
        return record_on_tape


@pytest.fixture
def overflows(monkeypatch):
    """A list of each segment's overflow flag. Recordings get no headroom, so that some overflow."""
    results, clear_overflow = [], replay.BufferCapacity.clear_overflow
    monkeypatch.setattr(replay, "CAPACITY_HEADROOM", 1)
    monkeypatch.setattr(
        replay.BufferCapacity, "clear_overflow", lambda self: results.append(clear_overflow(self)) or results[-1]
    )
    return results


@pytest.mark.parametrize(
    "config",
    [
        replace(QUICK_CONFIG, steps=200, fine_steps=20, max_gaussians=600, pixel_count=150),
        PaperFitConfig(steps=40, steps_per_sh_degree=11, densify_from=10, densify_every=15, reset_opacity_every=25),
    ],
)
@pytest.mark.slow
def test_replayed_fit_equals_eager_fit_with_buffer_overflows(config, overflows):
    view_subset = render_demo_views(48).select_views(range(5)).encode_latents(BlockVae())
    mattes = tuple(torch.full_like(photo[..., :2], 255) for photo in view_subset.photos)
    view_subset = replace(
        view_subset, points=view_subset.points[::40], point_colours=view_subset.point_colours[::40], mattes=mattes
    )
    Tape.replay_count = 0
    eager, replayed = (fit(view_subset, backend("cuda", CPU), config) for backend in (CudaBackend, TapeBackend))
    assert Tape.replay_count >= 10 and any(overflows)
    for part in ("gaussians", "corrections"):
        torch.testing.assert_close(vars(getattr(replayed, part)), vars(getattr(eager, part)), rtol=0, atol=0)


@pytest.mark.slow
def test_replayed_bake_equals_eager_bake(backend):
    views = render_demo_views(48).select_views(range(5))
    views = replace(views, mattes=tuple(torch.full_like(photo[..., :2], 255) for photo in views.photos))
    scene = fit(views, backend, replace(QUICK_CONFIG, steps=20, max_gaussians=600, pixel_count=150))
    Tape.replay_count = 0
    eager, replayed = (
        bake_splat(scene, backend_type("cuda", CPU), BakeConfig(steps=76, max_gaussians=1), 1_000)
        for backend_type in (CudaBackend, TapeBackend)
    )
    assert Tape.replay_count >= 30 and len(eager) > len(scene.gaussians)
    torch.testing.assert_close(vars(replayed), vars(eager), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.slow
def test_cuda_graph_fit_matches_cpu_with_buffer_overflows(views, held_out_views, overflows):
    backends = choose_backend("cuda", "cuda"), choose_backend("cpu", "numba")
    actual, expected = (
        compute_mean_psnr(fit(views, backend, QUICK_CONFIG), backend, held_out_views) for backend in backends
    )
    assert actual == pytest.approx(expected, abs=0.4) and any(overflows)

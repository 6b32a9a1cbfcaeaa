"""Parity of each compiled backend's operations with the reference, and compilation of the Warp kernels."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from support.helpers import QUICK_CONFIG, needs_warp
from support.rendering import compute_mean_psnr

from splatent_core.demo import create_demo_cameras, render_demo_views, render_views
from splatent_core.fit.fitting import fit
from splatent_core.raster.backends import choose_backend
from splatent_core.raster.reference import backend as reference
from splatent_core.raster.reference.warp import Composition
from splatent_core.raster.self_test import operations
from splatent_core.raster.self_test.operations import OPERATIONS, SeededInputs, measure_errors

VARIANTS = {operation.__name__: operation for operation in OPERATIONS} | {
    "one neighbour": partial(operations.run_surface_loss, neighbour_count=1, has_mattes=False),
    "two neighbours": partial(operations.run_surface_loss, neighbour_count=2),
    "five neighbours": partial(operations.run_surface_loss, neighbour_count=5, has_mattes=False),
    "harmonics of degree 0": partial(operations.run_render, band_count=1),
    "harmonics of degree 2": partial(operations.run_render, band_count=9),
    "one reference": partial(operations.run_blend, reference_count=1),
}
CPU_TOLERANCES = {
    operations.run_render_raw: 2e-5,
    operations.run_render: 1e-5,
    operations.run_harmonics: 1e-6,
    operations.run_features: 5e-6,
    operations.run_poses: 3e-6,
    operations.run_surface_loss: 3e-5,
    operations.run_steps: 5e-6,
    operations.run_stereo: 1e-6,
    operations.run_surfaces: 2e-6,
    operations.run_blend: 1e-5,
    operations.run_compose: 2e-5,
}
"""Bounds on the relative L1 error: about ten times the largest that either CPU backend measures on x86."""
DISCONTINUOUS_OUTPUTS = "gradient of disparity", "gradient of alpha", "gradient of the transfers"
"""Gradients of the depth losses, which jump where rounding flips a sign or a threshold. One flip gives 9e-4."""
DISCONTINUOUS_TOLERANCE = GPU_TOLERANCE = 2e-3


def get_tolerance(backend, operation, output_name):
    if backend.device.type != "cpu":
        return GPU_TOLERANCE
    if output_name in DISCONTINUOUS_OUTPUTS:
        return DISCONTINUOUS_TOLERANCE
    return CPU_TOLERANCES[operation.func if isinstance(operation, partial) else operation]


@pytest.fixture(
    params=[
        ("cpu", "numba"),
        pytest.param(("cpu", "cuda"), marks=needs_warp),
        pytest.param(("cuda", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def compiled_backend(request):
    """Each (device, backend name) that can run here: numba, Warp on its CPU device, and Warp on a GPU."""
    return choose_backend(*request.param)


@pytest.mark.parametrize("size", [pytest.param((45, 34), marks=pytest.mark.slow), (16, 9)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_operation_matches_reference(compiled_backend, variant, size):
    if (compiled_backend.name, variant) == ("numba", "five neighbours"):
        pytest.skip("the numba kernels support at most three neighbours, which is the most that a fit uses")
    errors = measure_errors(VARIANTS[variant], compiled_backend, partial(SeededInputs, size=size))
    tolerances = {name: get_tolerance(compiled_backend, VARIANTS[variant], name) for name in errors}
    assert errors and all(error < tolerances[name] for name, error in errors.items()), errors


def test_non_finite_and_off_screen_splats_render_zero_alpha(compiled_backend):
    inputs = SeededInputs(compiled_backend.device)
    inputs.raw[0], inputs.raw[0, ::3] = 1e6, torch.nan
    assert not compiled_backend.render_raw(inputs.raw, inputs.cameras[0].projections, inputs.size, None)[:, 4].any()


def test_frame_without_references_equals_fill_colour(compiled_backend):
    inputs = SeededInputs(compiled_backend.device, (9, 1))
    colour = inputs.sample_uniform(1, 3, 1, 5)
    fill = inputs.sample_uniform(1, 4, 1, 9)
    ones = torch.ones(1, 3, device=compiled_backend.device)
    fill[:, 3] = 0
    planes = colour, colour[:, :1], 0 * fill[:, :1], fill, inputs.create_transfers(1)[:1]
    images, holes, _ = compiled_backend.compose_frames(Composition(inputs.size, *planes, [[]], ones, 0.5))
    assert torch.allclose(images, fill[:, :3], atol=1e-6) and holes.all()


def test_batch_size_is_limited_by_free_memory(compiled_backend, monkeypatch):
    monkeypatch.setattr(reference, "get_free_memory", lambda device: 1_000)
    assert [compiled_backend.get_batch_size(2, item_bytes) for item_bytes in (1, 300, 10**9)] == [2, 1, 1]
    assert compiled_backend.get_frame_batch_size(1) > 1 == compiled_backend.get_frame_batch_size(300)


@needs_warp
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_warp_fit_and_refinement_match_numba(device):
    views = render_demo_views(48).select_views(range(6))
    test_view = render_views(create_demo_cameras(max_side=48, phase=0.5)[2], 48)
    config = replace(QUICK_CONFIG, steps=90, max_gaussians=1_500, pixel_count=800)
    backends = choose_backend(device, "cuda"), choose_backend("cpu", "numba")
    actual, expected = (compute_mean_psnr(fit(views, backend, config), backend, test_view) for backend in backends)
    assert actual == pytest.approx(expected, abs=0.4) and actual > 20


@needs_warp
@pytest.mark.slow
def test_warp_kernels_compile_for_each_architecture(tmp_path):
    """Turing, Ampere, Ada, Hopper and Blackwell. Each architecture takes about ten seconds of one core."""
    script = Path(__file__).parents[2] / "tools/compile_kernels.py"

    def compile_kernels(architecture):
        subprocess.run([sys.executable, script, architecture, tmp_path / architecture], check=True)
        return len(list((tmp_path / architecture).glob("*.cubin")))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        assert set(pool.map(compile_kernels, ["75", "80", "86", "89", "90", "120"])) == {14}

"""GPU code paths on a simulated device: device placement, kernel launch counts and waits (host synchronisations)."""

from dataclasses import replace

import pytest
import torch
from support.helpers import CPU, QUICK_CONFIG, BlockVae, needs_warp
from support.rendering import MINIMAL_CONFIG, compute_mean_psnr
from support.simulated_device import (
    SIMULATED_DEVICE,
    count_operations,
    count_step_operations,
    create_torch_backend,
    simulate_cuda_backend,
    simulate_device,
)

from splatent_core.bake.baking import bake_splat
from splatent_core.bake.presets import BakeConfig
from splatent_core.demo import render_demo_views
from splatent_core.direct.framing import Framing
from splatent_core.edit.extend import add_views
from splatent_core.edit.noise import generate_scene_noise
from splatent_core.edit.repaint import repaint_scene
from splatent_core.fit.densify import Densifier
from splatent_core.fit.fitting import enable_seeded_optimization, fit
from splatent_core.fit.initialization import initialize_dense, initialize_sparse
from splatent_core.fit.presets import PaperFitConfig
from splatent_core.motions import camera_path
from splatent_core.progress import ignore_progress
from splatent_core.raster.reference.backend import Backend
from splatent_core.raster.self_test.operations import check_backend
from splatent_core.refine.passes import PASS_NAMES
from splatent_core.refine.renderer import Renderer, RenderOptions
from splatent_core.refine.stacking import stack_frames
from splatent_core.splat import Splatter


def test_simulation_rejects_mixed_devices_and_counts_operations():
    with simulate_device():
        device_tensor = torch.ones(3, device=SIMULATED_DEVICE)
        with pytest.raises(AssertionError, match="add mixes devices"):
            device_tensor + torch.ones(3)
        with count_operations() as counts:
            assert (device_tensor[1:] * 2 + torch.tensor(1.0)).tolist() == [3, 3]
    assert counts == {"launches": 3, "waits": 1}


@pytest.mark.slow
def test_torch_backend_passes_self_test():
    with simulate_device():
        check_backend(Backend("torch", SIMULATED_DEVICE))


@needs_warp
@pytest.mark.slow
def test_cuda_backend_passes_self_test():
    with simulate_cuda_backend() as backend:
        check_backend(backend)


@pytest.mark.parametrize("has_mattes", [False, True])
@pytest.mark.slow
def test_fit_quality_matches_cpu(views, held_out_views, has_mattes):
    view_subset = replace(views.select_views(range(6)), points=views.points[:0], point_colours=views.point_colours[:0])
    if has_mattes:
        matte = torch.full_like(view_subset.photos[0][..., :2], 255)
        matte[:9, :, 0] = matte[:, :9, 1] = 0
        view_subset = replace(view_subset, mattes=(matte,) * 6)
    cpu_backend, test_views = Backend("torch", CPU), held_out_views.select_views([0])
    with simulate_device():
        scene = fit(view_subset.encode_latents(BlockVae()), create_torch_backend(), MINIMAL_CONFIG)
        actual = compute_mean_psnr(scene, create_torch_backend(), test_views)
    expected = compute_mean_psnr(fit(view_subset, cpu_backend, MINIMAL_CONFIG), cpu_backend, test_views)
    assert actual == pytest.approx(expected, abs=0.3)


@pytest.mark.slow
def test_frames_edits_and_noise_match_cpu(scene, backend, monkeypatch):
    """Densification is disabled: if rounding changed one split, all later splits would get different random offsets."""
    monkeypatch.setattr(Densifier, "clone_and_split", lambda *_, **__: None)
    vae, path = BlockVae(), camera_path(scene, "orbit", 3)

    def compute_outputs(backend):
        splatter = Splatter(scene, backend)
        unrefined, refined = (
            stack_frames(Renderer(splatter, RenderOptions(name)), path, PASS_NAMES) for name in ("none", "reference")
        )
        painted = repaint_scene(scene, -unrefined.latents[:1], vae, backend, path[0])
        extended = add_views(scene, path[1], refined.images[1:2].movedim(-1, 1), backend, vae, 4)
        assert generate_scene_noise(splatter, path, 4, (20, 13), 0).std() == pytest.approx(1, abs=0.1)
        return (
            unrefined.latents,
            refined.images,
            painted.latent_features,
            Splatter(extended, backend).render_latents(path),
        )

    with simulate_device():
        device_outputs = compute_outputs(create_torch_backend())
    for actual, expected in zip(device_outputs, compute_outputs(backend), strict=True):
        assert actual.device == CPU and (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.slow
def test_bake_matches_cpu(scene, backend):
    matte = torch.full_like(scene.views.photos[0][..., :2], 255)
    matte[:60, :, 0] = matte[:, :9, 1] = 0
    views = replace(scene.views.select_views(range(4)), mattes=(matte,) * 4)
    subset = replace(scene, views=views, corrections=scene.corrections[[0, 1, 2, 3]], latent_features=None)
    config, cameras = BakeConfig(steps=8, max_gaussians=1), Splatter(subset, backend).input_cameras.to_device(CPU)
    with simulate_device():
        device_gaussians = bake_splat(subset, create_torch_backend(), config, 1_000)
    actual, expected = (
        Backend("torch", CPU).render_gaussians(gaussians, cameras[0])
        for gaussians in (device_gaussians, bake_splat(subset, backend, config, 1_000))
    )
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.slow
def test_paper_preset_returns_cpu_features(views):
    config = PaperFitConfig(steps=12, steps_per_sh_degree=3, densify_from=4, densify_every=4, reset_opacity_every=8)
    with simulate_device():
        scene = fit(views.select_views(range(3)).encode_latents(BlockVae()), create_torch_backend(), config)
    assert scene.latent_features.device == CPU and scene.latent_features.abs().max() > 0


@needs_warp
@pytest.mark.slow
def test_stereo_initialization_launch_and_wait_counts():
    """Without sparse points, so that both plane sweeps run."""
    views = render_demo_views(32)
    views = replace(views, points=views.points[:0], point_colours=views.point_colours[:0])
    with simulate_cuda_backend() as backend, enable_seeded_optimization(0), count_operations() as counts:
        space, sparse = initialize_sparse(views, backend, ignore_progress)
        initialize_dense(views, space, sparse, QUICK_CONFIG.max_gaussians, backend, ignore_progress)
    assert 0 < counts["launches"] < 500 and counts["waits"] <= 27


@needs_warp
def test_fit_step_launch_and_wait_counts():
    """Measured while poses are optimised and densification statistics accumulate, when a step has the most launches."""
    config = replace(QUICK_CONFIG, steps=600, max_gaussians=1_000, pixel_count=600)
    with simulate_cuda_backend() as backend:
        counts = count_step_operations(render_demo_views(32).select_views(range(6)), backend, config, range(3, 9))
    assert 0 < counts["launches"] <= 80 and counts["waits"] == 0


@needs_warp
@pytest.mark.slow
def test_frame_launch_and_wait_counts(scene):
    """The counts include preparing the references and rendering the passes."""
    path = camera_path(scene, "orbit", 81, Framing(160, 96))
    small = replace(scene, gaussians=scene.gaussians[torch.arange(0, len(scene.gaussians), 4)])
    with simulate_cuda_backend() as backend, count_operations() as counts:
        stack_frames(Renderer(Splatter(small, backend)), path, ("holes", "depth"))
    assert 0 < counts["launches"] / len(path) <= 30 and counts["waits"] / len(path) < 1.7

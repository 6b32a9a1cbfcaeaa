"""The kernels of a training step, against the reference backend."""

from dataclasses import replace

import pytest
import torch
from raster.parity import COMPILED_BACKENDS, assert_relative_error
from support.helpers import CPU, REFERENCE_BACKEND

from splatent_core.cameras import Cameras
from splatent_core.fit.adam import Adam
from splatent_core.fit.targets import SurfaceTargets
from splatent_core.raster.backends import choose_backend
from splatent_core.raster.cpu import threads
from splatent_core.raster.reference import losses
from splatent_core.raster.reference.raw import COLOUR, LOG_SCALES, LOGIT_OPACITY, QUATERNIONS

BACKEND_CASES = [
    pytest.param((*case.values, thread_count), marks=case.marks, id=f"{'-'.join(case.values)}-{thread_count}")
    for case in COMPILED_BACKENDS
    for thread_count in ((1, 7) if "numba" in case.values else (1,))
]
"""Device, backend name and thread count. Only the numba kernels partition their work by thread count."""


@pytest.fixture(params=BACKEND_CASES)
def tested_backend(request, monkeypatch):
    device, name, thread_count = request.param
    backend = choose_backend(device, name)
    monkeypatch.setattr(threads, "get_thread_count", lambda: thread_count)
    torch.manual_seed(0)
    return backend


@pytest.mark.parametrize("shape", [(2, 3, 37, 50), (1, 3, 4, 3), (1, 3, 130, 17)])
def test_photometric_loss_matches_reference(tested_backend, shape):
    inputs = torch.rand(2, *shape)

    def compute_results(backend):
        images, photos = inputs.to(backend.device)
        loss = backend.compute_photometric_loss(images.requires_grad_(), photos)
        return loss, *torch.autograd.grad(3 * loss, images)

    assert_relative_error(compute_results(tested_backend), compute_results(REFERENCE_BACKEND), 1e-4)


def compute_surface_outputs(backend, views, cameras, indices):
    """The loss, the exposure sums, and the gradients of each plane and of the poses, all on the CPU."""
    torch.manual_seed(0)
    view_count, size, device = len(indices), cameras.sizes[indices[0]], backend.device
    alpha = 0.2 + 0.8 * torch.rand(view_count, 1, *size[::-1])
    colour = torch.stack([views.get_image(index, CPU, size) for index in indices])
    disparity = 0.3 + 0.2 * torch.rand_like(alpha)
    planes = torch.cat([(colour + 0.05 * torch.randn_like(colour)) * alpha, disparity * alpha, alpha], 1).to(device)
    offsets = torch.zeros(len(cameras), 6, device=device, requires_grad=True)
    gains = (0.8 + 0.4 * torch.rand(len(cameras), 3)).to(device)
    targets = SurfaceTargets(views, cameras.to_device(device), {1: 0.3 + 0.2 * torch.rand(1, 1, 5, 7)}, backend)
    backgrounds = torch.rand(view_count, 3).to(device)
    _, batch = targets.create_batch(backend, size, torch.tensor(indices, device=device), offsets, gains, backgrounds)
    loss, exposure = backend.compute_surface_loss(planes.requires_grad_(), batch)
    grad_planes, grad_poses = torch.autograd.grad(3 * loss, (planes, offsets))
    return [output.cpu() for output in (loss, exposure, *grad_planes.unbind(1), grad_poses)]


@pytest.mark.parametrize(
    ("view_count", "size"),
    [(2, (160, 104)), (3, (32, 2)), pytest.param(6, (153, 102), marks=pytest.mark.slow), (4, (9, 1))],
)
@pytest.mark.parametrize("has_mattes", [False, True])
def test_surface_loss_matches_reference(tested_backend, views, view_count, size, has_mattes):
    views = views.select_views(range(view_count))
    if has_mattes:
        matte = (600 * torch.rand(4, 5, 2)).clamp(max=255).byte().repeat_interleave(26, 0).repeat_interleave(32, 1)
        views = replace(views, mattes=(matte,) * view_count)
    cameras = views.cameras.to_device(CPU).resize_to([size] * view_count)
    actual = compute_surface_outputs(tested_backend, views, cameras, [1, 0])
    expected = compute_surface_outputs(REFERENCE_BACKEND, views, cameras, [1, 0])
    assert_relative_error(actual[:5], expected[:5], 1e-3)
    assert_relative_error(actual[5:], expected[5:], 0.02)


def test_each_depth_term_contributes_to_the_gradient(tested_backend, views, monkeypatch):
    """Photos are black, because the much larger reprojection gradient could hide an error in the other terms."""
    views = replace(views.select_views(range(4)), photos=(torch.zeros_like(views.photos[0]),) * 4)
    cameras = views.cameras.to_device(CPU).resize_to([(49, 37)] * 4)

    def compute_disparity_gradient(backend):
        return compute_surface_outputs(backend, views, cameras, [1, 0])[5]

    actual = compute_disparity_gradient(tested_backend)
    assert_relative_error([actual], [compute_disparity_gradient(REFERENCE_BACKEND)], 1e-4)
    for weight_name in ("DEPTH_TV_WEIGHT", "STEREO_WEIGHT"):
        with monkeypatch.context() as patch:
            patch.setattr(losses, weight_name, 0)
            assert (compute_disparity_gradient(REFERENCE_BACKEND) - actual).norm() > 0.1 * actual.norm()


def test_buffer_reuse_across_view_sizes_leaves_no_stale_values(tested_backend, views):
    views = views.select_views(range(4))
    cameras = views.cameras.to_device(CPU)
    wide_cameras, narrow_cameras = cameras[[0, 1]].resize_to([(45, 30)] * 2), cameras[[2, 3]].resize_to([(34, 30)] * 2)
    cameras = Cameras.concatenate([wide_cameras, narrow_cameras])
    with tested_backend.open_fit_context() as fit_backend:
        for indices in ([0, 1], [2, 3], [1]):
            actual = compute_surface_outputs(fit_backend, views, cameras, indices)
            assert_relative_error(actual, compute_surface_outputs(tested_backend, views, cameras, indices), 1e-6)


def test_render_raw_matches_reference(tested_backend, views):
    cpu_cameras, cpu_raw = views.cameras[[0, 9]].to_device(CPU).scale_resolution(0.5), torch.randn(14, 2_101)
    cpu_raw[LOG_SCALES:QUATERNIONS] = 0.5 * cpu_raw[LOG_SCALES:QUATERNIONS] - 3.5
    weights = torch.randn(2, 5, *cpu_cameras.size[::-1])

    def compute_results(backend):
        cameras, raw = cpu_cameras.to_device(backend.device), cpu_raw.to(backend.device).detach().requires_grad_()
        poses, statistics = cameras.world_to_camera.detach().requires_grad_(), raw.new_ones(2, raw.shape[1])
        planes = backend.render_raw(raw, replace(cameras, world_to_camera=poses).projections, cameras.size, statistics)
        grad_raw, grad_poses = torch.autograd.grad(planes, (raw, poses), weights.to(backend.device))
        fields = grad_raw.tensor_split([LOG_SCALES, QUATERNIONS, LOGIT_OPACITY, COLOUR])
        return planes.detach(), *fields, grad_poses, *statistics.cpu()

    actual, expected = compute_results(tested_backend), compute_results(REFERENCE_BACKEND)
    assert_relative_error(actual[:-1], expected[:-1], 2e-3)
    assert (actual[-1] != expected[-1]).float().mean() < 0.01 < (expected[-1] == 3).float().mean()


@pytest.mark.parametrize(
    "tested_backend", [pytest.param(("cpu", "torch", 1), id="reference"), *BACKEND_CASES], indirect=True
)
def test_adam_matches_torch_adamw(tested_backend):
    initial_values, rates = torch.randn(2, 10_007).to(tested_backend.device), (0.01, 0.2)
    optimizer = Adam(initial_values, (0.8, 0.99), 1e-12, weight_decay=0.5)
    optimizer.learning_rates[:, 0] = torch.tensor(rates)
    rows = [row.clone() for row in initial_values]
    groups = [{"params": [row], "lr": rate} for row, rate in zip(rows, rates, strict=True)]
    torch_optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.99), eps=1e-12, weight_decay=0.5)
    for _ in range(5):
        rows[0].grad, rows[1].grad = optimizer.values.grad = torch.randn_like(initial_values)
        optimizer.step(tested_backend)
        torch_optimizer.step()
    assert torch.allclose(optimizer.values, torch.stack(rows), atol=1e-5)

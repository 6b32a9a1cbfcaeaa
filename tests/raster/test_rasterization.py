"""Compositing, projection and feature rendering, against dense oracles and the reference backend."""

from dataclasses import replace

import pytest
import torch
from raster.parity import COMPILED_BACKENDS, assert_relative_error
from support.helpers import REFERENCE_BACKEND

from splatent_core.cameras import Cameras
from splatent_core.gaussians import Gaussians, evaluate_sh
from splatent_core.raster import backends
from splatent_core.raster.candidates import get_unavailable_reason
from splatent_core.raster.cpu import composite as numba_compositor
from splatent_core.raster.cuda import gsplat_compositor
from splatent_core.raster.reference import composite as reference
from splatent_core.raster.reference.projection import (
    MIN_ALPHA,
    Splats,
    convert_quaternions_to_matrices,
    project_gaussians,
)

needs_gsplat = pytest.mark.skipif(
    bool(get_unavailable_reason("gsplat", backends.get_default_device())), reason="needs gsplat's kernels"
)
COMPOSITORS = [
    *COMPILED_BACKENDS,
    pytest.param("cuda", "torch", marks=pytest.mark.gpu),
    pytest.param("cuda", "gsplat", marks=[pytest.mark.gpu, needs_gsplat]),
]


def create_random_splats(seed, view_count=2, splat_count=60, channel_count=3, size=(37, 21), dtype=torch.float32):
    """Splats and their features. Sizes range from sub-pixel to larger than the image, and some are off screen."""
    random = torch.rand(
        view_count, 7 + channel_count, splat_count, generator=torch.Generator().manual_seed(seed), dtype=dtype
    )
    x, y = (random[:, 0] * 1.4 - 0.2) * size[0], (random[:, 1] * 1.4 - 0.2) * size[1]
    a, c = (0.003 * 600 ** random[:, 2:4]).unbind(1)
    gaussians2d = torch.stack([x, y, a, 1.8 * (random[:, 4] - 0.5) * (a * c).sqrt(), c, 0.99 * random[:, 5]], 1)
    return Splats(gaussians2d, 1 + random[:, 6], size), random[:, 7:].clone()


def composite_dense(splats, features):
    """Evaluate every splat at every pixel, in depth order."""
    width, height = splats.size
    images = []
    for gaussians2d, depths, values in zip(splats.gaussians2d, splats.depths, features, strict=True):
        image, transmittance = values.new_zeros(len(values), height, width), values.new_ones(height, width)
        for index in depths.argsort(stable=True):
            x, y, a, b, c, opacity = gaussians2d[:, index]
            dx, dy = torch.arange(width).to(x) + 0.5 - x, torch.arange(height).to(y)[:, None] + 0.5 - y
            alpha = opacity * torch.exp(-(a * dx**2 + c * dy**2) / 2 - b * dx * dy)
            alpha = alpha * (alpha >= MIN_ALPHA)
            image = image + values[:, index, None, None] * alpha * transmittance
            transmittance = transmittance * (1 - alpha)
        images.append(torch.cat([image, 1 - transmittance[None]]))
    return torch.stack(images)


def compute_outputs(composite, splats, features, device="cpu"):
    """The image, the gradients of the six gaussians2d fields, and the features' gradient, all on the CPU."""
    gaussians2d, features = (value.detach().to(device).requires_grad_() for value in (splats.gaussians2d, features))
    image = composite(Splats(gaussians2d, splats.depths.to(device), splats.size), features)
    weights = torch.randn(image.shape, generator=torch.Generator().manual_seed(1)).to(image)
    gradients = torch.autograd.grad(image, [gaussians2d, features], weights)
    return image.detach().cpu(), *gradients[0].cpu().unbind(1), gradients[1].cpu()


@pytest.mark.parametrize("seed", range(3))
def test_reference_matches_dense_oracle(seed):
    float64_case = create_random_splats(seed, dtype=torch.float64)
    assert_relative_error(
        compute_outputs(reference.composite_splats, *float64_case),
        compute_outputs(composite_dense, *float64_case),
        1e-9,
    )
    float32_case = create_random_splats(seed)
    assert_relative_error(
        compute_outputs(reference.composite_splats, *float32_case),
        compute_outputs(composite_dense, *float32_case),
        1e-3,
    )


def test_reference_gives_occluded_splats_zero_gradient():
    """The rounding error from earlier pixels must not reach the gradient of an occluded splat."""
    splats, features = create_random_splats(0, view_count=1, splat_count=24, size=(200, 150))
    splats.gaussians2d[:, 2:] = torch.tensor([1e-6, 0, 1e-6, 0.9])[:, None]
    grad_opacity = compute_outputs(reference.composite_splats, splats, features)[6][0]
    assert grad_opacity[splats.depths[0].argsort()[-4:]].abs().max() < 1e-6 * grad_opacity.abs().max()


@pytest.mark.slow
def test_reference_is_independent_of_chunk_size(monkeypatch):
    case = create_random_splats(0, dtype=torch.float64)
    expected = compute_outputs(reference.composite_splats, *case)
    monkeypatch.setattr(reference, "_VALUES_PER_CHUNK", 50_000)
    assert_relative_error(compute_outputs(reference.composite_splats, *case), expected, 1e-9)


def test_reference_passes_gradcheck():
    splats, features = create_random_splats(
        0, view_count=1, splat_count=8, channel_count=2, size=(7, 5), dtype=torch.float64
    )
    assert torch.autograd.gradcheck(
        lambda gaussians2d, values: reference.composite_splats(replace(splats, gaussians2d=gaussians2d), values),
        (splats.gaussians2d.requires_grad_(), features.requires_grad_()),
    )


@pytest.mark.parametrize(("device", "name"), COMPOSITORS)
@pytest.mark.parametrize(("view_count", "splat_count", "channel_count"), [(1, 40, 1), (3, 400, 4), (2, 60, 128)])
def test_compositor_matches_reference(device, name, view_count, splat_count, channel_count):
    case = create_random_splats(splat_count, view_count, splat_count, channel_count)
    composite = backends.choose_backend(device, name).composite
    assert_relative_error(
        compute_outputs(composite, *case, device), compute_outputs(reference.composite_splats, *case), 5e-3
    )


def test_numba_is_independent_of_thread_count(monkeypatch):
    case = create_random_splats(0, view_count=1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = compute_outputs(numba_compositor.composite_splats, *case)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert_relative_error(compute_outputs(numba_compositor.composite_splats, *case), expected, 1e-5)


def test_numba_retries_after_block_list_overflow(monkeypatch):
    case = create_random_splats(0)
    expected = compute_outputs(numba_compositor.composite_splats, *case)
    monkeypatch.setattr(numba_compositor, "_INITIAL_BLOCK_CAPACITY", 0)
    assert_relative_error(compute_outputs(numba_compositor.composite_splats, *case), expected, 0)


@pytest.mark.parametrize(("device", "name"), [("cpu", "torch"), *COMPILED_BACKENDS])
def test_offscreen_splats_give_zero_image_and_gradients(device, name):
    composite = backends.choose_backend(device, name).composite
    splats, features = create_random_splats(0)
    splats.gaussians2d[:, 0] += 1e6
    assert not any(part.any() for part in compute_outputs(composite, splats, features, device))


@pytest.mark.parametrize(("device", "name"), COMPILED_BACKENDS)
@pytest.mark.parametrize(("oversampling", "channel_count"), [(1, 16), (2, 48)])
@pytest.mark.slow
def test_feature_renderer_matches_reference(scene, splatter, device, name, oversampling, channel_count, monkeypatch):
    monkeypatch.setattr(numba_compositor, "_INITIAL_BLOCK_CAPACITY", 3_000)
    cameras = splatter.input_cameras[[0, 9]].resize_to([(21, 13)] * 2).scale_resolution(oversampling)
    features = torch.randn(len(scene.gaussians), channel_count, generator=torch.Generator().manual_seed(0))

    def compute_results(backend):
        splats = backend.project_gaussians(scene.gaussians.to(backend.device), cameras.to_device(backend.device))
        renderer = backend.create_feature_renderer(splats, oversampling, channel_count)
        values = features.to(backend.device)
        sums = torch.zeros_like(values)
        renderer.accumulate_adjoint(values, torch.cos, sums)
        return renderer.render_features(values), sums

    actual = compute_results(backends.choose_backend(device, name))
    assert_relative_error(actual, compute_results(REFERENCE_BACKEND), 2e-3)


def test_gsplat_compositor_converts_tensor_layouts(monkeypatch):
    """gsplat's torch implementation bins the splats, and the dense oracle replaces its CUDA kernel."""
    from gsplat.cuda import _torch_impl

    def rasterize_dense(centres, conics, colours, opacities, width, height, tile, offsets, order):
        assert colours.shape[-1] <= 32 and offsets.shape == (2, -(-height // tile), -(-width // tile))
        rank = torch.full(opacities.shape, torch.inf).flatten()
        rank[order.long()] = splats.depths.flatten()[order.long()]
        gaussians2d = torch.cat([centres, conics, (opacities * rank.view_as(opacities).isfinite())[..., None]], -1)
        binned_splats = Splats(gaussians2d.mT, rank.view_as(opacities), (width, height))
        image = composite_dense(binned_splats, colours.mT).movedim(1, -1)
        return image[..., :-1], image[..., -1:]

    monkeypatch.setattr(gsplat_compositor, "isect_tiles", _torch_impl._isect_tiles)
    monkeypatch.setattr(gsplat_compositor, "isect_offset_encode", _torch_impl._isect_offset_encode)
    monkeypatch.setattr(gsplat_compositor, "rasterize_to_pixels", rasterize_dense)
    splats, features = create_random_splats(0, splat_count=20, channel_count=40)
    assert_relative_error(
        compute_outputs(gsplat_compositor.composite_splats, splats, features),
        compute_outputs(reference.composite_splats, splats, features),
        1e-3,
    )


def test_projection_matches_monte_carlo_covariance():
    torch.manual_seed(0)
    K = torch.tensor([[300.0, 0, 90], [0, 280, 70], [0, 0, 1]])
    camera = Cameras.from_look_at(torch.tensor([[1.0, 2, 3]]), torch.zeros(3), torch.tensor([0.0, 0, 1]), K, (200, 150))
    mean, scales, quaternion = torch.tensor([[0.4, -0.3, 0.2]]), torch.tensor([[0.08, 0.02, 0.04]]), torch.randn(1, 4)
    gaussians = Gaussians(mean, scales, quaternion, torch.ones(1), torch.zeros(1, 1, 3))
    x, y, a, b, c, _ = project_gaussians(gaussians, camera.projections, camera.size).gaussians2d[0]
    points = mean + (scales * torch.randn(200_000, 3)) @ convert_quaternions_to_matrices(quaternion)[..., 0].T
    pixels = camera.projections[0] @ torch.cat([points.T, torch.ones(1, len(points))])
    pixels = pixels[:2] / pixels[2]
    assert torch.allclose(pixels.mean(1), torch.cat([x, y]), atol=0.1)
    assert torch.allclose(pixels.cov() + 0.3 * torch.eye(2), torch.cat([a, b, b, c]).view(2, 2).inverse(), atol=0.5)


@pytest.mark.parametrize(("device", "name"), COMPILED_BACKENDS)
def test_projection_matches_reference(views, device, name):
    """Compares gradients through a rendered image, because the kernels skip invisible Gaussians."""
    torch.manual_seed(0)
    backend = backends.choose_backend(device, name)
    cameras = views.cameras[[0, 9]].to_device(backend.device)
    leaves = [1.5 * torch.randn(300, 3), 0.2 * torch.rand(300, 3), torch.randn(300, 4), 1.02 * torch.rand(300)]
    *fields, poses = leaves = [leaf.to(device).requires_grad_() for leaf in (*leaves, cameras.world_to_camera)]
    gaussians = Gaussians(*fields, torch.zeros(300, 1, 3, device=device))
    weights = torch.randn(2, 2, *cameras.size[::-1]).to(device)

    def compute_results(projection_backend):
        splats = projection_backend.project_gaussians(gaussians, replace(cameras, world_to_camera=poses))
        image = backend.composite(splats, splats.depths.reciprocal()[:, None])
        return image.detach(), *torch.autograd.grad(image, leaves, weights)

    assert_relative_error(compute_results(backend), compute_results(REFERENCE_BACKEND), 2e-3)


def test_spherical_harmonics_match_gsplat():
    from gsplat.cuda._torch_impl import _spherical_harmonics

    torch.manual_seed(0)
    coefficients, means = torch.randn(50, 16, 3), torch.randn(50, 3)
    actual = evaluate_sh(coefficients, means, torch.zeros(1, 3))[0].T
    assert torch.allclose(actual, _spherical_harmonics(3, means, coefficients), atol=1e-5)

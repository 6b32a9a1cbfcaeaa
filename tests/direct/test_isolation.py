"""Isolated subjects: their mattes, frames, backgrounds, shadows, latents and exports."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from support.assertions import assert_equal
from support.cli import run_splatent
from support.helpers import QUICK_CONFIG, BlockVae, render_gaussians_only
from support.simulated_device import create_torch_backend, simulate_device

from splatent_core.bake.baking import bake_splat
from splatent_core.bake.presets import BakeConfig
from splatent_core.cameras import Cameras
from splatent_core.demo import render_views, trace_view
from splatent_core.demo.layout import create_primitive
from splatent_core.demo.materials import CHECKERBOARD, GLOBE
from splatent_core.demo.ray_tracer import BOX, SPHERE
from splatent_core.direct.crop import Box, crop_scene
from splatent_core.direct.crop_preview import draw_crop_preview
from splatent_core.direct.isolation import refit, shape
from splatent_core.direct.isolation.pipeline import isolate_subject
from splatent_core.direct.isolation.support import fit_support_plane
from splatent_core.direct.subject import parse_colour, set_subject
from splatent_core.edit.encoding import encode_scene
from splatent_core.errors import SplatentError
from splatent_core.fit.fitting import fit
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.refine.renderer import Renderer
from splatent_core.refine.stacking import stack_frames
from splatent_core.scene import TRANSPARENT
from splatent_core.splat import Splatter

pytestmark = pytest.mark.slow

WHITE, GREEN = (1.0, 1.0, 1.0), (0.0, 1.0, 0.0)
PRIMITIVES = np.array(
    [
        create_primitive(BOX, (0, 0, 0), (0.65, 0.16, 0.14), CHECKERBOARD, (0.05, 0.1, 0.6)),
        create_primitive(SPHERE, (0, 0, 0.25), (0.2, 0.2, 0.2), GLOBE, (0.02, 0.1, 0.42)),
    ]
)
"""A subject four times as long as it is wide. The first camera sees its end."""


def create_ring_cameras(count, phase=0.0):
    angles = (torch.arange(count).double() + phase) * (2 * torch.pi / count)
    centres, up = torch.stack([2 * angles.cos(), 2 * angles.sin(), 0 * angles + 1.2], 1), angles.new_tensor([0, 0, 1])
    K = angles.new_tensor([[180, 0, 80], [0, 180, 56], [0, 0, 1]])
    return Cameras.from_look_at(centres, 0.2 * up, up, K, (160, 112))


NEW_CAMERAS = create_ring_cameras(16, 0.5)[[1, 6, 11]]


def trace_masks(cameras):
    points = torch.stack([trace_view(camera.scale_resolution(2), PRIMITIVES)[1] for camera in cameras])
    is_subject = (points[..., 2] > 1e-3) & (points[..., :2].norm(dim=3) < 1)
    return torch.nn.functional.avg_pool2d(is_subject.float(), 2)


def render_stack(scene, backend, pass_names=("alpha",)):
    return stack_frames(Renderer(Splatter(scene, backend)), NEW_CAMERAS, pass_names)


def compute_iou(scene, backend):
    actual, expected = render_stack(scene, backend).passes["alpha"][..., 0], trace_masks(NEW_CAMERAS)
    assert all(ndimage.label(alpha > 0.5)[1] == ndimage.label(alpha <= 0.5)[1] == 1 for alpha in actual.numpy())
    return float(actual.minimum(expected).sum() / actual.maximum(expected).sum())


@pytest.fixture(scope="module")
def product(backend):
    views = render_views(create_ring_cameras(16), primitives=PRIMITIVES).encode_latents(BlockVae())
    return Splatter(fit(views, backend, replace(QUICK_CONFIG, steps=200, pixel_count=18_000)), backend)


@pytest.fixture(scope="module")
def isolated(product):
    return set_subject(product, None, None, WHITE)


def test_outline_matches_traced_truth_without_a_mask(isolated, backend):
    assert compute_iou(isolated, backend) > 0.95
    points = isolated.space.to_world_points(isolated.subject)
    assert points.amin(0).tolist() == pytest.approx([-0.65, -0.2, 0], abs=0.05)
    assert points.amax(0).tolist() == pytest.approx([0.65, 0.2, 0.65], abs=0.05)


def test_one_mask_of_the_end_selects_the_whole_length_and_survives_saving(product, backend, tmp_path):
    camera = product.scene.views.cameras[0]
    scene = set_subject(product, camera, trace_masks(camera), None, length=1.3)
    assert scene.gaussians is product.scene.gaussians
    save_scene(scene, tmp_path / "scene")
    assert_equal(loaded := load_scene(tmp_path / "scene"), scene)
    reduced = isolate_subject(loaded, backend)
    assert compute_iou(reduced, backend) > 0.95 and reduced.subject_length == 1.3
    assert isolate_subject(reduced, backend) is reduced


def test_a_mask_for_each_photo_is_followed_exactly(product, backend):
    masks = trace_masks(product.scene.views.cameras)
    scene = set_subject(product, None, masks, WHITE)
    assert torch.equal(torch.stack(scene.views.mattes)[..., 0], masks.mul(255).round().byte())
    assert compute_iou(scene, backend) > 0.96


def test_transparent_frames_composite_to_any_background_with_no_fringe(isolated, backend, tmp_path):
    transparent = set_subject(Splatter(isolated, backend), None, None, parse_colour("Transparent"), shadow=0.6)
    assert transparent.gaussians is isolated.gaussians
    save_scene(transparent, tmp_path / "scene")
    assert_equal(load_scene(tmp_path / "scene"), transparent)
    frames = render_stack(transparent, backend)
    colour, alpha = frames.images.split(3, 3)
    expected = render_stack(replace(transparent, background=GREEN), backend).images
    assert (torch.tensor(GREEN).lerp(colour, alpha) - expected).abs().max() < 0.01
    assert (
        frames.flatten_images() - render_stack(replace(transparent, background=WHITE), backend).images
    ).abs().max() < 0.01
    # Flat colours make any white or floor in the outline's pixels visible.
    tint = torch.tensor([20, 40, 160]) - 255.0
    photos = tuple((255 + matte[..., :1] / 255 * tint).round().byte() for matte in isolated.views.mattes)
    gaussians = replace(
        isolated.gaussians, colour_sh=((0.5 + tint / 255) / 0.2821).expand(len(isolated.gaussians), 1, 3)
    )
    flat = replace(isolated, views=replace(isolated.views, photos=photos), gaussians=gaussians, background=TRANSPARENT)
    colour, alpha = render_stack(flat, backend).images.split(3, 3)
    is_outline = (alpha[..., 0] > 0.1) & (alpha[..., 0] < 0.9)
    assert is_outline.sum() > 100 and (colour[is_outline] - 1 - tint / 255).abs().mean() < 0.02


def test_render_command_writes_a_transparent_background_as_alpha(isolated, tmp_path):
    save_scene(replace(isolated, background=TRANSPARENT), tmp_path / "scene")
    flags = "--motion orbit --frames 2 --vae none --width 64 --height 64 --passes alpha"
    assert run_splatent("render", tmp_path / "scene", *flags.split(), "--out", tmp_path) == 0
    rgba, alpha = (np.array(Image.open(tmp_path / name)) for name in ("00000.png", "alpha/00000.png"))
    assert np.array_equal(rgba[..., 3], alpha) and 0.02 < (alpha > 127).mean() < 0.7


def test_a_bake_spends_its_budget_on_the_subject(product, backend):
    scene = set_subject(product, None, None, None)
    baked = bake_splat(scene, backend, BakeConfig(steps=60, max_gaussians=1), 8_000)
    alpha = backend.render_gaussians(baked.to(backend.device), product.to_local_cameras(NEW_CAMERAS))[:, 4].cpu() > 0.5
    expected = trace_masks(NEW_CAMERAS) > 0.5
    assert len(baked) > 6_000 and (alpha & expected).sum() > 0.95 * (alpha | expected).sum()


def test_shadow_darkens_only_the_ground_near_the_subject(isolated, backend):
    plain, shaded = (render_stack(replace(isolated, shadow_opacity=opacity), backend) for opacity in (0, 0.6))
    assert torch.equal(plain.passes["alpha"], shaded.passes["alpha"])
    darkening, alpha = (plain.images - shaded.images).mean(3), plain.passes["alpha"][..., 0]
    points = torch.stack([trace_view(camera, PRIMITIVES)[1] for camera in NEW_CAMERAS])
    distances = (points[..., :2].abs() - torch.tensor([0.65, 0.16])).amax(3)
    assert darkening[(alpha == 0) & (distances < 0.04)].mean() > 0.15
    assert darkening[(alpha == 1) | (distances > 0.6)].abs().max() < 0.01


@pytest.mark.parametrize("is_encoded_again", [False, True])
def test_splatted_latents_show_the_subject_on_its_background(isolated, backend, is_encoded_again):
    scene, vae = set_subject(Splatter(isolated, backend), None, None, GREEN), BlockVae()
    scene = encode_scene(scene, vae, backend) if is_encoded_again else scene
    expected = vae.decode(vae.encode(render_stack(scene, backend).images.movedim(3, 1)))
    frames = render_gaussians_only(Splatter(scene, backend), NEW_CAMERAS)
    actual = vae.decode(torch.stack([frame.latent for frame in frames]))
    assert (actual - expected).abs().mean() < 0.045 and (actual[0, :, 0, 0] - torch.tensor(GREEN)).abs().max() < 0.01


def test_device_gives_the_same_frames_for_a_masked_and_cropped_subject(product, monkeypatch):
    monkeypatch.setattr(refit, "_STEP_COUNT", 2)
    monkeypatch.setattr(shape, "_ROUNDS", shape._ROUNDS[:1])
    indices, scene = [0, 4, 8, 12], product.scene
    scene = replace(
        scene, views=scene.views.select_views(indices), corrections=scene.corrections[indices], render_scale=0.4
    )

    def render_images(backend):
        camera = scene.views.cameras[1]
        result = set_subject(Splatter(scene, backend), camera, trace_masks(camera), GREEN, shadow=0.5)
        box = Box(0.4, 0.4, 0.4).locate_in_scene(result)
        assert len(draw_crop_preview(Splatter(result, backend), box)) == 4
        return render_stack(crop_scene(result, box, backend), backend).images

    with simulate_device():
        actual = render_images(create_torch_backend())
    assert (actual - render_images(product.backend)).abs().mean() < 0.01


def test_support_plane_is_not_lowered_by_reflections_beneath_it():
    generator, up = torch.Generator().manual_seed(0), torch.tensor([0.0, 0, 1])
    points = torch.rand(3_000, 3, generator=generator) - 0.5
    points[:, 2] = 0.003 * torch.randn(3_000, generator=generator)
    points[:1_500, 2] = -torch.empty(1_500).exponential_(25, generator=generator)
    assert fit_support_plane(points, points, up, up, 0.012).compute_heights(torch.zeros(3)).abs() < 0.003


@pytest.mark.parametrize(
    ("settings", "message"), [({"length": -1.0}, "`length` is -1"), ({"shadow": 2}, "`shadow` is 2")]
)
def test_invalid_settings_are_rejected(product, settings, message):
    with pytest.raises(SplatentError, match=message):
        set_subject(product, None, None, WHITE, **settings)

"""Baking: sharpness, limits, exposures, mattes and the backends."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import CPU
from support.rendering import stack_images
from support.scenes import move_to_extra_views

from splatent_core.bake.baking import bake_splat
from splatent_core.bake.presets import QUALITIES, BakeConfig
from splatent_core.bake.synthetic_views import add_synthetic_views, count_synthetic_views
from splatent_core.bake.targets import BakeTargets
from splatent_core.corrections import Corrections
from splatent_core.demo import render_views
from splatent_core.errors import SplatentError
from splatent_core.fit.densify import Densifier
from splatent_core.fit.fitting import enable_seeded_optimization
from splatent_core.fit.parameters import GaussianParameters, get_default_learning_rates
from splatent_core.gaussians import SH_C0
from splatent_core.measure.metrics import compute_psnr
from splatent_core.progress import ignore_progress
from splatent_core.raster.reference.raw import compute_raw_fields
from splatent_core.scene import CropBox
from splatent_core.splat import Splatter

SHORT_CONFIG = BakeConfig(steps=12, max_gaussians=1)


def render_splat(scene, gaussians, cameras, backend):
    """(V, 5, H, W) planes, as a viewer renders them: with no exposure or pose correction."""
    local_cameras = scene.space.to_local_cameras(cameras).to_device(backend.device)
    return backend.render_gaussians(gaussians.to(backend.device), local_cameras).cpu()


def compute_splat_psnr(scene, gaussians, views, backend):
    photos = torch.stack(views.photos).movedim(-1, 1) / 255
    return compute_psnr(render_splat(scene, gaussians, views.cameras, backend)[:, :3].clamp(0, 1), photos)


def select_views(scene, indices):
    return replace(scene, views=scene.views.select_views(indices), corrections=scene.corrections[list(indices)])


@pytest.fixture(scope="module")
def baked(scene, backend):
    return bake_splat(scene, backend, BakeConfig(steps=200, max_gaussians=1), 15_000)


@pytest.mark.slow
def test_bake_is_sharper_than_the_fit_on_held_out_views(scene, baked, held_out_views, backend):
    before, after = (compute_splat_psnr(scene, each, held_out_views, backend) for each in (scene.gaussians, baked))
    assert after > before + 5
    assert len(scene.gaussians) < len(baked) <= 15_000 and baked.colour_sh.shape[1] == 16
    assert render_splat(scene, baked, held_out_views.cameras, backend)[:, 4].mean() > 0.95


@pytest.mark.slow
def test_baked_gaussians_survive_other_viewers_and_compact_formats(scene, baked, backend):
    """Viewers cull Gaussians below 0.4 px, and compact formats clip harmonics to ±1."""
    cameras = Splatter(scene, backend).input_cameras.to_device(CPU)
    pixel_sizes = cameras.compute_min_distances(baked.means) / cameras.K[0, 0, 0]
    assert (baked.scales.amin(1) / pixel_sizes).min() > 0.45
    assert baked.colour_sh[:, 1:].abs().max() <= 1 and baked.opacities.min() > 0.015
    assert (SH_C0 * baked.colour_sh[:, 0]).abs().quantile(0.99) < 0.52


@pytest.mark.slow
def test_harmonics_fit_colour_that_changes_with_the_view(scene, backend):
    """Half of the orbit is tinted, and the scene's exposure gains do not say so."""
    subset = select_views(scene, range(0, 30, 3))
    tint = torch.tensor([1, 0.6, 0.6])
    photos = tuple((photo * tint).byte() if index < 5 else photo for index, photo in enumerate(subset.views.photos))
    subset = replace(subset, views=replace(subset.views, photos=photos))
    config = BakeConfig(steps=100, max_gaussians=1)
    flat, varying = (bake_splat(subset, backend, config, sh_degree=degree) for degree in (0, 3))
    assert flat.colour_sh.shape[1] == 1 and varying.colour_sh.shape[1] == 9, "ten photos determine degree 2"
    table = np.s_[..., 35:85, 55:105]  # Both halves see it, so one colour cannot suit both.
    expected_green = stack_images(subset.views)[:, 1][table].mean((1, 2))
    flat_error, varying_error = (
        (render_splat(subset, each, subset.views.cameras, backend)[:, 1][table].mean((1, 2)) - expected_green).norm()
        for each in (flat, varying)
    )
    assert varying_error < 0.7 * flat_error


def test_fitted_exposures_are_divided_out(scene, backend):
    subset = select_views(scene, range(4))
    dark_views = replace(subset.views, photos=tuple(photo // 2 for photo in subset.views.photos))
    corrections = Corrections(subset.corrections.log_gains + torch.tensor(0.5).log(), subset.corrections.offsets)
    dark = replace(subset, views=dark_views, corrections=corrections)
    expected, actual = (
        render_splat(each, bake_splat(each, backend, SHORT_CONFIG), subset.views.cameras, backend)[:, :3].mean().item()
        for each in (subset, dark)
    )
    assert actual == pytest.approx(expected, rel=0.02)


def test_extra_views_are_baked_like_views_and_the_scene_is_unchanged(scene, backend):
    subset, means = select_views(scene, range(4)), scene.gaussians.means.clone()
    with torch.inference_mode():
        expected, actual = (
            bake_splat(each, backend, SHORT_CONFIG) for each in (subset, move_to_extra_views(subset, [2, 3]))
        )
    torch.testing.assert_close(vars(actual), vars(expected))
    assert torch.equal(scene.gaussians.means, means)


def test_masked_pixels_do_not_reach_the_splat(scene, backend):
    subset = select_views(scene, range(4))
    matte = torch.full_like(subset.views.photos[0][..., :2], 255)
    matte[20:80, 40:120, 1] = 0
    marked_photos = tuple(photo.clone() for photo in subset.views.photos)
    for photo in marked_photos:
        photo[24:76, 44:116] = 255
    expected, actual = (
        bake_splat(
            replace(subset, views=replace(subset.views, photos=photos, mattes=(matte,) * 4)), backend, SHORT_CONFIG
        )
        for photos in (subset.views.photos, marked_photos)
    )
    torch.testing.assert_close(vars(actual), vars(expected))


def test_a_limit_below_the_scene_s_count_and_a_crop_are_kept(scene, backend):
    box = CropBox(torch.eye(3, 4) * 2, is_inverted=True)
    cropped = replace(scene, crop_boxes=(box,))
    assert not box.find_kept_points(scene.gaussians.means).all()
    baked = bake_splat(cropped, backend, SHORT_CONFIG, 1_000)
    assert 500 < len(baked) <= 1_000 and box.find_kept_points(baked.means).all()


def test_an_object_s_photos_are_cropped_with_their_cameras(scene, backend):
    subset = select_views(scene, range(3))
    mattes = tuple(torch.zeros_like(photo[..., :2]) for photo in subset.views.photos)
    mattes[0][30:50, 70:100], mattes[1][:25, 140:] = 255, 255  # The third photo does not show the object.
    splatter = Splatter(replace(subset, views=replace(subset.views, mattes=mattes)), backend)
    targets = BakeTargets(splatter)
    assert targets.cameras.size == (48, 32)
    batch = targets.fetch_batch([0, 1, 2])
    assert batch["mattes"][:, 0].count_nonzero((1, 2)).tolist() == [20 * 30, 25 * 20, 0]
    corners = (splatter.input_cameras.K - targets.cameras.K)[:, :2, 2].round().long().tolist()
    for photo, window, (left, top) in zip(subset.views.photos, batch["photos"], corners, strict=True):
        assert torch.equal(window.cpu().permute(1, 2, 0), photo[top : top + 32, left : left + 48])


def test_synthetic_views_show_what_their_cameras_see(scene, backend):
    with enable_seeded_optimization(0):
        extended = add_synthetic_views(scene, 3, backend, ignore_progress)
    views = extended.views.select_views(range(30, 33))
    assert len(extended.corrections.offsets) == 33 and extended.views.photos[:30] == scene.views.photos
    assert torch.cdist(views.cameras.centres, scene.views.cameras.centres).min() > 0.05
    errors = (stack_images(views) - stack_images(render_views(views.cameras))).square().mean(1)
    is_valid = torch.stack(views.mattes)[..., 1] > 127
    assert is_valid.float().mean() > 0.8 and errors[is_valid].mean() < min(0.004, errors[~is_valid].mean() / 2)


@pytest.mark.parametrize(("photo_count", "expected"), [(5, 10), (30, 60), (60, 80), (150, 0)])
def test_only_a_bake_that_repeats_its_photos_gets_synthetic_views(photo_count, expected):
    assert count_synthetic_views(photo_count, 1_000) == expected


def test_a_split_barely_changes_the_image(scene, backend):
    rates, cameras = get_default_learning_rates(1), scene.views.cameras[0]
    parameters = GaussianParameters(compute_raw_fields(scene.gaussians), rates, backend.device)
    with torch.no_grad():
        Densifier(parameters).split_along_longest_axis(torch.ones_like(parameters["opacities"][0], dtype=torch.bool))
        split = parameters.unpack_gaussians()[0]
        before, after = (render_splat(scene, each, cameras, backend)[:, :3] for each in (scene.gaussians, split))
    assert len(split) == 2 * len(scene.gaussians) and compute_psnr(before, after) > 28


def test_budget_follows_the_photos_size(views):
    small, large, larger = (
        QUALITIES["standard"].scale_to_views(replace(views, cameras=views.cameras.scale_resolution(factor)))
        for factor in (1, 6, 12)
    )
    assert small.max_gaussians <= 30 * 160 * 104 / 4
    # The demo covers 1.6 photos' footprints, and the qualities are stated for 2.
    assert large.max_gaussians == pytest.approx(600_000 * (1.6 / 2) ** 0.5, rel=0.01)
    assert larger.max_gaussians == pytest.approx(2 * large.max_gaussians, rel=0.01)


def test_progress_has_previews_and_can_cancel(scene, backend):
    fractions, previews = [], []

    def cancel_halfway(done, total, preview=None):
        fractions.append(done / total)
        previews.extend([] if preview is None else [preview])
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bake_splat(scene, backend, SHORT_CONFIG, progress=cancel_halfway)
    assert fractions == sorted(fractions) and fractions[-1] < 0.7
    assert len(previews[0]) == 3 and previews[0].std() > 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quality": "best"}, "draft, standard, high"),
        ({"max_gaussians": 10}, "from 1,000 to"),
        ({"max_gaussians": -1}, "from 1,000 to"),
        ({"max_gaussians": 10**9}, "to 10,000,000"),
        ({"sh_degree": 4}, "from 0 to 3"),
    ],
)
def test_bad_arguments_are_refused(scene, backend, arguments, message):
    with pytest.raises(SplatentError, match=message):
        bake_splat(scene, backend, **arguments)


def test_a_scene_with_fewer_than_two_photos_is_refused(scene, backend):
    with pytest.raises(SplatentError, match="two photos"):
        bake_splat(select_views(scene, [0]), backend)
    with pytest.raises(SplatentError, match="no photos"):
        bake_splat(replace(scene, has_photos=False), backend)

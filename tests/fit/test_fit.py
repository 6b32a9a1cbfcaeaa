from dataclasses import replace

import pytest
import torch
from support.helpers import CPU, QUICK_CONFIG, BlockVae
from support.rendering import MINIMAL_CONFIG, compute_mean_psnr

from splatent_core.cameras import Cameras, build_pose_matrices
from splatent_core.corrections import Corrections
from splatent_core.demo import create_demo_cameras, render_demo_views, render_views, trace_depth
from splatent_core.errors import SplatentError
from splatent_core.fit.fitting import fit
from splatent_core.fit.latents import fit_latent_features
from splatent_core.fit.point_cloud import PointCloud
from splatent_core.fit.presets import PRESETS, PaperFitConfig
from splatent_core.measure.metrics import compute_psnr
from splatent_core.ops.images import to_float
from splatent_core.raster.backends import choose_backend
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.splat import Splatter


@pytest.fixture(scope="module")
def baseline_psnr(scene, backend, held_out_views):
    return compute_mean_psnr(scene, backend, held_out_views)


def test_novel_views_beat_the_nearest_photo_by_6_db(baseline_psnr, views, held_out_views):
    assert baseline_psnr > 6 + max(
        compute_psnr(to_float(photo), to_float(held_out_views.photos[0])) for photo in views.photos
    )


@pytest.mark.slow
def test_fast_preset_meets_psnr_and_depth_bounds(backend):
    scene = fit(render_demo_views(), backend, "fast")
    test_views = render_views(create_demo_cameras(phase=0.5)[[2, 11, 23]])
    frames = ReferenceRefiner(Splatter(scene, backend)).frames(test_views.cameras)
    for frame, camera, photo in zip(frames, test_views.cameras, test_views.photos, strict=True):
        errors = (scene.space.unit / frame.disparity.cpu() / trace_depth(camera)).log().abs()
        assert compute_psnr(frame.image.cpu(), to_float(photo)) > 28 and errors.nanmean() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "min_psnr"), [("balanced", 22.3), ("best", 21.8)])
def test_preset_meets_its_psnr_bound_on_small_views(backend, preset, min_psnr):
    """15 views are the fewest for which a preset runs all of its steps. Measured: 22.84 dB and 22.34 dB."""
    max_side = 64
    views = render_demo_views(max_side).select_views(range(0, 30, 2))
    test_views = render_views(create_demo_cameras(max_side=max_side, phase=0.5)[[2, 11, 23]], max_side)
    assert PRESETS[preset].scale_to_view_count(len(views)) == PRESETS[preset]
    assert compute_mean_psnr(fit(views, backend, preset), backend, test_views) > min_psnr


@pytest.mark.slow
def test_fit_without_sparse_points(views, backend, held_out_views, baseline_psnr):
    views_without_points = replace(views, points=views.points[:0], point_colours=views.point_colours[:0])
    scene = fit(views_without_points, backend, QUICK_CONFIG)
    assert compute_mean_psnr(scene, backend, held_out_views) > baseline_psnr - 1.5  # The baseline has exact points.


def test_carving_is_skipped_for_inconsistent_mattes(views):
    cameras = views.cameras[range(4)].to_device(CPU)
    points = torch.tensor([0, 0, 0.75]) + 0.2 * torch.randn(500, 3, generator=torch.Generator().manual_seed(0))
    opacities = torch.ones(4, 104, 160)
    opacities[0, :, :80] = 0
    assert 200 < len(PointCloud(points, points).carve_empty_space(cameras, list(opacities))) < 300
    opacities[0, :, 81:] = 0
    assert len(PointCloud(points, points).carve_empty_space(cameras, list(opacities))) == 500


@pytest.mark.slow
def test_fit_is_invariant_to_world_scale_and_translation(views, backend, held_out_views, baseline_psnr):
    def transform_views(part):
        offset = torch.tensor([4e6, -5e5, 300.0], dtype=torch.float64)
        poses = build_pose_matrices(part.cameras.rotations, 1000 * part.cameras.centres + offset)
        return replace(part, cameras=replace(part.cameras, world_to_camera=poses), points=1000 * part.points + offset)

    scene = fit(transform_views(views), backend, QUICK_CONFIG)
    assert compute_mean_psnr(scene, backend, transform_views(held_out_views)) == pytest.approx(baseline_psnr, abs=0.4)


@pytest.mark.slow
def test_per_view_exposure_is_recovered(views, backend, held_out_views, baseline_psnr):
    log_gains = 0.12 * torch.randn(len(views), 3, generator=torch.Generator().manual_seed(0))
    log_gains -= log_gains.mean(0)
    photos = tuple((p * gain.exp()).clamp(max=255).byte() for p, gain in zip(views.photos, log_gains, strict=True))
    scene = fit(replace(views, photos=photos), backend, QUICK_CONFIG)
    assert (scene.corrections.log_gains - log_gains).std() < 0.04
    assert (
        compute_mean_psnr(scene, backend, held_out_views) > baseline_psnr - 1.0
    )  # Measured over four seeds: 0.57 to 0.90 below.


@pytest.mark.slow
def test_camera_rotation_error_is_corrected(views, backend):
    pose_errors = Corrections.create_identity(len(views))
    pose_errors.offsets[7, 2] = 0.012
    perturbed_cameras = pose_errors.apply_to_poses(views.cameras)
    scene = fit(
        replace(views, cameras=perturbed_cameras), backend, replace(QUICK_CONFIG, steps=300, pixel_count=16_000)
    )
    points, before = scene.space.to_local_points(views.points), scene.space.to_local_cameras(perturbed_cameras)
    expected, is_in_view = scene.space.to_local_cameras(views.cameras)[7].project_points(points)
    # A small rotation and a translation are nearly equivalent, so compare reprojection errors instead of poses.
    error_before, error_after = (
        (c[7].project_points(points)[0] - expected)[:2, is_in_view].norm(dim=0).mean()
        for c in (before, scene.corrections.apply_to_poses(before))
    )
    assert error_after < 0.5 * error_before


@pytest.mark.slow
def test_seeded_fit_is_deterministic_and_restores_rng_state(views):
    backend, subset = choose_backend("cpu"), views.select_views(range(4))
    before = torch.get_rng_state()
    first, repeated, other = (fit(subset, backend, MINIMAL_CONFIG, seed).gaussians.means for seed in (1, 1, 2))
    assert torch.equal(first, repeated) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.slow
def test_torch_and_numba_fits_have_equal_psnr(views, held_out_views):
    subset, test_views = views.select_views(range(6)), held_out_views.select_views([0])
    torch_psnr, numba_psnr = (
        compute_mean_psnr(fit(subset, b, MINIMAL_CONFIG), b, test_views)
        for b in (choose_backend("cpu", n) for n in ("torch", "numba"))
    )
    assert torch_psnr == pytest.approx(numba_psnr, abs=0.3)


def test_views_of_mixed_sizes_fit_under_inference_mode(views, backend):
    with torch.inference_mode():
        narrow = views.select_views([1, 3]).crop_to_multiple(96)
        wide = views.select_views([0, 2, 4])
        mixed = replace(
            wide, cameras=Cameras.concatenate([wide.cameras, narrow.cameras]), photos=wide.photos + narrow.photos
        )
        scene = fit(mixed.encode_latents(BlockVae()), backend, MINIMAL_CONFIG)
        frames = ReferenceRefiner(Splatter(scene, backend)).frames(mixed.cameras)
        assert min(compute_psnr(f.image.cpu(), to_float(p)) for f, p in zip(frames, mixed.photos, strict=True)) > 28


def test_progress_is_monotonic_with_previews_and_cancellation(views, backend, monkeypatch):
    monkeypatch.setattr("splatent_core.fit.loop._MIN_PREVIEW_SECONDS", 0)
    calls = []
    fit(
        views.select_views(range(4)),
        backend,
        MINIMAL_CONFIG,
        progress=lambda done, total, preview=None: calls.append((done / total, preview)),
    )
    fractions = [fraction for fraction, _ in calls]
    assert fractions == sorted(fractions) and fractions[-1] == 1
    assert sum(preview is not None for _, preview in calls) > 3

    def cancel_halfway(done, total, preview=None):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(views.select_views(range(4)), backend, MINIMAL_CONFIG, progress=cancel_halfway)


def test_unfittable_views_are_rejected(views, backend):
    with pytest.raises(SplatentError, match="at least two views"):
        fit(views.select_views([0]), backend)
    with pytest.raises(SplatentError, match="never move"):
        fit(views.select_views([3, 3, 3]), backend)
    with pytest.raises(SplatentError, match="Encode Latents"):
        fit(views, backend, "paper")


@pytest.mark.parametrize(("channels", "ratio"), [(4, 8), (16, 8), (128, 16)])
def test_latents_of_any_shape_are_solved(scene, backend, channels, ratio):
    encoded = scene.views.encode_latents(BlockVae(channels, ratio))
    solved = fit_latent_features(replace(scene, views=encoded), backend)
    actual, targets = Splatter(solved, backend).render_latents(encoded.cameras), torch.stack(encoded.encoding.latents)
    assert (actual - targets).std() < 0.4 * (targets - targets.mean((0, 2, 3), keepdim=True)).std()


def test_latent_solve_on_a_subset_is_close_to_the_full_solve(scene, splatter, backend, monkeypatch):
    targets = torch.stack(scene.encoding.latents)
    monkeypatch.setattr("splatent_core.fit.latents._MAX_FULL_SOLVE_VIEW_COUNT", 4)
    subset_splatter = Splatter(fit_latent_features(scene, backend), backend)
    actual, full_solve_error = (
        (solved.render_latents(scene.views.cameras) - targets).std() for solved in (subset_splatter, splatter)
    )
    assert full_solve_error < actual < 1.15 * full_solve_error


def test_splatted_latents_match_held_out_views(splatter, held_out_views):
    expected = torch.stack(held_out_views.encode_latents(BlockVae()).encoding.latents)
    actual = splatter.render_latents(held_out_views.cameras)
    assert (actual - expected).std() < 0.4 * (expected - expected.mean((0, 2, 3), keepdim=True)).std()


def test_the_latent_solve_ignores_masked_pixels(scene, splatter, backend):
    views, latents = scene.views, list(scene.encoding.latents)
    mattes = [torch.full_like(photo[..., :2], 255) for photo in views.photos]
    for index in range(0, len(views), 2):
        latents[index] = torch.cat([latents[index][..., :10] + 20, latents[index][..., 10:]], 2)
        mattes[index][:, :80, 1] = 0
    masked = replace(views, mattes=tuple(mattes), encoding=replace(scene.encoding, latents=tuple(latents)))
    solved = Splatter(fit_latent_features(replace(scene, views=masked), backend), backend)
    cameras = views.cameras[[0, 2]]
    assert (solved.render_latents(cameras) - splatter.render_latents(cameras)).abs().mean() < 0.2


def test_paper_preset_latents_follow_their_learning_rate(views, backend):
    config = PaperFitConfig(
        steps=120, steps_per_sh_degree=30, densify_from=20, densify_every=20, reset_opacity_every=200
    )
    encoded = views.select_views(range(6)).encode_latents(BlockVae())
    scene = fit(encoded, backend, config)
    assert scene.gaussians.colour_sh.shape[1] == 16 and scene.render_scale == 1 / 8
    assert len(scene.gaussians) > len(views.points)
    # Adam moves a value by about one learning rate per step, and the degree-0 SH basis function is 0.2821.
    assert 0.5 < scene.latent_features.abs().max() / (0.2821 * 1e-3 * config.steps) < 2
    actual, expected = Splatter(scene, backend).render_latents(encoded.cameras), torch.stack(encoded.encoding.latents)
    assert torch.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.6


@pytest.mark.slow
def test_the_paper_preset_ignores_masked_pixels_and_leaves_empty_space_empty(views, backend, monkeypatch):
    monkeypatch.setattr("splatent_core.fit.fitting.redact_views", lambda views: views)  # Keep the masked pixels.
    config, subset = PaperFitConfig(steps=200, densify_from=1_000), views.select_views(range(6))
    matte = torch.full_like(subset.photos[0][..., :2], 255)
    matte[:32, :, 0] = matte[64:, :, 1] = 0
    renders = []
    for masked_colour in 0, 255:
        photos = tuple(torch.where(matte[..., 1:] > 0, photo, masked_colour) for photo in subset.photos)
        photos = tuple(torch.where(matte[..., :1] > 0, photo, 255) for photo in photos)
        latents = tuple(BlockVae().encode(to_float(photo)[None])[0] for photo in photos)
        encoding = replace(subset.encode_latents(BlockVae()).encoding, latents=latents)
        scene = fit(replace(subset, photos=photos, mattes=(matte,) * 6, encoding=encoding), backend, config)
        splatter = Splatter(scene, backend)
        renders.append((splatter.render_coarse(splatter.input_cameras[2]), splatter.render_latents(subset.cameras[2])))
    (dark, dark_latents), (bright, bright_latents) = renders
    assert (dark.colour - bright.colour)[..., 9:, :].abs().mean() < 0.03 and dark.alpha[..., :2, :].mean() < 0.2
    assert (dark_latents - bright_latents)[..., 9:, :].abs().mean() < 0.005


@pytest.mark.slow
def test_views_beyond_max_views_get_exposure_corrections(views, held_out_views, backend):
    photos = tuple((photo * (0.7 if index % 2 else 1)).round().byte() for index, photo in enumerate(views.photos))
    scene = fit(replace(views, photos=photos), backend, replace(QUICK_CONFIG, base_view_count=12, views_per_area=0))
    gains = scene.corrections.log_gains.mean(1).exp()
    assert len(scene.views) == 30 and torch.allclose(gains[1::2] / gains[::2], torch.tensor(0.7), atol=0.05)

"""Image metrics, holdout splits, latent spectra and evaluation reports."""

from dataclasses import replace

import pytest
import torch
from support.helpers import CPU, BlockVae, render_gaussians_only
from torchmetrics.functional.image import structural_similarity_index_measure

from splatent_core.errors import SplatentError
from splatent_core.measure import metrics
from splatent_core.measure.consistency import compute_reprojection_error
from splatent_core.measure.evaluation import evaluate_views
from splatent_core.measure.holdout import split_views
from splatent_core.measure.spectrum import FREQUENCIES, compute_power_spectrum
from splatent_core.ops.images import apply_box_blur, to_float
from splatent_core.refine.renderer import Renderer, RenderOptions


@pytest.fixture(scope="module")
def scorer():
    return metrics.Scorer(CPU)


@pytest.mark.download
def test_metrics_match_standard_definitions(views, scorer):
    photo = to_float(views.photos[0])
    blurred = apply_box_blur(photo, 3)
    assert metrics.compute_psnr(photo + 0.1, photo) == pytest.approx(20, abs=1e-3)
    _, expected_map = structural_similarity_index_measure(
        blurred[None], photo[None], data_range=1.0, return_full_image=True
    )
    assert metrics.compute_ssim(blurred, photo) == pytest.approx(float(expected_map[..., 5:-5, 5:-5].mean()), abs=1e-4)
    distances = [scorer(image, photo).lpips for image in (photo, blurred, apply_box_blur(photo, 9))]
    assert distances[0] == 0 and 0.1 < distances[1] < distances[2] - 0.1


def test_holdout_excludes_test_views_and_their_points(views):
    inputs, test_views = split_views(views, "every", 8)
    assert test_views.cameras.names == views.cameras.names[::8] and len(inputs) == 26 and len(inputs.points) == 0
    inputs, test_views = split_views(views, "farthest", 4)
    assert len(test_views) == 26 and not set(inputs.cameras.names) & set(test_views.cameras.names)
    assert torch.pdist(inputs.cameras.centres).min() > 2.5
    with pytest.raises(SplatentError, match="0 test views"):
        split_views(views, "farthest", 30)


def test_spectrum_peaks_at_sinusoid_frequency():
    wave = (2 * torch.pi * 0.3 * torch.arange(64.0)).sin().expand(4, 48, 64)
    assert FREQUENCIES[compute_power_spectrum(wave).argmax()] == pytest.approx(0.3, abs=0.02)


def test_reprojection_error_detects_colour_change(splatter, views):
    cameras = views.cameras[[0, 1]]
    first, second = render_gaussians_only(splatter, cameras)
    first_camera, second_camera = splatter.to_local_cameras(cameras)
    assert compute_reprojection_error(first, first_camera, second, second_camera) < 0.03
    brightened = replace(second, image=second.image + 0.2)
    assert compute_reprojection_error(first, first_camera, brightened, second_camera) > 0.18


def test_fid_is_zero_for_identical_images_and_grows_with_offset(views):
    class MeanColour(torch.nn.Module):
        num_features = 3

        def forward(self, images):
            return images.float().mean((2, 3))

    metric, photos = metrics.load_fid(MeanColour()), [photo // 2 for photo in views.photos]
    assert metrics.compute_fid(metric, photos, photos) == pytest.approx(0, abs=1e-3)
    assert metrics.compute_fid(metric, [photo + 10 for photo in photos], photos) == pytest.approx(300, rel=1e-3)


@pytest.mark.download
def test_evaluation_reports_scores_and_vae_round_trip(splatter, held_out_views, scorer):
    result = evaluate_views(Renderer(splatter, RenderOptions(vae=BlockVae(), decode=True)), held_out_views, scorer)
    assert [view["name"] for view in result.as_json()["views"]] == list(held_out_views.cameras.names)
    assert 0 < result.mean_round_trip.psnr - result.mean.psnr < 0.5
    assert list(result.spectra) == ["true", "splatted", "refined"]
    assert result.draw_comparison_sheet().shape == (3 * 124, 3 * 160, 3)


@pytest.mark.parametrize(("vae", "message"), [(BlockVae(seed=1), "weights differ"), (BlockVae(16), "16 channels")])
def test_splatted_latents_reject_mismatched_vae(splatter, held_out_views, vae, message):
    with pytest.raises(SplatentError, match=message):
        Renderer(splatter, RenderOptions("none", vae))

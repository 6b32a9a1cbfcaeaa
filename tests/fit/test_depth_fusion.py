"""Outlier removal and depth priors, on the demo scene's traced depth with planted errors."""

import pytest
import torch
from support.helpers import CPU

from splatent_core.demo import trace_depth
from splatent_core.fit.depth_fusion import find_depth_outliers, remove_depth_outliers
from splatent_core.fit.depth_priors import fuse_depth_priors
from splatent_core.fit.stereo import DisparityMaps
from splatent_core.ops.images import apply_box_blur
from splatent_core.surfaces import dilate_images

BLANK = ..., slice(5, 35), slice(10, 70)


@pytest.fixture(scope="module")
def true_disparity(views):
    return 1 / torch.stack([trace_depth(camera).nan_to_num(100).float() for camera in views.cameras])[:, None]


@pytest.fixture(scope="module")
def cameras(views):
    return views.cameras.to_device(CPU)


def create_maps(disparity):
    return DisparityMaps(disparity, torch.ones_like(disparity, dtype=torch.bool), torch.zeros(len(disparity), 1, 1, 1))


def compute_log_errors(actual, expected):
    return (actual / expected).log().abs()


def test_widened_foreground_is_moved_back_and_true_depth_is_kept(cameras, true_disparity):
    dilated = dilate_images(true_disparity, 2)
    is_halo = dilated > 1.3 * true_disparity
    is_halo[torch.arange(len(cameras)) % 5 > 0] = False  # The same halo in every view would be a wider object.
    maps = remove_depth_outliers(cameras, create_maps(torch.where(is_halo, dilated, true_disparity)))
    assert (compute_log_errors(maps.disparity, true_disparity)[is_halo] < 0.15).float().mean() > 0.8
    assert find_depth_outliers(cameras, create_maps(true_disparity)).float().mean() < 0.08


def fuse_first_view(views, cameras, true_disparity, prior):
    """View 0 has a textureless region in which stereo is confidently 40% too near."""
    images, stereo = torch.stack([views.get_image(i, CPU) for i in range(len(views))]), true_disparity.clone()
    images[0][BLANK] = 0.5
    stereo[0][BLANK] *= 1.4
    fused = fuse_depth_priors(cameras, images, create_maps(stereo), {cameras.names[0]: prior[0, 0]}).disparity
    assert torch.equal(fused[1:], stereo[1:])
    return fused[0], stereo[0]


@pytest.mark.parametrize("convert", [lambda d: 7 / d, lambda d: 255 * (d - 0.1), lambda d: 1e-3 / (d + 0.05)])
def test_prior_corrects_a_textureless_region_in_any_encoding(views, cameras, true_disparity, convert):
    distorted = apply_box_blur(true_disparity[:1], 3) * torch.linspace(0.9, 1.1, cameras.size[0])
    fused, stereo = fuse_first_view(views, cameras, true_disparity, convert(distorted))
    errors = compute_log_errors(fused, true_disparity[0])
    assert errors[BLANK].mean() < 0.04 and errors[:, 50:].median() < 0.002


@pytest.mark.parametrize("corrupt", [torch.rand_like, torch.ones_like, torch.zeros_like, lambda d: d * torch.nan])
def test_prior_without_the_geometry_is_ignored_with_a_warning(views, cameras, true_disparity, corrupt, caplog):
    torch.manual_seed(0)
    assert torch.equal(*fuse_first_view(views, cameras, true_disparity, corrupt(true_disparity)))
    assert "ignored 1 depth maps" in caplog.text

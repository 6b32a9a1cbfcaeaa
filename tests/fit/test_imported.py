"""Imported splats, and their view-dependent colour."""

import threading
from dataclasses import replace

import pytest
import torch
from support.helpers import REFERENCE_BACKEND, render_gaussians_only

from splatent_core.cli import main
from splatent_core.direct.upright import UprightSpace, to_upright_gaussians
from splatent_core.edit.extend import add_views
from splatent_core.errors import SplatentError
from splatent_core.fit import imported
from splatent_core.fit.imported import create_scene_from_splat
from splatent_core.formats.scene_file import save_scene
from splatent_core.formats.splats.ply import read_ply_splats
from splatent_core.measure.metrics import compute_psnr
from splatent_core.splat import Splatter


@pytest.fixture(autouse=True)
def _small_ring_images(monkeypatch):
    monkeypatch.setattr(imported, "_RING_IMAGE_SIZE", (64, 64))


def add_harmonics(scene, band_count):
    bands = 0.2 * torch.randn(len(scene.gaussians), band_count - 1, 3, generator=torch.Generator().manual_seed(0))
    gaussians = replace(scene.gaussians, colour_sh=torch.cat([scene.gaussians.colour_sh[:, :1], bands], 1))
    return replace(scene, gaussians=gaussians, views=replace(scene.views, encoding=None), latent_features=None)


@pytest.mark.parametrize("band_count", [4, 9, 16])
def test_export_preserves_view_dependent_colours(scene, tmp_path, band_count):
    scene = add_harmonics(scene, band_count)
    save_scene(scene, tmp_path / "scene")
    assert main(["export", str(tmp_path / "scene"), "--out", str(tmp_path / "a.ply")]) == 0
    cameras = scene.views.cameras[[0, 9, 20]]
    expected = REFERENCE_BACKEND.compute_colours(scene.gaussians, scene.space.to_local_cameras(cameras).centres.float())
    actual = REFERENCE_BACKEND.compute_colours(
        read_ply_splats(tmp_path / "a.ply"), UprightSpace.from_scene(scene).transform_cameras(cameras).centres.float()
    )
    assert torch.allclose(actual, expected, atol=1e-3)


def test_splat_round_trip_preserves_and_shares_tensors(scene, backend):
    splat = add_harmonics(scene, 16).gaussians
    result = to_upright_gaussians(create_scene_from_splat(splat, backend))
    assert result.colour_sh is splat.colour_sh and result.quaternions is splat.quaternions
    assert torch.allclose(result.means, splat.means, atol=1e-5) and torch.allclose(result.scales, splat.scales)
    damaged = replace(splat, colour_sh=splat.colour_sh.clone())
    damaged.colour_sh[3, 7, 1] = torch.nan
    assert len(create_scene_from_splat(damaged, backend).gaussians) == len(splat) - 1


@pytest.mark.slow
def test_added_views_keep_the_harmonics_and_fill_holes(scene, backend, held_out_views):
    scene, camera = add_harmonics(scene, 16), held_out_views.cameras[0]
    camera = replace(camera, K=camera.K * torch.tensor([0.4, 0.4, 1]))
    (frame,) = render_gaussians_only(Splatter(scene, backend), camera)
    image = frame.image.lerp(frame.image.new_tensor([1, 0, 1])[:, None, None], frame.holes).cpu()
    result = add_views(scene, camera, image[None], backend)
    assert torch.equal(result.gaussians.colour_sh[: len(scene.gaussians), 1:], scene.gaussians.colour_sh[:, 1:])
    (filled,) = render_gaussians_only(Splatter(result, backend), camera)
    assert frame.holes.mean() > 0.1 and filled.holes.mean() < 0.01
    assert (filled.image.cpu() - image).abs().mean(0)[frame.holes.cpu() > 0].median() < 0.1
    before, after = (
        next(render_gaussians_only(Splatter(rendered_scene, backend), scene.views.cameras[15])).image
        for rendered_scene in (scene, result)
    )
    assert compute_psnr(before, after) > 25


def test_oversized_scales_are_rejected(scene, backend):
    with pytest.raises(SplatentError, match="scales are damaged"):
        create_scene_from_splat(replace(scene.gaussians, scales=1e6 * scene.gaussians.scales), backend)


def test_cancellation_does_not_wait_for_a_slow_render(scene, backend, monkeypatch):
    started, released = threading.Event(), threading.Event()

    def wait_for_release(*_):
        started.set()
        assert released.wait(30), "timed out waiting for the cancellation"

    def cancel_after_start(*_):
        if started.is_set():
            raise KeyboardInterrupt

    monkeypatch.setattr(Splatter, "render_batch", wait_for_release)
    with pytest.raises(KeyboardInterrupt):
        create_scene_from_splat(scene.gaussians, backend, None, cancel_after_start)
    released.set()

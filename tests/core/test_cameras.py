"""Camera paths, viewer cameras, out-of-memory retries and exposure interpolation."""

import math
from dataclasses import replace

import pytest
import torch
from support.helpers import QUICK_CONFIG

from splatent_core.cameras import Cameras
from splatent_core.corrections import CorrectionInterpolator, Corrections
from splatent_core.direct.upright import UprightSpace
from splatent_core.direct.viewer import parse_viewer_cameras, to_viewer_camera
from splatent_core.errors import SplatentError
from splatent_core.fit.fitting import fit
from splatent_core.motions import MOTIONS, Framing, camera_path, interpolate_keyframes
from splatent_core.raster.backends import choose_backend
from splatent_core.splat import Splatter


def test_an_orbit_is_level_and_aims_at_the_subject(scene):
    path = camera_path(scene, "orbit", 12)
    assert path.centres[:, 2].std() < 0.03 and path.rotations[:, 0, 2].abs().max() < 0.02
    (x, y, _), _ = path[5].project_points(path.K.new_tensor([[0, 0, 0.68]]))
    assert abs(x - 80) < 4 and abs(y - 52) < 4


@pytest.mark.parametrize("motion", MOTIONS)
def test_amount_scales_a_path_and_loop_closes_it(scene, motion):
    def compute_step_lengths(**options):
        centres = camera_path(scene, motion, 60, **options).centres
        return (centres - centres.roll(1, 0)).norm(dim=1)

    assert (
        compute_step_lengths(amount=0).max()
        < 1e-9
        < compute_step_lengths(amount=0.4)[1:].sum()
        < 0.6 * compute_step_lengths()[1:].sum()
    )
    looped = compute_step_lengths(amount=0.5, loop=True)
    assert looped[0] <= 1.05 * looped[1:].max()


def test_framing_sets_size_and_focal_length(scene):
    assert camera_path(scene, "dolly", 2, Framing(width=320)).size == (320, 208)
    square = Framing(104, 104).reframe_cameras(scene.views.cameras[0])
    assert square.size == (104, 104) and square.K[0, 0, 0] == scene.views.cameras.K[0, 0, 0]
    assert camera_path(scene, "dolly", 2, Framing(64, 128, 90)).K[0, 0, 0] == pytest.approx(32)
    for invalid in ({"width": 99_999}, {"fov": math.nan}):
        with pytest.raises(SplatentError):
            camera_path(scene, "dolly", 2, Framing(**invalid))


def test_viewer_cameras_round_trip_and_make_a_path(scene):
    upright, keyframes = UprightSpace.from_scene(scene), camera_path(scene, "orbit", 8)[range(3)]
    assert upright.axes[1, 2] < -0.99
    viewer_cameras = [to_viewer_camera(camera) for camera in upright.transform_cameras(keyframes)]
    for entries in (viewer_cameras, [viewer_camera | {"quaternion": None} for viewer_camera in viewer_cameras]):
        actual = upright.to_world_cameras(parse_viewer_cameras(entries, keyframes.size))
        assert torch.allclose(actual.world_to_camera, keyframes.world_to_camera, atol=1e-6)
    path = interpolate_keyframes(scene, keyframes, 21)
    assert torch.allclose(path[[0, 10, 20]].world_to_camera, keyframes.world_to_camera, atol=1e-4)
    for invalid in (
        None,
        {"position": "up"},
        viewer_cameras[0] | {"fov": math.inf},
        viewer_cameras[0] | {"cameraType": "orthographic"},
    ):
        with pytest.raises(SplatentError, match="viewer"):
            parse_viewer_cameras([invalid], keyframes.size)


def create_limited_backend(max_view_count, error=torch.OutOfMemoryError):
    """Return a backend that raises `error` when it composites more than `max_view_count` views at once."""
    reference_backend = choose_backend(name="torch")

    def composite(splats, features):
        if len(features) > max_view_count:
            raise error
        return reference_backend.composite(splats, features)

    return replace(reference_backend, composite=composite)


@pytest.mark.slow
def test_running_out_of_memory_retries_and_then_names_a_setting(scene, views, splatter):
    cameras = views.cameras[range(5)]
    assert torch.allclose(
        Splatter(scene, create_limited_backend(1)).render_latents(cameras), splatter.render_latents(cameras), atol=0.02
    )
    short_config = replace(QUICK_CONFIG, steps=6)
    assert len(fit(views.select_views(range(5)), create_limited_backend(1), short_config).gaussians) > 100
    with pytest.raises(SplatentError, match="out of memory. Lower `max_side`"):
        Splatter(scene, create_limited_backend(0)).render_latents(cameras)
    with pytest.raises(SplatentError, match="out of memory. Lower `preset`"):
        fit(views.select_views(range(5)), create_limited_backend(0), short_config)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")])
def test_out_of_memory_errors_keep_torchs_type(scene, views, error):
    """ComfyUI unloads its models only for `torch.OutOfMemoryError`."""
    assert len(Splatter(scene, create_limited_backend(1, error)).render_latents(views.cameras[range(3)])) == 3
    with pytest.raises(torch.OutOfMemoryError, match="Lower `max_side`"):
        Splatter(scene, create_limited_backend(0, error)).render_latents(views.cameras[0])
    with pytest.raises(RuntimeError, match="^illegal address$"):
        Splatter(scene, create_limited_backend(1, RuntimeError("illegal address"))).render_latents(
            views.cameras[range(3)]
        )


def test_exposure_is_interpolated_between_distant_cameras_and_smoothed_between_close_ones(scene):
    inputs = scene.space.to_local_cameras(scene.views.cameras)
    log_gains = torch.arange(30.0).mul(2 * math.pi / 30).sin()[:, None].repeat(1, 3)

    def measure_retained_variation(cameras):
        interpolator = CorrectionInterpolator(cameras, replace(Corrections.create_identity(30), log_gains=log_gains))
        return interpolator.interpolate_at(cameras).log_gains.std() / log_gains.std()

    clustered = Cameras.from_poses(inputs.rotations[[0] * 30], 0.03 * inputs.centres, inputs.K[0], inputs.size)
    assert measure_retained_variation(inputs) > 0.8 and measure_retained_variation(clustered) < 0.1

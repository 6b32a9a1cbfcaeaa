"""Camera estimation on synthetic videos with ground-truth poses, and the resulting extras and timeline."""

import math
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageFilter
from support.assertions import assert_equal
from support.helpers import QUICK_CONFIG, BlockVae, compute_rotation_errors, write_video
from support.video import SIZE, create_cameras

from splatent_core.demo import render_views
from splatent_core.edit.repaint import repaint_scene
from splatent_core.errors import SplatentError
from splatent_core.fit.fitting import fit
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.formats.source import load_views
from splatent_core.formats.unposed import estimate_batch_views
from splatent_core.measure.metrics import compute_psnr
from splatent_core.ops.images import to_float
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.sfm.tracker import Tracker
from splatent_core.splat import Splatter
from splatent_core.system.allowed_roots import AllowedRoots

FRAME_COUNT, WHIP_PAN_FRAME = 64, 30


def compute_whip_pan_angle(t):
    """35 degrees in about three frames."""
    return math.radians(35) * (torch.sigmoid(1.3 * (t - WHIP_PAN_FRAME)) - 0.5)


def render_video(path, cameras):
    write_video(path, [photo.numpy() for photo in render_views(cameras).photos])
    return path


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A video with motion blur: the shutter is open for half of each frame."""
    frames = []
    for frame in range(FRAME_COUNT):
        count = 8 if abs(frame - WHIP_PAN_FRAME) < 4 else 2
        times = frame + 0.5 * ((np.arange(count) + 0.5) / count - 0.5)
        exposures = torch.stack(render_views(create_cameras(times, pan=compute_whip_pan_angle)).photos)
        frames.append(exposures.float().mean(0).round().byte().numpy())
    write_video(path := tmp_path_factory.mktemp("clip") / "walk.mp4", frames)
    return path


@pytest.fixture(scope="module")
def solution(clip):
    reports = []
    allowed = AllowedRoots(cache=clip.parent / "cache")
    return load_views(clip, 192, allowed, lambda done, total, _=None: reports.append(done / total), 8), reports


@pytest.fixture(scope="module")
def scene(solution, backend):
    return fit(solution[0].encode_latents(BlockVae()), backend, QUICK_CONFIG)


def parse_frame_numbers(cameras):
    return [int(name[:-4]) for name in cameras.names]


@pytest.mark.slow
def test_rotations_are_accurate_with_repeated_texture_blur_and_a_whip_pan(solution):
    views, _ = solution
    timeline = views.timeline
    frame_numbers = parse_frame_numbers(timeline.cameras)
    assert len(timeline.cameras) >= FRAME_COUNT - 5 and {0, FRAME_COUNT - 1} <= set(frame_numbers)
    assert timeline.seconds.tolist() == pytest.approx([number / 10 for number in frame_numbers])
    for actual in (views.cameras, views.extra_views.cameras, timeline.cameras):
        expected = create_cameras(parse_frame_numbers(actual), pan=compute_whip_pan_angle)
        assert compute_rotation_errors(actual, expected).max() < 0.3
    assert views.cameras.K[0, 0, 0] == pytest.approx(170, rel=0.03)


@pytest.mark.slow
def test_progress_is_frequent_and_complete_only_at_the_end(solution):
    fractions = np.array(solution[1])
    assert np.count_nonzero(np.diff(fractions) > 0) > 50 and fractions.min() >= 0
    assert (fractions[np.argmax(fractions >= 1) :] == 1).all()


@pytest.mark.slow
def test_the_same_clip_gives_the_same_cameras(solution, clip):
    assert_equal(load_views(clip, 192, max_views=8).timeline, solution[0].timeline)


@pytest.mark.slow
def test_a_batch_of_frames_is_solved_as_a_clip():
    expected = create_cameras(range(16))
    views = estimate_batch_views(
        torch.stack(render_views(expected).photos) / 255, 192, 0, AllowedRoots(), lambda *_: None
    )
    assert compute_rotation_errors(views.timeline.cameras, expected).max() < 0.3


@pytest.mark.slow
def test_extras_with_different_exposure_improve_psnr(solution, scene, backend):
    extras = solution[0].extra_views
    test, kept = extras.select_views([5]), extras.select_views([index for index in range(len(extras)) if index != 5])
    dimmed = replace(kept, photos=tuple((photo * 0.7).round().byte() for photo in kept.photos))

    def compute_score(extras):
        fitted = fit(replace(solution[0], extra_views=extras), backend, QUICK_CONFIG)
        (frame,) = ReferenceRefiner(Splatter(fitted, backend)).frames(test.cameras)
        return compute_psnr(frame.image.cpu(), to_float(test.photos[0]))

    assert compute_score(dimmed) > compute_score(None) + 0.5
    assert len(scene.encoding.latents) == 8


@pytest.mark.slow
def test_repaint_applies_to_extras(scene, backend):
    vae, extras = BlockVae(), scene.views.extra_views
    green = vae.encode(torch.tensor([0.0, 1, 0]).view(1, 3, 1, 1).expand(8, 3, *scene.views.cameras.size[::-1]))
    for painted in (
        repaint_scene(scene, green, vae, backend),
        repaint_scene(scene, green, vae, backend, scene.views.cameras),
    ):
        (frame,) = ReferenceRefiner(Splatter(painted, backend)).frames(extras.cameras[3])
        red, green_level, _ = frame.image.mean((1, 2))
        assert green_level - red > 0.7


@pytest.mark.slow
def test_extras_and_the_timeline_are_saved(scene, tmp_path):
    save_scene(scene, tmp_path / "scene")
    loaded, extras = load_scene(tmp_path / "scene"), scene.views.extra_views
    assert compute_psnr(torch.stack(loaded.views.extra_views.photos) / 255, torch.stack(extras.photos) / 255) > 35
    assert_equal(replace(loaded, views=replace(loaded.views, extra_views=extras)), scene)
    assert_equal(loaded.views.extra_views.cameras, extras.cameras)


@pytest.mark.slow
def test_varying_focal_length_is_estimated(tmp_path, caplog):
    expected = create_cameras(range(24), zoom=lambda t: 1 + t / 60)
    actual = load_views(render_video(tmp_path / "a.mp4", expected)).timeline.cameras
    assert "zoom changes" in caplog.text
    assert torch.allclose(actual.K[:, 0, 0], expected.K[:, 0, 0], rtol=0.05)


@pytest.mark.slow
def test_moving_subject_does_not_bias_rotations(tmp_path):
    expected = create_cameras(range(24))
    frames = [photo.numpy() for photo in render_views(expected).photos]
    sprite = frames[0][80:200, 140:240].copy()
    for number, frame in enumerate(frames):
        top, left = round(70 + 25 * math.sin(number / 3)), 60 + 5 * number
        frame[top : top + 120, left : left + 100] = sprite[::-1]
    write_video(tmp_path / "a.mp4", frames)
    assert compute_rotation_errors(load_views(tmp_path / "a.mp4").timeline.cameras, expected).max() < 0.5


@pytest.mark.slow
def test_unregistered_frames_are_logged(tmp_path, caplog):
    frames = [photo.numpy() for photo in render_views(create_cameras(range(30))).photos]
    write_video(tmp_path / "a.mp4", frames + [np.zeros_like(frames[0])] * 2)
    views = load_views(tmp_path / "a.mp4")
    assert len(views) == 30 and "Left out: 3.0 s to 3.1 s (no match" in caplog.text
    assert (len(views.timeline.cameras), views.timeline.frame_count) == (30, 32)


@pytest.mark.slow
def test_pure_rotation_is_rejected(tmp_path):
    with pytest.raises(SplatentError, match="only rotates"):
        load_views(render_video(tmp_path / "a.mp4", create_cameras(range(16), step=0, pan=lambda t: 0.04 * t)))


@pytest.mark.slow
@pytest.mark.parametrize(("shift", "message"), [(6, "flat image"), (0, "never moves")])
def test_planar_pan_and_static_camera_are_rejected(dense_views, tmp_path, shift, message):
    write_video(
        tmp_path / "a.mp4",
        [dense_views.photos[0][:240, shift * index :][:, :200].numpy().copy() for index in range(44)],
    )
    with pytest.raises(SplatentError, match=message):
        load_views(tmp_path / "a.mp4")


@pytest.mark.slow
def test_non_pinhole_video_is_rejected(tmp_path):
    frames, (rows, columns) = [], np.indices(SIZE[::-1])
    for number, photo in enumerate(render_views(create_cameras(range(24))).photos):
        ripple = 9 * np.sin(np.stack([columns / 37 + number / 3, rows / 29 - number / 4]))
        coordinates = (np.stack([rows, columns]) + ripple).round().astype(int)
        frames.append(photo.numpy()[coordinates[0].clip(0, SIZE[1] - 1), coordinates[1].clip(0, SIZE[0] - 1)])
    write_video(tmp_path / "a.mp4", frames)
    with pytest.raises(SplatentError, match="perspective lens|could be placed"):
        load_views(tmp_path / "a.mp4")


def test_keyframes_are_sharp_and_skip_a_pause(dense_views):
    tracker, grey = Tracker(128, 192), Image.fromarray(dense_views.photos[0].numpy()).convert("L")
    for index, offset in enumerate([0] * 30 + list(range(60))):
        crop = grey.crop((offset, 100, offset + 192, 228))
        tracker.add_frame(np.array(crop.filter(ImageFilter.GaussianBlur(0.8)) if index % 3 else crop))
    keyframes = [index for index, frame in enumerate(tracker.frames) if frame.is_keyframe]
    assert len(keyframes) > 4 and all(index % 3 == 0 for index in keyframes)
    assert sum(index < 30 for index in keyframes) == 1


@pytest.mark.slow
def test_solver_exits_with_its_parent_and_removes_temporary_files(clip, tmp_path):
    with subprocess.Popen([sys.executable, "-I", "-m", "splatent_core", "inspect", clip]) as parent:
        while not any(file.stat().st_size for file in tmp_path.glob("cache/*/progress.txt")):
            assert parent.poll() is None
            time.sleep(0.05)
        children = psutil.Process(parent.pid).children()
        parent.kill()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            while child.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)
    assert children and not any((tmp_path / "cache").iterdir())

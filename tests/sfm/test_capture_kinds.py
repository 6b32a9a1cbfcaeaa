"""Cameras of combined, fisheye, 360° and turntable captures, against the ray tracer's."""

import math

import pytest
import torch
from support.helpers import compute_rotation_errors, write_video
from support.video import SIZE, create_cameras, trace_fisheye, trace_panorama, trace_turntable

from splatent_core.cameras import Cameras
from splatent_core.demo import render_views, trace_view
from splatent_core.formats.source import load_views
from splatent_core.measure.metrics import compute_psnr
from splatent_core.media.photos import write_photo
from splatent_core.ops.images import to_float

pytestmark = pytest.mark.slow


def write_frames(path, frames):
    write_video(path, [frame.numpy() for frame in frames])
    return path


def compute_retraced_psnr(views, index, anchor, expected_anchor):
    """Compare a view with the ray tracer's image through its estimated intrinsics and its rotation from `anchor`."""
    camera = views.cameras[index]
    rotation = camera.rotations @ anchor.rotations.mT @ expected_anchor.rotations
    expected = trace_view(Cameras.from_poses(rotation, expected_anchor.centres, camera.K[0], camera.size))[0]
    return compute_psnr(to_float(views.photos[index]), to_float(expected))


def test_clips_and_photos_make_one_scene_without_an_unrelated_clip(tmp_path, caplog):
    short = create_cameras(range(8), 0.05)
    long = create_cameras(range(24, 12, -1), 0.05, zoom=lambda t: 0.8 + 0 * t)
    photos = create_cameras([6, 10, 14], 0.05, pan=lambda t: 0.1 + 0 * t).scale_resolution(1.25)
    write_frames(tmp_path / "a.mp4", render_views(short).photos)
    write_frames(tmp_path / "b.mp4", render_views(long).photos)
    write_frames(tmp_path / "c.mp4", torch.zeros(4, 64, 64, 3, dtype=torch.uint8))
    for index, photo in enumerate(render_views(photos).photos):
        write_photo(photo, tmp_path / f"{index}.jpg")
    actual = load_views(tmp_path)
    assert actual.cameras.names[7:9] == ("a.mp4/00007.png", "b.mp4/00000.png") and actual.cameras.names[-1] == "2.jpg"
    expected = Cameras.concatenate([short, long, photos])
    assert compute_rotation_errors(actual.cameras, expected).max() < 0.5
    assert torch.allclose(actual.cameras.K[:, 0, 0], expected.K[:, 0, 0], rtol=0.03)
    assert torch.allclose(actual.timeline.cameras.centres, actual.cameras.centres[8:20])
    assert "lack of overlap with the rest: c.mp4." in caplog.text


def test_fragments_are_joined_across_a_cut(tmp_path):
    times = [*range(22), *range(34, 56)]
    actual = load_views(write_frames(tmp_path / "a.mp4", render_views(create_cameras(times, 0.025)).photos)).timeline
    expected = create_cameras(times, 0.025)
    assert compute_rotation_errors(actual.cameras, expected).max() < 0.5
    ratios = torch.pdist(actual.cameras.centres[::7]) / torch.pdist(expected.centres[::7])
    assert ratios.max() / ratios.min() < 1.03


def test_of_unconnected_fragments_the_longest_in_time_is_kept(tmp_path):
    hold = render_views(create_cameras(range(12), 0.03)).photos
    # The second shot has more keyframes. It faces the wall, and is inverted so that no descriptor matches.
    sweep = render_views(create_cameras(range(10), 0.06, pan=lambda t: 2.2 + 0 * t)).photos
    frames = [*(photo for photo in hold for _ in range(5)), *(255 - photo for photo in sweep)]
    timeline = load_views(write_frames(tmp_path / "a.mp4", frames)).timeline
    assert timeline.seconds[0] == 0 and timeline.seconds[-1] == pytest.approx(5.9)


def test_fisheye_video_is_undistorted(tmp_path, caplog):
    expected = create_cameras(range(14), 0.06)
    actual = load_views(write_frames(tmp_path / "a.mp4", [trace_fisheye(camera, 130) for camera in expected]))
    assert "fisheye" in caplog.text and compute_rotation_errors(actual.cameras, expected).max() < 0.3
    assert actual.cameras.K[0, 0, 0] == pytest.approx(SIZE[0] / math.radians(130), rel=0.02)
    assert compute_retraced_psnr(actual, 3, actual.cameras[3], expected[3]) > 24


@pytest.fixture(scope="module")
def panoramas():
    cameras = create_cameras(range(10), 0.05)
    return cameras, [trace_panorama(camera, 768) for camera in cameras]


def test_360_video_is_cut_into_a_rig(panoramas, tmp_path):
    expected, frames = panoramas
    actual = load_views(write_frames(tmp_path / "a.mp4", frames))
    assert compute_rotation_errors(actual.timeline.cameras, expected).max() < 0.3
    views = actual.merge_extra_views()
    assert len(views) == 60 and views.cameras.size == (192, 192)
    for direction in range(6):
        index = views.cameras.names.index(f"00004_{direction}.png")
        assert compute_retraced_psnr(views, index, actual.timeline.cameras[4], expected[4]) > 25


def test_360_photos_are_cut_into_a_rig_with_their_masks(panoramas, tmp_path):
    expected, frames = panoramas
    for index, frame in enumerate(frames[::3]):
        write_photo(frame, tmp_path / f"{index}.png")
    mask = torch.full((384, 768), 255, dtype=torch.uint8)
    mask[:, 370:398] = 0
    write_photo(mask, tmp_path / "masks/1.png")
    actual = load_views(tmp_path)
    assert (
        len(actual) == 24
        and compute_rotation_errors(actual.cameras[range(0, 24, 6)], expected[range(0, 10, 3)]).max() < 0.3
    )
    assert [index for index, matte in enumerate(actual.mattes) if matte[96, 96, 1] == 0] == [6]


@pytest.mark.parametrize("is_video", [True, False])
def test_turntable_is_solved_with_an_empty_background(tmp_path, is_video):
    expected = create_cameras(range(20 if is_video else 8), 0.06 if is_video else 0.15)
    positions = expected.centres * expected.centres.new_tensor([1.1, 1.1, 0]) + expected.centres.new_tensor([0, 0, 1.6])
    target, up = positions.new_tensor([[0, 0, 0.55], [0, 0, 1]])
    expected = Cameras.from_look_at(positions, target, up, expected.K[0], SIZE)
    background = trace_view(create_cameras([0], pan=lambda t: 2.5 + t))[0]
    frames, silhouettes = zip(*(trace_turntable(camera, background) for camera in expected), strict=True)
    if is_video:
        write_frames(tmp_path / "a.mp4", frames)
    else:
        for index, frame in enumerate(frames):
            write_photo(frame, tmp_path / f"{index}.jpg")
    actual = load_views(tmp_path)
    assert compute_rotation_errors(actual.cameras, expected).max() < (1 if is_video else 2)
    is_opaque, silhouette = torch.stack(actual.mattes)[..., 0] > 127, torch.stack(silhouettes)
    assert (is_opaque & silhouette).sum() / (is_opaque | silhouette).sum() > 0.9

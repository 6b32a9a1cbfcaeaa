"""Videos as editors and 360° cameras save them: trimmed, with black bars, or spherical."""

import struct
from io import BytesIO

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from support.helpers import compute_rotation_errors, write_video
from support.video import decode_test_frames, move_index_to_front

from splatent_core.errors import SplatentError
from splatent_core.formats import unposed
from splatent_core.formats.source import load_views
from splatent_core.formats.unposed.frames import open_clip
from splatent_core.media.black_bars import CropBox, find_content_box
from splatent_core.media.panorama import are_panoramas
from splatent_core.media.photos import write_photo
from splatent_core.media.video import Clip, crop_black_bars, is_tagged_as_panorama, iter_frames
from splatent_core.progress import ignore_progress
from splatent_core.system.allowed_roots import AllowedRoots


@pytest.fixture(scope="module")
def images(views):
    return [photo.numpy() for photo in views.photos]


@pytest.mark.parametrize(("start", "count"), [(0, 20), (12, 8)])
def test_edit_list_trims_frames_but_truncation_is_rejected(images, tmp_path, start, count):
    path = tmp_path / "a.mp4"
    write_video(path, images, options={"g": "5"})
    original, data = decode_test_frames(path), bytearray(move_index_to_front(path.read_bytes()))
    edit_list, media_header = data.index(b"elst") + 12, data.index(b"mdhd") + 20
    movie_duration, media_duration = (struct.unpack_from(">I", data, offset)[0] for offset in (edit_list, media_header))
    struct.pack_into(">II", data, edit_list, movie_duration * count // 30, media_duration * start // 30)
    path.write_bytes(data)
    actual = decode_test_frames(path)
    assert len(actual) == count and torch.equal(actual[0], original[start])
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(SplatentError, match="cannot be read as a video"):
        decode_test_frames(path)


def test_a_truncated_video_is_rejected_before_its_first_frame_unless_little_is_missing(images, tmp_path):
    path = tmp_path / "a.mp4"
    write_video(path, images, options={"g": "1"})
    data = move_index_to_front(path.read_bytes())
    path.write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(
        SplatentError, match=r"a.mp4 cannot be read as a video: it is cut short, with \S+ s of its 3.0 s"
    ):
        next(iter_frames(Clip(path, "a.mp4"), ignore_progress))
    assert len(list(iter_frames(Clip(path, "a.mp4").trim(0, 1.5), ignore_progress))) == 15
    path.write_bytes(data[:-100])
    assert len(decode_test_frames(path)) == 29
    assert len(list(iter_frames(Clip(BytesIO(data), "the VIDEO"), ignore_progress))) == 30


@pytest.mark.parametrize(
    ("padding", "rotation"),
    [(((0, 0), (42, 42)), 0), (((20, 20), (0, 0)), 90), (((0, 30), (0, 0)), 180), (((10, 6), (22, 0)), 0)],
)
def test_black_bars_are_cropped_on_any_side(images, tmp_path, padding, rotation):
    tags = {"rotation": rotation, "colorspace": 1, "color_range": 2}
    write_video(tmp_path / "clean.mp4", images[:9], **tags)
    write_video(tmp_path / "bars.mp4", [np.pad(image, (*padding, (0, 0))) for image in images[:9]], **tags)
    _, _, frame = next(iter_frames(crop_black_bars(Clip(tmp_path / "bars.mp4", ""), ignore_progress), ignore_progress))
    actual, expected = frame.to_rgb(999), decode_test_frames(tmp_path / "clean.mp4")[0].numpy()
    assert actual.shape == expected.shape and np.abs(actual - expected.astype(int)).mean() < 2.5


def test_caption_in_a_bar_is_cropped(images):
    stack = np.pad(np.stack(images)[..., 1], ((0, 0), (0, 26), (0, 0)))
    stack[:, 115:122, 30:130] = 255
    assert find_content_box(stack) == CropBox(bottom=0.8)


def test_black_background_and_fade_in_are_not_cropped(images):
    stack, (rows, columns) = np.stack(images)[..., 1], np.indices(images[0].shape[:2])
    assert find_content_box(stack * (np.hypot(rows - 60, columns - 70) < 35)) == CropBox()
    assert find_content_box([0 * stack[0]] * 20 + list(stack)) == CropBox()
    assert find_content_box(0 * stack) == CropBox()


@pytest.mark.slow
def test_pillarboxed_video_is_solved_without_its_bars(dense_views, tmp_path):
    write_video(
        tmp_path / "a.mp4", [np.pad(photo.numpy(), ((0, 0), (60, 100), (0, 0))) for photo in dense_views.photos]
    )
    cameras = load_views(tmp_path / "a.mp4").cameras
    assert cameras.size == dense_views.cameras.size and compute_rotation_errors(cameras, dense_views.cameras).max() < 1


def test_black_bars_are_cropped_from_extracted_frames(images, tmp_path, monkeypatch):
    monkeypatch.setattr(unposed, "solve_views", lambda _sources, photos, *_: photos[0].pixels.numpy())
    batch = torch.from_numpy(np.pad(np.stack(images[::8]), ((0, 0), (0, 0), (40, 40), (0, 0))))
    for index, photo in enumerate(batch):
        write_photo(photo, tmp_path / f"{index}.png")
    assert np.array_equal(load_views(tmp_path), images[0])
    assert np.array_equal(unposed.estimate_batch_views(batch / 255, 960, 0, AllowedRoots(), ignore_progress), images[0])


def render_panorama(yaw):
    """Return a 256×128 equirectangular image of a smooth random function on the sphere."""
    longitude, latitude = np.meshgrid((np.arange(256) + 0.5) * np.pi / 128 + yaw, (np.arange(128) + 0.5) * np.pi / 128)
    rays = np.stack([np.sin(latitude) * np.cos(longitude), np.sin(latitude) * np.sin(longitude), np.cos(latitude)], 2)
    waves = np.sin(rays @ np.random.default_rng(0).normal(0, 5, (3, 12)) + np.arange(12))
    return (128 + 20 * waves.reshape(128, 256, 4, 3).sum(2)).astype(np.uint8)


def test_untagged_360_video_is_detected_after_a_fade_in(tmp_path):
    panoramas = [render_panorama(0.05 * index) for index in range(12)]
    write_video(tmp_path / "a.mp4", [0 * panoramas[0]] * 3 + panoramas)
    assert open_clip(Clip(tmp_path / "a.mp4", "a"), ignore_progress).is_panorama


def test_ordinary_images_of_the_same_aspect_ratio_are_accepted(images):
    horizon = np.repeat(np.linspace(255, 0, 80)[:, None], 160, 1)
    horizon[30:60, 60:100] = 0
    vignette = gaussian_filter(np.full((80, 160), 255.0), 20, mode="constant")
    for sequence in ([image[:80, :, 1] for image in images], [horizon] * 5, [vignette] * 5):
        assert not are_panoramas(image.astype(np.uint8) for image in sequence)


def write_spherical_video(path, frames):
    """Google's spherical video box, appended to the track."""
    write_video(path, frames)
    xml = "".join(
        f"<GSpherical:{key}>{value}</GSpherical:{key}>"
        for key, value in {
            "Spherical": "true",
            "Stitched": "true",
            "StitchingSoftware": "test",
            "ProjectionType": "equirectangular",
        }.items()
    )
    payload = b"uuid" + bytes.fromhex("ffcc8263f8554a938814587a02521fdd") + xml.encode()
    data, box = bytearray(path.read_bytes()), (len(payload) + 4).to_bytes(4) + payload
    for offset in (data.rindex(b"moov") - 4, data.rindex(b"trak") - 4):
        size = int.from_bytes(data[offset : offset + 4])
        data[offset : offset + 4] = (size + len(box)).to_bytes(4)
    data[offset + size : offset + size] = box
    path.write_bytes(data)


def test_spherical_metadata_requires_a_whole_monoscopic_sphere(images, tmp_path):
    write_spherical_video(tmp_path / "a.mp4", [image[:80] for image in images[:2]])
    assert is_tagged_as_panorama(Clip(tmp_path / "a.mp4", "a"))
    write_spherical_video(tmp_path / "a.mp4", images[:2])
    with pytest.raises(SplatentError, match="a.mp4 is 160×104 px stereo or cropped 360° footage"):
        load_views(tmp_path / "a.mp4")

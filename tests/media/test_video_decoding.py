"""Pixel aspect ratio, interlacing, colour tags and duration limits of video."""

from fractions import Fraction

import av
import numpy as np
import pytest
from support.helpers import write_video
from support.video import decode_test_frames

from splatent_core.errors import SplatentError
from splatent_core.formats.source import load_views


def test_anamorphic_video_is_resampled_to_square_pixels(views, tmp_path):
    write_video(tmp_path / "a.mp4", [views.photos[0].numpy()], sample_aspect_ratio=Fraction(3, 2))
    assert decode_test_frames(tmp_path / "a.mp4")[0].shape == (104, 240, 3)


def test_interlaced_frames_are_deinterlaced(tmp_path):
    combed = np.zeros((96, 128, 3), np.uint8)
    combed[::2, 20:60] = combed[1::2, 40:80] = 255
    write_video(tmp_path / "a.mp4", [combed] * 2, options={"crf": "1", "x264-params": "tff=1"})
    assert decode_test_frames(tmp_path / "a.mp4")[0].float().diff(dim=0).abs().mean() < 3


@pytest.mark.parametrize(
    ("width", "tags", "levels", "expected"),
    [
        (64, {"colorspace": 1}, (100, 110, 170), (173, 79, 60)),
        (64, {"colorspace": 6}, (100, 110, 170), (165, 71, 62)),
        (1280, {}, (100, 110, 170), (173, 79, 60)),
        (64, {"colorspace": 6, "color_range": 2}, (100, 110, 170), (159, 76, 68)),
        (64, {"colorspace": 1, "color_primaries": 12}, (100, 110, 170), (187, 72, 54)),
    ],
)
def test_video_colour_tags_are_applied(tmp_path, width, tags, levels, expected):
    frame = av.VideoFrame(width, 64, "yuv420p")
    for plane, level in zip(frame.planes, levels, strict=True):
        plane.update(np.full(plane.buffer_size, level, np.uint8))
    write_video(tmp_path / "a.mp4", [frame], **tags)
    assert decode_test_frames(tmp_path / "a.mp4")[0][9, 9].tolist() == pytest.approx(expected, abs=3)


def test_long_video_is_subsampled_and_rejected_above_the_duration_limit(tmp_path):
    frames = [np.full((16, 16, 3), level, np.uint8) for level in range(90)]
    write_video(tmp_path / "long.mp4", frames, rate=Fraction(1, 10), options={"x264-params": "keyint=9:scenecut=0"})
    assert list(decode_test_frames(tmp_path / "long.mp4")) == list(range(0, 90, 9))
    write_video(tmp_path / "longer.mp4", frames, rate=Fraction(1, 200))
    with pytest.raises(SplatentError, match="past the limits of 4 hours"):
        load_views(tmp_path / "longer.mp4")

"""`start_time` and `end_time`, and the cache keys of trimmed clips."""

import io

import pytest
from support.helpers import write_video

from splatent_core.errors import SplatentError
from splatent_core.formats.source import load_views
from splatent_core.media.video import Clip, iter_frames
from splatent_core.progress import ignore_progress


@pytest.fixture(scope="module")
def path(views, tmp_path_factory):
    """Three seconds at 10 frames per second."""
    write_video(path := tmp_path_factory.mktemp("clip") / "a.mp4", [views.photos[0].numpy()] * 30)
    return path


@pytest.mark.parametrize(
    ("window", "times", "frame_count"), [((), (1, 0), 20), ((), (0.5, 2), 15), ((), (0, 9), 30), ((1, 1), (0.5, 9), 5)]
)
def test_times_are_relative_to_the_clip(path, window, times, frame_count):
    assert len(list(iter_frames(Clip(path, "a", *window).trim(*times), ignore_progress))) == frame_count


def test_equal_ranges_have_one_cache_key(path):
    def compute_key(clip):
        return b"".join(clip.iter_cache_key_bytes())

    whole, in_memory = Clip(path, "a"), io.BytesIO(path.read_bytes())
    assert compute_key(whole) == compute_key(Clip(in_memory, "b", 0.0, 3.0).trim(0, 0))
    assert compute_key(whole.trim(0.3, 2)) == compute_key(Clip(in_memory, "b", 0.1, 1.9).trim(0.2, 0))
    assert compute_key(whole.trim(0.3, 2)) != compute_key(whole.trim(0.3, 0))


@pytest.mark.parametrize(
    ("times", "message"), [((2, 1), "`end_time` is 1 s"), ((-1, 0), "is -1 s"), ((4, 0), "ends at 3.0 s")]
)
def test_invalid_times_are_rejected(path, times, message):
    with pytest.raises(SplatentError, match=message):
        load_views(path, start_time=times[0], end_time=times[1])


def test_times_are_rejected_for_photos(colmap_project):
    with pytest.raises(SplatentError, match="trim one video"):
        load_views(colmap_project, end_time=2)

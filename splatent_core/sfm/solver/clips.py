"""The video clips of a job, and their feature tracks."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Tracks(NamedTuple):
    """The contents of a clip's tracks file, split by frame."""

    track_ids: list[NDArray[np.int64]]
    """Unique among all clips."""
    points: list[NDArray[np.float32]]
    """Per frame, the (N, 2) pixel coordinates of its (N,) `track_ids`."""


class Clip(NamedTuple):
    images: range
    """The image indices of the keyframes."""
    keyframes: list[int]
    """The frame index of each keyframe."""
    tracks: Tracks | None
    """None if the frames are not continuous."""


def read_clips(job: dict[str, Any]) -> list[Clip]:
    clips, image_count, track_count = [], 0, 0
    for index, entry in enumerate(job["clips"]):
        tracks, path = None, Path(f"tracks_{index}.npz")
        if path.exists():
            with np.load(path) as file:
                offsets, track_ids = file["counts"].cumsum()[:-1], file["tracks"] + track_count
                tracks = Tracks(np.split(track_ids, offsets), np.split(file["points"], offsets))
            track_count = int(track_ids.max(initial=track_count)) + 1
        clips.append(Clip(range(image_count, image_count + len(entry["keys"])), entry["keys"], tracks))
        image_count += len(entry["keys"])
    return clips

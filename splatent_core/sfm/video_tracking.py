"""Prepares a video for the solver: writes its feature tracks and a downscaled image of each keyframe."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

TRACKING_SIDE = 640
"""The longer side of tracked frames, in pixels."""
_MAX_SHORT_CLIP_FRAMES = 40
"""In a clip with at most this many frames, every frame is a keyframe."""
_MIN_TRACKED_RATIO, _MIN_CONTINUOUS_RATIO = 0.3, 0.9
"""A frame pair is continuous if more than `_MIN_TRACKED_RATIO` of its points are tracked. A sequence is a video if
more than `_MIN_CONTINUOUS_RATIO` of its consecutive pairs are continuous."""
_SAMPLED_PAIR_COUNT = 20


class TrackingFrame(NamedTuple):
    number: int
    seconds: float
    grey: NDArray[np.uint8]
    read_colour: Callable[[], NDArray[np.uint8]]
    """Returns the (H, W, 3) image at the size of `grey`. It is lazy because only keyframes need it."""
    read_mask: Callable[[], NDArray[np.bool_]] | None = None
    """Returns the (H, W) pixels in which features may be detected. None allows all."""


class TrackedVideo(NamedTuple):
    size: tuple[int, int]
    """(width, height) of the tracked frames."""
    frame_numbers: list[int]
    timestamps: list[float]
    """In seconds. Like `frame_numbers`, it has one entry per tracked frame."""
    keyframes: list[int]
    """Indices into `frame_numbers` and `timestamps`."""
    is_continuous: bool


def format_keyframe_name(clip_index: int, number: int) -> str:
    return f"{clip_index}_{number:05d}.jpg"


def is_video_sequence(read_grey: Callable[[int], NDArray[np.uint8]], frame_count: int) -> bool:
    """Whether the frames are consecutive video frames, estimated by tracking a sample of adjacent pairs."""
    from .tracker import Tracker  # Deferred: numba is slow to import.

    tracked_ratios = []
    for first in range(0, frame_count - 1, max(frame_count // _SAMPLED_PAIR_COUNT, 1)):
        first_image = read_grey(first)
        tracker = Tracker(*first_image.shape)
        tracker.add_frame(first_image)
        tracker.add_frame(read_grey(first + 1))
        tracked_ratios.append(tracker.frames[1].tracked_ratio)
    return _is_continuous(tracked_ratios)


def _is_continuous(tracked_ratios: list[float]) -> bool:
    return sum(ratio > _MIN_TRACKED_RATIO for ratio in tracked_ratios) > _MIN_CONTINUOUS_RATIO * len(tracked_ratios)


def track_video(
    input_frames: Iterable[TrackingFrame], directory: Path, clip_index: int, on_keyframe: Callable[[], None]
) -> TrackedVideo:
    """Write the solver's inputs for one clip: its keyframes, their masks and, if it is continuous, its tracks."""
    from .tracker import Tracker  # Deferred: numba is slow to import.

    tracker, frame_numbers, timestamps, pending = None, [], [], dict[int, TrackingFrame]()
    for name in ("images", "masks"):
        (directory / name).mkdir(exist_ok=True)

    def save_keyframe(index: int) -> None:
        on_keyframe()
        input_frame = pending.pop(index)
        name = format_keyframe_name(clip_index, input_frame.number)
        Image.fromarray(input_frame.read_colour()).save(directory / "images" / name, quality=95)
        if input_frame.read_mask:
            Image.fromarray(input_frame.read_mask()).save(directory / "masks" / name, "PNG")

    for index, input_frame in enumerate(input_frames):
        tracker, pending[index] = tracker or Tracker(*input_frame.grey.shape), input_frame
        tracker.add_frame(input_frame.grey, input_frame.read_mask)
        frame_numbers.append(input_frame.number)
        timestamps.append(input_frame.seconds)
        for pending_index in list(pending):
            if tracker.frames[pending_index].is_keyframe:
                save_keyframe(pending_index)
            elif index >= _MAX_SHORT_CLIP_FRAMES and pending_index < index:
                del pending[pending_index]
    if tracker is None:
        return TrackedVideo((0, 0), [], [], [], False)
    frames = tracker.frames
    for index in list(pending):  # All remaining frames of a short clip, or the last frame of a long one.
        frames[index].is_keyframe = True
        save_keyframe(index)
    keyframes = [index for index, frame in enumerate(frames) if frame.is_keyframe]
    point_counts = [len(frame.track_ids) for frame in frames]
    is_continuous = _is_continuous([frame.tracked_ratio for frame in frames[1:]])
    if is_continuous:
        track_ids, points = np.concatenate([f.track_ids for f in frames]), np.concatenate([f.points for f in frames])
        np.savez(directory / f"tracks_{clip_index}.npz", counts=point_counts, tracks=track_ids, points=points)
    return TrackedVideo(tracker.size, frame_numbers, timestamps, keyframes, is_continuous)

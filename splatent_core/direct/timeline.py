"""Interpolates a camera for every frame of a video, including frames that structure from motion did not register."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation, Slerp

from ..cameras import Cameras
from ..errors import SplatentError
from ..media.audio import trim_audio
from ..views import Audio, Timeline
from .framing import MAX_FRAME_COUNT

_DEFAULT_FRAME_RATE = 24.0
"""For the frames of an IMAGE batch, which have no timestamps and are stored one second apart."""
_VELOCITY_SECONDS = 0.25
"""The interval over which the velocity is measured at the first and the last registered frame."""
_DECAY_SECONDS = 1.5
"""The time constant of the velocity's exponential decay when extrapolating beyond the registered frames."""


@dataclass(frozen=True)
class Timing:
    """The section of a video to sample, and the sampling rate. A field that is 0 follows the video."""

    frame_rate: float = 0
    start_time: float = 0
    """In seconds from the video's first frame."""
    max_frames: int = 0


def get_frame_rate(timeline: Timeline) -> float:
    """Return the video's mean rate in frames per second."""
    timestamp_rate = _get_timestamp_rate(timeline)
    return _DEFAULT_FRAME_RATE if timestamp_rate == 1 and timeline.audio is None else timestamp_rate


def list_sample_times(timeline: Timeline, timing: Timing) -> np.ndarray:
    """Return the times of the frames that `timing` selects, as fractional frame numbers of the video."""
    frame_rate, frame_count = get_frame_rate(timeline), max(timeline.frame_count, _get_frame_number(timeline, -1) + 1)
    start, step = timing.start_time * frame_rate, frame_rate / (timing.frame_rate or frame_rate)
    duration = frame_count / frame_rate
    if not 0 <= start < frame_count:
        raise SplatentError(f"`start_time` is {timing.start_time:g} s, but the video ends at {duration:.1f} s.")
    sample_count = max(round((frame_count - start) / step), 1)
    sample_count = min(sample_count, timing.max_frames or sample_count)
    if sample_count > MAX_FRAME_COUNT:
        raise SplatentError(
            f"This {duration:.0f} s video gives {sample_count:,} frames, and a path has at most {MAX_FRAME_COUNT:,}. "
            "Trim it with `start_time` and `end_time` in Load Views."
        )
    return start + step * np.arange(sample_count)


def extract_audio(timeline: Timeline, start_time: float, duration: float) -> Audio | None:
    """Return the audio of `duration` seconds from `start_time`, which is in seconds from the video's first frame."""
    first_timestamp = float(timeline.seconds[0]) - _get_frame_number(timeline, 0) / get_frame_rate(timeline)
    return timeline.audio and trim_audio(timeline.audio, first_timestamp + start_time, duration)


def sample_timeline(timeline: Timeline, times: np.ndarray) -> Cameras:
    """Return the cameras at ascending `times`, which are fractional frame numbers at the video's mean rate."""
    registered, seconds, frame_rate = timeline.cameras, timeline.seconds.numpy(), get_frame_rate(timeline)
    registered_times = _get_frame_number(timeline, 0) + (seconds - seconds[0]) * _get_timestamp_rate(timeline)
    # Times must increase strictly, even if a timestamp is corrupt.
    registered_times = np.maximum.accumulate(registered_times) + 1e-9 * np.arange(len(seconds))
    clamped_times = times.clip(registered_times[0], registered_times[-1])
    slerp = Slerp(registered_times, Rotation.from_matrix(registered.rotations.numpy()))

    def interpolate_values(values: torch.Tensor, query_times: np.ndarray) -> np.ndarray:
        return np.stack([np.interp(query_times, registered_times, column) for column in values.flatten(1).numpy().T], 1)

    # Outside the registered range, poses are extrapolated from the velocity at the nearer end.
    span = min(_VELOCITY_SECONDS * frame_rate, registered_times[-1] - registered_times[0])
    decay = _DECAY_SECONDS * frame_rate
    overshoots = times - clamped_times
    inner_times = (clamped_times - np.sign(overshoots) * span).clip(registered_times[0], registered_times[-1])
    factors = (decay * -np.expm1(-np.abs(overshoots) / decay) / span)[:, None]
    rotations, centres = slerp(clamped_times), interpolate_values(registered.centres, clamped_times)
    rotations = rotations * Rotation.from_rotvec(factors * (slerp(inner_times).inv() * rotations).as_rotvec())
    centres += factors * (centres - interpolate_values(registered.centres, inner_times))
    registered_numbers = [_get_frame_number(timeline, index) for index in range(len(registered))]
    frame_numbers = times.round().clip(max=max(timeline.frame_count - 1, registered_numbers[-1]))
    if estimated_count := int(np.isin(frame_numbers, registered_numbers, invert=True).sum()):
        message = "Splatent: %d of %d frames have no solved camera. Their cameras are interpolated or extrapolated."
        logging.getLogger("splatent").warning(message, estimated_count, len(times))
    cameras = Cameras.from_poses(
        torch.from_numpy(rotations.as_matrix()), torch.from_numpy(centres), registered.K[0], registered.size
    )
    return replace(cameras, K=torch.from_numpy(interpolate_values(registered.K, times)).view(-1, 3, 3))


def _get_timestamp_rate(timeline: Timeline) -> float:
    """Return the number of frames per unit of `timeline.seconds`."""
    if (frame_span := _get_frame_number(timeline, -1) - _get_frame_number(timeline, 0)) <= 0:
        raise SplatentError("Only one frame of this scene's video has a camera. A camera path needs at least two.")
    return frame_span / max(float(timeline.seconds[-1] - timeline.seconds[0]), 1e-6)


def _get_frame_number(timeline: Timeline, index: int) -> int:
    return int(timeline.cameras.names[index].partition(".")[0])

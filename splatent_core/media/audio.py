"""Decoding a clip's audio, cutting it, and adding it to a video file."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

import av
import torch
import torch.nn.functional as F
from av.container import InputContainer

from ..errors import SplatentError
from ..system.files import write_atomically
from ..views import Audio
from .video import Clip, open_video

MAX_AUDIO_SECONDS = 600
"""Ten minutes of stereo take 230 MB."""
_SAMPLE_RATE = 48_000
_MAX_TIMESTAMP_ERROR = 0.005
"""In seconds. A frame whose timestamp is this near the end of the previous frame follows it with no gap."""
_BIT_RATE_PER_CHANNEL = 96_000


def read_audio(clip: Clip, duration: float) -> Audio | None:
    """Return the first `duration` seconds of the clip's audio, in mono or stereo. Gaps in the stream are silent.

    Returns None if the clip has no decodable audio, or if `duration` exceeds MAX_AUDIO_SECONDS.
    """
    if duration > MAX_AUDIO_SECONDS:
        return None
    try:
        with open_video(clip) as (container, _):
            # An iPhone's spatial audio track has no decoder. It comes with a stereo track.
            stream = next((stream for stream in container.streams.audio if stream.codec_context), None)
            start = clip.start + (container.start_time or 0) / av.time_base
            return stream and _decode_waveform(container, stream, start, round(duration * _SAMPLE_RATE))
    except SplatentError as error:
        logging.getLogger("splatent").warning("Splatent: ignored audio that cannot be decoded: %s", error.__cause__)
        return None


def _decode_waveform(container: InputContainer, stream: av.AudioStream, start: float, sample_count: int) -> Audio:
    """Decode `sample_count` samples from the container's time `start`, in seconds."""
    is_mono = stream.codec_context.channels == 1
    resampler = av.AudioResampler("fltp", "mono" if is_mono else "stereo", _SAMPLE_RATE)
    waveform, position = torch.zeros(1 if is_mono else 2, sample_count), None
    for frame in _iter_resampled_frames(container, stream, resampler):
        timestamp = (position or 0) if frame.time is None else round((frame.time - start) * _SAMPLE_RATE)
        if position is None or abs(timestamp - position) > _MAX_TIMESTAMP_ERROR * _SAMPLE_RATE:
            position = timestamp
        if position >= sample_count:
            break
        first, last = max(position, 0), min(position + frame.samples, sample_count)
        if first < last:
            waveform[:, first:last] = torch.tensor(frame.to_ndarray()[:, first - position : last - position])
        position += frame.samples
    return Audio(waveform.nan_to_num_().clamp_(-1, 1), _SAMPLE_RATE)


def _iter_resampled_frames(
    container: InputContainer, stream: av.AudioStream, resampler: av.AudioResampler
) -> Iterator[av.AudioFrame]:
    for packet in container.demux(stream):
        with suppress(av.InvalidDataError):  # Like a player, skip a damaged packet.
            for frame in packet.decode():
                yield from resampler.resample(frame)
    yield from resampler.resample(None)


def trim_audio(audio: Audio, start: float, duration: float) -> Audio:
    """Return at most `duration` seconds from `start`, and at least one sample. Times before 0 are silent."""
    first, count = round(start * audio.sample_rate), max(round(duration * audio.sample_rate), 1)
    samples = audio.waveform[:, max(first, 0) : max(first + count, 0)]
    padding_count = min(max(-first, 0 if samples.numel() else 1), count)
    return Audio(F.pad(samples, (padding_count, 0)), audio.sample_rate)


def add_audio_track(path: Path, audio: Audio) -> None:
    """Rewrite the MP4 at `path` with `audio` as an AAC track. Its video packets are copied."""
    channel_count = len(audio.waveform)
    frame = av.AudioFrame.from_ndarray(audio.waveform.contiguous().numpy(), "fltp", f"{channel_count}c")
    frame.sample_rate, frame.pts = audio.sample_rate, 0
    with (
        write_atomically(path) as temporary_path,
        av.open(str(path)) as source,
        av.open(str(temporary_path), "w") as target,
    ):
        video_stream = target.add_stream_from_template(source.streams.video[0])
        audio_stream = cast(av.AudioStream, target.add_stream("aac", _SAMPLE_RATE, layout=frame.layout.name))
        audio_stream.codec_context.bit_rate = _BIT_RATE_PER_CHANNEL * channel_count
        target.mux([*audio_stream.encode(frame), *audio_stream.encode()])
        for packet in source.demux(video=0):
            if packet.dts is not None:  # The last packet only flushes a decoder.
                packet.stream = video_stream
                target.mux(packet)

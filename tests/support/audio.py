"""Test videos with a tone at a known time."""

from fractions import Fraction

import av
import numpy as np


def write_video_with_tone(path, photos, frame_rate, tone_start, audio_delay=0, layout="mono", codec="aac"):
    """Write (H, W, 3) `photos` with 44.1 kHz audio that is silent until `tone_start`, in seconds.

    The audio stream itself starts at `audio_delay`.
    """
    sample_rate = 44_100
    times = np.arange(round(audio_delay * sample_rate), round(len(photos) / frame_rate * sample_rate)) / sample_rate
    samples = 0.8 * np.sin(2 * np.pi * 1000 * (times - tone_start)) * (times >= tone_start)
    samples = np.tile(samples.astype(np.float32), (av.AudioLayout(layout).nb_channels, 1))
    audio = av.AudioFrame.from_ndarray(samples, "fltp", layout)
    audio.sample_rate, audio.time_base = sample_rate, Fraction(1, sample_rate)
    audio.pts = round(audio_delay * sample_rate)
    with av.open(str(path), "w") as container:
        video_stream = container.add_stream("libx264", frame_rate, {"crf": "12", "preset": "ultrafast"})
        video_stream.codec_context.height, video_stream.codec_context.width = photos[0].shape[:2]
        audio_stream = container.add_stream(codec, sample_rate, layout=layout)
        for frame in [*(av.VideoFrame.from_ndarray(photo.numpy(), "rgb24") for photo in photos), None]:
            container.mux(video_stream.encode(frame))
        container.mux([*audio_stream.encode(audio), *audio_stream.encode()])


def measure_tone_start(path):
    """Seconds from the first video frame to the first loud sample."""
    with av.open(str(path)) as container:
        video_start = next(container.decode(video=0)).time
    with av.open(str(path)) as container:
        for frame in container.decode(audio=0):
            if len(indices := np.flatnonzero(np.abs(frame.to_ndarray()[0]) > 0.2)):
                return frame.time + indices[0] / frame.sample_rate - video_start
    raise AssertionError(f"{path} is silent")

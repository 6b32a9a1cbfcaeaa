"""Renders a camera path to a video file, in memory that does not grow with its length."""

from itertools import chain
from pathlib import Path

from ..cameras import Cameras
from ..formats.outputs.writers import open_video_writer
from ..frames import log_hole_warning
from ..media.audio import add_audio_track, trim_audio
from ..ops.images import to_uint8
from ..progress import Progress, ignore_progress
from ..refine.renderer import Renderer
from ..views import Audio


def render_video(
    renderer: Renderer,
    cameras: Cameras,
    path: Path,
    fps: float,
    audio: Audio | None = None,
    progress: Progress = ignore_progress,
) -> None:
    """Write an H.264 MP4 with one frame for each camera. `audio` is cut to the same duration."""
    cameras = cameras.crop_to_multiple(2)  # 4:2:0 chroma subsampling needs even sides.
    with open_video_writer(path, cameras.size, fps) as append_frame:
        for frame in chain.from_iterable(log_hole_warning(renderer.render_batches(cameras, (), progress))):
            append_frame(to_uint8(frame.image))
    if audio:
        add_audio_track(path, trim_audio(audio, 0, len(cameras) / fps))

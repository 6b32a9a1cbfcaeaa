"""Streaming video decoding. A video is never held in memory in full."""

import io
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, cast

import av
import av.filter
import numpy as np
import torch
from av.container import InputContainer
from av.sidedata.sidedata import Type
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from ..errors import SplatentError
from ..progress import Progress, ignore_progress
from .black_bars import CropBox, find_content_box
from .colour import should_convert_to_srgb, to_srgb
from .limits import MAX_PIXELS
from .panorama import has_panorama_shape

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".3gp")
MAX_SECONDS = 4 * 3600
# Exclude playlist formats: FFmpeg detects them regardless of extension, and they can refer to other files and hosts.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts", "protocol_whitelist": "file"}
_MAX_FULL_DECODE_SECONDS = 600
"""In a longer clip, only the codec's keyframes are decoded."""
_UNSPECIFIED_COLORSPACE, _MIN_HD_SIDE, _FILTER_TIME_BASE = 2, 1280, Fraction(1, 1000)
_EQUIRECTANGULAR, _RECTILINEAR = 0, 4
"""Values of FFmpeg's AVSphericalProjection. A phone's spatial video is rectilinear."""
_UNSUPPORTED_PROJECTIONS = {1: "360° cubemap", 2: "cropped 360°", 3: "180° VR", 5: "fisheye VR"}
_BAR_DETECTION_SIDE = 1280
_MIN_STORED_RATIO = 0.9
"""A truncated MP4 is used if it still holds this fraction of the clip."""
_MAX_SAMPLED_FRAMES = 9_000
"""Clips are subsampled in time to about this many frames: five minutes at 30 fps."""


@dataclass(frozen=True)
class Clip:
    """A time range of a video. `label` names it in messages, and `start` is in seconds."""

    file: Path | io.BytesIO
    label: str
    start: float = 0
    duration: float = 0
    """In seconds. 0 extends to the end of the video."""
    crop_box: CropBox = CropBox()
    """Relative to the stored frames, before the display rotation."""

    def trim(self, start_time: float, end_time: float) -> "Clip":
        """Return the part from `start_time` to `end_time`, in seconds from the clip's start. 0 extends to the end."""
        if not 0 <= start_time < math.inf or not (end_time == 0 or end_time > start_time):
            raise SplatentError(
                f"`start_time` is {start_time:g} s and `end_time` is {end_time:g} s. Expected a `start_time` of 0 or "
                "more, and an `end_time` that is later, or 0 for the end of the video."
            )
        with open_video(self) as (container, _):
            remaining = (container.duration or math.inf) / av.time_base - self.start
        length = min(self.duration or math.inf, remaining)
        if start_time > 0 and start_time >= length:
            raise SplatentError(f"`start_time` is {start_time:g} s, but {self.label} ends at {length:.1f} s.")
        end = min(end_time or math.inf, length)
        # Equal ranges must have equal fields, so that they have the same cache key.
        duration = 0 if end >= remaining else end - start_time
        return replace(self, start=round(float(self.start + start_time), 6), duration=round(float(duration), 6))

    def iter_cache_key_bytes(self) -> Iterator[bytes]:
        """Yield the bytes that identify the clip in a cache key: its time range, crop box and file contents.

        One frame is decoded first, so that an invalid file is rejected before it is read in full.
        """
        next(_decode_frames(self, ignore_progress), None)
        yield repr((float(self.start), float(self.duration), self.crop_box)).encode()
        with open_video(self) as (container, _):
            if (container.duration or 0) / av.time_base > _MAX_FULL_DECODE_SECONDS:
                yield b"frame numbers count skipped frames"
        with self.file.open("rb") if isinstance(self.file, Path) else nullcontext(self.file) as file:
            file.seek(0)
            yield from iter(lambda: file.read(1 << 20), b"")


class _DisplayTransform(NamedTuple):
    """The crop, pixel aspect ratio correction and rotation from stored frames to displayed frames."""

    size: tuple[float, float]
    """The cropped width and height in square pixels, before rotation."""
    matrix: tuple[int, ...]
    """a, b, c and d of the display matrix, which maps (x, y) to (a·x + c·y, b·x + d·y)."""
    crop_box: CropBox

    @classmethod
    def from_frame(cls, frame: av.VideoFrame, pixel_aspect: float, crop_box: CropBox) -> "_DisplayTransform":
        tag = frame.side_data.get(Type.DISPLAYMATRIX)
        matrix = np.frombuffer(bytes(tag), np.int32)[[0, 1, 3, 4]].tolist() if tag else [1, 0, 0, 1]
        rows, columns = crop_box.get_slices(frame.height, frame.width)
        size = (columns.stop - columns.start) * max(pixel_aspect, 1), (rows.stop - rows.start) / min(pixel_aspect, 1)
        return cls(size, tuple(matrix), crop_box)

    def orient_pixels(self, pixels: NDArray) -> NDArray:
        """Rotate and flip (H, W, ...) pixels by the display matrix, in multiples of 90°."""
        a, b, c, d = self.matrix
        pixels, x_sign, y_sign = (pixels, a, d) if abs(a) >= abs(b) else (pixels.swapaxes(0, 1), c, b)
        return pixels[:: -1 if y_sign < 0 else 1, :: -1 if x_sign < 0 else 1].copy()


class VideoFrame:
    """A decoded frame, converted for display on demand.

    Every frame of a clip is scaled to the size of the first, even if the resolution changes mid-stream.
    """

    def __init__(
        self, frame: av.VideoFrame, display: _DisplayTransform, reformatters: dict[str, VideoReformatter]
    ) -> None:
        self._frame, self._display, self._reformatters = frame, display, reformatters
        self.pixel_count = frame.width * frame.height

    def to_grey(self, max_side: int) -> NDArray[np.uint8]:
        """Return (H, W) greyscale pixels in display orientation."""
        return self._display.orient_pixels(self.to_stored_grey(max_side))

    def to_stored_grey(self, max_side: int) -> NDArray[np.uint8]:
        """Return (H, W) greyscale pixels without the display rotation."""
        return self._convert_pixels(max_side, "gray", "AREA")

    def to_rgb(self, max_side: int) -> NDArray[np.uint8]:
        """Return (H, W, 3) sRGB pixels in display orientation."""
        tags = self._frame.color_trc, self._frame.color_primaries
        if not should_convert_to_srgb(*tags):
            return self._display.orient_pixels(self._convert_pixels(max_side, "rgb24", "LANCZOS"))
        signal = self._display.orient_pixels(self._convert_pixels(max_side, "rgb48le", "LANCZOS")) / 65535
        return to_srgb(torch.tensor(signal).float(), *tags).numpy()

    def _convert_pixels(self, max_side: int, pixel_format: str, interpolation: str) -> NDArray:
        """Deinterlace, crop, resize and convert to an FFmpeg pixel format."""
        frame, scale = self._frame, min(max_side / max(self._display.size), 1)
        width, height = (max(round(side * scale), 4) for side in self._display.size)
        # Like video players, assume BT.709 for untagged HD video.
        is_hd = max(frame.width, frame.height) >= _MIN_HD_SIDE
        colorspace = "ITU709" if frame.colorspace == _UNSPECIFIED_COLORSPACE and is_hd else None
        filters = [("estdif", "mode=frame")] if frame.interlaced_frame else []  # Keeps one of the two fields.
        if self._display.crop_box != CropBox():
            rows, columns = self._display.crop_box.get_slices(frame.height, frame.width)
            size = f"{columns.stop - columns.start}:{rows.stop - rows.start}"
            filters.append(("crop", f"{size}:{columns.start}:{rows.start}:exact=1"))
        frame = _apply_filters(frame, filters) if filters else frame
        pixels = self._reformatters[pixel_format].reformat(
            frame, width, height, pixel_format, colorspace, interpolation=interpolation
        )
        return pixels.to_ndarray()


def _apply_filters(frame: av.VideoFrame, filters: list[tuple[str, str]]) -> av.VideoFrame:
    """Run one frame through a chain of FFmpeg filters, given as (name, arguments) pairs."""
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=_FILTER_TIME_BASE)
    nodes = [graph.add(name, arguments) for name, arguments in filters]
    graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
    graph.push(frame)
    graph.push(None)
    return cast(av.VideoFrame, graph.pull())


def iter_frames(clip: Clip, progress: Progress) -> Iterator[tuple[int, float, VideoFrame]]:
    """Yield each sampled frame's index in the clip, its time in seconds from the clip's start, and the frame."""
    # Reformatters are shared between frames, as creating one takes milliseconds.
    display, reformatters = None, defaultdict[str, VideoReformatter](VideoReformatter)
    for frame_index, seconds, frame, pixel_aspect in _decode_frames(clip, progress):
        display = display or _DisplayTransform.from_frame(frame, pixel_aspect, clip.crop_box)
        yield frame_index, seconds, VideoFrame(frame, display, reformatters)


def crop_black_bars(clip: Clip, progress: Progress) -> Clip:
    images = (frame.to_stored_grey(_BAR_DETECTION_SIDE) for _, _, frame in iter_frames(clip, progress))
    return replace(clip, crop_box=find_content_box(images))


def is_tagged_as_panorama(clip: Clip) -> bool:
    """Whether the video's metadata says that it is equirectangular. Raise for other immersive projections."""
    for _, _, frame, _ in _decode_frames(clip, ignore_progress):
        tag = frame.side_data.get(Type.SPHERICAL)
        projection = int(np.frombuffer(bytes(tag), np.int32, 1)[0]) if tag else _RECTILINEAR
        if projection == _RECTILINEAR:
            return False
        if projection == _EQUIRECTANGULAR and has_panorama_shape(frame.height, frame.width):
            return True
        name = _UNSUPPORTED_PROJECTIONS.get(projection, f"{frame.width}×{frame.height} px stereo or cropped 360°")
        raise SplatentError(
            f"{clip.label} is {name} footage, which is not supported. Export it from the camera's app as monoscopic "
            "equirectangular video with an aspect ratio of 2:1, or as a reframed view."
        )
    return False


@contextmanager
def open_video(clip: Clip) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Open the clip's first video stream. Decoding errors in the block become a SplatentError that names the clip."""
    if isinstance(clip.file, io.BytesIO):
        clip.file.seek(0)
    try:
        file = clip.file if isinstance(clip.file, io.BytesIO) else str(clip.file.absolute())
        with av.open(file, "r", container_options=_CONTAINER_OPTIONS) as container, ExitStack() as on_exit:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            # av frees a decoder while it holds the GIL, which deadlocks if a running decoder thread logs.
            on_exit.callback(stream.codec_context.flush_buffers)
            yield container, stream
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SplatentError(f"{clip.label} cannot be read as a video: {cause}. Copy or export it again.") from error


def _decode_frames(clip: Clip, progress: Progress) -> Iterator[tuple[int, float, av.VideoFrame, float]]:
    """Yield the index, time in seconds, raw frame and pixel aspect ratio of each sampled frame."""
    with open_video(clip) as (container, stream):
        duration = min(clip.duration or math.inf, (container.duration or 0) / av.time_base - clip.start)
        if duration > MAX_SECONDS or stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
            raise ValueError(f"it is past the limits of {MAX_SECONDS // 3600} hours and {MAX_PIXELS:,} pixels")
        if duration > _MAX_FULL_DECODE_SECONDS:
            stream.codec_context.skip_frame = "NONKEY"
        time_origin = (container.start_time or 0) / av.time_base
        _require_stored_frames(container, stream, clip)
        next_sample_time, frame_index = clip.start, 0
        for packet in container.demux(stream):
            if packet.is_corrupt and (packet.pos or 0) + packet.size >= (container.size or math.inf):
                continue  # The file ends inside this packet.
            for frame in packet.decode():
                time = next_sample_time if frame.time is None else frame.time - time_origin
                if clip.duration and time >= clip.start + clip.duration:
                    return
                progress(round(10 * min(max(time - clip.start, 0), max(duration, 0))), round(10 * max(duration, 0)))
                if duration > _MAX_FULL_DECODE_SECONDS:  # Count the frames that were not decoded.
                    frame_index = max(frame_index, round((time - clip.start) * (stream.average_rate or 0)))
                if time >= next_sample_time:
                    next_sample_time = time + duration / _MAX_SAMPLED_FRAMES
                    yield frame_index, time - clip.start, frame, float(stream.sample_aspect_ratio or 1)
                frame_index += time >= clip.start


def _require_stored_frames(container: InputContainer, stream: av.VideoStream, clip: Clip) -> None:
    """Raise ValueError if an MP4's index shows that the file ends well before `clip` does. Nothing is decoded."""
    if not container.format.name.startswith("mov") or not stream.time_base or not stream.duration:
        return
    entries = stream.index_entries
    stored_count = bisect_right(entries, container.size or math.inf, key=lambda entry: entry.pos + entry.size)
    if stored_count == len(entries):
        return
    # An edit list shortens `stream.duration`, and the index may also hold the frames that it hides.
    stored_seconds = float((entries[stored_count].timestamp - (stream.start_time or 0)) * stream.time_base)
    total_seconds = float(stream.duration * stream.time_base)
    end_seconds = min(clip.start + (clip.duration or math.inf), total_seconds)
    if stored_seconds - clip.start < _MIN_STORED_RATIO * (end_seconds - clip.start):
        raise ValueError(f"it is cut short, with {max(stored_seconds, 0):.1f} s of its {total_seconds:.1f} s")

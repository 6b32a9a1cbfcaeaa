"""Videos and image batches as sequences of frames that can be read repeatedly."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...media import video
from ...media.panorama import RIG_WIDTH_RATIO, are_panoramas, create_feature_mask
from ...media.turntable import ANALYSIS_SIDE, StaticBackground, find_static_background
from ...ops.images import resize_images, to_uint8
from ...progress import Progress, ignore_progress, map_progress_range, track_progress
from ...sfm.video_tracking import TRACKING_SIDE, TrackingFrame, is_video_sequence
from ..captures.capture import MAX_VIEWS
from ..captures.undistortion import create_layers

BATCH_LABEL = "the IMAGE batch"
_PANORAMA_TRACKING_SIDE = 1536
_PANORAMA_PROBE = 0, 100, 5
"""Start, stop and step of the frames that are tested for being equirectangular."""


class BatchFrame(NamedTuple):
    """One image of a batch, with the interface of `VideoFrame`."""

    image: Tensor
    """(H, W, C) in 0..1."""

    @property
    def pixel_count(self) -> int:
        return self.image.shape[0] * self.image.shape[1]

    def to_rgb(self, max_side: int) -> NDArray[np.uint8]:
        height, width = self.image.shape[:2]
        scale = min(max_side / max(height, width), 1)
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        return to_uint8(resize_images(self.image.permute(2, 0, 1)[None].float(), size, "bicubic")[0]).numpy()

    def to_grey(self, max_side: int) -> NDArray[np.uint8]:
        return convert_to_grey(torch.from_numpy(self.to_rgb(max_side)))


Frame = video.VideoFrame | BatchFrame
FrameReader = Callable[[Progress], Iterator[tuple[int, float, Frame]]]
"""Yields each frame's number, its time in seconds, and the frame."""


class FrameSource(NamedTuple):
    label: str
    cache_key: Iterable[bytes | memoryview]
    """Bytes that identify the frames in the camera cache."""
    iter_frames: FrameReader
    is_panorama: bool
    background: StaticBackground | None
    has_timestamps: bool = True
    name_prefix: str = ""
    """Precedes the frame number in the names of views."""
    clip: video.Clip | None = None

    def iter_tracking_frames(self, progress: Progress) -> Iterator[TrackingFrame]:
        side = _PANORAMA_TRACKING_SIDE if self.is_panorama else TRACKING_SIDE
        for number, seconds, frame in self.iter_frames(progress):
            grey, read_mask = frame.to_grey(side), None
            if self.is_panorama:
                read_mask = partial(create_feature_mask, *grey.shape)
            elif self.background:
                read_mask = partial(_compute_feature_mask, self.background, frame)
            yield TrackingFrame(number, seconds, grey, partial(frame.to_rgb, side), read_mask)

    def iter_layers(self, numbers: set[int], max_side: int, progress: Progress) -> Iterator[Tensor]:
        """Yield the frames with `numbers` in ascending order, as `create_layers` does, for views of `max_side`."""
        for number, _, frame in self.iter_frames(progress):
            if number in numbers:
                pixels = read_pixels(frame, max_side * (RIG_WIDTH_RATIO if self.is_panorama else 1))
                yield create_layers(self.background.add_alpha(pixels) if self.background else pixels)


def open_clip(clip: video.Clip, progress: Progress) -> FrameSource:
    """Detect a 360° projection, or else black bars and a static background."""
    is_panorama = video.is_tagged_as_panorama(clip) or _is_panorama(partial(video.iter_frames, clip))
    if not is_panorama:
        clip = video.crop_black_bars(clip, map_progress_range(progress, 0, 0.5))
    iter_frames = partial(video.iter_frames, clip)
    background = None if is_panorama else _find_background(iter_frames, map_progress_range(progress, 0.5, 1))
    return FrameSource(clip.label, clip.iter_cache_key_bytes(), iter_frames, is_panorama, background, clip=clip)


def open_batch(images: Tensor) -> FrameSource | None:
    """Return None unless the (N, H, W, C) `images` are consecutive RGB frames of a video."""

    def iter_frames(progress: Progress) -> Iterator[tuple[int, float, Frame]]:
        return ((index, index, BatchFrame(images[index])) for index in track_progress(range(len(images)), progress))

    def read_grey(index: int) -> NDArray[np.uint8]:
        return BatchFrame(images[index]).to_grey(TRACKING_SIDE)

    if images.shape[3] != 3 or len(images) > MAX_VIEWS or not is_video_sequence(read_grey, len(images)):
        return None
    cache_key = chain([repr(images.shape).encode()], (image.float().contiguous().numpy().data for image in images))
    is_panorama = _is_panorama(iter_frames)
    background = None if is_panorama else _find_background(iter_frames, ignore_progress)
    return FrameSource(BATCH_LABEL, cache_key, iter_frames, is_panorama, background, has_timestamps=False)


def read_pixels(frame: Frame, max_side: int) -> Tensor:
    return torch.from_numpy(frame.to_rgb(max_side))


def convert_to_grey(pixels: Tensor) -> NDArray[np.uint8]:
    return (pixels[..., :3].sum(2) // 3).byte().numpy()


def format_frame_name(number: int) -> str:
    return f"{number:05d}.png"


def _is_panorama(iter_frames: FrameReader) -> bool:
    frames = islice(iter_frames(ignore_progress), *_PANORAMA_PROBE)
    return are_panoramas(frame.to_grey(TRACKING_SIDE) for _, _, frame in frames)


def _find_background(iter_frames: FrameReader, progress: Progress) -> StaticBackground | None:
    return find_static_background(partial(read_pixels, frame, ANALYSIS_SIDE) for _, _, frame in iter_frames(progress))


def _compute_feature_mask(background: StaticBackground, frame: Frame) -> NDArray[np.bool_]:
    return background.compute_feature_mask(read_pixels(frame, TRACKING_SIDE))

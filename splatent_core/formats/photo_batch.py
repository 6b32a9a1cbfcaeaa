"""Loads photos without cameras as one batch, for a depth model."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median_high

import torch
from torch import Tensor

from ..errors import SplatentError
from ..media.photos import PHOTO_SUFFIXES, read_upright_photo
from ..ops.images import crop_centre, resize_images, to_float
from ..ops.memory import require_frame_memory
from ..progress import Progress, ignore_progress, track_progress
from ..system.allowed_roots import AllowedRoots
from .captures.archive import extract_zip
from .captures.finder import ImageFinder, list_subdirectories

_ASPECT_RATIO_TOLERANCE = 0.02


def load_photo_batch(
    source: Path, max_side: int, max_count: int, allowed: AllowedRoots, progress: Progress = ignore_progress
) -> Tensor:
    """Return up to `max_count` evenly spaced photos of a directory, a zip or one file, as `stack_photos` does.

    They are in name order, upright and in sRGB, and their longer side is at most `max_side`.
    """
    with ExitStack() as stack:
        local_source = allowed.check_path(source)
        if source.is_file() and source.suffix.lower() == ".zip":
            local_source = stack.enter_context(allowed.create_scratch_directory())
            extract_zip(source, local_source, progress)
            allowed = AllowedRoots([local_source])
        if not (paths := _list_photos(local_source, allowed, max_side)):
            raise SplatentError(f"{source} holds no photos. For a video, use Load Views.")
        if len(paths) > max_count:
            message = "Splatent: selected %d of %d photos, as `max_photos` says"
            logging.getLogger("splatent").warning(message, max_count, len(paths))
            paths = [paths[index] for index in torch.linspace(0, len(paths) - 1, max_count).round().long().tolist()]
        return stack_photos([read_upright_photo(path, max_side)[0] for path in track_progress(paths, progress)])


def _list_photos(source: Path, allowed: AllowedRoots, max_side: int) -> list[Path]:
    """A directory with no photos and one subdirectory, as in most zips, stands for that subdirectory."""
    if source.is_file():
        return [source] if source.suffix.lower() in PHOTO_SUFFIXES else []
    finder = ImageFinder(source, allowed, max_side)
    if names := finder.list_photo_names():
        return list(map(finder.require_photo, names))
    subdirectories = list_subdirectories(source)
    return _list_photos(subdirectories[0], allowed, max_side) if len(subdirectories) == 1 else []


def stack_photos(photos: Sequence[Tensor]) -> Tensor:
    """Return (H, W, 3 or 4) uint8 `photos` as one (N, H, W, 3) batch in 0..1. Transparent pixels become white.

    The batch has the median aspect ratio, and the median size of such photos. Others are centre-cropped and resized, so
    that their pixels stay square and their principal points stay central.
    """
    aspect_ratios = [photo.shape[1] / photo.shape[0] for photo in photos]
    aspect_ratio = median_high(aspect_ratios)
    is_uncropped = [abs(ratio / aspect_ratio - 1) < _ASPECT_RATIO_TOLERANCE for ratio in aspect_ratios]
    height, width = median_high(photo.shape[:2] for photo, is_kept in zip(photos, is_uncropped, strict=True) if is_kept)
    if cropped_count := is_uncropped.count(False):
        message = "Splatent: cropped %d of %d photos to the shape of the others, %d×%d px"
        logging.getLogger("splatent").warning(message, cropped_count, len(photos), width, height)
    require_frame_memory(len(photos), (width, height), 3)
    batch = torch.empty(len(photos), height, width, 3)
    for index, photo in enumerate(photos):
        image, scale = to_float(photo), min(photo.shape[1] / width, photo.shape[0] / height)
        image = image if len(image) == 3 else 1 + (image[:3] - 1) * image[3:]
        image = crop_centre(image, (max(round(width * scale), 1), max(round(height * scale), 1)))
        batch[index] = resize_images(image[None], (width, height), "bicubic")[0].clamp(0, 1).movedim(0, -1)
    return batch

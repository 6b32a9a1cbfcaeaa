"""Reads unposed photos, and prepares them for the solver."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import SplatentError
from ...media.black_bars import find_content_box
from ...media.masks import read_mask
from ...media.panorama import are_panoramas, create_feature_mask
from ...media.photos import read_upright_photo
from ...media.turntable import ANALYSIS_SIDE, find_static_background
from ...progress import Progress, track_progress
from ..captures.capture import MAX_VIEWS
from ..captures.finder import ImageFinder
from .frames import BATCH_LABEL, BatchFrame, convert_to_grey, format_frame_name, read_pixels

DEFAULT_PHOTO_COUNT = 150
"""The limit on photos to solve, unless `max_views` is larger."""
_MIN_SOLVER_SIDE = 1280
"""Lower bound on the longer side that photos are reduced to, so that a smaller `max_side` gives the same cameras."""
_PANORAMA_SOLVER_SIDE = 2048


class UnposedPhoto(NamedTuple):
    name: str
    pixels: Tensor
    """(H, W, 3 or 4) uint8, upright."""
    camera_key: str = ""
    """Photos with the same size and key share intrinsics."""
    mask: Tensor | None = None
    """(H, W, 1) uint8 usable pixels."""
    feature_mask: Tensor | None = None
    """(H, W) bool. It restricts the solver's features further than `mask`."""
    read_panorama: "PhotoReader | None" = None
    """Set if the photo is equirectangular. Its views need a higher resolution than `pixels` has."""
    is_turntable: bool = False


PhotoReader = Callable[[int], UnposedPhoto]
"""Reads a photo with a limit on its longer side."""


def read_photos(finder: ImageFinder, max_side: int, max_views: int, progress: Progress) -> list[UnposedPhoto]:
    names = finder.list_photo_names()
    finder.require_masks_used(names, len(names))
    if maps := finder.list_auxiliary_maps():
        text = "Splatent: ignored %d depth, confidence or normal maps, such as %s"
        logging.getLogger("splatent").warning(text, len(maps), maps[0])

    def read_photo(name: str, side: int) -> UnposedPhoto:
        pixels, camera_key, orientation = read_upright_photo(finder.require_photo(name), side)
        mask, size = finder.find_mask(name, None), (pixels.shape[1], pixels.shape[0])
        camera_key += str(PurePosixPath(name).parent)  # Each subdirectory is a camera.
        return UnposedPhoto(name, pixels, camera_key, read_mask(mask, size, orientation) if mask else None)

    readers = [partial(read_photo, names[i]) for i in subsample_evenly(len(names), max_views, str(finder.directory))]
    photos = [read(max(max_side, _MIN_SOLVER_SIDE)) for read in track_progress(readers, progress)]
    return _remove_static_backgrounds(_crop_black_bars(_detect_panoramas(photos, [*readers])))


def convert_batch_to_photos(images: Tensor, max_side: int, max_views: int) -> list[UnposedPhoto]:
    def read_photo(index: int, side: int) -> UnposedPhoto:
        return UnposedPhoto(format_frame_name(index), read_pixels(BatchFrame(images[index]), side))

    readers = [partial(read_photo, index) for index in subsample_evenly(len(images), max_views, BATCH_LABEL)]
    photos = [read(max(max_side, _MIN_SOLVER_SIDE)) for read in readers]
    return _remove_static_backgrounds(_detect_panoramas(photos, [*readers]))


def subsample_evenly(count: int, max_views: int, label: str) -> list[int]:
    if count > MAX_VIEWS:
        raise SplatentError(f"{label} has {count:,} photos, which exceeds the limit of {MAX_VIEWS:,}.")
    selected_count = min(count, max(max_views, DEFAULT_PHOTO_COUNT))
    if selected_count < count:
        logging.getLogger("splatent").warning(
            "Splatent: selected %d evenly spaced photos out of %d", selected_count, count
        )
    return torch.linspace(0, count - 1, selected_count).round().long().tolist()


def _iter_camera_groups(photos: list[UnposedPhoto]) -> Iterator[list[int]]:
    """Yield the indices of the photos of each camera."""
    groups = defaultdict(list)
    for index, photo in enumerate(photos):
        groups[photo.pixels.shape, photo.camera_key].append(index)
    return iter(groups.values())


def _detect_panoramas(photos: list[UnposedPhoto], readers: list[PhotoReader]) -> list[UnposedPhoto]:
    photos = list(photos)
    for group in _iter_camera_groups(photos):
        if are_panoramas(convert_to_grey(photos[index].pixels) for index in group):
            for index in group:
                photo = readers[index](_PANORAMA_SOLVER_SIDE)
                feature_mask = torch.from_numpy(create_feature_mask(*photo.pixels.shape[:2]))
                photos[index] = photo._replace(feature_mask=feature_mask, read_panorama=readers[index])
    return photos


def _crop_black_bars(photos: list[UnposedPhoto]) -> list[UnposedPhoto]:
    """Crop the letterbox of frames extracted from a video. Applies only to RGB photos that all have the same size."""
    if len({photo.pixels.shape for photo in photos}) != 1 or photos[0].pixels.shape[2] != 3:
        return photos
    if any(photo.read_panorama for photo in photos):
        return photos
    box = find_content_box(convert_to_grey(photo.pixels) for photo in photos)
    region = box.get_slices(*photos[0].pixels.shape[:2])
    return [
        photo._replace(pixels=photo.pixels[region], mask=None if photo.mask is None else photo.mask[region])
        for photo in photos
    ]


def _remove_static_backgrounds(photos: list[UnposedPhoto]) -> list[UnposedPhoto]:
    """Make the background transparent for each fixed camera. Photos with alpha or a mask are left as they are."""

    def read_small_image(index: int) -> Tensor:
        return read_pixels(BatchFrame(photos[index].pixels / 255), ANALYSIS_SIDE)

    photos = list(photos)
    for group in _iter_camera_groups(photos):
        if any(photos[i].mask is not None or photos[i].read_panorama or photos[i].pixels.shape[2] != 3 for i in group):
            continue
        if background := find_static_background(partial(read_small_image, index) for index in group):
            for index in group:
                photo = photos[index]
                mask = torch.from_numpy(background.compute_feature_mask(photo.pixels))
                photos[index] = photo._replace(
                    pixels=background.add_alpha(photo.pixels), feature_mask=mask, is_turntable=True
                )
    return photos

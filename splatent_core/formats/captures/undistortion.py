"""Building views and cameras from a capture: resizing, undistortion, cropping and mattes."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...cameras import Cameras, sample_farthest_cameras
from ...errors import SplatentError
from ...media.limits import SIDE_MULTIPLE
from ...media.masks import read_mask
from ...media.photos import read_photo, read_photo_size
from ...ops.images import crop_centre, to_float, to_uint8
from ...progress import Progress, track_progress
from ...views import Views
from ...warping import sample_images
from .capture import Capture, ViewRecord
from .finder import ImageFinder


def compute_posed_cameras(capture: Capture, finder: ImageFinder, max_side: int) -> Cameras:
    """Return the undistorted, resized camera of every record, as in `load_posed_views`. Photos may be missing."""
    pairs = zip(capture.records, capture.cameras, strict=True)
    return Cameras.concatenate(
        [_compute_view_cameras(record, stored, finder.find_photo(record.name), max_side)[1] for record, stored in pairs]
    )


def load_posed_views(capture: Capture, finder: ImageFinder, max_side: int, max_views: int, progress: Progress) -> Views:
    """Decode and undistort photos in parallel. Above `max_views`, select cameras by farthest-point sampling."""
    stored = capture.cameras
    indices = sample_farthest_cameras(stored, max_views) if max_views < len(stored) else range(len(stored))
    if len(indices) < len(stored):
        logging.getLogger("splatent").warning("Splatent: took %d well-spread views of %d", len(indices), len(stored))
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), 8))
    try:
        futures = [
            pool.submit(_load_view, capture.records[index], stored[index], finder, max_side) for index in indices
        ]
        cameras, layers = zip(*(future.result() for future in track_progress(futures, progress)), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return _build_views(capture, cameras, layers, max_side)


def create_views_from_frames(capture: Capture, frames: Iterable[Tensor], max_side: int) -> Views:
    """Undistort decoded frames: one result of `create_layers` per record, already at the target resolution."""
    cameras, photos, lens_cache = [], [], {}
    for record, stored, frame in zip(capture.records, capture.cameras, frames, strict=True):
        if (lens_key := (record.intrinsics, record.lens, frame.shape)) not in lens_cache:
            resized = stored.resize_to([(frame.shape[1], frame.shape[0])])
            pinhole = record.lens.compute_pinhole_camera(resized).crop_to_multiple(SIDE_MULTIPLE)
            lens_cache = {lens_key: (pinhole, _create_undistorter(record, resized, pinhole))}
        pinhole, undistort = lens_cache[lens_key]
        cameras.append(replace(stored, K=pinhole.K, sizes=pinhole.sizes))
        photos.append(undistort(frame))
    return _build_views(capture, cameras, photos, max_side)


def _build_views(capture: Capture, cameras: Sequence[Cameras], layers: Sequence[Tensor], max_side: int) -> Views:
    """Assemble Views from (H, W, 3 or 5) uint8 `layers`: RGB, then optionally opacity and the usable-pixel mask."""
    points = capture.points[(capture.points.abs() < 1e15).all(1)]
    photos = tuple(layer[..., :3].contiguous() for layer in layers)
    mattes = None
    if any(layer.shape[2] > 3 and layer[..., 3:].min() < 255 for layer in layers):
        mattes = tuple(torch.nn.functional.pad(layer[..., 3:], (0, 5 - layer.shape[2]), value=255) for layer in layers)
    colours = points[:, 3:].round().clamp(0, 255).byte()
    return Views(Cameras.concatenate(cameras), photos, points[:, :3], colours, max_side, mattes=mattes)


def _compute_view_cameras(
    record: ViewRecord, stored: Cameras, path: Path | None, max_side: int
) -> tuple[Cameras, Cameras]:
    """Return the camera after resizing, and the pinhole camera after undistortion and cropping as well."""
    # The file may be smaller than the stored camera, if it was downscaled after the solve. Never upscale it.
    available_side = max(read_photo_size(path) if path else stored.size)
    resized = stored.scale_resolution(min(max_side, available_side) / max(stored.size))
    return resized, record.lens.compute_pinhole_camera(resized).crop_to_multiple(SIDE_MULTIPLE)


def _load_view(record: ViewRecord, stored: Cameras, finder: ImageFinder, max_side: int) -> tuple[Cameras, Tensor]:
    """Return the pinhole camera, and the undistorted result of `create_layers`."""
    path = finder.require_photo(record.name)
    resized, camera = _compute_view_cameras(record, stored, path, max_side)
    layers, mask_path = read_photo(path, resized.size), finder.find_mask(record.name, record.mask_path)
    if layers.shape[2] == 4 and not layers[..., 3].any():
        raise SplatentError(f"The photo {path} is wholly transparent. Delete it, or save it without alpha.")
    layers = create_layers(layers, read_mask(mask_path, resized.size) if mask_path else None)
    return camera, _create_undistorter(record, resized, camera)(layers)


def create_layers(pixels: Tensor, usable: Tensor | None = None) -> Tensor:
    """Return (H, W, 3 or 4) `pixels` as RGB over white, opacity and the (H, W, 1) `usable` mask; or RGB if opaque."""
    if pixels.shape[2] == 3 and usable is None:
        return pixels
    opacity = pixels[..., 3:] if pixels.shape[2] == 4 else torch.full_like(pixels[..., :1], 255)
    composited = (255 - (255 - pixels[..., :3]) * (opacity / 255)).round().byte()
    return torch.cat([composited, opacity, torch.full_like(opacity, 255) if usable is None else usable], 2)


def _create_undistorter(record: ViewRecord, resized: Cameras, camera: Cameras) -> Callable[[Tensor], Tensor]:
    """Return a function that resamples (H, W, C) uint8 layers from the `resized` camera to the pinhole `camera`."""
    if not record.lens.has_distortion:
        return lambda layers: crop_centre(layers.permute(2, 0, 1), camera.size).permute(1, 2, 0)
    positions = record.lens.compute_sampling_grid(camera.create_pixel_grid().float(), camera, resized)
    return lambda layers: to_uint8(sample_images(to_float(layers)[None], positions, "bicubic")[0])

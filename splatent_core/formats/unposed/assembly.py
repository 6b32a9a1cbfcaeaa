"""Builds `Views` from the solver's cameras and the full-resolution images."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...cameras import Cameras
from ...media.audio import read_audio
from ...media.panorama import RIG_WIDTH_RATIO, compute_rig_rotations, cut_panorama
from ...media.photos import write_photo
from ...progress import Progress, map_progress_range, track_progress
from ...sfm.runner import PANORAMA_MODEL, Solution
from ...sfm.video_tracking import format_keyframe_name
from ...system.allowed_roots import AllowedRoots
from ...views import Timeline, Views
from ..captures.capture import MAX_VIEWS, Capture, ViewRecord
from ..captures.colmap import read_colmap
from ..captures.finder import ImageFinder
from ..captures.undistortion import create_layers, create_views_from_frames, load_posed_views
from ..keyframes import list_kept_keyframes, select_keyframes
from .frames import FrameSource, format_frame_name
from .photos import UnposedPhoto


class _PlannedView(NamedTuple):
    """A view whose image is not yet decoded."""

    source_index: int
    """Of its clip. Photos follow the last clip."""
    number: int
    """The frame number in the clip, or the index of the photo."""
    rig_index: int | None
    """The direction, if the view is cut from a panorama."""
    record: ViewRecord


def format_photo_file_name(index: int) -> str:
    return f"{index:05d}.png"


def assemble_views(
    solution: Solution,
    sources: list[FrameSource],
    photos: list[UnposedPhoto],
    max_side: int,
    max_views: int,
    allowed: AllowedRoots,
    progress: Progress,
) -> Views:
    """Ordinary photos alone all become views. With clips or panoramas, `select_keyframes` splits off extra views."""
    capture = read_colmap([solution.cameras_file], ImageFinder(solution.cameras_file.parent, AllowedRoots(), 0))
    records = {record.name: record for record in capture.records}
    planned = list(_plan_views(records, solution.report, sources, photos))
    if not sources and all(view.rig_index is None for view in planned):
        return _load_photo_views(capture, planned, photos, max_side, max_views or MAX_VIEWS, allowed, progress)
    cameras = Cameras.concatenate([replace(capture, records=[view.record]).cameras for view in planned])
    kept = [planned[index] for index in list_kept_keyframes(cameras, max_views)]
    # Each group is read in one pass. Ordinary photos are read from files, unlike panoramas.
    groups = [list(group) for _, group in groupby(kept, lambda view: (view.source_index, view.rig_index is None))]
    parts, timeline = [], None
    for index, group in enumerate(groups):
        group_progress = map_progress_range(progress, index / len(groups), (index + 1) / len(groups))
        source_index, numbers = group[0].source_index, sorted({view.number for view in group})
        if source_index < len(sources):
            images = sources[source_index].iter_layers(set(numbers), max_side, group_progress)
            parts.append(_create_views(capture, group, images, max_side))
        elif group[0].rig_index is None:
            parts.append(_load_photo_views(capture, group, photos, max_side, MAX_VIEWS, allowed, group_progress))
        else:
            images = (_read_panorama_layers(photos[i], max_side) for i in track_progress(numbers, group_progress))
            parts.append(_create_views(capture, group, images, max_side))
        if source_index == solution.report.get("timeline"):
            keyframe = records[format_keyframe_name(source_index, group[0].number)]
            timeline = _build_timeline(
                solution.report, parts[-1].cameras[0], keyframe.intrinsics[0], sources[source_index]
            )
    progress(1, 1)
    views = parts[0]
    for part in parts[1:]:
        views = replace(views, extra_views=part).merge_extra_views()
    return select_keyframes(replace(views, timeline=timeline), max_views)


def _plan_views(
    records: dict[str, ViewRecord], report: dict[str, Any], sources: list[FrameSource], photos: list[UnposedPhoto]
) -> Iterator[_PlannedView]:
    """Yield the views of all registered images in source order, with their final names."""
    keyframes = (
        (index, number, source.name_prefix + format_frame_name(number))
        for index, (source, clip) in enumerate(zip(sources, report["clips"], strict=True))
        for number in (clip["numbers"][key] for key in clip["keys"])
    )
    images = chain(keyframes, ((len(sources), index, photo.name) for index, photo in enumerate(photos)))
    rotations = compute_rig_rotations()
    for (index, number, name), file, model in zip(images, report["names"], report["models"], strict=True):
        if (record := records.get(file)) and model != PANORAMA_MODEL:
            yield _PlannedView(index, number, None, record._replace(name=name))
        elif record:
            for rig_index, rotation in enumerate(rotations):
                pose = torch.cat([record.camera_to_world[:3, :3] @ rotation, record.camera_to_world[:3, 3:]], 1)
                stem, _, suffix = name.rpartition(".")
                # A field of view of 90°. The camera is resized to the image that is cut.
                rig_record = ViewRecord(f"{stem}_{rig_index}.{suffix}", (2, 2), (1, 1, 1, 1), pose)
                yield _PlannedView(index, number, rig_index, rig_record)


def _read_panorama_layers(photo: UnposedPhoto, max_side: int) -> Tensor:
    assert photo.read_panorama is not None
    photo = photo.read_panorama(RIG_WIDTH_RATIO * max_side)
    return create_layers(photo.pixels, photo.mask)


def _create_views(capture: Capture, planned: list[_PlannedView], images: Iterable[Tensor], max_side: int) -> Views:
    """`images` has the layers of each distinct `number` in `planned`."""

    def iter_layers() -> Iterator[Tensor]:
        for (_, group), image in zip(groupby(planned, lambda view: view.number), images, strict=True):
            rig_indices = [view.rig_index for view in group if view.rig_index is not None]
            yield from cut_panorama(image, rig_indices) if rig_indices else [image]

    return create_views_from_frames(replace(capture, records=[v.record for v in planned]), iter_layers(), max_side)


def _load_photo_views(
    capture: Capture,
    planned: list[_PlannedView],
    photos: list[UnposedPhoto],
    max_side: int,
    max_views: int,
    allowed: AllowedRoots,
    progress: Progress,
) -> Views:
    """Load the photos through files, so that they are resized and undistorted exactly like posed ones."""
    views_by_file = {format_photo_file_name(view.number): view for view in planned}
    with allowed.create_scratch_directory() as directory:
        for name, view in track_progress(list(views_by_file.items()), map_progress_range(progress, 0, 0.5)):
            write_photo(photos[view.number].pixels, directory / "images" / name)
            if (mask := photos[view.number].mask) is not None:
                write_photo(mask[..., 0], directory / "masks" / name)
        capture = replace(capture, records=[view.record._replace(name=name) for name, view in views_by_file.items()])
        finder = ImageFinder(directory, AllowedRoots(), max_side)
        views = load_posed_views(capture, finder, max_side, max_views, map_progress_range(progress, 0.5, 1))
    names = tuple(views_by_file[name].record.name for name in views.cameras.names)
    return replace(views, cameras=replace(views.cameras, names=names))


def _build_timeline(report: dict[str, Any], camera: Cameras, focal: float, source: FrameSource) -> Timeline:
    """Build the camera and timestamp of every localised frame from the solver's report, and read the audio.

    `camera` is one keyframe's final camera, and `focal` is that keyframe's focal length in the solver's pixels. Each
    frame gets the intrinsics of `camera`, scaled by the ratio of its own focal length to `focal`.
    """
    clip = report["clips"][report["timeline"]]
    frame_indices, values = zip(*sorted((int(index), row) for index, row in report["frames"].items()), strict=True)
    focals, poses = torch.tensor(values, dtype=torch.float64).split([1, 12], 1)
    K = camera.K.repeat(len(frame_indices), 1, 1)
    world_to_camera = camera.world_to_camera.repeat(len(frame_indices), 1, 1)
    K[:, :, :2] *= focals[..., None] / focal
    world_to_camera[:, :3] = poses.view(-1, 3, 4)
    cameras = Cameras(
        tuple(format_frame_name(clip["numbers"][index]) for index in frame_indices),
        camera.sizes * len(K),
        K,
        world_to_camera,
    )
    seconds = torch.tensor([clip["seconds"][index] for index in frame_indices], dtype=torch.float64)
    frame_count, last_time = clip["numbers"][-1] + 1, clip["seconds"][-1]
    duration = last_time + 2 * last_time / frame_count  # Includes the last frame.
    return Timeline(cameras, seconds, frame_count, read_audio(source.clip, duration) if source.clip else None)

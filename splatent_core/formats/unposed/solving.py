"""Writes the solver's job for clips and photos, and checks its report."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...errors import SplatentError
from ...media.photos import write_photo
from ...progress import Progress, track_progress
from ...sfm.reporting import ImageSequence, check_report
from ...sfm.runner import PANORAMA_MODEL, Job, solve_cameras
from ...sfm.video_tracking import format_keyframe_name, track_video
from ...system.allowed_roots import AllowedRoots
from ...views import Views
from .assembly import assemble_views, format_photo_file_name
from .frames import FrameSource
from .photos import UnposedPhoto, subsample_evenly
from .solve_progress import SolveProgress

_PHOTO_DURATION = 1.0
"""The seconds of video that one photo is worth, where the solver chooses between fragments."""
_MIN_KEYFRAME_DURATION = 1e-3


def solve_views(
    sources: list[FrameSource],
    photos: list[UnposedPhoto],
    label: str,
    max_side: int,
    max_views: int,
    allowed: AllowedRoots,
    progress: Progress,
) -> Views:
    stages = SolveProgress(sources, photos, progress)
    write_inputs = partial(_write_inputs, sources, photos, label, stages)
    solution = solve_cameras(_iter_cache_key(sources, photos), write_inputs, allowed.cache, stages.reporter)
    sequences = _list_sequences(solution.report, sources, photos)
    check_report(solution.report, label, "images" if photos else "keyframes", sequences)
    return assemble_views(solution, sources, photos, max_side, max_views, allowed, stages.create_loading_stage())


def _iter_cache_key(sources: list[FrameSource], photos: list[UnposedPhoto]) -> Iterator[bytes | memoryview]:
    for source in sources:
        yield from source.cache_key
    for photo, lens in zip(photos, _list_photo_lenses(photos), strict=True):
        yield repr((photo.pixels.shape, lens)).encode()
        yield from (layer.contiguous().numpy().data for layer in (photo.pixels, photo.mask) if layer is not None)


def _list_photo_lenses(photos: list[UnposedPhoto]) -> list[int]:
    camera_keys = [(photo.pixels.shape[:2], photo.camera_key) for photo in photos]
    return [*map(camera_keys.index, camera_keys)]


def _write_inputs(
    sources: list[FrameSource], photos: list[UnposedPhoto], label: str, stages: SolveProgress, directory: Path
) -> Job:
    """Write the solver's input files to `directory`, and return its job."""
    rows: list[tuple[str, tuple[int, int], int, str, float]] = []
    clips = list[dict[str, Any]]()
    for index, source in enumerate(sources):
        frames = source.iter_tracking_frames(stages.create_tracking_stage(index))
        size, numbers, seconds, keyframes, is_continuous = track_video(frames, directory, index, stages.count_keyframe)
        if not is_continuous:
            keyframes = [keyframes[i] for i in subsample_evenly(len(keyframes), 0, source.label)]
        model = _select_camera_model(source.is_panorama, bool(source.background))
        for keyframe, end in pairwise([*keyframes, -1]):
            duration = max(seconds[end] - seconds[keyframe], _MIN_KEYFRAME_DURATION)
            rows.append((format_keyframe_name(index, numbers[keyframe]), size, index, model, duration))
        clips.append({"numbers": numbers, "seconds": seconds, "keys": keyframes})
    if (count := len(photos) + sum(len(clip["numbers"]) for clip in clips)) < 3:
        template = "few_photos template for two photos" if count == 2 else "one_photo_move template for one photo"
        raise SplatentError(
            f"Estimating cameras needs at least three images, and found {count} in {label}. "
            f"Add more, or use the {template}."
        )
    lenses = _list_photo_lenses(photos)
    for index in track_progress(range(len(photos)), stages.create_photo_stage()):
        photo, name = photos[index], format_photo_file_name(index)
        _write_photo_inputs(photo, name, directory)
        size = photo.pixels.shape[1], photo.pixels.shape[0]
        model = _select_camera_model(bool(photo.read_panorama), photo.is_turntable)
        rows.append((name, size, len(sources) + lenses[index], model, _PHOTO_DURATION))
    columns = dict(zip(("names", "sizes", "lenses", "models", "durations"), zip(*rows, strict=True), strict=True))
    return Job(columns | {"clips": clips}, stages.estimate_solver_cost(), stages.estimate_loading_cost())


def _select_camera_model(is_panorama: bool, is_turntable: bool) -> str:
    """An object on a turntable covers too little of the image to determine a distortion."""
    return PANORAMA_MODEL if is_panorama else "SIMPLE_PINHOLE" if is_turntable else "SIMPLE_RADIAL"


def _write_photo_inputs(photo: UnposedPhoto, name: str, directory: Path) -> None:
    write_photo(photo.pixels[..., :3] if photo.is_turntable else photo.pixels, directory / "images" / name)
    mask = None if photo.mask is None else photo.mask[..., 0]
    if photo.feature_mask is not None:
        mask = photo.feature_mask.byte() * (255 if mask is None else mask)
    if mask is not None:
        write_photo(mask, directory / "masks" / name)


def _list_sequences(
    report: dict[str, Any], sources: list[FrameSource], photos: list[UnposedPhoto]
) -> list[ImageSequence]:
    def format_keyframe(source: FrameSource, clip: dict[str, Any], index: int) -> str:
        timestamp = clip["seconds"][clip["keys"][index]]
        text = f"{timestamp:.1f} s" if source.has_timestamps else f"frame {timestamp}"
        return f"{source.label} {text}" if source.name_prefix else text

    sequences, start = [], 0
    for source, clip in zip(sources, report["clips"], strict=True):
        images, start = range(start, start + len(clip["keys"])), start + len(clip["keys"])
        sequences.append(
            ImageSequence(source.label, images, partial(format_keyframe, source, clip), bool(source.background))
        )
    if photos:
        images, is_turntable = range(start, start + len(photos)), any(photo.is_turntable for photo in photos)
        sequences.append(ImageSequence("the photos", images, lambda index: photos[index].name, is_turntable))
    return sequences

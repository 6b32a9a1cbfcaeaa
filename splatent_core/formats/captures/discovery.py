"""Capture discovery: locating the camera file, photos or video in a directory tree."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...errors import SplatentError
from ...media.video import VIDEO_SUFFIXES
from ...system.allowed_roots import AllowedRoots, list_visible_files
from .colmap import find_models
from .detection import select_directory_reader
from .finder import MIN_PHOTO_COUNT, ImageFinder, is_auxiliary_map, list_subdirectories

_MAX_DEPTH = 4
_MODEL_DIRECTORIES = ("sparse", "colmap")
_MAX_VIDEO_COUNT = 32


class CombinedCapture(NamedTuple):
    """Several videos, or videos and unposed photos, which are solved as one scene."""

    directory: Path
    videos: list[Path]
    photo_directory: Path | None


def has_capture(directory: Path, allowed: AllowedRoots) -> bool:
    """Whether a directory has a camera file, enough photos to estimate cameras from, or several videos."""
    return (
        select_directory_reader(directory, allowed) is not None
        or len(_list_photos(directory, allowed)) >= MIN_PHOTO_COUNT
        or len(list_visible_files(directory, VIDEO_SUFFIXES)) > 1
    )


def find_capture(directory: Path, allowed: AllowedRoots) -> Path | CombinedCapture:
    """Return the only capture or video in the tree, which may be `directory` itself, or else their combination."""
    candidates = _find_candidates(directory, allowed, _MAX_DEPTH)
    if not candidates and not _list_photos(directory, allowed):
        raise SplatentError(f"{directory} has no camera file, no video and no photos.")
    return _select_candidate(candidates, directory, allowed) or directory


def find_unposed_capture(directory: Path, allowed: AllowedRoots) -> Path | CombinedCapture | None:
    """As `find_capture`, but ignore the camera files directly in `directory`, and return None if nothing is found."""
    return _select_candidate(_find_unposed_candidates(directory, allowed, _MAX_DEPTH), directory, allowed)


def _list_photos(directory: Path, allowed: AllowedRoots) -> list[str]:
    return ImageFinder(directory, allowed, 0).list_photo_names()


def _find_candidates(directory: Path, allowed: AllowedRoots, depth: int) -> list[Path]:
    if select_directory_reader(allowed.check_path(directory), allowed) is not None:
        return [directory]
    return _find_unposed_candidates(directory, allowed, depth)


def _find_unposed_candidates(directory: Path, allowed: AllowedRoots, depth: int) -> list[Path]:
    photos, videos = _list_photos(directory, allowed), list_visible_files(directory, VIDEO_SUFFIXES)
    if len(photos) >= MIN_PHOTO_COUNT:
        photo_directory = ImageFinder(directory, allowed, 0).get_expected_path("")
        videos = sorted({*videos, *list_visible_files(photo_directory, VIDEO_SUFFIXES)})
        stems = {PurePosixPath(name).stem.casefold() for name in photos}  # A Live Photo is a photo and a video.
        return [directory, *(video for video in videos if video.stem.casefold() not in stems)]
    children = [path for path in list_subdirectories(directory) if depth]
    if find_models(directory):
        children = [path for path in children if path.name not in _MODEL_DIRECTORIES]
    return [*(path for child in children for path in _find_candidates(child, allowed, depth - 1)), *videos]


def _select_candidate(candidates: list[Path], directory: Path, allowed: AllowedRoots) -> Path | CombinedCapture | None:
    """Return the only candidate, or None. Videos combine with each other and with one directory of unposed photos.

    Directories of auxiliary maps are excluded. Raise if several candidates remain that do not combine.
    """
    if len(candidates) > 1:
        candidates = [path for path in candidates if not _has_only_auxiliary_maps(path, allowed)] or candidates
    if len(candidates) < 2:
        return next(iter(candidates), None)
    videos, directories = ([path for path in candidates if path.is_dir() == is_dir] for is_dir in (False, True))
    # The camera files of `directory` itself were found to hold no poses, if it has any.
    is_unposed = all(path == directory or select_directory_reader(path, allowed) is None for path in directories)
    if len(directories) < 2 and is_unposed:
        if len(videos) > _MAX_VIDEO_COUNT:
            raise SplatentError(
                f"{directory} holds {len(videos)} videos, and at most {_MAX_VIDEO_COUNT} make one scene. Choose one "
                "video, or a folder with the videos of one place."
            )
        return CombinedCapture(directory, sorted(videos), next(iter(directories), None))
    choices = ", ".join(sorted(path.relative_to(directory).as_posix() for path in candidates)[:8])
    raise SplatentError(f"{directory} holds several captures. Choose one of {choices}.")


def _has_only_auxiliary_maps(path: Path, allowed: AllowedRoots) -> bool:
    if not path.is_dir() or select_directory_reader(path, allowed) is not None:
        return False
    return all(is_auxiliary_map(f"{path.name}/{name}") for name in _list_photos(path, allowed))


def find_project_root(directory: Path, allowed: AllowedRoots) -> Path:
    """Return the COLMAP project root if `directory` is a model directory such as `sparse/0`, or else `directory`."""
    models = set(find_models(directory.absolute()) or find_models(directory.absolute() / "0"))
    parents = (parent for parent in directory.absolute().parents[:3] if models and allowed.is_allowed(parent))
    projects = [parent for parent in parents if models <= set(find_models(parent))]
    with_photos = (path for path in (directory, *projects) if ImageFinder(path, allowed, 0).has_photo_directory)
    return next(with_photos, projects[-1] if projects and not _list_photos(directory, allowed) else directory)

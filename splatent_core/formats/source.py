"""Loading views from a source: a directory, a camera file, a zip archive or a video."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..cameras import Cameras
from ..errors import SplatentError
from ..media.video import VIDEO_SUFFIXES, Clip
from ..progress import Progress, ignore_progress, split_progress
from ..system.allowed_roots import AllowedRoots
from ..views import DEFAULT_MAX_SIDE, Views
from .captures.archive import extract_zip
from .captures.capture import MAX_VIEWS, Capture, NoPosesError
from .captures.detection import CAMERA_SUFFIXES, CaptureReader, select_directory_reader, select_file_reader
from .captures.discovery import CombinedCapture, find_capture, find_project_root, find_unposed_capture
from .captures.finder import MIN_PHOTO_COUNT, ImageFinder
from .captures.pairing import match_photos
from .captures.undistortion import compute_posed_cameras, load_posed_views
from .unposed import estimate_combined_views, estimate_photo_views, estimate_video_views, require_no_time_range

DEFAULT_MAX_VIEWS = 500
FILE_SUFFIXES = (*CAMERA_SUFFIXES, *VIDEO_SUFFIXES, ".zip")
_Unposed = Clip | CombinedCapture | None
"""A source without stored cameras. None stands for photos alone."""


class NoPhotosError(SplatentError):
    """The source has cameras but no photos. `cameras` can still be rendered from.

    `is_camera_path` is True if the format never has photos, and False if the photos are missing.
    """

    def __init__(self, message: str, cameras: Cameras, is_camera_path: bool) -> None:
        super().__init__(message)
        self.cameras, self.is_camera_path = cameras, is_camera_path


def load_views(
    source: Path,
    max_side: int = DEFAULT_MAX_SIDE,
    allowed: AllowedRoots | None = None,
    progress: Progress = ignore_progress,
    max_views: int = 0,
    start_time: float = 0,
    end_time: float = 0,
) -> Views:
    """Load the source's photos and cameras. Cameras are estimated by structure from motion if it stores none.

    `max_side` limits the longer image side, in pixels. `allowed` restricts the paths that are read. A `max_views` of 0
    selects the default for the source type. `start_time` and `end_time` trim a video, in seconds. An `end_time` of 0 is
    the end of the video.
    """
    allowed = allowed or AllowedRoots()
    extraction_progress, progress = split_progress(progress, source.suffix.lower() == ".zip", 30)
    with _open_source(source, max_side, allowed, extraction_progress) as (content, finder):
        capture, finder = _read_poses(source, content, finder, max_side)
        if isinstance(capture, Clip):
            return estimate_video_views(capture.trim(start_time, end_time), max_side, max_views, allowed, progress)
        require_no_time_range(start_time, end_time, str(source))
        if isinstance(capture, CombinedCapture):
            return estimate_combined_views(capture, max_side, max_views, finder.allowed, progress)
        if capture is None:
            return estimate_photo_views(finder, max_side, max_views, progress)
        if (paired := match_photos(capture, finder) if capture.has_photos else None) is None:
            first_path = finder.get_expected_path(capture.records[0].name)
            missing_message = f"The photo {first_path} is missing, and so are all the others."
            message = missing_message if capture.has_photos else f"{capture.file} is a camera path, with no photos."
            cameras = compute_posed_cameras(capture, finder, max_side)
            raise NoPhotosError(message, cameras, is_camera_path=not capture.has_photos)
        return load_posed_views(paired, finder, max_side, max_views or DEFAULT_MAX_VIEWS, progress)


def load_cameras(source: Path, max_side: int = DEFAULT_MAX_SIDE) -> Cameras:
    """Load every camera of the source, as `load_views` would return it. A camera file needs no photos."""
    with _open_source(source, max_side, AllowedRoots(), ignore_progress) as (content, finder):
        if callable(content):
            with suppress(NoPosesError):
                return compute_posed_cameras(content(finder), finder, max_side)
    return load_views(source, max_side).cameras


def load_all_views(source: Path, max_side: int, progress: Progress) -> Views:
    """Load every view that has a stored camera, for evaluation. Never estimates cameras."""
    with _open_source(source, max_side, AllowedRoots(), ignore_progress) as (content, finder):
        if not callable(content):
            raise SplatentError(f"{source} has no camera file, so its views would not be in the scene's world space.")
        capture = content(finder)
        return load_posed_views(match_photos(capture, finder) or capture, finder, max_side, MAX_VIEWS, progress)


def compute_source_signature(source: Path, allowed: AllowedRoots | None = None) -> str:
    """Return a SHA-256 hex digest of the relative path, size and modification time of each file of the source."""
    is_camera_file = _is_model_file(source) or (source.suffix.lower() in CAMERA_SUFFIXES and source.is_file())
    directory = source.parent if is_camera_file else source
    directory = find_project_root(directory, allowed or AllowedRoots()) if directory.is_dir() else directory
    files = sorted(Path(parent, name) for parent, _, names in os.walk(directory) for name in names) or [source]
    linked_files = sorted(path for link in directory.glob("*") if link.is_symlink() for path in link.rglob("*"))
    stats = {path.relative_to(directory).as_posix(): path.stat() for path in files + linked_files if path.is_file()}
    file_states = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(repr(file_states).encode()).hexdigest()


@contextmanager
def _open_source(
    source: Path, max_side: int, allowed: AllowedRoots, progress: Progress
) -> Iterator[tuple[CaptureReader | _Unposed, ImageFinder]]:
    """Yield the result of `_resolve_source`. A zip archive is extracted to a temporary directory first.

    Error messages name `source` instead of that directory.
    """
    if not allowed.check_path(source).exists():
        raise SplatentError(f"{source} does not exist.")
    with ExitStack() as stack:
        local_source = source
        if source.is_file() and source.suffix.lower() == ".zip":
            local_source = stack.enter_context(allowed.create_scratch_directory())
            extract_zip(source, local_source, progress)
            allowed = replace(allowed, roots=[local_source])
        try:
            yield _resolve_source(local_source, max_side, allowed)
        except OSError as error:
            raise SplatentError(f"{source} cannot be read: {error}") from error
        except SplatentError as error:
            error.args = (str(error).replace(str(local_source), str(source)),)
            raise


def _resolve_source(source: Path, max_side: int, allowed: AllowedRoots) -> tuple[CaptureReader | _Unposed, ImageFinder]:
    """Return a camera file's reader or an unposed source, and the finder of the photos."""
    if _is_model_file(source):
        source = source.parent
    capture = find_capture(source, allowed) if source.is_dir() else source
    if isinstance(capture, CombinedCapture):
        return capture, ImageFinder(source, allowed, max_side)
    source = capture
    if allowed.check_path(source).is_dir():
        reader = select_directory_reader(source, allowed)
        return reader, ImageFinder(find_project_root(source, allowed), allowed, max_side)
    if source.suffix.lower() not in FILE_SUFFIXES or not source.is_file():
        raise SplatentError(f"{source} is not a folder, a zip, a video or a camera file (.json, .xml or .npy).")
    content = Clip(source, str(source)) if source.suffix.lower() in VIDEO_SUFFIXES else select_file_reader(source)
    return content, ImageFinder(source.parent, allowed, max_side)


def _read_poses(
    source: Path, content: CaptureReader | _Unposed, finder: ImageFinder, max_side: int
) -> tuple[Capture | _Unposed, ImageFinder]:
    """Call `content` if it is a reader. If a directory's camera files hold no poses, use its photos or video."""
    if not callable(content):
        return content, finder
    if source.suffix.lower() in CAMERA_SUFFIXES and source.is_file():
        return content(finder), finder
    try:
        capture = content(finder)
        if not capture.has_photos and len(finder.list_photo_names()) >= MIN_PHOTO_COUNT:
            raise NoPosesError(capture.file)
        return capture, finder
    except NoPosesError as error:
        if (fallback := find_unposed_capture(finder.directory, finder.allowed)) is None:
            raise
        logging.getLogger("splatent").warning("Splatent: ignored %s, which gives no photo a pose", error.file.name)
    if isinstance(fallback, CombinedCapture):
        return fallback, finder
    if fallback == finder.directory:
        return None, finder
    content, finder = _resolve_source(fallback, max_side, finder.allowed)
    return content(finder) if callable(content) else content, finder


def _is_model_file(path: Path) -> bool:
    return path.suffix in (".bin", ".txt") and path.stem in ("cameras", "images", "points3D") and path.is_file()

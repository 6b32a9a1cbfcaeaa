"""The HTTP route for Load Views' upload button and dropped files. ComfyUI's own route is limited to 100 MB."""

import re
import shutil
from collections.abc import Callable
from itertools import count
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

import folder_paths
from aiohttp import BodyPartReader, web

from ..splatent_core.errors import SplatentError
from ..splatent_core.formats.captures.archive import MAX_ENTRIES
from ..splatent_core.formats.captures.detection import select_directory_reader
from ..splatent_core.formats.source import FILE_SUFFIXES
from ..splatent_core.media.photos import PHOTO_SUFFIXES
from ..splatent_core.media.video import VIDEO_SUFFIXES
from ..splatent_core.system.allowed_roots import AllowedRoots, is_hidden, is_safe_relative_path
from ..splatent_core.system.temporary import create_temporary_directory

UPLOAD_ROUTE = "/splatent/upload"
MAX_UPLOAD_BYTES = 16 << 30
_ALLOWED_SUFFIXES = (*PHOTO_SUFFIXES, *FILE_SUFFIXES, ".bin", ".txt", ".ply")
_MEDIA_SUFFIXES = (*PHOTO_SUFFIXES, *VIDEO_SUFFIXES, ".zip")
_MIN_FREE_DISK_BYTES = 1 << 30
_RESERVED_CHARACTERS = re.compile('[<>:"|?*]')
"""Windows allows none of them in a file name. They are replaced on every system, so that captures are portable."""


async def handle_upload(request: web.Request) -> web.Response:
    """Store a multipart form in the input directory. Each part's filename is a percent-encoded relative path.

    Responds with `{"name": ...}`, the value for Load Views' `folder` input, or with status 400 and `{"error": ...}`.
    """
    input_directory = Path(folder_paths.get_input_directory())
    try:
        if request.content_length is None or request.content_length > MAX_UPLOAD_BYTES:
            raise SplatentError(
                f"An upload is at most {MAX_UPLOAD_BYTES >> 30} GB. Copy this into ComfyUI's input folder."
            )
        if request.content_length + _MIN_FREE_DISK_BYTES > shutil.disk_usage(input_directory).free:
            raise SplatentError("ComfyUI's disk is too full for this upload. Make room on it.")
        with create_temporary_directory(input_directory) as temporary_directory:
            _require_capture(temporary_directory, await _store_files(request, temporary_directory))
            return web.json_response({"name": _publish_upload(temporary_directory, input_directory).name})
    except SplatentError as error:
        return web.json_response({"error": str(error)}, status=400)
    except OSError as error:
        return web.json_response({"error": f"The upload failed: {error.strerror or error}"}, status=400)
    except Exception as error:  # aiohttp's parser raises KeyError, RuntimeError, AssertionError and more.
        return web.json_response({"error": f"The upload is not a valid multipart form: {error!r}"}, status=400)


async def _store_files(request: web.Request, directory: Path) -> list[str]:
    """Stream the parts into `directory`, skipping hidden files and unsupported suffixes. Return all parts' names."""
    names = list[str]()
    async for part in await request.multipart():
        if not isinstance(part, BodyPartReader) or not part.filename:
            continue
        names.append(unquote(part.filename))
        name = _RESERVED_CHARACTERS.sub("_", names[-1])
        path_parts = PureWindowsPath(name).parts
        if not is_safe_relative_path(name):
            raise SplatentError(f"{names[-1]!r} is not a path inside the upload. Rename it.")
        if len(names) > MAX_ENTRIES:
            raise SplatentError(f"An upload has at most {MAX_ENTRIES:,} files.")
        if name.lower().endswith(_ALLOWED_SUFFIXES) and not any(map(is_hidden, path_parts)):
            directory.joinpath(*path_parts[:-1]).mkdir(parents=True, exist_ok=True)
            with directory.joinpath(*path_parts).open("xb") as file:
                while chunk := await part.read_chunk(1 << 20):
                    file.write(chunk)
    return names


def _require_capture(directory: Path, names: list[str]) -> None:
    """Raise unless the stored files hold media or cameras. `names` are the files' paths before any was renamed."""
    paths = [directory, *directory.rglob("*")]
    has_cameras = any(path.is_dir() and select_directory_reader(path, AllowedRoots()) for path in paths)
    if not has_cameras and not any(path.is_file() and path.suffix.lower() in _MEDIA_SUFFIXES for path in paths):
        subject = f"{names[0]} is not" if len(names) == 1 else "None of these files is"
        raise SplatentError(f"{subject} a photo, a video, a zip or a capture's camera file.")
    photo_names = (name.rpartition("/")[2] for name in names if name.lower().endswith(PHOTO_SUFFIXES))
    if has_cameras and (match := next(filter(None, map(_RESERVED_CHARACTERS.search, photo_names)), None)):
        raise SplatentError(
            f"The name of {match.string} contains {match[0]!r}, which Windows does not allow, and the camera "
            "file refers to that name. Rename the photo in both, or copy the capture into ComfyUI's input folder."
        )


def _publish_upload(temporary_directory: Path, input_directory: Path) -> Path:
    """Move the upload into `input_directory` and return its path.

    A single video, zip or directory keeps its name. Anything else goes into a new directory named "photos".
    """
    entries = sorted(temporary_directory.iterdir())
    if len(entries) == 1 and entries[0].is_file() and entries[0].suffix.lower() in (*VIDEO_SUFFIXES, ".zip"):
        file = entries[0]
        target = _create_unique_path(input_directory, file.stem, file.suffix, lambda path: path.touch(exist_ok=False))
        return file.replace(target)
    is_directory = len(entries) == 1 and entries[0].is_dir()
    target = _create_unique_path(input_directory, entries[0].name if is_directory else "photos", "", Path.mkdir)
    for path in sorted(entries[0].iterdir()) if is_directory else entries:
        path.rename(target / path.name)
    return target


def _create_unique_path(directory: Path, stem: str, suffix: str, create: Callable[[Path], None]) -> Path:
    """Create "stem.suffix", or "stem (2).suffix" and so on. `create` must raise FileExistsError on a collision."""
    numbers = count(2)
    path = directory / f"{stem}{suffix}"
    while True:
        try:
            create(path)
            return path
        except FileExistsError:
            path = directory / f"{stem} ({next(numbers)}){suffix}"

"""Format detection: selects the reader for a camera file or a directory."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...errors import SplatentError
from ...system.allowed_roots import AllowedRoots, list_visible_files
from .camera_path import read_camera_path
from .capture import MAX_TEXT_BYTES, Capture, NoPosesError
from .colmap import find_models, read_colmap
from .finder import ImageFinder
from .llff import read_llff
from .metashape import read_metashape
from .splatting_cameras import read_splatting_cameras
from .staleness import select_current_capture
from .transforms import read_mask_paths, read_transforms

CaptureReader = Callable[[ImageFinder], Capture]
CAMERA_SUFFIXES = (".json", ".xml", ".npy")


def select_file_reader(file: Path) -> CaptureReader:
    """Select a reader by the file's suffix, one of CAMERA_SUFFIXES, and for JSON by its keys."""
    if file.suffix.lower() != ".json":
        return partial(read_metashape if file.suffix.lower() == ".xml" else read_llff, file)
    prefix = _read_file_prefix(file, MAX_TEXT_BYTES)
    if b'"camera_path"' in prefix:
        return partial(read_camera_path, file)
    return partial(read_splatting_cameras if b'"img_name"' in prefix else read_transforms, file)


def select_directory_reader(directory: Path, allowed: AllowedRoots) -> CaptureReader | None:
    """Return a reader that tries the directory's camera files in priority order, or None if it has none."""
    files = {file.name.lower(): file for file in list_visible_files(directory, CAMERA_SUFFIXES)}
    # Cameras and photo editors also write XML sidecars. A Metashape export has a <chunk> element.
    xml_names = (name for name in files if name.endswith(".xml"))
    metashape_names = [
        name for name in xml_names if b"<chunk" in _read_file_prefix(allowed.check_path(files[name]), 4096)
    ]
    priority = (
        "transforms.json",
        "transforms_train.json",
        "cameras.json",
        *metashape_names,
        "cameras.xml",
        "poses_bounds.npy",
        "camera_path.json",
    )
    camera_files = [allowed.check_path(files[name]) for name in dict.fromkeys(priority) if name in files]
    readers: list[CaptureReader] = [partial(_read_file, file) for file in camera_files]
    models = find_models(directory)
    if complete_models := [model for model in models if model.with_stem("images").is_file()]:
        readers.insert(0, partial(_read_project, complete_models))
    elif models:
        readers.append(partial(read_colmap, models))
    return partial(_read_first_with_poses, readers) if readers else None


def _read_file(file: Path, finder: ImageFinder) -> Capture:
    return select_file_reader(file)(finder)


def _read_first_with_poses(readers: list[CaptureReader], finder: ImageFinder) -> Capture:
    for reader in readers[:-1]:
        with suppress(NoPosesError):
            return reader(finder)
    return readers[-1](finder)


def _read_project(models: list[Path], finder: ImageFinder) -> Capture:
    """Read a COLMAP model and the transforms.json beside it, which may supersede the model or specify masks."""
    capture, file = read_colmap(models, finder), finder.directory / "transforms.json"
    if not file.is_file():
        return capture
    finder.allowed.check_path(file)
    try:
        alternative = read_transforms(file, finder)
    except SplatentError:  # The model is readable, so a damaged or unsupported file is not needed.
        alternative = capture
    if alternative is not capture and select_current_capture(capture, alternative, finder) is alternative:
        return alternative
    if b"mask_path" not in _read_file_prefix(file, MAX_TEXT_BYTES):
        return capture
    masks = read_mask_paths(file, finder)
    records = [record._replace(mask_path=masks.get(finder.find_photo(record.name))) for record in capture.records]
    return replace(capture, records=records)


def _read_file_prefix(file: Path, max_bytes: int) -> bytes:
    """Return the first bytes of the file without null bytes, so that ASCII keys also match in UTF-16."""
    with file.open("rb") as stream:
        return stream.read(max_bytes).replace(b"\0", b"")

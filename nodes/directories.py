"""The directories that a workflow may read from, and the listing and resolution of paths inside them."""

import os
from collections.abc import Callable
from pathlib import Path

import folder_paths

from ..splatent_core.errors import SplatentError
from ..splatent_core.system.allowed_roots import AllowedRoots, is_hidden, is_safe_relative_path
from ..splatent_core.system.temporary import TEMPORARY_PATTERN, remove_if_abandoned

SCENES_KEY = "splatent_scenes"
"""The key under which extra_model_paths.yaml registers additional capture directories."""
_MAX_LISTING_DEPTH = 4
_CAPTURE_SUBDIRECTORY_PREFIXES = ("images", "mask", "sparse", "colmap", "depth", "distorted", "stereo")


def get_capture_roots() -> list[Path]:
    registered = folder_paths.folder_names_and_paths.get(SCENES_KEY, ([], set()))[0]
    return [Path(root) for root in (folder_paths.get_input_directory(), *registered)]


def get_scene_roots() -> list[Path]:
    return [*get_capture_roots(), Path(folder_paths.get_output_directory())]


def get_cache_directory() -> Path:
    return Path(folder_paths.get_user_directory(), "splatent_cache")


def remove_abandoned_files() -> None:
    """Remove the temporary files that a killed upload, save or camera solve left in ComfyUI's directories."""
    paths = [
        *Path(folder_paths.get_input_directory()).glob(TEMPORARY_PATTERN),
        *get_cache_directory().glob(TEMPORARY_PATTERN),
    ]
    for path in [*paths, *Path(folder_paths.get_output_directory()).rglob(TEMPORARY_PATTERN)]:
        remove_if_abandoned(path)


def get_allowed_roots() -> AllowedRoots:
    return AllowedRoots(get_capture_roots(), get_cache_directory())


def list_sources(
    roots: list[Path], file_filter: Callable[[str], bool], directory_filter: Callable[[Path], bool]
) -> list[str]:
    """Sorted POSIX paths, relative to one of `roots`, of the files and directories that pass the filters.

    `file_filter` receives a lower-case file name. Hidden entries are skipped, and so are the image, mask and model
    subdirectories of a listed directory.
    """
    relative_paths = set()
    for root in roots:
        for parent, children, files in os.walk(root):
            relative = Path(parent).relative_to(root)
            is_listed = bool(relative.parts) and directory_filter(Path(parent))
            relative_paths |= {relative} if is_listed else set()
            relative_paths |= {relative / name for name in files if file_filter(name.lower()) and not is_hidden(name)}
            should_descend = len(relative.parts) < _MAX_LISTING_DEPTH
            skipped_prefixes = _CAPTURE_SUBDIRECTORY_PREFIXES if is_listed else ()
            children[:] = [child for child in children if not child.lower().startswith(skipped_prefixes)]
            children[:] = [child for child in children if should_descend and not is_hidden(child)]
    return sorted(path.as_posix() for path in relative_paths)


def resolve_path(name: str, roots: list[Path]) -> Path:
    """Resolve the relative path `name` in the first root that contains it. Raise if it leaves `roots`."""
    includes_output = Path(folder_paths.get_output_directory()) in roots
    root_description = "input or output folder" if includes_output else "input folder"
    location = f"ComfyUI's {root_description}, or a `{SCENES_KEY}` folder from extra_model_paths.yaml"
    if isinstance(name, str) and name[1:2] == ":":
        raise SplatentError(
            f"{name!r} starts like a Windows drive, as its second character is a colon, so it is outside what a "
            f"workflow may read. Rename it, or move it into {location}."
        )
    if not isinstance(name, str) or not is_safe_relative_path(name):
        raise SplatentError(f"{name!r} is outside what a workflow may read. Name something inside {location}.")
    for root in roots:
        path = root / name.replace("\\", "/")
        if os.path.exists(path):
            return AllowedRoots(roots).check_path(path)
    raise SplatentError(f"{name!r} does not exist in {location}.")


def validate_path(name: str | None, roots: list[Path]) -> bool | str:
    """True, or an error message, for `validate_inputs`. `name` is None if the input is a link.

    This replaces ComfyUI's combo check, whose message does not name the allowed directories.
    """
    try:
        return name is None or bool(resolve_path(name, roots))
    except SplatentError as error:
        return str(error)

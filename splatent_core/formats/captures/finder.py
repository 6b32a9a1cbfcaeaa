"""Resolving the photo and mask names in a camera file to paths on disk.

Matching tolerates paths from another machine, changed extensions, and differences in case or Unicode normalisation.
"""

import os
import re
import unicodedata
from pathlib import Path, PurePosixPath

from ...errors import SplatentError
from ...media.masks import MASK_DIRECTORIES, is_mask, list_mask_names
from ...media.photos import PHOTO_SUFFIXES, read_photo_size
from ...system.allowed_roots import (
    AllowedRoots,
    is_hidden,
    is_safe_relative_path,
    list_path_suffixes,
    list_visible_files,
)

MIN_PHOTO_COUNT = 3
_PHOTO_DIRECTORIES = ("images", "images_2", "images_4", "images_8")
_CAMERA_DIRECTORY = re.compile(r"(cam(era)?[ _-]?)(\d+|[a-z]|left|right|front|back|rear)|left|right", re.IGNORECASE)
_AUXILIARY_WORD = re.compile(r"(?<![a-z])(depth|conf|confidence|disp|disparity|normal)(s|maps?)?(?![a-z])")
_LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff")


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories that may hold photos, excluding symlinks, hidden directories and mask directories."""
    paths = (path for path in directory.iterdir() if path.is_dir() and not path.is_symlink())
    return sorted(path for path in paths if not is_hidden(path.name) and path.name.lower() not in MASK_DIRECTORIES)


def is_auxiliary_map(name: str) -> bool:
    """Whether a relative path is a PNG or TIFF that is named like a depth, confidence or normal map."""
    return name.lower().endswith(_LOSSLESS_SUFFIXES) and bool(_AUXILIARY_WORD.search(name.lower()))


class ImageFinder:
    """Locates the photos and masks of one capture.

    A photo's name is relative to a photo directory (`images`, or a downscaled `images_2`, `images_4` or `images_8`) or,
    as a fallback, to the capture's `directory`.
    """

    def __init__(self, directory: Path, allowed: AllowedRoots, max_side: int) -> None:
        self.directory, self.allowed, self._max_side = directory, allowed, max_side
        self._listings: dict[Path, dict[str, Path]] = {}
        self._photo_directories = [
            path for name in _PHOTO_DIRECTORIES if (path := self._resolve_path(directory, name)) and path.is_dir()
        ]

    @property
    def has_photo_directory(self) -> bool:
        return bool(self._photo_directories)

    def resolve_name(self, stored_path: str, file: Path) -> str:
        """Return a view's name: the longest suffix of `stored_path`, read from `file`, that matches a photo.

        The name of an absent photo is the longest suffix whose directory exists.
        """
        suffixes = list_path_suffixes(stored_path)
        names = [suffix[len("images/") :] if suffix.casefold().startswith("images/") else suffix for suffix in suffixes]
        for suffix, name in zip(suffixes, names, strict=True):
            if self.find_copies(name) or self._has_directory(suffix.rpartition("/")[0]):
                return name
        if is_safe_relative_path(stored_path):
            return names[0]
        raise SplatentError(f"{file} names the photo {stored_path!r}, which is outside its folder.")

    def _has_directory(self, name: str) -> bool:
        return any(self._resolve_path(directory, name) for directory in (*self._photo_directories, self.directory))

    def find_photo(self, name: str) -> Path | None:
        """Return the smallest copy whose longer side reaches `max_side`, as it decodes fastest, or else the largest."""
        copies = self.find_copies(name)
        usable_copies = (path for path in copies[:0:-1] if max(read_photo_size(path)) >= self._max_side)
        return next(usable_copies, copies[0]) if copies else None

    def find_copies(self, name: str) -> list[Path]:
        """Return the photo's path in each photo directory that has it, highest resolution first."""
        for directories in (self._photo_directories, [self.directory]):
            if paths := [path for directory in directories if (path := self._find_file(directory, name))]:
                return paths
        return []

    def require_photo(self, name: str) -> Path:
        if path := self.find_photo(name):
            return path
        raise SplatentError(f"The photo {self.get_expected_path(name)} is missing.")

    def get_expected_path(self, name: str) -> Path:
        """Return the path that the photo would have in the primary photo directory."""
        return (self._photo_directories or [self.directory])[0] / name

    def find_mask(self, name: str, stored_path: str | None) -> Path | None:
        """Return the mask of the photo `name`, or None if it has none.

        A `stored_path` from the camera file must exist. Without one, the conventional mask names are searched.
        """
        if stored_path is None:
            directory_names, sidecar_names = list_mask_names(name)
            candidates = [
                (directory, mask_name) for directory in self._list_mask_directories() for mask_name in directory_names
            ]
            candidates += [(self.get_expected_path(""), mask_name) for mask_name in sidecar_names]
            return next(filter(None, (self._find_file(*candidate) for candidate in candidates)), None)
        for suffix in list_path_suffixes(stored_path):
            path = self._find_file(self.directory, suffix)
            # A proper suffix of the mask's path may match the photo itself.
            if path and (suffix == stored_path or path not in self.find_copies(name)):
                return path
        raise SplatentError(f"The mask {stored_path!r} is missing from {self.directory}, or is outside it.")

    def require_masks_used(self, names: list[str], photo_count: int) -> None:
        """Raise if a mask directory has images but none matches a photo.

        `names` are the photos, out of `photo_count`, for which the camera file specifies no mask.
        """
        directories = [
            directory for directory in self._list_mask_directories() if list_visible_files(directory, PHOTO_SUFFIXES)
        ]
        if directories and len(names) == photo_count > 0 and not any(self.find_mask(name, None) for name in names):
            raise SplatentError(
                f"No mask in {directories[0]} is named after a photo. Name each as {names[0]}.png is named."
            )

    def _list_mask_directories(self) -> list[Path]:
        return [
            path for name in MASK_DIRECTORIES if (path := self._resolve_path(self.directory, name)) and path.is_dir()
        ]

    def list_photo_names(self) -> list[str]:
        """Return the sorted names of all photos. Auxiliary maps are excluded unless there are no other images."""
        names = self._list_images()
        return [name for name in names if not is_auxiliary_map(name)] or names

    def list_auxiliary_maps(self) -> list[str]:
        return sorted(set(self._list_images()) - set(self.list_photo_names()))

    def _list_images(self) -> list[str]:
        """List the images in the photo directory or, if it has too few, in its per-camera subdirectories."""
        root = self.get_expected_path("")
        paths = list_visible_files(root, PHOTO_SUFFIXES)
        if len(paths) < MIN_PHOTO_COUNT:
            is_photo_directory = root.name.casefold() in _PHOTO_DIRECTORIES
            directories = [
                path
                for path in list_subdirectories(root)
                if is_photo_directory or _CAMERA_DIRECTORY.fullmatch(path.name)
            ]
            nested_paths = [path for directory in directories for path in list_visible_files(directory, PHOTO_SUFFIXES)]
            paths = nested_paths or paths
        return [path.relative_to(root).as_posix() for path in paths if not is_mask(path.name)]

    def _find_file(self, directory: Path, name: str) -> Path | None:
        """Find `name` in `directory`, also with a photo extension appended or substituted."""
        path = PurePosixPath(name.replace("\\", "/"))
        stems = [str(path), *([str(path.with_suffix(""))] if path.suffix.lower() in PHOTO_SUFFIXES else [])]
        for candidate in [str(path), *(stem + suffix for stem in stems for suffix in PHOTO_SUFFIXES)]:
            if (match := self._resolve_path(directory, candidate)) and match.is_file():
                return self.allowed.check_path(match)
        return None

    def _resolve_path(self, directory: Path, name: str) -> Path | None:
        """Resolve a relative path through cached directory listings, preferring exact to normalised matches."""
        for part in name.split("/"):
            if directory not in self._listings:
                entries = sorted(os.listdir(self.allowed.check_path(directory))) if directory.is_dir() else []
                paths = [directory / entry for entry in entries if not is_hidden(entry)]
                by_normalised_name = {_normalise_name(path.name): path for path in paths}
                self._listings[directory] = by_normalised_name | {path.name: path for path in paths}
            match = self._listings[directory].get(part) or self._listings[directory].get(_normalise_name(part))
            if match is None:
                return None
            directory = match
        return directory


def _normalise_name(name: str) -> str:
    """Apply NFC and case folding: Windows and macOS ignore case, and macOS decomposes accented letters."""
    return unicodedata.normalize("NFC", name).casefold()

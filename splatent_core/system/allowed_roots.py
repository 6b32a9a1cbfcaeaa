"""Path validation: confines untrusted names and symlinks to the allowed directories."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from ..errors import SplatentError
from .cache import create_scratch_directory, get_default_cache_directory

_MAX_PATH_DEPTH = 32


@dataclass(frozen=True)
class AllowedRoots:
    """The directories that loading may read from and write to."""

    roots: Sequence[Path] | None = None
    """Every path that is read must resolve, after following symlinks, to one of these trees. None allows any path."""
    cache: Path = field(default_factory=get_default_cache_directory)
    """The only directory that loading writes to. Holds solved cameras and temporary files."""

    def is_allowed(self, path: Path) -> bool:
        return self.roots is None or any(path.resolve().is_relative_to(root.resolve()) for root in self.roots)

    def check_path(self, path: Path) -> Path:
        if not self.is_allowed(path):
            raise SplatentError(f"{path} leads outside the folders that may be read.")
        return path

    def create_scratch_directory(self) -> AbstractContextManager[Path]:
        return create_scratch_directory(self.cache)


def is_safe_relative_path(name: str) -> bool:
    """Whether joining `name` to a directory gives a path inside it, under both Windows and POSIX rules."""
    parsed = PureWindowsPath(name)
    return bool(parsed.name) and not parsed.anchor and ".." not in parsed.parts and "\0" not in name


def list_path_suffixes(path: str) -> list[str]:
    """Return the trailing subpaths of a Windows or POSIX path that are safe relative paths, longest first."""
    parts = PureWindowsPath(path).parts
    suffixes = ("/".join(parts[index:]) for index in range(max(len(parts) - _MAX_PATH_DEPTH, 0), len(parts)))
    return list(filter(is_safe_relative_path, suffixes))


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def list_visible_files(directory: Path, suffixes: Sequence[str]) -> list[Path]:
    """Return the non-hidden files directly in `directory` that have one of the `suffixes`, sorted by name."""
    paths = (path for path in directory.iterdir() if path.suffix.lower() in suffixes and not is_hidden(path.name))
    return sorted(path for path in paths if path.is_file())

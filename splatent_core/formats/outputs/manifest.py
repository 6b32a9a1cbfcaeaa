"""The manifest of an output directory: a command replaces only unmodified files that the same source produced.

A file is recorded before it appears, so the manifest is complete even if the process is killed.
"""

import hashlib
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ...errors import SplatentError
from ...system.files import Staging, report_write_errors, stage_writes, write_atomically
from ...system.temporary import TEMPORARY_PATTERN, create_temporary_directory

MANIFEST_NAME = ".splatent"
"""JSON lines, each of which maps a file's name to its size, modification time and source id."""
_CLAIMS_FILE_NAME = "claims"
"""A file in a running command's temporary directory. It lists the outputs that the command has reserved."""

FileVersion = tuple[str, int, int]
"""Name, size in bytes, and modification time in nanoseconds."""


class WritePolicy(NamedTuple):
    """Allows replacing unmodified outputs with the same `source_id`, or any file if `overwrite` is set."""

    source_id: str = ""
    overwrite: bool = False

    @classmethod
    def from_source(cls, source: Path, overwrite: bool) -> "WritePolicy":
        """Hash the source's resolved path and, for a file, also its size and modification time."""
        identity = str(source.resolve()), _get_version(source.resolve()) if source.is_file() else None
        return cls(hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16], overwrite)


_DEFAULT_POLICY = WritePolicy()


def require_writable_outputs(paths: Iterable[Path], policy: WritePolicy = _DEFAULT_POLICY) -> None:
    """Raise if any path is a directory, or a non-empty file that `policy` does not allow replacing."""
    for directory, directory_paths in _group_by_directory(paths).items():
        manifest = _read_manifest(directory)
        for path in directory_paths:
            if path.is_dir():
                raise SplatentError(f"{path} exists and is a directory. Move it, or choose another --out.")
            version = _get_version(path)
            if version and version[1] and manifest.get(version) != policy.source_id and not policy.overwrite:
                cause = "was made from another source" if version in manifest else "is not Splatent's, or was modified"
                remedy = ", or pass --overwrite" if policy.source_id else ""
                raise SplatentError(f"{path} exists and {cause}. Choose another --out{remedy}.")


@contextmanager
def claim_outputs(
    paths: Collection[Path],
    policy: WritePolicy,
    is_stale: Callable[[Path], bool] = lambda _: False,
    stale_directories: Iterable[Path] = (),
) -> Iterator[None]:
    """Reserve `paths` against other processes, and record each one that is written atomically during the block.

    On success, replaceable earlier outputs that match `is_stale` are deleted, beside `paths` and in
    `stale_directories`.
    """
    require_writable_outputs(paths, policy)
    groups = _group_by_directory(paths)
    with ExitStack() as stack:
        for directory, directory_paths in sorted(groups.items()):
            stack.enter_context(_claim_in_directory(directory, directory_paths, policy.source_id))
        require_writable_outputs(paths, policy)  # Another process may have finished since the first check.
        yield
        for directory in {*groups, *stale_directories}:
            current_paths = set(groups.get(directory, ()))
            for version, source_id in _read_manifest(directory).items():
                path, is_replaceable = directory / version[0], policy.overwrite or source_id == policy.source_id
                if is_replaceable and path not in current_paths and is_stale(path):
                    with report_write_errors(path):
                        path.unlink()


@contextmanager
def _claim_in_directory(directory: Path, paths: list[Path], source_id: str) -> Iterator[None]:
    append_lock, names = threading.Lock(), {path.name.casefold() for path in paths}

    def record_file(temporary_path: Path, path: Path) -> None:
        status = temporary_path.stat()
        with append_lock, (directory / MANIFEST_NAME).open("a") as file:
            file.write(_format_record((path.name, status.st_size, status.st_mtime_ns), source_id))

    with ExitStack() as stack:
        if not directory.exists():
            stack.callback(_remove_if_empty, directory)
        with report_write_errors(directory):
            temporary_directory = stack.enter_context(create_temporary_directory(directory))
            # Claiming before checking means that of two simultaneous commands at least one sees the other.
            (temporary_directory / _CLAIMS_FILE_NAME).write_text("/".join(names), "utf-8", "backslashreplace")
            other_names = _read_other_claims(temporary_directory)
        if conflict := next((path for path in paths if path.name.casefold() in other_names), None):
            raise SplatentError(f"Another command is writing {conflict}. Wait for it, or choose another --out.")
        stack.enter_context(stage_writes(paths, Staging(temporary_directory, record_file)))
        yield
        if not _read_other_claims(temporary_directory):
            records = [_format_record(*record) for record in _read_manifest(directory).items()]
            with write_atomically(directory / MANIFEST_NAME) as temporary_path:
                temporary_path.write_text("".join(records))


def _read_other_claims(temporary_directory: Path) -> set[str]:
    names: set[str] = set()
    for file in temporary_directory.parent.glob(f"{TEMPORARY_PATTERN}/{_CLAIMS_FILE_NAME}"):
        if file.parent != temporary_directory:
            with suppress(OSError):  # Its command has just finished.
                names.update(file.read_text("utf-8", "replace").split("/"))
    return names


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _group_by_directory(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for path in dict.fromkeys(paths):
        groups[path.parent].append(path)
    return groups


def _get_version(path: Path) -> FileVersion | None:
    with suppress(OSError):
        status = path.lstat()
        return path.name, status.st_size, status.st_mtime_ns
    return None


def _format_record(version: FileVersion, source_id: str) -> str:
    """The line break comes first, so that a truncated record does not damage the next."""
    return "\n" + json.dumps({version[0]: [*version[1:], source_id]})


def _read_manifest(directory: Path) -> dict[FileVersion, str]:
    """Return the source id of each recorded file that is still unmodified. Malformed records are ignored."""
    manifest = {}
    with suppress(OSError):
        for line in (directory / MANIFEST_NAME).read_bytes().splitlines():
            with suppress(ValueError, TypeError):
                for name, (size, modification_time, source_id) in dict(json.loads(line)).items():
                    if (version := _get_version(directory / name)) == (name, size, modification_time) and version:
                        manifest[version] = source_id
    return manifest

"""Temporary directories that a later process removes if their owner was killed.

Each has a lock file beside it, which the operating system releases when its process ends in any way.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

TEMPORARY_PATTERN = ".splatent-*"


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a new directory in `parent` and remove it on exit. Abandoned directories in `parent` are removed first."""
    parent.mkdir(parents=True, exist_ok=True)
    for path in list(parent.glob(TEMPORARY_PATTERN)):
        remove_if_abandoned(path)
    directory = parent / TEMPORARY_PATTERN.replace("*", uuid.uuid4().hex[:12])
    with _claim_directory(directory, timeout=-1):
        directory.mkdir()
        yield directory


def remove_if_abandoned(path: Path) -> None:
    """Remove a directory that matches `TEMPORARY_PATTERN`, and its lock file, unless a process holds the lock."""
    if path.is_dir() and not path.is_symlink():
        with suppress(OSError), _claim_directory(path, timeout=0):  # filelock's Timeout is an OSError.
            pass


@contextmanager
def _claim_directory(directory: Path, timeout: float) -> Iterator[None]:
    """Hold the directory's lock, and remove both on exit. On Windows, a virus scanner may prevent the removal."""
    lock_path = directory.with_name(f"{directory.name}.lock")
    lock = FileLock(lock_path, timeout, thread_local=False)
    lock.acquire()
    try:
        yield
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            lock_path.unlink()

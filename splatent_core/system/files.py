"""Atomic and background file writes."""

import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from ..errors import SplatentError
from .temporary import create_temporary_directory


class Staging(NamedTuple):
    directory: Path
    """Holds the temporary files. It must be on the same file system as their targets."""
    before_commit: Callable[[Path, Path], None]
    """Called with the complete temporary file and its target, before the rename."""


_stagings: dict[Path, Staging] = {}


@contextmanager
def stage_writes(paths: Collection[Path], staging: Staging) -> Iterator[None]:
    """Make `write_atomically` use `staging` for these paths, on any thread."""
    _stagings.update(dict.fromkeys(paths, staging))
    try:
        yield
    finally:
        for path in paths:
            del _stagings[path]


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise SplatentError(f"{path} cannot be written: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` only if the block exits without an exception."""
    staging = _stagings.get(path)
    with (
        report_write_errors(path),
        nullcontext(staging.directory) if staging else create_temporary_directory(path.parent) as directory,
    ):
        temporary_path = directory / f"{uuid.uuid4().hex[:12]}{path.suffix}"
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        yield temporary_path
        temporary_path.chmod(mode)  # safetensors creates files that only their owner can read.
        if staging:
            staging.before_commit(temporary_path, path)
        temporary_path.replace(path)


@contextmanager
def create_write_queue(max_pending: int = 4) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Yield a function that submits a write to a thread pool, and blocks while `max_pending` writes are pending.

    The exception of a failed write is raised by a later submission or on exit.
    """
    pending: deque[Future[None]] = deque()

    def submit_write(write: Callable[[], None]) -> None:
        if len(pending) == max_pending:
            pending.popleft().result()
        pending.append(pool.submit(write))

    with ThreadPoolExecutor(max_pending) as pool:
        yield submit_write
    for write in pending:
        write.result()

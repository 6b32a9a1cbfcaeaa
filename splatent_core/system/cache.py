"""The cache directory, which holds expensive results and scratch files."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..errors import SplatentError
from .files import report_write_errors
from .temporary import create_temporary_directory


def get_default_cache_directory() -> Path:
    return Path(os.environ.get("SPLATENT_CACHE") or Path.home() / ".cache" / "splatent")


@contextmanager
def create_scratch_directory(cache_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory inside the cache. A full disk is reported as such, whichever operation fails."""
    with ExitStack() as stack:
        with report_write_errors(cache_directory):
            directory = stack.enter_context(create_temporary_directory(cache_directory.absolute()))
        try:
            yield directory
        except (OSError, SplatentError) as error:
            if is_disk_full(error):  # The original message would blame the input file.
                raise SplatentError(
                    f"The disk that holds the cache {cache_directory} is full. Free some space on it."
                ) from error
            raise


def is_disk_full(error: BaseException | None) -> bool:
    """Whether the error, or one that caused it, reports a full disk or an exceeded quota."""
    if error is None:
        return False
    return (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)) or is_disk_full(error.__cause__)

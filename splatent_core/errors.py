"""The exception type for user-facing errors."""

from collections.abc import Iterator
from contextlib import contextmanager


class SplatentError(Exception):
    """Invalid input. The message names the file or socket, the cause and, if possible, the fix."""


@contextmanager
def wrap_load_errors(description: str) -> Iterator[None]:
    """Convert any exception in the block to a SplatentError that starts with `description`.

    The catch is broad because the model hub, the network and each file format raise their own exception types.
    """
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SplatentError(f"{description} cannot be loaded: {cause}") from error

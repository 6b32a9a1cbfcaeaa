"""The `splatent` command."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from io import TextIOWrapper
from typing import cast

from ..errors import SplatentError


def run() -> None:
    """Console entry point. It excludes imported modules from garbage collection, which saves 0.5 s with torch."""
    _disable_library_warnings()
    gc.disable()
    from . import commands  # noqa: F401 (imported here to be frozen)

    gc.freeze()
    gc.enable()
    for stream in (sys.stdout, sys.stderr):  # On Windows, pipes default to a code page that cannot encode all names.
        cast(TextIOWrapper, stream).reconfigure(encoding="utf-8", errors="backslashreplace")
    raise SystemExit(main())


def _disable_library_warnings() -> None:
    """These warnings are meant for library authors. PYTHONWARNINGS and the *_VERBOSITY variables restore them."""
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    for library in ("DIFFUSERS", "TRANSFORMERS", "HF_HUB"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")


def main(argv: Sequence[str] | None = None) -> int:
    from . import commands
    from .arguments import build_parser

    arguments = build_parser().parse_args(argv)
    log, handler = logging.getLogger("splatent"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        commands.HANDLERS[arguments.command](arguments)
    except SplatentError as error:
        print(f"splatent: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
    return 0

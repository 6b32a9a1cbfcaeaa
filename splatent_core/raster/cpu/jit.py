"""Decorators that compile kernels with numba and cache them on disk."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]
IndexRange = tuple[int, int]
"""A half-open range: start and end."""

_NUMBA_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz", "arcp"}, "error_model": "numpy", "no_cfunc_wrapper": True}
_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_SHARED_SOURCE_PATTERNS = "raster/cpu/**/*.py", "raster/reference/*.py", "ops/*.py", "gaussians.py", "surfaces.py"
"""The files, besides those in a kernel's own directory, whose functions and constants a kernel may inline."""


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorator for a function that Python calls: compiled on first use, cached on disk, and run without the GIL.

    numba names a cache entry after the function, and invalidates it only when that function's own file changes. So
    the name gets a hash of every file that could be inlined. The hash covers the module name too, because an entry
    refers to its module, and ComfyUI and the CLI import this package under different names.
    """
    digest = zlib.crc32(function.__module__.encode(), _hash_sources(Path(function.__code__.co_filename).parent))
    function.__qualname__ += f"_{digest:08x}"
    return numba.njit(function, nogil=True, cache=True, **_NUMBA_OPTIONS)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorator for a function that only kernels call. It is inlined, and has no Python wrapper."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_NUMBA_OPTIONS)


def list_hashed_sources(kernel_directory: Path) -> list[Path]:
    """The files whose modification invalidates the cached kernels of `kernel_directory`."""
    shared_sources = (path for pattern in _SHARED_SOURCE_PATTERNS for path in _PACKAGE_DIRECTORY.glob(pattern))
    return sorted({*shared_sources, *kernel_directory.glob("*.py")})


@cache
def _hash_sources(kernel_directory: Path) -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in list_hashed_sources(kernel_directory)))

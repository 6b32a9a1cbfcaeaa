"""Runs the solver in a child process and caches its results."""

import hashlib
import json
import platform
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SplatentError
from ..system.cache import create_scratch_directory
from ..system.child_process import run_module
from ..system.files import write_atomically
from .stages import StageReporter
from .workload import STARTUP_COST

PANORAMA_MODEL = "EQUIRECTANGULAR"
_SOURCE_PATTERNS = "sfm/**/*.py", "formats/unposed/*.py", "media/panorama.py", "media/turntable.py"
_SOURCE_FILES = sorted(file for pattern in _SOURCE_PATTERNS for file in Path(__file__).parents[1].glob(pattern))
"""The code that a cached solution depends on: this package, and the modules that prepare the solver's inputs."""
_REPORT_FILE = "report.json"


class Solution(NamedTuple):
    cameras_file: Path
    """The COLMAP model's `cameras.bin`. It does not exist if no image was registered."""
    report: dict[str, Any]
    """The solver's `report.json`, merged with its `job.json`. The `solver` package documents the keys."""


class Job(NamedTuple):
    fields: dict[str, Any]
    """The solver's `job.json`."""
    solver_cost: float
    later_cost: float
    """Of the caller's work after the solver. Both costs are in the units of `workload`."""


def solve_cameras(
    cache_key: Iterable[bytes | memoryview],
    write_inputs: Callable[[Path], Job],
    cache_directory: Path,
    reporter: StageReporter,
) -> Solution:
    """Return the cached solution for `cache_key`, running the solver first if there is none.

    On a cache miss, `write_inputs` writes the solver's inputs to a directory and returns the job. The solver's source
    code is hashed too, so a change invalidates entries.
    """
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in _SOURCE_FILES))
    for part in cache_key:
        digest.update(part)
    entry = cache_directory / "cameras" / digest.hexdigest()[:32]
    if not (entry / _REPORT_FILE).is_file():
        if find_spec("pycolmap") is None:
            raise SplatentError(
                "Estimating cameras needs pycolmap, which is not installed. It runs on Python 3.12 to 3.14 (this is "
                f"{platform.python_version()}), on x86 Windows and Linux, and on Apple silicon from macOS 14. "
                "Elsewhere, load photos that have cameras, or use Views from Depth."
            )
        with create_scratch_directory(cache_directory) as directory:
            job = write_inputs(directory)
            (directory / "job.json").write_text(json.dumps(job.fields))
            _run_solver(directory, reporter, job.solver_cost, job.later_cost)
            report = json.loads((directory / "model" / _REPORT_FILE).read_bytes()) | job.fields
            files = {file.name: file.read_bytes() for file in (directory / "model").glob("*.bin")}
        # The report is written last, and marks the entry as complete.
        for name, data in (files | {_REPORT_FILE: json.dumps(report).encode()}).items():
            with write_atomically(entry / name) as temporary_path:
                temporary_path.write_bytes(data)
    return Solution(entry / "cameras.bin", json.loads((entry / _REPORT_FILE).read_bytes()))


def _run_solver(directory: Path, reporter: StageReporter, solver_cost: float, later_cost: float) -> None:
    def report_progress(lines: list[str]) -> None:
        reports = (json.loads(line) for line in reversed(lines) if line.startswith('["'))
        label, done_cost, stage_cost, solver_later_cost = next(reports, ("Starting", 0, STARTUP_COST, solver_cost))
        reporter.report_stage(label, done_cost, stage_cost, solver_later_cost + later_cost)

    result = run_module("sfm.solver", directory, report_progress)
    if result.return_code:
        raise SplatentError(f"COLMAP exited with status {result.return_code}: {result.stderr[-400:]}")

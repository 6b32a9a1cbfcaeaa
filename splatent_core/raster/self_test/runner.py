"""Running a self-test and caching its result. It runs in a child process, so that a crash cannot end ComfyUI."""

import hashlib
import json
import logging
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...errors import SplatentError
from ...progress import Progress
from ...system.cache import create_scratch_directory
from ...system.child_process import run_module
from ...system.files import write_atomically
from ..candidates import Candidate
from ..machine import describe_machine

log = logging.getLogger("splatent")

TIMEOUT_SECONDS = 600
"""Compilation dominates the first self-test, and takes minutes on a slow CPU."""
RETRY_SECONDS = 15 * 60
"""How long a transient failure stays cached, so that the nodes of one workflow run do not each repeat the test."""
_STAGE_MESSAGES = {"compiling": "compiling kernels", "checking": "checking kernels"}


@dataclass(frozen=True)
class SelfTestResult:
    """The result of one backend's self-test. The field names are public: they are the keys of `doctor --json`."""

    name: str
    device: str
    seconds: float | None = None
    """The duration of the comparison, without compilation. None if the test failed."""
    fault: str = ""
    """The error message. Empty if the test passed."""
    may_pass: bool = False
    """Whether the failure may be transient: a crash, a timeout or any error other than a wrong result."""


def get_cached_result(candidate: Candidate, cache_directory: Path) -> SelfTestResult | None:
    """The cached result for this machine and this source code, or None if it is missing, corrupt or expired."""
    path = _get_cache_path(candidate, cache_directory)
    try:
        result, age_seconds = SelfTestResult(**json.loads(path.read_bytes())), abs(time.time() - path.stat().st_mtime)
    except (OSError, ValueError, TypeError):
        return None
    return None if result.may_pass and age_seconds > RETRY_SECONDS else result


def run_self_test(candidate: Candidate, cache_directory: Path, progress: Progress) -> SelfTestResult:
    """Run the self-test, and cache its result for `get_cached_result`."""
    result = _run_child_process(candidate, cache_directory, progress)
    if "out of memory" not in result.fault:  # The next run may have more free memory.
        with suppress(SplatentError), write_atomically(_get_cache_path(candidate, cache_directory)) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(result)))
    return result


def format_result_table(results: Sequence[SelfTestResult]) -> str:
    """A Markdown table for a bug report."""
    rows = ["| backend | device | seconds | result |", "|---|---|---|---|"]
    for result in results:
        seconds = f"{result.seconds:.1f}" if result.seconds else ""
        rows.append(f"| {result.name} | {result.device} | {seconds} | {result.fault.replace('|', '/') or 'passed'} |")
    return "\n".join(rows)


def _get_cache_path(candidate: Candidate, cache_directory: Path) -> Path:
    """The file name hashes the backend's name, its device, the machine's description and this package's source."""
    digest = hashlib.sha256(repr((candidate.name, candidate.device, describe_machine(candidate.device))).encode())
    for source in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(source.read_bytes())
    return cache_directory / "self_tests" / f"{digest.hexdigest()[:32]}.json"


def _run_child_process(candidate: Candidate, cache_directory: Path, progress: Progress) -> SelfTestResult:
    name, device, logged_stage = candidate.name, str(candidate.device), None

    def report_progress(lines: list[str]) -> None:
        nonlocal logged_stage
        fields = _parse_fields(lines)
        if (stage := fields.get("stage")) != logged_stage:
            logged_stage = stage
            log.info("Splatent: %s, once for this machine (%s on %s)", _STAGE_MESSAGES[fields["stage"]], name, device)
        progress(fields.get("done", 0), 1000)

    try:
        with create_scratch_directory(cache_directory) as directory:
            (directory / "job.pickle").write_bytes(pickle.dumps(candidate.load))
            child_result = run_module("raster.self_test", directory, report_progress, TIMEOUT_SECONDS)
    except (SplatentError, OSError) as error:
        return SelfTestResult(name, device, fault=f"not tested: {error}", may_pass=True)
    fields = _parse_fields(child_result.stdout_lines)
    stage, _ = fields.pop("stage", "starting"), fields.pop("done", 0)
    if "fault" in fields or (fields and child_result.return_code == 0):
        return SelfTestResult(name, device, **fields)
    if child_result.return_code is None:
        return SelfTestResult(name, device, fault=f"still {stage} after {TIMEOUT_SECONDS} s", may_pass=True)
    last_line = child_result.stderr.rpartition("\n")[2][:200]
    fault = f"crashed while {stage}, with status {child_result.return_code}. {last_line}".strip()
    return SelfTestResult(name, device, fault=fault, may_pass=True)


def _parse_fields(lines: list[str]) -> dict[str, Any]:
    """The latest value of each field that the child has printed. Other lines, such as compiler output, are ignored."""
    messages = [json.loads(line)["splatent"] for line in lines if line.startswith('{"splatent": ')]
    return {name: value for fields in messages for name, value in fields.items()}

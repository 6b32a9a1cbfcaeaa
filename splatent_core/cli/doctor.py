"""`splatent doctor`: the self-test of each compiled backend, as a table for a bug report."""

import json
from typing import Any

from ..raster import backends
from ..raster.candidates import create_candidate, get_unavailable_reason
from ..raster.machine import describe_machine
from ..raster.self_test.runner import SelfTestResult, format_result_table, run_self_test
from ..system.cache import get_default_cache_directory
from .terminal import open_progress_bar


def build_doctor_report(as_json: bool) -> str:
    """Rerun every self-test, replace its cached result, and return the report as Markdown or JSON."""
    device, results = backends.get_default_device(), []
    for name in "cuda", "numba", "gsplat":
        if reason := get_unavailable_reason(name, device):
            results.append(SelfTestResult(name, "", fault=reason))
            continue
        with open_progress_bar(f"Self-test of {name}") as progress:
            results.append(run_self_test(create_candidate(name, device), get_default_cache_directory(), progress))
    machine, backend = describe_machine(device), backends.choose_backend()
    if as_json:
        rows = list(map(_serialize_result, results))
        return json.dumps({"machine": machine, "results": rows, "chosen": backend.name, "advice": backend.note})
    machine_lines = "\n".join(f"- {name}: {value}" for name, value in machine.items())
    summary = f"Fits and renders use {backends.describe_backend(backend)}"
    return f"{machine_lines}\n\n{format_result_table(results)}\n\n{summary}"


def _serialize_result(result: SelfTestResult) -> dict[str, Any]:
    """One entry of `results` in `doctor --json`. The keys are public and must not change."""
    return {
        "name": result.name,
        "device": result.device,
        "seconds": result.seconds,
        "fault": result.fault,
        "may_pass": result.may_pass,
    }

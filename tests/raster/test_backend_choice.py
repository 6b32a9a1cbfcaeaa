"""Backend selection, its fallbacks, and the self-test's cache and child process."""

import json
import logging
import os
import sys
import time
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from support import faulty_backends
from support.helpers import CPU, needs_warp

from splatent_core.cli import doctor, main
from splatent_core.errors import SplatentError
from splatent_core.progress import ignore_progress
from splatent_core.raster import backends, candidates, machine
from splatent_core.raster.candidates import Candidate
from splatent_core.raster.self_test import runner
from splatent_core.raster.self_test.operations import MismatchError, check_backend
from splatent_core.raster.self_test.runner import SelfTestResult

CUDA, MPS = torch.device("cuda", 0), torch.device("mps")


@pytest.fixture(autouse=True)
def _clear_backend_cache(monkeypatch):
    monkeypatch.setattr(backends, "_backend_cache", {})


@pytest.fixture
def mock_machine(monkeypatch):
    """A function that mocks a device's properties. Any real operation on that device would raise."""

    def configure_machine(device, has_warp=True, capability=(8, 9), driver=(13, 0), hip=None):
        monkeypatch.setattr(backends, "get_default_device", lambda: device)
        monkeypatch.setattr(
            candidates, "find_spec", lambda name: ModuleSpec(name, None) if has_warp and name == "warp" else None
        )
        monkeypatch.setattr(candidates, "load_backend", lambda name, device, _: backends.Backend(name, device))
        monkeypatch.setattr(machine, "get_driver_version", lambda: driver)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A card")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    return configure_machine


@pytest.fixture
def mock_self_test(monkeypatch):
    """Replaces the child process. `fields` sets its result, and `run_count` counts its runs."""
    state = SimpleNamespace(fields={"seconds": 1.0}, run_count=0)

    def run_child_process(candidate, cache_directory, progress):
        state.run_count += 1
        return SelfTestResult(candidate.name, str(candidate.device), **state.fields)

    monkeypatch.setattr(runner, "_run_child_process", run_child_process)
    return state


@pytest.mark.parametrize(
    ("device", "properties", "reason"),
    [
        (MPS, {}, "need an NVIDIA card"),
        (CUDA, {"hip": "7.1"}, "need an NVIDIA card"),
        (CUDA, {"capability": (6, 1)}, "RTX 20 series"),
        (CUDA, {"driver": (12, 8)}, "driver 580"),
        (CUDA, {"has_warp": False}, "warp-lang is not installed"),
    ],
)
def test_unsupported_gpu_falls_back_to_cpu_with_one_line_reason(
    mock_machine, mock_self_test, device, properties, reason
):
    mock_machine(device, **properties)
    backend = backends.choose_backend()
    assert (backend.name, backend.device, mock_self_test.run_count) == ("numba", CPU, 0)
    assert reason in backends.describe_backend(backend) and "\n" not in backends.describe_backend(backend)


@pytest.mark.parametrize(
    ("fields", "name", "device", "note"),
    [
        ({"seconds": 1.0}, "cuda", CUDA, ""),
        ({"fault": "wrong image"}, "numba", CPU, "The GPU is not used: its self-test failed (wrong image)."),
    ],
)
def test_definite_result_is_cached(mock_machine, mock_self_test, monkeypatch, fields, name, device, note):
    mock_machine(CUDA)
    monkeypatch.setattr(runner, "RETRY_SECONDS", -1)
    mock_self_test.fields = fields
    for _ in range(2):
        backends._backend_cache.clear()
        backend = backends.choose_backend()
        assert (backend.name, backend.device, backend.note, mock_self_test.run_count) == (name, device, note, 1)


def test_transient_failure_is_retried_after_expiry(mock_machine, mock_self_test, tmp_path):
    mock_machine(CUDA)
    mock_self_test.fields = {"fault": "crashed", "may_pass": True}
    assert [backends.choose_backend().name for _ in range(2)] == ["numba"] * 2 and mock_self_test.run_count == 1
    mock_self_test.fields, earlier = {"seconds": 1.0}, time.time() - 2 * runner.RETRY_SECONDS
    os.utime(next(tmp_path.glob("cache/self_tests/*")), (earlier, earlier))
    assert backends.choose_backend().name == "cuda"


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("no CUDA context\ndetails"), "no CUDA context"),
        (Exception("NVRTC failed."), "NVRTC failed"),
        (AssertionError(), "AssertionError"),
    ],
)
def test_load_error_after_passed_self_test_falls_back_to_cpu(mock_machine, mock_self_test, monkeypatch, error, reason):
    def load_backend(name, device, progress):
        if name == "cuda":
            raise error
        return backends.Backend(name, device)

    mock_machine(CUDA)
    monkeypatch.setattr(candidates, "load_backend", load_backend)
    backend = backends.choose_backend()
    assert (backend.name, backend.device) == ("numba", CPU)
    assert backend.note == f"The GPU is not used: its kernels failed to load ({reason})."
    forced = backends.resolve_backend(CUDA, force_device=True)
    assert (forced.name, forced.device) == ("torch", CUDA) and reason in forced.note
    with pytest.raises(SplatentError, match=f"cannot be used: {reason}"):
        backends.choose_backend(name="cuda")
    mock_machine(CUDA)  # Restores a loader that succeeds.
    assert (backends.choose_backend().name, mock_self_test.run_count) == ("cuda", 1)


def test_cancellation_during_load_propagates(mock_machine, mock_self_test, monkeypatch):
    def cancel_progress(done, total, preview=None):
        if total == 14:
            raise RuntimeError("cancelled")

    def load_backend(name, device, progress):
        progress(0, 14 if name == "cuda" else 1)
        return backends.Backend(name, device)

    mock_machine(CUDA)
    monkeypatch.setattr(candidates, "load_backend", load_backend)
    with pytest.raises(RuntimeError, match="^cancelled$"):
        backends.choose_backend(progress=cancel_progress)
    assert not backends._backend_cache


@pytest.mark.parametrize("change", ["gpu", "driver", "library", "corrupt file"])
def test_cached_result_is_invalidated(mock_machine, mock_self_test, monkeypatch, tmp_path, change):
    mock_machine(CUDA)
    candidate = candidates.create_candidate("cuda", CUDA)
    assert runner.run_self_test(candidate, tmp_path, ignore_progress) == runner.get_cached_result(candidate, tmp_path)
    if change == "gpu":
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Another card")
    elif change == "driver":
        mock_machine(CUDA, driver=(13, 1))
    elif change == "library":
        monkeypatch.setattr(machine, "distributions", lambda name: [SimpleNamespace(version="99")])
    else:
        next(tmp_path.glob("self_tests/*")).write_text('{"na')
    assert runner.get_cached_result(candidate, tmp_path) is None


def test_explicit_backend_or_device_skips_self_test(mock_machine, mock_self_test):
    mock_machine(CUDA)
    assert backends.choose_backend(name="numba").device == CPU and backends.choose_backend(name="cuda").device == CUDA
    assert [backends.choose_backend("cpu", name).name for name in ("auto", "torch", "cuda")] == [
        "numba",
        "torch",
        "cuda",
    ]
    mock_machine(CUDA, has_warp=False)
    assert backends.resolve_backend(MPS, "numba").name == "numba"
    forced = backends.resolve_backend(CUDA, force_device=True)
    assert (forced.name, forced.device, mock_self_test.run_count) == ("torch", CUDA, 0)
    mock_machine(CPU)
    for arguments, message in [
        (("cpu", "gsplat"), "need an NVIDIA card"),
        (("auto", "cuda"), "need an NVIDIA card"),
        (("toaster",), "device 'toaster'"),
        (("auto", "triton"), "Unknown backend 'triton'. Expected one of: auto, cuda"),
    ]:
        with pytest.raises(SplatentError, match=message):
            backends.choose_backend(*arguments)


def test_numba_import_error_falls_back_to_torch(mock_machine, monkeypatch):
    mock_machine(CPU)
    monkeypatch.setitem(sys.modules, "numba", None)
    backend = backends.choose_backend()
    assert backend.name == "torch" and "numba cannot be loaded" in backend.note


def test_gsplat_backend_loads_its_compositor(monkeypatch):
    """gsplat is mocked, so that the lazy import is covered on machines without its kernels."""
    module_name = "splatent_core.raster.cuda.gsplat_compositor"
    monkeypatch.setitem(sys.modules, "gsplat", Mock())
    monkeypatch.delitem(sys.modules, module_name, raising=False)
    try:
        assert candidates.load_backend("gsplat", CPU, ignore_progress).composite.__module__ == module_name
    finally:
        sys.modules.pop(module_name, None)


def test_old_torch_version_is_rejected(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cu124"))
    with pytest.raises(SplatentError, match="needs torch 2.7 or later, but this is 2.6.0"):
        backends.choose_backend()


@pytest.mark.parametrize(
    ("load", "fault"),
    [
        (faulty_backends.load_wrong_single_channel_backend, "1-channel latent"),
        (faulty_backends.load_skipping_backend, "wrong fit"),
    ],
)
@pytest.mark.slow
def test_self_test_detects_injected_fault(load, fault):
    with pytest.raises(MismatchError, match=fault):
        check_backend(load())


def list_self_test_processes():
    return [child for child in psutil.Process().children() if "raster.self_test" in child.cmdline()]


def patch_backend_loaders(monkeypatch, **loaders):
    """Replace the loaders of the named backends, and simulate a machine with a GPU."""
    for module in backends, doctor:
        monkeypatch.setattr(module, "create_candidate", lambda name, device: Candidate(name, CPU, loaders[name]))
        monkeypatch.setattr(module, "get_unavailable_reason", lambda name, device: "" if name in loaders else "absent")
    monkeypatch.setattr(backends, "get_default_device", lambda: MPS)


@pytest.mark.slow
def test_doctor_reports_each_injected_fault(monkeypatch, capsys):
    patch_backend_loaders(
        monkeypatch,
        cuda=faulty_backends.load_crashing_backend,
        numba=faulty_backends.load_correct_backend,
        gsplat=faulty_backends.load_wrong_gradient_backend,
    )
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    rows = {line.split()[1]: line for line in report.splitlines() if line.startswith("| ")}
    # On Windows, ctypes turns the crash into an exception.
    assert "crashed while checking" in rows["cuda"] or "access violation" in rows["cuda"]
    assert "wrong gradient of the positions" in rows["gsplat"] and "passed" in rows["numba"]
    assert "(right). The GPU is not used" in report and not list_self_test_processes()


@pytest.mark.slow
def test_hanging_self_test_times_out(monkeypatch, tmp_path):
    """The mocked clock passes the timeout once the child hangs, so the result is independent of the machine's speed."""

    def get_time():
        return 1e9 * any(b"checking" in file.read_bytes() for file in tmp_path.rglob("progress.txt"))

    monkeypatch.setattr(
        "splatent_core.system.child_process.time", SimpleNamespace(monotonic=get_time, sleep=time.sleep)
    )
    result = runner.run_self_test(
        Candidate("hanging", CPU, faulty_backends.load_hanging_backend), tmp_path, ignore_progress
    )
    assert result.fault == f"still checking after {runner.TIMEOUT_SECONDS} s" and result.may_pass


@pytest.mark.slow
def test_out_of_memory_result_is_not_cached(tmp_path):
    candidate = Candidate("faulty", CPU, faulty_backends.load_out_of_memory_backend)
    assert "out of memory" in runner.run_self_test(candidate, tmp_path, ignore_progress).fault
    assert runner.get_cached_result(candidate, tmp_path) is None


def test_doctor_json_keys_are_stable(mock_machine, mock_self_test, capsys):
    mock_machine(CUDA)
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["chosen"], report["advice"], report["machine"]["driver"]) == ("cuda", "", "CUDA 13.0")
    assert report["results"][0] == {"name": "cuda", "device": "cuda:0", "seconds": 1, "fault": "", "may_pass": False}


@pytest.mark.slow
def test_self_test_logs_stages_and_can_be_cancelled(monkeypatch, caplog, tmp_path):
    def cancel_progress(done, total, preview=None):
        if "checking kernels" in caplog.text:
            raise KeyboardInterrupt

    patch_backend_loaders(monkeypatch, cuda=faulty_backends.load_hanging_backend)
    with caplog.at_level(logging.INFO, "splatent"), pytest.raises(KeyboardInterrupt):
        backends.choose_backend(progress=cancel_progress)
    assert not list_self_test_processes() and not any((tmp_path / "cache").iterdir()) and not backends._backend_cache


@needs_warp
def test_compilation_reports_progress_and_can_be_cancelled(monkeypatch):
    import warp as wp

    from splatent_core.raster.cuda.backend import MODULES, load_kernels

    def cancel_progress(done, total, preview=None):
        assert total == len(MODULES)
        if done:
            raise KeyboardInterrupt

    compiled = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(wp, "load_module", lambda module, **_: time.sleep(0.2) or compiled.append(module))
    with pytest.raises(KeyboardInterrupt):
        load_kernels(CPU, cancel_progress)
    assert len(compiled) < len(MODULES) and not wp.config.enable_cpu_blocks

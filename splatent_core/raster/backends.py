"""Device and backend selection."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from ..errors import SplatentError
from ..progress import Progress, ignore_progress, run_cancellable
from ..system.cache import get_default_cache_directory
from .candidates import CPU, create_candidate, get_unavailable_reason
from .machine import get_device_name
from .reference.backend import Backend
from .self_test.runner import get_cached_result, run_self_test

log = logging.getLogger("splatent")

BACKEND_NAMES = ("auto", "cuda", "numba", "torch", "gsplat")
MIN_TORCH_VERSION = "2.7"
_backend_cache: dict[tuple[torch.device, str, bool], Backend] = {}


class _BackendLoadError(SplatentError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"The {name} backend cannot be used: {reason}")
        self.reason = reason


def get_default_device() -> torch.device:
    """CUDA or MPS if torch reports it as available, otherwise the CPU. The device is not tested."""
    return torch.device(
        "cuda:0" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    )


def choose_device(name: str = "auto") -> torch.device:
    """The device for a VAE or a UNet. Raises SplatentError if a test operation fails on it."""
    name = str(get_default_device()) if name == "auto" else name
    try:
        return torch.ones(1, device=name).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SplatentError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]}") from error


def choose_backend(
    device: torch.device | str = "auto", name: str = "auto", progress: Progress = ignore_progress
) -> Backend:
    """The `cuda` backend if the GPU passes its self-test and the kernels load, otherwise a CPU backend.

    An explicit `device` disables the CPU fallback, and an explicit `name` skips the self-test.
    """
    if str(device) == "auto":
        return resolve_backend(get_default_device(), name, progress)
    return resolve_backend(choose_device(str(device)), name, progress, force_device=True)


def resolve_backend(
    device: torch.device,
    name: str = "auto",
    progress: Progress = ignore_progress,
    cache_directory: Path | None = None,
    free_memory: Callable[[], object] = lambda: None,
    force_device: bool = False,
) -> Backend:
    """`choose_backend` for a known device. The result is cached for the process.

    `cache_directory` stores self-test results. `free_memory` is called before a self-test runs. With `force_device`,
    the fallback is the `torch` backend on `device` instead of a CPU backend.
    """
    if torch.__version__ < MIN_TORCH_VERSION:  # TorchVersion compares numerically.
        raise SplatentError(
            f"Splatent needs torch {MIN_TORCH_VERSION} or later, but this is {torch.__version__}. Update it."
        )
    if name not in BACKEND_NAMES:
        raise SplatentError(f"Unknown backend {name!r}. Expected one of: {', '.join(BACKEND_NAMES)}.")
    if (key := (device, name, force_device)) in _backend_cache:
        return _backend_cache[key]
    if name == "auto":
        backend, is_cacheable = _select_backend(
            device, force_device, cache_directory or get_default_cache_directory(), free_memory, progress
        )
    else:
        is_warp_on_cpu = (name, device, force_device) == ("cuda", CPU, True)
        if not is_warp_on_cpu and (reason := run_cancellable(partial(get_unavailable_reason, name, device), progress)):
            raise SplatentError(f"The {name} backend cannot be used: {reason}.")
        backend, is_cacheable = _load_backend(name, device, progress), True
    log.info("Splatent: using %s", describe_backend(backend))
    if is_cacheable:
        _backend_cache[key] = backend
    return backend


def describe_backend(backend: Backend) -> str:
    """One line for the user: the hardware, the backend's name and its note."""
    core_count = torch.get_num_threads()
    hardware = (
        f"{core_count} CPU core{'s' * (core_count > 1)}" if backend.device == CPU else get_device_name(backend.device)
    )
    return f"{hardware} ({backend.name}). {backend.note}".strip()


def _select_backend(
    device: torch.device,
    force_device: bool,
    cache_directory: Path,
    free_memory: Callable[[], object],
    progress: Progress,
) -> tuple[Backend, bool]:
    """Load the backend for `auto`. The flag is false after a transient GPU failure, which a later call retries."""
    note, is_cacheable = "", True
    if device != CPU:
        if not (reason := get_unavailable_reason("cuda", device)):
            candidate = create_candidate("cuda", device)
            if (result := get_cached_result(candidate, cache_directory)) is None:
                free_memory()
                result = run_self_test(candidate, cache_directory, progress)
            if result.fault:
                reason, is_cacheable = f"its self-test failed ({result.fault.rstrip('.')})", not result.may_pass
            else:
                try:
                    return _load_backend("cuda", device, progress), True
                except _BackendLoadError as error:
                    reason, is_cacheable = f"its kernels failed to load ({error.reason.rstrip('.')})", False
        if force_device:
            return replace(_load_backend("torch", device, progress), note=f"This is slow: {reason}."), is_cacheable
        note = f"The GPU is not used: {reason}."
    name = "numba"
    if reason := run_cancellable(partial(get_unavailable_reason, "numba", CPU), progress):
        name, note = "torch", f"This is very slow, but {reason}. Install the pack's requirements again."
    return replace(_load_backend(name, CPU, progress), note=note), is_cacheable


def _load_backend(name: str, device: torch.device, progress: Progress) -> Backend:
    """Raises `_BackendLoadError` for any failure. An exception from `progress` is a cancellation, and propagates."""
    is_cancelled = False

    def report_progress(done: int, total: int, preview: torch.Tensor | None = None) -> None:
        nonlocal is_cancelled
        try:
            progress(done, total, preview)
        except Exception:
            is_cancelled = True
            raise

    try:
        if name == "torch" and device.type == "mps":  # Older torch versions lack this operation on MPS.
            planes = torch.zeros(1, 2, 2, 2, device=device, requires_grad=True)
            F.grid_sample(planes, planes, "bicubic", "border", align_corners=False).sum().backward()
        return create_candidate(name, device).load(report_progress)
    except Exception as error:  # A compiler or a driver can raise any type.
        if is_cancelled:
            raise
        raise _BackendLoadError(name, str(error).strip().partition("\n")[0] or type(error).__name__) from error

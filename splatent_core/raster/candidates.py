"""Loading a backend by name, and checking its hardware and package requirements."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec

import torch

from ..progress import Progress, run_cancellable
from . import machine
from .reference.backend import Backend

CPU = torch.device("cpu")
_MIN_CAPABILITY, _MIN_DRIVER_VERSION = (7, 5), (13, 0)
"""The minimum compute capability and CUDA driver version for Warp's bundled CUDA 13 compiler."""


@dataclass(frozen=True)
class Candidate:
    """A backend that has not been loaded yet."""

    name: str
    device: torch.device
    load: Callable[[Progress], Backend]
    """Must be picklable, because the self-test calls it in a child process."""


def create_candidate(name: str, device: torch.device) -> Candidate:
    device = CPU if name == "numba" else device
    return Candidate(name, device, partial(load_backend, name, device))


def load_backend(name: str, device: torch.device, progress: Progress) -> Backend:
    """Import and compile a backend, without a self-test. `progress` reports compilation and can cancel it."""
    if name == "torch":
        return Backend(name, device)
    module_name = {"numba": ".cpu.backend", "cuda": ".cuda.backend", "gsplat": ".cuda.gsplat_compositor"}[name]
    module = run_cancellable(partial(import_module, module_name, __package__), progress)
    if name == "cuda":
        module.load_kernels(device, progress)
        return module.CudaBackend(name, device)
    return module.NumbaBackend() if name == "numba" else Backend(name, device, module.composite_splats)


def get_unavailable_reason(name: str, device: torch.device) -> str:
    """Why backend `name` cannot run on `device`, or an empty string if it can.

    No GPU library is imported, because the import alone can crash the process or start a build.
    """
    if name == "torch":
        return ""
    if name == "numba":
        try:
            import_module("numba")
        except (ImportError, OSError) as error:  # Another pack may have installed a numpy that is too new for it.
            return f"numba cannot be loaded: {error}"
        return ""
    if device.type != "cuda" or torch.version.hip:
        return "the GPU kernels need an NVIDIA card"
    if name == "gsplat":
        spec = find_spec(name)
        is_built = spec and PathFinder.find_spec("csrc", spec.submodule_search_locations)
        return "" if is_built else "gsplat's CUDA kernels are not built"
    if torch.cuda.get_device_capability(device) < _MIN_CAPABILITY:
        return "the GPU kernels need a GTX 16 or RTX 20 series card, or a newer one"
    if machine.get_driver_version() < _MIN_DRIVER_VERSION:
        return "the GPU kernels need NVIDIA driver 580 or later, so update the driver"
    return "" if find_spec("warp") else "warp-lang is not installed, so install the pack's requirements again"

"""Hardware, driver and library versions that determine which backends can run."""

import ctypes
import os
import platform
import sys
from importlib.metadata import distributions

import torch

_LIBRARIES = "torch", "warp-lang", "gsplat", "numba", "numpy"
_ALLOCATOR_SETTINGS = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.replace("cpu", "none")


def get_driver_version() -> tuple[int, int]:
    """(major, minor) of the newest CUDA version that the NVIDIA driver supports. torch has no public API for it."""
    version = ctypes.c_int()
    ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def describe_machine(device: torch.device) -> dict[str, str]:
    """System, hardware and library versions, for the self-test's cache key and for bug reports."""
    properties = {"system": platform.platform(), "python": platform.python_version()}
    properties |= {"cpu": f"{platform.machine()}, {torch.get_num_threads()} cores", "gpu": get_device_name(device)}
    if device.type == "cuda" and not torch.version.hip:
        properties["driver"] = "CUDA {}.{}".format(*get_driver_version())
    properties |= {name: found.version for name in _LIBRARIES for found in list(distributions(name=name))[:1]}
    return properties | {name: os.environ[name] for name in _ALLOCATOR_SETTINGS if name in os.environ}

"""Bootstrap script of a child process. Arguments: the module to run, this package's import name, the parent's PID."""

import contextlib
import os
import runpy
import shutil
import sys
import threading
from pathlib import Path
from types import ModuleType

import psutil

_exit_lock = threading.Lock()
"""Blocks the main thread's exit during cleanup: the module fails when its files are deleted, before all are removed."""


def _wait_for_parent_and_exit(parent_pid: int) -> None:
    """When the parent exits, delete the working directory and exit. Otherwise both would outlive a killed parent."""
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(parent_pid).wait()
    _exit_lock.acquire()
    directory = Path.cwd()
    shutil.rmtree(directory, ignore_errors=True)
    os.chdir(directory.parent)  # Windows cannot delete a process's working directory.
    shutil.rmtree(directory, ignore_errors=True)
    with contextlib.suppress(OSError):
        directory.with_name(f"{directory.name}.lock").unlink()
    os._exit(1)


if __name__ == "__main__":
    module, package, parent = sys.argv[1:]
    threading.Thread(target=_wait_for_parent_and_exit, args=[int(parent)], daemon=True).start()
    # Kernels are cached by module name, so the package is imported under the same name as in the parent.
    root, outer = str(Path(__file__).parents[2]), package.rpartition(".")[0]
    if outer:
        sys.modules[outer] = ModuleType(outer)
        sys.modules[outer].__path__ = [root]
    sys.path[:] = [*([] if outer else [root]), *Path("path.txt").read_text(encoding="utf-8").splitlines()]
    try:
        runpy.run_module(f"{package}.{module}", run_name="__main__")
    finally:
        _exit_lock.acquire()

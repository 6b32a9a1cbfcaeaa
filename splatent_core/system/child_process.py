"""Runs a module of this package in a child process, which isolates crashes and can be killed on cancellation."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_POLL_SECONDS = 0.1


class ProcessResult(NamedTuple):
    return_code: int | None
    """None after a timeout."""
    stdout_lines: list[str]
    stderr: str


def run_module(
    name: str, directory: Path, on_poll: Callable[[list[str]], None], timeout_seconds: float = math.inf
) -> ProcessResult:
    """Run the module `name`, given relative to `splatent_core`, with `directory` as its working directory.

    `on_poll` is called at each poll with all complete stdout lines so far, and may raise to cancel. If this process
    dies, the child deletes `directory`. The module must use relative paths: on Windows, native libraries cannot open
    a path with characters outside the code page.
    """
    stdout_path = directory / "progress.txt"
    stderr_path = directory / "errors.txt"
    deadline = time.monotonic() + timeout_seconds

    def read_stdout_lines() -> list[str]:
        return stdout_path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]

    (directory / "path.txt").write_text("\n".join(map(os.path.abspath, sys.path)), encoding="utf-8")
    script, package = Path(__file__).with_name("child_start.py").absolute(), __name__.rsplit(".", 2)[0]
    command = [sys.executable, "-X", "utf8", "-u", str(script), name, package, str(os.getpid())]
    with (
        stdout_path.open("w") as stdout,
        stderr_path.open("w") as stderr,
        subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr) as child,
    ):
        try:
            while (return_code := child.poll()) is None and time.monotonic() < deadline:
                on_poll(read_stdout_lines())
                time.sleep(_POLL_SECONDS)
        finally:
            child.kill()
    return ProcessResult(
        return_code, read_stdout_lines(), stderr_path.read_text(encoding="utf-8", errors="replace").strip()
    )

"""Times whole CLI commands, including start-up."""

import subprocess
import sys
from pathlib import Path

import psutil
from speed_inputs import SMALL_CASE, Case, ensure_refiner_file
from timing import StageTimer


def benchmark_cli(directory: Path, case: Case, preset: str) -> None:
    scene, timer = directory / "cli.safetensors", StageTimer("CLI", case.name)
    fit = ["fit", case.ensure_capture(directory), "--out", scene, "--preset", preset, "--max-side", case.max_side]
    render = ["render", "--overwrite", scene, "--motion", "through", "--out", directory / "frames", "--frames"]
    commands = {"fit, no VAE": [*fit, "--vae", "none"]}
    commands |= {
        f"render {frame_count}, no VAE": [*render, frame_count, "--vae", "none"] for frame_count in case.frame_counts
    }
    if case == SMALL_CASE:
        grid = ["--refiner", ensure_refiner_file(directory), "--input-gain", 1]
        commands |= {"fit": fit, "render 1": [*render, 1], "render 1, Grid Refine": [*render, 1, *grid]}
    for name, arguments in commands.items():
        process = subprocess.Popen(
            [sys.executable, "-m", "splatent_core", *map(str, arguments)], stderr=subprocess.PIPE
        )
        timer.process = psutil.Process(process.pid)
        errors = timer.time_call(name, process.communicate)[1]
        if process.returncode:
            raise SystemExit(errors.decode())

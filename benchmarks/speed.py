"""Time and peak memory of each stage, through the library, the CLI and a real ComfyUI. Prints a Markdown table.

Each case runs in a new process, so a stage's first run is cold. Run the tests once first: that sets up ComfyUI.
"""

import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from speed_cli import benchmark_cli
from speed_comfyui import benchmark_comfyui
from speed_inputs import CASES, ensure_refiner_file
from speed_library import benchmark_baselines, benchmark_library
from timing import HEADING


def run_in_subprocess(job: Callable[..., object], *arguments: object) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(job, *arguments).result()


def main(options: Namespace, directory: Path) -> None:
    run_in_subprocess(ensure_refiner_file, directory)
    cases = [case for case in CASES if case.view_count in options.views]
    for case in cases:
        run_in_subprocess(case.ensure_capture, directory)
    print(HEADING, flush=True)
    for name, interface in {"library": benchmark_library, "cli": benchmark_cli, "comfyui": benchmark_comfyui}.items():
        for case in cases if name in options.only else ():
            run_in_subprocess(interface, directory, case, options.preset)
    if "baselines" in options.only:
        run_in_subprocess(benchmark_baselines, directory, options.timeout_factor)


if __name__ == "__main__":
    parser, parts = ArgumentParser(description=__doc__), ("library", "cli", "comfyui", "baselines")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--views", nargs="+", type=int, default=[case.view_count for case in CASES], help="only these cases"
    )
    parser.add_argument("--preset", default="balanced")
    parser.add_argument(
        "--timeout-factor",
        type=float,
        default=32,
        help="stop a baseline after this multiple of the balanced fit's time",
    )
    parser.add_argument("--inputs", type=Path, help="keep the inputs here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(arguments, (arguments.inputs or Path(temporary_directory)).resolve())

"""Count the `cuda` backend's launches and host synchronisations, on the tests' simulated device.

A torch operation counts once, though a sort is several kernels. `gpu.py` counts the kernels on a real GPU.
"""

import sys
from argparse import ArgumentParser
from collections import Counter
from pathlib import Path

from splatent_core.direct.framing import Framing
from splatent_core.fit.fitting import fit
from splatent_core.fit.presets import DEFAULT_PRESET, PRESETS
from splatent_core.formats.source import load_views
from splatent_core.motions import camera_path
from splatent_core.raster.backends import choose_backend
from splatent_core.refine.renderer import Renderer
from splatent_core.refine.stacking import stack_frames
from splatent_core.splat import Splatter

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.simulated_device import count_operations, count_step_operations, simulate_cuda_backend  # noqa: E402

FRAME_COUNT = 81


def print_row(stage: str, counts: Counter[str], divisor: int = 1) -> None:
    print(f"| {stage} | {counts['launches'] / divisor:,.1f} | {counts['waits'] / divisor:.1f} |", flush=True)


def main(source: Path) -> None:
    scene = fit(load_views(source), choose_backend(name="numba"))
    path, small_views = camera_path(scene, "orbit", FRAME_COUNT, Framing(832, 480)), load_views(source, 32)
    print("| stage | launches | waits |\n|---|---|---|")
    with simulate_cuda_backend() as backend:
        print_row("a step", count_step_operations(small_views, backend, PRESETS[DEFAULT_PRESET], range(3, 9)))
        with count_operations() as counts:
            stack_frames(Renderer(Splatter(scene, backend)), path, ("holes", "depth"))
        print_row(f"each of {FRAME_COUNT} frames, with holes and depth", counts, FRAME_COUNT)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    main(parser.parse_args().source)

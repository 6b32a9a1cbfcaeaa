"""Wall and CPU seconds to render an orbit of a saved scene into batches, as the nodes do, with no VAE."""

import time
from argparse import ArgumentParser
from pathlib import Path

from splatent_core.direct.framing import Framing
from splatent_core.formats.scene_file import load_scene
from splatent_core.motions import camera_path
from splatent_core.raster.backends import choose_backend
from splatent_core.refine.renderer import Renderer
from splatent_core.refine.stacking import stack_frames
from splatent_core.splat import Splatter

SIZES = (320, 184), (832, 480), (1920, 1080)


def main(scene_path: Path, frame_count: int) -> None:
    scene, backend = load_scene(scene_path), choose_backend()
    stack_frames(Renderer(Splatter(scene, backend)), camera_path(scene, "orbit", 1), ["depth"])  # Warm-up.
    print("| size | passes | seconds | CPU seconds |\n|---|---|---|---|")
    for size in SIZES:
        path = camera_path(scene, "orbit", frame_count, Framing(*size))
        for pass_names in [], ["holes", "depth"]:
            start, cpu_start = time.perf_counter(), time.process_time()
            stack_frames(Renderer(Splatter(scene, backend)), path, pass_names)
            seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
            print(f"| {size[0]}×{size[1]} | {', '.join(pass_names)} | {seconds:.1f} | {cpu_seconds:.1f} |", flush=True)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path)
    parser.add_argument("--frames", type=int, default=81)
    arguments = parser.parse_args()
    main(arguments.scene, arguments.frames)

"""A video from file to scene: the time of each stage, and PSNR before the VAE on held-out keyframes.

Of every 20 keyframes, three in a row are held out and the middle one is scored. They do contribute to the camera solve.
"""

import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import psutil

from splatent_core.fit.fitting import fit
from splatent_core.fit.presets import DEFAULT_PRESET, PRESETS
from splatent_core.formats.keyframes import MAX_KEYFRAME_COUNT, select_keyframes
from splatent_core.formats.source import load_views
from splatent_core.measure.metrics import compute_psnr
from splatent_core.raster.backends import choose_backend
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.splat import Splatter
from splatent_core.system.allowed_roots import AllowedRoots

_PERIOD, _TEST_OFFSET = 20, 10


@contextmanager
def report_duration(label: str) -> Iterator[None]:
    start_time, start_cpu_seconds = time.perf_counter(), sum(psutil.Process().cpu_times()[:4])
    yield
    cpu_seconds = sum(psutil.Process().cpu_times()[:4]) - start_cpu_seconds
    print(f"{label}: {time.perf_counter() - start_time:.0f} s, and {cpu_seconds:.0f} CPU seconds")


def main(clip: Path, preset: str) -> None:
    with tempfile.TemporaryDirectory() as cache, report_duration("Cameras"):
        keyframes = load_views(clip, allowed=AllowedRoots(cache=Path(cache)), max_views=MAX_KEYFRAME_COUNT)
    input_indices = [index for index in range(len(keyframes)) if abs(index % _PERIOD - _TEST_OFFSET) > 1]
    tests, backend = keyframes.select_views(range(_TEST_OFFSET, len(keyframes) - 1, _PERIOD)), choose_backend()
    with report_duration("Fit"):
        scene = fit(select_keyframes(keyframes.select_views(input_indices), 0), backend, preset)
    frames = ReferenceRefiner(Splatter(scene, backend)).frames(tests.cameras)
    psnr = fmean(compute_psnr(frame.image, tests.get_image(i, backend.device)) for i, frame in enumerate(frames))
    print(f"{psnr:.2f} dB on {len(tests)} of {len(keyframes)} keyframes, with {len(scene.gaussians):,} Gaussians")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--preset", choices=PRESETS, default=DEFAULT_PRESET)
    arguments = parser.parse_args()
    main(arguments.clip, arguments.preset)

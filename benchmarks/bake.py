"""Exported splats against held-out photos, on scenes with `dense` and `test` directories. Prints a Markdown table.

Each splat is written as a PLY in the capture's space and read back. It is scored twice: from the test cameras with the
pose and exposure corrections that refined frames get, and from the test cameras as they are.
"""

import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from rgb_splatting import fit_rgb
from torch import Tensor

from splatent_core.bake.baking import bake_splat
from splatent_core.bake.presets import QUALITIES
from splatent_core.direct.upright import dilate_gaussians, to_export_space
from splatent_core.fit.fitting import fit
from splatent_core.formats.outputs.writers import write_splats
from splatent_core.formats.source import load_views
from splatent_core.formats.splats.files import read_splats
from splatent_core.gaussians import Gaussians
from splatent_core.measure.metrics import compute_psnr, compute_ssim
from splatent_core.raster.backends import choose_backend
from splatent_core.raster.reference.backend import Backend
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.scene import Scene
from splatent_core.splat import Splatter
from splatent_core.views import DEFAULT_MAX_SIDE, Views


def time_call[T](function: Callable[..., T], *arguments: object) -> tuple[T, str]:
    """Return the result, and the table cells of its wall and CPU seconds."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    result = function(*arguments)
    return result, f"{time.perf_counter() - wall_start:.1f} | {time.process_time() - cpu_start:.0f}"


def format_scores(images: Iterable[Tensor], test_views: Views) -> str:
    pairs = [(image.clamp(0, 1), test_views.get_image(index, image.device)) for index, image in enumerate(images)]
    psnr, ssim = (fmean(metric(*pair) for pair in pairs) for metric in (compute_psnr, compute_ssim))
    return f"{psnr:.2f} / {ssim:.3f}"


def score_export(scene: Scene, gaussians: Gaussians, test_views: Views, backend: Backend) -> str:
    """Return the table cells of the Gaussian count, and of the scores with and without corrections."""
    with tempfile.TemporaryDirectory() as directory:
        write_splats(to_export_space(scene, gaussians, "source"), Path(directory) / "splat.ply")
        exported = read_splats(Path(directory) / "splat.ply")
    means = scene.space.to_local_points(exported.means).float()
    exported = replace(exported, means=means, scales=exported.scales / scene.space.unit).to(backend.device)
    plain_cameras = scene.space.to_local_cameras(test_views.cameras).to_device(backend.device)
    variants = (
        Splatter(scene, backend).correct_cameras(test_views.cameras),
        (plain_cameras, torch.ones(len(test_views))),
    )
    cells = [f"{len(exported):,}"]
    for cameras, gains in variants:
        images = (backend.render_gaussians(exported, cameras[index])[0, :3] * gain for index, gain in enumerate(gains))
        cells.append(format_scores(images, test_views))
    return " | ".join(cells)


def print_bakes(name: str, scene: Scene, test_views: Views, qualities: list[str], backend: Backend) -> None:
    frames = ReferenceRefiner(Splatter(scene, backend)).frames(test_views.cameras)
    print(f"| {name} | Reference Refine | | | | {format_scores((frame.image for frame in frames), test_views)} | |")
    for quality in qualities:
        gaussians, times = time_call(bake_splat, scene, backend, quality)
        print(f"| {name} | {quality} | {times} | {score_export(scene, gaussians, test_views, backend)} |", flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("--quality", choices=QUALITIES, nargs="*", default=["standard"])
    parser.add_argument("--max-side", type=int, default=DEFAULT_MAX_SIDE)
    parser.add_argument("--rgb-steps", type=int, help="also run plain 3DGS for this many steps")
    options, backend = parser.parse_args(), choose_backend()
    print("| scene | method | s | CPU s | Gaussians | PSNR / SSIM | uncorrected |\n|---|---|---|---|---|---|---|")
    for directory in options.scenes:
        views, test_views = (load_views(directory / split, options.max_side) for split in ("dense", "test"))
        name, (scene, times) = directory.name, time_call(fit, views, backend)
        print(f"| {name} | fit | {times} | {score_export(scene, dilate_gaussians(scene), test_views, backend)} |")
        print_bakes(name, scene, test_views, options.quality, backend)
        if options.rgb_steps:
            scene, times = time_call(fit_rgb, views, backend, options.rgb_steps)
            print(f"| {name} | 3DGS | {times} | {score_export(scene, scene.gaussians, test_views, backend)} |")


if __name__ == "__main__":
    main()

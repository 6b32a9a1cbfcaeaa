"""Image quality on scenes that each have `dense`, `few` and `test` COLMAP directories. Prints a Markdown table."""

import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import fmean

import torch
from degradations import DEGRADATIONS
from rgb_splatting import DEFAULT_STEP_COUNT, fit_rgb

from splatent_core.fit.fitting import fit
from splatent_core.fit.presets import PRESETS
from splatent_core.formats.source import load_views
from splatent_core.hub import DEFAULT_VAE
from splatent_core.hub.vae import DiffusersVae
from splatent_core.measure.metrics import Scorer, compute_psnr
from splatent_core.media.photos import write_photo
from splatent_core.ops.images import to_float, to_uint8
from splatent_core.raster.backends import choose_backend, choose_device
from splatent_core.raster.reference.backend import Backend
from splatent_core.refine.renderer import Renderer, RenderOptions
from splatent_core.splat import Splatter
from splatent_core.vae import Vae


def measure_scene(
    scene_directory: Path, options: Namespace, backend: Backend, vae: Vae | None, scorer: Scorer | None
) -> list[float]:
    views, test_views = load_views(scene_directory / options.split), load_views(scene_directory / "test")
    views = DEGRADATIONS[options.flaw](views) if options.flaw else views
    if vae and (options.splatted or options.preset == "paper"):
        views = views.encode_latents(vae)
    start_time, is_rgb_baseline = time.perf_counter(), options.preset == "rgb"
    scene = fit_rgb(views, backend, options.rgb_steps) if is_rgb_baseline else fit(views, backend, options.preset)
    seconds, rows = time.perf_counter() - start_time, []
    render_options = RenderOptions(
        "none" if is_rgb_baseline or options.splatted else "reference", vae if options.splatted else None
    )
    frames = Renderer(Splatter(scene, backend), render_options).render_frames(test_views.cameras)
    for frame, photo in zip(frames, test_views.photos, strict=True):
        image, expected = frame.image.cpu(), to_float(photo)
        rows.append([compute_psnr(image, expected)])
        if vae and scorer:
            image = vae.decode(frame.latent[None] if options.splatted else vae.encode(image[None]))[0]
            rows[-1] += vars(scorer(image, expected)).values()
        if options.out:
            write_photo(torch.cat([photo, to_uint8(image)], 1), options.out / f"{scene_directory.name}-{len(rows)}.png")
    return [seconds, *map(fmean, zip(*rows, strict=True))]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("--split", choices=("dense", "few"), default="dense")
    parser.add_argument("--preset", choices=(*PRESETS, "rgb"), default="balanced", help="rgb is the baseline")
    parser.add_argument("--rgb-steps", type=int, default=DEFAULT_STEP_COUNT)
    parser.add_argument("--flaw", choices=DEGRADATIONS, help="degrade the inputs first")
    parser.add_argument("--splatted", action="store_true", help="decode the splatted latent, with no refiner")
    parser.add_argument("--no-vae", action="store_true", help="only PSNR before the VAE")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--out", type=Path, help="write each photo beside its result")
    options = parser.parse_args()
    backend = choose_backend("auto", options.backend)
    vae, scorer = (
        (None, None) if options.no_vae else (DiffusersVae(DEFAULT_VAE, choose_device()), Scorer(choose_device()))
    )

    def print_row(name: str, values: list[float]) -> None:
        print(f"| {name} |", *(f"{v:.{d}f} |" for v, d in zip(values, (1, 2, 2, 3, 3), strict=False)), flush=True)

    print("| scene | fit, s | PSNR before the VAE |" + ("" if options.no_vae else " PSNR | SSIM | LPIPS |"))
    rows = []
    for scene_directory in options.scenes:
        rows.append(measure_scene(scene_directory, options, backend, vae, scorer))
        print_row(scene_directory.name, rows[-1])
    print_row("mean", [fmean(column) for column in zip(*rows, strict=True)])


if __name__ == "__main__":
    main()

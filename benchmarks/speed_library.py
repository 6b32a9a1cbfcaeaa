"""Times each stage as a library call, and the baselines."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from rgb_splatting import DEFAULT_STEP_COUNT, fit_rgb
from speed_inputs import SMALL_CASE, TYPICAL_CASE, Case, ensure_refiner_file
from steps import choose_baseline_backend, time_compositors
from support.helpers import BlockVae
from timing import StageTimer

from splatent_core.edit.repaint import repaint_scene
from splatent_core.fit.fitting import fit
from splatent_core.fit.latents import fit_latent_features
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.formats.source import load_views
from splatent_core.hub import DEFAULT_VAE
from splatent_core.hub.unet import DiffusersDenoiser
from splatent_core.hub.vae import DiffusersVae
from splatent_core.motions import camera_path
from splatent_core.progress import Progress
from splatent_core.raster.backends import choose_backend, choose_device
from splatent_core.refine.grid import DEFAULT_REFERENCE_COUNT, refine_latents
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.splat import Splatter


def benchmark_library(directory: Path, case: Case, preset: str) -> None:
    """Stages that exclude the VAE's time use `BlockVae`, a linear VAE."""
    timer, scene_path = StageTimer("library", case.name), directory / f"{case.name}.safetensors"
    backend = choose_backend()
    views = timer.time_call("load", lambda: load_views(case.ensure_capture(directory), case.max_side))
    for run in ("cold", "warm") if case in (SMALL_CASE, TYPICAL_CASE) else ("cold",):
        scene = timer.time_call(f"fit, {run}", lambda: fit(views, backend, preset))
    for vae in (BlockVae(128, 16), BlockVae(16), BlockVae(4)):
        scene = replace(scene, views=views.encode_latents(vae))
        with timer.time_stage(f"latent solve, {vae.channels} channels"):
            scene = fit_latent_features(scene, backend)
        splatter = Splatter(scene, backend)
        for frame_count in case.frame_counts:
            with timer.time_stage(f"splat {frame_count}, {vae.channels} channels"):
                splatter.render_latents(camera_path(scene, "through", frame_count))
    for frame_count in case.frame_counts:
        with timer.time_stage(f"Reference Refine {frame_count}, no VAE"):
            deque(ReferenceRefiner(splatter).frames(camera_path(scene, "through", frame_count)), 0)
    timer.time_call("repaint, no VAE", lambda: repaint_scene(scene, -torch.stack(scene.encoding.latents), vae, backend))
    timer.time_call("save", lambda: save_scene(scene, scene_path))
    timer.time_call("open", lambda: load_scene(scene_path))
    if case in (SMALL_CASE, TYPICAL_CASE):
        sd_vae, image = DiffusersVae(DEFAULT_VAE, choose_device()), views.get_image(0, backend.device)[None]
        for run in ("cold", "warm"):
            with timer.time_stage(f"SD VAE encode 1, {run}"):
                latent = sd_vae.encode(image)
        timer.time_call("SD VAE decode 1", lambda: sd_vae.decode(latent))
    if case == SMALL_CASE:
        denoiser = DiffusersDenoiser.from_checkpoint(ensure_refiner_file(directory), "", choose_device())
        single_camera = camera_path(scene, "through", 1)
        with timer.time_stage("Grid Refine 1"):
            refine_latents(
                denoiser, splatter.render_latents(single_camera), scene, single_camera, DEFAULT_REFERENCE_COUNT, 1
            )
    if case == TYPICAL_CASE:
        time_compositors(scene, 10)


def benchmark_baselines(directory: Path, timeout_factor: float) -> None:
    """Each baseline is stopped after `timeout_factor` times the duration of a warm `balanced` fit."""
    timer = StageTimer("baseline", TYPICAL_CASE.name)
    backend = choose_backend()
    baseline_backend = choose_baseline_backend()
    views = load_views(TYPICAL_CASE.ensure_capture(directory)).encode_latents(BlockVae())
    for run in ("cold", "warm"):
        timer.time_call(f"balanced with latents, {run}", lambda: fit(views, backend))
    timeout = timeout_factor * timer.seconds["balanced with latents, warm"]
    _run_with_timeout(
        timer, "paper preset", timeout, lambda progress: fit(views, baseline_backend, "paper", progress=progress)
    )
    _run_with_timeout(
        timer, "RGB splatting", timeout, lambda progress: fit_rgb(views, baseline_backend, DEFAULT_STEP_COUNT, progress)
    )


def _run_with_timeout(timer: StageTimer, name: str, timeout: float, function: Callable[[Progress], object]) -> None:
    deadline = time.perf_counter() + timeout

    def check_deadline(done: int, total: int, preview: torch.Tensor | None = None) -> None:
        if time.perf_counter() > deadline:
            print(f"<!-- {name} was stopped at {done / total:.1%} of its steps -->")
            raise TimeoutError

    with timer.time_stage(name), suppress(TimeoutError):
        function(check_deadline)

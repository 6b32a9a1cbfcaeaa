"""Time a fit and a path on the GPU, count their launches, and compare the rasteriser with gsplat's."""

import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from splatent_core.direct.framing import Framing
from splatent_core.fit.fitting import fit
from splatent_core.fit.presets import PRESETS, SurfaceFitConfig
from splatent_core.formats.source import load_views
from splatent_core.measure.metrics import compute_psnr
from splatent_core.motions import camera_path
from splatent_core.raster.backends import choose_backend, describe_backend
from splatent_core.raster.candidates import get_unavailable_reason
from splatent_core.raster.reference.backend import Backend
from splatent_core.raster.reference.projection import NEAR_PLANE
from splatent_core.raster.reference.raw import compute_raw_fields
from splatent_core.refine.renderer import Renderer
from splatent_core.refine.stacking import stack_frames
from splatent_core.scene import Scene
from splatent_core.splat import Splatter
from splatent_core.views import Views

FRAME_COUNT = 81
COUNTED_STEPS = range(92, 104)
"""Steps of a `balanced` fit of 15 to 30 views with no event or preview in between, while poses are optimised."""
LARGE_CONFIG = SurfaceFitConfig(
    steps=2000, max_gaussians=500_000, pixel_count=150_000, fine_steps=800, learning_rate_scale=0.7
)


def measure_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Return the median duration. The device is synchronised before and after each run."""
    durations = []
    for _ in range(repeat_count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = function()
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
        del result
    return median(durations)


def create_profiler() -> profile:
    return profile(activities=[ProfilerActivity.CUDA], acc_events=True)


def summarize_events(profiler: profile) -> Counter[str]:
    """Launches include copies and memsets. Waits leave out the device synchronisations of this benchmark."""
    totals = Counter[str]()
    for event in profiler.events():
        totals["launches"] += event.device_type == DeviceType.CUDA
        totals["microseconds"] += event.device_time_total * (event.device_type == DeviceType.CUDA)
        totals["waits"] += event.name in ("cudaStreamSynchronize", "cudaEventSynchronize")
    return totals


def profile_call(function: Callable[[], object]) -> Counter[str]:
    with create_profiler() as profiler:
        function()
        torch.cuda.synchronize()
    return summarize_events(profiler)


def score_scene(scene: Scene, backend: Backend, test_views: Views) -> float:
    frames = Renderer(Splatter(scene, backend)).render_frames(test_views.cameras)
    return fmean(
        compute_psnr(frame.image, test_views.get_image(index, backend.device)) for index, frame in enumerate(frames)
    )


def report_fit(views: Views, test_views: Views, backend: Backend, seed_count: int) -> Scene:
    scenes: list[Scene] = []
    first_seconds = measure_seconds(lambda: fit(views, backend), 1)
    torch.cuda.reset_peak_memory_stats()
    seconds = measure_seconds(lambda: scenes.append(fit(views, backend, seed=len(scenes))), seed_count)
    allocated, reserved = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
    scores = [score_scene(scene, backend, test_views) for scene in scenes]
    print(f"balanced: {seconds:.2f} s warm, {first_seconds:.2f} s first, {allocated:.2f} GB ({reserved:.2f} reserved)")
    print(f"held-out PSNR by seed: {' '.join(f'{score:.2f}' for score in scores)}, mean {fmean(scores):.2f}")
    return scenes[0]


def report_paths(scene: Scene, backend: Backend) -> None:
    for size in (832, 480), (1920, 1080):
        path = camera_path(scene, "orbit", FRAME_COUNT, Framing(*size))

        def render_path(path: object = path) -> object:
            return stack_frames(Renderer(Splatter(scene, backend)), path, ("holes", "depth"))

        first_seconds, seconds = measure_seconds(render_path, 1), measure_seconds(render_path, 3)
        print(f"{FRAME_COUNT} frames of {size} with holes and depth: {seconds:.2f} s warm, {first_seconds:.2f} s first")


def report_launches(views: Views, scene: Scene, backend: Backend) -> None:
    profiler = create_profiler()

    def on_progress(done: int, total: int, preview: Tensor | None = None) -> None:
        calls["steps"] += bool(calls["steps"] or preview is not None)  # The first step has the first preview.
        if calls["steps"] in (COUNTED_STEPS.start, COUNTED_STEPS.stop):
            torch.cuda.synchronize()
            profiler.start() if calls["steps"] == COUNTED_STEPS.start else profiler.stop()

    calls = Counter[str]()
    fit(views, backend, progress=on_progress)
    path = camera_path(scene, "orbit", FRAME_COUNT, Framing(832, 480))
    frames = profile_call(lambda: stack_frames(Renderer(Splatter(scene, backend)), path, ("holes", "depth")))
    for label, totals, count in (
        ("step", summarize_events(profiler), len(COUNTED_STEPS)),
        ("frame", frames, FRAME_COUNT),
    ):
        print(f"each {label}:", ", ".join(f"{value / count:.1f} {name}" for name, value in totals.items()))


def compare_with_gsplat(scene: Scene, backend: Backend, scale: float) -> None:
    """Time colour and depth of two views, forward and backward. gsplat's time excludes parameter activation."""
    from gsplat import rasterization

    gaussians = scene.gaussians.to(backend.device)
    cameras = Splatter(scene, backend).input_cameras[[3, 11]].scale_resolution(scale)
    raw = torch.cat([field.reshape(len(field), -1) for field in compute_raw_fields(gaussians).values()], 1)
    raw, colours = raw.T.contiguous().requires_grad_(), backend.compute_colours(gaussians, cameras.centres)[0].T
    fields = gaussians.means, gaussians.quaternions, gaussians.scales, gaussians.opacities, colours
    leaves, projections = [field.contiguous().requires_grad_() for field in fields], cameras.projections
    gradient = torch.randn(2, 5, *cameras.size[::-1], device=backend.device)
    gradients = [part.movedim(1, -1).contiguous() for part in gradient.split([4, 1], 1)]

    def run_splatent(active_backend: Backend = backend) -> Tensor:
        planes = active_backend.render_raw(raw, projections, cameras.size, None)
        torch.autograd.grad(planes, raw, gradient)
        return planes.detach()[:, :3]

    def run_gsplat() -> Tensor:
        options = {"near_plane": NEAR_PLANE, "packed": False, "render_mode": "RGB+D"}
        planes = rasterization(*leaves, cameras.world_to_camera, cameras.K, *cameras.size, **options)[:2]
        torch.autograd.grad(planes, leaves, gradients)
        return planes[0].detach()[..., :3].movedim(-1, 1)

    agreement_psnr = compute_psnr(run_splatent().clamp(0, 1), run_gsplat().clamp(0, 1))
    with backend.open_fit_context() as fit_backend:
        runner = fit_backend.create_step_runner(lambda *_: None)
        replay_seconds = measure_seconds(
            lambda: runner.run_step(lambda _: run_splatent(fit_backend), {}, None, None), 50
        )
    splatent_ms, gsplat_ms = (1e3 * measure_seconds(function, 50) for function in (run_splatent, run_gsplat))
    splatent_kernel_ms, gsplat_kernel_ms = (
        profile_call(function)["microseconds"] / 1e3 for function in (run_splatent, run_gsplat)
    )
    print(
        f"{len(gaussians):,} Gaussians at {cameras.size}, ms: replayed {1e3 * replay_seconds:.2f}, "
        f"eager {splatent_ms:.2f} against {gsplat_ms:.2f}, "
        f"kernels {splatent_kernel_ms:.2f} against {gsplat_kernel_ms:.2f}. Images agree to {agreement_psnr:.0f} dB"
    )


def main(captures: list[Path], seed_count: int) -> None:
    backend = choose_backend("cuda", "cuda")
    print(describe_backend(backend))
    for capture in captures:
        print(capture.name)
        views, test_views = load_views(capture / "dense"), load_views(capture / "test")
        scene = report_fit(views, test_views, backend, seed_count)
        report_paths(scene, backend)
    # The profiler slows every later launch, so the profiled measurements run last.
    if not get_unavailable_reason("gsplat", backend.device):
        for config in PRESETS["balanced"], LARGE_CONFIG:
            fitted = fit(views, backend, config)
            for scale in 0.5, 1:
                compare_with_gsplat(fitted, backend, scale)
    report_launches(views, scene, backend)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("captures", type=Path, nargs="+", help="directories that hold dense/ and test/")
    parser.add_argument("--seeds", type=int, default=5, help="the number of timed fits")
    arguments = parser.parse_args()
    main(arguments.captures, arguments.seeds)

"""The fitting pipeline: initialization, optimization, per-view corrections and latent features."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..corrections import Corrections
from ..errors import SplatentError
from ..ops.memory import FIT_MEMORY_SETTINGS, wrap_oom_errors
from ..progress import Progress, ignore_progress, map_progress_range, split_progress, weight_progress
from ..raster.reference.backend import Backend
from ..scene import Scene
from ..views import Views, redact_views
from .budget import scale_config, select_fitted_views
from .costs import estimate_stage_costs, estimate_step_costs, estimate_stereo_cost
from .depth_priors import DepthPriors
from .initialization import initialize_dense, initialize_sparse
from .latents import fit_latent_features
from .paper import PaperOptimizer
from .pose_exposure import PoseExposureOptimizer
from .presets import DEFAULT_PRESET, PRESETS, FitConfig, PaperFitConfig, SurfaceFitConfig
from .surface import SurfaceOptimizer
from .transients import mask_transients
from .unfitted_views import add_unfitted_views

_CPU = torch.device("cpu")
_MIN_POINTS_PER_VIEW = 1_000
"""The feed-forward preset needs this many points per view. With fewer, its Gaussians leave gaps."""


def fit(
    views: Views,
    backend: Backend,
    preset: str | FitConfig = DEFAULT_PRESET,
    seed: int = 0,
    progress: Progress = ignore_progress,
    depth_priors: DepthPriors | None = None,
    keep_moving: bool = False,
) -> Scene:
    """Fit Gaussians to at least two posed views. `preset` is a key of `PRESETS`, or a configuration.

    If the views are VAE-encoded, the scene also has latent features. `depth_priors` come from a monocular depth model,
    and guide the surface presets on textureless surfaces. Those presets also mask moving objects and overlays in
    the photos, unless `keep_moving` is set.
    """
    require_fittable(views)
    views = redact_views(views)
    if isinstance(preset, str) and preset not in PRESETS:
        raise SplatentError(f"Unknown preset {preset!r}. Expected one of: {', '.join(PRESETS)}.")
    config = PRESETS[preset] if isinstance(preset, str) else preset
    with enable_seeded_optimization(seed):
        if isinstance(config, PaperFitConfig):
            scene = _fit_paper(views, backend, config, map_progress_range(progress, 0, 0.98))
            return add_unfitted_views(
                scene, views, [*range(len(views))], backend, map_progress_range(progress, 0.98, 1)
            )
        fitted_indices = select_fitted_views(views, config)
        fitted_views = views.merge_extra_views().select_views(fitted_indices)
        config = scale_config(config, fitted_views.cameras)
        stages = split_progress(progress, *estimate_stage_costs(views, fitted_views.cameras, config, keep_moving))
        surface_progress, unfitted_progress, transient_progress, latent_progress = stages
        scene = _fit_surface(fitted_views, backend, config, surface_progress, depth_priors)
        scene = add_unfitted_views(scene, views, fitted_indices, backend, unfitted_progress)
        if config.steps and not keep_moving:
            scene = mask_transients(scene, backend, transient_progress)
        scene = fit_latent_features(scene, backend, latent_progress)
        progress(1, 1)
        return scene


def require_fittable(views: Views, source: str = "this capture") -> None:
    if len(views) < 2:
        raise SplatentError(
            f"A scene needs at least two views, but {source} has only {len(views)}. "
            "For one photo, use the scene of Views from Depth, as the one_photo_move template does."
        )


@contextmanager
def enable_seeded_optimization(seed: int) -> Iterator[None]:
    """Enable gradients and seed the CPU generator. Its state is restored on exit, because other nodes share it."""
    with (
        wrap_oom_errors(FIT_MEMORY_SETTINGS),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng([]),
    ):
        torch.default_generator.manual_seed(seed % 2**64)
        yield


def _fit_surface(
    views: Views, backend: Backend, config: SurfaceFitConfig, progress: Progress, depth_priors: DepthPriors | None
) -> Scene:
    """Optimize Gaussians from a dense initialization. With 0 steps, convert the input points to Gaussians directly."""
    device = backend.device
    stereo_cost, step_costs = estimate_stereo_cost(views.cameras), estimate_step_costs(views.cameras, config)
    stages = split_progress(progress, 0.1 * stereo_cost, 0.9 * stereo_cost, sum(step_costs))
    sparse_progress, dense_progress, step_progress = stages
    space, sparse_cloud = initialize_sparse(views, backend, sparse_progress)
    cameras = space.to_local_cameras(views.cameras).to_device(device)
    if config.steps:
        initialization = initialize_dense(
            views, space, sparse_cloud, config.max_gaussians // 2, backend, dense_progress, depth_priors
        )
        pose_exposure = PoseExposureOptimizer(len(views), device)
        optimizer = SurfaceOptimizer(config, views, cameras, initialization, pose_exposure, backend)
        gaussians = optimizer.run_optimization(
            config.steps, config.views_per_step, weight_progress(step_progress, step_costs)
        )
        corrections = Corrections(*(values.detach().cpu() for values in vars(pose_exposure.corrections).values()))
        return Scene(views, space, gaussians.to(_CPU), optimizer.render_scale, corrections)
    if len(sparse_cloud) < _MIN_POINTS_PER_VIEW * min(len(views), 30):
        raise SplatentError(
            f"The feed-forward preset needs depth maps, but these views have only {len(sparse_cloud):,} points. "
            "Use Views from Depth, or another preset."
        )
    gaussians = sparse_cloud.sample_points(config.max_gaussians).to_gaussians(0.9, cameras.to_device(_CPU))
    gaussians = replace(gaussians, scales=0.7 * gaussians.scales)
    return Scene(
        views,
        space,
        gaussians,
        cameras.compute_downscale_factor(config.pixel_count),
        Corrections.create_identity(len(views)),
    )


def _fit_paper(views: Views, backend: Backend, config: PaperFitConfig, progress: Progress) -> Scene:
    if views.encoding is None:
        raise SplatentError("The paper preset fits latents. Connect Encode Latents first, or pass a VAE to the CLI.")
    space, cloud = initialize_sparse(views, backend, map_progress_range(progress, 0, 0.01))
    scale = 1 / views.encoding.vae.ratio
    cameras = space.to_local_cameras(views.cameras).to_device(backend.device).scale_resolution(scale)
    initial_scene = Scene(views, space, cloud.to_gaussians(0.1), scale, Corrections.create_identity(len(views)))
    optimizer = PaperOptimizer(config, initial_scene, cameras, backend)
    gaussians = optimizer.run_optimization(config.steps, 1, map_progress_range(progress, 0.01, 1))
    return replace(initial_scene, gaussians=gaussians.to(_CPU), latent_features=optimizer.get_latent_features().cpu())

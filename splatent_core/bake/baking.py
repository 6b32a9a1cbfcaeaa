"""The baking pipeline: from a scene to Gaussians that need no photos."""

import math
from dataclasses import replace

import torch

from ..cameras import Cameras
from ..direct.isolation.pipeline import isolate_subject
from ..direct.upright import dilate_gaussians
from ..errors import SplatentError
from ..fit.fitting import enable_seeded_optimization
from ..gaussians import Gaussians
from ..ops.memory import wrap_oom_errors
from ..progress import Progress, ignore_progress, split_progress, weight_progress
from ..raster.reference.backend import Backend
from ..scene import Scene
from ..splat import Splatter
from .optimizer import BakeOptimizer
from .presets import DEFAULT_QUALITY, MAX_GAUSSIAN_COUNT, MAX_SH_DEGREE, MIN_GAUSSIAN_COUNT, QUALITIES, BakeConfig
from .synthetic_views import add_synthetic_views, count_synthetic_views
from .targets import BakeTargets

_ISOLATION_STEP_COST = 300
"""Isolating a subject takes about as long as this many steps."""


def bake_splat(
    scene: Scene,
    backend: Backend,
    quality: str | BakeConfig = DEFAULT_QUALITY,
    max_gaussians: int = 0,
    sh_degree: int = MAX_SH_DEGREE,
    progress: Progress = ignore_progress,
) -> Gaussians:
    """Continue the scene's fit at the photos' full size, and return Gaussians in its local space, on the CPU.

    `quality` is a key of `QUALITIES`, or a configuration. `max_gaussians` replaces its limit, unless it is 0. If the
    scene has a subject, only the subject is baked.
    """
    _check_arguments(scene, quality, max_gaussians, sh_degree)
    config = QUALITIES[quality] if isinstance(quality, str) else quality
    isolation_cost = 0 if scene.subject is None or scene.is_subject_alone else _ISOLATION_STEP_COST
    isolation_progress, progress = split_progress(progress, isolation_cost, config.steps)
    scene = isolate_subject(scene, backend, isolation_progress).merge_extra_views()
    config = config.scale_to_views(scene.views)
    config = replace(config, max_gaussians=max_gaussians or max(config.max_gaussians, len(scene.gaussians)))
    sh_degree = min(sh_degree, math.isqrt(len(scene.views)) - 1)  # V photos determine at most V coefficients.
    synthetic_count = count_synthetic_views(len(scene.views), config.steps)
    synthesis_progress, progress = split_progress(progress, synthetic_count, config.steps)  # A frame costs a step.
    with enable_seeded_optimization(0), wrap_oom_errors(BakeOptimizer.memory_settings):
        training_scene = add_synthetic_views(scene, synthetic_count, backend, synthesis_progress)
        targets = BakeTargets(Splatter(training_scene, backend))
        gaussians = _sample_gaussians(dilate_gaussians(scene), targets.cameras, config.max_gaussians)
        optimizer = BakeOptimizer(config, scene, gaussians, sh_degree, targets, backend)
        gaussians = optimizer.run_optimization(config.steps, 1, weight_progress(progress, optimizer.step_costs))
        return optimizer.parameters.add_harmonics(gaussians).to(torch.device("cpu"))


def _check_arguments(scene: Scene, quality: str | BakeConfig, max_gaussians: int, sh_degree: int) -> None:
    if isinstance(quality, str) and quality not in QUALITIES:
        raise SplatentError(f"Unknown quality {quality!r}. Expected one of: {', '.join(QUALITIES)}.")
    if max_gaussians and not MIN_GAUSSIAN_COUNT <= max_gaussians <= MAX_GAUSSIAN_COUNT:
        raise SplatentError(
            f"`max_gaussians` is {max_gaussians:,}, but must be from {MIN_GAUSSIAN_COUNT:,} to {MAX_GAUSSIAN_COUNT:,}, "
            "or 0 to follow `quality`."
        )
    if not 0 <= sh_degree <= MAX_SH_DEGREE:
        raise SplatentError(f"`sh_degree` is {sh_degree}, but must be from 0 to {MAX_SH_DEGREE}.")
    if not scene.has_photos:
        raise SplatentError(
            "This scene is an imported splat with no photos to bake from. Connect `views` to Scene from Splat, "
            "or export it as it is with Scene to Splat."
        )
    if len(scene.views.merge_extra_views()) < 2:  # One photo would not constrain the Gaussians that it cannot see.
        raise SplatentError("A bake needs at least two photos. Export a scene of one photo with Scene to Splat.")


def _sample_gaussians(gaussians: Gaussians, cameras: Cameras, max_count: int) -> Gaussians:
    """Return at most `max_count` Gaussians in their order, drawn by opacity and apparent size, and enlarged."""
    if len(gaussians) <= max_count:
        return gaussians
    distances = cameras.to_device(gaussians.means.device).compute_min_distances(gaussians.means)
    weights = gaussians.opacities * gaussians.scales.amax(1) / (distances + 1e-6) + 1e-12
    samples = gaussians[torch.multinomial(weights, max_count).sort().values]
    return replace(samples, scales=samples.scales * (len(gaussians) / max_count) ** 0.25)

"""The expected cost of each part of a surface fit, in seconds on one core. Only their ratios matter, for progress."""

from ..cameras import Cameras
from ..views import Views
from .presets import SurfaceFitConfig

_GAUSSIAN_COST, _PIXEL_COST = 1.65e-7, 2e-7
"""Per view of a step."""
_STEREO_COST, _CORRECTION_COST, _TRANSIENT_COST, _LATENT_COST = 0.1, 0.02, 0.025, 0.1
"""Per view."""


def estimate_stereo_cost(cameras: Cameras) -> float:
    return _STEREO_COST * len(cameras)


def estimate_step_costs(cameras: Cameras, config: SurfaceFitConfig) -> list[float]:
    """One value per step. The fine steps, which come last, cost about twice as much as the others."""
    coarse_cost, fine_cost = (
        config.views_per_step
        * (_GAUSSIAN_COST * config.max_gaussians + _PIXEL_COST * min(count, cameras.max_pixel_count))
        for count in (config.pixel_count, config.final_pixel_count)
    )
    return [fine_cost if step >= config.steps - config.fine_steps else coarse_cost for step in range(config.steps)]


def estimate_stage_costs(
    views: Views, fitted_cameras: Cameras, config: SurfaceFitConfig, keep_moving: bool
) -> list[float]:
    """Of the optimization, the unfitted views' corrections, masking moving objects, and the latent features."""
    view_count = len(views) + len(views.extra_views or ())
    return [
        estimate_stereo_cost(fitted_cameras) + sum(estimate_step_costs(fitted_cameras, config)),
        _CORRECTION_COST * (view_count - len(fitted_cameras)),
        0 if keep_moving else _TRANSIENT_COST * view_count,
        0 if views.encoding is None else _LATENT_COST * len(views),
    ]

"""The budget of a surface fit: which views it uses, and how many steps and Gaussians."""

from dataclasses import replace

from ..cameras import Cameras, sample_diverse_views
from ..views import Views
from .presets import SurfaceFitConfig
from .visibility import count_views_for_area

_MAX_TARGET_PIXEL_COUNT = 80_000_000
"""The limit on the fitted views' pixels at the final resolution. Their targets take about 44 bytes each."""


def select_fitted_views(views: Views, config: SurfaceFitConfig) -> list[int]:
    """Return sorted indices into `views.merge_extra_views()`.

    An orbit of one subject needs at most `config.base_view_count` views, and none of its extra views. A walk through
    several rooms needs more, in proportion to its area, so that neighbouring views still overlap.
    """
    cameras = views.merge_extra_views().cameras
    max_count = _MAX_TARGET_PIXEL_COUNT // min(cameras.max_pixel_count, config.final_pixel_count)
    base_indices = sample_diverse_views(views.cameras, min(config.base_view_count, max_count))
    if len(base_indices) == len(cameras):
        return base_indices
    count = min(count_views_for_area(views.points, cameras, config.views_per_area), max_count)
    return sample_diverse_views(cameras, count) if count > len(base_indices) else base_indices


def scale_config(config: SurfaceFitConfig, cameras: Cameras) -> SurfaceFitConfig:
    """Scale `config` to the fitted views. It allows no more Gaussians than they have pixels, as more only overfit."""
    config = config.scale_to_view_count(len(cameras))
    return replace(config, max_gaussians=min(config.max_gaussians, len(cameras) * cameras.max_pixel_count))

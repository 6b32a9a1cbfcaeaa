"""Bake configurations and their named qualities."""

from dataclasses import dataclass, replace

from ..fit.visibility import count_views_for_area
from ..views import Views

MAX_SH_DEGREE = 3
MIN_GAUSSIAN_COUNT, MAX_GAUSSIAN_COUNT = 1_000, 10_000_000
"""The range of a user's limit on the number of Gaussians."""
_REFERENCE_PIXEL_COUNT, _REFERENCE_VIEW_COUNT, _VIEWS_PER_AREA = 600_000, 20, 10
"""The qualities are stated for 960 px photos all round one subject, which cover two photos' footprints.
An area counts only if it has `_VIEWS_PER_AREA` photos for each footprint."""
_MAX_GAUSSIANS_PER_PIXEL = 0.25
"""Per pixel of all photos. More Gaussians only overfit."""


@dataclass(frozen=True)
class BakeConfig:
    steps: int
    """Each step trains on one photo."""
    max_gaussians: int

    def scale_to_views(self, views: Views) -> "BakeConfig":
        """Scale both counts with the square root of the captured area, and the Gaussians with the photos' side."""
        cameras = views.cameras
        view_count = min(count_views_for_area(views.points, cameras, _VIEWS_PER_AREA), len(cameras))
        area_factor = (max(view_count, _VIEWS_PER_AREA) / _REFERENCE_VIEW_COUNT) ** 0.5
        count = self.max_gaussians * area_factor * (cameras.max_pixel_count / _REFERENCE_PIXEL_COUNT) ** 0.5
        count = min(count, _MAX_GAUSSIANS_PER_PIXEL * len(cameras) * cameras.max_pixel_count, MAX_GAUSSIAN_COUNT)
        return replace(self, steps=round(self.steps * area_factor), max_gaussians=round(count))


QUALITIES = {
    "draft": BakeConfig(steps=350, max_gaussians=300_000),
    "standard": BakeConfig(steps=1_000, max_gaussians=600_000),
    "high": BakeConfig(steps=3_000, max_gaussians=1_200_000),
}
DEFAULT_QUALITY = "standard"

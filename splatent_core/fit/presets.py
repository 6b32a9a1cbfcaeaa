"""Fit configurations and their named presets."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SurfaceFitConfig:
    """A short, low-resolution fit for geometry. With 0 `steps`, the input points become Gaussians directly."""

    steps: int
    max_gaussians: int
    """The Gaussian count that densification grows towards."""
    pixel_count: int = 37_000
    """The number of pixels that each view is downsampled to during the fit."""
    fine_steps: int = 0
    """The number of final steps that use four times `pixel_count`."""
    views_per_step: int = 2
    learning_rate_scale: float = 1.0
    """Multiplies the learning rates of the Gaussians."""
    flatten_at: tuple[float, ...] = (0.3, 0.55, 0.8)
    """The fractions of `steps` after which Gaussians are flattened onto the rendered surface."""
    base_view_count: int = 500
    """Up to this many views are always fitted. Views that are not fitted serve only as references for refinement."""
    views_per_area: float = 24
    """More views are fitted if the capture needs them for this many views per view's footprint of scene area."""

    @property
    def final_pixel_count(self) -> int:
        return self.pixel_count * (4 if self.fine_steps else 1)

    def scale_to_view_count(self, view_count: int) -> "SurfaceFitConfig":
        """Scale the step and Gaussian counts, which are tuned for 15 to 30 views.

        Fewer views would be overfitted, and more views usually cover a larger scene.
        """
        factor = max(view_count, 5) / 15 if view_count < 15 else max(view_count / 30, 1) ** 0.5
        steps, fine_steps, max_gaussians = (
            round(factor * value) for value in (self.steps, self.fine_steps, self.max_gaussians)
        )
        return replace(self, steps=steps, fine_steps=fine_steps, max_gaussians=max_gaussians)


@dataclass(frozen=True)
class PaperFitConfig:
    """The 3DGS schedule of the paper's stage 1. All values are in steps."""

    steps: int = 10_000
    steps_per_sh_degree: int = 1_000
    densify_from: int = 500
    densify_every: int = 100
    reset_opacity_every: int = 3_000


FitConfig = SurfaceFitConfig | PaperFitConfig

PRESETS: dict[str, FitConfig] = {
    "fast": SurfaceFitConfig(
        steps=330,
        max_gaussians=90_000,
        pixel_count=32_000,
        fine_steps=100,
        learning_rate_scale=1.6,
        base_view_count=48,
        views_per_area=12,
    ),
    "balanced": SurfaceFitConfig(steps=600, max_gaussians=100_000, fine_steps=200, base_view_count=80),
    "best": SurfaceFitConfig(
        steps=2000,
        max_gaussians=400_000,
        pixel_count=150_000,
        fine_steps=800,
        learning_rate_scale=0.7,
        views_per_area=30,
    ),
    "paper": PaperFitConfig(),
    "feed-forward": SurfaceFitConfig(steps=0, max_gaussians=400_000),
}
DEFAULT_PRESET = "balanced"
DEFAULT_EXTEND_STEPS = 120
"""The default number of steps when a fit continues with more views."""

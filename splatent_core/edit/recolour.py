"""Solves for the colours of Gaussians whose geometry is fixed."""

from dataclasses import replace

from torch import Tensor

from ..fit.fitting import enable_seeded_optimization
from ..fit.latents import solve_features
from ..gaussians import SH_C0
from ..progress import Progress
from ..raster.reference.backend import Backend
from ..scene import Scene
from ..splat import Splatter


def get_fit_images(scene: Scene) -> list[Tensor]:
    """Return the (3, h, w) photos at the fit's resolution, divided by their exposure gains."""
    gains = scene.corrections.compute_gains(scene.gaussians.means.device)
    return [scene.views.get_image(index, gain.device, scene.render_scale) / gain for index, gain in enumerate(gains)]


def shift_colours(scene: Scene, changes: list[Tensor], backend: Backend, progress: Progress) -> Scene:
    """Adjust the degree-0 SH coefficients so that each view's render changes by its (3, h, w) entry of `changes`."""
    cameras = Splatter(scene, backend).input_cameras.scale_resolution(scene.render_scale)
    with enable_seeded_optimization(0):
        shifts = solve_features(
            scene.gaussians.to(backend.device), cameras, changes, 1, backend, progress, iteration_count=1
        )
    colour_sh = scene.gaussians.colour_sh.clone()
    colour_sh[:, 0] += shifts.cpu() / SH_C0
    return replace(scene, gaussians=replace(scene.gaussians, colour_sh=colour_sh))

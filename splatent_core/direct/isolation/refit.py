"""Fits the subject's Gaussians alone, against its mattes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.spatial import KDTree

from ...cameras import Cameras, sample_diverse_views
from ...corrections import Corrections
from ...fit.fitting import enable_seeded_optimization
from ...fit.initialization import Initialization
from ...fit.pose_exposure import FixedCorrections
from ...fit.presets import SurfaceFitConfig
from ...fit.surface import SurfaceOptimizer
from ...gaussians import Gaussians
from ...ops.images import to_uint8
from ...progress import Progress
from ...raster.reference.backend import Backend
from ...views import Views
from .window import Window

_VIEW_COUNT, _PIXEL_COUNT, _STEP_COUNT = 48, 50_000, 160
_LEARNING_RATE_SCALE, _GROWTH_FACTOR = 0.5, 1.2


def add_surface_discs(gaussians: Gaussians, discs: Gaussians) -> Gaussians:
    """Return `gaussians` with `discs`, each of which takes the mean colour of its nearest Gaussians."""
    indices = KDTree(gaussians.means.numpy()).query(discs.means.numpy(), [*range(1, min(len(gaussians), 6) + 1)])[1]
    indices = torch.from_numpy(indices)
    weights = gaussians.opacities[indices, None, None] + 1e-6
    return gaussians + replace(discs, colour_sh=(gaussians.colour_sh[indices, :1] * weights).sum(1) / weights.sum(1))


def refit_gaussians(
    gaussians: Gaussians, views: Views, windows: Sequence[Window], backend: Backend, progress: Progress
) -> tuple[Gaussians, float]:
    """Fit to the `windows` of cut-out `views`. Return the Gaussians, and the resolution relative to the photos'."""
    cameras = Cameras.concatenate([window.camera for window in windows])
    indices = sample_diverse_views(cameras, _VIEW_COUNT)
    width, height = torch.tensor(cameras.sizes).float().median(0).values.tolist()
    scale = min(math.sqrt(_PIXEL_COUNT / (width * height)), 1)
    size = round(scale * width), round(scale * height)  # With one size, any views can share a batch.
    photos, mattes = (
        tuple(to_uint8(windows[index].read_image(images[index], size)) for index in indices)
        for images in (views.photos, views.mattes or ())
    )
    cameras = cameras[indices].resize_to([size] * len(indices))
    views = Views(cameras, photos, views.points[:0], views.point_colours[:0], mattes=mattes)
    config = SurfaceFitConfig(
        _STEP_COUNT,
        round(_GROWTH_FACTOR * len(gaussians)),
        math.prod(size),
        learning_rate_scale=_LEARNING_RATE_SCALE,
        flatten_at=(),
    )
    with enable_seeded_optimization(0):
        corrections = FixedCorrections(Corrections.create_identity(len(views)), backend.device)
        initialization = Initialization(gaussians, {}, torch.zeros(len(views)))
        optimizer = SurfaceOptimizer(
            config, views, cameras.to_device(backend.device), initialization, corrections, backend
        )
        gaussians = optimizer.run_optimization(config.steps, config.views_per_step, progress)
    return gaussians.to(torch.device("cpu")), scale

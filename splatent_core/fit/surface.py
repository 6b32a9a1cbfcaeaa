"""The surface fit: a short, low-resolution optimization for depth that is accurate enough to warp photos by."""

from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from ..cameras import Cameras, Size
from ..corrections import apply_pose_offsets
from ..raster.reference.backend import Backend
from ..raster.reference.raw import compute_raw_fields
from ..views import Views
from .flattening import flatten_gaussians
from .initialization import Initialization
from .loop import Batch, Event, GaussianOptimizer
from .parameters import GaussianParameters, get_default_learning_rates
from .pose_exposure import FixedCorrections, PoseExposureOptimizer
from .presets import SurfaceFitConfig
from .targets import SurfaceTargets

_LEARNING_RATES = {name: 3.4 * rate for name, rate in get_default_learning_rates(extent=3).items()}
_POSE_LEARNING_RATE = 2e-4
_DENSIFY_ROUND_COUNT = 10
_DENSIFY_UNTIL, _FREEZE_POSES_AT = 0.7, 0.35
"""Fractions of the step count."""
_BACKGROUND_COUNT = 601
MAX_ANGULAR_SCALE = 0.2
"""The limit on a Gaussian's scale over its distance to the nearest camera. The affine projection of a larger one
fogs a whole frame when it lies beside the camera, at a depth near 0."""


class SurfaceOptimizer(GaussianOptimizer):
    """Optimizes view-independent Gaussians with per-view poses and exposures. `cameras` are in the local space."""

    def __init__(
        self,
        config: SurfaceFitConfig,
        views: Views,
        cameras: Cameras,
        initialization: Initialization,
        pose_exposure: PoseExposureOptimizer | FixedCorrections,
        backend: Backend,
    ) -> None:
        self._config, self._views, self._initialization, self._full_cameras = config, views, initialization, cameras
        learning_rates = {name: config.learning_rate_scale * rate for name, rate in _LEARNING_RATES.items()}
        super().__init__(
            GaussianParameters(compute_raw_fields(initialization.gaussians), learning_rates, backend.device),
            cameras,
            backend,
        )
        self._clearance_radii = initialization.clearance_radii.to(backend.device)
        # A random background per step penalizes accumulated alpha below 1.
        self._backgrounds = torch.rand(_BACKGROUND_COUNT, config.views_per_step, 3).to(backend.device)
        self.pose_exposure, self.render_scale = pose_exposure, self._get_render_scale(1)

    def _get_render_scale(self, step: int) -> float:
        config = self._config
        is_fine = step > config.steps - config.fine_steps
        return self._full_cameras.compute_downscale_factor(config.final_pixel_count if is_fine else config.pixel_count)

    @property
    def replay_key(self) -> Hashable:
        return super().replay_key, self.render_scale, self.pose_exposure.is_optimizing_poses

    @property
    def state_tensors(self) -> list[Tensor]:
        return super().state_tensors + self.pose_exposure.state_tensors

    def update_schedules(self, step: int) -> None:
        config = self._config
        if step == 1 or self._get_render_scale(step) != self.render_scale:
            self.render_scale = self._get_render_scale(step)
            self.cameras = self._full_cameras.scale_resolution(self.render_scale)
            self._targets = SurfaceTargets(self._views, self.cameras, self._initialization.disparity_maps, self.backend)
        self.is_densifying = step <= _DENSIFY_UNTIL * config.steps
        self.pose_exposure.set_learning_rate(_POSE_LEARNING_RATE * 0.1 ** (step / config.steps))
        self.parameters.set_learning_rate(
            "means", config.learning_rate_scale * _LEARNING_RATES["means"] * 0.03 ** ((step - 1) / config.steps)
        )

    def fetch_batch(self, step: int, indices: list[int]) -> Batch:
        return {"backgrounds": self._backgrounds[(step - 1) % _BACKGROUND_COUNT, : len(indices)]}

    def compute_loss(self, backend: Backend, size: Size, batch: Batch) -> Tensor:
        pose_exposure, indices = self.pose_exposure, batch["indices"]
        projections, targets = self._targets.create_batch(
            backend, size, indices, pose_exposure.offsets, pose_exposure.gains, batch["backgrounds"]
        )
        statistics = self.densifier.statistics if self.is_densifying else None
        planes = backend.render_raw(self.parameters.values, projections, size, statistics)
        loss, exposure_sums = backend.compute_surface_loss(planes, targets)
        if not self._views.has_transparent_background:  # A gain would tint the white background.
            pose_exposure.match_exposure(indices, exposure_sums)
        return loss

    def update_parameters(self, backend: Backend) -> None:
        super().update_parameters(backend)
        self.pose_exposure.step_poses(backend)

    def render_preview(self, backend: Backend) -> Tensor:
        camera = self.cameras[0]
        return backend.render_raw(self.parameters.values, camera.projections, camera.size, None)[0, :3].clone()

    def get_events(self, step: int) -> list[Event]:
        config, events = self._config, list[Event]()
        if step == round(_FREEZE_POSES_AT * config.steps):
            events.append(partial(self.pose_exposure.freeze_accurate_poses, self._full_cameras))
        if step in (round(fraction * config.steps) for fraction in config.flatten_at):
            events.append(self._flatten_gaussians)
        interval = max(round(config.steps * _DENSIFY_UNTIL / _DENSIFY_ROUND_COUNT), 1)
        if step > interval * _DENSIFY_ROUND_COUNT:
            if step in (config.steps - interval, config.steps):
                events.append(self._clear_cameras)
        elif step % interval == 0:
            events.append(partial(self._densify_gaussians, _DENSIFY_ROUND_COUNT - step // interval + 1))
        return events

    def _densify_gaussians(self, remaining_rounds: int) -> None:
        """Prune, then grow by the constant factor that reaches `max_gaussians` in `remaining_rounds`."""
        densifier = self.densifier
        densifier.prune_gaussians(densifier.find_low_opacity(0.02))
        self._clear_cameras()
        grow_mask = densifier.select_for_growth(densifier.mean_grad2d, self._config.max_gaussians, remaining_rounds)
        densifier.clone_and_split(grow_mask, split_scale_threshold=0.004)
        densifier.reset_statistics()

    def _flatten_gaussians(self) -> None:
        parameters, cameras = self.parameters, apply_pose_offsets(self._full_cameras, self.pose_exposure.offsets)
        scales, quaternions = flatten_gaussians(parameters.unpack_gaussians()[0], cameras, self.backend)
        parameters["scales"].copy_(scales.log().T)
        parameters["quats"].copy_(quaternions.T)
        parameters.reset_moments("quats")

    def _clear_cameras(self) -> None:
        """Limit each Gaussian's scale by its distance to the cameras, and prune those within a clearance radius.

        Those floaters overfit the one photo that sees them, and blur nearby views.
        """
        cameras, means = apply_pose_offsets(self.cameras, self.pose_exposure.offsets), self.parameters["means"].T
        self.parameters["scales"].clamp_(max=(MAX_ANGULAR_SCALE * cameras.compute_min_distances(means)).log())
        self.densifier.prune_gaussians(cameras.compute_min_distances(means, self._clearance_radii) < 0)

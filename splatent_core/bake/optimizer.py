"""The optimization of a bake: Gaussians are split where the photos show more detail, and then refined."""

from functools import partial

import torch
from torch import Tensor

from ..cameras import Size
from ..fit.loop import Batch, Event, GaussianOptimizer
from ..gaussians import Gaussians
from ..ops.images import resize_images
from ..raster.reference.backend import Backend
from ..raster.reference.losses import apply_mattes
from ..scene import Scene
from .parameters import BakeParameters
from .presets import BakeConfig
from .targets import BakeTargets

_LEARNING_RATES = {"means": 5e-4, "scales": 0.025, "quats": 8e-3, "opacities": 0.05, "colour": 0.02}
_FINAL_MEANS_RATE_RATIO, _FINAL_RATE_RATIO = 0.05, 0.3
"""The means' learning rate decays over all steps, and the others' over the steps after the last split."""
_SPLIT_ROUND_COUNT, _SPLIT_UNTIL = 6, 0.35
"""The number of rounds in which Gaussians are split, and the fraction of the steps that they take."""
_PHOTO_WEIGHT = 5
"""How many times as often a photo is trained on as a synthetic view."""
_MIN_OPACITY = 0.02
_MAX_SIZE_WEIGHT = 25
"""A large Gaussian is split first, up to this value of `BakeParameters.splittable_sizes`."""
_SPLITTING_STEP_COST = 0.6
"""The time of a step before the last split, relative to a later step."""


class BakeOptimizer(GaussianOptimizer):
    """Trains on one photo per step. Until the last split, photos have a size between the fit's and their own."""

    parameters: BakeParameters
    memory_settings = "`max_gaussians`, `quality` or `max_side`"

    def __init__(
        self,
        config: BakeConfig,
        scene: Scene,
        gaussians: Gaussians,
        sh_degree: int,
        targets: BakeTargets,
        backend: Backend,
    ) -> None:
        """`gaussians` are the initial ones, in the local space of `scene`, whose photos come first in `targets`."""
        parameters = BakeParameters(gaussians, sh_degree, targets.cameras, _LEARNING_RATES)
        super().__init__(parameters, targets.cameras, backend)
        self._config, self._scene, self._targets = config, scene, targets
        self.view_indices += (_PHOTO_WEIGHT - 1) * list(range(len(scene.views)))
        self._split_interval = max(round(config.steps * _SPLIT_UNTIL / _SPLIT_ROUND_COUNT), 1)
        self._last_split_step = self._split_interval * _SPLIT_ROUND_COUNT
        self._coarse_cameras = targets.cameras.scale_resolution(scene.render_scale**0.5)
        # A random background per step penalizes accumulated alpha below 1, which a viewer would show as a hole.
        self._backgrounds = torch.rand(config.steps, 1, 3, 1, 1).to(backend.device)
        self._centre = targets.cameras.centres[:1].clone()
        """The camera centre of the current step."""

    @property
    def step_costs(self) -> list[float]:
        """The relative time of each step."""
        return [_SPLITTING_STEP_COST if step < self._last_split_step else 1 for step in range(self._config.steps)]

    def update_schedules(self, step: int) -> None:
        self.is_densifying = step <= self._last_split_step
        self.cameras = self._coarse_cameras if self.is_densifying else self._targets.cameras
        step_count = self._config.steps
        refined_fraction = max(step - self._last_split_step, 0) / max(step_count - self._last_split_step, 1)
        for name, rate in _LEARNING_RATES.items():
            ratio = _FINAL_RATE_RATIO**refined_fraction
            if name == "means":
                ratio = _FINAL_MEANS_RATE_RATIO ** (step / step_count)
            self.parameters.set_learning_rate(name, rate * ratio)

    def fetch_batch(self, step: int, indices: list[int]) -> Batch:
        return self._targets.fetch_batch(indices) | {"backgrounds": self._backgrounds[step - 1]}

    def compute_loss(self, backend: Backend, size: Size, batch: Batch) -> Tensor:
        camera, backgrounds = self.cameras.select_on_device(batch["indices"], size), batch["backgrounds"]
        values = self.parameters.compute_view_values(backend, self._centre.copy_(camera.centres))
        statistics = self.densifier.statistics if self.is_densifying else None
        colour, _, alpha = backend.render_raw(values, camera.projections, size, statistics).split([3, 1, 1], 1)
        colour = torch.addcmul(colour, 1 - alpha, backgrounds)
        photos = resize_images(batch["photos"] * (255 * batch["gains"]).reciprocal(), size)
        if "mattes" in batch:
            photos = apply_mattes(photos, resize_images(batch["mattes"] / 255, size), backgrounds, colour)
        return backend.compute_photometric_loss(colour, photos)

    def update_parameters(self, backend: Backend) -> None:
        self.parameters.step_from_view(backend, self._centre)

    def render_preview(self, backend: Backend) -> Tensor:
        camera = self._coarse_cameras[0]
        values = self.parameters.compute_view_values(backend, camera.centres)
        planes = backend.render_raw(values, camera.projections, camera.size, None)[0]
        return planes[:3] + (1 - planes[4:])

    def get_events(self, step: int) -> list[Event]:
        if step == self._config.steps:
            return [self._prune_gaussians]
        if step % self._split_interval or step > self._last_split_step:
            return []
        remaining_rounds = (self._last_split_step - step) // self._split_interval + 1
        return [self._prune_gaussians, partial(self._split_gaussians, remaining_rounds)]

    def _prune_gaussians(self) -> None:
        is_uncropped = self._scene.find_uncropped_points(self.parameters["means"].T)
        self.densifier.prune_gaussians(self.densifier.find_low_opacity(_MIN_OPACITY) | ~is_uncropped)

    def _split_gaussians(self, remaining_rounds: int) -> None:
        """Split the large Gaussians with the largest summed screen-space gradient."""
        scores = self.densifier.statistics[0] * self.parameters.splittable_sizes.clamp(max=_MAX_SIZE_WEIGHT).sqrt()
        split_mask = self.densifier.select_for_growth(scores, self._config.max_gaussians, remaining_rounds)
        self.densifier.split_along_longest_axis(split_mask & (scores > 0))
        self.densifier.reset_statistics()
        self.parameters.update_scale_limits()

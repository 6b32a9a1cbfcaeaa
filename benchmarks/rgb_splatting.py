"""The baseline: standard RGB Gaussian splatting at full resolution, with gsplat's defaults and our kernels."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from splatent_core.cameras import Cameras, Size
from splatent_core.corrections import Corrections
from splatent_core.fit.initialization import initialize_sparse
from splatent_core.fit.loop import Batch, Event, GaussianOptimizer
from splatent_core.fit.parameters import (
    GaussianParameters,
    compute_camera_extent,
    count_higher_sh_coefficients,
    get_default_learning_rates,
)
from splatent_core.gaussians import SH_C0
from splatent_core.ops.tensors import select_rows
from splatent_core.progress import Progress, ignore_progress
from splatent_core.raster.reference.backend import Backend
from splatent_core.raster.reference.raw import COLOUR, compute_raw_fields
from splatent_core.scene import Scene
from splatent_core.views import Views

DEFAULT_STEP_COUNT = 30_000


class _RgbOptimizer(GaussianOptimizer):
    """The schedule scales with `step_count`, except for the intervals of densification and opacity resets."""

    def __init__(
        self, views: Views, parameters: GaussianParameters, cameras: Cameras, backend: Backend, step_count: int
    ) -> None:
        super().__init__(parameters, cameras, backend)
        self._step_count, self._extent = step_count, compute_camera_extent(cameras)
        self._photos = [views.get_image(index, backend.device) for index in range(len(views))]
        self._centre, self._gradient = cameras.centres[:1].clone(), cameras.K.new_empty(0)

    def update_schedules(self, step: int) -> None:
        self.sh_degree, self.is_densifying = min(30 * step // self._step_count, 3), step < self._step_count / 2
        self.parameters.set_learning_rate(
            "means", get_default_learning_rates(self._extent)["means"] * 0.01 ** ((step - 1) / self._step_count)
        )

    def fetch_batch(self, step: int, indices: list[int]) -> Batch:
        return {"photos": select_rows(self._photos, indices)}

    def compute_loss(self, backend: Backend, size: Size, batch: Batch) -> Tensor:
        camera, values = self.cameras.select_on_device(batch["indices"], size), self.parameters.values.detach()
        self._centre.copy_(camera.centres)
        colours = backend.evaluate_sh(self._get_bands(values).permute(2, 0, 1), values[:3].T, self._centre)
        self._raw = torch.cat([values[:COLOUR], colours[0] / SH_C0]).requires_grad_()
        statistics = self.densifier.statistics if self.is_densifying else None
        planes = backend.render_raw(self._raw, camera.projections, size, statistics)
        return backend.compute_photometric_loss(planes[:, :3], batch["photos"])

    def update_parameters(self, backend: Backend) -> None:
        """Backpropagate through the harmonics with the backend's kernel, as a bake does, and then run Adam."""
        values, raw_gradient = self.parameters.values, self._raw.grad
        if self._gradient.shape != values.shape:
            self._gradient = torch.empty_like(values)
        values.grad = self._gradient.zero_()
        values.grad[:COLOUR] = raw_gradient[:COLOUR]
        means, colour_gradients = values.detach()[:3].T, raw_gradient[None, COLOUR:] / SH_C0
        backend.accumulate_sh_adjoint(self._get_bands(values.grad), means, self._centre, colour_gradients)
        super().update_parameters(backend)

    def _get_bands(self, rows: Tensor) -> Tensor:
        return rows[COLOUR:].unflatten(0, (-1, 3))[: (self.sh_degree + 1) ** 2]

    def get_events(self, step: int) -> list[Event]:
        is_due = self._step_count / 60 < step < self._step_count / 2 and step % 100 == 0
        return [partial(self._densify_gaussians, step)] if is_due else []

    def _densify_gaussians(self, step: int) -> None:
        densifier = self.densifier
        densifier.clone_and_split(densifier.mean_grad2d > 2e-4, split_scale_threshold=0.01 * self._extent)
        densifier.prune_gaussians(densifier.find_low_opacity(0.005))
        densifier.reset_statistics()
        if step % 3_000 == 0:
            densifier.reset_opacity(0.01)


def fit_rgb(
    views: Views, backend: Backend, step_count: int = DEFAULT_STEP_COUNT, progress: Progress = ignore_progress
) -> Scene:
    torch.manual_seed(0)
    space, cloud = initialize_sparse(views, backend, ignore_progress)
    cameras = space.to_local_cameras(views.cameras).to_device(backend.device)
    fields = compute_raw_fields(cloud.to_gaussians(0.1)) | {
        "colour_bands": torch.zeros(len(cloud), 3 * count_higher_sh_coefficients(3))
    }
    parameters = GaussianParameters(fields, get_default_learning_rates(compute_camera_extent(cameras)), backend.device)
    optimizer = _RgbOptimizer(views, parameters, cameras, backend, step_count)
    gaussians = optimizer.run_optimization(step_count, 1, progress).to(torch.device("cpu"))
    return Scene(replace(views, encoding=None), space, gaussians, 1.0, Corrections.create_identity(len(views)))

"""Stage 1 of the Splatent paper, reproduced in detail because its refiner was trained on such renders."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..cameras import Cameras, Size
from ..gaussians import SH_C0
from ..ops.images import resize_images
from ..raster.reference.backend import Backend
from ..raster.reference.losses import MATTE_THRESHOLD, apply_mattes
from ..raster.reference.raw import compute_raw_fields, register_statistics_hook
from ..scene import Scene
from .loop import Batch, Event, GaussianOptimizer
from .parameters import (
    GaussianParameters,
    compute_camera_extent,
    concatenate_sh,
    count_higher_sh_coefficients,
    get_default_learning_rates,
)
from .presets import PaperFitConfig

_COLOUR_SH_DEGREE, _LATENT_SH_DEGREE = 3, 2
_LATENT_LEARNING_RATE = 1e-3


class PaperOptimizer(GaussianOptimizer):
    """Optimizes colour and latent spherical harmonics (SH) jointly, rendering at latent resolution."""

    def __init__(self, config: PaperFitConfig, initial_scene: Scene, cameras: Cameras, backend: Backend) -> None:
        """`initial_scene` holds the encoded views and the initial Gaussians."""
        self._config, self._views = config, initial_scene.views
        self._latents = [
            (latent - initial_scene.background_latent).to(backend.device) for latent in initial_scene.encoding.latents
        ]
        self._extent = compute_camera_extent(cameras)
        channels, fields = initial_scene.encoding.vae.channels, compute_raw_fields(initial_scene.gaussians)
        row_counts = (
            3 * count_higher_sh_coefficients(_COLOUR_SH_DEGREE),
            channels,
            channels * count_higher_sh_coefficients(_LATENT_SH_DEGREE),
        )
        for name, row_count in zip(("colour_bands", "latent", "latent_bands"), row_counts, strict=True):
            fields[name] = torch.zeros(len(initial_scene.gaussians), row_count)
        learning_rates = get_default_learning_rates(self._extent) | {
            "latent": _LATENT_LEARNING_RATE,
            "latent_bands": _LATENT_LEARNING_RATE / 20,
        }
        super().__init__(GaussianParameters(fields, learning_rates, backend.device), cameras, backend)

    def get_latent_features(self) -> Tensor:
        """(N, C) features from the degree-0 SH coefficients, which are all that the refiner's input uses."""
        return SH_C0 * self.parameters["latent"].T.contiguous()

    def update_schedules(self, step: int) -> None:
        self.sh_degree = min(step // self._config.steps_per_sh_degree, _COLOUR_SH_DEGREE)
        self.parameters.set_learning_rate(
            "means", get_default_learning_rates(self._extent)["means"] * 0.01 ** ((step - 1) / 30_000)
        )

    def fetch_batch(self, step: int, indices: list[int]) -> Batch:
        (index,), views, device = indices, self._views, self.backend.device
        batch = {"photos": views.get_image(index, device)[None], "latents": self._latents[index][None]}
        if views.mattes:
            # The paper's background is black. For cut-outs, a random one penalizes dark Gaussians in empty space.
            backgrounds = (
                torch.rand(1, 3, 1, 1, generator=torch.Generator().manual_seed(step)) * views.has_transparent_background
            )
            batch |= {"mattes": views.get_matte(index, device)[None], "backgrounds": backgrounds.to(device)}
        return batch

    def compute_loss(self, backend: Backend, size: Size, batch: Batch) -> Tensor:
        (gaussians, extra_fields), photos = self.parameters.unpack_gaussians(self.sh_degree), batch["photos"]
        camera = self.cameras.select_on_device(batch["indices"], size)
        splats = backend.project_gaussians(gaussians, camera)
        register_statistics_hook(splats, self.densifier.statistics)
        self.densifier.update_max_radii(splats)
        colour, alpha = backend.composite(splats, backend.compute_colours(gaussians, camera.centres)).split([3, 1], 1)
        if (mattes := batch.get("mattes")) is not None:
            colour = torch.addcmul(colour, 1 - alpha, batch["backgrounds"])
        colour = resize_images(colour, (photos.shape[3], photos.shape[2]))
        sh = concatenate_sh(
            extra_fields["latent"], extra_fields["latent_bands"], min(self.sh_degree, _LATENT_SH_DEGREE)
        )
        features = backend.evaluate_sh(sh, gaussians.means.detach(), camera.centres)
        latents = backend.composite(replace(splats, gaussians2d=splats.gaussians2d.detach()), features)[:, :-1]
        latent_errors = (latents - batch["latents"]).abs()
        if mattes is not None:
            photos = apply_mattes(photos, mattes, batch["backgrounds"], colour)
            latent_errors = latent_errors * (resize_images(mattes[:, 1:], size) > MATTE_THRESHOLD)
        return backend.compute_photometric_loss(colour, photos) + latent_errors.mean()

    def get_events(self, step: int) -> list[Event]:
        config, events = self._config, list[Event]()
        if step == config.steps:
            return events  # No step remains to optimize what an event would change.
        if step >= config.densify_from and step % config.densify_every == 0:
            events.append(partial(self._densify_gaussians, step))
        if step % config.reset_opacity_every == 0:
            events.append(partial(self.densifier.reset_opacity, 0.01))
        return events

    def _densify_gaussians(self, step: int) -> None:
        densifier = self.densifier
        densifier.clone_and_split(densifier.mean_grad2d >= 2e-4, split_scale_threshold=0.01 * self._extent)
        is_too_large = (densifier.max_radii2d > 20) & (step > self._config.reset_opacity_every)
        densifier.prune_gaussians(densifier.find_low_opacity(0.005) | is_too_large)

"""The trainable state of a bake: Gaussians with spherical harmonics (SH), and limits on their scales and colours."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras
from ..fit.parameters import GaussianParameters
from ..fit.surface import MAX_ANGULAR_SCALE
from ..gaussians import SH_C0, Gaussians
from ..raster.reference.backend import Backend
from ..raster.reference.raw import COLOUR, compute_raw_fields

_MIN_SCALE_PIXELS = 0.55
"""Antialiasing: no Gaussian is thinner than this in the nearest photo, which could not resolve anything finer. Unlike
a screen-space filter, the limit is part of the exported scales, and so holds in every viewer."""
_SH_RATE_RATIO, _MAX_NORMALIZED_GRADIENT = 0.3, 3.0
"""The SH's learning rate relative to the base colour's, and the limit on a gradient over its running RMS."""
_MAX_SH_COEFFICIENT = 1.0
"""Compact splat formats clip the coefficients above degree 0 to this magnitude."""


class BakeParameters(GaussianParameters):
    """Adam trains geometry and base colour. The SH are an offset to that colour, and have no moments of their own.

    They step along the colour's gradient, normalized by the colour's second moment. That reads a quarter of the memory
    that Adam would, and leaves directions that no photo saw smooth.
    """

    def __init__(self, gaussians: Gaussians, sh_degree: int, cameras: Cameras, rates: dict[str, float]) -> None:
        """`cameras` are those of the photos at full size, on the device."""
        device = cameras.K.device
        super().__init__(compute_raw_fields(gaussians), rates, device, betas=(0.9, 0.99))
        sh_rest = gaussians.colour_sh[:, 1:]
        padding = 1, (sh_degree + 1) ** 2 - 1 - sh_rest.shape[1]
        self._bands = F.pad(sh_rest, (0, 0, *padding)).permute(1, 2, 0).contiguous().to(device)
        """(K, 3, N) SH coefficients."""
        self._cameras, self._focal_length = cameras, float(cameras.K[:, 0, 0].cpu().median())
        self.update_scale_limits()

    @property
    def state_tensors(self) -> list[Tensor]:
        return [*super().state_tensors, self._bands]

    @property
    def splittable_sizes(self) -> Tensor:
        """(N,): how far each Gaussian's largest scale exceeds twice the minimum, in multiples of the minimum."""
        return ((self["scales"].amax(0) - self._min_log_scales).exp() - 2).clamp(min=0)

    def update_scale_limits(self) -> None:
        """Derive each Gaussian's scale limits from its present distance to the nearest camera."""
        distances = self._cameras.compute_min_distances(self["means"].T).clamp(min=1e-6)
        self._min_log_scales = (distances * (_MIN_SCALE_PIXELS / self._focal_length)).log()
        self._max_log_scales = (distances * MAX_ANGULAR_SCALE).log()

    def select_gaussians(self, indices: Tensor) -> None:
        super().select_gaussians(indices)
        self._bands = self._bands.flatten(0, 1).index_select(1, indices).unflatten(0, (-1, 3))
        self._min_log_scales, self._max_log_scales = self._min_log_scales[indices], self._max_log_scales[indices]

    def compute_view_values(self, backend: Backend, centre: Tensor) -> Tensor:
        """Return `values` with the colours that are seen from the (1, 3) camera `centre`. Gradients pass through."""
        values = self.values.clone()
        with torch.no_grad():
            offsets = backend.evaluate_sh(self._bands.permute(2, 0, 1), self["means"].T, centre)
            values[COLOUR:].add_(offsets[0], alpha=1 / SH_C0)
        return values

    @torch.no_grad()
    def step_from_view(self, backend: Backend, centre: Tensor) -> None:
        """Update all parameters, after a backward pass through `compute_view_values` for the same `centre`."""
        assert self.values.grad is not None
        colour_gradients = self.values.grad[COLOUR:]
        self.step(backend)
        steps = (self.moments[1, COLOUR:] + 1e-30).rsqrt_().mul_(colour_gradients)
        steps.clamp_(-_MAX_NORMALIZED_GRADIENT, _MAX_NORMALIZED_GRADIENT)
        steps.mul_(-_SH_RATE_RATIO * self.learning_rates[COLOUR:])
        backend.accumulate_sh_adjoint(self._bands, self["means"].T, centre, steps[None])
        self["scales"].clamp_(self._min_log_scales, self._max_log_scales)
        self["colour"].clamp_(-0.5 / SH_C0, 0.5 / SH_C0)  # Viewers that ignore SH clip the base colour to 0..1.

    def add_harmonics(self, gaussians: Gaussians) -> Gaussians:
        """Return the unpacked `gaussians` with their SH."""
        offsets = self._bands.permute(2, 0, 1)
        sh_rest = offsets[:, 1:].clamp(-_MAX_SH_COEFFICIENT, _MAX_SH_COEFFICIENT)
        return replace(gaussians, colour_sh=torch.cat([gaussians.colour_sh + offsets[:, :1], sh_rest], 1))

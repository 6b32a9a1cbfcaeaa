"""Raw Gaussians: the unconstrained parameters that a fit optimises, as the rows of one (RAW_ROW_COUNT, N) tensor."""

import torch
from torch import Tensor

from ...gaussians import Gaussians
from .projection import MAX_OPACITY, Splats

MEANS, LOG_SCALES, QUATERNIONS, LOGIT_OPACITY, COLOUR, RAW_ROW_COUNT = 0, 3, 6, 10, 11, 14
"""The row offset of each field, and the number of rows. Colour is the degree-0 spherical harmonic coefficient."""


def compute_raw_fields(gaussians: Gaussians) -> dict[str, Tensor]:
    """The (N, ...) unconstrained parameters by name, in row order. This inverts `activate_parameters`."""
    return {
        "means": gaussians.means,
        "scales": gaussians.scales.log(),
        "quats": gaussians.quaternions,
        "opacities": (gaussians.opacities / MAX_OPACITY).logit(1e-4),
        "colour": gaussians.colour_sh[:, :1],
    }


def activate_parameters(raw: Tensor) -> Gaussians:
    """Gaussians from (RAW_ROW_COUNT, N) parameters: exp for scales, and a sigmoid for opacity."""
    means, log_scales, quaternions, logits, colour = raw.tensor_split([LOG_SCALES, QUATERNIONS, LOGIT_OPACITY, COLOUR])
    return Gaussians(means.T, log_scales.exp().T, quaternions.T, MAX_OPACITY * logits[0].sigmoid(), colour.T[:, None])


def register_statistics_hook(splats: Splats, statistics: Tensor) -> None:
    """Accumulate (2, N) densification statistics during the backward pass.

    Row 0 sums the norm of each Gaussian's screen-space position gradient, in normalised device coordinates. Row 1
    counts the views in which that gradient is nonzero.
    """
    width, height = splats.size

    def accumulate_statistics(gradient: Tensor) -> None:
        grad2d = torch.hypot(gradient[:, 0] * (width / 2), gradient[:, 1] * (height / 2))
        statistics.add_(torch.stack([grad2d, grad2d.sign()]).sum(1))

    splats.gaussians2d.register_hook(accumulate_statistics)

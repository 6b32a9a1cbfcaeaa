"""The trainable Gaussian parameters and their Adam state."""

from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ..cameras import Cameras
from ..gaussians import Gaussians
from ..raster.reference.raw import RAW_ROW_COUNT, activate_parameters
from .adam import Adam


class GaussianParameters(Adam):
    """Named fields of N Gaussians, stored as row ranges of one (D, N) tensor.

    An Adam step or a change of N is therefore one operation for all fields.
    """

    def __init__(
        self,
        fields: dict[str, Tensor],
        learning_rates: dict[str, float],
        device: torch.device,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        """`fields` are (N, ...) tensors before activation.

        They start with those of `compute_raw_fields`: means, log scales, quaternions, opacity logits and colour.
        """
        columns = [field.reshape(len(field), -1) for field in fields.values()]
        row_ranges = pairwise(accumulate((part.shape[1] for part in columns), initial=0))
        self._row_slices = {name: slice(*row_range) for name, row_range in zip(fields, row_ranges, strict=True)}
        super().__init__(torch.cat(columns, 1).T.to(device), betas, eps=1e-15)
        for name in fields:
            self.set_learning_rate(name, learning_rates[name])

    def __len__(self) -> int:
        return self.values.shape[1]

    def __getitem__(self, name: str) -> Tensor:
        """Return a field's (rows, N) view of `values`, detached from autograd."""
        return self.values.detach()[self._row_slices[name]]

    def set_learning_rate(self, name: str, learning_rate: float) -> None:
        self.learning_rates[self._row_slices[name]].fill_(learning_rate)

    def reset_moments(self, name: str) -> None:
        self.moments[:, self._row_slices[name]].zero_()

    def select_gaussians(self, indices: Tensor) -> None:
        """Keep the Gaussians at `indices`, with their moments. An index may repeat."""
        self.values = self.values.detach().index_select(1, indices).requires_grad_()
        self.moments = self.moments.flatten(0, 1).index_select(1, indices).view(2, *self.values.shape)

    def unpack_gaussians(self, sh_degree: int = 0) -> tuple[Gaussians, dict[str, Tensor]]:
        """Return the activated Gaussians, and the (rows, N) values of each additional field by name.

        A single `split` makes the backward pass one operation.
        """
        extra_starts = {name: rows.start for name, rows in self._row_slices.items() if rows.start >= RAW_ROW_COUNT}
        raw, *parts = self.values.split(
            [end - start for start, end in pairwise([0, *extra_starts.values(), len(self.values)])]
        )
        gaussians, rows = activate_parameters(raw), dict(zip(extra_starts, parts, strict=True))
        if sh_degree:
            sh0 = gaussians.colour_sh[:, 0].T
            gaussians = replace(gaussians, colour_sh=concatenate_sh(sh0, rows["colour_bands"], sh_degree))
        return gaussians, rows


def concatenate_sh(sh0: Tensor, sh_rest: Tensor, degree: int) -> Tensor:
    """Return (N, K, C) spherical harmonics (SH) up to `degree`, from (C, N) `sh0` and (rows, N) `sh_rest`.

    Degree 0 and the higher degrees are stored separately because their learning rates differ.
    """
    channels = len(sh0)
    rows = torch.cat([sh0, sh_rest[: channels * count_higher_sh_coefficients(degree)]])
    return rows.unflatten(0, (-1, channels)).permute(2, 0, 1)


def count_higher_sh_coefficients(degree: int) -> int:
    """Return the number of SH coefficients per channel in degrees 1 to `degree`."""
    return (degree + 1) ** 2 - 1


def compute_camera_extent(cameras: Cameras) -> float:
    """Return the scene extent as 3DGS defines it: 1.1 times the largest distance of a camera from their mean."""
    return 1.1 * float((cameras.centres - cameras.centres.mean(0)).norm(dim=1).max())


def get_default_learning_rates(extent: float) -> dict[str, float]:
    """Return the default 3DGS learning rates by field name, for a scene of the given `extent`."""
    return {
        "means": 1.6e-4 * extent,
        "scales": 5e-3,
        "quats": 1e-3,
        "opacities": 0.05,
        "colour": 2.5e-3,
        "colour_bands": 2.5e-3 / 20,
    }

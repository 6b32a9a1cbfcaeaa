"""3D Gaussians and their view-dependent colour, stored as spherical harmonics (SH)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

SH_C0 = 0.5 / math.sqrt(math.pi)
"""The value of the degree-0 SH basis function."""


@dataclass(frozen=True, eq=False)
class Gaussians:
    """N Gaussians with activated parameters: scales are not logarithms, and opacities are not logits."""

    means: Tensor
    """(N, 3)"""
    scales: Tensor
    """(N, 3) standard deviations along the Gaussian's own axes."""
    quaternions: Tensor
    """(N, 4) wxyz, not necessarily normalized."""
    opacities: Tensor
    """(N,) in 0..1."""
    colour_sh: Tensor
    """(N, K, 3) SH coefficients, K = (degree + 1)². As in splat viewers, RGB is 0.5 plus the evaluated SH."""

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, indices: Tensor) -> Gaussians:
        return Gaussians(**{name: value[indices] for name, value in vars(self).items()})

    def __add__(self, other: Gaussians) -> Gaussians:
        """Concatenate two sets. The one of lower SH degree is padded with zero coefficients."""
        band_count = max(self.colour_sh.shape[1], other.colour_sh.shape[1])
        first, second = (
            vars(part) | {"colour_sh": F.pad(part.colour_sh, (0, 0, 0, band_count - part.colour_sh.shape[1]))}
            for part in (self, other)
        )
        return Gaussians(**{name: torch.cat([first[name], second[name]]) for name in first})

    def to(self, device: torch.device) -> Gaussians:
        return Gaussians(**{name: value.to(device) for name, value in vars(self).items()})


def convert_rgb_to_sh(colours: Tensor) -> Tensor:
    """Return the (N, 1, 3) degree-0 SH coefficients of (N, 3) view-independent colours in 0..1."""
    return ((colours - 0.5) / SH_C0)[:, None]


def evaluate_sh(coefficients: Tensor, means: Tensor, centres: Tensor) -> Tensor:
    """Evaluate (N, K, C) real SH coefficients, up to degree 3, and return (V, C, N) values.

    The directions run from (V, 3) camera `centres` to (N, 3) `means`.
    """
    bands = coefficients.permute(1, 2, 0).contiguous()
    values = (SH_C0 * bands[0]).expand(len(centres), -1, -1)
    if len(bands) > 1:
        for band, basis in zip(bands[1:], _evaluate_sh_basis(means, centres, len(bands)), strict=True):
            values = torch.addcmul(values, band, basis)
    return values


def accumulate_sh_adjoint(bands: Tensor, means: Tensor, centres: Tensor, values: Tensor) -> None:
    """Add the adjoint of `evaluate_sh`, applied to (V, C, N) `values`, to contiguous (K, C, N) coefficients `bands`."""
    bands[0].add_(values.sum(0), alpha=SH_C0)
    for band, basis in zip(bands[1:], _evaluate_sh_basis(means, centres, len(bands)), strict=False):
        band.add_((basis * values).sum(0))


def rotate_sh(coefficients: Tensor, rotation: Tensor) -> Tensor:
    """Rotate (N, K, C) SH coefficients by a (3, 3) matrix: result(`rotation` @ d) = original(d)."""
    band_count = coefficients.shape[1]
    if band_count == 1:
        return coefficients
    # Each degree is closed under rotation, so an overdetermined least-squares fit is exact.
    directions = torch.randn(64, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    identity = torch.eye(band_count, dtype=torch.float64).expand(len(directions), -1, -1)
    original, rotated = (
        evaluate_sh(identity, points, directions.new_zeros(1, 3))[0].T
        for points in (directions, directions @ rotation.double().T)
    )
    return torch.linalg.lstsq(rotated, original).solution.to(coefficients) @ coefficients


def _evaluate_sh_basis(means: Tensor, centres: Tensor, band_count: int) -> list[Tensor]:
    """Return the real SH basis functions 1 to `band_count` − 1, each (V, 1, N), with the Condon–Shortley phase."""
    offsets = means.T.contiguous() - centres[..., None]
    x, y, z = (offsets * (offsets.square().sum(1, keepdim=True) + 1e-12).rsqrt()).split(1, 1)
    # Each term is (squared normalization constant / SH_C0², polynomial).
    terms: list[tuple[float, Tensor]] = [(3, -y), (3, z), (3, -x)]
    if band_count > 4:
        xx, yy, zz = x * x, y * y, z * z
        terms += [(15, x * y), (15, -y * z), (5 / 4, 3 * zz - 1), (15, -x * z), (15 / 4, xx - yy)]
    if band_count > 9:
        terms += [(35 / 8, y * (yy - 3 * xx)), (105, x * y * z), (21 / 8, y * (1 - 5 * zz)), (7 / 4, z * (5 * zz - 3))]
        terms += [(21 / 8, x * (1 - 5 * zz)), (105 / 4, z * (xx - yy)), (35 / 8, x * (3 * yy - xx))]
    return [SH_C0 * math.sqrt(squared_norm) * polynomial for squared_norm, polynomial in terms]

"""Rotates Gaussians between coordinate systems."""

from dataclasses import replace

import torch
from torch import Tensor

from ...gaussians import Gaussians, rotate_sh
from ...ops.rotations import convert_matrices_to_quaternions


def rotate_gaussians(gaussians: Gaussians, rotation: Tensor) -> Gaussians:
    """Rotate the means, axes and SH coefficients about the origin by a (3, 3) CPU matrix."""
    w, x, y, z = convert_matrices_to_quaternions(rotation[None])[0].tolist()
    left_product = torch.tensor([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])
    return replace(
        gaussians,
        means=gaussians.means @ rotation.T.to(gaussians.means),
        quaternions=gaussians.quaternions @ left_product.T.to(gaussians.quaternions),
        colour_sh=rotate_sh(gaussians.colour_sh, rotation),
    )

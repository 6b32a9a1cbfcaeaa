"""Conversions between rotation matrices, wxyz quaternions and rotation vectors (axis × angle in radians).

The rotation vector conversions use scipy, so they take only CPU tensors and are not differentiable.
"""

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor


def convert_quaternions_to_matrices(quaternions: Tensor) -> Tensor:
    """Convert (N, 4) wxyz quaternions of any norm to (3, 3, N) rotation matrices. The batch axis is last."""
    components = quaternions.T.contiguous()
    w, x, y, z = components * (2 / components.square().sum(0)).sqrt()
    xx, yy, zz, xy, xz, yz, wx, wy, wz = x * x, y * y, z * z, x * y, x * z, y * z, w * x, w * y, w * z
    entries = [1 - yy - zz, xy - wz, xz + wy, xy + wz, 1 - xx - zz, yz - wx, xz - wy, yz + wx, 1 - xx - yy]
    return torch.stack(entries).view(3, 3, -1)


def convert_rotvecs_to_matrices(vectors: Tensor) -> Tensor:
    """Convert (N, 3) rotation vectors to (N, 3, 3) rotation matrices."""
    return torch.from_numpy(Rotation.from_rotvec(vectors.numpy()).as_matrix())


def convert_matrices_to_rotvecs(matrices: Tensor) -> Tensor:
    """Convert (N, 3, 3) rotation matrices to (N, 3) rotation vectors."""
    return torch.from_numpy(Rotation.from_matrix(matrices.numpy()).as_rotvec())


def convert_matrices_to_quaternions(matrices: Tensor) -> Tensor:
    """Convert (N, 3, 3) rotation matrices to (N, 4) wxyz unit quaternions.

    Each row of 4·q·qᵀ is a multiple of q. The row with the largest diagonal entry is the best conditioned.
    """
    # 200,000 float32 matrices take 0.07 s on one core, and 0.9 s in scipy 1.18's `Rotation.from_matrix`, which
    # orthogonalizes them first. Its `assume_valid` skips that, but older supported scipy versions lack the option.
    (a, b, c), (d, e, f), (g, h, i) = matrices.permute(1, 2, 0).contiguous()
    entries = [1 + a + e + i, h - f, c - g, d - b, h - f, 1 + a - e - i, b + d, c + g]
    entries += [c - g, b + d, 1 - a + e - i, f + h, d - b, c + g, f + h, 1 - a - e + i]
    products = torch.stack(entries, 1).view(-1, 4, 4)
    rows = products[torch.arange(len(products)), products.diagonal(dim1=1, dim2=2).argmax(1)]
    return torch.nn.functional.normalize(rows)

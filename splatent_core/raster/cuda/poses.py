"""Projection and reprojection matrices of one fit step, with pose corrections applied, as one Warp kernel."""

import warp as wp
from torch import Tensor

from ...cameras import Cameras
from .launch import apply_kernel, create_module
from .sampling import Matrix34

kernel = create_module("poses", fast_math=False)


@wp.func
def correct_pose(world_to_camera: wp.array2d[float], offsets: wp.array2d[float], view: int) -> tuple[wp.mat33, wp.vec3]:
    """The world-to-camera rotation and the camera centre, after the view's offset (3 rotations, 3 translations)."""
    m = world_to_camera
    rotation = wp.mat33(m[0, 0], m[0, 1], m[0, 2], m[1, 0], m[1, 1], m[1, 2], m[2, 0], m[2, 1], m[2, 2])
    centre = (
        wp.vec3(offsets[view, 3], offsets[view, 4], offsets[view, 5]) - wp.vec3(m[0, 3], m[1, 3], m[2, 3]) @ rotation
    )
    rotation_offset = wp.normalize(wp.quat(offsets[view, 0], offsets[view, 1], offsets[view, 2], 2.0))
    return rotation @ wp.quat_to_matrix(rotation_offset), centre


@wp.func
def append_column(linear: wp.mat33, column: wp.vec3) -> Matrix34:
    columns = wp.transpose(linear)
    return wp.matrix_from_cols(columns[0], columns[1], columns[2], column)


@kernel(enable_backward=True)
def compute_matrices(
    offsets: wp.array2d[float],
    world_to_camera: wp.array3d[float],
    intrinsics: wp.array[wp.mat33],
    unit_intrinsics: wp.array[wp.mat33],
    indices: wp.array[wp.int64],
    neighbours: wp.array2d[wp.int64],
    projections: wp.array[Matrix34],
    transfers: wp.array2d[Matrix34],
) -> None:
    row, neighbour = wp.tid()
    target, source = int(indices[row]), int(neighbours[row, neighbour])
    rotation, centre = correct_pose(world_to_camera[target], offsets, target)
    if neighbour == 0:
        linear = intrinsics[target] @ rotation
        projections[row] = append_column(linear, -(linear @ centre))
    source_rotation, source_centre = correct_pose(world_to_camera[source], offsets, source)
    to_source = wp.mat33(2.0, 0.0, -1.0, 0.0, 2.0, -1.0, 0.0, 0.0, 1.0) @ unit_intrinsics[source] @ source_rotation
    homography = to_source @ wp.transpose(rotation) @ wp.inverse(intrinsics[target])
    transfers[row, neighbour] = append_column(homography, to_source @ (centre - source_centre))


def compute_view_matrices(
    cameras: Cameras, unit_cameras: Cameras, offsets: Tensor, indices: Tensor, neighbours: Tensor
) -> tuple[Tensor, Tensor]:
    intrinsics = cameras.K.contiguous(), unit_cameras.K.contiguous()
    inputs, dim = (offsets, cameras.world_to_camera, *intrinsics, indices, neighbours), tuple(neighbours.shape)
    projections, transfers = apply_kernel(compute_matrices, dim, inputs, (dim[0], 3, 4), (*dim, 3, 4))
    return projections, transfers

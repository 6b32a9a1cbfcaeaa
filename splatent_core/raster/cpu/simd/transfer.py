"""Reprojection of 16 consecutive pixels into another view."""

from ..jit import FloatArray, compile_inline
from .memory import load
from .vector import LANE_INDICES, SimdFloat


@compile_inline
def _transform_axis(matrix: FloatArray, axis: int, x: int, y: int, disparity: SimdFloat) -> SimdFloat:
    constant = matrix[axis, 0] * (x + 0.5) + matrix[axis, 1] * (y + 0.5) + matrix[axis, 2]
    return load(LANE_INDICES, 0) * matrix[axis, 0] + (disparity * matrix[axis, 3] + constant)


@compile_inline
def reproject_pixels(
    matrix: FloatArray, x: int, y: int, disparity: SimdFloat
) -> tuple[SimdFloat, SimdFloat, SimdFloat]:
    """u, v and 1 / z in the source view, for the 16 target pixels that start at (x, y).

    The (3, 4) `matrix` maps a pixel centre's (x, y, 1, disparity) to (u·z, v·z, z). u and v span −1..1 over the source.
    """
    inverse_z = 1 / _transform_axis(matrix, 2, x, y, disparity)
    return (
        _transform_axis(matrix, 0, x, y, disparity) * inverse_z,
        _transform_axis(matrix, 1, x, y, disparity) * inverse_z,
        inverse_z,
    )

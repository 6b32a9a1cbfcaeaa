"""Composing a batch of full-size frames from a render and warped reference photos, in one kernel launch."""

from itertools import accumulate

import torch
import warp as wp
from torch import Tensor

from ...ops.images import CUBIC_COEFFICIENTS
from ..reference.warp import GAUSSIAN_COLOUR_WEIGHT, Composition
from .launch import create_module, launch_kernel
from .sampling import Matrix34, convert_to_pixel, reproject_pixel, sample_pixel, scale_pixel

kernel = create_module("warp")

CUBIC = wp.constant(wp.mat44(*(value for row in CUBIC_COEFFICIENTS for value in row)))
LayerRow = wp.types.vector(4, wp.int64)
"""A layer's reference index, and its source's address, height and width."""


@wp.func
def sample_bicubic(image: wp.array2d[wp.vec4], x: float, y: float) -> wp.vec3:
    """Bicubic RGB sample with pixel centres at integers and border padding."""
    last_column, last_row = image.shape[1] - 1, image.shape[0] - 1
    u, v = wp.clamp(x, -2.0, float(last_column + 2)), wp.clamp(y, -2.0, float(last_row + 2))
    s, t, left, top = u - wp.floor(u), v - wp.floor(v), int(wp.floor(u)) - 1, int(wp.floor(v)) - 1
    weights_x, weights_y = wp.vec4(s * s * s, s * s, s, 1.0) @ CUBIC, wp.vec4(t * t * t, t * t, t, 1.0) @ CUBIC
    total = wp.vec4()
    for row in range(4):
        line = wp.vec4()
        for column in range(4):
            line += weights_x[column] * image[wp.clamp(top + row, 0, last_row), wp.clamp(left + column, 0, last_column)]
        total += weights_y[row] * line
    return wp.vec3(total[0], total[1], total[2])


@kernel
def compose_pixels(
    coarse: wp.array3d[wp.vec4],
    weights: wp.array4d[float],
    fills: wp.array3d[wp.vec4],
    transfers: wp.array2d[Matrix34],
    layer_offsets: wp.array[int],
    layers: wp.array[LayerRow],
    factors: wp.array[float],
    gains: wp.array[wp.vec3],
    hole_threshold: float,
    images: wp.array3d[wp.vec3],
    holes: wp.array3d[float],
    disparities: wp.array3d[float],
) -> None:
    """One thread per output pixel. `coarse` holds the rendered RGB and disparity.

    A frame's layers are `layers[layer_offsets[frame] : layer_offsets[frame + 1]]`.
    """
    frame, row, column = wp.tid()
    height, width = images.shape[1], images.shape[2]
    coarse_x, coarse_y = scale_pixel(column, width, coarse.shape[2]), scale_pixel(row, height, coarse.shape[1])
    x, y = scale_pixel(column, width, fills.shape[2]), scale_pixel(row, height, fills.shape[1])
    disparity = sample_pixel(coarse[frame], coarse_x, coarse_y)[3]
    detail, total_weight = wp.vec3(), float(0.0)
    for index in range(layer_offsets[frame], layer_offsets[frame + 1]):
        layer = layers[index]
        weight = factors[index] * sample_pixel(weights[frame, int(layer[0])], x, y)
        if weight > 0.0:
            source = wp.array(ptr=wp.uint64(layer[1]), shape=(int(layer[2]), int(layer[3])), dtype=wp.vec4)
            position = reproject_pixel(transfers[frame, int(layer[0])], column, row, disparity)
            u, v = convert_to_pixel(position[0], source.shape[1]), convert_to_pixel(position[1], source.shape[0])
            detail += weight * sample_bicubic(source, u, v)
            total_weight += weight
    colour = (
        sample_bicubic(coarse[frame], coarse_x, coarse_y) * (1.0 - (1.0 - GAUSSIAN_COLOUR_WEIGHT) * total_weight)
        + detail
    )
    fill = sample_pixel(fills[frame], x, y)
    colour = wp.cw_mul(wp.lerp(wp.vec3(fill[0], fill[1], fill[2]), colour, fill[3]), gains[frame])
    images[frame, row, column] = wp.min(wp.max(colour, wp.vec3(0.0)), wp.vec3(1.0))
    holes[frame, row, column] = wp.where(fill[3] < hole_threshold, 1.0, 0.0)
    disparities[frame, row, column] = disparity


def prepare_source(image: Tensor) -> Tensor:
    """Convert (1, 3, H, W) to (H, W, 4). With one padding channel, a pixel is one aligned load."""
    return torch.stack([*image[0], image[0, 0]], -1)


def compose_frames(composition: Composition) -> tuple[Tensor, Tensor, Tensor]:
    """Images, hole masks and disparity. The (F, 3, H, W) images are channels-last in memory, as ComfyUI stores them."""
    colour, frame_layers = composition.colour, composition.layers
    layers = [layer for layers in frame_layers for layer in layers]
    rows = [(layer.reference_index, layer.source.data_ptr(), *layer.source.shape[:2]) for layer in layers]
    tables = (
        torch.tensor([0, *accumulate(map(len, frame_layers))], dtype=torch.int32),
        torch.tensor(rows, dtype=torch.int64).view(-1, 4),
        torch.tensor([layer.factor for layer in layers], dtype=torch.float32),
    )
    dim = len(colour), *composition.size[::-1]
    images, holes, disparity = colour.new_empty(*dim, 3), colour.new_empty(dim), colour.new_empty(dim)
    launch_kernel(
        compose_pixels,
        dim,
        torch.stack([*colour.unbind(1), composition.disparity[:, 0]], -1),
        composition.weights,
        composition.fill.movedim(1, -1).contiguous(),
        composition.transfers.contiguous(),
        *(table.to(colour.device, non_blocking=True) for table in tables),
        composition.gains.contiguous(),
        composition.hole_threshold,
        *(images, holes, disparity),
    )
    return images.movedim(-1, 1), holes, disparity

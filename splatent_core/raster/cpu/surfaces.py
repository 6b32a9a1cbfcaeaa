"""Snapping of disparity edges to image edges. Few pixels are on an edge, so the kernel is scalar and skips the rest."""

import numpy as np
import torch
from torch import Tensor

from ...surfaces import (
    COLOUR_NOISE_VARIANCE,
    CONTRAST_CHANNEL,
    FAR_COLOUR_CHANNEL,
    FAR_DISPARITY_CHANNEL,
    IS_EDGE_CHANNEL,
    NEAR_DISPARITY_CHANNEL,
    NEAR_FRACTION_CHANNEL,
    find_depth_edges,
)
from .buffers import to_numpy
from .jit import FloatArray, compile_inline, compile_kernel
from .resampling import Taps, create_taps


def snap_to_edges(disparity: Tensor, image: Tensor) -> Tensor:
    """Give each edge pixel of (1, 1, H, W) `disparity` the near or far value, by its colour in (1, 3, H, W) `image`."""
    edges, snapped = to_numpy(find_depth_edges(disparity, image)[0]), to_numpy(disparity[0, 0]).copy()
    taps_y, taps_x = (create_taps(snapped.shape[axis], edges.shape[1 + axis]) for axis in (0, 1))
    _snap_pixels(to_numpy(image[0].movedim(0, -1)), edges, taps_y, taps_x, snapped)
    return torch.from_numpy(snapped)[None, None]


@compile_inline
def _sample_plane(planes: FloatArray, plane: int, taps_y: Taps, taps_x: Taps, y: int, x: int) -> np.float32:
    result = np.float32(0)
    for row in range(2):
        for column in range(2):
            value = planes[plane, taps_y.indices[row, y], taps_x.indices[column, x]]
            result += taps_y.weights[row, y] * taps_x.weights[column, x] * value
    return result


@compile_kernel
def _snap_pixels(image: FloatArray, edges: FloatArray, taps_y: Taps, taps_x: Taps, disparity: FloatArray) -> None:
    (height, width), (_, small_height, small_width) = disparity.shape, edges.shape
    nearest_columns = np.arange(width) * small_width // width
    for y in range(height):
        row = y * small_height // height
        for x, column in enumerate(nearest_columns):
            if edges[IS_EDGE_CHANNEL, row, np.uint64(column)]:
                score = COLOUR_NOISE_VARIANCE * (
                    _sample_plane(edges, NEAR_FRACTION_CHANNEL, taps_y, taps_x, y, x) - 0.5
                )
                for channel in range(3):
                    contrast = _sample_plane(edges, CONTRAST_CHANNEL + channel, taps_y, taps_x, y, x)
                    far_colour = _sample_plane(edges, FAR_COLOUR_CHANNEL + channel, taps_y, taps_x, y, x)
                    score += (image[y, x, channel] - far_colour - contrast / 2) * contrast
                disparity[y, x] = edges[NEAR_DISPARITY_CHANNEL if score > 0 else FAR_DISPARITY_CHANNEL, row, column]

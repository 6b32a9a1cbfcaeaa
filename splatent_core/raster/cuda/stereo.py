"""The cost volume of plane-sweep stereo, and its semi-global aggregation."""

import torch
import warp as wp
from torch import Tensor

from ..reference.stereo import (
    JUMP_PENALTY,
    MAX_COLOUR_ERROR,
    MAX_COST,
    MAX_TEXTURE_ERROR,
    OUT_OF_VIEW_COST,
    SECOND_BEST_WEIGHT,
    SLOPE_PENALTY,
)
from .launch import create_module, launch_kernel
from .sampling import Matrix34, compute_border_distance, count_window_pixels, reproject_pixel, sample_position

kernel = create_module("stereo")


@kernel
def match_planes(
    targets: wp.array3d[wp.vec4],
    sources: wp.array4d[wp.vec4],
    transfers: wp.array2d[Matrix34],
    disparities: wp.array2d[float],
    costs: wp.array4d[float],
) -> None:
    """Each thread recomputes its 3×3 window, as storing every neighbour's errors would take four cost volumes."""
    view, plane, row, column = wp.tid()
    height, width, disparity = costs.shape[2], costs.shape[3], float(disparities[view, plane])
    best, second_best = float(MAX_COST), float(MAX_COST)
    for neighbour in range(sources.shape[1]):
        transfer, cost = transfers[view, neighbour], float(OUT_OF_VIEW_COST)
        if compute_border_distance(reproject_pixel(transfer, column, row, disparity)) > 0.0:
            total = float(0.0)
            for y in range(wp.max(row - 1, 0), wp.min(row + 2, height)):
                for x in range(wp.max(column - 1, 0), wp.min(column + 2, width)):
                    warped = sample_position(sources[view, neighbour], reproject_pixel(transfer, x, y, disparity))
                    error = wp.abs(warped - targets[view, y, x])
                    total += wp.min(error[0], MAX_TEXTURE_ERROR)
                    total += wp.min((error[1] + error[2] + error[3]) / 3.0, MAX_COLOUR_ERROR)
            cost = total / count_window_pixels(row, column, height, width)
        second_best = wp.min(second_best, wp.max(best, cost))
        best = wp.min(best, cost)
    costs[view, plane, row, column] = wp.lerp(best, second_best, SECOND_BEST_WEIGHT)


@kernel
def accumulate_paths(costs: wp.array4d[float], down: wp.array4d[float], up: wp.array4d[float]) -> None:
    """Semi-global matching along columns: one thread scans one column in one direction, over all disparity planes."""
    view, direction, column = wp.tid()
    plane_count, height, paths = costs.shape[1], costs.shape[2], down[view]
    if direction == 1:
        paths = up[view]
    previous_row, previous_minimum = int(0), float(0.0)
    for step in range(height):
        row, minimum = wp.where(direction == 1, height - 1 - step, step), float(wp.inf)
        farther, same = float(wp.inf), wp.where(step > 0, paths[0, previous_row, column], 0.0)
        for plane in range(plane_count):
            nearer, total = float(wp.inf), float(costs[view, plane, row, column])
            if step > 0:
                if plane + 1 < plane_count:
                    nearer = paths[plane + 1, previous_row, column]
                total += wp.min(wp.min(wp.min(nearer, farther) + SLOPE_PENALTY, same) - previous_minimum, JUMP_PENALTY)
            paths[plane, row, column] = total
            minimum = wp.min(minimum, total)
            farther = same
            same = nearer
        previous_row, previous_minimum = row, minimum


def compute_matching_costs(targets: Tensor, sources: Tensor, transfers: Tensor, disparities: Tensor) -> Tensor:
    costs = targets.new_empty(*disparities.shape, *targets.shape[2:])
    channels_last = (p.movedim(-3, -1).contiguous() for p in (targets, sources))
    launch_kernel(match_planes, costs.shape, *channels_last, transfers.contiguous(), disparities, costs)
    return costs


def aggregate_costs(costs: Tensor) -> Tensor:
    def aggregate_columns(volume: Tensor) -> Tensor:
        down, up = torch.empty_like(volume), torch.empty_like(volume)
        launch_kernel(accumulate_paths, (len(volume), 2, volume.shape[3]), volume, down, up)
        return down.add_(up)

    return aggregate_columns(costs).add_(aggregate_columns(costs.mT.contiguous()).mT)

"""The cost volume of plane-sweep stereo, and its semi-global aggregation (Hirschmüller 2008)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.images import apply_box_blur
from ...warping import compute_border_distance, reproject_pixels, sample_images

MAX_TEXTURE_ERROR, MAX_COLOUR_ERROR = 0.7, 0.4
OUT_OF_VIEW_COST, MAX_COST = 0.55, 0.7
"""The cost of a pixel that reprojects outside a neighbour's image, and the clamp on any neighbour's cost."""
SECOND_BEST_WEIGHT = 0.4
SLOPE_PENALTY, JUMP_PENALTY = 0.1, 1.5
"""SGM's P1 and P2: the penalties for a change of one plane between adjacent pixels, and for a larger change."""
_PLANES_PER_CHUNK = 12


def compute_matching_costs(targets: Tensor, sources: Tensor, transfers: Tensor, disparities: Tensor) -> Tensor:
    """The (V, D, H, W) cost volume of V views at (V, D) plane `disparities`.

    `targets` is (V, 4, H, W): a texture channel and RGB. `sources` is the same for K neighbours, (V, K, 4, H, W).
    `transfers` is (V, K, 3, 4), from a target's (x, y, 1, disparity) to homogeneous source coordinates. Each cost mixes
    the two best neighbours' costs, because the others may be occluded.
    """
    slices = []
    for chunk in disparities.split(_PLANES_PER_CHUNK, 1):
        disparity = chunk[..., None, None, None].expand(-1, -1, 1, *targets.shape[2:])
        best = second_best = targets.new_full((*chunk.shape, *targets.shape[2:]), MAX_COST)
        for source, transfer in zip(sources.unbind(1), transfers.unbind(1), strict=True):
            positions = reproject_pixels(transfer[:, None], disparity)[0]
            warped = sample_images(source, positions.transpose(1, 2).flatten(2, 3)).unflatten(2, (chunk.shape[1], -1))
            error = warped.sub_(targets[:, :, None]).abs_()
            error = error[:, 0].clamp(max=MAX_TEXTURE_ERROR) + error[:, 1:].mean(1).clamp_(max=MAX_COLOUR_ERROR)
            is_inside = compute_border_distance(positions)[:, :, 0] > 0
            cost = torch.where(is_inside, apply_box_blur(error, 3), OUT_OF_VIEW_COST)
            best, second_best = best.minimum(cost), second_best.minimum(best.maximum(cost))
        slices.append(best.lerp(second_best, SECOND_BEST_WEIGHT))
    return torch.cat(slices, 1)


def aggregate_costs(costs: Tensor) -> Tensor:
    """Semi-global matching of (V, D, H, W) costs: the sum of the path costs in four directions."""
    return _aggregate_along_axis(costs, 2) + _aggregate_along_axis(costs, 3)


def _aggregate_along_axis(costs: Tensor, axis: int) -> Tensor:
    """The sum of the path costs in both directions along an axis."""
    lines = costs.movedim(axis, 0).contiguous()
    paths = torch.stack([lines, lines.flip(0)], 1)
    # Infinite-cost padding gives the first and last planes two adjacent planes as well.
    padded = F.pad(paths[0], (0, 0, 1, 1), value=torch.inf)
    previous, nearer, farther, steps = padded[..., 1:-1, :], padded[..., 2:, :], padded[..., :-2, :], paths.unbind()
    for previous_step, step in zip(steps, steps[1:], strict=False):
        torch.sub(previous_step, previous_step.amin(-2, keepdim=True), out=previous)
        step.add_(torch.minimum(nearer, farther).add_(SLOPE_PENALTY).clamp_(max=previous).clamp_(max=JUMP_PENALTY))
    return (paths[:, 0] + paths[:, 1].flip(0)).movedim(0, axis)

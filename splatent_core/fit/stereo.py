"""Plane-sweep stereo with semi-global matching (Hirschmüller 2008), for posed photos of one size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..cameras import Cameras, find_nearest_neighbours
from ..ops.images import apply_box_blur
from ..ops.memory import FIT_MEMORY_SETTINGS, run_with_oom_retry
from ..progress import Progress
from ..raster.reference.backend import Backend
from ..warping import compute_border_distance, compute_reprojection_matrices, reproject_pixels, sample_images

_MAX_BATCH_SIZE = 32
_NEIGHBOUR_COUNT = 4
_MAX_MATCHING_COST = 0.45
"""A pixel is reliable only if its matching cost is below this value."""
_BYTES_PER_COST = 36
"""The peak memory per entry of a cost volume."""
_PADDING_COST = 1e3
"""The cost of the planes that pad a view's cost volume to the largest plane count in its batch."""


@dataclass(frozen=True, eq=False)
class DisparityRange:
    """The sweep planes of one view: `plane_count` evenly spaced disparities (inverse depths)."""

    min_disparity: float
    max_disparity: float
    plane_count: int

    @property
    def spacing(self) -> float:
        return (self.max_disparity - self.min_disparity) / (self.plane_count - 1)


@dataclass(frozen=True, eq=False)
class DisparityMaps:
    disparity: Tensor
    """(V, 1, H, W)"""
    is_reliable: Tensor
    """(V, 1, H, W) bool: the matching cost is low, and at least one neighbour's disparity map is consistent."""
    spacings: Tensor
    """(V, 1, 1, 1) disparity between each view's sweep planes, about a pixel of parallax: the scale of its noise."""


def run_plane_sweep(
    cameras: Cameras,
    images: Tensor,
    ranges: list[DisparityRange],
    priors: Tensor | None,
    backend: Backend,
    progress: Progress,
) -> DisparityMaps:
    """Estimate each view's disparity from (V, 3, H, W) `images`. Inputs and results are on the CPU.

    `priors` are (V, 1, H, W) disparities. Deviating from them has a small cost, which resolves ambiguous matches.
    """
    device, neighbours = backend.device, torch.tensor(find_nearest_neighbours(cameras, _NEIGHBOUR_COUNT))
    matrices = compute_reprojection_matrices(cameras, cameras[neighbours.flatten().tolist()]).to(device)
    features = _compute_matching_features(images.to(device))

    def match_views(view_indices: list[int]) -> Tensor:
        min_disparities, spacing, plane_counts = torch.tensor(
            [(s.min_disparity, s.spacing, s.plane_count) for s in (ranges[i] for i in view_indices)]
        ).T
        planes = (min_disparities[:, None] + spacing[:, None] * torch.arange(plane_counts.max())).to(device)
        costs = backend.compute_matching_costs(
            features[view_indices], features[neighbours[view_indices]], matrices[view_indices], planes
        )
        return _select_disparities(
            costs, planes, plane_counts.long().to(device), priors if priors is None else priors[view_indices], backend
        )

    # Sorting by plane count minimizes the padding in each batch, and starts the slowest batches first.
    order = sorted(range(len(cameras)), key=lambda view: -ranges[view].plane_count)
    batch_size = backend.get_batch_size(
        _MAX_BATCH_SIZE, _BYTES_PER_COST * ranges[order[0]].plane_count * images[0, 0].numel()
    )
    batches = [batch.tolist() for batch in torch.tensor(order).split(batch_size)]
    results = backend.map_tasks(
        lambda batch: [matches for _, matches in run_with_oom_retry([batch], match_views, FIT_MEMORY_SETTINGS)],
        batches,
        progress,
    )
    matches = torch.cat([part for parts in results for part in parts])[torch.tensor(order).argsort()]
    disparity, cost = matches.split(1, 1)

    # Cross-check: reproject each pixel into its neighbours, and compare with their disparity there.
    positions, expected = (part.flatten(0, 1) for part in reproject_pixels(matrices, disparity[:, None]))
    disparity_errors = (sample_images(disparity[neighbours.flatten()], positions, "nearest") - expected).abs()
    spacings = torch.tensor([disparity_range.spacing for disparity_range in ranges]).view(-1, 1, 1, 1)
    tolerances = spacings[neighbours.flatten()].to(device)
    is_match = (disparity_errors < tolerances) & (compute_border_distance(positions) > 0)
    is_consistent = is_match.unflatten(0, neighbours.shape).any(1)
    is_reliable = apply_box_blur((is_consistent & (cost < _MAX_MATCHING_COST)).float(), 5) > 0.7
    return DisparityMaps(disparity.cpu(), is_reliable.cpu(), spacings)


def _compute_matching_features(images: Tensor) -> Tensor:
    """(V, 4, H, W): locally normalized intensity, then log RGB, which is more distinctive across wide baselines."""
    grey = images.mean(1, keepdim=True)
    high_pass = grey - apply_box_blur(grey, 5)
    texture = high_pass * (apply_box_blur(high_pass * high_pass, 5) + 0.01**2).rsqrt()
    return torch.cat([0.5 * texture, (images + 0.05).log()], 1)


def _select_disparities(
    costs: Tensor, planes: Tensor, plane_counts: Tensor, priors: Tensor | None, backend: Backend
) -> Tensor:
    """Return (V, 2, H, W): the disparity of minimum aggregated cost, and its locally averaged matching cost.

    `costs` is (V, D, H, W), `planes` is (V, D) disparities, and `plane_counts` is (V,) counts without padding. A
    parabola through three adjacent costs interpolates between planes.
    """
    plane_counts, planes = plane_counts.view(-1, 1, 1, 1), planes[..., None, None]
    is_padding = torch.arange(planes.shape[1], device=planes.device)[:, None, None] >= plane_counts
    regularized_costs = costs + _PADDING_COST * is_padding
    if priors is not None:
        regularized_costs.add_((planes.log() - priors.to(planes.device).log()).abs_().clamp_(max=0.7), alpha=0.1)
    aggregated_costs = backend.aggregate_costs(regularized_costs)
    best_index = aggregated_costs.min(1, keepdim=True).indices.clamp(min=1).minimum(plane_counts - 2)
    previous_cost, best_cost, next_cost = (aggregated_costs.gather(1, best_index + step) for step in (-1, 0, 1))
    curvature = previous_cost + next_cost - 2 * best_cost
    offset = ((previous_cost - next_cost) / (2 * curvature).clamp(min=1e-6)).clamp(-0.5, 0.5)
    disparity = planes[:, :1] + (best_index + offset) * (planes[:, 1:2] - planes[:, :1])
    return torch.cat([disparity, apply_box_blur(costs.gather(1, best_index), 5)], 1)

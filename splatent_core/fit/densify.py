"""Adaptive density control: cloning, splitting and pruning Gaussians (Kerbl et al. 2023, section 5.2)."""

import math

import torch
from torch import Tensor

from ..ops.rotations import convert_quaternions_to_matrices
from ..raster.reference.projection import Splats
from .parameters import GaussianParameters

_SPLIT_SCALE_DIVISOR = 1.6
"""The two children of a split Gaussian have its scales divided by this value."""
_CHILD_OFFSET, _CHILD_LENGTH, _CHILD_WIDTH, _CHILD_OPACITY = 0.7, 0.62, 0.95, 0.8
"""For a split along an axis, relative to the parent. Together the two children have about its extent and opacity."""


class Densifier:
    """Accumulates per-Gaussian statistics, and resizes them with the N parameters and their Adam moments."""

    def __init__(self, parameters: GaussianParameters) -> None:
        self._parameters = parameters
        self._accumulators = parameters.values.new_zeros(3, len(parameters))
        """(3, N): the sum of screen-space gradient norms, the view count, and the maximum radius."""
        self.reallocation_count = 0
        """How many times the parameter tensor has been reallocated."""

    @property
    def statistics(self) -> Tensor:
        """(2, N) gradient norm sums and view counts, which the rasterizer's backward pass adds to in place."""
        return self._accumulators[:2]

    @property
    def state_tensors(self) -> list[Tensor]:
        """The tensors that a step modifies in place."""
        return [self._accumulators]

    @property
    def mean_grad2d(self) -> Tensor:
        """(N,): the mean screen-space gradient norm in NDC units, over the views in which the Gaussian was visible."""
        return self._accumulators[0] / self._accumulators[1].clamp(min=1)

    @property
    def max_radii2d(self) -> Tensor:
        """(N,): the maximum projected radius in pixels, at three standard deviations."""
        return self._accumulators[2]

    @torch.no_grad()
    def update_max_radii(self, splats: Splats) -> None:
        _, _, a, b, c, _ = splats.gaussians2d.unbind(1)
        min_eigenvalue = (a + c) / 2 - torch.hypot((a - c) / 2, b)
        radii = 3 * min_eigenvalue.clamp(min=1e-12).rsqrt() * (splats.compute_radii()[:, 0] > 0)
        self.max_radii2d.clamp_(min=radii.amax(0))

    def reset_statistics(self) -> None:
        self._accumulators.zero_()

    def select_for_growth(self, scores: Tensor, max_count: int, remaining_rounds: int) -> Tensor:
        """Return an (N,) mask of the highest `scores`, for growth to `max_count` by one factor in each round."""
        count = len(scores)
        added_count = round(count * (max_count / count) ** (1 / remaining_rounds)) - count
        indices = scores.topk(min(max(added_count, 0), count // 2), sorted=False).indices
        return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, indices, 1)

    def split_along_longest_axis(self, split_mask: Tensor) -> None:
        """Replace each Gaussian in the (N,) mask by two that lie along its longest axis. The image barely changes."""
        parameters, copy_counts = self._parameters, 1 + split_mask.long()
        last_copy_indices = (copy_counts.cumsum(0) - 1)[split_mask]
        self._select_gaussians(torch.repeat_interleave(copy_counts))
        log_scales = parameters["scales"][:, last_copy_indices]
        is_longest = torch.zeros_like(log_scales).scatter_(0, log_scales.argmax(0, keepdim=True), 1)
        rotations = convert_quaternions_to_matrices(parameters["quats"][:, last_copy_indices].T)
        offsets = _CHILD_OFFSET * (rotations * is_longest * log_scales.exp()).sum(1)
        log_scales += math.log(_CHILD_WIDTH) + is_longest * math.log(_CHILD_LENGTH / _CHILD_WIDTH)
        logits = (_CHILD_OPACITY * parameters["opacities"][:, last_copy_indices].sigmoid()).logit(1e-4)
        for indices, sign in (last_copy_indices - 1, -1), (last_copy_indices, 1):
            parameters["means"].index_add_(1, indices, offsets, alpha=sign)
            parameters["scales"].index_copy_(1, indices, log_scales)
            parameters["opacities"].index_copy_(1, indices, logits)
            # A child has half of its parent's gradient, and so a quarter of its second moment.
            parameters.moments[0].index_fill_(1, indices, 0)
            parameters.moments[1, :, indices] *= 0.25

    def clone_and_split(self, grow_mask: Tensor, split_scale_threshold: float) -> None:
        """Duplicate the Gaussians in the (N,) `grow_mask`.

        One whose largest scale exceeds `split_scale_threshold` is split, and the others are cloned. Copies are
        adjacent, which preserves the spatial order.
        """
        parameters, copy_counts = self._parameters, 1 + grow_mask.long()
        split_mask = grow_mask & (parameters["scales"].amax(0) > math.log(split_scale_threshold))
        last_copy_indices = copy_counts.cumsum(0) - 1
        self._select_gaussians(torch.repeat_interleave(copy_counts))
        split_indices = torch.cat([last_copy_indices[split_mask] - 1, last_copy_indices[split_mask]])
        new_indices = torch.cat([last_copy_indices[grow_mask], last_copy_indices[split_mask] - 1])
        parameters.moments.index_fill_(2, new_indices, 0)
        self._accumulators.index_fill_(1, new_indices, 0)
        log_scales = parameters["scales"][:, split_indices]
        rotations = convert_quaternions_to_matrices(parameters["quats"][:, split_indices].T)
        # Sampled on the CPU, so that a seed gives the same offsets on every device.
        offsets = log_scales.exp() * torch.randn(log_scales.shape).to(log_scales.device)
        parameters["means"].index_add_(1, split_indices, (rotations * offsets).sum(1))
        parameters["scales"].index_copy_(1, split_indices, log_scales - math.log(_SPLIT_SCALE_DIVISOR))

    def prune_gaussians(self, prune_mask: Tensor) -> None:
        """Remove the Gaussians in the (N,) `prune_mask`, unless that would remove all of them."""
        kept_indices = (~prune_mask).nonzero()[:, 0]
        if 0 < len(kept_indices) < len(prune_mask):
            self._select_gaussians(kept_indices)

    def find_low_opacity(self, threshold: float) -> Tensor:
        return self._parameters["opacities"][0].sigmoid() < threshold

    def reset_opacity(self, max_opacity: float) -> None:
        self._parameters["opacities"].clamp_(max=math.log(max_opacity / (1 - max_opacity)))
        self._parameters.reset_moments("opacities")

    def _select_gaussians(self, indices: Tensor) -> None:
        self._parameters.select_gaussians(indices)
        self._accumulators = self._accumulators.index_select(1, indices)
        self.reallocation_count += 1

"""Moves a predicted outline onto the subject's true outline in one photo, by a graph cut (Boykov and Jolly 2001)."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage, sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_flow
from torch import Tensor

from ...cameras import Size
from ...ops.images import resize_images
from .volume import compute_signed_distances, smooth_field

_BIN_COUNT = 24
"""Of the colour histograms, along each of three axes."""
_MIN_COLOUR_STD = 0.012
_EVIDENCE_SCALE, _MAX_LOCAL_EVIDENCE, _MAX_GLOBAL_EVIDENCE = 0.35, 3.0, 1.5
"""A pixel's evidence is its log-likelihood ratio times this scale, with one limit for each colour model."""
_EDGE_COST, _MIN_EDGE_COST = 4.0, 0.6
"""The cost of a cut between two pixels of equal colour, and the part of it that no contrast removes."""
_CONTACT_HEIGHT, _SHADOW_CHROMA_TOLERANCE = 2.0, 0.13
"""Below this height, a pixel is a shadow if its colour over its brightness is this close to the floor's."""
_MIN_FOREIGN_EVIDENCE, _CREVICE_HEIGHT = 1.0, 10.0
"""A colour with this log-likelihood ratio for the surroundings is foreign to the subject. Such a pixel may leave the
silhouette from any depth within it, if it is in a gap, or in a shadow below this height."""
_MAX_THIN_PART_EVIDENCE = 3.0
"""A thin part is not protected if its colour has this log-likelihood ratio for the surroundings."""
_CAPACITY_SCALE = 16
"""Costs are multiplied by this and rounded, as the solver needs integers."""
_RIPPLE_SIGMA, _MAX_RIPPLE, _EDGE_WIDTH = 4.0, 0.7, 1.4
"""In pixels: the length and height of the ripples that are smoothed out of an outline, and the width of its ramp."""


class OutlinePrior(NamedTuple):
    """Where a photo's outline is expected. Pixels outside the band, and unusable pixels, keep their predicted side."""

    distances: Tensor
    """(H, W) signed distances to the predicted outline in pixels, negative inside."""
    is_usable: Tensor
    heights: Tensor
    """(H, W) heights of the scene's surface above the noise of the floor, in voxels."""
    is_gap: Tensor
    """(H, W) bool: where the scene's surface lies behind the solid."""
    band_width: float
    weight: float
    """The cost of moving a pixel at the edge of the band to the other side."""

    @property
    def floor_weights(self) -> Tensor:
        """(H, W) in 0..1: 1 where the scene's surface is as low as the floor, and so may be the subject's shadow."""
        return (1 - self.heights / _CONTACT_HEIGHT).clamp(0, 1)

    def compute_sample_weights(self) -> Tensor:
        """Return (2, H, W) confidences that each pixel is on the subject, and that it is off it."""
        return (torch.stack([self.distances * (self.floor_weights - 1), self.distances]) / self.band_width).clamp(
            0, 1
        ).square() * self.is_usable


class ColourHistograms:
    """The colours of the subject and of its surroundings, over all photos."""

    def __init__(self) -> None:
        self._counts = torch.zeros(2, _BIN_COUNT**3)

    def add_samples(self, image: Tensor, weights: Tensor) -> None:
        """Count a (3, H, W) `image` with (2, H, W) `weights`: of the subject, then of the surroundings."""
        self._counts.index_add_(1, find_colour_bins(image).flatten(), weights.flatten(1))

    def compute_evidence_table(self) -> Tensor:
        """Return the log-likelihood ratio of each bin. It is positive for the subject's colours."""
        counts = ndimage.gaussian_filter(self._counts.view(2, *[_BIN_COUNT] * 3).numpy(), (0, 0.7, 0.5, 0.5))
        counts = torch.from_numpy(counts).flatten(1)
        subject, surroundings = (counts / counts.sum(1, keepdim=True).clamp(min=1e-6) + 1e-5).log()
        return subject - surroundings


def find_colour_bins(image: Tensor) -> Tensor:
    """Return (...) histogram bins of (3, ...) colours. Chroma is divided by brightness, so a shadow keeps it."""
    red, green, blue = image
    brightness = (red + green + blue) / 3
    chroma = torch.stack([red - green, (red + green) / 2 - blue]) / (brightness + 0.1)
    coordinates = torch.cat([brightness[None], 0.5 + 0.5 * chroma / (chroma.abs() + 0.4)])
    first, second, third = (coordinates * _BIN_COUNT).long().clamp_(0, _BIN_COUNT - 1)
    return (first * _BIN_COUNT + second) * _BIN_COUNT + third


def segment_image(image: Tensor, clean_plate: Tensor, prior: OutlinePrior, evidence_table: Tensor) -> Tensor:
    """Return the subject's (H, W) bool mask in a (3, H, W) `image`, whose background should match `clean_plate`."""
    global_evidence, band_width = evidence_table[find_colour_bins(image)], prior.band_width
    is_foreign, shadow_weights = global_evidence < -_MIN_FOREIGN_EVIDENCE, _match_shadows(image, clean_plate)
    # Few photos see through a gap, or into a crevice beneath the subject, so the solid may have filled it.
    is_outside, is_floor = prior.distances > 0, is_foreign & (shadow_weights > 0.3) & (prior.heights < _CREVICE_HEIGHT)
    is_crevice = is_floor & torch.from_numpy(
        ndimage.binary_propagation(is_outside.numpy(), mask=(is_outside | is_floor).numpy())
    )
    distances = prior.distances.masked_fill(~is_outside & (is_crevice | (prior.is_gap & is_foreign)), -1e-3)
    is_inside, is_free = distances < 0, (distances.abs() < band_width) & prior.is_usable
    # A thin part has no pixel deep inside it, so its distances are stretched. Otherwise the edge costs would remove it.
    depths = -torch.from_numpy(ndimage.minimum_filter(distances.numpy(), 2 * round(band_width) + 1))
    is_stretched = (
        is_inside & ~is_floor & (prior.heights > _CONTACT_HEIGHT) & (global_evidence > -_MAX_THIN_PART_EVIDENCE)
    )
    distances = torch.where(
        is_stretched, distances * (band_width / depths.clamp(0.1 * band_width, band_width)), distances
    )
    if not is_free.any():
        return is_inside
    subject_weights, background_weights = prior._replace(distances=distances).compute_sample_weights()
    subject_costs = _compute_local_costs(image, subject_weights, is_free, band_width)
    background_costs = _compute_local_costs(image - clean_plate, background_weights, is_free, band_width)
    evidence = (_EVIDENCE_SCALE * (background_costs - subject_costs)).clamp(-_MAX_LOCAL_EVIDENCE, _MAX_LOCAL_EVIDENCE)
    evidence += (_EVIDENCE_SCALE * global_evidence[is_free]).clamp(-_MAX_GLOBAL_EVIDENCE, _MAX_GLOBAL_EVIDENCE)
    shadow_weights *= prior.floor_weights.maximum(is_crevice) * (-global_evidence / _MIN_FOREIGN_EVIDENCE).clamp(0, 1)
    evidence += shadow_weights[is_free] * (-_MAX_LOCAL_EVIDENCE - _MAX_GLOBAL_EVIDENCE - evidence)
    evidence -= prior.weight * distances[is_free] / band_width
    return is_inside.masked_scatter(is_free, _solve_graph_cut(image, is_inside, is_free, evidence))


def convert_mask_to_alpha(mask: Tensor, size: Size) -> Tensor:
    """Return (H, W) antialiased alpha at `size`, with the steps and ripples of the bool `mask`'s outline removed."""
    distances = smooth_field(compute_signed_distances(mask), 1)
    smooth = smooth_field(distances, _RIPPLE_SIGMA)
    smooth = 2 * smooth - smooth_field(smooth, _RIPPLE_SIGMA)  # Unlike one blur, this does not shrink a curve.
    distances += (smooth - distances).clamp(-_MAX_RIPPLE, _MAX_RIPPLE)
    return (0.5 - resize_images(distances[None, None], size)[0, 0] * (size[0] / mask.shape[1] / _EDGE_WIDTH)).clamp(
        0, 1
    )


def _match_shadows(colours: Tensor, lit_colours: Tensor) -> Tensor:
    """Return (H, W) weights in 0..1 that are high where (3, H, W) `colours` are `lit_colours`, darkened."""
    brightness, lit_brightness = colours.mean(0) + 0.02, lit_colours.mean(0) + 0.02
    errors = ((colours + 0.02) / brightness - (lit_colours + 0.02) / lit_brightness).square().sum(0)
    return (brightness < 0.9 * lit_brightness) / (1 + (errors / _SHADOW_CHROMA_TOLERANCE**2).square())


def _compute_local_costs(image: Tensor, weights: Tensor, is_free: Tensor, band_width: float) -> Tensor:
    """Return each free pixel's negative log-likelihood, under a model of the colours near it with (H, W) `weights`."""
    stride, (rows, columns), (height, width) = max(round(band_width), 2), is_free.nonzero().T, is_free.shape
    cells = F.pad(
        torch.cat([torch.ones_like(image[:1]), image]) * weights.sqrt(), (0, -width % stride, 0, -height % stride)
    )
    cells = cells.unflatten(1, (-1, stride)).unflatten(3, (-1, stride)).permute(1, 3, 0, 2, 4).flatten(3)
    moments = torch.from_numpy(ndimage.gaussian_filter((cells @ cells.mT).numpy(), (1.5, 1.5, 0, 0), truncate=3))
    used_cells, cell_indices = (rows // stride * moments.shape[1] + columns // stride).unique(return_inverse=True)
    moments = moments.flatten(0, 1)[used_cells] + 1e-3 * moments.mean((0, 1))
    moments = moments / moments[:, :1, :1].clamp(min=1e-12)
    means = moments[:, 1:, :1]
    covariances = moments[:, 1:, 1:] - means * means.mT + _MIN_COLOUR_STD**2 * torch.eye(3)
    offsets = image[:, rows, columns].T[:, :, None] - means[cell_indices]
    squared_distances = (covariances.inverse()[cell_indices] * offsets * offsets.mT).sum((1, 2))
    # A Student's t distribution, whose heavy tails make a colour that fits neither side weak evidence.
    return 4 * (squared_distances / 5).log1p() + 0.5 * covariances.logdet()[cell_indices]


def _solve_graph_cut(image: Tensor, is_inside: Tensor, is_free: Tensor, evidence: Tensor) -> Tensor:
    """Return the (P,) labels of the free pixels that minimise the disagreement with `evidence` plus the edge costs."""
    count, (rows, columns) = len(evidence), is_free.nonzero().T
    source, sink, pixels = count, count + 1, torch.arange(count)
    nodes = torch.where(is_inside, source, sink).masked_scatter_(is_free, pixels)
    steps = torch.tensor([(0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (1, -1), (-1, 1), (-1, -1)])
    neighbours = [
        (start + step[:, None]).clamp(0, side - 1)
        for start, step, side in zip((rows, columns), steps.T, nodes.shape, strict=True)
    ]
    lengths = steps.float().norm(dim=1, keepdim=True)
    contrasts = (image[:, *neighbours] - image[:, None, rows, columns]).square().sum(0) / lengths.square()
    costs = (_MIN_EDGE_COST + _EDGE_COST / (1 + contrasts / (contrasts.mean() / 2 + 1e-6))) / lengths
    targets = nodes[*neighbours]
    evidence = evidence + (costs * ((targets == source).float() - (targets == sink).float())).sum(0)
    is_link, is_positive = targets < count, evidence > 0
    starts = torch.cat([pixels.expand(8, -1)[is_link], torch.where(is_positive, source, pixels)])
    ends = torch.cat([targets[is_link], torch.where(is_positive, pixels, sink)])
    capacities = (_CAPACITY_SCALE * torch.cat([costs[is_link], evidence.abs()])).round().int()
    graph = sparse.csr_matrix((capacities.numpy(), (starts.int().numpy(), ends.int().numpy())), (count + 2, count + 2))
    residual = graph - maximum_flow(graph, source, sink).flow
    labels = np.zeros(count + 2, bool)
    labels[breadth_first_order(residual > 0, source, return_predecessors=False)] = True
    return torch.from_numpy(labels[:count])

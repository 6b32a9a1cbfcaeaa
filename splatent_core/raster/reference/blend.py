"""Per-pixel blend weights of reference views, after unstructured lumigraph rendering (Buehler et al. 2001).

A reference's score is the product of its visibility, its ray weight and its photometric weight. Every term is
continuous in the camera pose, so camera paths do not flicker. In shapes, F counts target frames and K the references
per frame. Disparity is 1 / depth.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...cameras import Cameras
from ...ops.images import apply_box_blur
from ...surfaces import compute_norms
from ...warping import compute_border_distance, reproject_pixels, sample_images

DEPTH_TOLERANCE = 0.05
"""The relative depth behind a reference's surface at which a point's visibility falls to a quarter."""
BORDER_WIDTH = 0.02
"""Visibility fades to 0 at a reference's image border, over this fraction of its half-width."""
MIN_FACING, FULL_FACING = 0.02, 0.2
"""Visibility rises from 0 to 1 between these ratios of the reference's viewing cosine to the target's.

The cosines are to the surface normal, so a negative ratio means that the reference sees the back face.
"""
DISTANCE_COST, MIN_COST = 0.25, 0.003
"""In radians, both added to the angle between two rays: the cost per unit of pose distance, and a constant."""
COLOUR_TOLERANCE = 0.1
"""The RMS difference from the Gaussians' colour that halves a reference's score."""
MIN_SURFACE_ALPHA = 0.6
"""The GAP plane rises from 0 to 1 as the Gaussians' alpha in a reference falls from this value to 0."""
FULL_SUPPORT_VISIBILITY = 0.25
"""At or above this visibility, a pixel's blend weights sum to 1."""
MAX_REFERENCES_PER_PIXEL = 8

GUIDE_CHANNEL_COUNT = 8
"""A guide is a reference's low-resolution image of disparity, photo RGB, validity mask, rendered alpha and padding."""
VISIBILITY, RAY_WEIGHT, COLOUR_ERROR, GAP, SAMPLE_COLOUR, SAMPLE_PLANE_COUNT = 0, 1, 2, 3, 4, 7
"""The plane offset of each field in the result of `sample_references`, and the number of planes."""
BEST_VISIBILITY, GAP_VISIBILITY, VARIANCE, MEAN_COLOUR, SUMMARY_PLANE_COUNT = 0, 1, 2, 3, 6
"""The plane offset of each field in the summary of `compute_blend_weights`, and the number of planes."""


class Surface(NamedTuple):
    """The Gaussians rendered from F target cameras, as (F, C, h, w) planes at the cameras' size."""

    cameras: Cameras
    disparity: Tensor
    colour: Tensor
    plane_vectors: Tensor
    """(F, 3, h, w): the vector p of each pixel's tangent plane, where p · (point − camera centre) = 1."""


class ReferenceSet(NamedTuple):
    """K references for each of F frames."""

    guides: Tensor
    """(any, h, w, GUIDE_CHANNEL_COUNT)"""
    guide_indices: Tensor
    """(F, K) indices into `guides`."""
    transfers: Tensor
    """(F, K, 3, 4) matrices from a target pixel's (x, y, 1, disparity) to homogeneous reference coordinates."""
    baselines: Tensor
    """(F, K, 3): the target's camera centre minus the reference's."""
    distances: Tensor
    """(F, K) pose distances."""
    fade_weights: Tensor
    """(F, K) multipliers of visibility."""


def sample_references(surface: Surface, references: ReferenceSet) -> Tensor:
    """Reproject each target pixel into each reference and sample its guide. Returns (F, K, SAMPLE_PLANE_COUNT, h, w).

    The planes are VISIBILITY, in 0..1; RAY_WEIGHT, the inverse square of the angular cost; COLOUR_ERROR, the mean
    squared difference from the Gaussians' colour; GAP, which rises to 1 where the Gaussians are transparent in the
    reference; and the sampled RGB. Outside a reference's image, visibility and colour error are 0, and the other planes
    are finite but undefined.
    """
    disparity = surface.disparity[:, None]
    positions, expected_disparity = reproject_pixels(references.transfers, disparity)
    guides = references.guides.index_select(0, references.guide_indices.flatten()).movedim(-1, 1)
    guides = sample_images(guides, positions.flatten(0, 1)).unflatten(0, references.guide_indices.shape)
    reference_disparity, colours, usable, alpha = guides[:, :, :6].split([1, 3, 1, 1], 2)
    occlusion_depth = (reference_disparity / expected_disparity - 1).clamp(min=0) / DEPTH_TOLERANCE
    occlusion_weight = (1 + occlusion_depth.square()).square().reciprocal()
    border_weight = (compute_border_distance(positions) / BORDER_WIDTH).clamp(0, 1)

    baselines, target_rays = references.baselines[..., None, None], surface.cameras.compute_ray_directions()[:, None]
    reference_rays = torch.addcmul(target_rays, baselines, disparity)
    target_lengths, reference_lengths = compute_norms(target_rays), compute_norms(reference_rays).clamp(min=1e-12)
    facing = (
        (1 + (surface.plane_vectors[:, None] * baselines).sum(2, keepdim=True)) * target_lengths / reference_lengths
    )
    facing = ((facing - MIN_FACING) / (FULL_FACING - MIN_FACING)).clamp(0, 1)
    angles = compute_norms(reference_rays / reference_lengths - target_rays / target_lengths)
    fields = [
        occlusion_weight * border_weight * facing * usable * references.fade_weights[..., None, None, None],
        (angles + (DISTANCE_COST * references.distances + MIN_COST)[..., None, None, None]).square().reciprocal(),
        (colours - surface.colour[:, None]).square().mean(2, keepdim=True) * (border_weight > 0),
        (1 - alpha / MIN_SURFACE_ALPHA).clamp(min=0),
        colours,
    ]
    return torch.cat(fields, 2)


def compute_support(visibility: Tensor) -> Tensor:
    """The fraction of the references' detail to use, in 0..1, from the maximum visibility over references."""
    return (visibility / FULL_SUPPORT_VISIBILITY).clamp(max=1)


def compute_blend_weights(samples: Tensor) -> tuple[Tensor, Tensor]:
    """(F, K, h, w) weights and an (F, SUMMARY_PLANE_COUNT, h, w) summary, from the result of `sample_references`.

    A pixel's weights sum to `compute_support` of its maximum visibility. Only its MAX_REFERENCES_PER_PIXEL best
    references have weight, and a weight falls continuously to 0 before its reference is dropped. The summary holds the
    maximum visibility, the maximum of visibility times gap, and the weighted colour variance and mean.
    """
    visibility, ray_weights, errors, gaps = samples[:, :, :SAMPLE_COLOUR].unbind(2)
    scores = visibility * ray_weights / (1 + apply_box_blur(errors, 3) / COLOUR_TOLERANCE**2)
    if scores.shape[1] > MAX_REFERENCES_PER_PIXEL:
        scores = (scores - scores.topk(MAX_REFERENCES_PER_PIXEL + 1, dim=1).values[:, -1:]).clamp(min=0)
    weights, colours = scores / scores.sum(1, keepdim=True).clamp(min=1e-12), samples[:, :, SAMPLE_COLOUR:]
    mean, max_visibility = (weights[:, :, None] * colours).sum(1), visibility.amax(1, keepdim=True)
    variance = (weights * (colours - mean[:, None]).square().mean(2)).sum(1, keepdim=True)
    summary = torch.cat([max_visibility, (visibility * gaps).amax(1, keepdim=True), variance, mean], 1)
    return weights * compute_support(max_visibility), summary

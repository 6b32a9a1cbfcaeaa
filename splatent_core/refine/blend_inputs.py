"""Constructors for the inputs of `Backend.sample_references`, which reprojects frame pixels into reference views."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cameras import Cameras
from ..ops.images import apply_box_blur, resize_images
from ..raster.reference.backend import Backend
from ..raster.reference.blend import GUIDE_CHANNEL_COUNT, ReferenceSet, Surface
from ..splat import CoarseRender
from ..warping import UNIT_SIZE, compute_reprojection_matrices

BLEND_PIXEL_COUNT = 40_000
"""The pixel count at which blend weights are computed."""
MIN_VISIBILITY = 0.1
"""A pixel is a hole if its maximum visibility over the references is below this value."""


class ReferenceCandidates(NamedTuple):
    """K reference views for each of F frames. Each field is (F, K), on the device."""

    indices: Tensor
    distances: Tensor
    """Pose distances from the frame's camera."""
    fade_weights: Tensor
    """In 0..1. A reference's weight reaches 0 before it leaves the selection, which avoids popping."""


def create_surface(cameras: Cameras, render: CoarseRender, backend: Backend) -> Surface:
    """Resize `render` to the size of `cameras`, and add its smoothed tangent planes."""
    disparity, colour = resize_images(render.disparity, cameras.size), resize_images(render.colour, cameras.size)
    return Surface(cameras, disparity, colour, apply_box_blur(backend.compute_plane_vectors(cameras, disparity), 3))


def create_guides(disparity: Tensor, colour: Tensor, valid_mask: Tensor, alpha: Tensor) -> Tensor:
    """Interleave (N, C, h, w) planes into (N, h, w, GUIDE_CHANNELS). The last channels repeat as padding."""
    planes = torch.cat([disparity, colour, valid_mask, alpha], 1).unbind(1)
    return torch.stack([*planes, *planes[len(planes) - GUIDE_CHANNEL_COUNT :]], -1)


def create_reference_set(
    surface: Surface, unit_cameras: Cameras, candidates: ReferenceCandidates, guides: Tensor, guide_indices: Tensor
) -> ReferenceSet:
    """`candidates.indices` index `unit_cameras`, which have UNIT_SIZE. The (F, K) `guide_indices` index `guides`."""
    cameras, sources = surface.cameras, unit_cameras.select_on_device(candidates.indices.flatten(), UNIT_SIZE)
    baselines = cameras.centres[:, None] - sources.centres.view(len(cameras), -1, 3)
    return ReferenceSet(
        guides,
        guide_indices,
        compute_reprojection_matrices(cameras, sources),
        baselines,
        candidates.distances,
        candidates.fade_weights,
    )

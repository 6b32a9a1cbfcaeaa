"""Selecting a frame's reference photos: the nearest in pose, then others that cover the remaining regions."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras, compute_pose_distances, sample_diverse_views
from ..ops.images import resize_images
from ..raster.reference.blend import RAY_WEIGHT, VISIBILITY, Surface
from ..splat import Splatter
from ..warping import UNIT_SIZE
from .blend_inputs import ReferenceCandidates, create_guides, create_reference_set

_NEAREST_VIEW_COUNT, _NEAREST_EXTRA_COUNT, _COVERING_COUNT = 12, 6, 6
"""Extra views have their own quota: they are closely spaced, so they would cover less if they displaced views."""
MAX_REFERENCE_COUNT = _NEAREST_VIEW_COUNT + _NEAREST_EXTRA_COUNT + _COVERING_COUNT
_FADE_FRACTION = 0.2
"""A reference's weight falls to 0 over this fraction of the pose distance of the nearest unselected photo."""
_COVERAGE_VIEW_COUNT, _COVERAGE_PIXEL_COUNT, _PROBE_COUNT = 64, 2_500, 600
"""Coverage is estimated from this many diverse views of this many pixels, at this many probe pixels per frame."""
_MIN_COVERAGE = 0.001
"""A covering reference's weight rises from 0 at this fraction of the frame to 1 at twice this fraction."""


class ReferenceSelector:
    def __init__(self, splatter: Splatter, view_count: int) -> None:
        """The splatter's input cameras after the first `view_count` are extra views."""
        self._splatter, self._view_count = splatter, view_count

    def select_nearest(self, cameras: Cameras) -> ReferenceCandidates:
        """Select the nearest views and the nearest extra views for each of `cameras`, which are in the local space."""
        distances, groups = compute_pose_distances(cameras, self._splatter.input_cameras), []
        for start, end, max_count in (
            (0, self._view_count, _NEAREST_VIEW_COUNT),
            (self._view_count, distances.shape[1], _NEAREST_EXTRA_COUNT),
        ):
            if count := min(max_count, end - start):
                sorted_distances, order = F.pad(distances[:, start:end], (0, 1), value=torch.inf).sort(stable=True)
                cutoff = sorted_distances[:, count : count + 1].clamp(min=1e-6)
                fade_weights = ((1 - sorted_distances[:, :count] / cutoff) / _FADE_FRACTION).clamp(0, 1)
                groups.append((start + order[:, :count], sorted_distances[:, :count], fade_weights))
        return ReferenceCandidates(*(torch.cat(parts, 1) for parts in zip(*groups, strict=True)))

    def select_covering(self, surface: Surface, uncovered: Tensor) -> ReferenceCandidates | None:
        """Select the photos that best cover the (F, 1, h, w) `uncovered` mask. None if all are below the minimum."""
        if self._view_count <= _NEAREST_VIEW_COUNT or not uncovered.flatten(1).mean(1).max() > _MIN_COVERAGE:
            return None
        (indices, sources, guides), cameras = self._coverage_views, surface.cameras
        probe_cameras = cameras.scale_resolution(cameras.compute_downscale_factor(_PROBE_COUNT))
        probe_surface = Surface(
            probe_cameras,
            *(F.interpolate(planes, probe_cameras.size[::-1], mode="nearest-exact") for planes in surface[1:]),
        )
        distances = compute_pose_distances(cameras, sources)
        rows = torch.arange(len(sources), device=indices.device).expand_as(distances)
        references = create_reference_set(
            probe_surface, sources, ReferenceCandidates(rows, distances, torch.ones_like(distances)), guides, rows
        )
        samples = self._splatter.backend.sample_references(probe_surface, references)
        scores = samples[:, :, VISIBILITY] * samples[:, :, RAY_WEIGHT]
        # The fourth power assigns each probe mostly to its best photo, so each uncovered region selects its own photo.
        assignments = (scores / scores.amax(1, keepdim=True).clamp(min=1e-12)) ** 4 * samples[:, :, VISIBILITY]
        coverages, order = (
            (assignments * resize_images(uncovered, probe_cameras.size)).flatten(2).mean(2).sort(descending=True)
        )
        threshold = coverages[:, _COVERING_COUNT : _COVERING_COUNT + 1].clamp(min=_MIN_COVERAGE)
        fade_weights = (coverages[:, :_COVERING_COUNT] / threshold - 1).clamp(0, 1)
        if not (count := int((fade_weights > 0).sum(1).max())):
            return None
        return ReferenceCandidates(
            indices[order[:, :count]], distances.gather(1, order[:, :count]), fade_weights[:, :count]
        )

    @cached_property
    def _coverage_views(self) -> tuple[Tensor, Cameras, Tensor]:
        """The indices, unit-size cameras and low-resolution guide images of the views used to estimate coverage."""
        splatter = self._splatter
        indices = sample_diverse_views(splatter.scene.views.cameras, _COVERAGE_VIEW_COUNT)
        sources = splatter.input_cameras[indices]
        size = sources.scale_resolution(sources.compute_downscale_factor(_COVERAGE_PIXEL_COUNT)).most_common_size
        sources = sources.resize_to([size] * len(sources))
        disparity = torch.cat(
            [splatter.render_coarse(sources[batch], 1).disparity for batch in splatter.split_batches(sources)]
        )
        ones = torch.ones_like(disparity)
        guides = create_guides(disparity, ones.expand(-1, 3, -1, -1), ones, ones)
        return torch.tensor(indices, device=disparity.device), sources.resize_to([UNIT_SIZE] * len(sources)), guides

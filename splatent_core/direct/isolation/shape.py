"""Estimates a subject's solid shape, and from it a matte for each photo.

The Gaussians' depth gives a first solid. Its silhouettes are moved onto the outlines in the photos, and those outlines
carve the next solid. One photo's error is outvoted in 3D, so the mattes agree between views and have no stray parts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from scipy import ndimage
from torch import Tensor

from ...cameras import Cameras, sample_diverse_views
from ...errors import SplatentError
from ...gaussians import Gaussians
from ...ops.images import fill_holes, resize_images
from ...progress import Progress, map_progress_range, track_progress
from ...scene import Plane
from ...splat import Splatter
from ...warping import unproject_disparity
from .photos import SubjectPhoto, SubjectPhotos
from .segmentation import ColourHistograms, OutlinePrior, convert_mask_to_alpha, segment_image
from .volume import VoxelGrid, carve_silhouettes, compute_signed_distances, fuse_depth_maps, smooth_field

_KEY_VIEW_COUNT, _KEY_PIXEL_COUNT, _MAX_MATTE_PIXEL_COUNT = 24, 40_000, 200_000
"""The solid is carved by this many diverse views."""
_VIEWS_PER_OUTLIER, _VIEWS_PER_LOW_OUTLIER, _LOW_HEIGHT = 5, 12, 8.0
"""What the depth maps show as solid is carved only if more than one in this many outlines exclude it. Fewer are
needed below this height in voxels, where the floor makes false surfaces, and of masks that are followed exactly."""
_MATTE_BATCH_SIZE = 16
_ROUNDS, _FINAL_ROUND = ((4.0, 2.0), (3.0, 2.5), (2.5, 3.0)), (2.0, 5.0)
"""How far an outline may move, in voxels, and the weight of the prediction: for carving, and for the mattes."""
_HULL_MARGIN, _HINT_MARGIN = 3.0, 3.0
"""In voxels: how far the first solid may lie outside the convex hull of the subject, and any solid outside a hint."""
_MAX_FLOOR_HEIGHT = 6.0
"""The floor's level is measured from the surfaces within this many voxels of the support."""
_OCCLUDER_DISTANCE = 6.0
"""A surface hides the subject if it is this many voxels in front of it, and half as many outside it."""


class _Silhouette(NamedTuple):
    alpha: Tensor
    depth: Tensor
    """Both are (h, w), on the host."""


class SubjectShape:
    """Holds the solid on the host. The backend only renders. All lengths in fields are in voxels."""

    def __init__(
        self, splatter: Splatter, points: Tensor, support: Plane | None, up: Tensor, masks: Mapping[int, Tensor]
    ) -> None:
        """(P, 3) `points` lie on the subject. `masks` are (H, W) uint8 by view index, and are followed exactly."""
        self._backend, self._points, self.support, self._masks = splatter.backend, points, support, masks
        cameras, means = splatter.input_cameras.to_device(points.device), splatter.scene.gaussians.means
        pixel_sizes = (cameras.centres - points.mean(0)).norm(dim=1) / cameras.K[:, 0, 0]
        self.grid = grid = VoxelGrid.from_points(points, support.normal if support else up, float(pixel_sizes.median()))
        self._hull = grid.compute_hull_distances(points) - _HULL_MARGIN
        self._floor_margin = 0.5 + support.noise / grid.voxel_size if support and not masks else 0
        is_subject = (grid.sample_field(self._hull, means) < 0) & (self._compute_heights(means) > self._floor_margin)
        self.photos = SubjectPhotos(splatter, points, is_subject, masks)
        self._inflation = 0.5
        """How far the solid's rendered silhouettes lie outside the photos' outlines."""

    def estimate_solid(self, hints: Sequence[tuple[Cameras, Tensor]], progress: Progress) -> None:
        """`hints` pair a local camera on the host with a rough (H, W) bool mask, which the solid stays near."""
        indices = sorted(self._masks) or list(range(len(self.photos.cameras)))
        indices = [indices[i] for i in sample_diverse_views(self.photos.cameras[indices], _KEY_VIEW_COUNT)]
        for index in track_progress(indices, map_progress_range(progress, 0, 0.2)):
            self.photos.render_window(index)
        grid, photos = self.grid, [self.photos.load_photo(index, _KEY_PIXEL_COUNT) for index in indices]
        self._shift_support_to_floor(photos)
        cameras, floor = [photo.camera for photo in photos], -self._compute_heights(grid.centres)
        hint_cameras, hint_maps = [hint[0] for hint in hints], [compute_signed_distances(hint[1]) for hint in hints]
        hint_hulls = carve_silhouettes(grid, floor < 1, hint_cameras, hint_maps, len(hints) // 4)
        limit = (hint_hulls[-1] - _HINT_MARGIN).maximum(floor - 0.5)
        is_candidate = (self._hull < 0) & (floor < 0) & (limit < 0)
        fused = fuse_depth_maps(grid, is_candidate, cameras, [1 / photo.disparity for photo in photos])
        self._set_field(smooth_field(self._compute_distances(fused.maximum(floor + self._floor_margin)), 0.5))
        self._observed_field = smooth_field(self._compute_distances(fused), 0.5)
        is_strict = (floor > -_LOW_HEIGHT) | bool(self._masks)
        for round_index, (band_width, prior_weight) in enumerate(_ROUNDS):
            start, end = (0.3 + 0.7 * count / len(_ROUNDS) for count in (round_index, round_index + 1))
            distance_maps = self._find_outlines(
                photos, band_width, prior_weight, map_progress_range(progress, start, end)
            )
            bound = (self._field - band_width).maximum(limit)
            hulls = carve_silhouettes(grid, bound < 2, cameras, distance_maps, len(photos) // _VIEWS_PER_OUTLIER)
            field = torch.where(is_strict, hulls[len(photos) // _VIEWS_PER_LOW_OUTLIER], hulls[-1])
            # Where the depth maps also show empty space, one photo's outline is enough to carve.
            field = field.maximum(hulls[0].minimum(self._observed_field))
            self._set_field(smooth_field(field.maximum(bound).clamp(-4, 4), 0.6))

    def create_mattes(self, progress: Progress) -> list[Tensor]:
        """Return the (2, h, w) alpha and validity of each view's window."""
        mattes, count = list[Tensor](), len(self.photos.cameras)
        for indices in torch.arange(count).split(_MATTE_BATCH_SIZE):
            progress(len(mattes), count)
            inputs = []
            for index in indices.tolist():
                self.photos.render_window(index)
                photo = self.photos.load_photo(index, _MAX_MATTE_PIXEL_COUNT)
                inputs.append((index, photo, self._render_silhouette(photo)))
            batch_progress = map_progress_range(progress, len(mattes) / count, (len(mattes) + len(inputs)) / count)
            mattes += self._backend.map_tasks(lambda arguments: self._create_matte(*arguments), inputs, batch_progress)
        return mattes

    def find_inside_points(self, points: Tensor, margin: float) -> Tensor:
        """Return the (P,) mask of the (P, 3) `points` above the support and within `margin` voxels of the solid."""
        distances = self.grid.sample_field(self._field, points) + self._inflation
        return (distances < margin) & (self._compute_heights(points) > -margin)

    def create_surface_discs(self, inset: float) -> Gaussians:
        """Return discs that close the subject's surface, `inset` voxels beneath it.

        Silhouettes cannot show a concavity, so the depth maps take part.
        """
        return self.grid.create_surface_discs((self._field + self._inflation).maximum(self._observed_field) + inset)

    def _shift_support_to_floor(self, photos: list[SubjectPhoto]) -> None:
        """Move the support to the floor that is rendered around the subject. A glossy floor's Gaussians lie deeper."""
        points = torch.cat(
            [unproject_disparity(p.camera, p.disparity[None, None])[0, :, ::4, ::4].flatten(1).T for p in photos]
        )
        heights = self._compute_heights(points)
        is_near = self.grid.find_covered_points(points) & (self.grid.sample_field(self._hull, points) > 0)
        heights = heights[is_near & (heights.abs() < _MAX_FLOOR_HEIGHT)]
        if self.support and len(heights) >= 100:
            shift = heights.median() * self.grid.voxel_size
            self.support = replace(self.support, origin=self.support.origin + shift * self.support.normal)

    def _compute_heights(self, points: Tensor) -> Tensor:
        if self.support is None:
            return torch.full_like(points[..., 0], 1e3)
        return self.support.compute_heights(points) / self.grid.voxel_size

    def _compute_distances(self, field: Tensor) -> Tensor:
        is_solid = self.grid.extract_solid(field, self._points)
        if not is_solid.any():
            raise SplatentError("The subject has no solid shape in this scene. Connect a mask that shows it.")
        return compute_signed_distances(is_solid)

    def _set_field(self, field: Tensor) -> None:
        distances = self._compute_distances(field)
        # Near the surface, `field` is more exact than a distance transform of whole voxels.
        is_near = (distances.abs() < 1) & ((field < 0) == (distances < 0))
        self._field = torch.where(is_near, field.clamp(-1, 1), distances)
        self._discs = self.grid.create_surface_discs(self._field).to(self._backend.device)

    def _find_outlines(
        self, photos: list[SubjectPhoto], band_width: float, prior_weight: float, progress: Progress
    ) -> list[Tensor]:
        """Return each photo's (h, w) signed distances to the subject's outline in pixels, NaN where it is hidden."""
        inputs = [(photo, self._render_silhouette(photo)) for photo in photos]
        predict = partial(self._estimate_outline, band_width=band_width, weight=prior_weight)
        priors = self._backend.map_tasks(lambda pair: predict(*pair), inputs, map_progress_range(progress, 0, 0.2))
        histograms = ColourHistograms()
        for photo, prior in zip(photos, priors, strict=True):
            histograms.add_samples(photo.image, prior.compute_sample_weights())
        self._evidence_table = histograms.compute_evidence_table()

        def find_outline(index: int) -> Tensor:
            distances = compute_signed_distances(self._segment_photo(photos[index], priors[index]))
            return distances.masked_fill_(~priors[index].is_usable, torch.nan)

        distance_maps = self._backend.map_tasks(find_outline, range(len(photos)), map_progress_range(progress, 0.2, 1))
        shifts = [
            (distances - prior.distances)[prior.distances.abs() < 1] / self._get_voxel_width(photo)
            for photo, prior, distances in zip(photos, priors, distance_maps, strict=True)
        ]
        self._inflation += float(torch.cat(shifts).nanmedian().nan_to_num())
        return distance_maps

    def _segment_photo(self, photo: SubjectPhoto, prior: OutlinePrior) -> Tensor:
        if photo.mask is not None:
            return photo.mask > 0.5
        clean_plate = photo.clean_plate
        if self.support:  # No photo saw the support beneath the subject, where the Gaussians have the subject's colour.
            origin, rays = photo.camera.centres[0], photo.camera.compute_ray_directions()[0].flatten(1).T
            depths = -self.support.compute_heights(origin) / (rays @ self.support.normal).clamp(max=-1e-6)
            points = origin + depths[:, None] * rays + self.grid.voxel_size * self.support.normal
            weights = (self.grid.sample_field(self._field, points) > 0.5).float().view(1, 1, *photo.disparity.shape)
            clean_plate = fill_holes(clean_plate * weights, weights)[0]
        return segment_image(photo.image, clean_plate, prior, self._evidence_table)

    def _create_matte(self, index: int, photo: SubjectPhoto, silhouette: _Silhouette) -> Tensor:
        window, prior = self.photos.windows[index], self._estimate_outline(photo, silhouette, *_FINAL_ROUND)
        if index in self._masks:
            alpha = window.read_image(self._masks[index][..., None])
        else:
            alpha = convert_mask_to_alpha(self._segment_photo(photo, prior), window.camera.size)[None]
        is_usable = resize_images(prior.is_usable[None, None].float(), window.camera.size)[0] > 0.99
        return torch.cat([alpha, is_usable.float()])

    def _get_voxel_width(self, photo: SubjectPhoto) -> float:
        """Return the width of a voxel at the subject, in the photo's pixels."""
        distance = (photo.camera.centres[0] - self._points.mean(0)).norm()
        return min(max(self.grid.voxel_size * float(photo.camera.K[0, 0, 0] / distance), 1), 8)

    def _render_silhouette(self, photo: SubjectPhoto) -> _Silhouette:
        backend = self._backend
        disparity, alpha = backend.render_gaussians(self._discs, photo.camera.to_device(backend.device))[0, 3:].cpu()
        return _Silhouette(alpha, alpha / disparity.clamp(min=1e-9))

    def _estimate_outline(
        self, photo: SubjectPhoto, silhouette: _Silhouette, band_width: float, weight: float
    ) -> OutlinePrior:
        voxel_width, is_inside = self._get_voxel_width(photo), silhouette.alpha > 0.8
        distances = compute_signed_distances(is_inside) + self._inflation * voxel_width
        points = unproject_disparity(photo.camera, photo.disparity[None, None])[0].movedim(0, 2)
        gaps = (1 / photo.disparity - silhouette.depth) / self.grid.voxel_size
        clearances = torch.zeros_like(gaps).masked_scatter_(
            is_inside, self.grid.sample_field(self._field, points[is_inside])
        )
        is_hidden = (gaps < -_OCCLUDER_DISTANCE) & (clearances > _OCCLUDER_DISTANCE / 2)
        if is_hidden.any():
            width = 2 * round(voxel_width) + 1
            is_hidden = torch.from_numpy(
                ndimage.maximum_filter(ndimage.minimum_filter(is_hidden.numpy(), width), 2 * width + 1)
            )
        heights = self._compute_heights(points) - self._floor_margin
        is_gap = (gaps > 1) & ((heights < 0) | (clearances > 1))
        return OutlinePrior(distances, photo.is_usable & ~is_hidden, heights, is_gap, band_width * voxel_width, weight)

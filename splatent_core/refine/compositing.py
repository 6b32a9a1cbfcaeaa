"""Reference Refine: image-based rendering that warps detail from the input photos, without trained weights."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..cameras import Cameras
from ..frames import FrameBatch
from ..ops.images import apply_box_blur, resize_images
from ..ops.tensors import get_constant
from ..raster.reference.blend import MEAN_COLOUR, SAMPLE_PLANE_COUNT, VISIBILITY, ReferenceSet, Surface, compute_support
from ..raster.reference.warp import Composition, WarpLayer
from ..splat import CoarseRender, Splatter
from .blend_inputs import BLEND_PIXEL_COUNT, MIN_VISIBILITY, ReferenceCandidates, create_reference_set, create_surface
from .holes import create_hole_mask, estimate_smear
from .reference_cache import ReferenceCache, decode_alpha, encode_alpha
from .reference_selection import MAX_REFERENCE_COUNT, ReferenceSelector

_HALF_CONFIDENCE_COLOUR_STD = 0.08
"""The confidence is halved where the references' colours have this standard deviation."""
_SINGLE_PHOTO_HOLE_THRESHOLD = 0.97
"""With one photo, every disocclusion is a hole, however thin, and so is its border: no other reference corrects it."""
_MIN_MIP_LEVEL = 0.3
"""Below this log2 minification, a source is not prefiltered, because bicubic sampling barely aliases there."""
_EDGE_GAIN, _MAX_EDGE_GAIN = 2.5, 5.0
"""The slope of a warped outline is multiplied by the first value times its magnification, up to the second."""
_MIN_COLOUR_ALPHA = 0.1
"""As warped alpha falls towards this value, the Gaussians' colour replaces the warped colour, which is noise there."""


class ReferenceCompositor:
    """Blends warped reference photos over a coarse render of the Gaussians.

    Every weight is continuous in the camera pose and no state carries over between frames, so paths do not flicker. The
    only dependence on other frames is the working resolution, which uses the path's shortest focal length: a frame of a
    zoom can differ slightly from the same camera rendered alone.
    """

    def __init__(self, splatter: Splatter, path: Cameras) -> None:
        """`path` holds the cameras of all frames, in the local space."""
        merged_scene = splatter.scene.merge_extra_views()
        source = splatter if merged_scene is splatter.scene else Splatter(merged_scene, splatter.backend)
        self._splatter, self._backend, self._input_cameras = splatter, splatter.backend, source.input_cameras
        self._selector, self._cache = ReferenceSelector(source, len(splatter.input_cameras)), ReferenceCache(source)
        self._blend_scale = self._input_cameras.compute_downscale_factor(BLEND_PIXEL_COUNT)
        self._photo_pixel_count = math.prod(self._input_cameras.most_common_size)
        # The median focal length of the inputs over the shortest of the path, both in pixels.
        self._focal_ratio = float(
            self._input_cameras.K[:, 0, 0].sort().values[len(self._input_cameras) // 2] / path.K[:, 0, 0].amin()
        )

    def estimate_frame_bytes(self, cameras: Cameras) -> int:
        """Return the peak memory of one frame's coarse render and blend weights."""
        pixel_count = cameras.max_pixel_count * self._get_scales(cameras)[1] ** 2
        sample_bytes = 4 * (2 * SAMPLE_PLANE_COUNT + 1) * MAX_REFERENCE_COUNT
        return self._splatter.estimate_frame_bytes(cameras) + round(sample_bytes * pixel_count)

    def render_batch(self, cameras: Cameras, gains: Tensor) -> FrameBatch:
        """Render F cameras of one size in the local space, with (F, 3, 1, 1) exposure `gains`."""
        scene, backend, (render_scale, blend_scale) = self._splatter.scene, self._backend, self._get_scales(cameras)
        render = self._splatter.render_coarse(cameras, render_scale)
        if render_scale > 1:
            render = CoarseRender(*(resize_images(planes, cameras.size) for planes in render))
        surface = create_surface(cameras.scale_resolution(blend_scale), render, backend)
        alpha = resize_images(render.alpha, surface.cameras.size)
        surface_mask = (2 * alpha).clamp(max=1)
        indices, transfers, samples = self._sample_references(cameras, surface, surface_mask)
        weights, summary = backend.compute_blend_weights(samples)
        smear = estimate_smear(samples, weights, surface.plane_vectors)
        del samples

        best_visibility, gap_visibility, variance, _ = summary.tensor_split([1, 2, MEAN_COLOUR], 1)
        support, observed = compute_support(best_visibility), (best_visibility / (2 * MIN_VISIBILITY)).clamp(max=1)
        confidence = support * surface_mask / (1 + apply_box_blur(variance, 3) / _HALF_CONFIDENCE_COLOUR_STD**2)
        if scene.views.has_transparent_background:  # The background is known to be empty, and has no depth for warping.
            coverage = (5 * surface_mask).clamp(max=1)
            weights, support = weights * coverage, support * coverage
            observed, confidence = observed.maximum(1 - alpha), confidence + 1 - surface_mask
        elif not scene.is_isolated_object:
            # Low alpha that a reference's own camera also renders is an error of the fit, not an unobserved region.
            observed = observed * surface_mask.maximum(compute_support(gap_visibility))
        observed = apply_box_blur(observed, 3)
        if scene.views.has_transparent_background:  # Inpainting would spread the white background onto the object.
            fill = torch.cat([surface.colour, torch.ones_like(observed)], 1)
        else:
            colour = surface.colour.lerp(summary[:, MEAN_COLOUR:], support)
            fill = torch.cat([backend.fill_holes(colour * observed, observed), observed], 1)

        (width, height), (blend_width, blend_height) = cameras.size, surface.cameras.size
        layers = self._choose_layers(cameras, surface, indices, transfers, weights)
        composition = Composition(
            cameras.size,
            render.colour,
            render.disparity,
            weights,
            fill,
            transfers * get_constant((blend_width / width, blend_height / height, 1, 1), transfers),
            layers[0],
            gains.flatten(1),
            _SINGLE_PHOTO_HOLE_THRESHOLD,
        )
        images, holes, disparity = backend.compose_frames(composition)
        if len(self._input_cameras) > 1:
            holes = create_hole_mask(observed, smear * alpha if scene.is_isolated_object else smear, cameras.size)
        batch = FrameBatch(images, holes, disparity, confidence[:, 0])
        if not scene.is_isolated_object:
            return batch
        if scene.views.has_transparent_background:
            planes = encode_alpha(render.alpha).repeat(1, 3, 1, 1)
            composition = composition._replace(
                colour=planes, layers=layers[1], gains=torch.ones_like(composition.gains)
            )
            alpha = decode_alpha(backend.compose_frames(composition)[0][:, :1])
            if scene.is_subject_alone and scene.background:
                image, alpha = self._sharpen_outline(batch.image, alpha, render)
                batch = replace(batch, image=image)
        else:  # With no mattes there is only the rendered alpha, whose blurred edges would include background.
            alpha = resize_images(render.alpha, cameras.size).clamp(0, 1)
            alpha = apply_box_blur((backend.snap_to_edges(alpha + 0.1, batch.image) > 0.6).float(), 3)
        return self._splatter.add_alpha(batch, alpha[:, 0].clamp(0, 1), cameras)

    def _sharpen_outline(self, image: Tensor, alpha: Tensor, render: CoarseRender) -> tuple[Tensor, Tensor]:
        """Return `image` over white and its (F, 1, H, W) `alpha`, with the references' outlines merged into one."""
        coarse_colour = (render.colour - 1 + render.alpha) / render.alpha.clamp(min=1e-3)
        prior = resize_images(coarse_colour.clamp_(0, 1), (image.shape[3], image.shape[2]))
        weight = _MIN_COLOUR_ALPHA * (1 - alpha).clamp(0, 1)
        colour = prior.mul_(weight).add_(image).add_(alpha - 1).div_(alpha.clamp(min=0) + weight).clamp_(0, 1)
        gain = min(_EDGE_GAIN * max(1 / self._focal_ratio, 1), _MAX_EDGE_GAIN)
        # The blur removes the specks that warping leaves at depth edges.
        alpha = apply_box_blur(alpha, 3).sub_(0.5).mul_(gain).add_(0.5).clamp_(0, 1)
        return colour.sub_(1).mul_(alpha).add_(1), alpha

    def _get_scales(self, cameras: Cameras) -> tuple[float, float]:
        """Return the resolutions of the coarse render and of the blend weights, as factors of the frame size.

        A frame of any size is rendered with the pixel count used for an input photo. The render then has the same
        frequency band that was subtracted from the photos, and the Gaussians' screen-space dilation is the same. A
        large frame gets more pixels if the path has a short focal length.
        """
        factor = max((self._photo_pixel_count / cameras.max_pixel_count) ** 0.5, min(self._focal_ratio, 1))
        return self._splatter.scene.render_scale * factor, min(self._blend_scale * factor, 1)

    def _sample_references(
        self, cameras: Cameras, surface: Surface, surface_mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the references' (F, K) input indices, (F, K, 3, 4) reprojection matrices, and sampled planes."""

        def sample_candidates(candidates: ReferenceCandidates) -> tuple[Tensor, Tensor, Tensor]:
            references = self._load_references(surface, candidates)
            return candidates.indices, references.transfers, self._backend.sample_references(surface, references)

        nearest = sample_candidates(self._selector.select_nearest(cameras))
        uncovered = (1 - compute_support(nearest[2][:, :, VISIBILITY].amax(1, keepdim=True))) * surface_mask
        if not (covering := self._selector.select_covering(surface, uncovered)):
            return nearest
        additional = sample_candidates(covering)
        additional[2][:, :, VISIBILITY] *= uncovered
        indices, transfers, samples = (torch.cat(pair, 1) for pair in zip(nearest, additional, strict=True))
        return indices, transfers, samples

    def _load_references(self, surface: Surface, candidates: ReferenceCandidates) -> ReferenceSet:
        unique_indices, rows = candidates.indices.cpu().unique(return_inverse=True)
        guides, rows = self._cache.get_guides(unique_indices.tolist()), rows.to(self._backend.device, non_blocking=True)
        return create_reference_set(surface, self._cache.unit_cameras, candidates, guides, rows)

    def _choose_layers(
        self, cameras: Cameras, surface: Surface, indices: Tensor, transfers: Tensor, weights: Tensor
    ) -> list[list[list[WarpLayer]]]:
        """Return each frame's references of nonzero weight, at the mip levels that match their minification.

        The first list of frames is for the colour, and a second one is for the alpha of cut-out photos.
        """
        pixels = surface.cameras.create_pixel_grid().expand(len(cameras), -1, -1, -1)
        moments = weights.flatten(2) @ torch.cat([pixels, surface.disparity], 1).flatten(2).mT
        # A reprojection matrix's last row gives source depth over frame depth. `depth_ratios` is its weighted mean.
        weight_sums = moments[..., 2]
        depth_ratios = (transfers[:, :, 2] * moments).sum(2) / weight_sums
        minification = self._input_cameras.K[indices, 0, 0] / (cameras.K[:, :1, 0] * depth_ratios)
        entries: list[list[tuple[int, tuple[int, int], float]]] = []
        for frame in torch.stack([indices.to(weight_sums), weight_sums, minification], 2).tolist():
            entries.append(
                [
                    (reference, (int(index), level), factor)
                    for reference, (index, weight_sum, source_minification) in enumerate(frame)
                    if weight_sum > 0
                    for level, factor in _select_mip_levels(source_minification)
                ]
            )
        sources = self._cache.get_details({key for frame in entries for _, key, _ in frame})
        return [
            [
                [WarpLayer(reference, sources[key][part], factor) for reference, key, factor in frame]
                for frame in entries
            ]
            for part in range(1 + self._splatter.scene.views.has_transparent_background)
        ]


def _select_mip_levels(minification: float) -> list[tuple[int, float]]:
    """Return one or two (mip level, weight) pairs. The weights sum to 1 and are continuous in `minification`."""
    level = math.log2(min(minification, 2**12)) if minification > 1 else 0
    level = max((level - _MIN_MIP_LEVEL) / (1 - _MIN_MIP_LEVEL), 0) if level < 1 else level
    fraction = level % 1
    return [(int(level), 1 - fraction), (int(level) + 1, fraction)][: 2 if fraction else 1]

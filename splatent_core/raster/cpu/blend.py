"""Sampling of reference views and their per-pixel blend weights, vectorised over 16 pixels of a row.

Shapes have F frames of K references each. A guide is a reference's low-resolution (h, w, 8) image of disparity, RGB,
usable mask, alpha and two channels of padding.
"""

import numpy as np
import torch
from torch import Tensor

from ..reference.blend import (
    BEST_VISIBILITY,
    BORDER_WIDTH,
    COLOUR_ERROR,
    COLOUR_TOLERANCE,
    DEPTH_TOLERANCE,
    DISTANCE_COST,
    FULL_FACING,
    FULL_SUPPORT_VISIBILITY,
    GAP,
    GAP_VISIBILITY,
    GUIDE_CHANNEL_COUNT,
    MAX_REFERENCES_PER_PIXEL,
    MEAN_COLOUR,
    MIN_COST,
    MIN_FACING,
    MIN_SURFACE_ALPHA,
    RAY_WEIGHT,
    SAMPLE_COLOUR,
    SAMPLE_PLANE_COUNT,
    SUMMARY_PLANE_COUNT,
    VARIANCE,
    VISIBILITY,
    ReferenceSet,
    Surface,
)
from .buffers import to_numpy
from .jit import FloatArray, compile_inline, compile_kernel
from .simd.arithmetic import absolute, broadcast, clamp, floor, mask_greater, select_greater, sqrt
from .simd.memory import gather_8, load, load_partial, store, store_partial
from .simd.transfer import reproject_pixels
from .simd.vector import LANE_INDICES, SIMD_WIDTH, SimdFloat
from .tasks import TaskQueue, claim_tasks, get_band
from .threads import count_bands_per_image, launch_kernel

type Vec3 = tuple[SimdFloat, SimdFloat, SimdFloat]


def sample_references(surface: Surface, references: ReferenceSet) -> Tensor:
    """(F, K, 7, h, w): each reference's visibility, ray weight, colour error, gap and RGB per pixel."""
    (frame_count, reference_count), (height, width) = references.guide_indices.shape, surface.disparity.shape[2:]
    samples = np.empty((frame_count, reference_count, SAMPLE_PLANE_COUNT, height, width), np.float32)
    band_count = count_bands_per_image(frame_count)
    planes = tuple(map(to_numpy, (*surface[1:], surface.cameras.back_projections)))
    launch_kernel(
        _sample_guides,
        samples[..., 0, 0, 0].size * band_count,
        planes,
        tuple(map(to_numpy, references)),
        samples,
        band_count,
    )
    return torch.from_numpy(samples)


def compute_blend_weights(samples: Tensor) -> tuple[Tensor, Tensor]:
    """(F, K, h, w) weights and (F, 6, h, w) statistics, from the result of `sample_references`."""
    (frame_count, reference_count, _, *area), band_count = samples.shape, 2 * count_bands_per_image(len(samples))
    weights, summary = (
        np.empty((frame_count, planes, *area), np.float32) for planes in (reference_count, SUMMARY_PLANE_COUNT)
    )
    launch_kernel(_normalize_scores, frame_count * band_count, to_numpy(samples), weights, summary, band_count)
    return torch.from_numpy(weights), torch.from_numpy(summary)


@compile_inline
def _select_max(first: SimdFloat, second: SimdFloat) -> SimdFloat:
    return select_greater(first, second, first, second)


@compile_inline
def _load_vec3(planes: FloatArray, offset: int, stride: int, remaining: int) -> Vec3:
    return (
        load_partial(planes, offset, remaining),
        load_partial(planes, offset + stride, remaining),
        load_partial(planes, offset + 2 * stride, remaining),
    )


@compile_inline
def _dot(first: Vec3, second: Vec3) -> SimdFloat:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


@compile_inline
def _combine_linear(first: Vec3, first_scale: SimdFloat, second: Vec3, second_scale: SimdFloat) -> Vec3:
    return (
        first[0] * first_scale + second[0] * second_scale,
        first[1] * first_scale + second[1] * second_scale,
        first[2] * first_scale + second[2] * second_scale,
    )


@compile_inline
def _interpolate_channels(
    first: tuple[SimdFloat, ...], second: tuple[SimdFloat, ...], fraction: SimdFloat
) -> tuple[SimdFloat, ...]:
    """Linear interpolation of the six guide channels that are not padding."""
    return (
        first[0] + (second[0] - first[0]) * fraction,
        first[1] + (second[1] - first[1]) * fraction,
        first[2] + (second[2] - first[2]) * fraction,
        first[3] + (second[3] - first[3]) * fraction,
        first[4] + (second[4] - first[4]) * fraction,
        first[5] + (second[5] - first[5]) * fraction,
    )


@compile_inline
def _sample_guide(guide: FloatArray, u: SimdFloat, v: SimdFloat) -> tuple[SimdFloat, ...]:
    """Sample `guide` bilinearly at normalised coordinates (u, v) in −1..1."""
    height, width, stride = guide.shape[0], guide.shape[1], guide.shape[1] * GUIDE_CHANNEL_COUNT
    x, y = clamp((u + 1) * (width / 2) - 0.5, 0, width - 1), clamp((v + 1) * (height / 2) - 0.5, 0, height - 1)
    left, top = floor(x), floor(y)
    fraction_x, bottom = x - left, clamp(top + 1, 0, height - 1)
    left, right = left * GUIDE_CHANNEL_COUNT, clamp(left + 1, 0, width - 1) * GUIDE_CHANNEL_COUNT
    upper = _interpolate_channels(
        gather_8(guide, 0, top, stride, left), gather_8(guide, 0, top, stride, right), fraction_x
    )
    lower = _interpolate_channels(
        gather_8(guide, 0, bottom, stride, left), gather_8(guide, 0, bottom, stride, right), fraction_x
    )
    return _interpolate_channels(upper, lower, y - top)


@compile_kernel
def _sample_guides(
    queue: TaskQueue,
    surface: tuple[FloatArray, ...],
    references: tuple[FloatArray, ...],
    samples: FloatArray,
    band_count: int,
) -> None:
    disparities, colours, plane_vectors, back_projections = surface
    guides, guide_indices, transfers, baselines, distances, fades = references
    _, reference_count, _, height, width = samples.shape
    area = height * width
    for task in claim_tasks(queue):
        pair, (top, bottom) = get_band(task, band_count, height)
        frame, rank = divmod(pair, reference_count)
        guide = guides[guide_indices[frame, rank]]
        matrix = transfers[frame, rank]
        rays = back_projections[frame]
        output = samples[frame, rank]
        translation = baselines[frame, rank]
        baseline = broadcast(translation[0]), broadcast(translation[1]), broadcast(translation[2])
        for y in range(top, bottom):
            for x in range(0, width, SIMD_WIDTH):
                offset, remaining = y * width + x, width - x
                disparity = load_partial(disparities, frame * area + offset, remaining)
                u, v, inverse_z = reproject_pixels(matrix, x, y, disparity)
                inside = select_greater(
                    inverse_z, 0, clamp((1 - _select_max(absolute(u), absolute(v))) / BORDER_WIDTH, 0, 1), 0
                )
                if not mask_greater(inside, 0):
                    for plane in range(SAMPLE_PLANE_COUNT):
                        store_partial(output, plane * area + offset, remaining, broadcast(0))
                    continue
                reference_disparity, red, green, blue, usable, alpha = _sample_guide(guide, u, v)
                depth_excess = clamp(reference_disparity / (disparity * inverse_z) - 1, 0, 1e4) / DEPTH_TOLERANCE
                occlusion, column = 1 + depth_excess * depth_excess, load(LANE_INDICES, 0) + (x + 0.5)
                target_ray = (
                    column * rays[0, 0] + (rays[0, 1] * (y + 0.5) + rays[0, 2]),
                    column * rays[1, 0] + (rays[1, 1] * (y + 0.5) + rays[1, 2]),
                    column * rays[2, 0] + (rays[2, 1] * (y + 0.5) + rays[2, 2]),
                )
                reference_ray = _combine_linear(target_ray, 1, baseline, disparity)
                target_length = sqrt(_dot(target_ray, target_ray))
                reference_scale = 1 / sqrt(_dot(reference_ray, reference_ray) + 1e-24)
                normal = _load_vec3(plane_vectors, 3 * frame * area + offset, area, remaining)
                facing = (1 + _dot(normal, baseline)) * target_length * reference_scale
                facing = clamp((facing - MIN_FACING) / (FULL_FACING - MIN_FACING), 0, 1)
                chord = _combine_linear(reference_ray, reference_scale, target_ray, -1 / target_length)
                cost = sqrt(_dot(chord, chord)) + (DISTANCE_COST * distances[frame, rank] + MIN_COST)
                expected = _load_vec3(colours, 3 * frame * area + offset, area, remaining)
                difference = _combine_linear((red, green, blue), 1, expected, -1)
                visibility = inside * facing * usable * fades[frame, rank] / (occlusion * occlusion)
                error = select_greater(inside, 0, _dot(difference, difference) * (1 / 3), 0)
                store_partial(output, VISIBILITY * area + offset, remaining, visibility)
                store_partial(output, RAY_WEIGHT * area + offset, remaining, 1 / (cost * cost))
                store_partial(output, COLOUR_ERROR * area + offset, remaining, error)
                store_partial(output, GAP * area + offset, remaining, clamp(1 - alpha * (1 / MIN_SURFACE_ALPHA), 0, 1))
                for channel, values in enumerate((red, green, blue)):
                    store_partial(output, (SAMPLE_COLOUR + channel) * area + offset, remaining, values)


@compile_kernel
def _normalize_scores(
    queue: TaskQueue, samples: FloatArray, weights: FloatArray, summary: FloatArray, band_count: int
) -> None:
    """Score each reference, keep each pixel's MAX_REFERENCES_PER_PIXEL best, and normalise their scores to weights."""
    _, reference_count, _, height, width = samples.shape
    area, line_length = height * width, width + SIMD_WIDTH + 2
    # For each reference, the sum of three rows of errors, with a zero on either side.
    lines = np.zeros((reference_count, line_length), np.float32)
    top_scores = np.empty((MAX_REFERENCES_PER_PIXEL + 1, SIMD_WIDTH), np.float32)
    for task in claim_tasks(queue):
        frame, (top, bottom) = get_band(task, band_count, height)
        planes, scores, output = samples[frame], weights[frame], summary[frame]
        for y in range(top, bottom):
            first_row, end_row = max(y - 1, 0), min(y + 2, height)
            lines[:] = 0
            for rank in range(reference_count):
                line = lines[rank, 1:]
                for row in range(first_row, end_row):
                    for x in range(width):
                        line[x] += planes[rank, COLOUR_ERROR, row, x]
            for x in range(0, width, SIMD_WIDTH):
                offset, remaining, column = y * width + x, width - x, load(LANE_INDICES, 0) + x
                window_width = 1 + clamp(column, 0, 1) + clamp(width - 1 - column, 0, 1)
                error_scale = 1 / (window_width * ((end_row - first_row) * COLOUR_TOLERANCE**2))
                max_visibility = max_gap = score_sum = mean_square = broadcast(0)
                top_scores[:] = 0
                for rank in range(reference_count):
                    start, line_offset = rank * SAMPLE_PLANE_COUNT * area + offset, rank * line_length + x
                    visibility = load_partial(planes, start + VISIBILITY * area, remaining)
                    error = (
                        load(lines, line_offset) + load(lines, line_offset + 1) + load(lines, line_offset + 2)
                    ) * error_scale
                    score = visibility * load_partial(planes, start + RAY_WEIGHT * area, remaining) / (1 + error)
                    store_partial(scores, rank * area + offset, remaining, score)
                    max_visibility = _select_max(max_visibility, visibility)
                    max_gap = _select_max(max_gap, visibility * load_partial(planes, start + GAP * area, remaining))
                    for index in range(0, top_scores.size, SIMD_WIDTH):  # Insertion sort, descending.
                        entry = load(top_scores, index)
                        store(top_scores, index, _select_max(entry, score))
                        score = select_greater(entry, score, score, entry)
                cutoff = load(top_scores, MAX_REFERENCES_PER_PIXEL * SIMD_WIDTH)
                mean = score_sum, score_sum, score_sum
                for index in range(MAX_REFERENCES_PER_PIXEL):
                    score_sum += load(top_scores, index * SIMD_WIDTH) - cutoff
                scale = 1 / clamp(score_sum, 1e-12, np.inf)
                support = clamp(max_visibility / FULL_SUPPORT_VISIBILITY, 0, 1)
                for rank in range(reference_count):
                    weight = clamp(load_partial(scores, rank * area + offset, remaining) - cutoff, 0, np.inf) * scale
                    colour = _load_vec3(
                        planes, (rank * SAMPLE_PLANE_COUNT + SAMPLE_COLOUR) * area + offset, area, remaining
                    )
                    store_partial(scores, rank * area + offset, remaining, weight * support)
                    mean = _combine_linear(mean, 1, colour, weight)
                    mean_square = mean_square + weight * _dot(colour, colour)
                variance = clamp(mean_square - _dot(mean, mean), 0, np.inf) * (1 / 3)
                store_partial(output, BEST_VISIBILITY * area + offset, remaining, max_visibility)
                store_partial(output, GAP_VISIBILITY * area + offset, remaining, max_gap)
                store_partial(output, VARIANCE * area + offset, remaining, variance)
                for channel in range(3):
                    store_partial(output, (MEAN_COLOUR + channel) * area + offset, remaining, mean[channel])

"""Warp kernels that sample reference views and compute their per-pixel blend weights."""

import warp as wp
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
from .launch import create_module, launch_kernel
from .sampling import Matrix34, average_window, compute_border_distance, load_vec3, reproject_pixel, sample_position

kernel = create_module("blend")

TOP_SCORE_COUNT = MAX_REFERENCES_PER_PIXEL + 1
TopScores = wp.types.vector(TOP_SCORE_COUNT, float)


@kernel
def sample_guides(
    disparities: wp.array4d[float],
    colours: wp.array4d[float],
    plane_vectors: wp.array4d[float],
    back_projections: wp.array[wp.mat33],
    disparity_and_colour: wp.array3d[wp.vec4],
    usable_and_alpha: wp.array3d[wp.vec4],
    guide_indices: wp.array2d[wp.int64],
    transfers: wp.array2d[Matrix34],
    baselines: wp.array2d[wp.vec3],
    distances: wp.array2d[float],
    fade_weights: wp.array2d[float],
    samples: wp.array4d[float],
) -> None:
    """One thread per (frame, reference, pixel). The output `samples` is (F · K, SAMPLE_PLANE_COUNT, h, w)."""
    frame, reference, row, column = wp.tid()
    disparity, guide_index = float(disparities[frame, 0, row, column]), int(guide_indices[frame, reference])
    position = reproject_pixel(transfers[frame, reference], column, row, disparity)
    guide = sample_position(disparity_and_colour[guide_index], position)
    coverage = sample_position(usable_and_alpha[guide_index], position)
    occlusion_depth = wp.max(guide[0] / (disparity * position[2]) - 1.0, 0.0) / DEPTH_TOLERANCE
    occlusion = 1.0 + occlusion_depth * occlusion_depth
    border_weight = wp.clamp(compute_border_distance(position) / BORDER_WIDTH, 0.0, 1.0)

    baseline = wp.vec3(baselines[frame, reference])
    target_ray = back_projections[frame] @ wp.vec3(float(column) + 0.5, float(row) + 0.5, 1.0)
    reference_ray = target_ray + baseline * disparity
    target_length, reference_length = wp.length(target_ray), wp.max(wp.length(reference_ray), 1e-12)
    facing = (
        (1.0 + wp.dot(load_vec3(plane_vectors[frame], 0, row, column), baseline)) * target_length / reference_length
    )
    facing = wp.clamp((facing - MIN_FACING) / (FULL_FACING - MIN_FACING), 0.0, 1.0)
    angle = wp.length(reference_ray / reference_length - target_ray / target_length)
    cost = angle + DISTANCE_COST * distances[frame, reference] + MIN_COST

    colour, index = wp.vec3(guide[1], guide[2], guide[3]), frame * guide_indices.shape[1] + reference
    error = wp.length_sq(colour - load_vec3(colours[frame], 0, row, column)) / 3.0
    visibility = border_weight * facing * coverage[0] * fade_weights[frame, reference] / (occlusion * occlusion)
    samples[index, VISIBILITY, row, column] = visibility
    samples[index, RAY_WEIGHT, row, column] = 1.0 / (cost * cost)
    samples[index, COLOUR_ERROR, row, column] = wp.where(border_weight > 0.0, error, 0.0)
    samples[index, GAP, row, column] = wp.max(1.0 - coverage[1] / MIN_SURFACE_ALPHA, 0.0)
    for channel in range(3):
        samples[index, SAMPLE_COLOUR + channel, row, column] = colour[channel]


@kernel
def normalize_scores(samples: wp.array4d[float], weights: wp.array4d[float], summary: wp.array4d[float]) -> None:
    """One thread per (frame, pixel): score K references, keep the top scores, and write weights and summary."""
    frame, row, column = wp.tid()
    reference_count, top_scores, max_visibility, max_gap = weights.shape[1], TopScores(), float(0.0), float(0.0)
    for reference in range(reference_count):
        planes = samples[frame * reference_count + reference]
        visibility, error = float(planes[VISIBILITY, row, column]), average_window(planes[COLOUR_ERROR], row, column)
        score = visibility * planes[RAY_WEIGHT, row, column] / (1.0 + error / (COLOUR_TOLERANCE * COLOUR_TOLERANCE))
        weights[frame, reference, row, column] = score
        max_visibility = wp.max(max_visibility, visibility)
        max_gap = wp.max(max_gap, visibility * planes[GAP, row, column])
        for index in range(TOP_SCORE_COUNT):  # Insertion into a descending list.
            higher = wp.max(top_scores[index], score)
            score = wp.min(top_scores[index], score)
            top_scores[index] = higher
    cutoff, total = top_scores[MAX_REFERENCES_PER_PIXEL], float(0.0)
    for index in range(MAX_REFERENCES_PER_PIXEL):
        total += top_scores[index] - cutoff
    support, mean, mean_square = wp.min(max_visibility / FULL_SUPPORT_VISIBILITY, 1.0), wp.vec3(), float(0.0)
    for reference in range(reference_count):
        weight = wp.max(weights[frame, reference, row, column] - cutoff, 0.0) / wp.max(total, 1e-12)
        colour = load_vec3(samples[frame * reference_count + reference], SAMPLE_COLOUR, row, column)
        weights[frame, reference, row, column] = weight * support
        mean += weight * colour
        mean_square += weight * wp.length_sq(colour)
    summary[frame, BEST_VISIBILITY, row, column] = max_visibility
    summary[frame, GAP_VISIBILITY, row, column] = max_gap
    summary[frame, VARIANCE, row, column] = wp.max(mean_square - wp.length_sq(mean), 0.0) / 3.0
    for channel in range(3):
        summary[frame, MEAN_COLOUR + channel, row, column] = mean[channel]


def sample_references(surface: Surface, references: ReferenceSet) -> Tensor:
    guides, guide_indices, transfers, baselines, distances, fade_weights = references
    spatial_shape = surface.disparity.shape[2:]
    samples = guides.new_empty(*guide_indices.shape, SAMPLE_PLANE_COUNT, *spatial_shape)
    launch_kernel(
        sample_guides,
        (*guide_indices.shape, *spatial_shape),
        *surface[1:],
        surface.cameras.back_projections.contiguous(),
        *guides.split(4, -1),
        *(guide_indices, transfers.contiguous(), baselines.contiguous(), distances, fade_weights),
        samples.flatten(0, 1),
    )
    return samples


def compute_blend_weights(samples: Tensor) -> tuple[Tensor, Tensor]:
    frame_count, reference_count, _, *spatial_shape = samples.shape
    weights, summary = (
        samples.new_empty(frame_count, plane_count, *spatial_shape)
        for plane_count in (reference_count, SUMMARY_PLANE_COUNT)
    )
    launch_kernel(normalize_scores, (frame_count, *spatial_shape), samples.flatten(0, 1), weights, summary)
    return weights, summary

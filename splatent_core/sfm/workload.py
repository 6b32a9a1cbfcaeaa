"""The expected cost of each stage of estimating cameras, in seconds on a typical core.

Both the solver and its parent process use these, so this module imports neither pycolmap nor torch.
"""

import math
import os
from collections.abc import Sequence

THREAD_COUNT = min(os.cpu_count() or 1, 8)
"""Of feature extraction, the only stage that runs in parallel."""
MAX_UPSAMPLED_PIXELS = 600_000
MAX_EXHAUSTIVE_IMAGES = 40

STARTUP_COST = 1.5
PAIR_MATCHING_COST = 0.09
"""Per image pair."""
PHOTO_MAPPING_COST, KEYFRAME_MAPPING_COST, ADJUSTMENT_COST, LOOP_CLOSURE_COST = 0.2, 0.07, 0.025, 0.06
"""Per image. Loop closure ranges from nothing to twice its value."""
LOCALIZATION_COST = 0.002
"""Per frame."""
_PAIRS_PER_RETRIEVED_IMAGE = 9


def estimate_feature_cost(sizes: Sequence[Sequence[int]], is_affine: bool = False) -> float:
    """`sizes` are the images' (width, height)."""
    pixel_counts = [math.prod(size) for size in sizes]
    pixel_count = sum(count * (4 if count < MAX_UPSAMPLED_PIXELS and not is_affine else 1) for count in pixel_counts)
    return (1.6e-6 if is_affine else 0.7e-6) * pixel_count / THREAD_COUNT


def estimate_matching_cost(photo_count: int) -> float:
    is_exhaustive = photo_count <= MAX_EXHAUSTIVE_IMAGES
    pair_count = math.comb(photo_count, 2) if is_exhaustive else _PAIRS_PER_RETRIEVED_IMAGE * photo_count
    return PAIR_MATCHING_COST * pair_count


def estimate_photo_solver_cost(sizes: Sequence[Sequence[int]]) -> float:
    return estimate_feature_cost(sizes) + estimate_matching_cost(len(sizes)) + PHOTO_MAPPING_COST * len(sizes)


def estimate_clip_solver_cost(frame_count: float, keyframe_count: float) -> float:
    keyframe_cost = KEYFRAME_MAPPING_COST + ADJUSTMENT_COST + LOOP_CLOSURE_COST
    return keyframe_cost * keyframe_count + LOCALIZATION_COST * frame_count


def estimate_tracking_cost(frame_count: float, keyframe_count: float, pixel_count: int) -> float:
    """`pixel_count` is that of a decoded frame."""
    return (0.01 + 3e-9 * pixel_count) * frame_count + 0.023 * keyframe_count


def estimate_frame_loading_cost(frame_count: float, keyframe_count: float, pixel_count: int) -> float:
    """Of decoding a clip again, and undistorting its keyframes."""
    return 3e-9 * pixel_count * frame_count + 5e-8 * min(pixel_count, 1e6) * keyframe_count


def estimate_photo_file_cost(sizes: Sequence[Sequence[int]]) -> float:
    """Of writing photos to files, or of reading and undistorting those."""
    return 1e-7 * sum(map(math.prod, sizes))

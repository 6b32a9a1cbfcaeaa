"""SIFT feature extraction and matching."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pycolmap
from numpy.typing import NDArray
from PIL import Image

from ..workload import THREAD_COUNT
from .progress import ProgressStage

ImagePair = tuple[int, int]
Matches = NDArray[np.uint32]
"""(M, 2) indices of points in a pair of images."""

MIN_MATCH_COUNT = 15
_MAX_DISTANCE_RATIO, _MIN_SIMILARITY = 0.8, np.cos(0.7)
"""Lowe's ratio test, and COLMAP's bound on the angle between two descriptors."""


class FeatureOptions(NamedTuple):
    max_count: int
    upsample: bool = True
    """Whether to upsample the image by 2, which finds smaller features and takes four times as long."""
    affine: bool = False
    """Whether to estimate affine shapes, which allows matches across wider viewpoint changes."""


class Features(NamedTuple):
    points: NDArray[np.float64]
    """(N, 2) pixel coordinates."""
    descriptors: NDArray[np.uint8]
    """(N, 128)"""


def extract_features(
    names: list[str], feature_options: FeatureOptions, stage: ProgressStage, cost: float
) -> list[Features]:
    options = pycolmap.FeatureExtractionOptions(use_gpu=False, num_threads=THREAD_COUNT)
    options.sift.max_num_features, options.sift.first_octave = feature_options.max_count, -int(feature_options.upsample)
    options.sift.estimate_affine_shape = feature_options.affine
    options.sift.peak_threshold = 0.002  # A third of COLMAP's default, for weakly textured floors and walls.

    # pycolmap extracts in parallel only into a database. Batches allow progress reports.
    file, features, batch_size = Path("features.db"), [], 2 * THREAD_COUNT
    for start in stage.track_progress(range(0, len(names), batch_size), cost):
        file.unlink(missing_ok=True)
        pycolmap.extract_features(file, "images", names[start : start + batch_size], extraction_options=options)
        with pycolmap.Database.open(file) as database:
            for name in names[start : start + batch_size]:
                image_id = database.read_image_with_name(name).image_id
                points = database.read_keypoints(image_id)
                descriptors = np.array(database.read_descriptors(image_id).data)
                if (mask := Path("masks", name)).exists():
                    usable = np.array(Image.open(mask))[tuple(points[:, 1::-1].astype(int).T)] > 0
                    points, descriptors = points[usable], descriptors[usable]
                # COLMAP keeps entire pyramid levels, coarsest last, so it may return far more than `max_count`.
                kept = slice(-2 * feature_options.max_count, None)
                features.append(Features(points[kept, :2].astype(float), descriptors[kept]))
    return features


def match_descriptors(first: Features, second: Features) -> Matches:
    """Return the mutual nearest neighbours that pass the ratio test.

    The search is exhaustive and deterministic: dot products of 128 bytes are exact in float32.
    """
    if min(len(first.points), len(second.points)) < MIN_MATCH_COUNT:
        return np.zeros((0, 2), np.uint32)
    similarity = first.descriptors.astype(np.float32) @ second.descriptors.T.astype(np.float32)
    rows, columns, best_for_column = np.arange(len(similarity)), similarity.argmax(1), similarity.max(0)
    best = similarity[rows, columns]
    similarity[rows, columns] = 0
    # COLMAP scales descriptors to a length of 512.
    nearest, second_nearest = (np.arccos((values / 512**2).clip(max=1)) for values in (best, similarity.max(1)))
    is_match = (
        (best == best_for_column[columns])
        & (best > _MIN_SIMILARITY * 512**2)
        & (nearest < _MAX_DISTANCE_RATIO * second_nearest)
    )
    return np.stack([rows, columns], 1)[is_match].astype(np.uint32)


def find_verified_matches(first: Features, second: Features, cameras: tuple[pycolmap.Camera, ...]) -> Matches:
    """Return the RANSAC inliers of a two-view geometry, or no matches if there are fewer than `MIN_MATCH_COUNT`."""
    matches, options = match_descriptors(first, second), pycolmap.TwoViewGeometryOptions()
    if len(matches) < MIN_MATCH_COUNT:
        return matches[:0]
    options.ransac.random_seed, options.ransac.max_num_trials = 0, 2_000
    geometry = pycolmap.estimate_two_view_geometry(
        cameras[0], first.points, cameras[1], second.points, matches, options
    )
    return geometry.inlier_matches if len(geometry.inlier_matches) >= MIN_MATCH_COUNT else matches[:0]

"""Selects the image pairs for descriptor matching."""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from ..workload import MAX_EXHAUSTIVE_IMAGES
from .features import Features, ImagePair
from .graph import MatchGraph

_RETRIEVAL_COUNT, _SEQUENTIAL_OVERLAP = 12, 2
_VISUAL_WORD_COUNT, _KMEANS_ITERATIONS = 64, 4
_MIN_SHARED_TRACKS, _BREAK_RADIUS = 40, 3
"""A keyframe is a track break if its two neighbours share fewer than `_MIN_SHARED_TRACKS` tracks. All keyframes within
`_BREAK_RADIUS` of it are matched with each other."""
_MAX_SAMPLE_COUNT, MAX_RETRIEVAL_SAMPLE_COUNT = 16, 32
_GROUP_RETRIEVAL_COUNT = 5


def select_photo_pairs(features: list[Features]) -> list[ImagePair]:
    """All pairs of a small set. In a large set, each photo is paired with the most similar and the next few photos."""
    image_count = len(features)
    if image_count <= MAX_EXHAUSTIVE_IMAGES:
        return list(combinations(range(image_count), 2))
    vectors = _compute_vlad_vectors([entry.descriptors.astype(np.float32) for entry in features])
    ranks = np.argsort(-vectors @ vectors.T, kind="stable")[:, : _RETRIEVAL_COUNT + 1].tolist()
    sequential_pairs = list_sequential_pairs(range(image_count), image_count)
    return sequential_pairs + [(first, second) for first in range(image_count) for second in ranks[first]]


def select_similar_pairs(groups: list[list[int]], features: list[Features]) -> list[ImagePair]:
    """Pair each image with the most similar images of other groups. `features` follows the concatenated `groups`."""
    if len(groups) < 2:
        return []
    images, labels = np.concatenate(groups), np.repeat(range(len(groups)), [len(group) for group in groups])
    vectors = _compute_vlad_vectors([entry.descriptors.astype(np.float32) for entry in features])
    distances = np.where(labels[:, None] == labels, np.inf, -vectors @ vectors.T)
    ranks = np.argsort(distances, kind="stable")[:, :_GROUP_RETRIEVAL_COUNT]
    pairs = (
        images[[row, column]] for row in range(len(images)) for column in ranks[row] if labels[row] != labels[column]
    )
    return [(int(pair.min()), int(pair.max())) for pair in pairs]


def list_sequential_pairs(images: Sequence[int], image_count: int) -> list[ImagePair]:
    """Pair each of `images` with its next `_SEQUENTIAL_OVERLAP` images."""
    steps = range(1, _SEQUENTIAL_OVERLAP + 1)
    return [(image, image + step) for image in images for step in steps if image + step < image_count]


def _compute_vlad_vectors(descriptors: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    """One unit vector per photo: VLAD with intra-normalisation (Arandjelović and Zisserman 2013)."""
    sample = np.concatenate([np.zeros((_VISUAL_WORD_COUNT, 128), np.float32), *(entry[::16] for entry in descriptors)])
    words = sample[np.linspace(0, len(sample) - 1, _VISUAL_WORD_COUNT).astype(int)]

    def sum_residuals(rows: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        nearest_words = (2 * rows @ words.T - np.square(words).sum(1)).argmax(1)
        assignments = np.eye(_VISUAL_WORD_COUNT, dtype=np.float32)[nearest_words].T
        counts = assignments.sum(1, keepdims=True)
        return assignments @ rows - counts * words, counts

    for _ in range(_KMEANS_ITERATIONS):  # k-means
        sums, counts = sum_residuals(sample)
        words = words + sums / counts.clip(min=1)
    vectors = np.stack([sum_residuals(entry)[0] for entry in descriptors])
    vectors = (vectors / np.linalg.norm(vectors, axis=2, keepdims=True).clip(min=1e-6)).reshape(len(vectors), -1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)


def select_break_pairs(graph: MatchGraph, clips: list[list[int]]) -> list[ImagePair]:
    """Pairs around each track break, except across cuts, where no track continues.

    The two sides of a cut are more accurate if they are mapped separately and then joined.
    """
    breaks = [
        index
        for images in clips
        for index in images[1:-1]
        if len(graph.match_tracks(index - 1, index + 1)) < _MIN_SHARED_TRACKS
    ]
    shots = np.cumsum([0, *(len(graph.match_tracks(index, index + 1)) == 0 for index in range(len(graph) - 1))])
    pairs = _list_window_pairs(breaks, _BREAK_RADIUS, len(graph))
    return [(first, second) for first, second in pairs if shots[first] == shots[second]]


def select_boundary_pairs(fragments: list[list[int]], image_count: int) -> list[ImagePair]:
    """Pairs around each position in the image sequence at which a fragment starts or ends."""
    is_member = np.array([np.isin(range(image_count), images) for images in fragments]).reshape(-1, image_count)
    boundaries = np.flatnonzero(np.diff(is_member).any(0))
    return _list_window_pairs(boundaries.tolist(), 2 * _BREAK_RADIUS, image_count)


def select_unregistered_pairs(registered: list[int], image_count: int) -> list[ImagePair]:
    """Pair a sample of unregistered images with itself and with a sample of registered images.

    Each sampled image is also paired with the next two. That triangulates the new features, which registration needs.
    """
    unregistered_sample = subsample_images(sorted(set(range(image_count)) - set(registered)))
    registered_sample = subsample_images(registered)
    sequential_pairs = list_sequential_pairs(unregistered_sample + registered_sample, image_count)
    return [*product(unregistered_sample, unregistered_sample + registered_sample), *sequential_pairs]


def _list_window_pairs(centres: list[int], radius: int, image_count: int) -> list[ImagePair]:
    return [
        pair
        for centre in centres
        for pair in combinations(range(max(centre - radius, 0), min(centre + radius + 1, image_count)), 2)
    ]


def subsample_images(images: list[int], max_count: int = _MAX_SAMPLE_COUNT) -> list[int]:
    return images[:: -(-len(images) // max_count) or 1]

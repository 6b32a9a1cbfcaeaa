"""Matching and mapping, with retries for the images that do not register."""

from ..workload import KEYFRAME_MAPPING_COST, PHOTO_MAPPING_COST, estimate_matching_cost
from . import pairs
from .clips import Clip
from .degeneracy import SolverError, is_pure_rotation
from .features import FeatureOptions
from .fragments import join_fragments
from .graph import MatchGraph
from .mapping import Model, compute_duration, list_registered_images, map_fragments
from .progress import ProgressStage
from .validation import fit_zoom_model

_DEFAULT_FEATURES, _AFFINE_FEATURES = FeatureOptions(2048), FeatureOptions(4096, upsample=False, affine=True)
_TARGET_REGISTERED_RATIO = 0.95
"""Mapping is not repeated once this fraction of each clip is registered, in keyframes and in seconds."""


def register_photos(graph: MatchGraph) -> Model | None:
    mapping_cost = PHOTO_MAPPING_COST * len(graph)
    _match_photos(graph, list(range(len(graph))), ProgressStage("Extracting features", mapping_cost))
    if is_pure_rotation(graph):
        raise SolverError("turning")
    model = map_longest_model(graph, False, ProgressStage("Registering images", 0))
    # If the focal length varies, shared intrinsics may be why some images failed to register.
    if model and len(list_registered_images(model)) < len(graph) and fit_zoom_model(model):
        graph.assign_cameras(list(range(len(graph))))
        model = map_longest_model(graph, False, ProgressStage("Registering images", 0), model)
    if len(registered := list_registered_images(model)) < len(graph):
        stage = ProgressStage("Retrying with affine features", 0)
        retry_pairs = pairs.select_unregistered_pairs(registered, len(graph))
        if graph.add_descriptor_matches(retry_pairs, _AFFINE_FEATURES, stage.create_substage(mapping_cost)):
            model = map_longest_model(graph, False, ProgressStage("Registering images", 0), model)
    return model


def register_clips(graph: MatchGraph, clips: list[Clip], later_cost: float) -> Model | None:
    """Register the keyframes of the tracked `clips`, and all other images of `graph` as photos.

    `later_cost` is that of the solver's work after this, for progress reports.
    """
    tracked = [list(clip.images) for clip in clips]
    photos = sorted(set(range(len(graph))).difference(*tracked))
    mapping_cost = KEYFRAME_MAPPING_COST * len(graph)
    stage = ProgressStage("Matching across track breaks", mapping_cost + later_cost)
    graph.add_descriptor_matches(pairs.select_break_pairs(graph, tracked), _DEFAULT_FEATURES, stage)
    if photos:
        stage = ProgressStage("Matching photos", mapping_cost + later_cost)
        _match_photos(graph, photos, stage)
        _match_groups(graph, [*tracked, photos], stage)
    stage = ProgressStage("Registering keyframes", later_cost)
    fragments = join_fragments(map_fragments(graph, True, stage), graph)
    # Matching by appearance alone can join a cut, but may confuse similar sides of a subject, so it is tried last.
    stage = ProgressStage("Joining segments", later_cost)
    for match_images in (_match_boundaries, _match_fragments):
        can_join = match_images is _match_boundaries and len(fragments) > 1
        if not can_join and _is_complete(fragments, graph, [*tracked, photos]):
            break
        previous_counts = {pair: len(matches) for pair, matches in graph.matches.items()}
        match_images(graph, fragments, stage)
        fragments = join_fragments(fragments, graph)
        registered = set(list_registered_images(fragments[0]) if fragments else [])
        new_pairs = (pair for pair, matches in graph.matches.items() if len(matches) > previous_counts.get(pair, 0))
        can_grow = any(not registered or len(registered.intersection(pair)) == 1 for pair in new_pairs)
        if can_grow and not _is_complete(fragments, graph, [*tracked, photos]):
            remapped = join_fragments(map_fragments(graph, True, stage), graph)
            fragments = max(fragments, remapped, key=lambda models: compute_duration(next(iter(models), None), graph))
    return next(iter(fragments), None)


def map_longest_model(
    graph: MatchGraph, is_tracked: bool, stage: ProgressStage, previous: Model | None = None
) -> Model | None:
    """Run the mapper and return its longest model, or `previous` if that is at least as long."""
    fragments = map_fragments(graph, is_tracked, stage)
    fragments = join_fragments(fragments, graph) if is_tracked else fragments
    return max([previous, *fragments], key=lambda model: compute_duration(model, graph))


def _is_complete(fragments: list[Model], graph: MatchGraph, sequences: list[list[int]]) -> bool:
    registered = set(list_registered_images(next(iter(fragments), None)))
    return all(
        sum(weights[image] for image in registered.intersection(images))
        >= _TARGET_REGISTERED_RATIO * sum(weights[image] for image in images)
        for images in sequences
        for weights in (graph.durations, [1.0] * len(graph))
    )


def _match_photos(graph: MatchGraph, photos: list[int], stage: ProgressStage) -> None:
    features = graph.add_features(photos, _DEFAULT_FEATURES, stage.create_substage(estimate_matching_cost(len(photos))))
    photo_pairs = [(photos[first], photos[second]) for first, second in pairs.select_photo_pairs(features)]
    graph.add_descriptor_matches(photo_pairs, _DEFAULT_FEATURES, stage)


def _match_boundaries(graph: MatchGraph, fragments: list[Model], stage: ProgressStage) -> None:
    registered = [list_registered_images(model) for model in fragments]
    graph.add_descriptor_matches(pairs.select_boundary_pairs(registered, len(graph)), _DEFAULT_FEATURES, stage)


def _match_fragments(graph: MatchGraph, fragments: list[Model], stage: ProgressStage) -> None:
    groups = [list_registered_images(model) for model in fragments]
    unregistered = pairs.subsample_images(sorted(set(range(len(graph))).difference(*groups)))
    _match_groups(graph, groups + [[image] for image in unregistered], stage)


def _match_groups(graph: MatchGraph, groups: list[list[int]], stage: ProgressStage) -> None:
    """Match a sample of each group of images with the most similar images of the other groups.

    Images that gain matches are also matched with their successors, which triangulates the new features.
    """
    samples = [pairs.subsample_images(group, pairs.MAX_RETRIEVAL_SAMPLE_COUNT) for group in groups]
    images = [image for sample in samples for image in sample]
    features = graph.add_features(images, _DEFAULT_FEATURES, stage)
    similar_pairs = pairs.select_similar_pairs(samples, features)
    graph.add_descriptor_matches(similar_pairs, _DEFAULT_FEATURES, stage)
    matched = sorted({image for pair in similar_pairs if pair in graph.matches for image in pair})
    sequential_pairs = pairs.list_sequential_pairs(matched, len(graph))
    graph.add_descriptor_matches(sequential_pairs, _DEFAULT_FEATURES, stage)

"""Splits the keyframes of a capture into the views that are encoded and the extra views."""

from collections import Counter
from dataclasses import replace

from ..cameras import Cameras, sample_diverse_views
from ..views import Views

DEFAULT_KEYFRAME_COUNT = 40
"""Keyframes that become views when `max_views` is 0."""
MAX_KEYFRAME_COUNT = 400
"""Keyframes to keep, unless `max_views` is larger. Those that do not become views are `Views.extra_views`."""


def list_kept_keyframes(cameras: Cameras, max_views: int) -> list[int]:
    """Return the sorted indices of the keyframes that are worth decoding for `select_keyframes`."""
    return sample_diverse_views(cameras, max(max_views, MAX_KEYFRAME_COUNT))


def select_keyframes(views: Views, max_views: int) -> Views:
    """Return `max_views` keyframes with diverse poses, and the other kept keyframes as their `extra_views`.

    Extra views all have the most common size, because a scene file stores one. A `max_views` of 0 therefore selects
    `DEFAULT_KEYFRAME_COUNT` keyframes of each size. Existing extra views of `views` count as keyframes.
    """
    views = views.merge_extra_views()
    kept, sizes = list_kept_keyframes(views.cameras, max_views), views.cameras.sizes
    size_counts = Counter(sizes[index] for index in kept)
    groups = [kept] if max_views else [[index for index in kept if sizes[index] == size] for size in size_counts]
    count = max_views or DEFAULT_KEYFRAME_COUNT
    selected = {group[index] for group in groups for index in sample_diverse_views(views.cameras[group], count)}
    extra_size = size_counts.most_common(1)[0][0]
    extra_indices = [index for index in kept if index not in selected and sizes[index] == extra_size]
    without_points = replace(views, points=views.points[:0], point_colours=views.point_colours[:0], timeline=None)
    extra_views = without_points.select_views(extra_indices) if extra_indices else None
    return replace(views.select_views(sorted(selected)), extra_views=extra_views)

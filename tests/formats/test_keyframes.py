"""The split of keyframes into views and extra views."""

from dataclasses import replace

from splatent_core.formats import keyframes
from splatent_core.formats.keyframes import select_keyframes


def test_keyframes_are_partitioned_up_to_the_limit(views, monkeypatch):
    monkeypatch.setattr(keyframes, "MAX_KEYFRAME_COUNT", 20)
    actual = select_keyframes(views, 6)
    assert len(actual) == 6 and len({*actual.cameras.names, *actual.extra_views.cameras.names}) == 20
    assert len(actual.points) == len(views.points) and len(actual.extra_views.points) == 0
    assert len(select_keyframes(actual, 15).extra_views) == 5


def test_extra_views_have_the_most_common_size(views, monkeypatch):
    monkeypatch.setattr(keyframes, "DEFAULT_KEYFRAME_COUNT", 4)
    sizes = [(64, 64)] * 5 + list(views.cameras.sizes[5:])
    actual = select_keyframes(replace(views, cameras=views.cameras.resize_to(sizes)), 0)
    assert len(actual) == 8 and actual.cameras.sizes.count((64, 64)) == 4
    assert actual.extra_views.cameras.size == sizes[-1] and len(actual.extra_views) == len(views) - 9

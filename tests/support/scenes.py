"""Variants of the shared scene."""

from dataclasses import replace


def split_extra_views(views, extra_indices):
    """Return `views` with those at `extra_indices` as extra views, as a video's are."""
    extra_views = replace(views.select_views(extra_indices), encoding=None, points=views.points[:0])
    extra_views = replace(extra_views, point_colours=views.point_colours[:0])
    indices = [index for index in range(len(views)) if index not in extra_indices]
    return replace(views.select_views(indices), extra_views=extra_views)


def move_to_extra_views(scene, extra_indices):
    indices = [index for index in range(len(scene.views)) if index not in extra_indices]
    corrections = {"corrections": scene.corrections[indices], "extra_corrections": scene.corrections[extra_indices]}
    return replace(scene, views=split_extra_views(scene.views, extra_indices), **corrections)

"""Splits one capture into input views and test views."""

from dataclasses import replace

import torch

from ..cameras import sample_farthest_cameras
from ..errors import SplatentError
from ..views import Views

DEFAULT_HOLDOUT_COUNTS = {"every": 8, "farthest": 30}
"""`every` holds out every 8th view. `farthest` keeps 30 inputs by farthest-point sampling, and holds out the rest."""


def split_views(views: Views, protocol: str, count: int) -> tuple[Views, Views]:
    """Return (input views, test views). `protocol` and `count` are as in `DEFAULT_HOLDOUT_COUNTS`.

    Only points from the inputs' own depth maps are kept, because triangulated points depend on the test views.
    """
    all_indices = range(len(views))
    if protocol == "every":
        input_indices = [index for index in all_indices if index % max(count, 1)]
    else:
        input_indices = sample_farthest_cameras(views.cameras, count)
    test_indices = sorted(set(all_indices) - set(input_indices))
    if len(input_indices) < 2 or not test_indices:
        raise SplatentError(
            f"Holding out by {protocol} {count} splits {len(views)} views into {len(input_indices)} inputs and "
            f"{len(test_indices)} test views. At least two inputs and one test view are needed."
        )
    point_mask = (
        slice(0)
        if views.point_view_indices is None
        else torch.isin(views.point_view_indices, torch.tensor(input_indices))
    )
    filtered_views = replace(views, points=views.points[point_mask], point_colours=views.point_colours[point_mask])
    return filtered_views.select_views(input_indices), filtered_views.select_views(test_indices)

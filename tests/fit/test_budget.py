from dataclasses import replace

import pytest
import torch
from support.helpers import QUICK_CONFIG

from splatent_core.cameras import Cameras
from splatent_core.fit.budget import select_fitted_views
from splatent_core.fit.fitting import fit
from splatent_core.fit.presets import PRESETS
from splatent_core.fit.visibility import count_views_for_area, list_observed_points
from splatent_core.formats.keyframes import select_keyframes
from splatent_core.views import Views

K = torch.tensor([[32, 0, 16], [0, 32, 16], [0, 0, 1]], dtype=torch.float64)


def create_cameras(x_positions, z_positions):
    """Cameras that look along z. At depth 1, each sees a square of side 1."""
    x, z = torch.broadcast_tensors(torch.as_tensor(x_positions).double(), torch.as_tensor(z_positions).double())
    return Cameras.from_poses(torch.eye(3).double().expand(len(x), 3, 3), torch.stack([x, 0 * x, z], 1), K, (32, 32))


def create_wall(length, depth=1):
    x = torch.linspace(-0.49, length - 0.51, 100 * length, dtype=torch.float64)
    return torch.stack([x, 0 * x, 0 * x + depth], 1)


def create_walk(length):
    """200 keyframes along a wall that is `length` views long."""
    cameras, points = create_cameras(torch.linspace(0, length - 1, 200), 0), create_wall(length)
    photos = (torch.zeros(32, 32, 3, dtype=torch.uint8),) * len(cameras)
    return select_keyframes(Views(cameras, photos, points, points.byte()), 0)


@pytest.mark.parametrize("length", [1, 2, 7])
def test_area_is_the_number_of_footprints(length):
    cameras = create_cameras(torch.linspace(0, length - 1, 60), 0)
    assert count_views_for_area(create_wall(length), cameras, 10) == pytest.approx(10 * length, rel=0.1)
    assert count_views_for_area(create_wall(length)[:0], cameras, 10) == 0


def test_points_of_the_next_room_are_not_observed():
    points = torch.cat([create_wall(1), create_wall(1, depth=6)])
    near_room, far_room = list_observed_points(points, create_cameras(0, [0, 5]))
    assert near_room[2].tolist() == far_room[2].tolist() == [1] * 100


def test_a_wide_shot_among_close_ups_keeps_its_points():
    assert list_observed_points(create_wall(1), create_cameras(0, [0, -9]))[1].shape == (3, 100)


def test_only_a_long_walk_fits_its_extra_views():
    assert select_fitted_views(create_walk(1), PRESETS["balanced"]) == list(range(40))
    assert len(select_fitted_views(create_walk(7), PRESETS["balanced"])) == pytest.approx(7 * 24, rel=0.1)


@pytest.mark.slow
def test_fitted_and_unfitted_extra_views_keep_their_own_exposure(views, backend):
    gains = 0.7 + 0.3 * (torch.arange(len(views)) % 3 > 0)
    photos = tuple((photo * gain).byte() for photo, gain in zip(views.photos, gains, strict=True))
    keyframes, config = select_keyframes(replace(views, photos=photos), 8), replace(QUICK_CONFIG, views_per_area=12)
    assert 8 < len(select_fitted_views(keyframes, config)) < len(views)
    scene = fit(keyframes, backend, config).merge_extra_views()
    expected = gains[[views.cameras.names.index(name) for name in scene.views.cameras.names]].log()
    assert (scene.corrections.log_gains.mean(1) - expected).std() < 0.04

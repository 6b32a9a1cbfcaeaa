"""Camera paths in a corridor that turns through 180° around a thin partition. The z axis points up."""

from dataclasses import replace

import pytest
import torch

from splatent_core.cameras import Cameras, LocalSpace
from splatent_core.corrections import Corrections
from splatent_core.direct.move import Move, camera_move
from splatent_core.direct.scene_layout import estimate_scene_layout
from splatent_core.gaussians import Gaussians
from splatent_core.motions import MAX_AMOUNT, MOTIONS, camera_path
from splatent_core.scene import Scene
from splatent_core.views import Views

UP = torch.tensor([0, 0, 1.0], dtype=torch.float64)
CORRIDOR_WALLS = [
    ((0, 0, 0), (8, 0, 0.6)),
    ((0, -0.4, 0), (8.4, -0.4, 0.6)),
    ((0, 0.4, 0), (8.4, 0.4, 0.6)),
    ((8.4, -0.4, 0), (8.4, 0.4, 0.6)),
    ((0, -0.4, 0), (8.4, 0.4, 0)),
]
"""The opposite corners of axis-aligned rectangles: the partition, three outer walls and the floor."""
SPACING, MIN_CLEARANCE = 0.03, 0.05


def create_scene(walls, cameras):
    grids = [
        torch.cartesian_prod(*(torch.arange(low, high + 1e-4, SPACING) for low, high in zip(*corners, strict=True)))
        for corners in walls
    ]
    means = torch.cat(grids)
    ones = torch.ones(len(means), 4)
    gaussians = Gaussians(means, SPACING / 2 * ones[:, :3], ones, ones[:, 0], ones[:, None, :3])
    photos = (torch.zeros(8, 8, 3, dtype=torch.uint8),) * len(cameras)
    views = Views(cameras, photos, means[:0].double(), photos[0][0, :0], 8)
    return Scene(views, LocalSpace(0 * UP, 1), gaussians, 1, Corrections.create_identity(len(cameras)))


def create_cameras(centres, targets):
    return Cameras.from_look_at(centres, targets, UP, UP.new_tensor([[8, 0, 4], [0, 8, 4], [0, 0, 1]]), (8, 8))


def measure_clearance(walls, path):
    lows, highs = UP.new_tensor(walls).unbind(1)
    return (path.centres[:, None] - path.centres[:, None].clamp(lows, highs)).norm(dim=2).min()


@pytest.fixture(scope="module")
def corridor():
    """The cameras walk along one side of the partition and back along the other, tilted down."""
    xs, angles = torch.linspace(0, 7.9, 80).double(), torch.linspace(0, torch.pi, 9).double()
    x = torch.cat([xs, 8 + 0.2 * angles.sin(), xs.flip(0)])
    y = torch.cat([0 * xs - 0.2, -0.2 * angles.cos(), 0 * xs + 0.2])
    centres = torch.stack([x, y, 0 * x + 0.3], 1)
    targets = centres[:-1] + torch.nn.functional.normalize(centres.diff(dim=0)) - 0.3 * UP
    return create_scene(CORRIDOR_WALLS, create_cameras(centres[:-1], targets))


def test_only_the_corridor_is_a_walk_through(corridor, scene):
    assert estimate_scene_layout(corridor).is_walk_through and not estimate_scene_layout(scene).is_walk_through


@pytest.mark.parametrize("amount", [1, MAX_AMOUNT])
@pytest.mark.parametrize("motion", MOTIONS)
def test_motions_keep_clear_of_walls(corridor, motion, amount):
    path = camera_path(corridor, motion, 1_000, amount=amount)
    assert measure_clearance(CORRIDOR_WALLS, path) > MIN_CLEARANCE
    assert path.centres[:, 1].abs().max() < 0.4 and path.centres.diff(dim=0).norm(dim=1).sum() > 0.1


def test_reduced_amount_is_reported_and_independent_of_frame_count(corridor, caplog):
    short, long = (camera_path(corridor, "orbit", frame_count) for frame_count in (2, 50))
    assert torch.allclose(short.centres, long.centres[[0, -1]]) and "`amount` is lowered from 1 to" in caplog.text


def test_flythrough_of_unordered_photos_goes_around_the_partition(corridor, caplog):
    order = torch.randperm(len(corridor.views), generator=torch.Generator().manual_seed(0)).tolist()
    path = camera_path(replace(corridor, views=corridor.views.select_views(order)), "through", 1_000)
    assert measure_clearance(CORRIDOR_WALLS, path) > MIN_CLEARANCE and not caplog.text


def test_flythrough_warns_if_no_photos_lead_around_the_partition(corridor, caplog):
    camera_path(replace(corridor, views=corridor.views.select_views([*range(40), *range(130, 168)])), "through", 9)
    assert "no photos lead around it" in caplog.text


def test_full_orbit_tightens_to_fit_a_narrow_room(caplog):
    angles, walls = torch.arange(24).double() * torch.pi / 12, [((-2, 0.9, 0), (2, 0.9, 1))]
    centres = torch.stack([1.4 * angles.cos(), 0.7 * angles.sin(), 0 * angles + 0.5], 1)
    path = camera_path(create_scene(walls, create_cameras(centres, 0.3 * UP)), "orbit", 200)
    assert measure_clearance(walls, path) > MIN_CLEARANCE and not caplog.text
    assert path.centres.mean(0)[:2].norm() < 0.1, "the circle is complete"


@pytest.mark.parametrize("move", [Move(truck=1), Move(truck=-1), Move(pedestal=-1), Move(orbit=90), Move(push=4)])
def test_move_stops_before_a_wall(corridor, move, caplog):
    path = camera_move(corridor, move, 200, 60)
    assert MIN_CLEARANCE < measure_clearance(CORRIDOR_WALLS, path) < 0.15 and "The move stops at" in caplog.text
    unchecked = camera_move(corridor, replace(move, avoid_collisions=False), 200, 60)
    assert measure_clearance(CORRIDOR_WALLS, unchecked) < 0.02


def test_push_after_a_stopped_move_is_level_and_complete(corridor):
    stopped = camera_move(corridor, Move(truck=1), 20, 20)
    path = camera_move(corridor, Move(push=2), 20, stopped)
    assert torch.allclose(path.centres[-1] - stopped.centres[-1], UP.new_tensor([2, 0, 0]), atol=0.05)


@pytest.mark.parametrize("opaque_count", [0, 3])
def test_floaters_and_transparent_gaussians_are_not_obstacles(corridor, opaque_count, caplog):
    gaussians = corridor.gaussians[torch.arange(100)]
    means, opacities = torch.tensor([1, -0.2, 0.3]).expand(100, -1), 0.1 + 0.9 * (torch.arange(100) < opaque_count)
    sparse = replace(corridor, gaussians=replace(gaussians, means=means, opacities=opacities))
    assert camera_move(sparse, Move(push=2), 2).centres[1, 0] > 1.9 and not caplog.text

"""Moves that go on from another path."""

import pytest
import torch
from support.subjects import create_statue_scene, measure_bounds, measure_extents

from splatent_core.direct.framing import Framing
from splatent_core.direct.move import EASINGS, Move, camera_move
from splatent_core.motions import camera_path


@pytest.fixture(scope="module")
def statue():
    return create_statue_scene()


def chain_moves(scene, frame_count, *moves, path=0):
    for move in moves:
        path = camera_move(scene, move, frame_count, path)
    return path


def compute_speeds(path):
    return path.centres.diff(dim=0).norm(dim=1)


def compute_azimuths(path):
    return torch.atan2(path.centres[:, 1], path.centres[:, 0]).rad2deg()


@pytest.mark.parametrize("frame_count", [10, 40])
@pytest.mark.parametrize("middle", [Move(orbit=30), Move(push=0.4), Move(elevation=30, easing="linear")])
def test_chain_eases_only_at_its_ends(statue, middle, frame_count):
    path = chain_moves(statue, frame_count, Move(orbit=30), middle, Move(orbit=40))
    speeds = compute_speeds(path)
    assert speeds[frame_count // 2 : -frame_count // 2].min() > 0.5 * speeds.mean()
    assert max(speeds[0], speeds[-1]) < 0.35 * speeds.max()
    assert compute_azimuths(path)[frame_count - 1] == pytest.approx(30, abs=0.1), "the join keeps its frame"
    assert path.centres.diff(2, 0).norm(dim=1).max() < 0.8 * speeds.max()


def test_move_keeps_the_speed_of_a_camera_path(statue):
    speeds = compute_speeds(chain_moves(statue, 20, Move(orbit=20), path=camera_path(statue, "dolly", 20)))
    assert speeds[10:30].min() > 0.5 * speeds.mean()


def test_ease_in_starts_from_rest_and_a_slice_keeps_its_timing(statue):
    first = camera_move(statue, Move(orbit=30), 20)
    for move, previous in (
        (Move(orbit=30, easing="ease in"), first),
        (Move(orbit=30), first[range(20)]),
        (Move(), first),
    ):
        path = camera_move(statue, move, 20, previous)
        assert torch.allclose(path[range(20)].projections, first.projections)
        assert compute_speeds(path)[19] < 0.2 * compute_speeds(first).max()


@pytest.mark.parametrize("angles", [(360, 360, 360), (720, -720, 90), (90, -90, 360)])
def test_short_linear_orbits_stay_on_the_subject(statue, angles):
    path = chain_moves(statue, 10, *(Move(orbit=angle, easing="linear") for angle in angles))
    assert measure_bounds(path, 0 * statue.subject[:1]).abs().max() < 0.02
    assert (path.centres.norm(dim=1) - 1).abs().max() < 0.01


@pytest.mark.parametrize("easing", EASINGS)
def test_reversal_does_not_overshoot(statue, easing):
    azimuths = compute_azimuths(chain_moves(statue, 10, Move(orbit=90, easing=easing), Move(orbit=-90, easing=easing)))
    assert azimuths.max() < 93.5 and azimuths[-1] == pytest.approx(0, abs=0.1)


def test_zoom_keeps_its_rate_at_the_join(statue):
    rates = chain_moves(statue, 20, Move(zoom=1.3), Move(zoom=1.3)).K[:, 0, 0].log().diff()
    assert rates[10:30].min() > 0.7 * rates.mean()


def test_size_inputs_apply_to_the_whole_chain():
    scene = create_statue_scene(aim=(0, 0, -0.3), radii=(0.1, 0.1, 0.15))
    first = camera_move(scene, Move(orbit=30), 10)
    path = camera_move(scene, Move(orbit=30), 10, first, Framing(224, 128))
    assert path.sizes == ((224, 128),) * 20 and measure_extents(path, scene.subject).max() < 1
    assert compute_speeds(path)[5:15].min() > 0.5 * compute_speeds(path).mean()
    path = camera_move(scene, Move(), 10, first, Framing(video_model="Wan 480p"))
    assert (len(path), path.size) == (21, (480, 832))


@pytest.mark.parametrize("first_fov", [0, 90])
def test_fov_of_a_chain_keeps_an_earlier_zoom(statue, first_fov):
    first = camera_move(statue, Move(zoom=2), 5, 0, Framing(fov=first_fov))
    focal_lengths = camera_move(statue, Move(orbit=10), 5, first, Framing(fov=90)).K[:, 0, 0]
    assert focal_lengths[[0, 4, -1]].tolist() == pytest.approx([32, 64, 64])

"""Every motion aims at the subject and frames it, at any frame shape. The z axis points up."""

from dataclasses import replace

import pytest
import torch
from support.subjects import create_statue_scene, measure_bounds, measure_extents

from splatent_core.cameras import Cameras
from splatent_core.direct.coverage import Coverage
from splatent_core.direct.framing import Framing, scale_focal_length
from splatent_core.direct.move import Move, camera_move
from splatent_core.motions import MOTIONS, camera_path
from splatent_core.refine.warp import ReferenceRefiner

LANDSCAPE, PORTRAIT = Framing(112, 64), Framing(64, 112)
FLOOR_POINT = (0.03, 0.1, -0.2)
"""Photos that are aimed here show the subject above the centre, and to one side."""


def measure_uncovered_fractions(scene, cameras):
    """Return the fraction of each frame's rays that meet the background sphere outside every photo."""
    fractions = []
    for camera in cameras.scale_resolution(0.25):
        rays, centre = torch.nn.functional.normalize(camera.compute_ray_directions()[0].flatten(1).T), camera.centres[0]
        points = centre + rays * (((rays @ centre) ** 2 + 4 - centre @ centre).sqrt() - rays @ centre)[:, None]
        is_covered = torch.stack([photo.project_points(points)[1] for photo in scene.views.cameras]).any(0)
        fractions.append(1 - is_covered.double().mean())
    return torch.stack(fractions)


@pytest.mark.parametrize("framing", [LANDSCAPE, PORTRAIT])
@pytest.mark.parametrize("motion", ["orbit", "spiral", "dolly"])
def test_motions_centre_the_subject_and_keep_it_whole(motion, framing):
    scene = create_statue_scene(aim=FLOOR_POINT)
    bounds = measure_bounds(camera_path(scene, motion, 12, framing), scene.subject)
    assert bounds.abs().max() < 0.95 and bounds.mean(1).abs().max() < 0.05


@pytest.mark.parametrize("size", [(64, 64), (256, 32), (32, 256)])
@pytest.mark.parametrize("radii", [(0.02, 0.03, 0.05), (0.4, 0.05, 0.05), (0.05, 0.05, 0.45)])
def test_subject_fills_a_full_turn_and_does_not_shift(radii, size):
    scene = create_statue_scene(aim=FLOOR_POINT, radii=radii)
    path = camera_path(scene, "orbit", 48, Framing(*size))
    assert measure_extents(path, scene.subject).max() == pytest.approx(0.85, abs=0.02) and path.K.std(0).max() < 1e-9
    assert measure_bounds(path, 0 * scene.subject[:1]).std(0).max() < 0.01 and path.centres.mean(0)[:2].norm() < 0.01


def test_isolated_object_without_subject_points_fills_the_frame():
    scene = create_statue_scene(aim=FLOOR_POINT)
    isolated = replace(scene, gaussians=scene.gaussians[torch.arange(2_000)], subject=None, background=(1, 1, 1))
    for motion in MOTIONS:
        extents = measure_extents(camera_path(isolated, motion, 48, LANDSCAPE), scene.subject)
        assert extents.max() == pytest.approx(0.85, abs=0.04)


def test_isolated_room_is_no_subject():
    room = replace(create_statue_scene(), subject=None, background=(1, 1, 1))
    assert torch.equal(camera_path(room, "orbit", 2).K, room.views.cameras.K[:2])


def test_close_up_shows_the_upper_part_of_the_subject():
    scene = create_statue_scene(elevations=(0,), radii=(0.02, 0.02, 0.25))
    leaning = replace(scene, subject=scene.subject + 0.6 * scene.subject[:, 2:] * torch.tensor([0, 1, 0]))
    eye_point = torch.tensor([[0, 0.075, 0.125]])
    assert measure_extents(camera_move(leaning, Move(zoom=8), 2)[1], eye_point) < 0.7


def test_fov_fixes_the_lens():
    scene = create_statue_scene(aim=FLOOR_POINT)
    for motion in MOTIONS:
        assert camera_path(scene, motion, 3, Framing(64, 64, 90)).K[:, 0, 0].tolist() == pytest.approx([32] * 3)


def test_hole_estimate_matches_the_uncovered_fraction():
    scene = create_statue_scene(azimuths=range(-20, 21, 10))
    cameras = scale_focal_length(scene.views.cameras[[2] * 4], torch.tensor([1, 0.8, 0.5, 0.3])[:, None, None])
    expected = measure_uncovered_fractions(scene, cameras)
    assert expected[-1] > 0.5 and torch.allclose(
        Coverage(scene).estimate_hole_fractions(cameras).double(), expected, atol=0.12
    )


def test_hole_estimate_of_a_long_lens_and_of_a_camera_that_sees_nothing():
    scene = create_statue_scene(azimuths=[0])
    camera = scene.views.cameras[0]
    reversed_camera = camera.replace_poses(camera.rotations * torch.tensor([[-1], [1], [-1]]), camera.centres)
    cameras = Cameras.concatenate([scale_focal_length(camera, 10), reversed_camera])
    assert Coverage(scene).estimate_hole_fractions(cameras).tolist() == pytest.approx([0, 1], abs=0.01)


@pytest.mark.parametrize("motion", MOTIONS)
def test_lens_does_not_widen_into_holes_and_keeps_the_top_of_the_subject(motion):
    scene = create_statue_scene(azimuths=range(-20, 21, 10), radii=(0.1, 0.1, 0.36))
    path = camera_path(scene, motion, 9, LANDSCAPE)
    (_, tops), (_, bottoms) = measure_bounds(path, scene.subject).permute(1, 2, 0)
    assert measure_uncovered_fractions(scene, path).max() < 0.12
    assert tops.min() > -1 and tops.max() < -0.6 and bottoms.min() > 1


def test_orbit_of_an_estimated_subject_does_not_widen_into_holes(scene, splatter):
    frames = ReferenceRefiner(splatter).frames(camera_path(scene, "orbit", 4, PORTRAIT))
    assert max(frame.holes.mean() for frame in frames) < 0.1


def test_push_approaches_the_subject_and_centres_it():
    scene = create_statue_scene(aim=FLOOR_POINT)
    path = camera_move(scene, Move(push=0.45), 30)
    bounds = measure_bounds(path, scene.subject)
    assert torch.allclose(path[0].projections, scene.views.cameras[0].projections)
    assert torch.allclose(path.centres[-1], 0.55 * path.centres[0], atol=0.005)
    assert bounds.abs().max() < 1 and bounds[-1].mean(0).abs().max() < 0.05


def test_push_in_another_shape_leaves_room_for_the_subject():
    scene = create_statue_scene(elevations=(0, 30))
    assert measure_extents(camera_move(scene, Move(push=0.4), 5, 0, LANDSCAPE), scene.subject).max() < 1


@pytest.mark.parametrize("move", [Move(zoom=1.8), Move(orbit=360), Move(elevation=25, push=0.2)])
def test_moves_keep_the_subject_in_frame(move):
    scene = create_statue_scene(aim=(0, 0.12, -0.1), radii=(0.22 if move.orbit else 0.08, 0.05, 0.2))
    path = camera_move(scene, move, 60)
    assert measure_extents(path, scene.subject).max() < 1 and path.rotations[:, 0, 2].abs().max() < 0.03
    turns = path.rotations.flatten(1)
    assert turns.diff(2, 0).norm(dim=1).max() < 0.3 * turns.diff(1, 0).norm(dim=1).max(), "the aim does not jerk"


def test_pan_and_truck_leave_the_subject_and_a_push_then_follows_the_optical_axis():
    scene = create_statue_scene()
    trucked = camera_move(scene, Move(truck=0.7), 5)
    assert trucked.rotations.std(0).max() < 1e-9
    path = camera_move(scene, Move(push=0.3), 5, camera_move(scene, Move(pan=90), 5))
    assert torch.allclose(path.centres[-1] - path.centres[0], 0.3 * path.rotations[-1, 2], atol=0.005)


@pytest.mark.parametrize("azimuths", [range(0, 360, 30), [0]])
def test_landscape_frame_of_a_portrait_photo_shows_the_subject(azimuths):
    scene = create_statue_scene(azimuths, aim=(0, 0, -0.3), radii=(0.1, 0.1, 0.15))
    for path in (camera_move(scene, Move(), 2, 0, LANDSCAPE), camera_path(scene, "dolly", 2, LANDSCAPE)):
        assert measure_extents(path[0], scene.subject) < 1
        assert measure_uncovered_fractions(scene, path[0]) < (0.001 if len(azimuths) == 1 else 0.12)

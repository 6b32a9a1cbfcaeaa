"""Camera moves, subjects, stabilisation, single-photo scenes, imported splats and camera export."""

import base64
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from support.assertions import assert_equal

from splatent_core.cameras import Cameras
from splatent_core.cli import main
from splatent_core.demo import create_demo_cameras, trace_depth, trace_view
from splatent_core.direct.conditioning import compute_point_tracks
from splatent_core.direct.framing import Framing
from splatent_core.direct.move import Move, camera_move
from splatent_core.direct.scene_layout import estimate_scene_layout
from splatent_core.direct.stabilise import stabilise_source_cameras
from splatent_core.direct.subject import (
    compute_image_extents,
    compute_robust_centre,
    find_subject_points,
    parse_colour,
    set_subject,
)
from splatent_core.direct.upright import UprightSpace, to_upright_gaussians
from splatent_core.direct.viewer import parse_viewer_cameras, to_viewer_camera
from splatent_core.errors import SplatentError
from splatent_core.fit.imported import create_scene_from_splat
from splatent_core.fit.single_photo import create_scene_from_photo
from splatent_core.formats.captures.camera_path import write_camera_path
from splatent_core.formats.outputs.gltf import write_gltf
from splatent_core.formats.outputs.writers import write_splats
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.formats.source import load_cameras
from splatent_core.formats.splats.ply import read_ply_splats
from splatent_core.measure.metrics import compute_psnr
from splatent_core.media.depth_maps import create_view_from_depth_map
from splatent_core.motions import camera_path, interpolate_keyframes
from splatent_core.ops.images import to_float
from splatent_core.ops.rotations import convert_rotvecs_to_matrices
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.splat import Splatter
from splatent_core.views import Timeline

GLOBE_CENTRE = torch.tensor([-0.12, 0.2, 0.89], dtype=torch.float64)


def render_refined(scene, backend, cameras):
    return list(ReferenceRefiner(Splatter(scene, backend)).frames(cameras))


def find_subject_centre(scene):
    layout = estimate_scene_layout(scene)
    return layout.pivot if (points := find_subject_points(layout)) is None else compute_robust_centre(points)


def test_move_starts_at_input_camera(scene, backend):
    path = camera_move(scene, Move(orbit=30, push=0.2), 9, 7)
    assert len(path) == 9 and torch.allclose(path[0].projections, scene.views.cameras[7].projections)
    assert compute_psnr(render_refined(scene, backend, path[0])[0].image.cpu(), to_float(scene.views.photos[7])) > 35
    with pytest.raises(SplatentError, match="no view 30"):
        camera_move(scene, Move(), 9, 30)


@pytest.mark.parametrize(
    ("move", "axis", "sign"),
    [
        (Move(orbit=20), 0, 1),
        (Move(truck=0.2), 0, 1),
        (Move(elevation=20), 1, -1),
        (Move(pedestal=0.2), 1, -1),
        (Move(push=0.2), 2, 1),
    ],
)
def test_positive_moves_translate_right_up_and_forward(scene, move, axis, sign):
    path = camera_move(scene, move, 3)
    translation = path.rotations[0] @ (path.centres[2] - path.centres[0])
    assert sign * translation[axis] > 0.8 * translation.norm() > 0


@pytest.mark.parametrize(
    ("move", "row", "axis", "sign"), [(Move(pan=20), 2, 0, 1), (Move(tilt=20), 2, 1, -1), (Move(roll=20), 0, 1, 1)]
)
def test_positive_angles_rotate_right_up_and_clockwise(scene, move, row, axis, sign):
    path = camera_move(scene, move, 3)
    assert sign * path.rotations[2, row] @ path.rotations[0, axis] > 0.3 and path.centres.std(0).max() < 1e-9


def test_orbit_keeps_subject_position_and_dolly_zoom_keeps_size(scene):
    globe_points = GLOBE_CENTRE + 0.3 * torch.cat([torch.eye(3), -torch.eye(3)])
    scene = replace(scene, subject=scene.space.to_local_points(globe_points).float())
    subject = find_subject_centre(scene)[None]
    projections = torch.stack(
        [camera.project_points(subject)[0] for camera in camera_move(scene, Move(orbit=400, elevation=20), 7)]
    )
    assert torch.allclose(projections, projections[0])
    sizes = [
        camera.K[0, 0, 0] / camera.project_points(subject)[0][2, 0]
        for camera in camera_move(scene, Move(push=0.5, zoom=0.5), 5)
    ]
    assert max(sizes) / min(sizes) < 1.02


def test_chained_moves_have_continuous_velocity(scene):
    first = camera_move(scene, Move(orbit=40, easing="linear"), 30)
    chained = camera_move(scene, Move(push=0.3, tilt=10, easing="linear"), 30, first)
    assert len(chained) == 60 and torch.allclose(chained[range(30)].projections, first.projections)
    for values in (chained.centres, chained.rotations.flatten(1)):
        assert values.diff(2, 0).norm(dim=1).max() < 0.45 * values.diff(1, 0).norm(dim=1).max()


def test_video_model_constrains_size_and_frame_count(scene):
    framing = Framing(video_model="Wan 480p")
    for path in (camera_move(scene, Move(), 10, 0, framing), camera_path(scene, "orbit", 10, framing)):
        assert (len(path), path.size) == (13, (784, 512))


def test_path_between_opposite_keyframes_orbits_pivot(scene):
    path, pivot = interpolate_keyframes(scene, scene.views.cameras[[0, 15]], 9), estimate_scene_layout(scene).pivot
    assert (path.centres - pivot)[:, :2].norm(dim=1).min() > 2
    assert (F.normalize(pivot - path.centres) * path.rotations[:, 2]).sum(1).min() > 0.99


@pytest.mark.parametrize("size", [(0, 0), (320, 80), (80, 320)])
def test_orbit_contains_subject_at_any_aspect_ratio(scene, size):
    points = find_subject_points(estimate_scene_layout(scene))
    assert points[:, :2].norm(dim=1).quantile(0.98) < 1.1 and points[:, 2].quantile(0.02) > 0.4
    with_subject = replace(scene, subject=scene.space.to_local_points(points).float())
    assert compute_image_extents(camera_path(with_subject, "orbit", 12, Framing(*size)), points).max() < 1


def trace_globe_mask(camera):
    return ((trace_view(camera)[1] - GLOBE_CENTRE).norm(dim=2) < 0.325).float()


@pytest.mark.parametrize("view_indices", [[8], [8, 14]])
def test_masked_subject_is_isolated(scene, splatter, backend, tmp_path, view_indices):
    cameras = scene.views.cameras[view_indices]
    isolated = set_subject(
        splatter, cameras, torch.stack([trace_globe_mask(camera) for camera in cameras]), (0.0, 1.0, 0.0)
    )
    save_scene(isolated, tmp_path / "scene")
    assert_equal(load_scene(tmp_path / "scene"), isolated)
    assert (find_subject_centre(isolated) - GLOBE_CENTRE).norm() < 0.15
    (frame,) = render_refined(isolated, backend, scene.views.cameras[11])
    expected_mask = trace_globe_mask(scene.views.cameras[11]) > 0
    actual_mask = frame.alpha.cpu() > 0.5
    assert (actual_mask & expected_mask).sum() > 0.7 * (actual_mask | expected_mask).sum()
    assert frame.image[:, 0, 0].tolist() == [0, 1, 0]
    with pytest.raises(SplatentError, match="is empty"):
        set_subject(splatter, cameras, torch.zeros(len(view_indices), 8, 8), None)


def test_source_cameras_cover_every_frame_and_are_stabilised(scene):
    path, generator = create_demo_cameras(300, 160)[range(60)], torch.Generator().manual_seed(0)
    noise = 0.01 * torch.randn(2, 60, 3, generator=generator, dtype=torch.float64)
    noisy_path = Cameras.from_poses(
        path.rotations @ convert_rotvecs_to_matrices(noise[0]), path.centres + noise[1], path.K[0], path.size
    )
    registered = [index for index in range(60) if index not in (20, 21)]
    video_scene = replace(
        scene,
        views=replace(scene.views, timeline=Timeline(noisy_path[registered], torch.tensor(registered).double() / 30)),
    )
    exact, fps = stabilise_source_cameras(video_scene, 0, False)
    stabilised, _ = stabilise_source_cameras(video_scene)
    assert (len(exact), fps) == (60, pytest.approx(30))
    assert torch.allclose(exact[registered].projections, noisy_path[registered].projections)
    for actual, original in ((stabilised.centres, noisy_path.centres), (stabilised.rotations, noisy_path.rotations)):
        assert actual.diff(2, 0).norm() < 0.2 * original.diff(2, 0).norm()
    assert stabilised.rotations[:, 0, 2].abs().max() < 0.003 and 1 < stabilised.K[0, 0, 0] / path.K[0, 0, 0] < 1.2
    with pytest.raises(SplatentError, match="no video camera path"):
        stabilise_source_cameras(scene)


@pytest.mark.slow
@pytest.mark.parametrize("view_index", [3, 17])
def test_single_photo_orbit_matches_ground_truth_and_marks_holes(backend, view_index):
    camera = create_demo_cameras()[view_index]
    photo, intrinsics = trace_view(camera)[0], camera.K / camera.K.new_tensor([[640], [432], [1]])
    geometry = {
        "image": photo[None] / 255,
        "depth": trace_depth(camera).nan_to_num(torch.inf)[None],
        "intrinsics": intrinsics,
    }
    scene = create_scene_from_photo(*create_view_from_depth_map(geometry, 960))
    path = camera_move(scene, Move(orbit=20), 2)
    first, last = render_refined(scene, backend, path)
    assert compute_psnr(first.image.cpu(), to_float(photo)) > 35 and first.holes.mean() < 0.001
    last_camera = replace(path[1], world_to_camera=path.world_to_camera[1:] @ camera.world_to_camera)
    is_valid = last.holes.cpu() == 0
    assert compute_psnr(last.image.cpu()[:, is_valid], to_float(trace_view(last_camera)[0])[:, is_valid]) > 28
    assert 0.5 < is_valid.float().mean() < 0.95
    assert last_camera.rotations[0, 0, 2].abs() < 0.02, "the horizon stays level"


def test_tracks_match_ground_truth_positions_and_visibility(scene, splatter):
    path = camera_move(scene, Move(orbit=35), 3, 4)
    positions, visible = compute_point_tracks(splatter, path, 300)
    upscaled_path = path.scale_resolution(4)
    columns, rows = (4 * positions[0]).long().T
    points = trace_view(upscaled_path[0])[1][rows, columns]
    (x, y, depth), is_inside = upscaled_path[2].project_points(points)
    expected_visible = is_inside.clone()
    expected_visible[is_inside] = (
        depth[is_inside] < 1.03 * trace_depth(upscaled_path[2])[y[is_inside].long(), x[is_inside].long()]
    )
    assert (positions[2] - torch.stack([x, y], 1) / 4)[expected_visible].norm(dim=1).median() < 1.5
    assert visible[2, expected_visible].float().mean() > 0.85
    assert visible[2, is_inside & ~expected_visible].float().mean() < 0.3
    assert visible[0].all()


@pytest.mark.slow
def test_imported_splat_renders_and_is_refined_with_views(scene, splatter, backend, held_out_views, tmp_path):
    world_gaussians = replace(scene.gaussians, means=scene.space.to_world_points(scene.gaussians.means).float())
    write_splats(replace(world_gaussians, scales=world_gaussians.scales * scene.space.unit), tmp_path / "a.ply")
    splat, expected = read_ply_splats(tmp_path / "a.ply"), to_float(held_out_views.photos[0])
    without_views, with_views = (
        render_refined(create_scene_from_splat(splat, backend, views), backend, held_out_views.cameras[0])[0]
        for views in (None, scene.views)
    )
    assert compute_psnr(with_views.image.cpu(), expected) > compute_psnr(without_views.image.cpu(), expected) + 2 > 18
    with pytest.raises(SplatentError, match="do not look at this splat"):
        create_scene_from_splat(replace(splat, means=splat.means + torch.tensor([0, 0, 99])), backend, scene.views)
    write_splats(to_upright_gaussians(scene), tmp_path / "upright.ply")
    flags = ["--motion", "orbit", "--frames", "2", "--width", "64", "--vae", "none"]
    flags += ["--passes", "depth", "normals", "holes"]
    assert main(["render", str(tmp_path / "upright.ply"), "--out", str(tmp_path), *flags]) == 0
    assert len(list(tmp_path.glob("*/0000?.png"))) == 6


def test_exported_cameras_preserve_projections(scene, tmp_path):
    path = camera_move(scene, Move(orbit=300, roll=20, zoom=1.5), 6)
    write_camera_path(path, 24, tmp_path / "path.json")
    assert torch.allclose(load_cameras(tmp_path / "path.json").projections, path.projections, atol=1e-4)
    upright = UprightSpace.from_scene(scene).transform_cameras(path)
    write_gltf(upright, 24, tmp_path / "a.gltf")
    document = json.loads((tmp_path / "a.gltf").read_text())
    buffer = base64.b64decode(document["buffers"][0]["uri"].split(",")[1])
    times, positions, quaternions, fovs = (
        np.frombuffer(buffer, "<f4", view["byteLength"] // 4, view["byteOffset"]).reshape(6, -1)
        for view in document["bufferViews"]
    )
    point, rotations = np.array([1.0, -2, 3]), Rotation.from_quat(quaternions.copy())
    assert rotations[0].apply([0, 1, 0])[1] > 0.8 and positions[0, 1] > 0, "glTF is +Y up"
    x, y, z = rotations.inv().apply(point * [1, -1, -1] - positions).T
    pixels = np.stack([x, -y], 1) / -z[:, None] * 52 / np.tan(fovs / 2) + [80, 52]
    assert np.allclose(
        pixels, [camera.project_points(torch.tensor(point)[None])[0][:2, 0] for camera in upright], atol=0.01
    )
    assert times[-1, 0] == pytest.approx(5 / 24)


@pytest.mark.parametrize(("up", "right"), [((0, 0, -1), (1, 0, 0)), ((1, 0, 0), (0, 0, -1))])
def test_top_view_without_quaternion_uses_up_vector(up, right):
    vectors = {"position": (0, 5, 0), "target": (0, 0, 0), "up": up}
    camera = parse_viewer_cameras([{name: dict(zip("xyz", v, strict=True)) for name, v in vectors.items()}], (64, 64))
    assert camera.rotations[0, 0].tolist() == pytest.approx(right)


def test_viewer_camera_keeps_image_centre_with_offset_principal_point(views):
    camera = replace(views.cameras[0], K=views.cameras.K[:1] + torch.tensor([[0, 0, 20], [0, 0, -9], [0, 0, 0]]))
    centre_point = camera.centres + camera.back_projections @ torch.tensor([80, 52, 1]).double()
    round_trip = parse_viewer_cameras([to_viewer_camera(camera)], (160, 104))
    assert round_trip.project_points(centre_point)[0][:2, 0].tolist() == pytest.approx([80, 52])


def test_unregistered_frames_are_interpolated_and_extrapolated(scene, tmp_path, caplog):
    path = create_demo_cameras(600, 160)[range(60)]
    registered = [*range(5, 25), *range(33, 52)]
    timeline = Timeline(path[registered], torch.tensor(registered).double() / 30, 60)
    save_scene(replace(scene, views=replace(scene.views, timeline=timeline)), tmp_path / "scene")
    cameras, fps = stabilise_source_cameras(load_scene(tmp_path / "scene"), 0, False)
    assert (len(cameras), fps) == (60, pytest.approx(30)) and "21 of 60 frames" in caplog.text
    for actual, expected in ((cameras.centres, path.centres), (cameras.rotations, path.rotations)):
        actual_steps, expected_steps = (values.flatten(1).diff(1, 0).norm(dim=1) for values in (actual, expected))
        assert (actual_steps / expected_steps - 1).abs().max() < 0.3
        assert (actual - expected).flatten(1).norm(dim=1).max() < 2 * expected_steps.max()


@pytest.mark.parametrize(
    ("move", "message"), [(Move(push=-4, truck=4), "past the limit of 1,000"), (Move(zoom=10), "chained zooms")]
)
def test_chained_moves_are_rejected_before_overflow(scene, move, message):
    path = 0
    with pytest.raises(SplatentError, match=message):
        for _ in range(24):
            path = camera_move(scene, move, 2, path)
    assert path.projections.float().isfinite().all()
    with pytest.raises(SplatentError, match="`push` is nan"):
        Move(push=float("nan"))
    with pytest.raises(SplatentError, match="`zoom` is 0"):
        Move(zoom=0)


def test_parse_colour_rejects_invalid_values():
    assert parse_colour(" rgb(255,0,51) ") == (1, 0, 0.2)
    for text in ("rgb(999,0,0)", "rgb(200%,0%,0%)", "reddish"):
        with pytest.raises(SplatentError, match="colour"):
            parse_colour(text)

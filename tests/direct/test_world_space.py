"""Cameras and test views that do not belong to a scene."""

from dataclasses import replace

import pytest
import torch

from splatent_core.cameras import build_pose_matrices
from splatent_core.cli import main
from splatent_core.demo import create_demo_cameras
from splatent_core.direct.move import Move, camera_move
from splatent_core.direct.world_space import check_world_space
from splatent_core.errors import SplatentError
from splatent_core.formats.captures.colmap import write_colmap
from splatent_core.formats.scene_file import save_scene
from splatent_core.measure.masked import score_valid_pixels
from splatent_core.measure.metrics import Scores, compute_psnr, compute_ssim
from splatent_core.measure.validation import select_test_views
from splatent_core.motions import MOTIONS, camera_path
from splatent_core.ops.images import to_float
from splatent_core.ops.rotations import convert_rotvecs_to_matrices


def transform_cameras(cameras, rotation_vector=(0, 0, 0), scale=1, shift=(0, 0, 0)):
    rotation = convert_rotvecs_to_matrices(torch.tensor([rotation_vector]).double())[0]
    centres = scale * cameras.centres @ rotation.T + torch.tensor(shift)
    return replace(cameras, world_to_camera=build_pose_matrices(cameras.rotations @ rotation.T, centres))


def test_input_cameras_and_paths_pass_without_warning(scene, caplog):
    same_names = replace(create_demo_cameras(phase=0.5), names=scene.views.cameras.names)
    paths = [camera_path(scene, motion, 5) for motion in MOTIONS] + [camera_move(scene, Move(pan=180, push=-4), 5)]
    for cameras in (scene.views.cameras, same_names, *paths):
        check_world_space(scene, cameras)
    assert not caplog.records


@pytest.mark.parametrize("transform", [{"rotation_vector": (0.3, 0, 0)}, {"scale": 3}, {"shift": (1, 0, 0)}])
def test_same_capture_in_another_space_is_rejected(scene, transform):
    with pytest.raises(SplatentError, match="own photos, but in another world space"):
        check_world_space(scene, transform_cameras(scene.views.cameras[range(5)], **transform))


def test_distant_photo_cameras_raise_and_distant_path_warns(scene, caplog):
    path = transform_cameras(camera_path(scene, "dolly", 2), shift=(0, 0, -50))
    check_world_space(scene, path)
    assert "far from the scene's photos" in caplog.text
    with pytest.raises(SplatentError, match="do not look at the scene"):
        check_world_space(scene, replace(path, names=("a.jpg", "b.jpg")))


def test_inputs_are_not_scored_as_test_views(splatter, views, held_out_views):
    moved = transform_cameras(views.cameras[5], shift=(0.01, 0, 0))
    cameras = moved.concatenate([replace(views.cameras[3], names=("renamed.png",)), moved, held_out_views.cameras])
    mixed = replace(held_out_views, cameras=cameras, photos=(views.photos[3], views.photos[5], *held_out_views.photos))
    assert select_test_views(splatter, mixed).cameras.names == held_out_views.cameras.names
    with_extras = replace(splatter.scene, views=replace(splatter.scene.views, extra_views=held_out_views))
    with_extras = replace(with_extras, extra_corrections=splatter.interpolate_corrections(held_out_views.cameras))
    with pytest.raises(SplatentError, match="none is held out"):
        select_test_views(type(splatter)(with_extras, splatter.backend), mixed)


def test_unrelated_test_photos_are_rejected(splatter, held_out_views):
    with pytest.raises(SplatentError, match="do not resemble the scene"):
        select_test_views(
            splatter, replace(held_out_views, photos=tuple(photo.flip(0, 1) for photo in held_out_views.photos))
        )


def test_commands_validate_views_and_cameras(scene, colmap_project, tmp_path, capsys):
    save_scene(scene, tmp_path / "scene")
    assert main(["evaluate", str(tmp_path / "scene"), "--views", str(colmap_project)]) == 2
    assert "none is held out" in capsys.readouterr().err
    views = scene.views.select_views(range(4))
    write_colmap(replace(views, cameras=transform_cameras(views.cameras, (1, 0, 0))), tmp_path / "other")
    assert main(["render", str(tmp_path / "scene"), "--cameras", str(tmp_path / "other"), "--out", str(tmp_path)]) == 2
    assert "another world space" in capsys.readouterr().err


def test_masked_pixels_are_not_scored(views):
    photo, valid_mask = 0.8 * to_float(views.photos[0]), torch.ones(104, 160)
    image, occluded = photo + 0.1, photo.clone()
    valid_mask[:, :80] = occluded[..., :80] = 0
    scores = score_valid_pixels(
        lambda *pair: Scores(compute_psnr(*pair), compute_ssim(*pair), None), image, occluded, valid_mask
    )
    assert scores.psnr == pytest.approx(20, abs=1e-3)
    assert scores.ssim == pytest.approx(compute_ssim(image[..., 80:], photo[..., 80:]), abs=0.03)

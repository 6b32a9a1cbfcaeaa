"""Round trips and error handling of each camera format, zip archives and lens models."""

import math
import random
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support.camera_files import (
    HEIGHT,
    WIDTH,
    update_transforms,
    write_blender,
    write_capture,
    write_llff,
    write_metashape,
    write_nerfstudio,
    write_nerfstudio_path,
    write_splatting_cameras,
)
from support.helpers import create_symlink

from splatent_core.errors import SplatentError
from splatent_core.formats.captures.colmap import write_colmap
from splatent_core.formats.source import NoPhotosError, load_cameras, load_views
from splatent_core.system.allowed_roots import AllowedRoots

WRITERS = [write_nerfstudio, write_blender, write_splatting_cameras, write_llff, write_metashape, write_nerfstudio_path]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("write", WRITERS)
def test_cameras_round_trip(tmp_path, write, seed):
    expected, actual = write_capture(write, tmp_path, seed), load_cameras(tmp_path)
    assert actual.sizes == expected.sizes and torch.allclose(actual.K, expected.K)
    assert torch.allclose(actual.world_to_camera, expected.world_to_camera, atol=1e-7)
    if write is write_nerfstudio_path:
        with pytest.raises(NoPhotosError, match="camera path"):
            load_views(tmp_path / "camera_path.json")
    else:
        assert [int(photo.max()) for photo in load_views(tmp_path).photos] == [0, 10, 20, 30]


@pytest.mark.parametrize("write", WRITERS)
def test_mutated_and_truncated_files_parse_or_are_rejected(tmp_path, write):
    write_capture(write, tmp_path)
    (file,) = (path for path in tmp_path.iterdir() if path.is_file())
    original, generator, rejected_count = file.read_bytes(), random.Random(0), 0
    for attempt in range(150):
        mutated = bytearray(original[: generator.randrange(1, len(original))] if attempt % 5 == 0 else original)
        for _ in range(generator.randint(1, 3)):
            mutated[generator.randrange(len(mutated))] = generator.choice(
                [*b'0e-."9', 0, 255, generator.randrange(256)]
            )
        file.write_bytes(mutated)
        try:
            assert load_cameras(file).projections.isfinite().all()
        except SplatentError:
            rejected_count += 1
    assert rejected_count > 30


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_ply_points_are_transformed_to_the_original_world_space(tmp_path, encoding):
    write_capture(write_nerfstudio, tmp_path)
    update_transforms(tmp_path, ply_file_path="points.ply")
    properties = [f"property float {n}" for n in "xyz"] + [f"property uint8 {n}" for n in ("red", "green", "blue")]
    header = "\n".join(["ply", f"format {encoding} 1.0", "element vertex 1", *properties, "end_header\n"]).encode()
    body = b"3 3 -2 7 8 9\n" if encoding == "ascii" else np.float32([3, 3, -2]).tobytes() + bytes([7, 8, 9])
    (tmp_path / "points.ply").write_bytes(header + body)
    views = load_views(tmp_path)
    assert views.points.tolist() == [[1, 2, 3]] and views.point_colours.tolist() == [[7, 8, 9]]
    generator = random.Random(0)
    for _ in range(150):
        mutated = bytearray(header + body)
        mutated[generator.randrange(len(mutated))] = generator.randrange(256)
        (tmp_path / "points.ply").write_bytes(mutated)
        try:
            assert load_views(tmp_path).points.isfinite().all()
        except SplatentError as error:
            assert "points.ply" in str(error)


def test_frames_with_missing_photos_are_skipped_and_logged(tmp_path, caplog):
    write_capture(write_nerfstudio, tmp_path)
    (tmp_path / "images/p 1.png").unlink()
    assert len(load_views(tmp_path)) == 3 and "skipped 1 of 4" in caplog.text


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"transform_matrix": [[math.nan] * 4] * 4}, "not finite"),
        ({"transform_matrix": [[0] * 4] * 4}, "singular"),
        ({"fl_x": 0}, "impossible"),
        ({"file_path": "../../secret.png"}, "outside its folder"),
        ({"mask_path": "/etc/mask.png"}, "outside"),
        ({"camera_model": "EQUIRECTANGULAR"}, "not supported"),
    ],
)
def test_invalid_frame_error_names_the_cause(tmp_path, frame, message):
    write_capture(write_nerfstudio, tmp_path)
    update_transforms(tmp_path, frame)
    with pytest.raises(SplatentError, match=message):
        load_views(tmp_path)


def test_symlinked_camera_file_cannot_escape_allowed_roots(tmp_path):
    write_capture(write_nerfstudio, tmp_path / "inside")
    (tmp_path / "inside/transforms.json").rename(tmp_path / "secret.json")
    create_symlink(tmp_path / "inside/transforms.json", tmp_path / "secret.json")
    with pytest.raises(SplatentError, match="leads outside"):
        load_views(tmp_path / "inside", allowed=AllowedRoots([tmp_path / "inside"]))


def test_llff_pose_count_mismatch_is_rejected(tmp_path):
    write_capture(write_llff, tmp_path)
    (tmp_path / "images/p 1.png").unlink()
    with pytest.raises(SplatentError, match="4 poses, but there are 3 photos"):
        load_views(tmp_path)


def test_alpha_and_masks_become_matte_channels(tmp_path):
    write_capture(write_nerfstudio, tmp_path)
    pixels = np.zeros((HEIGHT, WIDTH, 4), np.uint8)
    pixels[:, :32, 3] = 255
    Image.fromarray(pixels).save(tmp_path / "images/p 0.png")
    (tmp_path / "masks").mkdir()
    Image.fromarray(pixels[..., 3] // 255).save(tmp_path / "masks/p 1.png.png")
    views = load_views(tmp_path)
    assert views.has_transparent_background and views.photos[0][0, [0, -1], 0].tolist() == [0, 255]
    assert [matte[0, -1].tolist() for matte in views.mattes] == [[0, 255], [255, 0], [255, 255], [255, 255]]
    assert all(matte[0, 0].tolist() == [255, 255] for matte in views.mattes)


def test_zip_loads_like_its_directory_and_removes_temporary_files(colmap_project, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("__MACOSX/project/._images", "")
        for path in colmap_project.rglob("*.*"):
            archive.write(path, path.relative_to(tmp_path))
    actual = load_views(tmp_path / "a.zip", allowed=AllowedRoots([tmp_path], tmp_path / "cache"))
    assert all(map(torch.equal, actual.photos, load_views(colmap_project).photos)) and len(actual) == 4
    assert not any((tmp_path / "cache").iterdir())
    (tmp_path / "cut.zip").write_bytes((tmp_path / "a.zip").read_bytes()[:-99])
    with pytest.raises(SplatentError, match="cut.zip cannot be unpacked"):
        load_views(tmp_path / "cut.zip")


@pytest.mark.parametrize("name", ["../x.png", "/x.png", "a\\..\\..\\x.png", "C:x.png"])
def test_zip_path_traversal_is_rejected(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "")
    with pytest.raises(SplatentError, match="leads outside"):
        load_views(tmp_path / "a.zip")


def test_max_views_selects_distant_cameras(views, tmp_path):
    write_colmap(views, tmp_path)
    centres = load_views(tmp_path, max_views=4).cameras.centres
    assert len(centres) == 4 and torch.pdist(centres).min() > 2.5


def test_colmap_selects_the_largest_model_and_finds_moved_photos(views, tmp_path, caplog):
    write_colmap(views.select_views(range(4)), tmp_path)
    (tmp_path / "sparse/0").rename(tmp_path / "sparse/1")
    write_colmap(views.select_views(range(2)), tmp_path)
    (tmp_path / "images").rename(tmp_path / "images_2")
    (tmp_path / "images_2/00003.png").rename(tmp_path / "images_2/00003.PNG")
    assert all(map(torch.equal, load_views(tmp_path).photos, views.photos))
    assert len(load_views(tmp_path)) == 4 and "took the largest: 1" in caplog.text


LENSES = {
    "SIMPLE_FISHEYE": [150, 83, 50],
    "FISHEYE": [150, 155, 83, 50],
    "SIMPLE_RADIAL": [150, 83, 50, 0.1],
    "RADIAL": [150, 83, 50, -0.2, 0.05],
    "OPENCV": [150, 155, 83, 50, 0.1, -0.05, 0.01, -0.02],
    "OPENCV_FISHEYE": [150, 155, 83, 50, 0.1, -0.05, 0.01, 0.02],
    "FULL_OPENCV": [150, 155, 83, 50, 0.1, -0.05, 0.01, -0.02, 0.03, 0.2, 0.01, 0.02],
    "FOV": [150, 155, 83, 50, 0.9],
    "SIMPLE_RADIAL_FISHEYE": [150, 83, 50, 0.1],
    "RADIAL_FISHEYE": [150, 83, 50, 0.1, -0.1],
    "THIN_PRISM_FISHEYE": [150, 155, 83, 50, 0.1, -0.05, 0.01, -0.02, 0.03, 0.02, 0.03, -0.03],
}


@pytest.mark.parametrize("model", LENSES)
def test_undistortion_matches_pycolmap(views, tmp_path, model):
    pycolmap = pytest.importorskip("pycolmap")
    x, y, _ = views.cameras[0].create_pixel_grid()
    ramps = torch.stack([1.5 * x, 2 * y, 0 * x], 2).round().byte()
    write_colmap(replace(views.select_views([0]), photos=(ramps,)), tmp_path)
    (tmp_path / "sparse/0/cameras.txt").write_text(f"1 {model} 160 104 {' '.join(map(str, LENSES[model]))}\n")
    actual = load_views(tmp_path)
    rays = actual.cameras.K[0].inverse() @ actual.cameras.create_pixel_grid().flatten(1)
    expected = pycolmap.Camera(model=model, width=160, height=104, params=LENSES[model]).img_from_cam(rays.T.numpy())
    assert np.abs(actual.photos[0].view(-1, 3)[:, :2].numpy() / [1.5, 2] - expected).max() < 0.9

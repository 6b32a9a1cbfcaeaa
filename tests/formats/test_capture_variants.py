"""Variants of masks, lens keys, paths and zip archives: each loads correctly or raises an error with the cause."""

import json
import struct
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support.assertions import assert_same_views
from support.camera_files import (
    FOCAL,
    HEIGHT,
    WIDTH,
    update_transforms,
    write_capture,
    write_metashape,
    write_nerfstudio,
    write_nerfstudio_path,
)
from support.helpers import convert_to_binary

from splatent_core.errors import SplatentError
from splatent_core.formats.captures import archive
from splatent_core.formats.source import compute_source_signature, load_cameras, load_views

RIGHT_HALF_MASK = np.repeat([[0] * 80 + [255] * 80], 104, 0).astype(np.uint8)


def save_image(pixels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("masks/{}.png", RIGHT_HALF_MASK),
        ("masks/{}.png.mask.png", RIGHT_HALF_MASK),
        ("masks/mask.png", RIGHT_HALF_MASK),
        ("mask/{}_mask.png", np.dstack([np.full((104, 160, 3), 255, np.uint8), RIGHT_HALF_MASK])),
        ("images/{}.png.mask.png", RIGHT_HALF_MASK),
        ("images/dynamic_mask_{}.png", 255 - RIGHT_HALF_MASK),
    ],
)
def test_masks_are_found_under_each_naming_convention(colmap_project, name, pixels, caplog):
    for index in range(4):
        save_image(pixels, colmap_project / name.format(f"{index:05d}"))
    assert all(matte[9, [0, -1], 1].tolist() == [0, 255] for matte in load_views(colmap_project).mattes)
    assert not caplog.text


def test_mask_paths_in_transforms_apply_to_the_colmap_model(colmap_project):
    save_image(RIGHT_HALF_MASK, colmap_project / "any/where.png")
    frames = [{"file_path": "images/00001.png", "mask_path": "any/where.png"}]
    (colmap_project / "transforms.json").write_text(json.dumps({"frames": frames}))
    assert [int(matte[9, 0, 1]) for matte in load_views(colmap_project).mattes] == [255, 0, 255, 255]


@pytest.mark.parametrize(("name", "message"), [("00001.png", "leaves nothing"), ("other.png", "No mask in")])
def test_empty_and_unmatched_masks_are_rejected(colmap_project, name, message):
    save_image(0 * RIGHT_HALF_MASK, colmap_project / "masks" / name)
    with pytest.raises(SplatentError, match=message):
        load_views(colmap_project)


@pytest.mark.parametrize(
    ("keys", "equivalent_keys"),
    [
        ({"distortion_params": [0.3, 0.1, 0, 0, 0.01, 0.02]}, {"k1": 0.3, "k2": 0.1, "p1": 0.01, "p2": 0.02}),
        ({"distortion_params": [0] * 6, "latlong": False}, {}),
    ],
)
def test_distortion_params_match_named_coefficients(tmp_path, keys, equivalent_keys):
    for name, values in {"one": keys, "other": equivalent_keys}.items():
        write_capture(write_nerfstudio, tmp_path / name)
        update_transforms(tmp_path / name, **values)
    assert torch.equal(load_cameras(tmp_path / "one").K, load_cameras(tmp_path / "other").K)


@pytest.mark.parametrize("key", ["latlong", "ftheta_p1", "transform_matrix_start"])
def test_unsupported_key_error_names_the_key(tmp_path, key):
    write_capture(write_nerfstudio, tmp_path)
    update_transforms(tmp_path, **{key: 1})
    with pytest.raises(SplatentError, match=key):
        load_views(tmp_path)


def test_metashape_tangential_distortion_and_skew_match_its_manual(tmp_path):
    write_capture(write_metashape, tmp_path)
    (p1, p2, b2), file = (0.03, -0.05, 4), tmp_path / "export.xml"
    file.write_text(file.read_text().replace("</f>", f"</f><p1>{p1}</p1><p2>{p2}</p2><b2>{b2}</b2>"))
    rows, columns = np.indices((HEIGHT, WIDTH)) + 0.5
    save_image(np.dstack([3 * columns, 3 * rows, rows]).round().astype(np.uint8), tmp_path / "images/p 0.png")
    views = load_views(tmp_path)
    x, y, _ = views.cameras.K[0].inverse() @ views.cameras.create_pixel_grid().flatten(1)
    x, y = x + p1 * (3 * x * x + y * y) + 2 * p2 * x * y, y + p2 * (x * x + 3 * y * y) + 2 * p1 * x * y
    expected = torch.stack([WIDTH / 2 + FOCAL * x + b2 * y, HEIGHT / 2 + FOCAL * y], 1)
    assert (views.photos[0].view(-1, 3)[:, :2] / 3 - expected).abs().max() < 0.7


def test_camera_path_is_transformed_to_the_capture_world_space(tmp_path):
    expected = write_capture(write_nerfstudio_path, tmp_path)
    applied, poses = torch.tensor([[0, 1, 0, 2], [0, 0, 1, 3], [1, 0, 0, 4], [0, 0, 0, 1.0]]), expected.world_to_camera
    moved = applied.double() @ poses.inverse()
    moved[:, :3, 3] *= 0.25
    write_nerfstudio_path(replace(expected, world_to_camera=moved.inverse()), tmp_path)
    (tmp_path / "dataparser_transforms.json").write_text(json.dumps({"transform": applied[:3].tolist(), "scale": 0.25}))
    assert torch.allclose(load_cameras(tmp_path).world_to_camera, poses, atol=1e-7)


def test_unmatched_photos_and_poses_are_reported(colmap_project, caplog):
    (colmap_project / "images/00003.png").rename(colmap_project / "images/other.png")
    assert len(load_views(colmap_project)) == 3
    assert "absent, such as 00003.png" in caplog.text and "1 photos have no pose" in caplog.text
    images_file = colmap_project / "sparse/0/images.txt"
    images_file.write_text("# Number of images: 4\n" + "".join(images_file.read_text().splitlines(True)[:6]))
    assert len(load_views(colmap_project)) == 3
    images_file.write_text(images_file.read_text().replace("00001.png", "00000"))
    with pytest.raises(SplatentError, match="two cameras for the photo 00000"):
        load_views(colmap_project)


@pytest.mark.parametrize("source", ["sparse/0", "sparse", "sparse/0/cameras.txt"])
def test_model_path_as_source_resolves_to_the_project(colmap_project, source):
    assert_same_views(load_views(colmap_project / source), load_views(colmap_project))
    before = compute_source_signature(colmap_project / source)
    (colmap_project / "images/00000.png").unlink()
    assert compute_source_signature(colmap_project / source) != before


def test_thumbnail_does_not_hide_a_nested_capture(colmap_project):
    save_image(RIGHT_HALF_MASK, colmap_project.parent / "thumbnail.jpg")
    (colmap_project.parent / "notes").mkdir()
    assert len(load_views(colmap_project.parent)) == 4


def test_zip_names_without_the_utf8_flag_are_decoded_as_utf8(colmap_project, tmp_path):
    images_file = colmap_project / "sparse/0/images.txt"
    images_file.write_text(images_file.read_text().replace("0000", "é"), "utf-8")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zip_file:
        for path in colmap_project.rglob("*.*"):
            zip_file.write(path, path.relative_to(colmap_project).as_posix().replace("0000", "@@"))
    data = (tmp_path / "a.zip").read_bytes()
    (tmp_path / "a.zip").write_bytes(data.replace(b"images/@@", "images/é".encode()))
    assert load_views(tmp_path / "a.zip").cameras.names[1] == "é1.png"


@pytest.mark.parametrize("limits", [{"MAX_ENTRIES": 2}, {"_RATIO_CHECK_MIN_BYTES": 1000}])
def test_zip_above_a_limit_is_rejected(tmp_path, monkeypatch, limits):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as zip_file:
        for name in "abc":
            zip_file.writestr(name, bytes(100_000))
    for name, value in limits.items():
        monkeypatch.setattr(archive, name, value)
    with pytest.raises(SplatentError, match="past the limits"):
        load_views(tmp_path / "a.zip")


def test_point_count_above_the_limit_is_rejected_from_the_header(colmap_project):
    convert_to_binary(colmap_project / "sparse/0")
    (colmap_project / "sparse/0/points3D.bin").write_bytes(struct.pack("<Q", 20_000_001))
    with pytest.raises(SplatentError, match="20,000,001 entries, past the limit"):
        load_views(colmap_project)

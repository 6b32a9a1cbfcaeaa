"""Resolution of a directory to its photos, video or camera file."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support.camera_files import (
    HEIGHT,
    WIDTH,
    create_random_cameras,
    update_transforms,
    write_capture,
    write_nerfstudio,
    write_nerfstudio_path,
    write_splatting_cameras,
)
from support.helpers import compute_rotation_errors, convert_to_binary

from splatent_core.errors import SplatentError
from splatent_core.formats import source
from splatent_core.formats.captures.colmap import write_colmap
from splatent_core.formats.captures.colmap_records import CAMERA_MODELS
from splatent_core.formats.source import load_views
from splatent_core.media.photos import write_photo
from splatent_core.views import Views

PHOTOS = ["a.jpg", "b.jpg", "c.jpg"]


@pytest.fixture
def resolve_source(monkeypatch):
    """Return `load_views` with the solver stubbed, so that it returns the photo names or the video's name."""
    monkeypatch.setattr(source, "estimate_photo_views", lambda finder, *_: finder.list_photo_names())
    monkeypatch.setattr(source, "estimate_video_views", lambda clip, *_: clip.file.name)
    monkeypatch.setattr(source.Clip, "trim", lambda clip, *_: clip)
    monkeypatch.setattr(source, "estimate_combined_views", lambda capture, *_: capture)
    return load_views


def create_files(directory, names, content=""):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def format_numbered_names(template, count=3):
    return [template.format(index) for index in range(count)]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([*PHOTOS, "A.MOV", "b.mov"], PHOTOS),
        (["thumbnail.jpg", "v.mp4"], "v.mp4"),
        (
            [
                *PHOTOS,
                *format_numbered_names("depth_{}.png"),
                *format_numbered_names("conf_{}.png"),
                "r_0_normal_01.png",
            ],
            PHOTOS,
        ),
        (["conference.png", "depth of field.jpg", "x.png"], ["conference.png", "depth of field.jpg", "x.png"]),
        (format_numbered_names("depth test {}.png"), format_numbered_names("depth test {}.png")),
        (["rgb.mp4", *format_numbered_names("depth/{}.png"), *format_numbered_names("confidence/{}.png")], "rgb.mp4"),
        (
            [*format_numbered_names("color/{}.png"), *format_numbered_names("highres_depth/{}.png")],
            format_numbered_names("{}.png"),
        ),
        (["images/a/0.jpg", "images/a/1.jpg", "images/b/0.jpg"], ["a/0.jpg", "a/1.jpg", "b/0.jpg"]),
        (["cam0/0.jpg", "cam1/0.jpg", "cam1/1.jpg", "notes/0.jpg"], ["cam0/0.jpg", "cam1/0.jpg", "cam1/1.jpg"]),
        ([*(f"images/{name}" for name in PHOTOS), "images/rejected/d.jpg"], PHOTOS),
    ],
)
def test_layout_resolves_to_its_capture(tmp_path, resolve_source, names, expected):
    create_files(tmp_path, names)
    assert resolve_source(tmp_path) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (format_numbered_names("{}.mp4", 33), "33 videos, and at most 32"),
        (
            [*format_numbered_names("campus/{}.jpg"), *format_numbered_names("camper/{}.jpg")],
            "Choose one of camper, campus",
        ),
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, names, message):
    create_files(tmp_path, names)
    with pytest.raises(SplatentError, match=message):
        load_views(tmp_path)


@pytest.mark.parametrize(
    ("names", "videos", "photo_directory"),
    [
        (["b.mp4", "a.mov", "thumbnail.jpg"], ["a.mov", "b.mp4"], None),
        ([*PHOTOS, "A.MOV", "v.mp4"], ["v.mp4"], "."),
        ([*format_numbered_names("scan/images/{}.jpg"), "scan/v.mp4"], ["scan/v.mp4"], "scan"),
        ([*format_numbered_names("images/{}.jpg"), "images/v.mp4"], ["images/v.mp4"], "."),
        ([*format_numbered_names("stills/{}.jpg"), "a/v.mp4", "b/v.mp4"], ["a/v.mp4", "b/v.mp4"], "stills"),
    ],
)
def test_videos_combine_with_each_other_and_with_photos(tmp_path, resolve_source, names, videos, photo_directory):
    create_files(tmp_path, names)
    actual = resolve_source(tmp_path)
    assert actual.videos == [tmp_path / name for name in videos]
    assert actual.photo_directory == (photo_directory and tmp_path / photo_directory)


@pytest.mark.slow
def test_camera_subdirectories_are_solved_together_with_a_lens_each(dense_views, tmp_path, caplog):
    for index, photo in enumerate(dense_views.photos):
        write_photo(photo, tmp_path / f"images/cam{index // 4}/{index % 4}.png")
        Image.new("I;16", (64, 48), 2000).save(tmp_path / f"images/cam{index // 4}/depth_{index % 4}.png")
    cameras = load_views(tmp_path, 160).cameras
    assert cameras.names[3:5] == ("cam0/3.png", "cam1/0.png") and len(cameras.K[:, 0, 0].unique()) == 2
    assert compute_rotation_errors(cameras, dense_views.cameras).max() < 1 and "ignored 8 depth" in caplog.text


FILES_WITHOUT_POSES = [
    {"transforms.json": '{"fl_x": 60, "w": 64, "h": 48}'},
    {"transforms.json": '{"frames": []}'},
    {"transforms.json": '{"frames": [{"file_path": "a.jpg"}]}'},
    {"cameras.json": '{"v2 phone 4032 3024 brown": {"focal_x": 0.8}}'},
    {"cameras.json": "[]"},
    {"cameras.xml": '<document><chunk><cameras><camera label="a"/></cameras></chunk></document>'},
    {"cameras.xml": "<opencv_storage/>"},
    {"cameras.txt": "1 PINHOLE 64 48 60 60 32 24\n"},
    {"sparse/0/cameras.txt": "", "sparse/0/images.txt": "# Number of images: 0\n"},
]


@pytest.mark.parametrize("files", FILES_WITHOUT_POSES)
@pytest.mark.parametrize(
    ("names", "expected"), [(PHOTOS, PHOTOS), ([f"rgb/{name}" for name in PHOTOS], PHOTOS), (["v.mp4"], "v.mp4")]
)
def test_camera_file_without_poses_is_ignored(tmp_path, resolve_source, caplog, files, names, expected):
    for name, content in files.items():
        create_files(tmp_path, [name], content)
    with pytest.raises(SplatentError, match="holds no camera poses"):
        resolve_source(tmp_path)
    create_files(tmp_path, names)
    assert resolve_source(tmp_path) == expected and "gives no photo a pose" in caplog.text


def test_placeholder_poses_and_camera_paths_do_not_hide_photos(tmp_path, resolve_source):
    names = list(write_capture(write_nerfstudio_path, tmp_path).names)
    assert resolve_source(tmp_path) == names
    (tmp_path / "camera_path.json").unlink()
    frames = [{"file_path": name, "transform_matrix": np.eye(4).tolist()} for name in names]
    (tmp_path / "transforms.json").write_text(json.dumps({"fl_x": 60, "frames": frames}))
    assert resolve_source(tmp_path) == names


def test_next_camera_file_is_used_if_the_first_has_no_poses(tmp_path):
    expected = write_capture(write_splatting_cameras, tmp_path)
    (tmp_path / "transforms.json").write_text('{"frames": []}')
    assert torch.allclose(load_views(tmp_path).cameras.centres, expected.centres)


def test_frame_without_a_pose_is_skipped(tmp_path, caplog):
    write_capture(write_nerfstudio, tmp_path)
    update_transforms(tmp_path, {"transform_matrix": None})
    assert len(load_views(tmp_path)) == 3 and "1 photos have no pose" in caplog.text


def write_model(cameras, directory):
    """Write a COLMAP model with one point, and no photos."""
    photos = (torch.zeros(HEIGHT, WIDTH, 3, dtype=torch.uint8),) * len(cameras)
    write_colmap(Views(cameras, photos, torch.ones(1, 3).double(), torch.ones(1, 3).byte()), directory / "colmap")
    for path in (directory / "colmap/images").iterdir():
        path.unlink()


def shift_names(cameras):
    return replace(cameras, names=("deleted.png", *cameras.names[:-1]))


def test_model_with_stale_photo_names_is_superseded(tmp_path, caplog):
    expected = write_capture(write_nerfstudio, tmp_path)
    write_model(shift_names(expected), tmp_path)
    actual = load_views(tmp_path).cameras
    assert actual.names == expected.names and torch.allclose(actual.centres, expected.centres)
    assert "used transforms.json, as the COLMAP model names photos that are absent" in caplog.text


def test_larger_model_of_deleted_photos_is_superseded(tmp_path):
    write_model(
        replace(create_random_cameras(1, 6), names=("p 0.png", *format_numbered_names("old {}.png", 5))), tmp_path
    )
    (tmp_path / "colmap/sparse/0").rename(tmp_path / "colmap/sparse/1")
    expected = write_capture(write_model, tmp_path)
    assert torch.allclose(load_views(tmp_path).cameras.centres, expected.centres)


def test_stale_transforms_file_is_superseded(tmp_path):
    expected = write_capture(lambda cameras, directory: write_nerfstudio(shift_names(cameras), directory), tmp_path)
    write_model(expected, tmp_path)
    assert torch.allclose(load_views(tmp_path).cameras.centres, expected.centres)


def test_model_is_used_if_consistent_with_transforms_and_rejected_otherwise(tmp_path):
    cameras = write_capture(write_nerfstudio, tmp_path)
    similarity = torch.tensor([[0, 1, 0, 5], [0, 0, 1, 6], [1, 0, 0, 7], [0, 0, 0, 1.0]]).double()
    write_model(replace(cameras, world_to_camera=cameras.world_to_camera @ similarity), tmp_path)
    assert len(load_views(tmp_path).points) == 1
    write_model(create_random_cameras(1), tmp_path)
    with pytest.raises(SplatentError, match="give the same photos different poses"):
        load_views(tmp_path)


@pytest.mark.parametrize(
    "prefix", ["./..\\data\\scan\\", "/home/ann/scan/", "D:\\scan\\", "data/scan/", "\\\\nas\\s\\"]
)
def test_paths_from_another_machine_match_by_suffix(tmp_path, prefix):
    names = [f"cam{index % 2}/{index // 2}.png" for index in range(4)]
    frames = [
        {"file_path": f"{prefix}rgb/{name}", "mask_path": f"{prefix}m/0.png", "transform_matrix": pose.tolist()}
        for name, pose in zip(names, create_random_cameras(0).world_to_camera, strict=True)
    ]
    (tmp_path / "transforms.json").write_text(json.dumps({"fl_x": 60, "frames": frames}))
    for index, name in enumerate(names[:3]):
        write_photo(torch.full((HEIGHT, WIDTH, 3), index, dtype=torch.uint8), tmp_path / "rgb" / name)
    write_photo(torch.arange(WIDTH).expand(HEIGHT, -1).byte(), tmp_path / "m/0.png")
    views = load_views(tmp_path)
    assert [int(photo.max()) for photo in views.photos] == [0, 2, 1] and views.mattes[0][0, 0, 1] == 0


@pytest.mark.parametrize("name", [name for name, parameters in CAMERA_MODELS.items() if parameters is None])
def test_unsupported_binary_camera_model_error_names_the_model(colmap_project, name):
    model_id = int(pytest.importorskip("pycolmap").CameraModelId(name))
    convert_to_binary(colmap_project / "sparse/0")
    (colmap_project / "sparse/0/cameras.bin").write_bytes(struct.pack("<QIIQQ", 1, 1, model_id, 160, 104))
    with pytest.raises(SplatentError, match=f"the lens model {name} .*is not supported"):
        load_views(colmap_project)

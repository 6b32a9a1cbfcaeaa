"""Reading and writing COLMAP projects, including damaged ones."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support.assertions import assert_same_views
from support.helpers import convert_to_binary, create_symlink

from splatent_core.errors import SplatentError
from splatent_core.formats.captures.colmap import write_colmap
from splatent_core.formats.source import compute_source_signature, load_cameras, load_views
from splatent_core.system.allowed_roots import AllowedRoots


@pytest.mark.parametrize("is_binary", [False, True])
def test_project_round_trips(views, tmp_path, is_binary):
    names = ("a b/first one.png", "sub/2.png", "ünï 写真.png")
    original = views.select_views(range(3))
    original = replace(original, cameras=replace(original.cameras, names=names))
    write_colmap(original, tmp_path)
    if is_binary:
        convert_to_binary(tmp_path / "sparse/0")
    assert_same_views(load_views(tmp_path), original)


@pytest.mark.parametrize(
    "encode_text",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n\n", "\n").rstrip().encode(),
        lambda text: text.replace(" ", "\t").replace("\n", "  \n").encode(),
    ],
)
def test_text_model_tolerates_bom_line_endings_and_whitespace(colmap_project, encode_text):
    clean = load_views(colmap_project)
    for path in (colmap_project / "sparse/0").iterdir():
        path.write_bytes(encode_text(path.read_text()))
    assert_same_views(load_views(colmap_project), clean)


def test_max_side_downscales_but_never_upscales(colmap_project, views):
    assert load_views(colmap_project, 4000).cameras.size == (160, 104)
    small = load_views(colmap_project, 80).cameras
    assert small.size == (80, 48)
    assert torch.allclose(small.K[0, :2], views.cameras.K[0, :2] / 2 - torch.tensor([[0, 0, 0], [0, 0, 2.0]]))
    assert torch.equal(load_cameras(colmap_project, 80).K, small.K)


def test_exif_rotation_is_ignored_because_poses_refer_to_stored_pixels(colmap_project, views):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(views.photos[0].numpy()).save(colmap_project / "images/00000.png", exif=exif)
    assert torch.equal(load_views(colmap_project).photos[0], views.photos[0])


def test_grey_and_16_bit_photos_keep_their_brightness(colmap_project):
    Image.fromarray(np.full((104, 160), 100 * 257, np.uint16)).save(colmap_project / "images/00000.png")
    Image.new("L", (160, 104), 100).save(colmap_project / "images/00001.png")
    assert all((photo == 100).all() for photo in load_views(colmap_project).photos[:2])


@pytest.mark.parametrize(
    ("corrupt_project", "message"),
    [
        (shutil.rmtree, "project does not exist"),
        (lambda root: shutil.rmtree(root / "images"), "00000.png is missing"),
        (lambda root: (root / "images/00002.png").write_text("text"), "00002.png cannot be read"),
        (lambda root: truncate_file(root / "images/00002.png", 0.5), "00002.png cannot be read"),
        (lambda root: Image.new("RGB", (104, 160)).save(root / "images/00002.png"), "cropped or rotated"),
        (lambda root: (root / "sparse/0/images.txt").unlink(), "images.txt is missing"),
        (lambda root: truncate_file(root / "sparse/0/images.txt", 0), "images.txt cannot be read: it is cut short"),
        (lambda root: replace_text(root / "sparse/0/cameras.txt", "3 PINHOLE", "9 PINHOLE"), "no camera 3"),
        (lambda root: replace_text(root / "sparse/0/cameras.txt", "150.0", "nan"), "impossible parameters"),
        (lambda root: replace_text(root / "sparse/0/cameras.txt", "160 104", "160000 104000"), "outside the limit"),
        (lambda root: replace_text(root / "sparse/0/images.txt", "00001.png", "../../x.png"), "outside its folder"),
        (lambda root: replace_text(root / "sparse/0/images.txt", "00001.png", "C:\\x.png"), "outside its folder"),
    ],
)
def test_invalid_project_error_names_the_cause(colmap_project, corrupt_project, message):
    corrupt_project(colmap_project)
    with pytest.raises(SplatentError, match=message):
        load_views(colmap_project)


def truncate_file(path, fraction):
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("name", ["cameras.bin", "images.bin", "points3D.bin"])
@pytest.mark.parametrize("fraction", [0, 0.03, 0.5, 0.999])
def test_truncated_binary_file_is_rejected(colmap_project, name, fraction):
    convert_to_binary(colmap_project / "sparse/0")
    truncate_file(colmap_project / "sparse/0" / name, fraction)
    with pytest.raises(SplatentError, match=f"{name} cannot be read: .*cut short"):
        load_views(colmap_project)


@pytest.mark.parametrize("is_binary", [False, True])
def test_mutated_models_parse_or_are_rejected(views, tmp_path, is_binary):
    write_colmap(
        replace(views.select_views(range(3)), points=views.points[:5], point_colours=views.point_colours[:5]), tmp_path
    )
    if is_binary:
        convert_to_binary(tmp_path / "sparse/0")
    generator, rejected_count = random.Random(0), 0
    for path in sorted((tmp_path / "sparse/0").iterdir()) * 100:
        original = path.read_bytes()
        mutated = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            mutated[generator.randrange(len(mutated))] = generator.choice(
                [0, 255, 127, 32, 45, generator.randrange(256)]
            )
        path.write_bytes(mutated)
        try:
            cameras = load_cameras(tmp_path)
            assert cameras.projections.isfinite().all()
        except SplatentError:
            rejected_count += 1
        path.write_bytes(original)
    assert rejected_count > 30


@pytest.mark.parametrize("linked_path", ["images", "images/00001.png", "sparse", "sparse/0/points3D.txt"])
def test_symlinks_cannot_escape_allowed_roots(colmap_project, tmp_path, linked_path):
    (colmap_project / linked_path).rename(tmp_path / "outside")
    create_symlink(colmap_project / linked_path, tmp_path / "outside")
    assert len(load_views(colmap_project)) == 4
    with pytest.raises(SplatentError, match="leads outside"):
        load_views(colmap_project, allowed=AllowedRoots([colmap_project]))


def test_source_signature_changes_when_a_file_changes(colmap_project):
    before = compute_source_signature(colmap_project)
    assert compute_source_signature(colmap_project) == before
    truncate_file(colmap_project / "images/00001.png", 0.5)
    assert compute_source_signature(colmap_project) != before

"""Photos as one IMAGE batch: from files, and from a scene."""

import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

from splatent_core.direct.nearest_photos import select_nearest_photos
from splatent_core.errors import SplatentError
from splatent_core.formats.photo_batch import load_photo_batch
from splatent_core.media.depth_maps import create_view_from_depth_map
from splatent_core.system.allowed_roots import AllowedRoots
from splatent_core.views import ADDED_VIEW_PREFIX, create_opaque_matte


@pytest.fixture
def photo_directory(tmp_path):
    """Five photos whose red level is 50 times their index."""
    (directory := tmp_path / "input/trip").mkdir(parents=True)
    for index, size in enumerate([(80, 60), (40, 30), (60, 80), (80, 60), (400, 300)]):
        Image.new("RGB", size, (50 * index, 0, 0)).save(directory / f"{index}.png")
    return directory


def test_a_directory_a_zip_and_a_file_load_in_name_order(photo_directory, tmp_path, caplog):
    allowed = AllowedRoots([photo_directory.parent], tmp_path / "cache")
    batch = load_photo_batch(photo_directory, 100, 32, allowed)
    assert batch.shape == (5, 60, 80, 3) and (255 * batch[:, 0, 0, 0]).round().tolist() == [0, 50, 100, 150, 200]
    assert "cropped 1 of 5 photos" in caplog.text
    archive = shutil.make_archive(str(photo_directory), "zip", photo_directory.parent, "trip")
    assert torch.equal(load_photo_batch(photo_directory.parent / archive, 100, 32, allowed), batch)
    assert (255 * load_photo_batch(photo_directory, 100, 3, allowed)[:, 0, 0, 0]).round().tolist() == [0, 100, 200]
    assert load_photo_batch(photo_directory / "4.png", 100, 32, allowed).shape == (1, 75, 100, 3)


def test_transparent_pixels_become_white(tmp_path):
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert load_photo_batch(tmp_path / "a.png", 100, 1, AllowedRoots()).min() == 1


def test_a_video_and_a_link_out_of_the_roots_are_rejected(photo_directory, tmp_path):
    allowed = AllowedRoots([photo_directory])
    (photo_directory / "a.mp4").touch()
    with pytest.raises(SplatentError, match="holds no photos. For a video, use Load Views"):
        load_photo_batch(photo_directory / "a.mp4", 100, 32, allowed)
    Image.new("RGB", (8, 8)).save(tmp_path / "private.png")
    (photo_directory / "5.png").symlink_to(tmp_path / "private.png")
    with pytest.raises(SplatentError, match="leads outside"):
        load_photo_batch(photo_directory, 100, 32, allowed)


def test_nearest_photos_exclude_added_views_and_masked_pixels(scene):
    views = scene.views
    assert torch.equal(
        select_nearest_photos(scene, views.cameras[[7, 2]]), torch.stack([views.photos[7], views.photos[2]]) / 255
    )
    names = (f"{ADDED_VIEW_PREFIX}0.png", *views.cameras.names[1:])
    mattes = tuple(map(create_opaque_matte, views.photos))
    photos = tuple(photo.clone() for photo in views.photos)
    for photo, matte in zip(photos, mattes, strict=True):
        photo[:20, :20], matte[:20, :20, 1] = torch.tensor([255, 0, 255]), 0
    views = replace(views, cameras=replace(views.cameras, names=names), photos=photos, mattes=mattes)
    (actual,) = select_nearest_photos(replace(scene, views=views), views.cameras[0])
    assert any(torch.equal(actual[30:], photos[index][30:] / 255) for index in (1, -1))
    assert actual[:20, :20, 1].min() > 0


def test_moge_mask_marks_the_sky_where_depth_is_finite():
    mask = (torch.arange(32) >= 8)[None, :, None].expand(1, 32, 32)
    geometry = {"image": torch.zeros(1, 32, 32, 3), "depth": torch.ones(1, 32, 32), "mask": mask}
    disparity = create_view_from_depth_map(geometry, 32)[1][0, 0]
    assert disparity[:8].max() < 0.02 and disparity[8:].min() == 1

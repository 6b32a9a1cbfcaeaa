"""Camera estimation from a directory of rendered photos."""

import numpy as np
import pytest
import torch
from support.helpers import compute_rotation_errors
from support.video import create_cameras

from splatent_core.demo import create_demo_cameras, render_views
from splatent_core.errors import SplatentError
from splatent_core.formats.source import load_views
from splatent_core.media.photos import write_photo


def write_rendered_photos(cameras, directory, order=None):
    for index, photo in zip(order or range(len(cameras)), render_views(cameras).photos, strict=True):
        write_photo(photo, directory / f"{index:02d}.png")


@pytest.mark.slow
def test_photos_without_camera_translation_are_rejected(tmp_path):
    write_rendered_photos(create_cameras(range(5), step=0, pan=lambda t: 0.17 * t), tmp_path)
    with pytest.raises(SplatentError, match="never moves"):
        load_views(tmp_path)


@pytest.mark.slow
def test_photos_at_two_focal_lengths_keep_their_intrinsics_and_masks(tmp_path):
    expected = create_cameras(range(8), step=0.12, zoom=lambda t: 1 + 0.4 * (t % 2))
    write_rendered_photos(expected, tmp_path)
    mask = np.full((256, 384), 255, np.uint8)
    mask[:, :60] = 0
    write_photo(torch.from_numpy(mask), tmp_path / "masks/02.png")
    actual = load_views(tmp_path)
    assert torch.allclose(actual.cameras.K[:, 0, 0], expected.K[:, 0, 0], rtol=0.05)
    assert [int(matte[99, 9, 1]) for matte in actual.mattes[1:4]] == [255, 0, 255]


@pytest.mark.slow
def test_shuffled_photos_are_all_registered(tmp_path):
    expected, order = create_demo_cameras(44, 256), np.random.default_rng(0).permutation(44).tolist()
    write_rendered_photos(expected, tmp_path, order)
    actual = load_views(tmp_path).cameras
    assert len(actual) == 44 and compute_rotation_errors(actual[order], expected).max() < 1.5

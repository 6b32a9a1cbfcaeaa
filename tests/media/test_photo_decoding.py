"""EXIF orientation, sample formats and ICC profiles of photos."""

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from pillow_heif import register_heif_opener

from splatent_core.media.photos import read_photo, read_upright_photo


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_in_every_format(views, tmp_path, suffix, orientation):
    register_heif_opener()
    stored = Image.fromarray(views.photos[0].numpy())
    stored.getexif()[0x0112] = orientation
    displayed, path = np.array(ImageOps.exif_transpose(stored)), tmp_path / f"a.{suffix}"
    stored.save(path, exif=stored.getexif().tobytes(), **{} if suffix == "tif" else {"quality": 95})

    def is_close(actual, expected):
        return actual.shape == expected.shape and np.abs(actual.numpy() - expected.astype(float)).mean() < 8

    assert is_close(read_upright_photo(path, 999)[0], displayed)
    assert suffix == "heic" or is_close(read_photo(path, stored.size), np.array(stored))
    assert orientation < 5 or is_close(read_photo(path, stored.size[::-1]), displayed)


@pytest.mark.parametrize(
    ("image", "profile", "level"),
    [
        (Image.new("F", (8, 8), 0.4), None, 102),
        (Image.new("CMYK", (8, 8), (0, 0, 0, 155)), None, 100),
        (Image.new("RGB", (8, 8), (100,) * 3), "LAB", 100),
        (Image.new("RGB", (8, 8), (100,) * 3), b"damaged", 100),
    ],
)
def test_float_cmyk_and_invalid_icc_profiles_keep_their_brightness(tmp_path, image, profile, level):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile(profile)).tobytes() if profile == "LAB" else profile
    image.save(tmp_path / "a.tif", icc_profile=profile)
    assert (read_photo(tmp_path / "a.tif", (8, 8)) == level).all()


def test_icc_profile_is_applied(tmp_path):
    """The profile is sRGB with the red and blue primaries swapped."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    Image.new("RGB", (8, 8), (200, 90, 30)).save(tmp_path / "a.png", icc_profile=swapped)
    assert read_photo(tmp_path / "a.png", (8, 8))[0, 0].tolist() == pytest.approx([30, 90, 200], abs=2)

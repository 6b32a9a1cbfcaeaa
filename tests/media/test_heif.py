"""HEIC files that libheif writes, decoded without it."""

import random

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from pillow_heif import register_heif_opener
from support.video import encode_hlg, encode_pq

from splatent_core.errors import SplatentError
from splatent_core.media.photos import read_photo_size, read_upright_photo

register_heif_opener()


def decode_heic(image, path, **options):
    image.save(path, **{"quality": 95, "chroma": 444} | options)
    return read_upright_photo(path, 999)[0].numpy().astype(int)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("tile_size", [0, 64])
def test_grids_and_odd_sizes_are_assembled_and_oriented(views, tmp_path, tile_size, orientation):
    image, options = Image.fromarray(views.photos[0].numpy()[:101, :157]), {"tile_size": tile_size, "chroma": 420}
    image.save(tmp_path / "upright.heic", quality=95, **options)
    reference = Image.fromarray(np.array(Image.open(tmp_path / "upright.heic")))
    reference.getexif()[0x0112] = orientation
    expected = np.array(ImageOps.exif_transpose(reference))
    actual = decode_heic(image, tmp_path / "a.heic", exif=reference.getexif().tobytes(), **options)
    assert actual.shape == expected.shape and np.abs(actual - expected).mean() < 1.5
    assert read_photo_size(tmp_path / "a.heic") == expected.shape[1::-1]
    assert (b"grid" in (tmp_path / "a.heic").read_bytes()[:2000]) or not tile_size


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"matrix_coefficients": 1, "full_range_flag": 0}, (173, 79, 60)),
        ({"matrix_coefficients": 9, "full_range_flag": 1}, (173, 79, 60)),
        ({"matrix_coefficients": 0}, (173, 79, 60)),
        ({"color_primaries": 12, "transfer_characteristics": 13}, (187, 72, 54)),
    ],
)
@pytest.mark.parametrize("tile_size", [0, 64])
def test_nclx_matrix_range_and_primaries_are_applied(tmp_path, tags, expected, tile_size):
    image = Image.new("RGB", (128, 64), (173, 79, 60))
    actual = decode_heic(image, tmp_path / "a.heic", tile_size=tile_size, **tags)
    assert actual[9, 99].tolist() == pytest.approx(expected, abs=2)


def test_nclx_overrides_the_bitstream_range(tmp_path):
    path = tmp_path / "a.heic"
    decode_heic(Image.new("RGB", (64, 64), (200,) * 3), path, matrix_coefficients=6, full_range_flag=1)
    data = bytearray(path.read_bytes())
    data[data.index(b"nclx") + 10] = 0
    path.write_bytes(data)
    assert read_upright_photo(path, 64)[0][9, 9].tolist() == pytest.approx([(200 - 16) * 255 / 219] * 3, abs=2)


@pytest.mark.parametrize(("encode_nits", "transfer"), [(encode_hlg, 18), (encode_pq, 16)])
def test_hdr_transfers_are_tone_mapped(tmp_path, encode_nits, transfer):
    signal = encode_nits(np.full(3, 203 * ((118 / 255 + 0.055) / 1.055) ** 2.4))
    image = Image.new("RGB", (64, 64), (round(255 * signal[0]),) * 3)
    actual = decode_heic(image, tmp_path / "a.heic", color_primaries=9, transfer_characteristics=transfer)
    assert actual[9, 9].tolist() == pytest.approx([118] * 3, abs=2)


def test_icc_profile_alpha_and_lens_are_read(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_blue_swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    image, exif = Image.new("RGBA", (64, 64), (200, 90, 30, 40)), Image.Exif()
    exif[0x0110] = "Phone 9"
    actual = decode_heic(image, tmp_path / "a.heic", icc_profile=red_blue_swapped, exif=exif.tobytes())
    assert actual[9, 9].tolist() == pytest.approx([30, 90, 200, 40], abs=2)
    assert "Phone 9" in read_upright_photo(tmp_path / "a.heic", 64)[1]


def test_mutated_and_truncated_files_decode_or_are_rejected(views, tmp_path):
    path = tmp_path / "a.heic"
    decode_heic(Image.fromarray(views.photos[0].numpy()[:64, :100]), path, tile_size=64)
    original, generator, rejected_count = path.read_bytes(), random.Random(0), 0
    for _ in range(200):
        data = bytearray(original)
        data[generator.randrange(original.index(b"mdat") + 50)] = generator.choice([0, 1, 255, 77])
        path.write_bytes(data)
        try:
            assert read_upright_photo(path, 64)[0].shape[2] == 3
        except SplatentError:
            rejected_count += 1
    assert rejected_count > 30
    path.write_bytes(original[:-20])
    with pytest.raises(SplatentError, match="a.heic cannot be read: it is cut short"):
        read_upright_photo(path, 64)

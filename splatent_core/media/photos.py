"""Decoding photos to 8-bit sRGB tensors, and writing them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile
from torch import Tensor

from ..cameras import Size
from ..errors import SplatentError
from ..system.files import write_atomically
from .colour import should_convert_to_srgb, to_srgb
from .heif import HeifImageFile
from .limits import MAX_PIXELS

PHOTO_SUFFIXES = (".png", ".jpg", ".jpeg", ".heic", ".heif", ".webp", ".tif", ".tiff", ".bmp")
_Transpose = Image.Transpose
_TO_DISPLAYED = {
    2: _Transpose.FLIP_LEFT_RIGHT,
    3: _Transpose.ROTATE_180,
    4: _Transpose.FLIP_TOP_BOTTOM,
    5: _Transpose.TRANSPOSE,
    6: _Transpose.ROTATE_270,
    7: _Transpose.TRANSVERSE,
    8: _Transpose.ROTATE_90,
}
"""The transpose from stored to displayed pixels, by EXIF orientation. Orientations 5 to 8 swap width and height."""
_TO_STORED = _TO_DISPLAYED | {6: _Transpose.ROTATE_90, 8: _Transpose.ROTATE_270}


def _create_decoder(file: BinaryIO) -> Image.Image:
    """Open the file with the first Pillow plugin that accepts it.

    `Image.open` is avoided: its pixel limit is global to the ComfyUI process, and below a phone's 200 megapixels.
    """
    for decoder_class in (JpegImageFile, PngImageFile, TiffImageFile, BmpImageFile):
        with suppress(SyntaxError):  # Pillow plugins raise SyntaxError for other formats.
            file.seek(0)
            return decoder_class(file)
    file.seek(0)
    header = file.read(12)
    file.seek(0)
    if header[8:] == b"WEBP":
        return WebPImageFile(file)
    if header[4:8] != b"ftyp":
        raise ValueError("it is damaged, or is none of JPEG, PNG, WebP, TIFF, BMP and HEIF")
    return HeifImageFile(file)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image lazily. Decoding errors in the block become a SplatentError that names the file."""
    try:
        with path.open("rb") as file:
            image = _create_decoder(file)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it is {image.width}×{image.height} px, past the limit of {MAX_PIXELS:,} pixels")
            yield image
    except FileNotFoundError as error:
        raise SplatentError(f"The photo {path} is missing.") from error
    except (OSError, EOFError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        raise SplatentError(f"The photo {path} cannot be read: {error}. Delete it, or copy it again.") from error


def _get_orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in _TO_DISPLAYED else 1


def _get_stored_size(image: Image.Image) -> Size:
    """Return the size before EXIF orientation. Pillow reports a TIFF's size after it."""
    return (image.tag_v2[IMAGEWIDTH], image.tag_v2[IMAGELENGTH]) if isinstance(image, TiffImageFile) else image.size


def read_photo_size(path: Path) -> Size:
    """Return the width and height before EXIF orientation, from the file's header."""
    with _open_image(path) as image:
        return _get_stored_size(image)


def read_photo(path: Path, size: Size, orientation: int = 1) -> Tensor:
    """Return the photo resized to `size`, as (H, W, 3) uint8 sRGB, or (H, W, 4) if it has alpha.

    Poses refer to the stored pixels, so EXIF orientation is applied only if the aspect ratio of `size` requires it.
    `orientation` substitutes for a missing EXIF tag, as when reading a photo's mask.
    """
    with _open_image(path) as image:
        stored_size = _get_stored_size(image)
        if _has_same_aspect_ratio(stored_size, size):
            return _decode_pixels(image, size, 1)
        orientation = max(_get_orientation(image), orientation)
        if orientation > 4 and _has_same_aspect_ratio(stored_size[::-1], size):
            return _decode_pixels(image, size[::-1], orientation)
    raise SplatentError(
        f"The photo {path} is {stored_size[0]}×{stored_size[1]} px, but its camera has the shape {size[0]}×{size[1]}. "
        "Was it cropped or rotated after the cameras were solved?"
    )


def read_upright_photo(path: Path, max_side: int) -> tuple[Tensor, str, int]:
    """Return the (H, W, 3 or 4) uint8 photo with EXIF orientation applied, its lens key and that orientation.

    Photos with the same camera model and focal length have the same lens key.
    """
    with _open_image(path) as image:
        scale, exif, orientation = min(max_side / max(image.size), 1), image.getexif(), _get_orientation(image)
        exif_ifd, tags = exif.get_ifd(ExifTags.IFD.Exif), ExifTags.Base
        lens_key = [exif.get(tags.Model), exif_ifd.get(tags.FocalLength), exif_ifd.get(tags.FocalLengthIn35mmFilm)]
        width, height = (max(round(side * scale), 1) for side in _get_stored_size(image))
        return _decode_pixels(image, (width, height), orientation), str(lens_key), orientation


def _has_same_aspect_ratio(size: Size, expected: Size) -> bool:
    """Whether two sizes have the same aspect ratio, up to the rounding of a resize."""
    tolerance = 1.5 / min(*size) + 1.5 / min(*expected)
    return abs(size[0] * expected[1] / (size[1] * expected[0]) - 1) <= tolerance


def _decode_pixels(image: Image.Image, stored_size: Size, orientation: int) -> Tensor:
    """Decode, resize to `stored_size`, convert to sRGB and apply `orientation`. Return (H, W, 3 or 4) uint8."""
    drafted, original = image.draft(None, (2 * stored_size[0], 2 * stored_size[1])), image
    # Pillow applies a TIFF's orientation on load.
    if isinstance(image, TiffImageFile) and (tag := _get_orientation(image)) > 1:
        image = image.transpose(_TO_STORED[tag])
    image = _convert_to_8_bit(image).resize(stored_size, Image.Resampling.LANCZOS, box=drafted[1] if drafted else None)
    mode = "RGBA" if image.mode == "RGBA" else "RGB"
    if profile := original.info.get("icc_profile"):
        with suppress(OSError, ImageCms.PyCMSError):  # Like image viewers, ignore a damaged or mismatched profile.
            source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode=mode) or image
    image = image.convert(mode)
    pixels = torch.from_numpy(np.array(image.transpose(_TO_DISPLAYED[orientation]) if orientation > 1 else image))
    if (cicp := original.info.get("cicp")) and should_convert_to_srgb(*cicp):
        pixels[..., :3] = to_srgb(pixels[..., :3] / 255, *cicp)
    return pixels


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Convert to an 8-bit mode. 16-bit and float greyscale is scaled here, as Pillow would clip it."""
    if image.mode.startswith(("I", "F")):
        levels = np.nan_to_num(np.asarray(image) * (255.0 if image.mode == "F" else 1 / 257))
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return image.convert("RGBA")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def write_photo(photo: Tensor, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        Image.fromarray(photo.numpy()).save(temporary_path, compress_level=1, quality=95)

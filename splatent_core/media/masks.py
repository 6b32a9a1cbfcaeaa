"""Per-photo masks, which mark the pixels that may be used."""

from pathlib import Path, PurePosixPath

from torch import Tensor

from ..cameras import Size
from ..errors import SplatentError
from .photos import read_photo

MASK_DIRECTORIES = ("masks", "mask", "masks_2", "masks_4", "masks_8", "colmap/masks")
_MASK_STEM_SUFFIXES = (".mask", "_mask")
_INVERTED_PREFIX = "dynamic_mask_"
"""instant-ngp's file name prefix. Its masks are inverted: white marks the excluded pixels."""


def is_mask(name: str) -> bool:
    """Whether a file in a photo directory is named like a mask."""
    return name.startswith(_INVERTED_PREFIX) or PurePosixPath(name).stem.lower().endswith(_MASK_STEM_SUFFIXES)


def list_mask_names(photo_name: str) -> tuple[list[str], list[str]]:
    """Return the conventional names of a photo's mask: those in a mask directory, and those beside the photo."""
    path = PurePosixPath(photo_name)
    names = [f"{base}{suffix}.png" for base in (path, path.with_suffix("")) for suffix in _MASK_STEM_SUFFIXES]
    inverted_name = str(path.with_name(f"{_INVERTED_PREFIX}{path.stem}.png"))
    return [f"{photo_name}.png", photo_name, *names, "mask.png"], [*names, inverted_name]


def read_mask(path: Path, size: Size, orientation: int = 1) -> Tensor:
    """Return (H, W, 1) uint8: 255 for usable pixels, else 0. `orientation` is the EXIF value applied to the photo."""
    pixels = read_photo(path, size, orientation)
    levels = pixels[..., 3:] if pixels[..., 3:].lt(255).any() else pixels[..., :3].amax(2, keepdim=True)
    # The threshold is relative because masks use either 0 and 1 or 0 and 255.
    is_usable = (levels > levels.max() // 2) != path.name.startswith(_INVERTED_PREFIX)
    if not is_usable.any():
        raise SplatentError(f"The mask {path} leaves nothing of its photo. Make white what should be kept.")
    return is_usable.byte() * 255

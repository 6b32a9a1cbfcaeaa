"""The supported splat file formats, by suffix."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...errors import SplatentError
from ...gaussians import Gaussians
from .glb import encode_glb, read_glb_splats
from .ply import encode_ply, read_ply_splats
from .spz import encode_spz, read_spz_splats


class SplatFormat(NamedTuple):
    read: Callable[[Path], Gaussians]
    encode: Callable[[Gaussians], bytes]


SPLAT_FORMATS = {
    ".ply": SplatFormat(read_ply_splats, encode_ply),
    ".spz": SplatFormat(read_spz_splats, encode_spz),
    ".glb": SplatFormat(read_glb_splats, encode_glb),
}


def get_splat_format(path: Path) -> SplatFormat:
    """Raise if the suffix names no supported format."""
    if path.suffix.lower() not in SPLAT_FORMATS:
        raise SplatentError(f"{path} must end in .ply, .spz (compact) or .glb (for Blender).")
    return SPLAT_FORMATS[path.suffix.lower()]


def read_splats(path: Path) -> Gaussians:
    return get_splat_format(path).read(path)

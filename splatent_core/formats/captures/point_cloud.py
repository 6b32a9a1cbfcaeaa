"""Reads point clouds from PLY files, and the vertex colours that splat PLYs may also have."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .capture import report_parse_errors
from .ply_file import MAX_PLY_BYTES, PlyFile

_MAX_UNIT_COLOUR = 2
"""Optimized colours with a nominal range of 0..1 overshoot, but rarely exceed this."""
_COLOUR_PROPERTIES = (
    ("red", "green", "blue"),
    ("r", "g", "b"),
    ("diffuse_red", "diffuse_green", "diffuse_blue"),
    ("gray",) * 3,
)


def read_ply_points(path: Path) -> Tensor:
    """Return (P, 6) float64 xyz and RGB in 0..255. Non-finite rows are left for the caller to remove."""
    with report_parse_errors(path, MAX_PLY_BYTES), np.errstate(all="ignore"):
        ply = PlyFile(path)
        points = torch.empty(ply.elements["vertex"].row_count, 6, dtype=torch.float64)
        for row_slice, rows in ply.iterate_batches("vertex"):
            points[row_slice, :3], points[row_slice, 3:] = get_columns(rows, "xyz", np.float64), get_colours(rows)
        points[:, 3:] *= get_colour_scale(ply, points[:, 3:])
    return points


def get_columns(rows: np.ndarray, names: Sequence[str], dtype: type = np.float32) -> Tensor:
    """Return the named fields of a structured array as an (N, len(names)) tensor."""
    return torch.from_numpy(np.stack([rows[name] for name in names], 1).astype(dtype, copy=False))


def _find_colour_names(properties: Collection[str]) -> tuple[str, ...]:
    return next((names for names in _COLOUR_PROPERTIES if set(names) <= set(properties)), ())


def get_colours(rows: np.ndarray) -> Tensor:
    """Return (N, 3) values as stored, or mid-grey in 0..255 if there are none."""
    names = _find_colour_names(rows.dtype.names or ())
    return get_columns(rows, names) if names else torch.full((len(rows), 3), 128.0)


def get_colour_scale(ply: PlyFile, colours: Tensor) -> float:
    """Return the factor that maps stored colours to 0..255.

    It is inferred from the values: floats use 0..1 or 0..255, and wide integers use 0..255 or 0..65535.
    """
    properties = ply.elements["vertex"].properties
    if not len(colours) or not (names := _find_colour_names(properties)):
        return 1
    if properties[names[0]].startswith(("float", "double", "half")):
        return 255 if (colours > _MAX_UNIT_COLOUR).float().mean() < 0.1 else 1
    return 1 / 257 if colours.max() > 255 else 1

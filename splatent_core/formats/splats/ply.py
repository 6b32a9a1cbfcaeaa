"""Gaussian splats in PLY files, with their optional camera and up axis."""

import math
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...cameras import Cameras
from ...errors import SplatentError
from ...gaussians import Gaussians, convert_rgb_to_sh
from ..captures.capture import Capture, ViewRecord, parse_matrix, report_parse_errors
from ..captures.ply_file import MAX_PLY_BYTES, PlyFile
from ..captures.point_cloud import get_colour_scale, get_colours, get_columns
from .compressed_ply import decode_vertices, dequantise_sh

_MAX_BAND_COUNT = 16
_UP_VECTORS = {"x": (1.0, 0.0, 0.0), "y": (0.0, -1.0, 0.0), "z": (0.0, 0.0, 1.0)}
"""Up vectors by the header's `Vertical Axis` comment. Brush writes `y` for the usual convention, with y down."""


def encode_ply(gaussians: Gaussians) -> bytes:
    """Return the standard 3D Gaussian splatting PLY, with log scales and logit opacities."""
    from gsplat.exporter import export_splats

    sh0, sh_rest = gaussians.colour_sh[:, :1], gaussians.colour_sh[:, 1:]
    logits = gaussians.opacities.logit(1e-6)
    return export_splats(gaussians.means, gaussians.scales.log(), gaussians.quaternions, logits, sh0, sh_rest)


def read_ply_splats(path: Path) -> Gaussians:
    """Read 3D or 2D Gaussians, plain or compressed. Only the result and one batch of rows are in memory."""
    with report_parse_errors(path, MAX_PLY_BYTES), np.errstate(all="ignore"):
        ply = PlyFile(path)
        count, properties = ply.elements["vertex"].row_count, ply.elements["vertex"].properties
        is_compressed = "packed_position" in properties
        if not is_compressed and "scale_0" not in properties:
            raise SplatentError(f"{path} is a point cloud or a mesh: it has no `scale_0`. Export it as a splat PLY.")
        sh_element = "sh" if is_compressed and "sh" in ply.elements else "vertex"
        sh_names = _select_harmonics(ply.elements[sh_element].properties, len(_list_numbered(properties, "f_dc")) or 3)
        colour_sh = torch.zeros(count, 1 + len(sh_names) // 3, 3)
        means, scales, quaternions = (torch.empty(count, size) for size in (3, 3, 4))
        gaussians = Gaussians(means, scales, quaternions, torch.empty(count), colour_sh)
        (decode_vertices if is_compressed else _read_plain_vertices)(ply, gaussians)
        for row_slice, rows in ply.iterate_batches(sh_element) if sh_names else ():
            values = get_columns(rows, sh_names).view(len(rows), -1, 3)
            colour_sh[row_slice, 1:] = dequantise_sh(values) if is_compressed else values
    return gaussians


def read_ply_up_vector(path: Path) -> tuple[float, ...]:
    """Return the unit up vector that the header states, or −y by default."""
    with report_parse_errors(path, MAX_PLY_BYTES):
        for comment in PlyFile(path).comments:
            key, _, value = comment.lower().partition(":")
            if key.strip() == "vertical axis":
                vector = _UP_VECTORS.get(value.strip()) or [*map(float, re.findall(r"-?[\d.]+(?:e[-+]?\d+)?", value))]
                if len(vector) == 3 and 0 < (length := math.hypot(*vector)) < math.inf:
                    return tuple(component / length for component in vector)
    return _UP_VECTORS["y"]


def read_ply_camera(path: Path) -> Cameras | None:
    """Return the camera that single-image models such as SHARP store with a splat."""
    with report_parse_errors(path, MAX_PLY_BYTES):
        ply = PlyFile(path)
        names = [name for name in ("intrinsic", "extrinsic", "image_size") if name in ply.elements]
        values = {name: ply.read_element(name)[name].tolist() for name in names}
        if "intrinsic" not in values:
            return None
        if "image_size" in values:
            (fx, _, cx, _, fy, cy, *_), (width, height) = values["intrinsic"], values["image_size"]
        else:
            fx, fy, width, height = values["intrinsic"]
            cx, cy = width / 2, height / 2
        pose = parse_matrix(values.get("extrinsic", np.eye(4))).inverse()
        return Capture(path, [ViewRecord("00000", (round(width), round(height)), (fx, fy, cx, cy), pose)]).cameras


def _read_plain_vertices(ply: PlyFile, gaussians: Gaussians) -> None:
    """Fill `gaussians` in place, except for the SH coefficients above degree 0."""
    properties = ply.elements["vertex"].properties
    scale_names, dc_names = _list_numbered(properties, "scale")[:3], _list_numbered(properties, "f_dc")
    dc_names = dc_names[:3] if len(dc_names) >= 3 else dc_names[:1]
    for row_slice, rows in ply.iterate_batches("vertex"):
        gaussians.means[row_slice], scales = get_columns(rows, "xyz"), get_columns(rows, scale_names).exp()
        # One scale is isotropic, and two are a flat 2D Gaussian.
        gaussians.scales[row_slice] = torch.nn.functional.pad(scales, (0, 1)) if len(scale_names) == 2 else scales
        gaussians.quaternions[row_slice] = get_columns(rows, [f"rot_{index}" for index in range(4)])
        gaussians.opacities[row_slice] = _get_opacities(rows)
        gaussians.colour_sh[row_slice, 0] = get_columns(rows, dc_names) if dc_names else get_colours(rows)
    if not dc_names:
        colours = gaussians.colour_sh[:, 0]
        gaussians.colour_sh[:, :1] = convert_rgb_to_sh(colours * (get_colour_scale(ply, colours) / 255))


def _select_harmonics(properties: Collection[str], channel_count: int) -> list[str]:
    """Return the `f_rest` property names in (coefficient, RGB channel) order, for complete SH degrees up to 3.

    Files use (channel, coefficient) order. A single channel is grey, and channels after the third are ignored.
    """
    names = _list_numbered(properties, "f_rest")
    stored_count, remainder = divmod(len(names), channel_count)
    if remainder:
        raise ValueError(f"its {len(names)} `f_rest` properties do not divide among {channel_count} channels")
    band_count = min(math.isqrt(stored_count + 1) ** 2, _MAX_BAND_COUNT)
    channels = range(3) if channel_count >= 3 else (0, 0, 0)
    return [names[channel * stored_count + band] for band in range(band_count - 1) for channel in channels]


def _list_numbered(properties: Collection[str], prefix: str) -> list[str]:
    count = sum(bool(re.fullmatch(rf"{prefix}_\d+", name)) for name in properties)
    return [f"{prefix}_{index}" for index in range(count)]


def _get_opacities(rows: np.ndarray) -> Tensor:
    """Return (N,) opacities in 0..1. A float `opacity` is a logit. An integer one, or an `alpha`, is linear."""
    name = next((name for name in ("opacity", "alpha") if name in (rows.dtype.names or ())), None)
    if name is None:
        return torch.ones(len(rows))
    values = get_columns(rows, [name])[:, 0]
    if rows.dtype[name].kind != "f":
        return values / np.iinfo(rows.dtype[name].name).max
    return values.sigmoid() if name == "opacity" else values.clamp(0, 1)

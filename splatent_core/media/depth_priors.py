"""Per-view depth from a monocular model, read from ComfyUI's values or from files, as `fit` takes it."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..cameras import Cameras
from ..errors import SplatentError, wrap_load_errors

_FILE_SUFFIXES = (".npy", ".png", ".tif", ".tiff")
_STEM_SUFFIXES = ("", "_depth", ".depth", "-depth")
_MAX_ASPECT_RATIO_ERROR = 0.1


def convert_depth_batch(depth: Mapping[str, Any] | Tensor, cameras: Cameras) -> dict[str, Tensor]:
    """Return (H, W) maps by view name, from a DA3_GEOMETRY, a MOGE_GEOMETRY or an (N, H, W, C) IMAGE batch."""
    maps = depth[..., :3].float().mean(3) if isinstance(depth, Tensor) else depth["depth"].float()
    if isinstance(depth, Mapping) and depth.get("sky") is not None:
        maps = maps.masked_fill(depth["sky"].to(maps.device) >= 0.5, torch.inf)
    if len(maps) != len(cameras):
        raise SplatentError(
            f"`depth` has {len(maps)} maps, but there are {len(cameras)} views. "
            "Run the depth model on the IMAGE output of the node that loaded these views."
        )
    return {
        camera.names[0]: _require_same_shape(values, camera, "`depth`")
        for camera, values in zip(cameras, maps.cpu(), strict=True)
    }


def read_depth_directory(directory: Path, cameras: Cameras) -> dict[str, Tensor]:
    """Return (H, W) maps by view name, for the views that have a file of the same stem in `directory`."""
    maps = {}
    for camera in cameras:
        name = PurePosixPath(camera.names[0])
        stems = (f"{stem}{suffix}" for stem in (name.with_suffix(""), name.stem, name) for suffix in _STEM_SUFFIXES)
        paths = (directory / f"{stem}{suffix}" for stem in stems for suffix in _FILE_SUFFIXES)
        if path := next(filter(Path.is_file, paths), None):
            maps[camera.names[0]] = _require_same_shape(_read_depth_file(path), camera, str(path))
    if not maps:
        example = PurePosixPath(cameras.names[0]).stem
        raise SplatentError(f"{directory} has no depth map named like a view, such as {example}.png or {example}.npy.")
    return maps


def _read_depth_file(path: Path) -> Tensor:
    with wrap_load_errors(f"The depth map {path}"):
        if path.suffix == ".npy":
            return torch.from_numpy(np.load(path).astype(np.float32)).squeeze()
        with Image.open(path) as image:
            return torch.from_numpy(np.array(image.convert("F")))


def _require_same_shape(values: Tensor, camera: Cameras, label: str) -> Tensor:
    width, height = camera.size
    if (
        values.ndim != 2
        or not abs(values.shape[1] * height / max(len(values) * width, 1) - 1) < _MAX_ASPECT_RATIO_ERROR
    ):
        raise SplatentError(
            f"{label} has the shape {tuple(values.shape)}, but the view {camera.names[0]} is {height} rows by {width} "
            "columns. A depth map needs one channel, and the aspect ratio and orientation of its photo."
        )
    return values

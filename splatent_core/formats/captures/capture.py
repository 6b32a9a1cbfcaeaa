"""The parsed contents of a camera file, before any photo is decoded, and helpers for camera-file readers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...cameras import Cameras, Size, build_pose_matrices
from ...errors import SplatentError
from ...media.limits import MAX_PIXELS
from .lens import Lens

MAX_VIEWS = 20_000
MAX_POINTS = 20_000_000
MAX_TEXT_BYTES = 100 << 20
OPENGL_AXES = (1.0, -1.0, -1.0, 1.0)
"""Column factors that convert a camera-to-world matrix between OpenGL (y up, z back) and OpenCV (y down, z forward)."""


class NoPosesError(SplatentError):
    """A camera file is well-formed but holds no usable pose."""

    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} holds no camera poses in a supported format.")
        self.file = file


class ViewRecord(NamedTuple):
    """The camera of one photo as a camera file stores it: at the original resolution, with lens distortion."""

    name: str
    size: Size
    intrinsics: tuple[float, float, float, float]
    """fx, fy, cx, cy in pixels."""
    camera_to_world: Tensor
    """(3, 4) or (4, 4) float64, in OpenCV axes: x right, y down, z forward."""
    lens: Lens = Lens()
    mask_path: str | None = None
    """The mask's path, if the camera file specifies one."""


@dataclass(frozen=True, eq=False)
class Capture:
    """The validated view records and sparse points of one camera file or COLMAP model."""

    file: Path
    records: Sequence[ViewRecord]
    points: Tensor = field(default_factory=lambda: torch.zeros(0, 6, dtype=torch.float64))
    """(P, 6): x, y, z, and colour in 0..255."""
    has_photos: bool = True
    """False for a camera path."""

    def __post_init__(self) -> None:
        if not self.records:
            raise NoPosesError(self.file)
        if len(self.records) > MAX_VIEWS:
            raise SplatentError(f"{self.file} lists {len(self.records):,} views, past the limit of {MAX_VIEWS:,}.")
        for record in self.records:
            if reason := _describe_invalid_record(record):
                raise SplatentError(f"{self.file}: {record.name} {reason}.")
        # Templates for other tools give every photo one placeholder pose.
        poses = (record.camera_to_world for record in self.records)
        if self.has_photos and len(self.records) > 2 and all(map(self.records[0].camera_to_world.equal, poses)):
            raise NoPosesError(self.file)

    @property
    def cameras(self) -> Cameras:
        """The records as pinhole cameras at the stored resolution. Lens distortion is ignored."""
        intrinsics = [
            [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] for fx, fy, cx, cy in (record.intrinsics for record in self.records)
        ]
        poses = torch.stack([record.camera_to_world[:3] for record in self.records])
        left, _, right = torch.linalg.svd(poses[..., :3])  # Stored rotations are rounded, and may be scaled.
        return Cameras(
            tuple(record.name for record in self.records),
            tuple(record.size for record in self.records),
            torch.tensor(intrinsics, dtype=torch.float64),
            build_pose_matrices((left @ right).mT, poses[..., 3]),
        )


def _describe_invalid_record(record: ViewRecord) -> str | None:
    """Describe why the record's size, intrinsics or pose is invalid, or return None."""
    (width, height), pose = record.size, record.camera_to_world
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        return f"is {width}×{height} px, outside the limit of 1 to {MAX_PIXELS:,} pixels"
    if (
        not all(abs(value) < 1e9 for value in (*record.intrinsics, *record.lens.coefficients))
        or min(record.intrinsics[:2]) < 1e-3
    ):
        return f"has a camera with impossible parameters, {record.intrinsics} and {record.lens}"
    if not (pose.abs() < 1e15).all():
        return "has a pose that is not finite"
    singular_values = torch.linalg.svdvals(pose[:3, :3])
    if not (pose[:3, :3].det() > 0 and singular_values[2] > 0.98 * singular_values[0]):
        return "has a pose that is singular, mirrored or sheared"
    return None


def parse_matrix(values: Any) -> Tensor:
    """Return a (4, 4) float64 affine matrix from three or four rows, nested or flat."""
    rows = torch.from_numpy(np.array(values, np.float64)).view(-1, 4)
    if len(rows) not in (3, 4):
        raise ValueError(f"a matrix has {len(rows)} rows, expected 3 or 4")
    return torch.cat([rows[:3], rows.new_tensor([[0, 0, 0, 1]])])


def flip_axes(camera_to_world: Tensor) -> Tensor:
    """Convert (..., 4, 4) poses between OpenGL and OpenCV camera axes, in either direction."""
    return camera_to_world * camera_to_world.new_tensor(OPENGL_AXES)


def compute_centred_poses(cameras: Cameras) -> Tensor:
    """Return (N, 4, 4) camera-to-world matrices in OpenGL axes, for formats that store no principal point.

    Each camera is rotated so that its optical axis passes through the image centre.
    """
    image_centres = cameras.K.new_tensor([[width / 2, height / 2, 1] for width, height in cameras.sizes])
    directions = (cameras.back_projections @ image_centres[..., None])[..., 0]
    centred = Cameras.from_look_at(
        cameras.centres, cameras.centres + directions, -cameras.rotations[:, 1], cameras.K[0], (1, 1)
    )
    return flip_axes(centred.world_to_camera.inverse())


def compute_vertical_fovs(cameras: Cameras) -> Tensor:
    """Return the (N,) vertical fields of view, in radians."""
    return 2 * torch.atan(cameras.size[1] / 2 / cameras.K[:, 1, 1])


@contextmanager
def report_parse_errors(file: Path, max_bytes: int = MAX_TEXT_BYTES) -> Iterator[None]:
    """Check the file's size, and convert any parsing error in the block to a SplatentError that names the file."""
    try:
        if file.stat().st_size > max_bytes:
            raise ValueError(f"it is larger than the limit of {max_bytes >> 20:,} MB")
        yield
    except KeyError as error:
        raise SplatentError(f"{file} cannot be read: {error} is missing.") from error
    except (
        OSError,
        EOFError,
        ValueError,
        TypeError,
        IndexError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
        SyntaxError,
    ) as error:
        raise SplatentError(f"{file} cannot be read, as it is cut short or wrong: {str(error)[:200]}") from error

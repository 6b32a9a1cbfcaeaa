"""Parsers for COLMAP's cameras, images and points3D files, binary and text.

Records are streamed, so a count in a damaged header never determines the size of an allocation.
"""

import mmap
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import SplatentError

# Parameter names by camera model, in order of COLMAP's model id; None if unsupported. "f" is both fx and fy.
CAMERA_MODELS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "FOV": "fx fy cx cy omega",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 p1 p2 k3 k4 sx1 sy1",
    "RAD_TAN_THIN_PRISM_FISHEYE": None,
    "SIMPLE_DIVISION": None,
    "DIVISION": None,
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": None,
    "EQUIRECTANGULAR": None,
}
_MAX_NAME_BYTES = 4096


class CameraRecord(NamedTuple):
    id: int
    model: str
    width: int
    height: int
    parameters: dict[str, float]


class ImageRecord(NamedTuple):
    pose: tuple[float, ...]
    """World-to-camera rotation and translation: qw, qx, qy, qz, tx, ty, tz."""
    camera_id: int
    name: str


PointRecord = tuple[float, ...]
"""x, y, z, red, green, blue"""


def read_cameras(path: Path, max_count: int) -> list[CameraRecord]:
    return list(_read_records(path, max_count, _parse_binary_camera, _parse_text_camera))


def read_images(path: Path, max_count: int) -> list[ImageRecord]:
    return list(_read_records(path, max_count, _parse_binary_image, _parse_text_image))


def read_points(path: Path, max_count: int) -> NDArray[np.float64]:
    """Return a (P, 6) array: x, y, z, and colour in 0..255."""
    return np.fromiter(
        _read_records(path, max_count, _parse_binary_point, _parse_text_point), np.dtype((np.float64, 6))
    )


class _BinaryReader:
    """Sequential, bounds-checked reads from a memory-mapped file."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.offset = data, 0

    def skip_bytes(self, size: int) -> None:
        self.offset += size
        if self.offset > len(self.data):
            raise ValueError("the file is cut short")

    def read_struct(self, struct_format: str) -> tuple[Any, ...]:
        start = self.offset
        self.skip_bytes(struct.calcsize(struct_format))
        return struct.unpack_from(struct_format, self.data, start)

    def read_string(self) -> str:
        """Read a null-terminated UTF-8 string."""
        start, end = self.offset, self.data.find(b"\0", self.offset, self.offset + _MAX_NAME_BYTES)
        if end < 0:
            raise ValueError("the file is cut short or damaged inside a photo's name")
        self.offset = end + 1
        return self.data[start:end].decode()


def _read_records[T](
    path: Path, max_count: int, parse_binary: Callable[[_BinaryReader], T], parse_text: Callable[[str], T | None]
) -> Iterator[T]:
    try:
        yield from (
            _read_binary_records(path, max_count, parse_binary)
            if path.suffix == ".bin"
            else _read_text_records(path, max_count, parse_text)
        )
    except UnicodeDecodeError as error:
        raise SplatentError(f"{path} cannot be read: its text is not UTF-8.") from error
    except (OSError, ValueError) as error:
        raise SplatentError(f"{path} cannot be read: {error}.") from error


def _check_count(count: int, max_count: int) -> int:
    if count > max_count:
        raise ValueError(f"it counts {count:,} entries, past the limit of {max_count:,}")
    return count


def _read_binary_records[T](path: Path, max_count: int, parse: Callable[[_BinaryReader], T]) -> Iterator[T]:
    if path.stat().st_size == 0:
        raise ValueError("the file is cut short to nothing")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        reader = _BinaryReader(data)
        for _ in range(_check_count(reader.read_struct("<Q")[0], max_count)):
            yield parse(reader)
        if reader.offset != len(data):
            raise ValueError("the file is damaged, with data past its last entry")


def _read_text_records[T](path: Path, max_count: int, parse: Callable[[str], T | None]) -> Iterator[T]:
    declared_count, actual_count, raw_line = 0, 0, "\n"
    with path.open(encoding="utf-8-sig") as file:
        for line_number, raw_line in enumerate(file, 1):
            line = raw_line.strip()
            if header := re.match(r"# Number of \w+: (\d+)", line):
                declared_count = _check_count(int(header[1]), max_count)
            elif line and not line.startswith("#"):
                try:
                    record = parse(line)
                except ValueError as error:
                    raise ValueError(f"line {line_number} is cut short or wrong ({str(error)[:200]})") from error
                if record is not None:
                    actual_count = _check_count(actual_count + 1, max_count)
                    yield record
    # Fewer entries than declared are accepted after a final newline: users delete lines, but truncation ends mid-line.
    if actual_count < declared_count and not (actual_count and raw_line.endswith("\n")):
        raise ValueError(f"it is cut short, with {actual_count} of the {declared_count} entries that its header counts")
    # A camera line ends in a lens parameter, and a truncated number still parses.
    if declared_count and parse is _parse_text_camera and not raw_line.endswith("\n") and raw_line.strip():
        raise ValueError("it may be cut short, as its last line has no line break. Add one if the line is whole")


def _get_parameter_names(model: str) -> list[str]:
    names = CAMERA_MODELS.get(model)
    if model == "EQUIRECTANGULAR":
        raise ValueError("the lens model EQUIRECTANGULAR (360°) is not supported; solve reframed views instead")
    if names is None:
        raise ValueError(f"the lens model {model} is not supported; run `colmap image_undistorter` first")
    return names.split()


def _parse_binary_camera(reader: _BinaryReader) -> CameraRecord:
    camera_id, model_id, width, height = reader.read_struct("<IIQQ")
    model = (
        list(CAMERA_MODELS)[model_id]
        if model_id < len(CAMERA_MODELS)
        else f"of id {model_id}, which is newer than COLMAP 4.2,"
    )
    names = _get_parameter_names(model)
    return CameraRecord(
        camera_id, model, width, height, dict(zip(names, reader.read_struct(f"<{len(names)}d"), strict=True))
    )


def _parse_text_camera(line: str) -> CameraRecord:
    camera_id, model, width, height, *values = line.split()
    names = _get_parameter_names(model)
    if len(values) != len(names):
        raise ValueError(f"{model} has {len(names)} parameters, not {len(values)}")
    parameters = dict(zip(names, map(float, values), strict=True))
    return CameraRecord(int(camera_id), model, int(width), int(height), parameters)


def _parse_binary_image(reader: _BinaryReader) -> ImageRecord:
    _, *pose, camera_id = reader.read_struct("<I7dI")
    name = reader.read_string()
    reader.skip_bytes(24 * reader.read_struct("<Q")[0])
    return ImageRecord(tuple(pose), camera_id, name)


def _parse_text_image(line: str) -> ImageRecord | None:
    """Parse a pose line, or return None for a line of 2D observations.

    The two are distinguished by content, not by line parity, because editors remove empty observation lines.
    """
    if re.fullmatch(r"[-+.\deE\s]+", line) and len(line.split()) % 3 == 0:
        return None
    fields = line.split(maxsplit=9)
    if len(fields) < 10:
        raise ValueError(f"an image has 10 fields, not {len(fields)}")
    return ImageRecord(tuple(map(float, fields[1:8])), int(fields[8]), fields[9])


def _parse_binary_point(reader: _BinaryReader) -> PointRecord:
    record = reader.read_struct("<8x3d3B8xQ")
    reader.skip_bytes(8 * record[6])
    return record[:6]


def _parse_text_point(line: str) -> PointRecord:
    fields = line.split(maxsplit=8)
    if len(fields) < 8:
        raise ValueError(f"a point has at least 8 fields, not {len(fields)}")
    return tuple(map(float, fields[1:7]))

"""Parses a PLY header, and reads each element's rows in batches."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from .capture import MAX_POINTS

MAX_PLY_BYTES = 4 << 30
BATCH_ROW_COUNT = 1 << 14
_MAX_HEADER_LINE_COUNT, _MAX_LINE_BYTES = 2_000, 1 << 16
_NUMPY_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
_BYTE_ORDERS: dict[str, Literal["<", ">", "="]] = {"binary_little_endian": "<", "binary_big_endian": ">", "ascii": "="}


@dataclass
class Element:
    row_count: int
    properties: dict[str, str]
    """PLY type by property name. A list property has the type `list`."""


class PlyFile:
    """An ASCII or binary PLY file. Invalid content raises ValueError or KeyError, for the caller to report."""

    def __init__(self, path: Path) -> None:
        self.path, self.comments, self.elements, self._encoding = path, list[str](), dict[str, Element](), ""
        with path.open("rb") as file:
            self._parse_header(file)
            self._body_offset = file.tell()
        # Checked before callers allocate for the stated counts. A value takes at least one byte.
        value_count = sum(element.row_count * len(element.properties) for element in self.elements.values())
        if value_count > path.stat().st_size - self._body_offset:
            raise ValueError(f"its header states {value_count:,} values, which is more than it holds")

    def iterate_batches(self, name: str) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield an element's row ranges and their structured arrays."""
        row_count, dtype = self.elements[name].row_count, self._get_dtype(name)
        with self.path.open("rb") as file:
            file.seek(self._body_offset)
            lines = (line.decode("latin-1") for line in file if line.strip())
            for preceding_name in list(self.elements)[: list(self.elements).index(name)]:
                if self._encoding == "ascii":
                    deque(islice(lines, self.elements[preceding_name].row_count), 0)
                else:
                    file.seek(self.elements[preceding_name].row_count * self._get_dtype(preceding_name).itemsize, 1)
            for start in range(0, row_count, BATCH_ROW_COUNT):
                count = min(BATCH_ROW_COUNT, row_count - start)
                if self._encoding == "ascii":
                    batch = list(islice(lines, count))
                    rows = np.loadtxt(batch, dtype, comments=None, ndmin=1) if batch else np.zeros(0, dtype)
                else:
                    rows = np.fromfile(file, dtype, count)
                if len(rows) != count:
                    raise ValueError(f"it has {start + len(rows):,} of its {row_count:,} `{name}` rows")
                yield slice(start, start + count), rows

    def read_element(self, name: str) -> np.ndarray:
        return np.concatenate([np.zeros(0, self._get_dtype(name)), *(rows for _, rows in self.iterate_batches(name))])

    def _get_dtype(self, name: str) -> np.dtype:
        properties = self.elements[name].properties
        if not properties or "list" in properties.values():
            raise ValueError(f"its `{name}` element has a list property, or no property")
        dtype = np.dtype([(key, _NUMPY_TYPES.get(ply_type, ply_type)) for key, ply_type in properties.items()])
        if any(dtype[key].kind not in "iuf" for key in properties):
            raise ValueError(f"a property of its `{name}` element is not a number")
        return dtype.newbyteorder(_BYTE_ORDERS[self._encoding])

    def _parse_header(self, file: BinaryIO) -> None:
        lines = (file.readline(_MAX_LINE_BYTES).decode("utf-8-sig", "replace") for _ in range(_MAX_HEADER_LINE_COUNT))
        if next(lines).strip() != "ply":
            raise ValueError("it does not start with `ply`")
        element = Element(0, {})
        for line in lines:
            match line.split():
                case ["end_header"] if self._encoding:
                    return
                case ["format", encoding, _] if encoding in _BYTE_ORDERS:
                    self._encoding = encoding
                case ["comment" | "obj_info", *words]:
                    self.comments.append(" ".join(words))
                case ["element", name, count] if name not in self.elements:
                    if int(count) < 0 or (name == "vertex" and int(count) > MAX_POINTS):
                        raise ValueError(f"it has {count} `{name}` rows, outside the limit of 0 to {MAX_POINTS:,}")
                    element = self.elements[name] = Element(int(count), {})
                case ["property", ply_type, *_, name] if name not in element.properties:
                    element.properties[name] = ply_type
                case [_, *_]:
                    raise ValueError(f"its header has the invalid line {line.strip()[:60]!r}")
        raise ValueError("its header has no `end_header`")

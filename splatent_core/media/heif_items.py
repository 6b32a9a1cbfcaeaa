"""The item table of a HEIF file (ISO/IEC 23008-12): each item's type, properties, references and byte ranges."""

import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

_MAX_META_BYTES = 16 << 20


class ByteReader(io.BytesIO):
    def read_exactly(self, byte_count: int) -> bytes:
        if len(data := self.read(byte_count)) != byte_count:
            raise ValueError("a HEIF box is cut short")
        return data

    def read_integer(self, byte_count: int, signed: bool = False) -> int:
        return int.from_bytes(self.read_exactly(byte_count), signed=signed)

    def read_version(self) -> int:
        """Consume a full box's version and flags."""
        return self.read_integer(4) >> 24


@dataclass
class Item:
    type: bytes = b""
    properties: list[tuple[bytes, bytes]] = field(default_factory=list)
    """Box type and payload, in the order in which transforms apply."""
    references: dict[bytes, list[int]] = field(default_factory=dict)
    """Target item ids by reference type."""
    extents: list[tuple[int, int]] = field(default_factory=list)
    """Byte offset and length of each part of the item's data."""
    is_inline: bool = False
    """Whether the extents lie in the `idat` box."""

    def find_property(self, box_type: bytes, prefix: bytes = b"") -> bytes | None:
        """Return the first payload of this box type that starts with `prefix`, without the prefix."""
        payloads = (data for name, data in self.properties if name == box_type and data.startswith(prefix))
        return next((payload.removeprefix(prefix) for payload in payloads), None)


class HeifContainer:
    def __init__(self, file: IO[bytes]) -> None:
        """Reads only the `meta` box."""
        self._file, self.items = file, defaultdict[int, Item](Item)
        file.seek(0)
        meta_size = next((size for box_type, size in _scan_boxes(file) if box_type == b"meta"), 0)
        if not 0 < meta_size <= _MAX_META_BYTES:
            raise ValueError("it is cut short, or holds no still image")
        meta = ByteReader(file.read(meta_size))
        meta.read_version()
        boxes = defaultdict(bytes, _read_boxes(meta))
        self._inline_data = io.BytesIO(boxes[b"idat"])
        self.primary_id = int.from_bytes(boxes[b"pitm"][4:])
        self._parse_types(ByteReader(boxes[b"iinf"]))
        self._parse_locations(ByteReader(boxes[b"iloc"]))
        self._parse_properties(ByteReader(boxes[b"iprp"]))
        if boxes[b"iref"]:
            self._parse_references(ByteReader(boxes[b"iref"]))

    def find_attached_items(self, reference_type: bytes) -> list[Item]:
        """Return the items that refer to the primary image."""
        return [item for item in self.items.values() if self.primary_id in item.references.get(reference_type, ())]

    def read_item(self, item: Item) -> bytes:
        source = self._inline_data if item.is_inline else self._file
        remaining = source_size = source.seek(0, io.SEEK_END)
        parts = []
        for offset, stated_length in item.extents:
            length = stated_length or source_size - offset
            if not 0 < length <= min(source_size - offset, remaining):
                raise ValueError("it is cut short")
            source.seek(offset)
            parts.append(source.read(length))
            remaining -= length
        return b"".join(parts)

    def _parse_types(self, reader: ByteReader) -> None:
        reader.read_integer(4 if reader.read_version() else 2)
        for _, payload in _read_boxes(reader):
            entry = ByteReader(payload)
            item_id = entry.read_integer(4 if entry.read_version() > 2 else 2)
            self.items[item_id].type = entry.read_exactly(6)[2:]

    def _parse_locations(self, reader: ByteReader) -> None:
        version, field_sizes = reader.read_version(), reader.read_integer(2)
        offset_size, length_size, base_size, index_size = (field_sizes >> shift & 15 for shift in (12, 8, 4, 0))
        id_size = 4 if version > 1 else 2
        for _ in range(reader.read_integer(id_size)):
            item = self.items[reader.read_integer(id_size)]
            item.is_inline = version > 0 and reader.read_integer(2) & 15 == 1
            reader.read_integer(2)  # data_reference_index
            base_offset, extent_count = reader.read_integer(base_size), reader.read_integer(2)
            for _ in range(extent_count if length_size else 1):
                reader.read_integer(index_size if version else 0)
                item.extents.append((base_offset + reader.read_integer(offset_size), reader.read_integer(length_size)))

    def _parse_properties(self, reader: ByteReader) -> None:
        boxes = _read_boxes(reader)
        properties = _read_boxes(ByteReader(dict(boxes).get(b"ipco", b"")))
        for table in (ByteReader(payload) for box_type, payload in boxes if box_type == b"ipma"):
            version, flags = table.read_integer(1), table.read_integer(3)
            index_size, index_mask = (2, 0x7FFF) if flags & 1 else (1, 0x7F)
            for _ in range(table.read_integer(4)):
                item = self.items[table.read_integer(4 if version else 2)]
                indices = [table.read_integer(index_size) & index_mask for _ in range(table.read_integer(1))]
                item.properties = [properties[index - 1] for index in indices if 0 < index <= len(properties)]

    def _parse_references(self, reader: ByteReader) -> None:
        id_size = 4 if reader.read_version() else 2
        for reference_type, payload in _read_boxes(reader):
            entry = ByteReader(payload)
            item = self.items[entry.read_integer(id_size)]
            item.references[reference_type] = [entry.read_integer(id_size) for _ in range(entry.read_integer(2))]


def _scan_boxes(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield each box's type and payload size, with `file` positioned at the payload."""
    position, end = file.tell(), file.seek(0, io.SEEK_END)
    while position + 8 <= end:
        file.seek(position)
        size, box_type = int.from_bytes(file.read(4)), file.read(4)
        size = int.from_bytes(file.read(8)) if size == 1 else size or end - position
        position += size
        if not file.tell() <= position <= end:
            raise ValueError("it is cut short")
        yield box_type, position - file.tell()


def _read_boxes(reader: ByteReader) -> list[tuple[bytes, bytes]]:
    return [(box_type, reader.read(size)) for box_type, size in _scan_boxes(reader)]

"""HEIC photos. PyAV decodes the HEVC tiles, but exposes neither a grid's layout nor its transforms, colour or EXIF."""

from typing import IO, Any, cast

import av
from av.video.reformatter import ColorRange, VideoReformatter
from PIL import ExifTags, Image, ImageFile

from ..cameras import Size
from .colour import Cicp
from .heif_items import ByteReader, HeifContainer, Item
from .limits import MAX_PIXELS

_ALPHA_URNS = (b"urn:mpeg:hevc:2015:auxid:1\0", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
_UNSPECIFIED_MATRIX = 2
_MAX_TILE_PADDING = 128


class HeifImageFile(ImageFile.ImageFile):
    """The primary image, cropped and oriented. After `load`, `info["cicp"]` is its `Cicp`."""

    format = "HEIF"

    def _open(self) -> None:
        self._container = container = HeifContainer(cast(IO[bytes], self.fp))
        self._item = container.items[container.primary_id]
        self._alpha_item = next(filter(_is_alpha, container.find_attached_items(b"auxl")), None)
        self._mode, self._size = "RGBA" if self._alpha_item else "RGB", _get_displayed_size(self._item)
        self._is_decoded = False
        for item in container.find_attached_items(b"cdsc"):
            if item.type == b"Exif":
                data = container.read_item(item)
                self.info["exif"] = data[4 + int.from_bytes(data[:4]) :]
        self.getexif().pop(ExifTags.Base.Orientation, None)  # In HEIF it duplicates `irot` and `imir`.

    def load(self) -> Any:
        if not self._is_decoded:
            image = _decode_image(self._container, self._item, "RGB")
            if self._alpha_item:
                image.putalpha(_decode_image(self._container, self._alpha_item, "L").resize(image.size))
            self.im, self._is_decoded = image.im, True
            self.info |= image.info
        return Image.Image.load(self)


def _is_alpha(item: Item) -> bool:
    return (item.find_property(b"auxC") or b"")[4:].startswith(_ALPHA_URNS)


def _get_coded_size(item: Item) -> Size:
    reader = ByteReader(item.find_property(b"ispe") or b"")
    reader.read_version()
    width, height = reader.read_integer(4), reader.read_integer(4)
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it is {width}×{height} px, outside the limit of 1 to {MAX_PIXELS:,} pixels")
    return width, height


def _get_displayed_size(item: Item) -> Size:
    width, height = _get_coded_size(item)
    for box_type, payload in item.properties:
        if box_type == b"clap":
            left, top, right, bottom = _parse_crop_box(payload, (width, height))
            width, height = right - left, bottom - top
        elif box_type == b"irot" and int.from_bytes(payload) & 1:
            width, height = height, width
    return width, height


def _parse_crop_box(payload: bytes, size: Size) -> tuple[int, int, int, int]:
    """Return left, top, right and bottom from a `clap` (clean aperture) box.

    The payload is four fractions: width, height, and the x and y offsets of the crop's centre from the image's.
    """
    reader = ByteReader(payload)
    width, height, x, y = (reader.read_integer(4, signed=True) / max(reader.read_integer(4), 1) for _ in range(4))
    left, top = max(int(x + (size[0] - width) / 2), 0), max(int(y + (size[1] - height) / 2), 0)
    return left, top, min(left + round(width), size[0]), min(top + round(height), size[1])


def _decode_image(container: HeifContainer, item: Item, mode: str) -> Image.Image:
    tiles, column_count = [item], 1
    if item.type == b"grid":
        _, _, last_row, last_column = ByteReader(container.read_item(item)).read_exactly(4)
        tiles = [container.items[tile_id] for tile_id in item.references.get(b"dimg", ())]
        column_count = last_column + 1
        if len(tiles) != (last_row + 1) * column_count:
            raise ValueError(f"its grid has {len(tiles)} of {(last_row + 1) * column_count} tiles")
    size, tile_size = _get_coded_size(item), _get_coded_size(tiles[0])
    if [-(-size[axis] // tile_size[axis]) for axis in (0, 1)] != [column_count, len(tiles) // column_count]:
        raise ValueError(f"its {len(tiles)} tiles of {tile_size} px do not match its size, {size} px")
    # A grid's colour tags may be stored on its tiles only.
    colour_tags = Item(properties=item.properties + tiles[0].properties)
    nclx = colour_tags.find_property(b"colr", b"nclx")
    image, reformatter = Image.new(mode, size), VideoReformatter()
    for index, tile in enumerate(tiles):
        frame, cicp = _decode_tile(container, tile, tile_size)
        cicp = _apply_nclx(frame, nclx) if nclx else cicp
        # Alpha is full range regardless of its tags.
        source_range = ColorRange.JPEG if mode == "L" else ColorRange(frame.color_range)
        pixel_format = "gray" if mode == "L" else "rgb24"
        frame = reformatter.reformat(
            frame, format=pixel_format, src_color_range=source_range, dst_color_range=ColorRange.JPEG
        )
        row, column = divmod(index, column_count)
        image.paste(Image.fromarray(frame.to_ndarray()), (column * tile_size[0], row * tile_size[1]))
    image = _apply_transforms(image, item)
    profile = colour_tags.find_property(b"colr", b"prof") or colour_tags.find_property(b"colr", b"rICC")
    image.info = {"icc_profile": profile} if profile else {"cicp": cicp}
    return image


def _decode_tile(container: HeifContainer, tile: Item, size: Size) -> tuple[av.VideoFrame, Cicp]:
    if tile.type != b"hvc1":
        raise ValueError(f"its image is of type {tile.type.decode('latin-1')!r}, and only HEVC is supported")
    decoder = av.CodecContext.create("hevc", "r")
    decoder.extradata = tile.find_property(b"hvcC")
    decoder.options = {"max_pixels": str((size[0] + _MAX_TILE_PADDING) * (size[1] + _MAX_TILE_PADDING))}
    decoder.thread_count = 1  # Freeing a threaded decoder can deadlock on the GIL.
    try:
        frames = [*decoder.decode(av.Packet(container.read_item(tile))), *decoder.decode(None)]
    except av.FFmpegError as error:
        raise ValueError("its HEVC data is damaged") from error
    if not frames or frames[0].width < size[0] or frames[0].height < size[1]:
        raise ValueError(f"its HEVC data holds no image of {size} px")
    return frames[0], (decoder.color_trc, decoder.color_primaries)


def _apply_nclx(frame: av.VideoFrame, nclx: bytes) -> Cicp:
    """Override the frame's matrix and range with an `nclx` colour box. Return its transfer and primaries."""
    reader = ByteReader(nclx)
    primaries, transfer, matrix = (reader.read_integer(2) for _ in range(3))
    frame.color_range = ColorRange.JPEG if reader.read_integer(1) & 0x80 else ColorRange.MPEG
    if matrix != _UNSPECIFIED_MATRIX:
        frame.colorspace = matrix
    return transfer, primaries


def _apply_transforms(image: Image.Image, item: Item) -> Image.Image:
    for box_type, payload in item.properties:
        if box_type == b"clap":
            image = image.crop(_parse_crop_box(payload, image.size))
        elif box_type == b"irot":
            image = image.rotate(90 * (int.from_bytes(payload) & 3), expand=True)
        elif box_type == b"imir":
            is_horizontal = int.from_bytes(payload) & 1
            image = image.transpose(
                Image.Transpose.FLIP_LEFT_RIGHT if is_horizontal else Image.Transpose.FLIP_TOP_BOTTOM
            )
    return image

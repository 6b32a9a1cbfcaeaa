"""Letterbox and pillarbox detection."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_BAR_LEVEL = 20
"""The brightest 8-bit level of a bar. Above 16, the level of black after limited range is applied twice."""
_LEVEL_TOLERANCE = 5
_MIN_FRAME_COUNT = 8
"""Detection stops early if the mean of at least this many frames has no dark border."""
_MIN_LINE_COVERAGE, _MIN_EDGE_COVERAGE = 0.1, 0.8
"""The minimum fraction of non-black pixels in any row or column of the content, and in its outermost ones."""
_PARTIAL_LINE_RATIO = 0.8
"""A line that is darker than this fraction of its inner neighbour is partly bar."""
_MIN_SIDE = 16


class CropBox(NamedTuple):
    """Edges as fractions of the image's width and height."""

    left: float = 0
    top: float = 0
    right: float = 1
    bottom: float = 1

    def get_slices(self, height: int, width: int) -> tuple[slice, slice]:
        """Return the row slice and the column slice for an image of this size."""
        rows = slice(round(self.top * height), round(self.bottom * height))
        return rows, slice(round(self.left * width), round(self.right * width))


def find_content_box(grey_images: Iterable[NDArray[np.uint8]]) -> CropBox:
    """Return the region inside the black bars that the (H, W) images share.

    A bar ends at a straight edge. The margin around an object on a black background does not, and is kept, as
    cropping it would move the principal point.
    """
    total, count = np.zeros((0, 0), np.float32), 0
    for count, image in enumerate(grey_images, 1):
        total = image.astype(np.float32) if count == 1 else np.add(total, image, out=total)
        if count >= _MIN_FRAME_COUNT and _get_darkest_border_level(total) > count * _MAX_BAR_LEVEL:
            break
    if not count or (bar_level := _get_darkest_border_level(total) / count) > _MAX_BAR_LEVEL:
        return CropBox()
    levels = total / count - bar_level
    is_content, (height, width) = levels > _LEVEL_TOLERANCE, levels.shape
    # Taking the longest run excludes captions and logos that lie in a bar.
    rows, columns = (_find_longest_run(is_content.mean(axis) > _MIN_LINE_COVERAGE) for axis in (1, 0))
    if min(rows.stop - rows.start, columns.stop - columns.start) < _MIN_SIDE:
        return CropBox()
    vertical, horizontal = _find_edges(levels[:, columns], rows), _find_edges(levels[rows].T, columns)
    if vertical is None or horizontal is None:
        return CropBox()
    return CropBox(horizontal[0] / width, vertical[0] / height, horizontal[1] / width, vertical[1] / height)


def _get_darkest_border_level(image: NDArray[np.float32]) -> float:
    return min(float(line.mean()) for line in (image[0], image[-1], image[:, 0], image[:, -1]))


def _find_longest_run(mask: NDArray[np.bool_]) -> slice:
    runs = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
    return slice(*max(runs, key=lambda run: run[1] - run[0], default=(0, 0)))


def _find_edges(lines: NDArray[np.floating], run: slice) -> tuple[int, int] | None:
    """Return the start and stop of the content among `lines`, or None if `run` has a margin that is not a bar."""
    start, end = _measure_bar(lines, run.start), _measure_bar(lines[::-1], len(lines) - run.stop)
    return None if start is None or end is None else (start, len(lines) - end)


def _measure_bar(lines: NDArray[np.floating], margin: int) -> int | None:
    """Return the number of leading lines to remove, including up to three that blur or ringing blends with the bar."""
    if margin == 0:
        return 0
    levels = lines[margin : margin + 4].mean(1)
    thickness = margin + int(np.argmax(levels >= _PARTIAL_LINE_RATIO * levels[-1]))
    return thickness if (lines[thickness] > _LEVEL_TOLERANCE).mean() > _MIN_EDGE_COVERAGE else None

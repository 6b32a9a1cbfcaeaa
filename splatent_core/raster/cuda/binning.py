"""Binning splats into screen tiles, sorted by depth.

A record is one splat in one view: its 2D mean (x, y), conic (a, b, c) and opacity, followed by its features.
"""

from typing import NamedTuple

import torch
import warp as wp
from torch import Tensor

from ...cameras import Size
from ..reference.projection import MIN_ALPHA
from .launch import create_module, launch_kernel
from .replay import BufferCapacity

kernel = create_module("binning", fast_math=False)

TILE_SIZE = 8
"""In pixels. Most splats cover a few pixels, so larger tiles would waste work."""
_MAX_INTERSECTION_COUNT = 1 << 30
"""Kernels index intersections with 32-bit integers."""


class TileLists(NamedTuple):
    record_ids: Tensor
    """Indices into the (V · N) records, sorted by tile and then front to back."""
    offsets: Tensor
    """(tile count + 1,): the start of each tile's list in `record_ids`, and the end of the last list."""


@wp.func
def compute_cutoff(record: wp.array[float]) -> float:
    """The squared Mahalanobis distance at which alpha falls to MIN_ALPHA."""
    return 2.0 * wp.log(wp.max(record[5] / MIN_ALPHA, 1.0))


@kernel
def compute_tile_boxes(
    records: wp.array2d[float],
    order: wp.array[wp.int64],
    width: int,
    height: int,
    boxes: wp.array[wp.vec4i],
    areas: wp.array[wp.int64],
) -> None:
    """For each record in depth order, write its bounding box in tiles and the box's area.

    A box is (first column, first row, column count, record index).
    """
    rank = wp.tid()
    index = int(order[rank])
    record = records[index]
    radius_scale = compute_cutoff(record) / wp.max(record[2] * record[4] - record[3] * record[3], 1e-20)
    centre = wp.vec2(record[0] - 0.5, record[1] - 0.5)
    radius = wp.vec2(wp.sqrt(radius_scale * record[4]), wp.sqrt(radius_scale * record[2]))
    left, right = wp.max(wp.ceil(centre[0] - radius[0]), 0.0), wp.min(wp.floor(centre[0] + radius[0]), float(width - 1))
    top = wp.max(wp.ceil(centre[1] - radius[1]), 0.0)
    bottom = wp.min(wp.floor(centre[1] + radius[1]), float(height - 1))
    area = int(0)
    if radius_scale > 0.0 and left <= right and top <= bottom and wp.isfinite(centre + radius):
        column, row = int(left) // TILE_SIZE, int(top) // TILE_SIZE
        column_count = int(right) // TILE_SIZE - column + 1
        boxes[rank] = wp.vec4i(column, row, column_count, index)
        area = column_count * (int(bottom) // TILE_SIZE - row + 1)
    areas[rank] = wp.int64(area)


@wp.func
def intersects_tile(record: wp.array[float], column: int, row: int) -> bool:
    """Whether the splat's ellipse intersects the rectangle spanned by a tile's pixel centres."""
    a, b, c = float(record[2]), float(record[3]), float(record[4])
    left, top = float(column * TILE_SIZE) + 0.5 - record[0], float(row * TILE_SIZE) + 0.5 - record[1]
    right, bottom = left + float(TILE_SIZE - 1), top + float(TILE_SIZE - 1)
    # The minimum lies on one of the two edges that face the splat's centre.
    x1, y2 = wp.clamp(0.0, left, right), wp.clamp(0.0, top, bottom)
    y1, x2 = wp.clamp(-b * x1 / c, top, bottom), wp.clamp(-b * y2 / a, left, right)
    distance = wp.min(a * x1 * x1 + 2.0 * b * x1 * y1 + c * y1 * y1, a * x2 * x2 + 2.0 * b * x2 * y2 + c * y2 * y2)
    return distance <= compute_cutoff(record) + 0.01


@kernel
def expand_intersections(
    records: wp.array2d[float],
    boxes: wp.array[wp.vec4i],
    ends: wp.array[wp.int64],
    grid: wp.vec3i,
    usage: wp.array[wp.int64],
    tile_ids: wp.array[int],
    record_ids: wp.array[int],
) -> None:
    """Write the tile id and record id of each intersection. `ends` is the cumulative sum of the box areas.

    One thread handles one (record, tile) pair, so that a large splat does not serialise the work. Unused slots get a
    tile id that sorts last. `usage`, unless empty, receives the largest intersection count and an overflow flag.
    """
    slot = wp.tid()
    view_count, row_count, column_count = grid[0], grid[1], grid[2]
    total, tile_id, record_id = wp.int64(ends[ends.shape[0] - 1]), int(view_count * row_count * column_count), int(0)
    if slot == 0 and usage.shape[0] > 0:
        usage[0] = wp.max(usage[0], total)
        if total > wp.int64(tile_ids.shape[0]):
            usage[1] = wp.int64(1)
    if wp.int64(slot) < total:
        rank = wp.lower_bound(ends, wp.int64(slot + 1))
        box, offset = wp.vec4i(boxes[rank]), int(ends[rank] - wp.int64(slot + 1))
        column, row, record_id = box[0] + offset % box[2], box[1] + offset // box[2], box[3]
        if intersects_tile(records[record_id], column, row):
            tile_id = (record_id // (records.shape[0] // view_count) * row_count + row) * column_count + column
    tile_ids[slot] = tile_id
    record_ids[slot] = record_id


def get_tile_grid(view_count: int, size: Size) -> tuple[int, int, int]:
    """The numbers of views, tile rows and tile columns."""
    return view_count, -(-size[1] // TILE_SIZE), -(-size[0] // TILE_SIZE)


def bin_records(records: Tensor, depths: Tensor, size: Size, capacity: BufferCapacity | None) -> TileLists:
    """Per-tile lists of (V, N, 6 or more) `records`, sorted by (V, N) `depths`.

    Reading the intersection count synchronises with the device, unless the length of `capacity` is frozen.
    """
    records, grid, device = records.detach().flatten(0, 1), get_tile_grid(len(records), size), records.device
    # The tile id includes the view, so one depth order serves all views.
    order = depths.detach().flatten().sort(stable=True).indices
    boxes, areas = torch.empty(len(order), 4, dtype=torch.int32, device=device), torch.empty_like(order)
    launch_kernel(compute_tile_boxes, (len(order),), records, order, *size, boxes, areas)
    ends = areas.cumsum(0)
    slot_count = 1 + (capacity.get_length(ends[-1]) if capacity else int(ends[-1]))
    if slot_count > _MAX_INTERSECTION_COUNT:
        raise torch.OutOfMemoryError(f"Out of memory for {slot_count:,} intersections of splats and tiles.")
    tile_ids, record_ids = torch.empty(2, slot_count, dtype=torch.int32, device=device)
    arguments = records, boxes, ends, wp.vec3i(*grid), capacity and capacity.usage, tile_ids, record_ids
    launch_kernel(expand_intersections, (slot_count,), *arguments)
    tile_count = grid[0] * grid[1] * grid[2]
    # A radix sort of 16-bit keys takes half the passes.
    tile_ids, tile_order = (tile_ids.short() if tile_count < 2**15 - 1 else tile_ids).sort(stable=True)
    tiles = torch.arange(tile_count + 1, dtype=tile_ids.dtype, device=device)
    return TileLists(record_ids.index_select(0, tile_order), torch.searchsorted(tile_ids, tiles, out_int32=True))

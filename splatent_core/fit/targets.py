"""The targets of the surface loss: photos at the fit's resolution, and each view's nearest neighbours."""

from collections import Counter

import torch
from torch import Tensor

from ..cameras import Cameras, Size, find_nearest_neighbours
from ..ops.images import apply_box_blur, resize_images
from ..raster.reference.backend import Backend
from ..raster.reference.losses import DETAIL, NEIGHBOUR_COUNT, OPACITY, PHOTO, STEREO, USABLE, SurfaceBatch
from ..views import Views
from ..warping import UNIT_SIZE

_VIEWS_PER_BATCH = 32
_DETAIL_WINDOW_SIZE, _LOCAL_MEAN_WEIGHT = 7, 0.8
"""The detail image is the photo minus this fraction of its local mean, so it is nearly invariant to lighting."""


class SurfaceTargets:
    """Per-view target channels: RGB, detail, stereo disparity and optional mattes, stacked by image size."""

    def __init__(self, views: Views, cameras: Cameras, disparity_maps: dict[int, Tensor], backend: Backend) -> None:
        """`cameras` have the fit's resolution. `disparity_maps` are (1, 1, h, w) of any size, by view index."""
        device, counts, stack_indices = backend.device, Counter[Size](), []
        for size in cameras.sizes:
            stack_indices.append(counts[size])
            counts[size] += 1
        channel_count = USABLE + 1 if views.mattes else OPACITY
        self._stacks = {
            size: torch.empty(count, channel_count, *size[::-1], device=device) for size, count in counts.items()
        }
        width, height = (max(side, 2) for side in max(cameras.sizes))
        self._sources = torch.empty(len(views), height, width, 4, device=device)
        """(V, H, W, 4): the detail images at one size, for warping into neighbours. The fourth channel is padding."""
        self._stack_indices = torch.tensor(stack_indices, device=device)
        self._neighbours = torch.tensor(find_nearest_neighbours(cameras, NEIGHBOUR_COUNT), device=device)
        self._cameras, self._unit_cameras = cameras, cameras.resize_to([UNIT_SIZE] * len(cameras))

        def fill_targets(indices: list[int]) -> None:
            size, first_index = cameras.sizes[indices[0]], stack_indices[indices[0]]
            targets = self._stacks[size][first_index : first_index + len(indices)]
            photos = torch.stack([views.get_image(index, device, size) for index in indices])
            details = torch.sub(photos, apply_box_blur(photos, _DETAIL_WINDOW_SIZE), alpha=_LOCAL_MEAN_WEIGHT)
            targets[:, PHOTO:DETAIL], targets[:, DETAIL:STEREO], targets[:, STEREO] = photos, details, 0
            for target, index in zip(targets, indices, strict=True):
                if index in disparity_maps:
                    target[STEREO] = resize_images(disparity_maps[index].to(device), size)[0, 0]
                if views.mattes:
                    target[OPACITY:] = views.get_matte(index, device, size)
            channels = resize_images(details, (width, height)).unbind(1)
            torch.stack([*channels, channels[0]], -1, out=self._sources[indices[0] : indices[-1] + 1])

        backend.map_tasks(fill_targets, cameras.split_batches(backend.get_batch_size(_VIEWS_PER_BATCH)))

    def create_batch(
        self, backend: Backend, size: Size, indices: Tensor, offsets: Tensor, gains: Tensor, backgrounds: Tensor
    ) -> tuple[Tensor, SurfaceBatch]:
        """Return the projection matrices and the targets of the B views at `indices`.

        The (V, 6) pose `offsets` and (V, 3) `gains` cover all views. `backgrounds` is (B, 3).
        """
        neighbours = self._neighbours.index_select(0, indices)
        projections, transfers = backend.compute_view_matrices(
            self._cameras, self._unit_cameras, offsets, indices, neighbours
        )
        return projections, SurfaceBatch(
            self._stacks[size],
            self._stack_indices.index_select(0, indices),
            backgrounds,
            gains.index_select(0, indices),
            self._sources,
            neighbours,
            gains[neighbours],
            transfers,
        )

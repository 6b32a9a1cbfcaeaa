"""Compares each photo with the Gaussians' render and with neighbouring photos, at low resolution."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..cameras import compute_pose_distances
from ..ops.images import apply_box_blur
from ..ops.memory import FIT_MEMORY_SETTINGS, run_with_oom_retry
from ..progress import Progress
from ..raster.reference.blend import COLOUR_ERROR, SAMPLE_COLOUR, VISIBILITY, ReferenceSet, Surface
from ..splat import Splatter
from ..surfaces import dilate_images
from ..warping import UNIT_SIZE, compute_reprojection_matrices

_PIXEL_COUNT, _NEIGHBOUR_COUNT, _BATCH_SIZE = 12_000, 10, 16
_NEIGHBOUR_RANGE = 0.3
"""Neighbours are spread over this fraction of the views, because the nearest ones agree about a slow object."""
_NOISE_LEVEL, _ERROR_RATIO = 0.04, 2.5
"""A neighbour contradicts a photo if it differs from it by this level plus this many times its error to the render."""


class Evidence(NamedTuple):
    """(h, w) planes of one view, on the host."""

    photo: NDArray[np.float32]
    """The mean of the channels, as is `render`."""
    render: NDArray[np.float32]
    residual: NDArray[np.float32]
    """The largest channel difference of photo and render, or 0 where either has no data."""
    aligned_residual: NDArray[np.float32]
    """The part of `residual` that no shift of one pixel explains."""
    visibility: NDArray[np.float32]
    """The sum of the neighbours' visibility."""
    contradictions: NDArray[np.float32]
    """The same sum over the neighbours that match the render and not the photo."""


class ViewComparer:
    """Holds every input view and its render at one small size, on the backend's device."""

    def __init__(self, splatter: Splatter, progress: Progress) -> None:
        views, inputs, self.backend = splatter.scene.views, splatter.input_cameras, splatter.backend
        scale = min(inputs.compute_downscale_factor(_PIXEL_COUNT), splatter.scene.render_scale)
        size, device = inputs.scale_resolution(scale).most_common_size, self.backend.device
        self.cameras = inputs.resize_to([size] * len(inputs))
        self._unit_cameras = inputs.resize_to([UNIT_SIZE] * len(inputs))
        self._guides = torch.zeros(len(inputs), *size[::-1], 8, device=device)
        self.disparity, self.photos, self.usable, self.alpha, _ = self._guides.movedim(-1, 1).split([1, 3, 1, 1, 2], 1)
        self.renders = torch.empty(self.photos.shape, device=device)

        def load_batch(batch: list[int]) -> None:
            rows, render = slice(batch[0], batch[-1] + 1), splatter.render_coarse(self.cameras[batch], 1)
            self.renders[rows], self.disparity[rows], self.alpha[rows] = render
            photos = torch.stack([views.get_image(index, device, size) for index in batch])
            self.photos[rows] = photos / splatter.input_gains[rows]
            self.usable[rows] = (
                torch.stack([views.get_matte(index, device, size).amin(0, True) for index in batch]) > 0.99
            )

        batches = self.cameras.split_batches(self.backend.get_frame_batch_size(splatter.estimate_frame_bytes(inputs)))
        for batch, _ in run_with_oom_retry(batches, load_batch, FIT_MEMORY_SETTINGS):
            progress(batch[-1] + 1, len(inputs))

    def split_batches(self) -> list[list[int]]:
        return self.cameras.split_batches(_BATCH_SIZE)

    def sample_neighbours(self, indices: list[int]) -> Tensor:
        """Warp neighbouring photos into the views at `indices`. The result is that of `sample_references`."""
        cameras, other_count = self.cameras[indices], len(self.cameras) - 1
        count = min(_NEIGHBOUR_COUNT, other_count)
        extent = max(_NEIGHBOUR_RANGE * other_count - count, 0)
        ranks = [1 + rank + round(extent * (rank / max(count - 1, 1)) ** 2) for rank in range(count)]
        neighbours = compute_pose_distances(cameras, self.cameras).argsort(1)[:, ranks]
        sources = self._unit_cameras.select_on_device(neighbours.flatten(), UNIT_SIZE)
        baselines = cameras.centres[:, None] - sources.centres.view(len(cameras), -1, 3)
        ones, transfers = torch.ones_like(baselines[..., 0]), compute_reprojection_matrices(cameras, sources)
        disparity = self.disparity[indices].contiguous()
        planes = apply_box_blur(self.backend.compute_plane_vectors(cameras, disparity), 3)
        surface = Surface(cameras, disparity, self.renders[indices], planes)
        references = ReferenceSet(self._guides, neighbours, transfers, baselines, ones, ones)
        return self.backend.sample_references(surface, references)

    def collect_evidence(self, indices: list[int]) -> list[Evidence]:
        samples, photos, renders = (
            self.sample_neighbours(indices),
            self.photos[indices].contiguous(),
            self.renders[indices],
        )
        visibility, render_errors = samples[:, :, VISIBILITY], samples[:, :, COLOUR_ERROR].sqrt()
        photo_errors = (samples[:, :, SAMPLE_COLOUR:] - photos[:, None]).square().mean(2).sqrt()
        is_contradicting = photo_errors > _NOISE_LEVEL + _ERROR_RATIO * render_errors
        excess = torch.maximum(photos - dilate_images(renders, 1), -dilate_images(-renders, 1) - photos)
        is_comparable = self.usable[indices][:, 0] * (self.alpha[indices][:, 0] > 0.5)
        planes = [
            photos.mean(1),
            renders.mean(1),
            (photos - renders).abs().amax(1) * is_comparable,
            excess.amax(1).clamp(min=0) * is_comparable,
            visibility.sum(1),
            (visibility * is_contradicting).sum(1),
        ]
        return [Evidence(*view_planes) for view_planes in torch.stack(planes, 1).cpu().numpy()]

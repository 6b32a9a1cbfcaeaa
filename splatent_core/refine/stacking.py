"""Collecting the frames of a camera path into contiguous tensors in host memory."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from ..cameras import Cameras
from ..frames import log_hole_warning
from ..ops.memory import allocate_frames, require_frame_memory
from ..ops.transfer import copy_in_background
from ..progress import Progress, ignore_progress
from ..scene import TRANSPARENT
from .renderer import Renderer


class StackedFrames(NamedTuple):
    """The outputs for N frames, on the CPU."""

    latents: Tensor | None
    """(N, C, h, w)"""
    images: Tensor
    """(N, H, W, 3), or RGBA if the scene's background is transparent."""
    passes: dict[str, Tensor]
    """(N, H, W, 1 or 3) by pass name."""

    def flatten_images(self) -> Tensor:
        """Return (N, H, W, 3) images, over white if they have an alpha channel."""
        images = self.images
        return images if images.shape[3] == 3 else 1 + images[..., 3:] * (images[..., :3] - 1)


def stack_frames(
    renderer: Renderer, cameras: Cameras, pass_names: Collection[str] = (), progress: Progress = ignore_progress
) -> StackedFrames:
    """Render into preallocated outputs, so that peak memory is the outputs plus two batches."""
    frame_count, size = len(cameras), renderer.crop_cameras(cameras).size
    channel_counts = {name: 3 if name == "normals" else 1 for name in pass_names}
    image_channel_count = 4 if renderer.splatter.scene.background == TRANSPARENT else 3
    require_frame_memory(frame_count, size, image_channel_count + sum(channel_counts.values()))
    images, latents, start = allocate_frames(frame_count, size, image_channel_count), None, 0
    stacks = {name: allocate_frames(frame_count, size, channel_count) for name, channel_count in channel_counts.items()}
    with copy_in_background() as start_copies:
        for batch in log_hole_warning(renderer.render_batches(cameras, pass_names, progress)):
            frame_slice, start = slice(start, start + len(batch)), start + len(batch)
            image = batch.to_rgba() if image_channel_count == 4 else batch.image
            pairs = (images, image), *((stacks[name], planes) for name, planes in batch.passes.items())
            start_copies([(stack[frame_slice], planes.movedim(1, -1)) for stack, planes in pairs])
            if batch.latent is not None:
                latents = torch.empty(frame_count, *batch.latent.shape[1:]) if latents is None else latents
                latents[frame_slice] = batch.latent
    return StackedFrames(latents, images, stacks)

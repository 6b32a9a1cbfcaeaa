"""Adapters from ComfyUI's progress bar, device and VAE to the core's Progress, Backend and Vae interfaces."""

import os
from functools import partial
from typing import Any

import torch
from comfy import model_management
from comfy.utils import ProgressBar
from PIL import Image
from torch import Tensor

from ..splatent_core.errors import SplatentError
from ..splatent_core.ops.convolutions import enable_fast_convolutions
from ..splatent_core.ops.images import to_uint8
from ..splatent_core.progress import Progress, map_progress_range
from ..splatent_core.raster.backends import resolve_backend
from ..splatent_core.raster.reference.backend import Backend
from ..splatent_core.system.remaining_time import RemainingTimeEstimator
from .directories import get_cache_directory
from .frontend import set_node_remaining_time

_WORKING_MEMORY_BYTES = 2 << 30


def create_node_progress() -> Progress:
    """A callback that updates the running node's bar, preview and remaining time, and raises on Cancel."""
    progress_bar, estimator = ProgressBar(1), RemainingTimeEstimator()

    def report_progress(done: int, total: int, preview: Tensor | None = None) -> None:
        model_management.throw_exception_if_processing_interrupted()
        preview_image = None if preview is None else ("JPEG", Image.fromarray(to_uint8(preview).numpy()), 512)
        progress_bar.update_absolute(done, total, preview_image)
        set_node_remaining_time(estimator.describe_estimate(done / total))

    return map_progress_range(report_progress, 0, 1)


def prepare_node_backend(progress: Progress) -> Backend:
    """Select the backend and free working memory on its device, where ComfyUI keeps models loaded by default."""
    device, backend_name = model_management.get_torch_device(), os.environ.get("SPLATENT_BACKEND", "auto")
    free_memory = partial(model_management.free_memory, _WORKING_MEMORY_BYTES)
    backend = resolve_backend(device, backend_name, progress, get_cache_directory(), partial(free_memory, device))
    free_memory(backend.device)
    return backend


class ComfyVae:
    """A ComfyUI VAE as the core's Vae: (N, 3, H, W) images in 0..1, and unscaled (N, C, h, w) latents."""

    def __init__(self, vae: Any) -> None:
        vae.throw_exception_if_invalid()
        if vae.latent_dim not in (2, 3):
            raise SplatentError("This VAE is not for images. Connect an image or video model's VAE.")
        self._vae = vae
        self.channels: int = vae.latent_channels
        self.ratio: int = vae.spacial_compression_encode()
        self.is_video: bool = vae.latent_dim == 3

    def encode(self, images: Tensor) -> Tensor:
        pixels = images.movedim(1, -1)
        if self.is_video:  # A video VAE would treat the batch as one clip.
            return torch.cat([self.encode_clip(image[None])[:, :, 0] for image in pixels])
        with enable_fast_convolutions(self._vae.device):
            return self._vae.encode(pixels).float().cpu()

    def encode_clip(self, images: Tensor) -> Tensor:
        """Encode (N, H, W, 3) frames as one (1, C, T, h, w) clip.

        The last frame is repeated until N - 1 is a multiple of the temporal compression, so that no frame is dropped.
        """
        padding_count = -(len(images) - 1) % (self._vae.temporal_compression_decode() or 1)
        return self._vae.encode(torch.cat([images, images[-1:].expand(padding_count, -1, -1, -1)])).float().cpu()

    def decode(self, latents: Tensor) -> Tensor:
        """Decode to (N, 3, H, W). Also accepts (B, C, T, h, w) clips, whose frames are concatenated along N."""
        with enable_fast_convolutions(self._vae.device):
            pixels = self._vae.decode(latents[:, :, None] if self.is_video and latents.ndim == 4 else latents)
        return pixels.flatten(0, -4)[..., :3].movedim(-1, 1).float().cpu()

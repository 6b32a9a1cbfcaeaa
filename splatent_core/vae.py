"""The VAE protocol, and a fingerprint that identifies a latent space."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .errors import SplatentError

_PROBE_SIDE = 64
_SAME_SPACE_TOLERANCE = 0.1
"""The relative L2 difference between probes. bf16 causes about 1%, and an unrelated encoder about 100%."""
_MODEL_FAMILIES = {
    (4, 8): "SD or SDXL",
    (16, 8): "Flux, SD3, Wan 2.1 or Qwen-Image",
    (48, 16): "Wan 2.2",
    (128, 16): "Flux2",
}
"""Model names by (latent channel count, downsampling ratio), for error messages."""


class Vae(Protocol):
    @property
    def channels(self) -> int: ...

    @property
    def ratio(self) -> int:
        """The spatial downsampling ratio: image pixels along one side of a latent pixel."""

    @property
    def is_video(self) -> bool:
        """Whether its ComfyUI LATENTs have a frame axis. `encode` and `decode` use tensors without that axis."""

    def encode(self, images: Tensor) -> Tensor:
        """Encode (N, 3, H, W) images in 0..1 to the unscaled posterior mean.

        The result is (N, C, H / ratio, W / ratio) float32 on the CPU.
        """

    def decode(self, latents: Tensor) -> Tensor:
        """The inverse of `encode`."""


def create_probe_image() -> Tensor:
    """Return the fixed (3, H, W) test image whose latent identifies a VAE."""
    ramp = torch.linspace(0, 1, _PROBE_SIDE)
    x, y = torch.meshgrid(ramp, ramp, indexing="xy")
    return 0.5 + 0.4 * torch.stack([(9 * x + 4 * y).sin(), (14 * x * y).cos(), (17 * y - 5 * x).sin()])


@dataclass(frozen=True, eq=False)
class VaeFingerprint:
    """The latent of a fixed test image. Unlike a hash of the weights, it is stable across formats and precisions."""

    probe: Tensor
    """(C, h, w)"""
    is_video: bool = False

    @classmethod
    def from_vae(cls, vae: Vae) -> VaeFingerprint:
        return cls(vae.encode(create_probe_image()[None])[0], vae.is_video)

    @property
    def channels(self) -> int:
        return self.probe.shape[0]

    @property
    def ratio(self) -> int:
        return _PROBE_SIDE // self.probe.shape[-1]

    def __str__(self) -> str:
        family = _MODEL_FAMILIES.get((self.channels, self.ratio))
        return f"{self.channels} channels at 1/{self.ratio} size" + (f" ({family})" if family else "")

    def is_same_space(self, other: VaeFingerprint) -> bool:
        is_same_shape = self.probe.shape == other.probe.shape
        return is_same_shape and bool((self.probe - other.probe).norm() <= _SAME_SPACE_TOLERANCE * self.probe.norm())

    def to_comfy_samples(self, latents: Tensor) -> Tensor:
        """Return (N, C, h, w) latents in ComfyUI's layout for this VAE: (N, C, 1, h, w) for a video VAE."""
        return latents[:, :, None] if self.is_video and latents.ndim == 4 else latents

    def require_same_space(self, other: VaeFingerprint, expected_label: str, actual_label: str = "This VAE") -> None:
        """Raise unless `other` has the same latent space.

        In the message, `expected_label` (such as "the scene") names `self`, and `actual_label` names `other`.
        """
        if self.probe.shape != other.probe.shape:
            difference = f"it has {other}, but {expected_label} has {self}"
        elif not self.is_same_space(other):
            difference = f"both have {self}, but its weights differ"
        else:
            return
        raise SplatentError(f"{actual_label} does not match {expected_label}: {difference}. Use one VAE throughout.")

"""Rendered frames and their auxiliary buffers."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Frame:
    image: Tensor
    """(3, H, W) RGB in 0..1, before VAE encoding."""
    holes: Tensor
    """(H, W) mask, 1 where the scene has no coverage."""
    disparity: Tensor
    """(H, W): 1 / depth, in the scene's local space."""
    confidence: Tensor
    """A 2D map in 0..1 at any resolution. It is low where the photos barely cover a surface or are inconsistent."""
    latent: Tensor | None = None
    """(C, h, w), unscaled."""
    alpha: Tensor | None = None
    """(H, W) opacity, set only for an isolated object."""
    decoded: Tensor | None = None
    """(3, H, W) VAE decoding of `latent`, if requested."""
    passes: dict[str, Tensor] = field(default_factory=dict)
    """The requested render passes by name, each (1 or 3, H, W) in 0..1."""
    shadow: Tensor | None = None
    """(H, W) opacity of a contact shadow, which `image` shows where `alpha` is below 1."""

    def to_rgba(self) -> Tensor:
        """Return `image`, which must be over white, as (4, H, W) straight colour and alpha. A shadow is black."""
        alpha = torch.ones_like(self.holes) if self.alpha is None else self.alpha
        alpha = (alpha if self.shadow is None else alpha.lerp(torch.ones_like(alpha), self.shadow)).unsqueeze(-3)
        return torch.cat([(1 + (self.image - 1) / alpha.clamp(min=1e-4)).clamp_(0, 1), alpha], -3)

    @property
    def output_image(self) -> Tensor:
        """The decoded latent if there is one, and otherwise the image."""
        return self.image if self.decoded is None else self.decoded


class FrameBatch(Frame):
    """Frames of one size. Every tensor has a leading frame axis."""

    def __len__(self) -> int:
        return len(self.image)

    def __iter__(self) -> Iterator[Frame]:
        return (Frame(**self._slice_fields(index)) for index in range(len(self)))

    def slice_frames(self, start: int, end: int) -> "FrameBatch":
        return FrameBatch(**self._slice_fields(slice(start, end)))

    def _slice_fields(self, index: int | slice) -> dict[str, Any]:
        tensors = {name: value[index] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return tensors | {"passes": {name: planes[index] for name, planes in self.passes.items()}}


def log_hole_warning(batches: Iterable[FrameBatch]) -> Iterator[FrameBatch]:
    """Yield the batches, and then log a warning if any frame was mostly holes."""
    hole_fractions = []
    for batch in batches:
        hole_fractions.append(batch.holes.mean((1, 2)))
        yield batch
    if hole_fractions and (empty_count := int((torch.cat(hole_fractions) > 0.5).sum())):
        message = (
            "Splatent: %d of %d frames are mostly holes. Stay nearer the photos, and use this scene's own cameras."
        )
        logging.getLogger("splatent").warning(message, empty_count, sum(map(len, hole_fractions)))

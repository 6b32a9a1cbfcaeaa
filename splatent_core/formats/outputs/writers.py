"""Writers for ComfyUI latent files, splats and H.264 video."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import torch
from safetensors.torch import save_file
from torch import Tensor

from ...cameras import Size
from ...errors import SplatentError
from ...gaussians import Gaussians
from ...system.files import write_atomically
from ..splats.files import get_splat_format

DEFAULT_FPS = 24
_MIN_SCALE = 1e-12
"""Replaces the zero scale of a flat Gaussian, which has no finite logarithm."""


def write_latent(samples: Tensor, path: Path) -> None:
    """Write a file for ComfyUI's Load Latent. The empty `latent_format_version_0` marks the values as unscaled."""
    with write_atomically(path) as temporary_path:
        save_file({"latent_tensor": samples.contiguous(), "latent_format_version_0": torch.tensor([])}, temporary_path)


def write_splats(gaussians: Gaussians, path: Path) -> None:
    """Write `gaussians`, which use y down, in the format that the suffix names. Non-finite ones are omitted."""
    encode = get_splat_format(path).encode
    gaussians = Gaussians(*(values.detach().cpu().float() for values in vars(gaussians).values()))
    normalised = replace(
        gaussians,
        scales=gaussians.scales.abs().clamp(min=_MIN_SCALE),
        quaternions=gaussians.quaternions / gaussians.quaternions.norm(dim=1, keepdim=True),
        opacities=gaussians.opacities.clamp(0, 1),
    )
    row_sums = [values.unsqueeze(-1).flatten(1).sum(1) for values in vars(normalised).values()]
    is_finite = torch.stack(row_sums).isfinite().all(0)
    if not is_finite.any():
        raise SplatentError(f"{path.name} cannot be written: the splat has no Gaussian with finite values.")
    content = encode(normalised if is_finite.all() else normalised[is_finite])
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def open_video_writer(path: Path, size: Size, fps: float = DEFAULT_FPS) -> Iterator[Callable[[Tensor], None]]:
    """Yield a function that appends an (H, W, 3) uint8 frame to an H.264 video."""
    with write_atomically(path) as temporary_path, av.open(str(temporary_path), "w") as container:
        stream = container.add_stream(
            "libx264", Fraction(fps).limit_denominator(1001), {"crf": "17", "preset": "veryfast"}
        )
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.pix_fmt = "yuv420p"
        stream.codec_context.colorspace = 6  # BT.601, as in the RGB conversion. Players guess if it is untagged.
        yield lambda frame: container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.numpy(), "rgb24")))
        container.mux(stream.encode())

"""PSNR, SSIM, LPIPS and FID. Images are (3, H, W) in 0..1 unless stated otherwise."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import SplatentError, wrap_load_errors
from ..ops.convolutions import enable_fast_convolutions
from ..ops.images import compute_ssim_map, to_float, to_uint8

VGG_WEIGHTS = "timm/vgg16.tv_in1k"


@dataclass(frozen=True)
class Scores:
    """The field names are the JSON keys of evaluation reports."""

    psnr: float
    ssim: float
    lpips: float | None
    """None if the VGG weights could not be loaded."""

    @classmethod
    def from_mean(cls, scores: Sequence["Scores"]) -> "Scores":
        lpips_values = [score.lpips for score in scores if score.lpips is not None]
        return cls(
            fmean(s.psnr for s in scores), fmean(s.ssim for s in scores), fmean(lpips_values) if lpips_values else None
        )

    def __str__(self) -> str:
        return f"{self.psnr:6.2f} {self.ssim:6.3f} " + (f"{'-':>6}" if self.lpips is None else f"{self.lpips:6.3f}")


def compute_psnr(image: Tensor, photo: Tensor) -> float:
    """Return the PSNR in dB, capped at 100 so that identical images give a finite number for JSON."""
    return float(-10 * (image - photo).square().mean().clamp(min=1e-10).log10())


def compute_ssim(image: Tensor, photo: Tensor) -> float:
    """Return the mean SSIM over the 11×11 windows that lie fully inside the image."""
    return float(compute_ssim_map(image, photo)[..., 5:-5, 5:-5].mean())


def load_lpips(device: torch.device, cache_directory: Path | None = None) -> Any:
    """Load LPIPS-VGG, which takes images in −1..1, with the Hugging Face copy of torchvision's VGG weights."""
    with wrap_load_errors(f"LPIPS with {VGG_WEIGHTS}"), torch.random.fork_rng([]):
        from huggingface_hub import hf_hub_download
        from torchmetrics.functional.image.lpips import _NoTrainLpips

        # The public metric has no `pnet_rand`, so it would download VGG outside `cache_directory`.
        network = _NoTrainLpips(net="vgg", pnet_rand=True, pretrained=False)
        # `weights_only` refuses this pre-1.6 format. The file is part of torchmetrics, and as trusted as its code.
        with (files("torchmetrics") / "functional/image/lpips_models/vgg.pth").open("rb") as linear_weights:
            network.load_state_dict(torch.load(linear_weights, "cpu", weights_only=False), strict=False)
        with safe_open(hf_hub_download(VGG_WEIGHTS, "model.safetensors", cache_dir=cache_directory), "pt") as file:
            names = network.net.state_dict()  # "slice2.5.weight" is torchvision's "features.5.weight"
            network.net.load_state_dict({name: file.get_tensor(f"features.{name.split('.', 1)[1]}") for name in names})
    return network.requires_grad_(False).to(device)


class Scorer:
    """Computes PSNR and SSIM, and also LPIPS if its weights can be loaded."""

    def __init__(self, device: torch.device, cache_directory: Path | None = None) -> None:
        self._device, self.lpips = device, None
        try:
            self.lpips = load_lpips(device, cache_directory)
        except SplatentError as error:
            logging.getLogger("splatent").warning("Splatent: only PSNR and SSIM are measured. %s", error)

    def __call__(self, image: Tensor, photo: Tensor) -> Scores:
        """Score `image` against `photo`, after quantising `image` to 8 bits as saving would."""
        image, photo = to_float(to_uint8(image)).to(self._device), photo.to(self._device)
        with enable_fast_convolutions(self._device):
            distance = None if self.lpips is None else float(self.lpips(2 * image[None] - 1, 2 * photo[None] - 1))
        return Scores(compute_psnr(image, photo), compute_ssim(image, photo), distance)


def load_fid(features: torch.nn.Module | int = 2048) -> Any:
    """Load torchmetrics' FID, by default on the standard 2048 Inception features."""
    with wrap_load_errors("FID's Inception network (it needs the `measure` extra and a download)"):
        from torchmetrics.image.fid import FrechetInceptionDistance

        return FrechetInceptionDistance(features)


def compute_fid(metric: Any, renders: Sequence[Tensor], photos: Sequence[Tensor]) -> float:
    """Return the FID between two sets of (H, W, 3) uint8 images. `metric` is from `load_fid`."""
    metric.reset()
    for real, images in ((False, renders), (True, photos)):
        for image in images:
            metric.update(image.permute(2, 0, 1)[None], real=real)
    return float(metric.compute())

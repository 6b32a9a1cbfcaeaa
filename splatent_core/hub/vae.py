"""Adapts a diffusers AutoencoderKL to the `Vae` protocol."""

from pathlib import Path

import torch
from torch import Tensor

from ..errors import wrap_load_errors
from ..ops.convolutions import enable_fast_convolutions


def choose_vae_dtype(device: torch.device) -> torch.dtype:
    """bf16 if the hardware supports it: on a CPU, 4 to 6 times as fast as fp32 at a cost of 0.01 dB. fp16 overflows."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # The oldest supported torch has no `get_capabilities`, and so uses float32.
        capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
        has_bf16 = device.type == "cpu" and bool(capabilities.get("avx512_bf16"))
    return torch.bfloat16 if has_bf16 else torch.float32


class DiffusersVae:
    is_video = False

    def __init__(self, name: str, device: torch.device) -> None:
        """`name` is a Hugging Face model ID, or a directory that contains a VAE or a whole pipeline."""
        self._device, self._dtype = device, choose_vae_dtype(device)
        self._memory_format = torch.contiguous_format if self._dtype == torch.float32 else torch.channels_last
        with wrap_load_errors(f"The VAE {name}"):
            from diffusers import AutoencoderKL

            subfolder = "vae" if (Path(name) / "vae").is_dir() else None
            model = AutoencoderKL.from_pretrained(
                name, subfolder=subfolder, use_safetensors=True, torch_dtype=self._dtype
            )
        self._model = model.requires_grad_(False).to(device, memory_format=self._memory_format)
        self.channels: int = model.config.latent_channels
        self.ratio: int = 2 ** (len(model.config.block_out_channels) - 1)

    def encode(self, images: Tensor) -> Tensor:
        with enable_fast_convolutions(self._device):
            return self._model.encode(self._cast_input(2 * images - 1)).latent_dist.mean.float().cpu().contiguous()

    def decode(self, latents: Tensor) -> Tensor:
        return (self.decode_signed(latents) / 2 + 0.5).clamp(0, 1).cpu().contiguous()

    def decode_signed(self, latents: Tensor) -> Tensor:
        """Decode to (N, 3, H, W) in about −1..1, on the VAE's device. Differentiable with respect to `latents`."""
        with enable_fast_convolutions(self._device):
            return self._model.decode(self._cast_input(latents)).sample.float()

    def _cast_input(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype, memory_format=self._memory_format)

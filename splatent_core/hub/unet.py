"""Adapts a diffusers UNet to the `Denoiser` protocol."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import wrap_load_errors
from ..ops.convolutions import enable_fast_convolutions
from ..refine.grid import INPUT_FACTOR, LATENT_SCALE, SIGMA, TIMESTEP
from ..refine.weights import HEAD_WIDTH, PROMPT_WIDTH, RefinerWeights, UnetShape, read_refiner

PROMPT_TOKENS = [49406, 9709, 44468, 49407] + [0] * 73
"""SD 2's tokens for "remove degradation"."""
# Activations of SD-Turbo's UNet at half precision, including a safety margin.
_BYTES_PER_TOKEN = 100_000


def create_unet(shape: UnetShape) -> Any:
    from diffusers import UNet2DConditionModel

    prefixes = ["CrossAttn" if has_attention else "" for has_attention in shape.attention]
    return UNet2DConditionModel(
        block_out_channels=shape.widths,
        layers_per_block=shape.layers,
        down_block_types=tuple(f"{prefix}DownBlock2D" for prefix in prefixes),
        up_block_types=tuple(f"{prefix}UpBlock2D" for prefix in reversed(prefixes)),
        attention_head_dim=tuple(width // HEAD_WIDTH for width in shape.widths),  # diffusers' name for the head count
        cross_attention_dim=PROMPT_WIDTH,
        use_linear_projection=True,
    )


def load_unet(weights: RefinerWeights, device: torch.device, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        unet = create_unet(weights.shape)
    weights.require_tensors({name: value.shape for name, value in unet.state_dict().items()})
    unet.load_state_dict({name: value.to(device, dtype) for name, value in weights.tensors.items()}, assign=True)
    return unet


def encode_prompt(base: str) -> Tensor:
    with wrap_load_errors(f"The text encoder of {base}"):
        from transformers import CLIPTextModel

        encoder = CLIPTextModel.from_pretrained(base, subfolder="text_encoder", use_safetensors=True).float()
    with torch.no_grad():
        return encoder(torch.tensor([PROMPT_TOKENS])).last_hidden_state


def estimate_clean_latents(unet: Any, scaled_latents: Tensor, prompt: Tensor) -> Tensor:
    """One denoising step: estimate x₀ from (N, 4, H, W) latents scaled by `LATENT_SCALE`. Training uses it too."""
    context = prompt.expand(len(scaled_latents), -1, -1)
    noise = unet(scaled_latents.to(prompt.dtype), TIMESTEP, context).sample
    return INPUT_FACTOR * scaled_latents - SIGMA * noise.float()


class DiffusersDenoiser:
    def __init__(self, unet: Any, prompt: Tensor) -> None:
        """`prompt` is the (1, 77, 1024) text embedding, with the UNet's device and dtype."""
        self._unet, self._prompt = unet, prompt

    @classmethod
    def from_checkpoint(cls, path: Path, base: str, device: torch.device) -> "DiffusersDenoiser":
        """`base` is read only for its text encoder, and only if the file has no prompt embedding of its own."""
        weights = read_refiner(path)
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        unet = load_unet(weights, device, dtype).eval()
        prompt = encode_prompt(base) if weights.prompt is None else weights.prompt
        return cls(unet, prompt.to(device, dtype))

    @torch.no_grad()
    def __call__(self, grids: Tensor) -> Tensor:
        scaled = grids.to(self._prompt.device) * LATENT_SCALE
        with enable_fast_convolutions(scaled.device):
            return estimate_clean_latents(self._unet, scaled, self._prompt).cpu() / LATENT_SCALE

    def get_batch_size(self, grid: Tensor) -> int:
        if self._prompt.device.type != "cuda":
            return 1  # One grid already saturates all cores.
        return torch.cuda.mem_get_info(self._prompt.device)[0] // (_BYTES_PER_TOKEN * grid[0].numel())

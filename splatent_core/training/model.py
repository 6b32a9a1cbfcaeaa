"""Initialisation and export of the trained UNet."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..errors import SplatentError, wrap_load_errors
from ..hub.unet import PROMPT_TOKENS, create_unet, encode_prompt
from ..refine.weights import HEAD_WIDTH, PROMPT_WIDTH, UnetShape, infer_unet_shape, write_refiner
from ..system.files import write_atomically
from .settings import TrainSettings

LORA_TARGETS = [
    "to_q",
    "to_k",
    "to_v",
    "to_out.0",
    "proj_in",
    "proj_out",
    "ff.net.0.proj",
    "ff.net.2",
    "conv1",
    "conv2",
]


def initialize_model(settings: TrainSettings) -> tuple[Any, Tensor]:
    """Return the UNet, with gradients enabled for the trainable parameters, and its prompt embedding."""
    if settings.from_scratch:
        if settings.lora_rank:
            raise SplatentError("A LoRA needs a trained base, so --lora-rank cannot be combined with --from-scratch.")
        return _create_untrained_unet(settings.from_scratch), torch.zeros(1, len(PROMPT_TOKENS), PROMPT_WIDTH)
    with wrap_load_errors(f"The UNet of {settings.base}"):
        from diffusers import UNet2DConditionModel

        unet = UNet2DConditionModel.from_pretrained(settings.base, subfolder="unet", use_safetensors=True)
    infer_unet_shape(unet.state_dict(), settings.base)
    if settings.lora_rank:
        with wrap_load_errors("peft (install the `train` extra)"):
            from peft import LoraConfig
        unet.requires_grad_(False)
        unet.add_adapter(LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_rank, target_modules=LORA_TARGETS))
    return unet, encode_prompt(settings.base)


def _create_untrained_unet(widths: tuple[int, ...]) -> Any:
    if min(widths) < HEAD_WIDTH or any(width % HEAD_WIDTH or width % widths[0] for width in widths):
        raise SplatentError(
            f"Each --from-scratch width must be a multiple of {HEAD_WIDTH} and of the first. Got {widths}."
        )
    # The first level has no attention: at full resolution, it would dominate the run time.
    unet = create_unet(UnetShape(widths, tuple(level > 0 for level in range(len(widths))), layers=1))
    for name, parameter in unet.named_parameters():
        # With a zero prompt the value weights get no gradient and stay zero, so inference accepts any conditioning.
        if name.endswith("attn2.to_v.weight") or name.startswith("conv_out"):
            torch.nn.init.zeros_(parameter)
    return unet


def export_refiner(unet: Any, prompt: Tensor, output_directory: Path) -> None:
    """Write the merged UNet to refiner.safetensors, and any LoRA to lora.safetensors with ComfyUI's key names."""
    merged = {name.replace(".base_layer", ""): v for name, v in unet.state_dict().items() if ".lora_" not in name}
    with torch.no_grad():
        for name, module in unet.named_modules():
            if hasattr(module, "lora_A"):
                merged[f"{name}.weight"] = merged[f"{name}.weight"] + module.get_delta_weight("default")
    write_refiner(merged, prompt, output_directory / "refiner.safetensors")
    if hasattr(unet, "peft_config"):
        from peft import get_peft_model_state_dict

        # ComfyUI separates the components of a layer's path with underscores.
        named = ((name.rpartition(".lora_"), value) for name, value in get_peft_model_state_dict(unet).items())
        lora = {f"lora_unet_{layer.replace('.', '_')}.lora_{part}": value.cpu() for (layer, _, part), value in named}
        with write_atomically(output_directory / "lora.safetensors") as temporary_path:
            save_file(lora, temporary_path)

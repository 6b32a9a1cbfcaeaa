"""Builds a ComfyUI MODEL from refiner weights, and adapts a MODEL to the core's Denoiser interface."""

from typing import Any

import comfy.model_base
import comfy.model_patcher
import comfy.sample
import comfy.samplers
import comfy.supported_models
import comfy.utils
import torch
from comfy import model_management
from comfy.ldm.modules.attention import attention_pytorch
from torch import Tensor

from ..splatent_core.errors import SplatentError
from ..splatent_core.refine.grid import INPUT_FACTOR, SIGMA
from ..splatent_core.refine.weights import PROMPT_WIDTH, RefinerWeights, UnetShape


def build_model(weights: RefinerWeights, dtype: torch.dtype | None) -> Any:
    """A ModelPatcher for an epsilon-prediction SD 2.1 UNet. With `dtype` None, ComfyUI chooses the dtype.

    ComfyUI's own loader is not used: it guesses the prediction type, ignores missing tensors and copies the others.
    """
    config = comfy.supported_models.SD20(_build_unet_config(weights.shape))
    device, offload_device = model_management.get_torch_device(), model_management.unet_offload_device()
    supported_dtypes = config.supported_inference_dtypes
    parameter_count = sum(tensor.numel() for tensor in weights.tensors.values())
    dtype = dtype or model_management.unet_dtype(model_params=parameter_count, supported_dtypes=supported_dtypes)
    config.set_inference_dtype(dtype, model_management.unet_manual_cast(dtype, device, supported_dtypes))
    model = comfy.model_base.BaseModel(config, comfy.model_base.ModelType.EPS)

    expected_shapes = _get_tensor_shapes(model.diffusion_model)
    name_map = {
        diffusers_name: comfy_name
        for diffusers_name, comfy_name in comfy.utils.unet_to_diffusers(config.unet_config).items()
        if comfy_name in expected_shapes
    }
    weights.require_tensors(
        {diffusers_name: expected_shapes[comfy_name] for diffusers_name, comfy_name in name_map.items()}
    )
    tensors = {
        comfy_name: weights.tensors[diffusers_name].to(offload_device, dtype)
        for diffusers_name, comfy_name in name_map.items()
    }
    model.diffusion_model.load_state_dict(tensors, assign=True)
    return comfy.model_patcher.ModelPatcher(model.to(offload_device), device, offload_device)


def _get_tensor_shapes(network: torch.nn.Module) -> dict[str, torch.Size]:
    """The shape of every tensor that `network` loads. Under DynamicVRAM, linear layers allocate only on load."""
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.Linear) and layer.weight is None:
            shapes[f"{name}.weight"] = torch.Size([layer.out_features, layer.in_features])
            if layer.comfy_need_lazy_init_bias:
                shapes[f"{name}.bias"] = torch.Size([layer.out_features])
    return shapes


def _build_unet_config(shape: UnetShape) -> dict[str, Any]:
    return comfy.supported_models.SD20.unet_config | {
        "image_size": 32,
        "in_channels": 4,
        "out_channels": 4,
        "model_channels": shape.widths[0],
        "channel_mult": [width // shape.widths[0] for width in shape.widths],
        "num_res_blocks": [shape.layers] * len(shape.widths),
        "use_spatial_transformer": True,
        "legacy": False,
        "transformer_depth": [int(has_attention) for has_attention in shape.attention for _ in range(shape.layers)],
        "transformer_depth_middle": 1,
        "transformer_depth_output": [
            int(has_attention) for has_attention in shape.attention for _ in range(shape.layers + 1)
        ],
    }


class ComfyDenoiser:
    """One Euler step to zero noise through ComfyUI's sampler, so that LoRAs, patches and offloading all apply."""

    def __init__(self, model: Any, conditioning: Any) -> None:
        config = model.model.model_config
        if type(config) is not comfy.supported_models.SD20 or config.unet_config["in_channels"] != 4:
            model_family = type(config).__name__
            raise SplatentError(
                f"The MODEL is {model_family}, but Grid Refine needs a refiner of SD-Turbo's (SD 2.1's) family."
            )
        for embedding, _ in conditioning:
            if embedding.shape[-1] != PROMPT_WIDTH:
                widths = f"{embedding.shape[-1]} wide, but SD-Turbo's text encoder gives {PROMPT_WIDTH}"
                raise SplatentError(f"The CONDITIONING is from another model: it is {widths}.")
        self._model, self._conditioning = model.clone(), conditioning
        epsilon = comfy.model_base.model_sampling(config, comfy.model_base.ModelType.EPS)
        self._model.add_object_patch("model_sampling", epsilon)
        if model.load_device.type == "cpu":
            # ComfyUI's CPU attention materialises as much of the attention matrix as fits. torch's SDPA does not.
            options = self._model.model_options["transformer_options"]
            options["optimized_attention_override"] = lambda _, *args, **kwargs: attention_pytorch(*args, **kwargs)

    def __call__(self, grids: Tensor) -> Tensor:
        sampler, sigmas = comfy.samplers.sampler_object("euler"), torch.tensor([SIGMA, 0.0])
        conditioning, no_noise = self._conditioning, torch.zeros_like(grids)
        denoised = comfy.sample.sample_custom(
            self._model,
            no_noise,
            1.0,
            sampler,
            sigmas,
            conditioning,
            [],
            INPUT_FACTOR * grids,
            disable_pbar=True,
            seed=0,
        )
        return denoised.float().cpu()

    def get_batch_size(self, grid: Tensor) -> int:
        model = self._model
        if model.load_device.type == "cpu":
            return 1  # One grid already saturates all cores.
        free_bytes = model_management.get_free_memory(model.load_device) - (model.model_size() - model.loaded_size())
        return int(free_bytes / (1.5 * model.memory_required([1, *grid.shape])))

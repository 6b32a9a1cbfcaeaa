"""Test-only nodes that create unusual inputs and mock models, patch the server, and save any output."""

import sys
import uuid
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import folder_paths
import torch
from comfy_api.latest import ComfyExtension, io

from .models import (
    create_family_model,
    create_family_vae,
    mock_large_encoders,
    write_depth_model,
    write_klein,
    write_moge,
    write_sd15,
    write_uni3c,
    write_wan,
)


def define_node(name, inputs, outputs, execute, **options):
    def define_schema(cls):
        return io.Schema(node_id=name, inputs=inputs, outputs=outputs, **options)

    methods = {"define_schema": define_schema, "execute": lambda cls, **values: execute(**values)}
    return type(name, (io.ComfyNode,), {key: classmethod(method) for key, method in methods.items()})


def save_value(value):
    name = f"{uuid.uuid4().hex}.pt"
    torch.save(value, Path(folder_paths.get_output_directory(), name))
    return io.NodeOutput(ui={"files": [{"filename": name, "subfolder": "", "type": "output"}]})


def create_conditioning(width):
    return io.NodeOutput([[torch.randn(1, 77, width, generator=torch.Generator().manual_seed(0)), {}]])


def create_sdxl_model():
    import comfy.model_patcher
    import comfy.supported_models

    model = torch.nn.Module()
    model.model_config = comfy.supported_models.SDXL(comfy.supported_models.SDXL.unet_config)
    return io.NodeOutput(comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu")))


def create_mismatched_vae(vae):
    import comfy.sd

    weights = vae.get_sd()
    return io.NodeOutput(comfy.sd.VAE(weights | {"quant_conv.weight": -weights["quant_conv.weight"]}))


@cache
def write_template_models():
    """Add the models that only the shipped workflows use."""
    for write_model in (write_moge, write_uni3c, write_klein, mock_large_encoders):
        write_model()
    return io.NodeOutput()


def load_value(name):
    return io.NodeOutput(torch.load(Path(folder_paths.get_input_directory(), name)))


def find_pack_module(suffix):
    (module,) = (module for name, module in sys.modules.items() if "Splatent" in name and name.endswith(suffix))
    return module


_machine_patches = ExitStack()


def patch_machine(device, driver):
    """Mock the device and driver for Splatent only, so the VAE still runs. An empty `device` undoes the patches."""
    _machine_patches.close()
    runtime = find_pack_module("nodes.runtime")
    if device:
        attributes = vars(runtime.model_management) | {"get_torch_device": lambda: torch.device(device)}
        for patcher in (
            patch.object(runtime, "model_management", SimpleNamespace(**attributes | {"free_memory": lambda *_: None})),
            patch.object(find_pack_module("raster.machine"), "get_driver_version", lambda: (driver, 0)),
            patch.object(find_pack_module("raster.backends"), "_backend_cache", {}),
            patch.object(torch.cuda, "get_device_name", lambda device: "A card"),
            patch.object(torch.cuda, "get_device_capability", lambda device: (8, 9)),
        ):
            _machine_patches.enter_context(patcher)
    return io.NodeOutput()


_dynamic_vram_patches = ExitStack()


def set_dynamic_vram(enabled):
    """Toggle ComfyUI's DynamicVRAM. Its memory-mapped loader needs CUDA, so a plain loader replaces it."""
    from safetensors.torch import load_file

    _dynamic_vram_patches.close()
    if enabled:
        _dynamic_vram_patches.enter_context(patch("comfy.memory_management.aimdo_enabled", True))
        _dynamic_vram_patches.enter_context(patch("comfy.utils.load_safetensors", lambda path: (load_file(path), {})))
    return io.NodeOutput()


def limit_preset_steps():
    """Reduce the `fast` and `balanced` presets to 60 steps and 5,000 Gaussians."""
    presets = find_pack_module("fit.presets").PRESETS
    presets["fast"] = replace(presets["fast"], steps=60, fine_steps=0, max_gaussians=5_000, learning_rate_scale=1.0)
    presets["balanced"] = presets["fast"]
    return io.NodeOutput()


def set_paper_steps(steps):
    presets = find_pack_module("fit.presets").PRESETS
    presets["paper"] = replace(presets["paper"], steps=steps)
    return io.NodeOutput()


class ProbeExtension(ComfyExtension):
    async def get_node_list(self):
        return [
            define_node("ProbeSave", [io.AnyType.Input("value")], [], save_value, is_output_node=True),
            define_node("ProbePrompt", [io.Int.Input("width")], [io.Conditioning.Output()], create_conditioning),
            define_node(
                "ProbeText", [io.String.Input("text")], [io.AnyType.Output()], lambda text: io.NodeOutput(text)
            ),
            define_node("ProbeSdxl", [], [io.Model.Output()], create_sdxl_model),
            define_node("ProbeOtherVae", [io.Vae.Input("vae")], [io.Vae.Output()], create_mismatched_vae),
            define_node("ProbeWriteSd15", [], [], write_sd15, is_output_node=True),
            define_node("ProbeWriteDepthModel", [], [], write_depth_model, is_output_node=True),
            define_node("ProbeWriteWan", [], [], write_wan, is_output_node=True),
            define_node("ProbeWriteTemplateModels", [], [], write_template_models, is_output_node=True),
            define_node("ProbeVae", [io.String.Input("family")], [io.Vae.Output()], create_family_vae),
            define_node("ProbeModel", [io.String.Input("family")], [io.Model.Output()], create_family_model),
            define_node("ProbeLoad", [io.String.Input("name")], [io.AnyType.Output()], load_value),
            define_node(
                "ProbeNoise",
                [io.Noise.Input("noise"), io.Latent.Input("latent")],
                [io.AnyType.Output()],
                lambda noise, latent: io.NodeOutput(noise.generate_noise(latent)),
            ),
            define_node(
                "ProbeMachine",
                [io.String.Input("device"), io.Int.Input("driver")],
                [],
                patch_machine,
                is_output_node=True,
            ),
            define_node("ProbeDynamicVram", [io.Boolean.Input("enabled")], [], set_dynamic_vram, is_output_node=True),
            define_node(
                "ProbePaperSteps", [io.Int.Input("steps", max=10_000)], [], set_paper_steps, is_output_node=True
            ),
            define_node("ProbeShortenPresets", [], [], limit_preset_steps, is_output_node=True),
        ]


async def comfy_entrypoint():
    return ProbeExtension()

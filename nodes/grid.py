"""Load Refiner and Grid Refine."""

import os
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy_api.latest import io

from ..splatent_core.cameras import Cameras
from ..splatent_core.errors import SplatentError
from ..splatent_core.progress import map_progress_range
from ..splatent_core.refine.calibration import calibrate_gain
from ..splatent_core.refine.grid import (
    DEFAULT_REFERENCE_COUNT,
    refine_latents,
    require_sd_latents,
    validate_grid_inputs,
)
from ..splatent_core.refine.weights import REFINER_SUFFIXES, read_refiner
from ..splatent_core.scene import Scene
from ..splatent_core.splat import Splatter
from ..splatent_core.system.allowed_roots import is_safe_relative_path
from .frontend import with_node_reporting
from .runtime import create_node_progress, prepare_node_backend
from .sockets import CATEGORY, Latent, create_cameras_input, create_scene_input, unwrap_latent, wrap_latent
from .unet import ComfyDenoiser, build_model

_MODEL_DIRECTORY = "diffusion_models"
_PAPER_CHECKPOINT, _PAPER_CHECKPOINT_ALIAS = "splatent_checkpoint.pkl", "splatent_checkpoint.pt"
"""The frontend's Missing Models panel ignores .pkl files, so the workflow template uses the .pt alias."""
_DTYPES = {
    "default": None,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8_e4m3fn": torch.float8_e4m3fn,
}


def _resolve_refiner_path(name: str) -> Path:
    path = folder_paths.get_full_path(_MODEL_DIRECTORY, name) if is_safe_relative_path(name) else None
    if path is None and name == _PAPER_CHECKPOINT_ALIAS:
        path = folder_paths.get_full_path(_MODEL_DIRECTORY, _PAPER_CHECKPOINT)
    if path is None:
        raise SplatentError(f"There is no refiner {name!r} in models/{_MODEL_DIRECTORY}.")
    return Path(path)


class LoadRefiner(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = [
            name for name in folder_paths.get_filename_list(_MODEL_DIRECTORY) if name.lower().endswith(REFINER_SUFFIXES)
        ]
        files = sorted({*files, _PAPER_CHECKPOINT_ALIAS} if _PAPER_CHECKPOINT in files else files)
        return io.Schema(
            node_id="SplatentLoadRefiner",
            display_name="Load Refiner",
            category=f"{CATEGORY}/frames",
            search_aliases=["sd-turbo"],
            description="Loads the authors' checkpoint, or a refiner from `splatent train`. No code in it runs.",
            inputs=[
                io.Combo.Input("refiner", files, tooltip=f"A .pkl or .safetensors file in models/{_MODEL_DIRECTORY}."),
                io.Combo.Input(
                    "weight_dtype",
                    list(_DTYPES),
                    optional=True,
                    tooltip="default is ComfyUI's choice for the device. fp32 is the paper's, at twice the memory.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="For Grid Refine. Native LoRA loaders work on it.")],
        )

    @classmethod
    def fingerprint_inputs(cls, refiner: str, weight_dtype: str = "default") -> int:
        """The modification time, because training overwrites its checkpoint under the same name."""
        return os.stat(_resolve_refiner_path(refiner)).st_mtime_ns

    @classmethod
    @with_node_reporting
    def execute(cls, refiner: str, weight_dtype: str = "default") -> io.NodeOutput:
        return io.NodeOutput(build_model(read_refiner(_resolve_refiner_path(refiner)), _DTYPES[weight_dtype]))


class GridRefine(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentGridRefine",
            display_name="Grid Refine SD-Turbo",
            category=f"{CATEGORY}/frames",
            search_aliases=["novel view", "sd-turbo", "paper"],
            description="The paper's refiner: one UNet pass over a grid of each latent and its nearest input views.",
            inputs=[
                io.Model.Input("model", tooltip="From Load Refiner."),
                io.Conditioning.Input("conditioning", tooltip='"remove degradation", by SD-Turbo\'s text encoder.'),
                io.Latent.Input("latent", tooltip="One SD latent a camera, usually from Splat Latent Camera."),
                create_scene_input(),
                create_cameras_input(),
                io.Int.Input(
                    "references",
                    default=DEFAULT_REFERENCE_COUNT,
                    min=0,
                    max=5,
                    tooltip="0, 1, 3 or 5 input views in each grid. In the paper, 5 take longer and add little to 3.",
                ),
                io.Float.Input(
                    "input_gain",
                    default=0.0,
                    min=0.0,
                    max=4.0,
                    step=0.01,
                    optional=True,
                    tooltip="Multiplies the latent first. 0 finds the best gain on the scene's own inputs, for up to "
                    "15 more UNet passes, and logs it. 1 is the paper's step as it stands.",
                ),
            ],
            outputs=[io.Latent.Output(tooltip="Sharp latents.")],
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls,
        model: Any,
        conditioning: Any,
        latent: Latent,
        scene: Scene,
        cameras: Cameras,
        references: int,
        input_gain: float = 0.0,
    ) -> io.NodeOutput:
        (latents, latent_fingerprint), progress = unwrap_latent(latent), create_node_progress()
        validate_grid_inputs(latents, scene, cameras, references)
        require_sd_latents(scene)
        if latent_fingerprint is not None:
            scene.encoding.vae.require_same_space(latent_fingerprint, "the scene", "The LATENT's VAE")
        denoiser = ComfyDenoiser(model, conditioning)
        if not input_gain:
            splatter = Splatter(scene, prepare_node_backend(progress))
            input_gain = calibrate_gain(denoiser, splatter, references, map_progress_range(progress, 0, 0.3))
            progress = map_progress_range(progress, 0.3, 1)
        refined = refine_latents(denoiser, latents, scene, cameras, references, input_gain, progress)
        return io.NodeOutput(latent | wrap_latent(refined, scene.encoding.vae))

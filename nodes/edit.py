"""Repaint Scene, Add Views and Encode Scene."""

from typing import Any

import torch
from comfy_api.latest import io
from torch import Tensor

from ..splatent_core.cameras import Cameras
from ..splatent_core.edit.encoding import encode_scene
from ..splatent_core.edit.extend import add_views
from ..splatent_core.edit.repaint import repaint_scene
from ..splatent_core.fit.presets import DEFAULT_EXTEND_STEPS
from ..splatent_core.scene import Scene
from .frontend import with_node_reporting
from .runtime import ComfyVae, create_node_progress, prepare_node_backend
from .sockets import (
    CATEGORY,
    CamerasIO,
    Latent,
    SceneIO,
    create_scene_input,
    reject_mixed_sizes,
    require_decodable,
    unwrap_latent,
    wrap_latent,
)


class RepaintScene(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentRepaintScene",
            display_name="Repaint Scene",
            category=f"{CATEGORY}/edit",
            search_aliases=["restyle", "paint", "texture"],
            description="Gives a scene the look of edited views, and keeps its geometry.",
            inputs=[
                create_scene_input(),
                io.Latent.Input("latent", tooltip="All the scene's views in order, or one for each of `cameras`."),
                io.Vae.Input("vae", tooltip="The VAE of `latent`. It becomes the scene's."),
                CamerasIO.Input(
                    "cameras", optional=True, tooltip="Of a few edited views. What changed in them is carried over."
                ),
                io.Mask.Input(
                    "mask", optional=True, tooltip="What to carry over. Without it, that is found by comparing."
                ),
            ],
            outputs=[SceneIO.Output(display_name="scene", tooltip="With the edited views as its references.")],
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls, scene: Scene, latent: Latent, vae: Any, cameras: Cameras | None = None, mask: Tensor | None = None
    ) -> io.NodeOutput:
        adapter, progress = ComfyVae(vae), create_node_progress()
        require_decodable(latent, adapter)
        masks = None if mask is None else mask.reshape(-1, *mask.shape[-2:]).cpu()
        latents, backend = unwrap_latent(latent)[0], prepare_node_backend(progress)
        return io.NodeOutput(repaint_scene(scene, latents, adapter, backend, cameras, progress, masks))


class AddViews(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentAddViews",
            display_name="Add Views",
            category=f"{CATEGORY}/edit",
            search_aliases=["inpaint", "fill holes", "extend"],
            description="Makes frames into further inputs and continues the fit, so that a filled hole stays filled.",
            inputs=[
                create_scene_input(),
                CamerasIO.Input("cameras", tooltip="The cameras that the frames were rendered from."),
                io.Image.Input("images", tooltip="One refined or inpainted frame a camera."),
                io.Int.Input(
                    "steps",
                    default=DEFAULT_EXTEND_STEPS,
                    min=1,
                    max=10_000,
                    tooltip="Of the fit. Many new views need more.",
                ),
                io.Vae.Input("vae", optional=True, tooltip="The scene's VAE, if the scene has latents."),
            ],
            outputs=[SceneIO.Output(display_name="scene", tooltip="With the frames among its views.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, cameras: Cameras, images: Tensor, steps: int, vae: Any = None) -> io.NodeOutput:
        adapter, progress = None if vae is None else ComfyVae(vae), create_node_progress()
        frames = images[..., :3].movedim(-1, 1).float()
        backend = prepare_node_backend(progress)
        return io.NodeOutput(add_views(scene, cameras, frames, backend, adapter, steps, progress))


class EncodeScene(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentEncodeScene",
            display_name="Encode Scene",
            category=f"{CATEGORY}/edit",
            search_aliases=["change vae", "vae encode", "latent"],
            description="Gives a scene the latents of a VAE, with no fit. Its photos and geometry are kept.",
            inputs=[
                create_scene_input(),
                io.Vae.Input("vae", tooltip="Any image or video VAE. It becomes the scene's."),
            ],
            outputs=[
                SceneIO.Output(display_name="scene", tooltip="With latents of this VAE."),
                io.Latent.Output(tooltip="Of its captured views, for a sampler and then Repaint Scene."),
            ],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, vae: Any) -> io.NodeOutput:
        progress = create_node_progress()
        scene = encode_scene(scene, ComfyVae(vae), prepare_node_backend(progress), progress)
        latents = [scene.encoding.latents[index] for index in scene.views.captured_indices]
        blocker = reject_mixed_sizes(scene.views.captured_cameras, output_index=1)
        return io.NodeOutput(scene, blocker or wrap_latent(torch.stack(latents), scene.encoding.vae))

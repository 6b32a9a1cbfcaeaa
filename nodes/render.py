"""Splat Latent Camera, Reference Refine and Decode."""

from typing import Any

import torch
from comfy_api.latest import io

from ..splatent_core.cameras import Cameras
from ..splatent_core.errors import SplatentError
from ..splatent_core.progress import Progress, track_progress
from ..splatent_core.refine.passes import PassSettings
from ..splatent_core.refine.renderer import Renderer, RenderOptions
from ..splatent_core.refine.stacking import StackedFrames, stack_frames
from ..splatent_core.scene import NOT_ENCODED_MESSAGE, Scene
from ..splatent_core.splat import Splatter
from ..splatent_core.vae import VaeFingerprint
from .connections import is_output_required
from .frames import FrameNode, create_frame_outputs, create_pass_inputs, get_connected_passes, wrap_frames
from .frontend import with_node_reporting
from .runtime import ComfyVae, create_node_progress, prepare_node_backend
from .sockets import CATEGORY, Latent, create_cameras_input, create_scene_input, require_decodable

_FRAMES_PER_DECODE = 2
_NO_VAE_MESSAGE = "Connect a VAE to Reference Refine's `vae` input to get a LATENT, or use the IMAGE."


def _render_frames(scene: Scene, cameras: Cameras, options: RenderOptions, progress: Progress) -> StackedFrames:
    renderer = Renderer(Splatter(scene, prepare_node_backend(progress)), options)
    return stack_frames(renderer, cameras, get_connected_passes(), progress)


class SplatCamera(FrameNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentSplatCamera",
            display_name="Splat Latent Camera",
            category=f"{CATEGORY}/frames",
            search_aliases=["render", "novel view"],
            description="Renders the Gaussians' latents with no VAE: very fast, and soft until it is refined.",
            inputs=[create_scene_input(), create_cameras_input(), *create_pass_inputs()],
            outputs=create_frame_outputs("Soft latents. Needs a scene of encoded views.", "The Gaussians' colour."),
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, cameras: Cameras, **settings: Any) -> io.NodeOutput:
        progress = create_node_progress()
        frames = _render_frames(scene, cameras, RenderOptions("none", settings=PassSettings(**settings)), progress)
        return wrap_frames(frames, scene.views.encoding.vae if scene.views.encoding else None, NOT_ENCODED_MESSAGE)


class ReferenceRefine(FrameNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentReferenceRefine",
            display_name="Reference Refine",
            category=f"{CATEGORY}/frames",
            search_aliases=["render", "novel view", "depth", "holes"],
            description="Sharp frames from any camera, with detail warped in from the nearest photos. Needs no model.",
            inputs=[
                create_scene_input(),
                create_cameras_input(),
                io.Vae.Input(
                    "vae", optional=True, tooltip="Any VAE, for the LATENT. Without one, this is much faster."
                ),
                io.Boolean.Input(
                    "as_clip",
                    default=False,
                    optional=True,
                    tooltip="Encodes the path as one clip, for a video model's sampler. Needs a video VAE.",
                ),
                *create_pass_inputs(),
            ],
            outputs=create_frame_outputs("Sharp latents. Needs `vae`.", "The sharp frames, before the VAE."),
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls, scene: Scene, cameras: Cameras, vae: Any = None, as_clip: bool = False, **settings: Any
    ) -> io.NodeOutput:
        if vae is None and is_output_required(0):
            raise SplatentError(_NO_VAE_MESSAGE)
        progress, adapter = create_node_progress(), None if vae is None else ComfyVae(vae)
        if adapter and as_clip and not adapter.is_video:
            raise SplatentError("This VAE is for still images. Turn `as_clip` off, or connect a video model's VAE.")
        cameras = cameras.crop_to_multiple(adapter.ratio if adapter else 1)
        options = RenderOptions(vae=None if as_clip else adapter, settings=PassSettings(**settings))
        frames = _render_frames(scene, cameras, options, progress)
        if adapter and as_clip:
            frames = frames._replace(latents=adapter.encode_clip(frames.flatten_images()))
        fingerprint = VaeFingerprint.from_vae(adapter) if adapter else None
        return wrap_frames(frames, fingerprint, _NO_VAE_MESSAGE)


class Decode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentDecode",
            display_name="Decode",
            category=f"{CATEGORY}/frames",
            search_aliases=["vae decode"],
            description="VAE Decode for long paths: a few frames at a time, with progress, and a check of the VAE.",
            inputs=[
                io.Latent.Input("latent", tooltip="A batch of frames."),
                io.Vae.Input("vae", tooltip="The VAE that the latents were made with."),
            ],
            outputs=[io.Image.Output(tooltip="One image a latent.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, latent: Latent, vae: Any) -> io.NodeOutput:
        adapter, latents = ComfyVae(vae), latent["samples"]
        require_decodable(latent, adapter)
        if latents.ndim == 5 and latents.shape[2] > 1:  # A clip's frames are interdependent: decode at once.
            return io.NodeOutput(adapter.decode(latents).movedim(1, -1))
        images = torch.empty(0)
        for start in track_progress(range(0, len(latents), _FRAMES_PER_DECODE), create_node_progress()):
            decoded = adapter.decode(latents[start : start + _FRAMES_PER_DECODE]).movedim(1, -1)
            images = images if start else torch.empty(len(latents), *decoded.shape[1:])
            images[start : start + len(decoded)] = decoded
        return io.NodeOutput(images)

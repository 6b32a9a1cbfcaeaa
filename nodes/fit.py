"""Encode Latents and Fit Latent Gaussians."""

from typing import Any

import torch
from comfy_api.latest import io

from ..splatent_core.fit.fitting import fit
from ..splatent_core.media.depth_priors import convert_depth_batch
from ..splatent_core.raster.backends import describe_backend
from ..splatent_core.views import Views
from .frontend import send_node_message, set_node_text, with_node_reporting
from .runtime import ComfyVae, create_node_progress, prepare_node_backend
from .sockets import CATEGORY, SceneIO, ViewsIO, create_fit_inputs, reject_mixed_sizes, wrap_latent


class EncodeLatents(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentEncodeLatents",
            display_name="Encode Latents",
            category=f"{CATEGORY}/load",
            search_aliases=["vae encode", "latent"],
            description="Encodes the views, so that Gaussians can carry latents. Reference Refine does not need it.",
            inputs=[
                ViewsIO.Input("views", tooltip="From Load Views."),
                io.Vae.Input("vae", tooltip="Any image or video VAE. Grid Refine needs Stable Diffusion's."),
            ],
            outputs=[
                ViewsIO.Output(display_name="views", tooltip="The views with their latents."),
                io.Latent.Output(tooltip="The views' latents, as one batch."),
            ],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, views: Views, vae: Any) -> io.NodeOutput:
        views = views.encode_latents(ComfyVae(vae), create_node_progress())
        assert views.encoding is not None
        blocker = reject_mixed_sizes(views.cameras, output_index=1)
        return io.NodeOutput(views, blocker or wrap_latent(torch.stack(views.encoding.latents), views.encoding.vae))


class FitGaussians(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentFitGaussians",
            display_name="Fit Latent Gaussians",
            category=f"{CATEGORY}/scene",
            search_aliases=["3d", "gaussian splatting", "train", "reconstruct"],
            description="Fits 3D Gaussians to the views. They carry latents if the views are encoded.",
            inputs=[
                ViewsIO.Input("views", tooltip="From Load Views or Encode Latents."),
                *create_fit_inputs(),
                io.MultiType.Input(
                    "depth",
                    [io.Custom("DA3_GEOMETRY"), io.Custom("MOGE_GEOMETRY"), io.Image],
                    optional=True,
                    tooltip="Depth Anything 3, MoGe or any depth IMAGE of the views' photos. It improves blank walls.",
                ),
                io.Boolean.Input(
                    "keep_moving",
                    default=False,
                    optional=True,
                    tooltip="Keeps moving objects and burnt-in text in the frames. Use it if the subject itself moves.",
                ),
            ],
            outputs=[SceneIO.Output(display_name="scene", tooltip="Gaussians and views: all that rendering needs.")],
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls, views: Views, preset: str, seed: int, depth: Any = None, keep_moving: bool = False
    ) -> io.NodeOutput:
        depth_priors = None if depth is None else convert_depth_batch(depth, views.cameras)
        progress = create_node_progress()
        backend = prepare_node_backend(progress)
        set_node_text(f"Fitting on {describe_backend(backend)}")
        scene = fit(views, backend, preset, seed, progress, depth_priors, keep_moving)
        send_node_message(f"Fitted on {describe_backend(backend)}")
        return io.NodeOutput(scene)

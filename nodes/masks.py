"""Mask Views and Erase Object."""

from comfy_api.latest import io
from torch import Tensor

from ..splatent_core.cameras import Cameras
from ..splatent_core.edit.erase import erase_object
from ..splatent_core.edit.view_masks import MASK_MODES, mask_views
from ..splatent_core.scene import Scene
from ..splatent_core.views import Views
from .frontend import with_node_reporting
from .runtime import create_node_progress, prepare_node_backend
from .sockets import CATEGORY, CamerasIO, SceneIO, ViewsIO, create_scene_input


class MaskViews(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentMaskViews",
            display_name="Mask Views",
            category=f"{CATEGORY}/edit",
            search_aliases=["segment", "ignore", "remove people", "watermark"],
            description="Excludes masked pixels of the photos from the fit, from frames and from saved scenes.",
            inputs=[
                ViewsIO.Input("views", tooltip="From Load Views, before Encode Latents."),
                io.Mask.Input("mask", tooltip="One for all views, one for each, or one for each frame of the video."),
                io.Combo.Input("mode", list(MASK_MODES), tooltip="What happens to the white part of the mask."),
            ],
            outputs=[ViewsIO.Output(display_name="views", tooltip="For Encode Latents or Fit Latent Gaussians.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, views: Views, mask: Tensor, mode: str) -> io.NodeOutput:
        return io.NodeOutput(mask_views(views, mask.reshape(-1, *mask.shape[-2:]), mode))


class EraseObject(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentEraseObject",
            display_name="Erase Object",
            category=f"{CATEGORY}/edit",
            search_aliases=["remove", "delete", "clean plate"],
            description="Removes a masked object from the Gaussians and from every photo. What no photo saw is a hole.",
            inputs=[
                create_scene_input(),
                CamerasIO.Input("cameras", tooltip="Of the photos or frames that were masked."),
                io.Mask.Input("mask", tooltip="White on the object, one for each camera. Two sides are more exact."),
            ],
            outputs=[SceneIO.Output(display_name="scene", tooltip="Without the object, and without latents.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, cameras: Cameras, mask: Tensor) -> io.NodeOutput:
        masks, progress = mask.reshape(-1, *mask.shape[-2:]), create_node_progress()
        return io.NodeOutput(erase_object(scene, cameras, masks, prepare_node_backend(progress), progress))

"""Conversions to and from ComfyUI's native SPLAT type."""

from typing import Any

from comfy_api.latest import Types, io

from ..splatent_core.bake.baking import bake_splat
from ..splatent_core.bake.presets import DEFAULT_QUALITY, MAX_GAUSSIAN_COUNT, MAX_SH_DEGREE, QUALITIES
from ..splatent_core.direct.upright import to_export_space, to_upright_gaussians
from ..splatent_core.fit.imported import create_scene_from_splat
from ..splatent_core.gaussians import Gaussians
from ..splatent_core.raster.backends import describe_backend
from ..splatent_core.scene import Scene
from ..splatent_core.views import Views
from .frontend import send_node_message, set_node_text, with_node_reporting
from .native3d import compute_initial_camera
from .runtime import create_node_progress, prepare_node_backend
from .sockets import CATEGORY, SceneIO, ViewsIO, create_scene_input


def _wrap_splat(scene: Scene, gaussians: Gaussians) -> io.NodeOutput:
    """Return upright `gaussians` as a SPLAT, with the camera that the viewer starts at."""
    opacities = gaussians.opacities[:, None]
    tensors = gaussians.means, gaussians.scales, gaussians.quaternions, opacities, gaussians.colour_sh
    splat = Types.SPLAT(*(tensor[None].contiguous() for tensor in tensors))
    return io.NodeOutput(splat, ui={"first_shot": [compute_initial_camera(scene)]})


def convert_splat_to_gaussians(splat: Any) -> Gaussians:
    """Return the first splat of a SPLAT batch, on the CPU."""
    gaussian_count = None if splat.counts is None else int(splat.counts[0])
    tensors = splat.positions, splat.scales, splat.rotations, splat.opacities[..., 0], splat.sh[:, :, :16]
    gaussians = Gaussians(*(tensor[0, :gaussian_count].float().cpu() for tensor in tensors))
    if len(splat.positions) > 1:
        send_node_message(f"This is the first of a batch of {len(splat.positions)} splats.")
    return gaussians


class SceneToSplat(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentSceneToSplat",
            display_name="Scene to Splat",
            category=f"{CATEGORY}/scene",
            search_aliases=["export", "ply", "3d viewer"],
            description="The Gaussians as ComfyUI's SPLAT: upright, with the subject at the origin.",
            inputs=[create_scene_input()],
            outputs=[io.Splat.Output(tooltip="For Render Splat and Create 3D File. Bake Splat gives a sharper one.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene) -> io.NodeOutput:
        return _wrap_splat(scene, to_upright_gaussians(scene))


class BakeSplat(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentBakeSplat",
            display_name="Bake Splat",
            category=f"{CATEGORY}/scene",
            search_aliases=["export", "ply", "train", "3dgs", "gaussian splat"],
            description="Trains the scene on into a SPLAT that is sharp at the photos' size in any viewer.",
            inputs=[
                create_scene_input(),
                io.Combo.Input(
                    "quality",
                    list(QUALITIES),
                    default=DEFAULT_QUALITY,
                    tooltip="Each takes about four times as long as the one before. Without a GPU, start with `draft`.",
                ),
                io.Int.Input(
                    "max_gaussians",
                    default=0,
                    min=0,
                    max=MAX_GAUSSIAN_COUNT,
                    step=1_000,
                    tooltip="Fewer give a smaller, softer file. 0 follows `quality` and the size of the capture.",
                ),
                io.Int.Input(
                    "sh_degree",
                    default=MAX_SH_DEGREE,
                    min=0,
                    max=MAX_SH_DEGREE,
                    tooltip="How much colour may change with the view, as on gloss. 0 gives a quarter of the file.",
                ),
            ],
            outputs=[io.Splat.Output(tooltip="For Render Splat and Create 3D File. With a subject set, only that.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, quality: str, max_gaussians: int, sh_degree: int) -> io.NodeOutput:
        progress = create_node_progress()
        backend = prepare_node_backend(progress)
        set_node_text(f"Baking on {describe_backend(backend)}")
        gaussians = bake_splat(scene, backend, quality, max_gaussians, sh_degree, progress)
        send_node_message(f"Baked {len(gaussians):,} Gaussians on {describe_backend(backend)}")
        return _wrap_splat(scene, to_export_space(scene, gaussians))


class SceneFromSplat(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentSceneFromSplat",
            display_name="Scene from Splat",
            category=f"{CATEGORY}/scene",
            search_aliases=["import", "ply", "3dgs", "gaussian splat"],
            description="Gives any SPLAT this pack's cameras, passes and LATENTs.",
            inputs=[
                io.Splat.Input("splat", tooltip="Trained elsewhere, or made from one image. Of a batch, the first."),
                ViewsIO.Input("views", optional=True, tooltip="Photos in the splat's space, which sharpen its frames."),
            ],
            outputs=[SceneIO.Output(display_name="scene", tooltip="In the splat's own space.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, splat: Any, views: Views | None = None) -> io.NodeOutput:
        gaussians = convert_splat_to_gaussians(splat)
        progress = create_node_progress()
        return io.NodeOutput(create_scene_from_splat(gaussians, prepare_node_backend(progress), views, progress))

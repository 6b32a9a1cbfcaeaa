"""Set Subject and Crop Scene."""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from comfy_api.latest import io
from torch import Tensor

from ..splatent_core.cameras import Cameras
from ..splatent_core.direct.crop import Box, crop_scene
from ..splatent_core.direct.crop_preview import draw_crop_preview
from ..splatent_core.direct.subject import parse_colour, set_subject
from ..splatent_core.scene import Scene
from ..splatent_core.splat import Splatter
from .frontend import with_node_reporting
from .runtime import create_node_progress, prepare_node_backend
from .sockets import CATEGORY, CamerasIO, SceneIO, create_scene_input


class _Isolation(NamedTuple):
    cameras: Cameras | None
    mask: Tensor | None
    scene: Scene


_isolations: WeakKeyDictionary[Scene, _Isolation] = WeakKeyDictionary()
"""The latest result for each input scene that ComfyUI still holds, so that a new background or shadow is instant."""


class SetSubject(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentSetSubject",
            display_name="Set Subject",
            category=f"{CATEGORY}/edit",
            search_aliases=["isolate", "cut out", "remove background", "turntable", "product", "shadow"],
            description="Says what orbits circle and keep in frame, and can show that alone.",
            inputs=[
                create_scene_input(),
                CamerasIO.Input("cameras", optional=True, tooltip="The camera of each mask."),
                io.Mask.Input("mask", optional=True, tooltip="White on the subject. Without it, the geometry decides."),
                io.Boolean.Input("isolate", default=False, optional=True, tooltip="Takes all else away."),
                io.String.Input(
                    "background",
                    default="white",
                    optional=True,
                    tooltip="For `isolate`: a name, a code such as #00ff00, or transparent.",
                ),
                io.Float.Input(
                    "length",
                    default=0.0,
                    min=0.0,
                    max=1e4,
                    step=0.001,
                    optional=True,
                    tooltip="The subject's longest side in metres, such as a can's height. Exports are then in metres.",
                ),
                io.Float.Input(
                    "shadow",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.05,
                    optional=True,
                    tooltip="For `isolate`: how dark a soft shadow beneath the subject is. 0.6 suits a product shot.",
                ),
            ],
            outputs=[SceneIO.Output(display_name="scene", tooltip="With its subject.")],
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls,
        scene: Scene,
        cameras: Cameras | None = None,
        mask: Tensor | None = None,
        isolate: bool = False,
        background: str = "white",
        length: float = 0.0,
        shadow: float = 0.0,
    ) -> io.NodeOutput:
        colour, progress = parse_colour(background) if isolate else None, create_node_progress()
        source, masks = scene, None if mask is None else mask.reshape(-1, *mask.shape[-2:])
        length = length or (scene.subject_length if mask is None else 0.0)
        if isolate and (latest := _isolations.get(scene)) and latest.cameras is cameras and latest.mask is mask:
            source, masks = replace(latest.scene, subject_length=length), None
        splatter = Splatter(source, prepare_node_backend(progress))
        result = set_subject(splatter, cameras, masks, colour, length=length, shadow=shadow, progress=progress)
        if isolate:
            _isolations[scene] = _Isolation(cameras, mask, result)
        return io.NodeOutput(result)


def _create_box_input(name: str, default: float, minimum: float, tooltip: str) -> io.Input:
    tooltip = f"{tooltip} 1 is the distance from the first photo of `preview` to the subject."
    return io.Float.Input(name, default=default, min=minimum, max=100.0, step=0.01, tooltip=tooltip)


class CropScene(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentCropScene",
            display_name="Crop Scene",
            category=f"{CATEGORY}/edit",
            search_aliases=["box", "trim", "clip", "delete", "bounding box"],
            description="Keeps or removes an upright box around the subject, in frames and exports alike.",
            inputs=[
                create_scene_input(),
                _create_box_input("width", 1.0, 0.01, "The box's red edges."),
                _create_box_input("height", 1.0, 0.01, "The box's green edges."),
                _create_box_input("depth", 1.0, 0.01, "The box's blue edges."),
                _create_box_input("right", 0.0, -100.0, "Moves the box right from the subject."),
                _create_box_input("up", 0.0, -100.0, "Moves the box up from the subject."),
                _create_box_input("forward", 0.0, -100.0, "Moves the box away from the camera."),
                io.Float.Input(
                    "rotation",
                    default=0.0,
                    min=-180.0,
                    max=180.0,
                    step=1.0,
                    tooltip="Degrees anticlockwise, from above.",
                ),
                io.Boolean.Input("invert", default=False, tooltip="Removes the box, and keeps all else."),
            ],
            outputs=[
                SceneIO.Output(display_name="scene", tooltip="Cropped, in its Gaussians and in every photo."),
                io.Image.Output(display_name="preview", tooltip="The box over a few photos. What it removes is dark."),
            ],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, invert: bool, **dimensions: float) -> io.NodeOutput:
        box, progress = Box(**dimensions).locate_in_scene(scene, invert), create_node_progress()
        backend = prepare_node_backend(progress)
        return io.NodeOutput(
            crop_scene(scene, box, backend, progress), draw_crop_preview(Splatter(scene, backend), box)
        )

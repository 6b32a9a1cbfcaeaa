"""Conversions to and from ComfyUI's native LOAD3D_CAMERA type."""

from typing import Any

from comfy_api.latest import io

from ..splatent_core.cameras import Cameras
from ..splatent_core.direct.framing import MAX_FRAME_COUNT, MAX_SIDE
from ..splatent_core.direct.scene_layout import estimate_scene_layout
from ..splatent_core.direct.upright import UprightSpace
from ..splatent_core.direct.viewer import (
    get_initial_viewer_camera,
    is_default_viewer_camera,
    parse_viewer_cameras,
    to_viewer_camera,
)
from ..splatent_core.motions import interpolate_keyframes
from ..splatent_core.scene import Scene
from .frontend import with_node_reporting
from .sockets import CATEGORY, CamerasIO, create_cameras_input, create_scene_input


def compute_initial_camera(scene: Scene) -> dict[str, Any]:
    """The most central captured camera as a LOAD3D_CAMERA dict. `web/viewer.js` starts the splat viewer at it."""
    camera = estimate_scene_layout(scene).central_camera
    return get_initial_viewer_camera(UprightSpace.from_scene(scene).transform_cameras(camera))


class CamerasFromViewer(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        size_tooltip = "Of the frames. Use the viewer's own to get what it shows."
        return io.Schema(
            node_id="SplatentCamerasFromViewer",
            display_name="Cameras from Viewer",
            category=f"{CATEGORY}/cameras",
            search_aliases=["frame a shot", "keyframes"],
            description="Shots framed in ComfyUI's 3D viewer, as they are or as the keyframes of a smooth path.",
            inputs=[
                create_scene_input(),
                io.Load3DCamera.Input("camera_info", tooltip="One or a list, looking at this scene's Scene to Splat."),
                io.Int.Input("width", default=960, min=16, max=MAX_SIDE, step=8, tooltip=size_tooltip),
                io.Int.Input("height", default=640, min=16, max=MAX_SIDE, step=8, tooltip=size_tooltip),
                io.Int.Input(
                    "frames",
                    default=0,
                    min=0,
                    max=MAX_FRAME_COUNT,
                    tooltip="Of a path through the shots. 0 keeps them.",
                ),
                io.Boolean.Input("loop", default=False, tooltip="The path returns to the first shot."),
                io.Load3DCamera.Input("next_shots", optional=True, tooltip="More, after those of `camera_info`."),
                io.Load3DModelInfo.Input(
                    "model_3d_info", optional=True, tooltip="The viewer's, so that Fit to Viewer does not spoil a shot."
                ),
            ],
            outputs=[CamerasIO.Output(display_name="cameras", tooltip="In the scene's world space.")],
            is_input_list=True,
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls,
        scene: list[Scene],
        camera_info: list[Any],
        width: list[int],
        height: list[int],
        frames: list[int],
        loop: list[bool],
        next_shots: list[Any] | None = None,
        model_3d_info: list[Any] | None = None,
    ) -> io.NodeOutput:
        groups = (entry if isinstance(entry, list) else [entry] for entry in camera_info + (next_shots or []))
        camera_infos = [
            info | compute_initial_camera(scene[0]) if is_default_viewer_camera(info) else info
            for group in groups
            for info in group
        ]
        model = next((model for models in model_3d_info or [] for model in models or []), None)
        upright_cameras = parse_viewer_cameras(camera_infos, (width[0], height[0]), model)
        keyframes = UprightSpace.from_scene(scene[0]).to_world_cameras(upright_cameras)
        return io.NodeOutput(interpolate_keyframes(scene[0], keyframes, frames[0], loop[0]) if frames[0] else keyframes)


class CamerasToViewer(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentCamerasToViewer",
            display_name="Cameras to Viewer",
            category=f"{CATEGORY}/cameras",
            search_aliases=["camera info"],
            description="Our cameras as those of ComfyUI's 3D nodes, looking at this scene's Scene to Splat.",
            inputs=[create_scene_input(), create_cameras_input()],
            outputs=[
                io.Load3DCamera.Output(
                    display_name="camera_info", is_output_list=True, tooltip="The next node runs once for each."
                ),
                io.Int.Output(display_name="width", tooltip="Of the cameras."),
                io.Int.Output(display_name="height", tooltip="Of the cameras."),
                io.Load3DCamera.Output(
                    display_name="camera_list",
                    tooltip="All cameras as one value, as Create Camera Orbit gives them. The next node runs once.",
                ),
            ],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, cameras: Cameras) -> io.NodeOutput:
        upright_cameras = UprightSpace.from_scene(scene).transform_cameras(cameras)
        viewer_cameras = [to_viewer_camera(camera) for camera in upright_cameras]
        return io.NodeOutput(viewer_cameras, *cameras.size, viewer_cameras)

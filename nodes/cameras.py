"""Camera Path, Camera Dome, Pick Cameras and Plot Cameras."""

from comfy_api.latest import io, ui

from ..splatent_core.cameras import Cameras
from ..splatent_core.direct.dome import MAX_AZIMUTH_COUNT, MAX_ELEVATION_COUNT, create_camera_dome
from ..splatent_core.direct.framing import MAX_FRAME_COUNT, Framing
from ..splatent_core.direct.plot import plot_top_view
from ..splatent_core.errors import SplatentError
from ..splatent_core.motions import DEFAULT_FRAME_COUNT, MAX_AMOUNT, MOTIONS, camera_path
from ..splatent_core.scene import Scene
from .frontend import with_node_reporting
from .sockets import (
    CATEGORY,
    CamerasIO,
    create_cameras_input,
    create_scene_input,
    create_size_inputs,
    create_video_model_input,
)


class CameraPath(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentCameraPath",
            display_name="Camera Path",
            category=f"{CATEGORY}/cameras",
            search_aliases=["orbit", "turntable", "fly-through", "dolly", "spiral"],
            description="A smooth camera motion that frames the subject, near where the photos were taken.",
            inputs=[
                create_scene_input(),
                io.Combo.Input(
                    "motion",
                    list(MOTIONS),
                    default="orbit",
                    tooltip="through passes the photos' cameras and is the sharpest. orbit circles the subject as far "
                    "as the photos go. spiral and dolly start from the most central photo.",
                ),
                io.Int.Input(
                    "frames",
                    default=DEFAULT_FRAME_COUNT,
                    min=1,
                    max=MAX_FRAME_COUNT,
                    tooltip="More is smoother, and slower.",
                ),
                *create_size_inputs(),
                io.Float.Input(
                    "amount",
                    default=1.0,
                    min=0.0,
                    max=MAX_AMOUNT,
                    step=0.05,
                    optional=True,
                    tooltip="How far to move. Above 1, all but through and a full orbit leave what the photos cover.",
                ),
                io.Boolean.Input(
                    "loop",
                    default=False,
                    optional=True,
                    tooltip="Go there and back. Full orbits and spirals always loop.",
                ),
                create_video_model_input(),
            ],
            outputs=[CamerasIO.Output(display_name="cameras", tooltip="One camera a frame.")],
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls,
        scene: Scene,
        motion: str,
        frames: int,
        width: int = 0,
        height: int = 0,
        fov: float = 0.0,
        amount: float = 1.0,
        loop: bool = False,
        video_model: str = "none",
    ) -> io.NodeOutput:
        return io.NodeOutput(camera_path(scene, motion, frames, Framing(width, height, fov, video_model), amount, loop))


class CameraDome(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentCameraDome",
            display_name="Camera Dome",
            category=f"{CATEGORY}/cameras",
            search_aliases=["dataset", "data set", "lora", "multi-angle", "captions", "rings"],
            description="Rings of cameras round the subject, as far as the photos go, with a caption for each.",
            inputs=[
                create_scene_input(),
                io.Int.Input(
                    "azimuth_count", default=8, min=1, max=MAX_AZIMUTH_COUNT, tooltip="The cameras in each ring."
                ),
                io.Int.Input(
                    "elevation_count",
                    default=3,
                    min=1,
                    max=MAX_ELEVATION_COUNT,
                    tooltip="The rings, from the lowest photos to the highest.",
                ),
                *create_size_inputs(),
            ],
            outputs=[
                CamerasIO.Output(display_name="cameras", tooltip="Ring by ring, the lowest first."),
                io.String.Output(
                    display_name="captions",
                    is_output_list=True,
                    tooltip="The azimuth, elevation and distance of each camera, for Save Image-Text (to Folder).",
                ),
            ],
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls, scene: Scene, azimuth_count: int, elevation_count: int, width: int = 0, height: int = 0, fov: float = 0.0
    ) -> io.NodeOutput:
        return io.NodeOutput(*create_camera_dome(scene, azimuth_count, elevation_count, Framing(width, height, fov)))


class PickCameras(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        max_index = 2 * MAX_FRAME_COUNT
        return io.Schema(
            node_id="SplatentPickCameras",
            display_name="Pick Cameras",
            category=f"{CATEGORY}/cameras",
            search_aliases=["select", "slice"],
            description="One camera, or a slice of them.",
            inputs=[
                create_cameras_input(),
                io.Int.Input(
                    "start", default=0, min=-max_index, max=max_index, tooltip="0 is the first, and -1 the last."
                ),
                io.Int.Input(
                    "count", default=1, min=0, max=max_index, tooltip="At most this many. 0 goes on to the end."
                ),
                io.Int.Input("step", default=1, min=1, max=max_index, tooltip="Take every Nth."),
            ],
            outputs=[CamerasIO.Output(display_name="cameras", tooltip="Those picked.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, cameras: Cameras, start: int, count: int, step: int) -> io.NodeOutput:
        if not -len(cameras) <= start < len(cameras):
            raise SplatentError(f"`start` is {start}, but must be from {-len(cameras)} to {len(cameras) - 1}.")
        return io.NodeOutput(cameras[range(len(cameras))[start::step][: count or None]])


class PlotCameras(io.ComfyNode):
    ACCEPTS_ANY_CAMERAS = True  # Skips the world-space check, because the plot helps to diagnose a mismatch.

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentPlotCameras",
            display_name="Plot Cameras",
            category=f"{CATEGORY}/cameras",
            search_aliases=["top view", "map"],
            description="The scene from above, with its photos' cameras and a path.",
            inputs=[create_scene_input(), CamerasIO.Input("cameras", optional=True, tooltip="A path to draw.")],
            outputs=[io.Image.Output(tooltip="Photos are blue, and the path is orange.")],
            is_output_node=True,
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, cameras: Cameras | None = None) -> io.NodeOutput:
        image = plot_top_view(scene, cameras)[None] / 255
        return io.NodeOutput(image, ui=ui.PreviewImage(image, cls=cls))

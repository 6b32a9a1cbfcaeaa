"""Cameras to Wan and Scene Tracks."""

from comfy_api.latest import io

from ..splatent_core.cameras import Cameras
from ..splatent_core.direct.conditioning import adjust_cameras_for_wan, compute_point_tracks, compute_wan_embedding
from ..splatent_core.ops.memory import require_frame_memory
from ..splatent_core.scene import Scene
from ..splatent_core.splat import Splatter
from .frontend import with_node_reporting
from .runtime import create_node_progress, prepare_node_backend
from .sockets import CATEGORY, create_cameras_input, create_scene_input


def _create_clip_outputs() -> list[io.Output]:
    return [
        io.Int.Output(display_name="width", tooltip="A multiple of 16. Connect it to the video model's node."),
        io.Int.Output(display_name="height", tooltip="A multiple of 16. Connect it to the video model's node."),
        io.Int.Output(display_name="length", tooltip="4n + 1. The last camera repeats to make it up."),
    ]


class WanCamera(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentWanCamera",
            display_name="Cameras to Wan",
            category=f"{CATEGORY}/video models",
            search_aliases=["wan", "camera embedding", "camera control", "plucker"],
            description="Any path as the camera embedding of Wan's camera-control models.",
            inputs=[
                create_scene_input(),
                create_cameras_input(),
                io.Float.Input(
                    "scale",
                    default=1.0,
                    min=0.01,
                    max=100.0,
                    optional=True,
                    advanced=True,
                    tooltip="The photos' typical depth, in the model's units. Raise it for more travel.",
                ),
            ],
            outputs=[
                io.WanCameraEmbedding.Output(display_name="camera_embedding", tooltip="For WanCameraImageToVideo."),
                *_create_clip_outputs(),
            ],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, cameras: Cameras, scale: float = 1.0) -> io.NodeOutput:
        cameras = adjust_cameras_for_wan(cameras)
        require_frame_memory(len(cameras), cameras.size, 6)
        return io.NodeOutput(compute_wan_embedding(scene, cameras, scale), *cameras.size, len(cameras))


class SceneTracks(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentSceneTracks",
            display_name="Scene Tracks",
            category=f"{CATEGORY}/video models",
            search_aliases=["wan move", "point tracks", "trajectories"],
            description="Follows points of the first frame along a path, and says when each is hidden.",
            inputs=[
                create_scene_input(),
                create_cameras_input(),
                io.Int.Input("count", default=64, min=1, max=4096, tooltip="How many points, spread over the frame."),
            ],
            outputs=[
                io.Tracks.Output(tooltip="For WanMoveTrackToVideo, in pixels of `width` by `height`."),
                *_create_clip_outputs(),
            ],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, cameras: Cameras, count: int) -> io.NodeOutput:
        progress, cameras = create_node_progress(), adjust_cameras_for_wan(cameras)
        splatter = Splatter(scene, prepare_node_backend(progress))
        positions, visible = compute_point_tracks(splatter, cameras, count, progress)
        return io.NodeOutput({"track_path": positions, "track_visibility": visible}, *cameras.size, len(cameras))

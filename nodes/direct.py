"""Camera Move."""

from typing import Any

from comfy_api.latest import io

from ..splatent_core.cameras import Cameras
from ..splatent_core.direct.framing import MAX_FRAME_COUNT, Framing
from ..splatent_core.direct.move import EASINGS, Move, camera_move
from ..splatent_core.formats.captures.capture import MAX_VIEWS
from ..splatent_core.scene import Scene
from .frontend import with_node_reporting
from .sockets import CATEGORY, CamerasIO, create_scene_input, create_size_inputs, create_video_model_input

_DISTANCE_UNIT_TEXT = "in distances to the subject."


def _create_motion_input(name: str, limit: float, tooltip: str, advanced: bool = False) -> io.Input:
    """A float input from -`limit` to `limit`. Angles step by 1 degree, and distances by 0.01."""
    step = 1.0 if limit > 10 else 0.01
    return io.Float.Input(name, default=0.0, min=-limit, max=limit, step=step, tooltip=tooltip, advanced=advanced)


class CameraMove(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentCameraMove",
            display_name="Camera Move",
            category=f"{CATEGORY}/cameras",
            search_aliases=["orbit", "crane", "truck", "pan", "push", "dolly zoom", "camera control"],
            description="A move that starts at a photo, or goes on from another move. Its amounts can be mixed.",
            inputs=[
                create_scene_input(),
                io.Int.Input(
                    "frames", default=81, min=1, max=MAX_FRAME_COUNT, tooltip="With `after`, how many to add."
                ),
                io.Int.Input(
                    "start_view",
                    default=0,
                    min=-MAX_VIEWS,
                    max=MAX_VIEWS,
                    tooltip="The photo to start at. -1 is the last.",
                ),
                _create_motion_input("orbit", 1440, "Degrees to the right, round the subject."),
                _create_motion_input("elevation", 180, "Degrees up, over the subject, as a crane goes."),
                _create_motion_input("push", 4, f"Towards the subject, {_DISTANCE_UNIT_TEXT}"),
                _create_motion_input("truck", 4, f"To the right, {_DISTANCE_UNIT_TEXT}"),
                _create_motion_input("pedestal", 4, f"Up, {_DISTANCE_UNIT_TEXT}"),
                _create_motion_input("pan", 720, "Degrees to the right, on the spot.", True),
                _create_motion_input("tilt", 180, "Degrees up, on the spot.", True),
                _create_motion_input("roll", 720, "Degrees clockwise.", True),
                io.Float.Input(
                    "zoom", default=1.0, min=0.1, max=10.0, step=0.01, tooltip="1 minus `push` gives a dolly zoom."
                ),
                io.Combo.Input("easing", list(EASINGS), tooltip="How the move starts and stops.", advanced=True),
                CamerasIO.Input("after", optional=True, tooltip="A path to go on from. The size inputs apply to both."),
                *create_size_inputs(),
                create_video_model_input(),
                io.Boolean.Input(
                    "avoid_collisions",
                    default=True,
                    optional=True,
                    advanced=True,
                    tooltip="End the move before it hits a wall or an object. Turn off to fly through.",
                ),
            ],
            outputs=[
                CamerasIO.Output(display_name="cameras", tooltip="One camera a frame, with those of `after` first.")
            ],
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls,
        scene: Scene,
        frames: int,
        start_view: int,
        after: Cameras | None = None,
        width: int = 0,
        height: int = 0,
        fov: float = 0.0,
        video_model: str = "none",
        **move: Any,
    ) -> io.NodeOutput:
        framing = Framing(width, height, fov, video_model)
        return io.NodeOutput(camera_move(scene, Move(**move), frames, after or start_view, framing))

"""Source Cameras and Render Video."""

import uuid
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import InputImpl, io

from ..splatent_core.cameras import Cameras
from ..splatent_core.direct.clip import render_video
from ..splatent_core.direct.framing import MAX_FRAME_COUNT, Framing
from ..splatent_core.direct.stabilise import DEFAULT_SMOOTHING, stabilise_source_cameras
from ..splatent_core.direct.timeline import Timing, extract_audio
from ..splatent_core.errors import SplatentError
from ..splatent_core.formats.outputs.writers import DEFAULT_FPS
from ..splatent_core.media.audio import MAX_AUDIO_SECONDS
from ..splatent_core.media.video import MAX_SECONDS
from ..splatent_core.refine.renderer import Renderer
from ..splatent_core.scene import Scene
from ..splatent_core.splat import Splatter
from ..splatent_core.views import Audio
from .connections import is_output_required
from .frontend import send_node_message, with_node_reporting
from .runtime import create_node_progress, prepare_node_backend
from .sockets import (
    CATEGORY,
    CamerasIO,
    create_cameras_input,
    create_scene_input,
    create_size_inputs,
    create_video_model_input,
)

_AUDIO_OUTPUT_INDEX = 2
_MAX_FRAME_RATE, _MAX_CHANNEL_COUNT = 1000.0, 6


class SourceCameras(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentSourceCameras",
            display_name="Source Cameras",
            category=f"{CATEGORY}/cameras",
            search_aliases=["stabilise", "stabilize", "video", "re-shoot"],
            description="The move of the scene's own video, frame for frame, and steadier.",
            inputs=[
                create_scene_input(),
                io.Float.Input(
                    "smoothing",
                    default=DEFAULT_SMOOTHING,
                    min=0.0,
                    max=10.0,
                    step=0.05,
                    tooltip="In seconds. More is steadier, and zooms in further to hide the borders.",
                ),
                io.Boolean.Input("level", default=True, tooltip="Keeps the horizon level."),
                *create_size_inputs(),
                create_video_model_input(),
                io.Float.Input(
                    "frame_rate",
                    default=0.0,
                    min=0.0,
                    max=_MAX_FRAME_RATE,
                    step=1.0,
                    round=0.001,
                    optional=True,
                    tooltip="Resamples the move, at the same speed. 0 is the video's own rate, or 16 for Wan.",
                ),
                io.Float.Input(
                    "start_time",
                    default=0.0,
                    min=0.0,
                    max=MAX_SECONDS,
                    step=0.1,
                    optional=True,
                    tooltip="Skips this many seconds of the move and of the audio. The scene is not fitted again.",
                ),
                io.Int.Input(
                    "max_frames",
                    default=0,
                    min=0,
                    max=MAX_FRAME_COUNT,
                    optional=True,
                    tooltip="Stops after this many frames. 0 goes on to the end.",
                ),
            ],
            outputs=[
                CamerasIO.Output(display_name="cameras", tooltip="One for each frame."),
                io.Float.Output(display_name="fps", tooltip="The rate at which the frames match the audio."),
                io.Audio.Output(display_name="audio", tooltip="The video's audio for these frames, if it has any."),
            ],
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls,
        scene: Scene,
        smoothing: float,
        level: bool,
        frame_rate: float = 0,
        start_time: float = 0,
        max_frames: int = 0,
        **framing: Any,
    ) -> io.NodeOutput:
        timing = Timing(frame_rate, start_time, max_frames)
        cameras, fps = stabilise_source_cameras(scene, smoothing, level, Framing(**framing), timing)
        audio = scene.views.timeline and extract_audio(scene.views.timeline, start_time, len(cameras) / fps)
        if audio is None and is_output_required(_AUDIO_OUTPUT_INDEX):
            send_node_message(
                f"No audio: the source is silent, over {MAX_AUDIO_SECONDS // 60} minutes long, or a saved scene."
            )
        return io.NodeOutput(
            cameras, fps, audio and {"waveform": audio.waveform[None], "sample_rate": audio.sample_rate}
        )


def _unwrap_audio(audio: dict[str, Any]) -> Audio:
    """Return the first item of an AUDIO batch."""
    waveform = audio["waveform"][0].float().cpu().nan_to_num()
    if len(waveform) > _MAX_CHANNEL_COUNT:
        raise SplatentError(f"`audio` has {len(waveform)} channels, and the limit is {_MAX_CHANNEL_COUNT}.")
    return Audio(waveform, int(audio["sample_rate"]))


class RenderVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentRenderVideo",
            display_name="Render Video",
            category=f"{CATEGORY}/frames",
            search_aliases=["stabilise", "stabilize", "long video", "mp4"],
            description="Reference Refine's frames as a video of any length. They go straight to disk.",
            inputs=[
                create_scene_input(),
                create_cameras_input(),
                io.Float.Input(
                    "fps",
                    default=float(DEFAULT_FPS),
                    min=0.01,
                    max=_MAX_FRAME_RATE,
                    step=1.0,
                    round=0.001,
                    tooltip="Frames per second. Connect Source Cameras' `fps` to match its audio.",
                ),
                io.Audio.Input("audio", optional=True, tooltip="It ends with the last frame, if it is longer."),
            ],
            outputs=[io.Video.Output(tooltip="For Save Video.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, cameras: Cameras, fps: float, audio: dict[str, Any] | None = None) -> io.NodeOutput:
        progress, path = create_node_progress(), Path(folder_paths.get_temp_directory(), f"splatent_{uuid.uuid4()}.mp4")
        renderer = Renderer(Splatter(scene, prepare_node_backend(progress)))
        render_video(renderer, cameras, path, fps, None if audio is None else _unwrap_audio(audio), progress)
        return io.NodeOutput(InputImpl.VideoFromFile(str(path)))

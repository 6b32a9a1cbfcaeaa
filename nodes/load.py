"""Load Views, Estimate Cameras and Views from Depth."""

from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from comfy_api.latest import io
from torch import Tensor

from ..splatent_core.cameras import sample_farthest_cameras
from ..splatent_core.demo import render_demo_video, render_demo_views
from ..splatent_core.direct.framing import MAX_FOV
from ..splatent_core.errors import SplatentError
from ..splatent_core.fit.fitting import fit
from ..splatent_core.fit.single_photo import create_scene_from_photo
from ..splatent_core.formats.captures.capture import MAX_VIEWS
from ..splatent_core.formats.captures.discovery import has_capture
from ..splatent_core.formats.source import NoPhotosError, compute_source_signature, load_views
from ..splatent_core.formats.unposed import estimate_batch_views, estimate_video_views, require_no_time_range
from ..splatent_core.media.depth_maps import create_view_from_depth_map, create_views_from_depth_maps
from ..splatent_core.media.video import MAX_SECONDS, VIDEO_SUFFIXES, Clip
from ..splatent_core.ops.memory import get_free_memory
from ..splatent_core.system.allowed_roots import AllowedRoots
from ..splatent_core.views import DEFAULT_MAX_SIDE, MIN_SIDE, Views
from .connections import UnavailableOutput, block_output, is_output_required
from .directories import SCENES_KEY, get_allowed_roots, get_capture_roots, list_sources, resolve_path, validate_path
from .frontend import with_node_reporting
from .runtime import create_node_progress, prepare_node_backend
from .sockets import CATEGORY, CamerasIO, SceneIO, ViewsIO, reject_mixed_sizes

DEMO_SOURCE = "demo (built in)"
_DEMO_SOURCES = DEMO_SOURCE, "demo video (built in)"
_MAX_BATCH_BYTES = 4 << 30
_IMAGE_OUTPUT_INDEX, _SCENE_OUTPUT_INDEX = 2, 3


def create_max_side_input() -> io.Input:
    return io.Int.Input(
        "max_side",
        default=DEFAULT_MAX_SIDE,
        min=MIN_SIDE,
        max=8192,
        step=8,
        tooltip="Larger photos shrink to this longer side, which is also the size of the results. "
        "The VAE's time grows with it; the fit's hardly does.",
    )


def _create_max_views_input() -> io.Input:
    return io.Int.Input(
        "max_views",
        default=0,
        min=0,
        max=MAX_VIEWS,
        optional=True,
        tooltip="Keeps this many well-spread views. 0 keeps up to 500 posed ones, 150 photos or 40 video frames. "
        "A video's other keyframes, up to 400 in all, are still used by the fit and as references.",
    )


def _create_time_inputs() -> list[io.Input]:
    tooltips = {
        "start_time": "Of a video, in seconds. Earlier frames are ignored.",
        "end_time": "Of a video, in seconds. Later frames are ignored. 0 is the end of the video.",
    }
    return [
        io.Float.Input(name, default=0.0, min=0.0, max=MAX_SECONDS, step=0.1, optional=True, tooltip=tooltip)
        for name, tooltip in tooltips.items()
    ]


def _create_views_outputs() -> list[io.Output]:
    return [
        ViewsIO.Output(display_name="views", tooltip="Photos, cameras and points."),
        CamerasIO.Output(display_name="cameras", tooltip="The photos' own cameras."),
        io.Image.Output(tooltip="The photos, undistorted and resized."),
    ]


def _wrap_views(views: Views, *extra_outputs: Any) -> io.NodeOutput:
    images = reject_mixed_sizes(views.cameras, _IMAGE_OUTPUT_INDEX) or _stack_photos(views)
    return io.NodeOutput(views, views.cameras, images, *extra_outputs)


def _stack_photos(views: Views) -> Tensor | UnavailableOutput:
    """The IMAGE output: (N, H, W, 3) float32 in 0..1, four times the size of the uint8 photos.

    It is built even if it is not connected, so that connecting it later reruns neither the loader nor the fit. An
    unused batch may take at most a quarter of the free memory.
    """
    byte_count, max_bytes = 4 * sum(photo.numel() for photo in views.photos), _MAX_BATCH_BYTES
    if not is_output_required(_IMAGE_OUTPUT_INDEX):
        max_bytes = min(max_bytes, get_free_memory(torch.device("cpu")) // 4)
    if byte_count > max_bytes:
        sizes = f"{byte_count / 2**30:.1f} GB, and the limit is {max_bytes / 2**30:.1f} GB"
        return block_output(
            _IMAGE_OUTPUT_INDEX, f"As one IMAGE batch these views need {sizes}. Lower `max_side` or `max_views`."
        )
    return torch.stack(views.photos).float().div_(255)


def _is_capture_directory(directory: Path) -> bool:
    try:
        return has_capture(directory, AllowedRoots())
    except OSError:
        return False


def _is_source_file(name: str) -> bool:
    is_camera_file = name.endswith(".json") and name.startswith(("transforms_", "camera_"))
    return is_camera_file or name.endswith((*VIDEO_SUFFIXES, ".zip"))


class SourceNode(io.ComfyNode):
    """A node whose `folder` input names a demo, or a path that may change on disk."""

    @classmethod
    def validate_inputs(cls, folder: str | None = None) -> bool | str:
        return folder in _DEMO_SOURCES or validate_path(folder, get_capture_roots())

    @classmethod
    def fingerprint_inputs(cls, folder: str | None = None, **_: Any) -> str:
        if folder is None or folder in _DEMO_SOURCES:
            return ""
        return compute_source_signature(resolve_path(folder, get_capture_roots()), get_allowed_roots())


class LoadViews(SourceNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentLoadViews",
            display_name="Load Views",
            category=f"{CATEGORY}/load",
            search_aliases=["photos", "video", "upload", "capture", "colmap", "3d scan", "photogrammetry"],
            description="Loads a video, a folder or zip of photos, or the built-in demo. It reads the cameras that "
            "COLMAP, nerfstudio and other tools wrote, and estimates them where there are none.",
            inputs=[
                io.Combo.Input(
                    "folder",
                    [*_DEMO_SOURCES, *list_sources(get_capture_roots(), _is_source_file, _is_capture_directory)],
                    tooltip=f"A folder, video, zip or camera file under ComfyUI's input folder or a `{SCENES_KEY}` "
                    "folder from extra_model_paths.yaml. Press R to list new ones, or drop files on this node.",
                ),
                create_max_side_input(),
                _create_max_views_input(),
                *_create_time_inputs(),
            ],
            outputs=_create_views_outputs(),
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls, folder: str, max_side: int, max_views: int = 0, start_time: float = 0, end_time: float = 0
    ) -> io.NodeOutput:
        if folder in _DEMO_SOURCES:
            require_no_time_range(start_time, end_time, "the demo")
            render_demo = render_demo_views if folder == DEMO_SOURCE else render_demo_video
            views = render_demo(max_side, create_node_progress())
            if max_views:
                views = views.select_views(sample_farthest_cameras(views.cameras, max_views))
            return _wrap_views(views)
        try:
            source = resolve_path(folder, get_capture_roots())
            allowed, progress = get_allowed_roots(), create_node_progress()
            return _wrap_views(load_views(source, max_side, allowed, progress, max_views, start_time, end_time))
        except NoPhotosError as error:
            reason = str(error)
            return io.NodeOutput(block_output(0, reason), error.cameras, block_output(_IMAGE_OUTPUT_INDEX, reason))


class EstimateCameras(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentEstimateCameras",
            display_name="Estimate Cameras",
            category=f"{CATEGORY}/load",
            search_aliases=["photos", "video", "structure from motion", "camera tracking"],
            description="Finds where a video's frames, or a batch of photos, were taken from. The result is cached.",
            inputs=[
                create_max_side_input(),
                io.Image.Input("images", optional=True, tooltip="Three or more overlapping photos through one lens."),
                io.Video.Input("video", optional=True, tooltip="A slow walk around a subject that keeps still."),
                _create_max_views_input(),
                *_create_time_inputs(),
            ],
            outputs=_create_views_outputs(),
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls,
        max_side: int,
        images: Tensor | None = None,
        video: Any = None,
        max_views: int = 0,
        start_time: float = 0,
        end_time: float = 0,
    ) -> io.NodeOutput:
        if (images is None) == (video is None):
            raise SplatentError("Connect either `images` or `video` to Estimate Cameras.")
        if images is not None:
            require_no_time_range(start_time, end_time, "an IMAGE batch")
            return _wrap_views(
                estimate_batch_views(images, max_side, max_views, get_allowed_roots(), create_node_progress())
            )
        source = video.get_stream_source()
        file, label = (source, "the VIDEO") if isinstance(source, BytesIO) else (Path(source), Path(source).name)
        clip = Clip(file, label, *video.get_active_trim_window()).trim(start_time, end_time)
        return _wrap_views(estimate_video_views(clip, max_side, max_views, get_allowed_roots(), create_node_progress()))


class ViewsFromDepth(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentViewsFromDepth",
            display_name="Views from Depth",
            category=f"{CATEGORY}/load",
            search_aliases=["photos", "one photo", "depth anything", "moge", "image to 3d"],
            description="A scene at once, from one photo and its depth, or from several and Depth Anything 3.",
            inputs=[
                io.MultiType.Input(
                    "geometry",
                    [io.Custom("DA3_GEOMETRY"), io.Custom("MOGE_GEOMETRY")],
                    tooltip="From MoGe or Depth Anything 3. Several images need the second, in multiview mode.",
                ),
                create_max_side_input(),
                io.Float.Input(
                    "fov",
                    default=0.0,
                    min=0.0,
                    max=MAX_FOV,
                    step=1.0,
                    optional=True,
                    tooltip="Of one photo, in degrees across its shorter side. 0 takes the model's guess, or else 50.",
                ),
            ],
            outputs=[*_create_views_outputs(), SceneIO.Output(display_name="scene", tooltip="Made with no fit.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, geometry: dict[str, Any], max_side: int, fov: float = 0.0) -> io.NodeOutput:
        if len(geometry["image"]) == 1:
            views, disparity = create_view_from_depth_map(geometry, max_side, fov)
            return _wrap_views(views, create_scene_from_photo(views, disparity))
        views, progress = create_views_from_depth_maps(geometry, max_side), create_node_progress()
        try:
            scene = fit(views, prepare_node_backend(progress), "feed-forward", progress=progress)
        except SplatentError as error:  # The views are usable even with too few points for a feed-forward scene.
            return _wrap_views(views, block_output(_SCENE_OUTPUT_INDEX, str(error)))
        return _wrap_views(views, scene)

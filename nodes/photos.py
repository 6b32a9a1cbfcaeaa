"""Load Photos and Nearest Photo."""

from pathlib import Path

from comfy_api.latest import io

from ..splatent_core.cameras import Cameras
from ..splatent_core.demo import create_demo_cameras, render_views
from ..splatent_core.direct.nearest_photos import select_nearest_photos
from ..splatent_core.formats.photo_batch import load_photo_batch, stack_photos
from ..splatent_core.media.photos import PHOTO_SUFFIXES
from ..splatent_core.scene import Scene
from ..splatent_core.system.allowed_roots import list_visible_files
from .directories import get_allowed_roots, get_capture_roots, list_sources, resolve_path
from .frontend import with_node_reporting
from .load import DEMO_SOURCE, SourceNode, create_max_side_input
from .runtime import create_node_progress
from .sockets import CATEGORY, create_cameras_input, create_scene_input

_DEMO_PHOTO_COUNT = 8


def _has_photos(directory: Path) -> bool:
    try:
        return bool(list_visible_files(directory, PHOTO_SUFFIXES))
    except OSError:
        return False


def _list_photo_sources() -> list[str]:
    """Directories of photos, zips, and the photos that are directly in a root. Captures hold too many to list."""
    names = list_sources(get_capture_roots(), lambda name: name.endswith((*PHOTO_SUFFIXES, ".zip")), _has_photos)
    return [name for name in names if "/" not in name or not name.lower().endswith(PHOTO_SUFFIXES)]


class LoadPhotos(SourceNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentLoadPhotos",
            display_name="Load Photos",
            category=f"{CATEGORY}/load",
            search_aliases=["photos", "one photo", "heic", "upload", "image batch"],
            description="Loads a photo, or a folder or zip of them, as one upright IMAGE batch. It reads HEIC too.",
            inputs=[
                io.Combo.Input(
                    "folder",
                    [DEMO_SOURCE, *_list_photo_sources()],
                    tooltip="A photo, folder or zip under ComfyUI's input folder. Press R to list new ones, or drop "
                    "files on this node.",
                ),
                create_max_side_input(),
                io.Int.Input(
                    "max_photos",
                    default=32,
                    min=1,
                    max=1000,
                    tooltip="Keeps this many evenly spaced photos. A depth model needs memory for each.",
                ),
            ],
            outputs=[io.Image.Output(tooltip="The photos in name order, cropped to one shape.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, folder: str, max_side: int, max_photos: int) -> io.NodeOutput:
        progress = create_node_progress()
        if folder == DEMO_SOURCE:
            cameras = create_demo_cameras(min(max_photos, _DEMO_PHOTO_COUNT), max_side)
            return io.NodeOutput(stack_photos(render_views(cameras, max_side, progress).photos))
        source = resolve_path(folder, get_capture_roots())
        return io.NodeOutput(load_photo_batch(source, max_side, max_photos, get_allowed_roots(), progress))


class NearestPhoto(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentNearestPhoto",
            display_name="Nearest Photo",
            category=f"{CATEGORY}/frames",
            search_aliases=["reference image", "repair", "image edit"],
            description="The scene's photo that is nearest to each camera, as a reference for an image-edit model.",
            inputs=[create_scene_input(), create_cameras_input()],
            outputs=[io.Image.Output(tooltip="One photo a camera.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, cameras: Cameras) -> io.NodeOutput:
        return io.NodeOutput(select_nearest_photos(scene, cameras))

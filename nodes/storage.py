"""Save Scene and Load Scene, and the naming of saved files."""

from itertools import count
from pathlib import Path

import folder_paths
from comfy_api.latest import io

from ..splatent_core.errors import SplatentError
from ..splatent_core.formats.scene_file import load_scene, save_scene
from ..splatent_core.formats.source import compute_source_signature
from ..splatent_core.scene import Scene
from ..splatent_core.system.allowed_roots import AllowedRoots, is_safe_relative_path
from .directories import get_scene_roots, list_sources, resolve_path, validate_path
from .frontend import send_node_message, with_node_reporting
from .sockets import CATEGORY, CamerasIO, SceneIO, create_scene_input

_SCENE_SUFFIX = ".safetensors"
_NO_SCENES_OPTION = "(no saved scenes yet)"


def create_prefix_input(default: str) -> io.Input:
    return io.String.Input("filename_prefix", default=default, tooltip="Under the output folder. A number is added.")


def find_unused_paths(prefix: str, *suffixes: str) -> list[Path]:
    """One output path per suffix, all with the first counter value for which none of them exists."""
    root = Path(folder_paths.get_output_directory())
    if not is_safe_relative_path(prefix) or not AllowedRoots([root]).is_allowed(root / prefix):
        raise SplatentError(f"The prefix {prefix!r} must name a file inside ComfyUI's output folder.")
    directory, stem, first_number, _, _ = folder_paths.get_save_image_path(prefix, str(root))
    candidates = (
        [Path(directory, f"{stem}_{number:05d}_{suffix}") for suffix in suffixes] for number in count(first_number)
    )
    return next(paths for paths in candidates if not any(map(Path.exists, paths)))


def report_saved_files(*paths: Path) -> io.NodeOutput:
    names = [path.relative_to(folder_paths.get_output_directory()) for path in paths]
    send_node_message(f"Saved as {' and '.join(name.as_posix() for name in names)}")
    files = [{"filename": name.name, "subfolder": "/".join(name.parts[:-1]), "type": "output"} for name in names]
    return io.NodeOutput(ui={"files": files})


class SaveScene(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentSaveScene",
            display_name="Save Scene",
            category=f"{CATEGORY}/scene",
            search_aliases=["export", "save 3d"],
            description="Saves a scene, photos included, for Load Scene and the `splatent` command.",
            inputs=[
                create_scene_input(),
                create_prefix_input("splatent/scene"),
            ],
            outputs=[],
            is_output_node=True,
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, filename_prefix: str) -> io.NodeOutput:
        (path,) = find_unused_paths(filename_prefix, _SCENE_SUFFIX)
        save_scene(scene, path)
        return report_saved_files(path)


class LoadScene(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = list_sources(get_scene_roots(), lambda name: name.endswith(_SCENE_SUFFIX), lambda _: False)
        files = files or [_NO_SCENES_OPTION]
        return io.Schema(
            node_id="SplatentLoadScene",
            display_name="Load Scene",
            category=f"{CATEGORY}/scene",
            search_aliases=["import", "open 3d"],
            description="Loads a scene from Save Scene or `splatent fit`, with no fit.",
            inputs=[
                io.Combo.Input("file", files, tooltip="Under the input or output folder. Press R to list copied ones.")
            ],
            outputs=[
                SceneIO.Output(display_name="scene", tooltip="Gaussians and views: all that rendering needs."),
                CamerasIO.Output(display_name="cameras", tooltip="Its photos' own cameras."),
            ],
        )

    @classmethod
    def validate_inputs(cls, file: str | None = None) -> bool | str:
        if file == _NO_SCENES_OPTION:
            return "There is no scene to load. Save one with Save Scene first."
        return validate_path(file, get_scene_roots())

    @classmethod
    def fingerprint_inputs(cls, file: str | None = None) -> str:
        return "" if file is None else compute_source_signature(resolve_path(file, get_scene_roots()))

    @classmethod
    @with_node_reporting
    def execute(cls, file: str) -> io.NodeOutput:
        scene = load_scene(resolve_path(file, get_scene_roots()))
        return io.NodeOutput(scene, scene.views.captured_cameras)

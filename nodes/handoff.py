"""Save Cameras: the hand-off to Blender and other 3D programs."""

from typing import Any

from comfy_api.latest import io

from ..splatent_core.cameras import Cameras
from ..splatent_core.direct.upright import UprightSpace, to_upright_cameras
from ..splatent_core.formats.captures.camera_path import write_camera_path
from ..splatent_core.formats.outputs.gltf import write_gltf
from ..splatent_core.formats.outputs.writers import write_splats
from ..splatent_core.scene import Scene
from ..splatent_core.splat import Splatter
from .frontend import with_node_reporting
from .runtime import create_node_progress, prepare_node_backend
from .sockets import CATEGORY, create_cameras_input, create_scene_input
from .splats import convert_splat_to_gaussians
from .storage import create_prefix_input, find_unused_paths, report_saved_files


class SaveCameras(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentSaveCameras",
            display_name="Save Cameras",
            category=f"{CATEGORY}/cameras",
            search_aliases=["export", "blender", "gltf", "glb", "nerfstudio", "save splat"],
            description="Saves a path as a glTF camera and a nerfstudio path, and a splat that lines up in Blender.",
            inputs=[
                create_scene_input(),
                create_cameras_input(),
                io.Float.Input("fps", default=24.0, min=0.01, max=1000.0, tooltip="Frames a second."),
                create_prefix_input("splatent/camera"),
                io.Splat.Input(
                    "splat", optional=True, tooltip="Of the same scene. Saved as a .glb that lines up with the camera."
                ),
            ],
            outputs=[],
            is_output_node=True,
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls, scene: Scene, cameras: Cameras, fps: float, filename_prefix: str, splat: Any = None
    ) -> io.NodeOutput:
        gltf_path, json_path, splat_path = find_unused_paths(filename_prefix, ".gltf", ".json", "splat.glb")
        splatter = Splatter(scene, prepare_node_backend(create_node_progress()))
        typical_depth = scene.space.unit * UprightSpace.from_scene(scene).scale
        write_gltf(to_upright_cameras(splatter, cameras), fps, gltf_path, typical_depth)
        write_camera_path(cameras, fps, json_path)
        if splat is None:
            return report_saved_files(gltf_path, json_path)
        write_splats(convert_splat_to_gaussians(splat), splat_path)
        return report_saved_files(gltf_path, json_path, splat_path)

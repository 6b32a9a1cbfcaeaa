"""Runs inside Blender: imports hand-off files with default settings, and saves what Blender made of them.

Its only argument is a directory with `request.json`. `blender.py` writes that file and starts this script.
"""

import json
import sys
from pathlib import Path
from typing import Any

import bpy
import numpy as np


def get_world_points(blender_object: Any) -> np.ndarray:
    values = blender_object.data.attributes["position"].data
    points = np.empty((len(values), 3), np.float32)
    values.foreach_get("vector", points.ravel())
    matrix = np.array(blender_object.matrix_world)
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def configure_scene(scene: Any, request: dict[str, Any]) -> None:
    """Set what glTF cannot carry, and render colours without tone mapping."""
    render = scene.render
    render.resolution_x, render.resolution_y = request["size"]
    render.engine, render.film_transparent, render.dither_intensity = "CYCLES", True, 0
    scene.cycles.samples, scene.cycles.use_denoising, scene.cycles.filter_width = request["sample_count"], False, 1
    scene.view_settings.view_transform = "Standard"


def main() -> None:
    directory = Path(sys.argv[-1])
    request = json.loads((directory / "request.json").read_text())
    bpy.ops.wm.read_factory_settings(use_empty=True)
    for path in request["files"]:
        bpy.ops.import_scene.gltf(filepath=path)
    scene, objects = bpy.context.scene, {item.type: item for item in bpy.data.objects}
    scene.camera, splat, mesh = objects["CAMERA"], objects["POINTCLOUD"], objects["MESH"]
    configure_scene(scene, request)
    projections = []
    for index in range(request["frame_count"]):
        scene.frame_set(index)
        graph, (width, height) = bpy.context.evaluated_depsgraph_get(), request["size"]
        projections.append(
            scene.camera.calc_matrix_camera(graph, x=width, y=height) @ scene.camera.matrix_world.inverted()
        )
        for name, hidden_object in (("splat", mesh), ("mesh", splat)) if index in request["rendered_frames"] else ():
            hidden_object.hide_render, scene.render.filepath = True, str(directory / f"{name}_{index}.png")
            bpy.ops.render.render(write_still=True)
            hidden_object.hide_render = False
    points = {"splat_points": get_world_points(splat), "mesh_points": get_world_points(mesh)}
    np.savez(directory / "imported.npz", projections=projections, version=bpy.app.version_string, **points)


if __name__ == "__main__":
    main()

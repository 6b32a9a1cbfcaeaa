"""Check the hand-off in Blender: ComfyUI's nodes write a camera, a splat and a mesh, and Blender imports them.

Exits with status 1 if they do not line up with the pack's frames, are not upright, or are not in metres.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.comfy_server import Graph, start_server

from splatent_core.cameras import Cameras
from splatent_core.direct.scene_layout import estimate_scene_layout
from splatent_core.direct.upright import choose_up_axis, measure_subject_length
from splatent_core.formats.scene_file import load_scene
from splatent_core.formats.source import load_cameras
from splatent_core.measure.metrics import compute_psnr
from splatent_core.raster.backends import choose_backend
from splatent_core.scene import Scene
from splatent_core.splat import Splatter

FRAME_COUNT, RENDERED_FRAMES, SAMPLE_COUNT = 13, (0, 6, 12), 8
MOVE = {"orbit": 120, "elevation": 10, "push": 0.1, "roll": 8, "zoom": 1.2, "start_view": 0, "easing": "linear"}
MESH_DEFAULTS = {"kernel": 5, "smooth": 0, "level": 0.4, "min_component": 500, "min_opacity": 0.02, "color_sharpen": 2}


def write_handoff(arguments: argparse.Namespace) -> Path:
    """Run the nodes, and return ComfyUI's output directory."""
    base = arguments.out / "ComfyUI"
    shutil.rmtree(base, ignore_errors=True)
    (base / "input").mkdir(parents=True)
    shutil.copy(arguments.scene, base / "input/scene.safetensors")
    graph = Graph()
    scene = graph.add_node("SplatentLoadScene", file="scene.safetensors")()
    scene = graph.add_node("SplatentSetSubject", scene=scene, isolate=True, length=arguments.length)()
    move = dict.fromkeys(("truck", "pedestal", "pan", "tilt"), 0) | MOVE
    cameras = graph.add_node("SplatentCameraMove", scene=scene, frames=FRAME_COUNT, width=arguments.width, **move)()
    splat = graph.add_node("SplatentSceneToSplat", scene=scene)()
    frames = graph.add_node("SplatentReferenceRefine", scene=scene, cameras=cameras)
    mesh = graph.add_node("SplatToMesh", splat=splat, resolution=128, **MESH_DEFAULTS)()
    graph.add_node("SplatentSaveCameras", scene=scene, cameras=cameras, splat=splat, fps=24, filename_prefix="shot")
    graph.add_node("SaveGLB", mesh=mesh, filename_prefix="mesh")
    graph.add_node("SplatentSaveScene", scene=scene, filename_prefix="scene")
    graph.add_node("SaveImage", images=frames(1), filename_prefix="frame")
    graph.add_node("SaveImage", images=graph.add_node("MaskToImage", mask=frames(6))(), filename_prefix="alpha")
    with start_server(base, base / "input") as server:
        server.run_graph(graph)
    return base / "output"


def run_blender(program: Path, files: list[Path], cameras: Cameras, directory: Path) -> dict[str, np.ndarray]:
    request = {"files": list(map(str, files)), "size": cameras.size, "frame_count": len(cameras)}
    request |= {"rendered_frames": RENDERED_FRAMES, "sample_count": SAMPLE_COUNT}
    (directory / "request.json").write_text(json.dumps(request))
    script = Path(__file__).with_name("blender_import.py")
    is_python = program.name.lower().startswith("python")
    flags = [script] if is_python else ["--background", "--python-exit-code", "1", "--python", script, "--"]
    subprocess.run([program, *flags, directory], check=True, stdout=subprocess.DEVNULL)
    return dict(np.load(directory / "imported.npz"))


def project_in_blender(points: np.ndarray, projection: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return (N, 2) pixel positions, which are NaN outside the camera's clipping planes."""
    x, y, z, w = (points @ projection[:, :3].T + projection[:, 3]).T
    return np.where((abs(z) < w)[:, None], (np.stack([x / w, -y / w], 1) + 1) / 2 * size, np.nan)


def measure_geometry(
    scene: Scene, cameras: Cameras, imported: dict[str, np.ndarray], length: float
) -> dict[str, float]:
    """Compare Blender's points and cameras with the scene's. Each value is an error."""
    splat_points, local_points = imported["splat_points"], scene.gaussians.means.double()
    local_cameras = Splatter(scene, choose_backend()).to_local_cameras(cameras).to_device(torch.device("cpu"))
    pixel_errors = []
    for camera, projection in zip(local_cameras, imported["projections"], strict=True):
        expected, is_visible = (values.numpy() for values in camera.project_points(local_points.float()))
        offsets = project_in_blender(splat_points, projection, cameras.size) - expected[:2].T
        pixel_errors.append(np.linalg.norm(offsets[is_visible], axis=1).max())
    centred_actual, centred_local = splat_points - splat_points.mean(0), (local_points - local_points.mean(0)).numpy()
    rotation = Rotation.align_vectors(centred_actual, centred_local)[0]
    up = rotation.apply(choose_up_axis(estimate_scene_layout(scene)).numpy())
    scale = np.linalg.norm(centred_actual) / np.linalg.norm(centred_local) / scene.space.unit
    print(f"Sides of the mesh in Blender: {np.ptp(imported['mesh_points'], axis=0).round(4)} m")
    return {
        "largest reprojection error of the splat, px": float(np.max(pixel_errors)),
        "angle from the up axis to +Z, degrees": float(np.degrees(np.arctan2(np.hypot(*up[:2]), up[2]))),
        "error of the subject's length, %": 100 * abs(scale * measure_subject_length(scene) / length - 1),
        "median distance from the mesh to the splat, % of the length": float(
            100 * np.median(KDTree(splat_points).query(imported["mesh_points"])[0]) / length
        ),
    }


def compare_renders(output_directory: Path, directory: Path) -> float:
    """Print scores, write `sheet.png`, and return the lowest IoU of a Blender render's alpha with the frame's."""
    rows, ious = [], []
    for index in RENDERED_FRAMES:
        frame = Image.open(output_directory / f"frame_{index + 1:05d}_.png").convert("RGBA")
        expected = np.array(Image.open(output_directory / f"alpha_{index + 1:05d}_.png").convert("L")) > 127
        row = [np.array(frame)]
        for name in ("splat", "mesh"):
            render = Image.open(directory / f"{name}_{index}.png")
            actual = np.array(render)[..., 3] > 127
            row.append(np.array(Image.alpha_composite(Image.new("RGBA", render.size, "white"), render)))
            ious.append((actual & expected).sum() / (actual | expected).sum())
            psnr = compute_psnr(*(torch.from_numpy(image[..., :3]) / 255 for image in (row[-1], row[0])))
            print(f"Frame {index}, {name}: IoU {ious[-1]:.3f}, {psnr:.1f} dB")
        rows.append(np.concatenate(row, 1))
    Image.fromarray(np.concatenate(rows)).save(directory / "sheet.png")
    return float(min(ious))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path, help="a scene file of a capture that circles a subject")
    parser.add_argument("--blender", type=Path, default="blender", help="Blender 5.3 or later, or a Python with bpy")
    parser.add_argument("--length", type=float, default=0.12, help="of the subject, in metres")
    parser.add_argument("--width", type=int, default=320)
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), required=True, help="a scratch directory")
    arguments = parser.parse_args()
    output_directory = write_handoff(arguments)
    scene = load_scene(output_directory / "scene_00001_.safetensors")
    cameras = load_cameras(output_directory / "shot_00001_.json")
    imported = run_blender(arguments.blender, sorted(output_directory.glob("*.gl*")), cameras, arguments.out)
    print(f"Blender {imported['version']}")
    errors = measure_geometry(scene, cameras, imported, arguments.length)
    errors["1 - lowest IoU"] = 1 - compare_renders(output_directory, arguments.out)
    limits = dict(zip(errors, (0.5, 0.01, 0.1, 5, 0.2), strict=True))
    for name, error in errors.items():
        print(f"{name}: {error:.3g} (limit {limits[name]})")
    sys.exit(not all(error < limits[name] for name, error in errors.items()))


if __name__ == "__main__":
    main()

"""Writers of other tools' camera formats, independent of the readers under test."""

import json
import math

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from splatent_core.cameras import Cameras, build_pose_matrices

WIDTH, HEIGHT, FOCAL = 64, 48, 70.0
OPENGL = np.diag([1.0, -1, -1, 1])


def create_random_cameras(seed, count=4):
    generator = np.random.default_rng(seed)
    rotations = torch.from_numpy(Rotation.random(count, seed).as_matrix())
    poses = build_pose_matrices(
        rotations, torch.from_numpy(generator.normal(size=(count, 3)) * 10 ** generator.uniform(-2, 4))
    )
    K = torch.tensor([[FOCAL, 0, WIDTH / 2], [0, FOCAL, HEIGHT / 2], [0, 0, 1]], dtype=torch.float64)
    return Cameras(tuple(f"p {i}.png" for i in range(count)), ((WIDTH, HEIGHT),) * count, K.repeat(count, 1, 1), poses)


def iter_named_poses(cameras):
    return zip(cameras.names, cameras.world_to_camera.inverse().numpy(), strict=True)


def write_nerfstudio(cameras, directory):
    applied = np.array([[1, 0, 0, 2], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
    lens = {"w": WIDTH, "h": HEIGHT, "fl_x": FOCAL, "fl_y": FOCAL, "cx": WIDTH / 2, "cy": HEIGHT / 2}
    frames = [
        lens | {"file_path": f"images\\{name}", "transform_matrix": (applied @ pose @ OPENGL).tolist()}
        for name, pose in iter_named_poses(cameras)
    ]
    (directory / "transforms.json").write_text(
        json.dumps({"applied_transform": applied[:3].tolist(), "frames": frames[::-1]})
    )


def write_blender(cameras, directory):
    frames = [
        {"file_path": f"./images/{n[:-4]}", "transform_matrix": (p @ OPENGL).tolist()}
        for n, p in iter_named_poses(cameras)
    ]
    document = {"camera_angle_x": 2 * math.atan(WIDTH / 2 / FOCAL), "frames": frames}
    (directory / "transforms_train.json").write_text(json.dumps(document), "utf-16")


def write_splatting_cameras(cameras, directory):
    lens = {"width": WIDTH, "height": HEIGHT, "fx": FOCAL, "fy": FOCAL}
    entries = [
        lens | {"img_name": name[:-4], "position": pose[:3, 3].tolist(), "rotation": pose[:3, :3].tolist()}
        for name, pose in iter_named_poses(cameras)
    ]
    (directory / "cameras.json").write_text(json.dumps(entries), "utf-8-sig")


def write_llff(cameras, directory):
    rows = [
        np.c_[p[:3, 1], p[:3, 0], -p[:3, 2], p[:3, 3], [4 * HEIGHT, 4 * WIDTH, 4 * FOCAL]]
        for _, p in iter_named_poses(cameras)
    ]
    np.save(directory / "poses_bounds.npy", np.array([[*row.ravel(), 1, 9] for row in rows]))


def write_metashape(cameras, directory):
    entries = "".join(
        f'<camera label="{name[:-4]}" sensor_id="0"><transform>{" ".join(map(str, pose.ravel()))}</transform></camera>'
        for name, pose in iter_named_poses(cameras)
    )
    lens = f'<calibration class="adjusted"><resolution width="{WIDTH}" height="{HEIGHT}"/><f>{FOCAL}</f></calibration>'
    chunk = f'<sensors><sensor id="0">{lens}</sensor></sensors><cameras>{entries}<camera label="lost"/></cameras>'
    (directory / "export.xml").write_text(f"<document><chunk>{chunk}</chunk></document>")


def write_nerfstudio_path(cameras, directory):
    fov = math.degrees(2 * math.atan(HEIGHT / 2 / FOCAL))
    frames = [
        {"camera_to_world": (pose @ OPENGL).ravel().tolist(), "fov": fov} for _, pose in iter_named_poses(cameras)
    ]
    document = {"render_width": float(WIDTH), "render_height": float(HEIGHT), "camera_path": frames}
    (directory / "camera_path.json").write_text(json.dumps(document))


def write_capture(write, directory, seed=0):
    """Write four random cameras with `write(cameras, directory)`, and a uniform photo for each. Return the cameras."""
    cameras = create_random_cameras(seed)
    (directory / "images").mkdir(parents=True)
    for index, name in enumerate(cameras.names):
        Image.new("L", (WIDTH, HEIGHT), 10 * index).save(directory / "images" / name)
    (directory / "images/._p 0.png").write_text("a Mac's resource fork")
    write(cameras, directory)
    return cameras


def update_transforms(directory, frame=None, **values):
    """Merge `values` into the top level of transforms.json, and `frame` into its first frame."""
    document = json.loads((directory / "transforms.json").read_text()) | values
    document["frames"][0] |= frame or {}
    (directory / "transforms.json").write_text(json.dumps(document))

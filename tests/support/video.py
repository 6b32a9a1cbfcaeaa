"""Video decoding, HDR transfer functions and camera paths for test clips."""

import math
import struct

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from splatent_core.cameras import Cameras
from splatent_core.demo import trace_view
from splatent_core.media.video import Clip, iter_frames
from splatent_core.ops.images import to_float, to_uint8
from splatent_core.progress import ignore_progress
from splatent_core.warping import sample_images

SIZE = 384, 256


def decode_test_frames(path, **trim):
    decoded = iter_frames(Clip(path, path.name, **trim), ignore_progress)
    return {number: torch.from_numpy(frame.to_rgb(999)) for number, _, frame in decoded}


def encode_hlg(nits):
    luminance = nits @ [0.2627, 0.678, 0.0593] / 1000
    light = nits / 1000 / luminance ** (0.2 / 1.2)
    return np.where(
        light < 1 / 12, np.sqrt(3 * light), 0.178833 * np.log(np.maximum(12 * light - 0.284669, 1e-9)) + 0.559911
    )


def encode_pq(nits):
    power = (nits / 10_000) ** 0.159302
    return ((0.835938 + 18.851563 * power) / (1 + 18.6875 * power)) ** 78.84375


def create_cameras(times, step=0.035, pan=lambda t: 0 * t, zoom=lambda t: 1 + 0 * t):
    """An orbit of the demo's table, with repetitive tiles and bricks in view. `times` is in frames."""
    t = torch.as_tensor(times, dtype=torch.float64)
    angles = step * t
    centres = torch.stack([2.4 * angles.cos(), 2.4 * angles.sin(), 1.5 + 0.1 * (4 * angles).sin()], 1)
    facing = angles + math.pi + pan(t)
    targets = centres + torch.stack([facing.cos(), facing.sin(), torch.full_like(t, -0.35)], 1)
    K = t.new_tensor([[340, 0, SIZE[0] / 2], [0, 340, SIZE[1] / 2], [0, 0, 1]])
    cameras = Cameras.from_look_at(centres, targets, t.new_tensor([0, 0, 1]), K, SIZE)
    cameras.K[:, :2, :2] *= zoom(t)[:, None, None]
    return cameras


def trace_rays(camera, rays, face_side):
    """Return the demo's (H, W, 3) uint8 colours along (H, W, 3) `rays` in the space of `camera`, from a cube map."""
    turns = Rotation.from_euler("yx", [[0, 0], [90, 0], [180, 0], [270, 0], [0, 90], [0, -90]], degrees=True)
    rotations = torch.from_numpy(turns.as_matrix())
    local_rays = torch.einsum("fij,hwj->fihw", rotations, rays.double())
    faces, image = local_rays[:, 2].argmax(0), torch.zeros(3, *rays.shape[:2])
    K = rotations.new_tensor([[face_side / 2, 0, face_side / 2], [0, face_side / 2, face_side / 2], [0, 0, 1]])
    for face in faces.unique():
        view = Cameras.from_poses(rotations[face] @ camera.rotations, camera.centres, K, (face_side, face_side))
        positions = (local_rays[face, :2] / local_rays[face, 2].clamp(min=0.1)).float()
        image = sample_images(to_float(trace_view(view)[0])[None], positions[None])[0].where(faces == face, image)
    return to_uint8(image)


def trace_panorama(camera, width):
    longitudes, latitudes = ((torch.arange(n) + 0.5 - n / 2) * 2 * math.pi / width for n in (width, width // 2))
    longitude, latitude = torch.meshgrid(longitudes, latitudes, indexing="xy")
    rays = torch.stack([latitude.cos() * longitude.sin(), latitude.sin(), latitude.cos() * longitude.cos()], 2)
    return trace_rays(camera, rays, width // 4)


def trace_fisheye(camera, fov_degrees):
    """An equidistant projection at `SIZE`, with the horizontal field of view `fov_degrees`."""
    angles = ((torch.arange(side) + 0.5 - side / 2) * math.radians(fov_degrees) / SIZE[0] for side in SIZE)
    x, y = torch.meshgrid(*angles, indexing="xy")
    angle = torch.hypot(x, y)
    return trace_rays(camera, torch.stack([x * angle.sin() / angle, y * angle.sin() / angle, angle.cos()], 2), 288)


def trace_turntable(camera, background):
    """Return the demo's table over a fixed (H, W, 3) `background`, and its (H, W) silhouette."""
    photo, points = trace_view(camera)
    silhouette = (points[..., :2].norm(dim=2) < 1.05) & (points[..., 2] > 0.01)
    return photo.where(silhouette[..., None], background), silhouette


def move_index_to_front(data):
    """Return an MP4 whose `moov` precedes its one chunk, so that it still opens when truncated."""
    mdat, moov = data.index(b"mdat") - 4, data.rindex(b"moov") - 4
    index = bytearray(data[moov:])
    struct.pack_into(">I", index, index.index(b"stco") + 12, mdat + 8 + len(index))
    return data[:mdat] + index + data[mdat:moov]

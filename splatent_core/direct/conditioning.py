"""Conditioning inputs for video models, computed from a camera path: Plücker rays and point tracks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras
from ..errors import SplatentError
from ..progress import Progress, ignore_progress, track_progress
from ..scene import Scene
from ..splat import Splatter
from ..surfaces import compute_norms
from ..warping import sample_images
from .framing import Framing

_OCCLUSION_DEPTH_RATIO = 1.04
"""A point is occluded if its depth is at least this multiple of the rendered depth."""


def adjust_cameras_for_wan(cameras: Cameras) -> Cameras:
    """Crop `cameras` to sides that are multiples of 16, and repeat the last camera up to 4n + 1 frames.

    The crop matches the one that ComfyUI's Wan nodes apply to a start image.
    """
    width, height = (max(side - side % 16, 16) for side in cameras.size)
    last_index = len(cameras) - 1
    return Framing(width, height).reframe_cameras(cameras[[*range(last_index + 1), *[last_index] * (-last_index % 4)]])


def compute_wan_embedding(scene: Scene, cameras: Cameras, scale: float = 1.0) -> Tensor:
    """Return Wan's camera embedding for T cameras: (1, 24, ceil((T + 3) / 4), H, W) Plücker rays.

    Rays are relative to the first camera, in units in which the scene's typical depth is `scale`. Each latent frame
    packs 6 channels (moment, then direction) for each of 4 frames. The first frame is repeated to fill its group of 4,
    and the last frame is repeated to pad the final group.
    """
    local_cameras, last_index = scene.space.to_local_cameras(cameras), len(cameras) - 1
    poses = local_cameras.world_to_camera @ local_cameras.world_to_camera[0].inverse()
    poses[:, :3, 3] *= scale
    relative_cameras = Cameras(local_cameras.names, local_cameras.sizes, local_cameras.K, poses).to_device(poses.device)
    frame_indices = [0, 0, 0, *range(last_index + 1), *[last_index] * (-last_index % 4)]
    embedding = torch.empty(6, 4, len(frame_indices) // 4, *cameras.size[::-1])
    for position, index in enumerate(frame_indices):
        rays, planes = relative_cameras[index].compute_ray_directions()[0], embedding[:, position % 4, position // 4]
        planes[3:] = rays / compute_norms(rays)
        origins = relative_cameras.centres[index, :, None, None].expand_as(rays)
        planes[:3] = torch.linalg.cross(origins, planes[3:], dim=0)
    return embedding.flatten(0, 1)[None]


def compute_point_tracks(
    splatter: Splatter, cameras: Cameras, max_count: int, progress: Progress = ignore_progress
) -> tuple[Tensor, Tensor]:
    """Track N <= `max_count` surface points, spread over the first frame, through T cameras.

    Returns (T, N, 2) pixel positions and (T, N) bool visibilities, on the CPU.
    """
    local_cameras, positions, visibilities = splatter.to_local_cameras(cameras), [], []
    points = _sample_surface_points(splatter, local_cameras[0], max_count)
    if not len(points):
        raise SplatentError("The first camera sees no surface to track. Start the path nearer the photos.")
    for index in track_progress(range(len(local_cameras)), progress):
        (x, y, depth), is_inside = local_cameras[index].project_points(points)
        pixels = torch.stack([x, y]).nan_to_num(0, 0, 0)
        grid = pixels / pixels.new_tensor(local_cameras.size)[:, None] * 2 - 1
        disparity = splatter.render_coarse(local_cameras[index]).disparity
        surface_disparity = sample_images(disparity, grid[None, :, None])[0, 0, 0]
        positions.append(pixels.T.cpu())
        visibilities.append((is_inside & (depth * surface_disparity < _OCCLUSION_DEPTH_RATIO)).cpu())
    return torch.stack(positions), torch.stack(visibilities)


def _sample_surface_points(splatter: Splatter, camera: Cameras, max_count: int) -> Tensor:
    """Return (N, 3) points of the rendered surface at Sobol-sampled pixels, in the scene's local space.

    Pixels near depth discontinuities are skipped, because their depth mixes two surfaces.
    """
    render = splatter.render_coarse(camera)
    disparity, (height, width) = render.disparity[0], render.disparity.shape[-2:]
    is_smooth = F.max_pool2d(disparity, 5, 1, 2) < -1.08 * F.max_pool2d(-disparity, 5, 1, 2)
    sobol_samples = torch.quasirandom.SobolEngine(2).draw(64 * max_count + 1)[1:].to(disparity.device)
    columns, rows = (sobol_samples * sobol_samples.new_tensor([width, height])).long().T
    indices = (is_smooth & (render.alpha[0] > 0.5))[0, rows, columns].nonzero()[:max_count, 0]
    rays = camera.resize_to([(width, height)]).compute_ray_directions()[0]
    return camera.centres + (rays / disparity)[:, rows[indices], columns[indices]].T

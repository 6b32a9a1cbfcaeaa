"""Pinhole cameras in OpenCV's convention: x right, y down, z forward, pixel centres at +0.5."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .errors import SplatentError
from .ops.tensors import get_constant, select_rows

Size = tuple[int, int]
"""Width and height in pixels."""


@dataclass(frozen=True, eq=False)
class Cameras:
    """A batch of N cameras. Indexing and iteration return `Cameras`, so a single camera is a batch of one."""

    names: tuple[str, ...]
    sizes: tuple[Size, ...]
    K: Tensor
    """(N, 3, 3) intrinsic matrices, in pixels."""
    world_to_camera: Tensor
    """(N, 4, 4) extrinsic matrices. float64 in world space, whose coordinates may be geographic."""

    @classmethod
    def from_look_at(cls, centres: Tensor, targets: Tensor, up: Tensor, K: Tensor, size: Size) -> Cameras:
        """Create cameras at (N, 3) `centres` that face `targets`, with one shared (3, 3) `K`."""
        forward = torch.nn.functional.normalize(targets - centres, dim=-1)
        right = torch.nn.functional.normalize(torch.linalg.cross(forward, up.expand_as(forward)), dim=-1)
        rotations = torch.stack([right, torch.linalg.cross(forward, right), forward], 1)
        return cls.from_poses(rotations, centres, K, size)

    @classmethod
    def from_poses(cls, rotations: Tensor, centres: Tensor, K: Tensor, size: Size) -> Cameras:
        """Create cameras named 00000, 00001, ... from (N, 3, 3) world-to-camera rotations and (N, 3) centres."""
        count = len(centres)
        names = tuple(f"{frame:05d}" for frame in range(count))
        return cls(names, (size,) * count, K.repeat(count, 1, 1), build_pose_matrices(rotations, centres))

    @classmethod
    def concatenate(cls, parts: Sequence[Cameras]) -> Cameras:
        return cls(
            tuple(name for part in parts for name in part.names),
            tuple(size for part in parts for size in part.sizes),
            torch.cat([part.K for part in parts]),
            torch.cat([part.world_to_camera for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, indices: int | Sequence[int]) -> Cameras:
        index_list = [indices] if isinstance(indices, int) else list(indices)
        names, sizes = tuple(self.names[i] for i in index_list), tuple(self.sizes[i] for i in index_list)
        return Cameras(names, sizes, select_rows(self.K, index_list), select_rows(self.world_to_camera, index_list))

    def select_on_device(self, indices: Tensor, size: Size) -> Cameras:
        """Select by an index tensor, without a GPU sync. Names are dropped, and every camera must have `size`."""
        K, poses = self.K.index_select(0, indices), self.world_to_camera.index_select(0, indices)
        return Cameras(("",) * len(indices), (size,) * len(indices), K, poses)

    def __iter__(self) -> Iterator[Cameras]:
        return (self[index] for index in range(len(self)))

    @property
    def size(self) -> Size:
        """The image size that all cameras share. Raises if their sizes differ."""
        distinct_sizes = sorted(set(self.sizes))
        if len(distinct_sizes) != 1:
            size_text = " and ".join(f"{width}×{height}" for width, height in distinct_sizes[:2])
            raise SplatentError(f"One batch needs cameras of one size, but these include {size_text}.")
        return distinct_sizes[0]

    @property
    def most_common_size(self) -> Size:
        return Counter(self.sizes).most_common(1)[0][0]

    @property
    def max_pixel_count(self) -> int:
        """Width × height of the largest image."""
        return max(width * height for width, height in self.sizes)

    @property
    def rotations(self) -> Tensor:
        """(N, 3, 3) world-to-camera rotations. The rows are the right, down and forward axes in world space."""
        return self.world_to_camera[:, :3, :3]

    @property
    def centres(self) -> Tensor:
        """(N, 3) camera positions."""
        return -(self.rotations.mT @ self.world_to_camera[:, :3, 3:])[..., 0]

    @property
    def projections(self) -> Tensor:
        """(N, 3, 4) matrices from homogeneous world points to (x·depth, y·depth, depth)."""
        return self.K @ self.world_to_camera[:, :3]

    @property
    def back_projections(self) -> Tensor:
        """(N, 3, 3) matrices from homogeneous pixels to world directions.

        `K` is inverted by cofactors, because `torch.linalg.inv` forces a GPU sync.
        """
        cofactors = torch.linalg.cross(self.K.roll(-1, 1), self.K.roll(-2, 1))
        return (cofactors @ self.rotations).mT / (cofactors[:, :1] @ self.K[:, :1].mT)

    def to_device(self, device: torch.device) -> Cameras:
        """Return the cameras as float32 on `device`."""
        return replace(self, K=self.K.float().to(device), world_to_camera=self.world_to_camera.float().to(device))

    def replace_poses(self, rotations: Tensor, centres: Tensor) -> Cameras:
        """Return the cameras with (N, 3, 3) world-to-camera rotations and (N, 3) centres."""
        return replace(self, world_to_camera=build_pose_matrices(rotations, centres))

    def resize_to(self, sizes: Sequence[Size]) -> Cameras:
        """Return cameras with the same fields of view and new image sizes, one per camera."""
        factors = tuple((new[0] / old[0], new[1] / old[1], 1) for new, old in zip(sizes, self.sizes, strict=True))
        return replace(self, sizes=tuple(sizes), K=self.K * get_constant(factors, self.K)[..., None])

    def scale_resolution(self, factor: float) -> Cameras:
        return self.resize_to([(max(1, round(w * factor)), max(1, round(h * factor))) for w, h in self.sizes])

    def compute_downscale_factor(self, max_pixel_count: int) -> float:
        """Return the resolution factor, at most 1, that reduces the largest image to `max_pixel_count`."""
        return min(1.0, (max_pixel_count / self.max_pixel_count) ** 0.5)

    def crop_to_multiple(self, multiple: int) -> Cameras:
        """Centre-crop each side to a multiple of `multiple` px, as ComfyUI's VAE Encode does.

        The principal point moves with the crop.
        """
        for name, (width, height) in zip(self.names, self.sizes, strict=True):
            if min(width, height) < multiple:
                raise SplatentError(f"{name} is {width}×{height} px, but each side must be at least {multiple} px.")
        K = self.K.clone()
        K[:, :2, 2] -= K.new_tensor([[w % multiple // 2, h % multiple // 2] for w, h in self.sizes])
        return replace(self, sizes=tuple((w - w % multiple, h - h % multiple) for w, h in self.sizes), K=K)

    def split_batches(self, max_batch_size: int) -> list[list[int]]:
        """Split the indices into consecutive batches of at most `max_batch_size` cameras of one image size."""
        batches: list[list[int]] = []
        for index, size in enumerate(self.sizes):
            if batches and len(batches[-1]) < max_batch_size and self.sizes[batches[-1][0]] == size:
                batches[-1].append(index)
            else:
                batches.append([index])
        return batches

    def project_points(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Project (P, 3) points into the first camera.

        Returns (3, P) pixel x, pixel y and depth, and a (P,) mask of the points inside the view frustum.
        """
        projection = self.projections[0]
        x, y, depth = projection[:, :3] @ points.T + projection[:, 3:]
        x, y, (width, height) = x / depth, y / depth, self.size
        return torch.stack([x, y, depth]), (depth > 0) & (x > 0) & (x < width) & (y > 0) & (y < height)

    def compute_min_distances(self, points: Tensor, radii: Tensor | None = None) -> Tensor:
        """Return the (P,) distance from each of (P, 3) points to the nearest camera centre.

        With (N,) `radii`, it is the signed distance to the nearest sphere around a centre. Cameras are processed in
        batches to bound memory.
        """
        min_distances = torch.full_like(points[:, 0], torch.inf)
        radii = points.new_zeros(len(self)) if radii is None else radii
        for centres, batch_radii in zip(self.centres.split(32), radii.split(32), strict=True):
            min_distances = min_distances.minimum(torch.cdist(points, centres).sub_(batch_radii).amin(1))
        return min_distances

    def create_pixel_grid(self) -> Tensor:
        """Return (3, H, W) homogeneous pixel centres for the shared image size."""
        return create_pixel_centres(self.size, self.K)

    def compute_ray_directions(self) -> Tensor:
        """Return (N, 3, H, W) world-space ray directions, scaled to a camera-space z of 1."""
        return torch.einsum("nij,jhw->nihw", self.back_projections, self.create_pixel_grid())


def create_pixel_centres(size: Size, like: Tensor) -> Tensor:
    """Return (3, H, W) homogeneous pixel centres (x, y, 1), with the dtype and device of `like`."""
    xs, ys = (torch.arange(side, dtype=like.dtype, device=like.device) + 0.5 for side in size)
    x, y = torch.meshgrid(xs, ys, indexing="xy")
    return torch.stack([x, y, torch.ones_like(x)])


def compute_focal_length(side_length: int, fov_radians: float) -> float:
    """Return the focal length in pixels at which `side_length` pixels span the field of view `fov_radians`."""
    return side_length / 2 / math.tan(fov_radians / 2)


def build_pose_matrices(rotations: Tensor, centres: Tensor) -> Tensor:
    """Return (N, 4, 4) world-to-camera matrices from (N, 3, 3) world-to-camera rotations and (N, 3) centres."""
    poses = torch.eye(4, dtype=centres.dtype, device=centres.device).repeat(len(centres), 1, 1)
    poses[:, :3, :3] = rotations
    poses[:, :3, 3:] = -rotations @ centres[..., None]
    return poses


def compute_pose_distances(first: Cameras, second: Cameras) -> Tensor:
    """Return the (A, B) pairwise pose distances of the Splatent paper: ‖c₁ − c₂‖ + 0.5 ‖R₁ − R₂‖.

    Pass cameras in a scene's `LocalSpace`, so that the result does not depend on the capture's scale.
    """
    compute_mode = "donot_use_mm_for_euclid_dist"
    centre_distances = torch.cdist(first.centres, second.centres, compute_mode=compute_mode)
    rotation_distances = torch.cdist(first.rotations.flatten(1), second.rotations.flatten(1), compute_mode=compute_mode)
    return centre_distances + 0.5 * rotation_distances


def find_nearest_neighbours(cameras: Cameras, count: int) -> list[list[int]]:
    """Return, for each camera, the indices of up to `count` other cameras by ascending pose distance."""
    distances = compute_pose_distances(cameras, cameras).fill_diagonal_(torch.inf)
    return distances.argsort(dim=1, stable=True)[:, : min(count, len(cameras) - 1)].tolist()


def sample_farthest_cameras(cameras: Cameras, count: int) -> list[int]:
    """Return up to `count` sorted indices, by farthest point sampling of the camera centres."""
    return _sample_farthest_points(cameras.centres, count)


def sample_diverse_views(cameras: Cameras, count: int) -> list[int]:
    """Return up to `count` sorted indices, by farthest point sampling of centres and viewing directions.

    The direction separates the cameras of a rig, which share one centre.
    """
    centres = cameras.centres - cameras.centres.mean(0)
    rms_radius = centres.square().sum(1).mean().sqrt().clamp(min=1e-12)
    return _sample_farthest_points(torch.cat([centres / rms_radius, cameras.rotations[:, 2]], 1), count)


def _sample_farthest_points(points: Tensor, count: int) -> list[int]:
    min_distances, indices = torch.full_like(points[:, 0], torch.inf), []
    for _ in range(min(count, len(points))):
        indices.append(int(min_distances.argmax()))
        min_distances = min_distances.minimum((points - points[indices[-1]]).norm(dim=1))
        min_distances[indices[-1]] = -1
    return sorted(indices)


@dataclass(frozen=True, eq=False)
class LocalSpace:
    """The normalized coordinate system of the Gaussians: local = (world − origin) / unit.

    The origin is near the cameras, and the typical depth is 1. World space is the coordinate system of the capture.
    """

    origin: Tensor
    """(3,) float64, in world space."""
    unit: float
    """The world-space length of one local unit."""

    def to_local_points(self, world_points: Tensor) -> Tensor:
        return (world_points - self.origin) / self.unit

    def to_world_points(self, points: Tensor) -> Tensor:
        return points.double() * self.unit + self.origin

    def to_local_cameras(self, world_cameras: Cameras) -> Cameras:
        return world_cameras.replace_poses(world_cameras.rotations, self.to_local_points(world_cameras.centres))

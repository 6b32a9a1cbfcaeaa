"""Collision tests of camera paths against a scene's surfaces. All points are in world space."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree
from torch import Tensor

from ..cameras import Cameras, compute_pose_distances
from ..ops.rotations import convert_quaternions_to_matrices
from ..scene import Scene

DISTANCE_FACTORS = (1, 0.9, 0.8, 0.7, 0.6)
"""Cameras round a subject try these factors of their distance from it, in this order, until they are clear."""
_MIN_OPACITY, _MAX_GAUSSIAN_COUNT = 0.3, 40_000
_NEIGHBOUR_COUNT = 16
"""A position's clearance is the distance to its Nth nearest surface point, so that one floater is no obstacle."""
_MAX_MARGIN, _MARGIN_RATIO = 0.1, 0.6
"""The required clearance is at most the first value, in typical scene depths. It is also at most the second value times
the clearance of the nearest input camera, because that camera was not in a wall.
"""
_STOP_MARGIN_RATIO = 1.2
"""A shortened path ends with this multiple of the required clearance, so that another move can start there."""
_MAX_SAMPLE_COUNT, _ROUTE_NEIGHBOUR_COUNT = 200_000, 8


class Obstacles:
    """The surfaces of a scene, as a point cloud. A surface that no photo shows is not among them."""

    def __init__(self, scene: Scene) -> None:
        self._space, self._surface_tree = scene.space, KDTree(_sample_surfaces(scene), balanced_tree=False)
        centres = scene.space.to_local_points(scene.views.captured_cameras.centres).numpy()
        self._camera_tree = KDTree(centres)
        self._margins = (_MARGIN_RATIO * self._measure_clearances(centres)).clip(1e-6, _MAX_MARGIN)
        self._step = float(np.median(self._margins)) / 2

    def find_blocked_segments(self, starts: Tensor, ends: Tensor) -> np.ndarray:
        """Return an (N,) bool mask of the segments between (N, 3) points that pass too close to a surface."""
        segment_indices, _, ratios = self._sample_segments(starts, ends)
        return np.bincount(segment_indices, ratios < 1, len(starts)) > 0

    def is_path_clear(self, centres: Tensor) -> bool:
        """Whether the polyline through (N, 3) `centres` keeps clear of every surface."""
        return not self.find_blocked_segments(centres[:-1], centres[1:]).any()

    def find_clear_fraction(self, centres: Tensor) -> float:
        """Return the position at which to stop along (N, 3) `centres`, from 0 at the first to 1 at the last.

        A path that starts too close to a surface may continue while it gets no closer.
        """
        segment_indices, fractions, ratios = self._sample_segments(centres[:-1], centres[1:])
        is_blocked = ratios < min(1, 0.9 * ratios[0])
        if not is_blocked.any():
            return 1
        stop_index = np.flatnonzero(ratios[: is_blocked.argmax()] >= _STOP_MARGIN_RATIO).max(initial=0)
        return float(segment_indices[stop_index] + fractions[stop_index]) / (len(centres) - 1)

    def insert_detours(self, cameras: Cameras, indices: list[int]) -> tuple[list[int], bool]:
        """Return `indices` into `cameras`, with other cameras inserted wherever a surface separates two of them.

        The second result is False if some pair has no clear route through the cameras.
        """
        centres = cameras.centres
        is_blocked = self.find_blocked_segments(centres[indices[:-1]], centres[indices[1:]])
        if not is_blocked.any():
            return indices, True
        graph, route, is_clear = self._create_route_graph(cameras), indices[:1], True
        for start, end, needs_detour in zip(indices, indices[1:], is_blocked, strict=False):
            if needs_detour:
                next_indices = dijkstra(graph, directed=False, indices=end, return_predecessors=True)[1]
                is_clear = is_clear and bool(next_indices[start] >= 0)
                while next_indices[route[-1]] not in (end, -9999):  # scipy's value for no predecessor.
                    route.append(int(next_indices[route[-1]]))
            route.append(end)
        return route, is_clear

    def _create_route_graph(self, cameras: Cameras) -> coo_array:
        """Return the pose distances between the cameras that are nearby or consecutive, and not separated."""
        centres, local_cameras = cameras.centres, self._space.to_local_cameras(cameras)
        is_edge = torch.ones(len(cameras) - 1, dtype=torch.bool).diag(1)
        is_edge.scatter_(1, torch.cdist(centres, centres).argsort(1)[:, : _ROUTE_NEIGHBOUR_COUNT + 1], True)
        starts, ends = (is_edge | is_edge.T).triu(1).nonzero().T
        is_clear = torch.from_numpy(~self.find_blocked_segments(centres[starts], centres[ends]))
        starts, ends = starts[is_clear], ends[is_clear]
        lengths = compute_pose_distances(local_cameras, local_cameras)[starts, ends] + 1e-9
        return coo_array((lengths.numpy(), (starts.numpy(), ends.numpy())), is_edge.shape)

    def _sample_segments(self, starts: Tensor, ends: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each sample's segment index, its fraction along the segment, and its clearance over the required."""
        origins = self._space.to_local_points(starts).numpy()
        offsets = self._space.to_local_points(ends).numpy() - origins
        lengths = np.linalg.norm(offsets, axis=1)
        counts = (lengths / max(self._step, lengths.sum() / _MAX_SAMPLE_COUNT)).astype(int) + 2
        indices = np.repeat(np.arange(len(counts)), counts)
        fractions = (np.arange(len(indices)) - (counts.cumsum() - counts)[indices]) / (counts[indices] - 1)
        points = origins[indices] + fractions[:, None] * offsets[indices]
        return indices, fractions, self._measure_clearances(points) / self._margins[self._camera_tree.query(points)[1]]

    def _measure_clearances(self, local_points: np.ndarray) -> np.ndarray:
        """Return (N,) clearances. They are infinite beyond the distance at which they could matter."""
        max_distance = _MAX_MARGIN / _MARGIN_RATIO
        return self._surface_tree.query(local_points, [_NEIGHBOUR_COUNT], distance_upper_bound=max_distance)[0][:, 0]


def _sample_surfaces(scene: Scene) -> np.ndarray:
    """Return (P, 3) local-space points of the opaque Gaussians, at ±1 standard deviation along their two longest axes.

    A blank wall has few, large Gaussians, so their means alone would leave gaps.
    """
    indices = (scene.gaussians.opacities > _MIN_OPACITY).nonzero()[:, 0]
    if len(indices) > _MAX_GAUSSIAN_COUNT:
        indices = indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))]
    gaussians = scene.gaussians[indices[:_MAX_GAUSSIAN_COUNT]]
    axes = (convert_quaternions_to_matrices(gaussians.quaternions) * gaussians.scales.T).permute(2, 1, 0)
    axes = axes.take_along_dim(gaussians.scales.argsort(1)[:, 1:, None], 1)
    return (gaussians.means[:, None] + torch.cat([axes, -axes], 1)).flatten(0, 1).double().numpy()

"""Estimates how much of a camera's frame the photos cover, without rendering it."""

import torch
from torch import Tensor

from ..cameras import Cameras, sample_diverse_views
from ..ops.images import fill_holes, resize_images
from ..scene import Scene
from ..warping import unproject_disparity
from .framing import scale_focal_length

_VIEW_COUNT, _MAX_GAUSSIAN_COUNT, _MIN_OPACITY = 24, 20_000, 0.3
_PATCH_COUNT, _CELL_COUNT, _MIN_PATCHES_PER_CELL = 4_000, 300, 4
"""The number of surface patches per photo, and of cells in the grid that a frame is divided into."""


class Coverage:
    """The photographed surfaces, as patches that tile each photo. Sky and blank walls have patches too."""

    def __init__(self, scene: Scene) -> None:
        self._space, cameras = scene.space, scene.views.captured_cameras
        means = scene.gaussians.means[scene.gaussians.opacities > _MIN_OPACITY]
        means = means[:: len(means) // _MAX_GAUSSIAN_COUNT + 1]
        points, areas = [], []
        for world_camera in cameras[sample_diverse_views(cameras, _VIEW_COUNT)]:
            camera = self._create_grid_camera(world_camera, _PATCH_COUNT)
            disparity = _rasterize_disparity(self._create_grid_camera(world_camera, _CELL_COUNT), means)
            disparity = resize_images(disparity, camera.size)
            points.append(unproject_disparity(camera, disparity)[0].flatten(1).T)
            areas.append(1 / (disparity.flatten().square() * camera.K[0].det()))
        self._points, self._areas = torch.cat(points), torch.cat(areas)
        self._patch_view_area = _compute_view_area(cameras[0]) / _PATCH_COUNT

    def estimate_hole_fractions(self, cameras: Cameras) -> Tensor:
        """Return the (N,) fraction of each world-space camera's frame that no patch covers."""
        fractions = []
        for world_camera in cameras:
            # A long lens gets fewer cells, which would otherwise fall between the patches.
            cell_count = _compute_view_area(world_camera) / self._patch_view_area / _MIN_PATCHES_PER_CELL
            camera = self._create_grid_camera(world_camera, min(max(cell_count, 1), _CELL_COUNT))
            # A cell that is partly covered counts as covered, so the grid extends half a cell beyond the frame.
            camera = scale_focal_length(camera, 1 - _CELL_COUNT**-0.5)
            cell_indices, depths, is_inside = _project_to_cells(camera, self._points)
            image_areas = self._areas[is_inside] * camera.K[0].det() / depths.square()
            cell_areas = torch.zeros(camera.max_pixel_count).index_add(0, cell_indices, image_areas)
            fractions.append((1 - 2 * cell_areas).clamp(min=0).mean())
        return torch.stack(fractions)

    def _create_grid_camera(self, world_camera: Cameras, cell_count: float) -> Cameras:
        """Return the camera in local space and float32, with about `cell_count` pixels."""
        camera = world_camera.scale_resolution((cell_count / world_camera.max_pixel_count) ** 0.5)
        return self._space.to_local_cameras(camera).to_device(camera.K.device)


def _compute_view_area(camera: Cameras) -> float:
    """Return the area of the camera's frame at a depth of 1."""
    return camera.max_pixel_count / float(camera.K[0].det())


def _project_to_cells(camera: Cameras, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the flat pixel indices and depths of the `points` in the frustum, and the (P,) mask of those points."""
    projected, is_inside = camera.project_points(points)
    x, y, depths = projected[:, is_inside]
    return y.long() * camera.size[0] + x.long(), depths, is_inside


def _rasterize_disparity(camera: Cameras, points: Tensor) -> Tensor:
    """Return the (1, 1, H, W) disparity of the nearest point in each pixel. Empty pixels are interpolated."""
    cell_indices, depths, _ = _project_to_cells(camera, points)
    disparity = torch.zeros(camera.max_pixel_count).scatter_reduce(0, cell_indices, 1 / depths, "amax")
    disparity = disparity.view(1, 1, *camera.size[::-1])
    return fill_holes(disparity, (disparity > 0).float(), 1)

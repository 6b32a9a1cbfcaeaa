"""Selects the Gaussians of an object that is masked in a few frames, without the surface that it rests on."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..cameras import Cameras
from ..ops.images import resize_images
from ..splat import Splatter
from ..surfaces import dilate_images
from ..warping import unproject_disparity

_PIXEL_COUNT, _MIN_PIXEL_COUNT, _MARGIN = 40_000, 9, 2
"""Masks are resized to the first count. Smaller regions than the second are ignored. The margin is in those pixels."""
_DEPTH_RATIO = 1.25
"""An object is at most this multiple of its shorter side deep, unless its visible surface is deeper."""
_PLANE_THICKNESS, _VOXEL_SIZE, _SEARCH_RADIUS = 0.025, 0.04, 1.2
"""Fractions of the object's size."""
_PLANE_COUNT, _MIN_INLIER_FRACTION, _MIN_RAISED_FRACTION = 200, 0.3, 0.5
_OCCLUSION_TOLERANCE, _MIN_SOLID_OPACITY = 0.03, 0.2


class Support(NamedTuple):
    """The plane that an object rests on, in local space."""

    origin: Tensor
    normal: Tensor
    """(3,) unit vector towards the object."""
    colour: Tensor
    """(3,) median RGB around the object."""
    object_size: float


class Selection(NamedTuple):
    is_selected: Tensor
    """(N,) bool mask of the Gaussians."""
    support: Support | None


class MaskedFrame:
    """A mask with the scene's rendered surface, at low resolution on the host."""

    def __init__(self, splatter: Splatter, local_camera: Cameras, mask: Tensor) -> None:
        camera = local_camera.scale_resolution(local_camera.compute_downscale_factor(_PIXEL_COUNT))
        colour, disparity, alpha = (
            resize_images(planes, camera.size).cpu() for planes in splatter.render_coarse(local_camera)
        )
        self._camera, self._means = camera.to_device(colour.device), splatter.scene.gaussians.means
        self._opacities, self._scales = splatter.scene.gaussians.opacities, splatter.scene.gaussians.scales
        self._colours, self._depths, self._is_opaque = colour[0], 1 / disparity[0, 0], alpha[0, 0] > 0.5
        self._points = unproject_disparity(self._camera, disparity)[0]
        self._mask = resize_images(mask[None, None].float().cpu(), camera.size)[0, 0] > 0.3
        (x, y, self._mean_depths), self._is_inside = self._camera.project_points(self._means)
        self._rows, self._columns = (torch.where(self._is_inside, values, 0).long() for values in (y, x))

    def find_excluded_gaussians(self) -> Tensor:
        """Return the (N,) mask of the Gaussians that this frame sees outside its mask."""
        nearest_depths = -dilate_images(-self._depths[None], _MARGIN)[0]
        is_visible = self._mean_depths < (1 + _OCCLUSION_TOLERANCE) * self._sample(nearest_depths)
        return self._is_inside & is_visible & ~self._sample(_dilate_mask(self._mask, 2 * _MARGIN))

    def select_objects(self) -> list[Selection]:
        """Return a selection for each connected region of the mask that shows a surface."""
        labels, count = ndimage.label(self._mask.numpy(), np.ones((3, 3)))
        regions = (torch.from_numpy(labels == label) & self._is_opaque for label in range(1, count + 1))
        return [self._select_object(region) for region in regions if region.sum() >= _MIN_PIXEL_COUNT]

    def _select_object(self, region: Tensor) -> Selection:
        interior = ~_dilate_mask(~region, _MARGIN)  # The depth at an outline blends the object with its background.
        interior = interior if interior.sum() >= _MIN_PIXEL_COUNT else region
        surface, depths = self._points[:, interior].T, self._depths[interior]
        front, median, back = depths.quantile(depths.new_tensor([0.02, 0.5, 0.8])).tolist()
        extents = (int(region.any(axis).sum()) * median / float(self._camera.K[0, 0, 0]) for axis in (0, 1))
        width, size = sorted(extents)
        far = min(max(back + 0.3 * width, front + _DEPTH_RATIO * width), median + 2 * size)
        is_selected = self._is_inside & self._sample(_dilate_mask(region, _MARGIN))
        is_selected &= (self._mean_depths > front - 0.2 * width) & (self._mean_depths < far)
        surface = surface[depths < far]
        if support := self._find_support(region, surface, size):
            is_selected &= (self._means - support.origin) @ support.normal > _PLANE_THICKNESS * size
            surface = surface[(surface - support.origin) @ support.normal > _PLANE_THICKNESS * size]
        if is_selected.any():
            is_solid = (self._sample(region) & (self._opacities > _MIN_SOLID_OPACITY))[is_selected]
            voxel_size = max(_VOXEL_SIZE * size, 2 * float(self._scales[is_selected].amax(1).median()))
            is_connected = _find_connected(self._means[is_selected], is_solid, surface, voxel_size)
            is_selected = is_selected.masked_scatter(is_selected, is_connected)
        return Selection(is_selected, support)

    def _find_support(self, region: Tensor, surface: Tensor, size: float) -> Support | None:
        """Fit a plane to the surroundings by RANSAC. None if there is none, or if the object lies flat in it."""
        width = max(round(0.3 * int(region.sum()) ** 0.5), 3 * _MARGIN)
        is_near = (self._points - surface.median(0).values[:, None, None]).norm(dim=0) < _SEARCH_RADIUS * size
        ring = _dilate_mask(region, width) & ~_dilate_mask(self._mask, _MARGIN) & self._is_opaque & is_near
        points, thickness = self._points[:, ring].T, _PLANE_THICKNESS * size
        if len(points) < _MIN_PIXEL_COUNT:
            return None
        corners = points[torch.randint(len(points), (3, _PLANE_COUNT), generator=torch.Generator().manual_seed(0))]
        normals = torch.nn.functional.normalize(torch.linalg.cross(corners[1] - corners[0], corners[2] - corners[0]))
        normals *= ((self._camera.centres - corners[0]) * normals).sum(1, keepdim=True).sign()
        offsets = (normals * corners[0]).sum(1, keepdim=True)
        is_inlier = ((normals @ points.T - offsets).abs() < thickness) & normals.any(1, keepdim=True)
        heights = normals @ surface[:: len(surface) // 1_000 + 1].T - offsets
        # A plane that cuts through the object is not one that it rests on.
        scores = is_inlier.float().mean(1) - 2 * (heights < -2 * thickness).float().mean(1)
        best = int(scores.argmax())
        if scores[best] < _MIN_INLIER_FRACTION or (heights[best] > thickness).float().mean() < _MIN_RAISED_FRACTION:
            return None
        inliers = points[is_inlier[best]]
        normal = torch.linalg.svd(inliers - inliers.mean(0), full_matrices=False).Vh[2]
        colour = self._colours[:, ring][:, is_inlier[best]].median(1).values
        return Support(inliers.mean(0), normal * (normal @ normals[best]).sign(), colour, size)

    def _sample(self, image: Tensor) -> Tensor:
        """Return the (N,) values of an (h, w) image at the Gaussians. Those outside the frame get any value."""
        return image[self._rows, self._columns]


def _dilate_mask(mask: Tensor, radius: int) -> Tensor:
    return torch.from_numpy(ndimage.maximum_filter(mask.numpy(), 2 * radius + 1))


def _find_connected(points: Tensor, is_solid: Tensor, seeds: Tensor, voxel_size: float) -> Tensor:
    """Return the (P,) mask of the (P, 3) `points` in or next to the connected components that hold `seeds`.

    The components are of the voxels that hold a seed, or a point of the (P,) mask `is_solid`.
    """
    all_points = torch.cat([points, seeds])
    voxel_size = max(voxel_size, float((all_points.amax(0) - all_points.amin(0)).max()) / 128)
    voxels = tuple(((all_points - all_points.amin(0)) / voxel_size).long().T.numpy())
    is_occupied = np.zeros([int(axis.max()) + 1 for axis in voxels], bool)
    is_linking = np.pad(is_solid.numpy(), (0, len(seeds)), constant_values=True)
    is_occupied[tuple(axis[is_linking] for axis in voxels)] = True
    labels = ndimage.label(is_occupied, np.ones((3, 3, 3)))[0]
    is_connected = np.isin(labels, labels[voxels][len(points) :])
    return torch.from_numpy(ndimage.maximum_filter(is_connected, 5)[voxels][: len(points)])

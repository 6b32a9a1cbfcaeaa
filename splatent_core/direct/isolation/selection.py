"""Selects points on a scene's subject, from the geometry alone or from masks. All points are in the local space."""

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor

from ...cameras import Cameras, sample_diverse_views
from ...errors import SplatentError
from ...ops.images import resize_images
from ...scene import MAX_HINT_COUNT, Plane, Scene, SubjectMasks
from ...splat import Splatter
from ...surfaces import dilate_images
from ...warping import unproject_disparity
from ..scene_layout import SceneLayout
from .support import fit_support_plane

MAX_POINT_COUNT = 2_000
_VIEW_COUNT = 24
_SEARCH_RADIUS, _PLANE_THICKNESS, _VOXEL_SIZE = 0.6, 0.012, 0.02
"""Fractions of the median distance from the cameras to the subject."""
_MIN_OPACITY, _SPACING_NEIGHBOUR = 0.3, 8
_MIN_VIEW_FRACTION = 0.5
"""Clusters are built from the Gaussians that are in the frustum of at least this fraction of the cameras."""
_MIN_CLUSTER_WEIGHT_RATIO, _MIN_MASKED_WEIGHT_RATIO = 0.25, 0.05
"""Clusters with this fraction of the largest cluster's weight are included, as a subject may be several objects."""
_MIN_POINT_COUNT, _MIN_SUBJECT_FRACTION = 50, 0.003
"""The smallest subject that is found without a mask, as a count and as a fraction of all Gaussians."""
_MAX_IMAGE_EXTENT = 0.85
"""A cluster with a larger extent in every view (1 is the image border) is the whole scene, not a subject."""
_MAX_DEPTH_STEP = 0.04
"""A pixel whose neighbours' depths differ by a larger fraction is on an outline, and would link two objects."""
_MASK_PIXEL_COUNT, _MASK_MARGIN = 40_000, 2
"""Masks are resized to this pixel count, and are uncertain within this many of those pixels of their outline."""


def compute_image_extents(cameras: Cameras, points: Tensor) -> Tensor:
    """Return (N,) extents of `points` in N cameras: 0 at the image centre and 1 at the border.

    An extent is the 99th percentile of max(|x|, |y|) in normalised device coordinates.
    """
    offsets = (camera.project_points(points)[0][:2].T / points.new_tensor(camera.size) * 2 - 1 for camera in cameras)
    return torch.stack([offset.abs().amax(1).quantile(0.99) for offset in offsets])


def subsample_points(points: Tensor) -> Tensor:
    return points[:: len(points) // MAX_POINT_COUNT + 1].clone()


def select_from_geometry(layout: SceneLayout) -> Tensor | None:
    """Return (P, 3) points on the subject, or None if there is no distinct subject.

    The subject is the connected cluster that projects nearest the image centres, after the floor or wall that it rests
    on is removed.
    """
    scene, points = layout.scene, _get_opaque_means(layout.scene)
    if scene.is_subject_alone:
        return subsample_points(points)
    cameras = layout.input_cameras[sample_diverse_views(layout.input_cameras, _VIEW_COUNT)]
    cameras = scene.space.to_local_cameras(cameras).to_device(points.device)
    pivot = scene.space.to_local_points(layout.pivot).float()
    distance = float((cameras.centres - pivot).norm(dim=1).median())
    points = points[(points - pivot).norm(dim=1) < _SEARCH_RADIUS * distance]
    if len(points) < _MIN_POINT_COUNT:
        return None
    view_counts, centre_weights = torch.zeros(2, len(points))
    for camera in cameras:
        projected, is_inside = camera.project_points(points)
        offsets = projected[:2].T / points.new_tensor(camera.size) * 2 - 1
        view_counts += is_inside
        centre_weights += is_inside * (-4 * offsets.square().sum(1)).exp().nan_to_num()
    is_candidate, thickness = view_counts >= _MIN_VIEW_FRACTION * len(cameras), _PLANE_THICKNESS * distance
    if plane := fit_support_plane(points, points, cameras.centres.mean(0), layout.up.float(), thickness):
        is_candidate &= plane.compute_heights(points) > thickness
    points, centre_weights = points[is_candidate], centre_weights[is_candidate]
    if len(points) < _MIN_POINT_COUNT:
        return None
    # A scene with few Gaussians needs larger voxels, or its subject falls into fragments.
    spacing = np.median(KDTree(points.numpy()).query(subsample_points(points).numpy(), [_SPACING_NEIGHBOUR])[0])
    candidates, voxel_size = points, max(_VOXEL_SIZE * distance, float(spacing))
    points = _select_clusters(candidates, centre_weights, voxel_size, _MIN_CLUSTER_WEIGHT_RATIO)
    if len(points) < max(_MIN_POINT_COUNT, _MIN_SUBJECT_FRACTION * len(scene.gaussians)):
        return None
    points = torch.cat([points, _find_legs(points, candidates, plane, voxel_size)]) if plane else points
    points = extend_to_support(subsample_points(points), plane)
    return points if compute_image_extents(cameras, points).min() <= _MAX_IMAGE_EXTENT else None


def select_from_masks(splatter: Splatter, layout: SceneLayout, masks: SubjectMasks) -> Tensor:
    """Return (P, 3) points on the subject: inside the masks, above its support, and connected to the masked surface."""
    points, surfaces = torch.cat([_sample_visible_surfaces(splatter), _get_opaque_means(splatter.scene)]), []
    outside_counts = torch.zeros(len(points))
    indices = sample_diverse_views(masks.cameras, MAX_HINT_COUNT)
    for index, camera in zip(indices, splatter.to_local_cameras(masks.cameras[indices]), strict=True):
        render = splatter.render_coarse(camera)
        camera = camera.scale_resolution(camera.compute_downscale_factor(_MASK_PIXEL_COUNT)).to_device(points.device)
        disparity, alpha = (resize_images(planes, camera.size).cpu() for planes in render[1:])
        mask = resize_images(masks.images[index][None, None] / 255, camera.size)[0]
        # The depth at an outline blends the subject with its background.
        interior = -dilate_images(-mask, _MASK_MARGIN)[0] > 0.5
        interior = interior if interior.sum() > 0.2 * mask.sum() else mask[0] >= 0.5 * mask.max()
        surfaces.append(unproject_disparity(camera, disparity)[0][:, interior & (alpha[0, 0] > 0.5)].T)
        (x, y, _), is_inside = camera.project_points(points)
        outside_counts[is_inside] += (
            dilate_images(mask, _MASK_MARGIN)[0, y[is_inside].long(), x[is_inside].long()] < 0.25
        )
    surface = torch.cat(surfaces)
    if len(surface) >= 4:
        # With several masks, one may omit a part, as another object hides it.
        points = points[outside_counts <= len(indices) // 4]
        centre, distance = surface.median(0).values, _measure_distance(splatter.scene, surface)
        radius = float((surface - centre).norm(dim=1).quantile(0.9))
        points = points[(points - centre).norm(dim=1) < max(_SEARCH_RADIUS * distance, 2 * radius)]
        if plane := find_support(layout, surface):
            points = points[plane.compute_heights(points) > max(3 * plane.noise, 0.03 * radius)]
        voxel_size = max(_VOXEL_SIZE * distance, radius / 30)
        is_on_surface = torch.from_numpy(
            KDTree(surface.numpy()).query(points.numpy(), distance_upper_bound=voxel_size)[0] < voxel_size
        )
        points = _select_clusters(points, is_on_surface.float(), voxel_size, _MIN_MASKED_WEIGHT_RATIO)
        if len(points) >= 4:
            return extend_to_support(subsample_points(points), plane)
    raise SplatentError(
        "The masks select nothing in 3D. Mask the same object in each frame, and connect those frames' cameras."
    )


def _find_legs(points: Tensor, candidates: Tensor, support: Plane, voxel_size: float) -> Tensor:
    """Return the `candidates` beneath `points` that float above `support`. No photo sees where a leg joins a table."""
    bottom, heights = support.compute_heights(points).min(), support.compute_heights(candidates)
    if bottom < 3 * voxel_size:
        return points[:0]
    tangents = torch.linalg.svd(support.normal[None]).Vh[1:].T
    gaps = torch.from_numpy(KDTree((points @ tangents).numpy()).query((candidates @ tangents).numpy())[0])
    return candidates[(heights < bottom) & (gaps < voxel_size)]


def _sample_visible_surfaces(splatter: Splatter) -> Tensor:
    """Return (P, 3) points of rendered depth maps. Unlike the Gaussians' means, they are dense on plain surfaces."""
    cameras = splatter.input_cameras[sample_diverse_views(splatter.scene.views.cameras, _VIEW_COUNT)]
    scale, parts = min(splatter.scene.render_scale, cameras.compute_downscale_factor(_MASK_PIXEL_COUNT)), []
    for camera in cameras:
        _, disparity, alpha = splatter.render_coarse(camera, scale)
        extremes = dilate_images(torch.cat([disparity, -disparity], 1), 1)
        is_smooth = (extremes.sum(1) < _MAX_DEPTH_STEP * disparity[:, 0]) & (alpha[:, 0] > 0.5)
        parts.append(unproject_disparity(camera.scale_resolution(scale), disparity)[0].cpu()[:, is_smooth[0].cpu()].T)
    return torch.cat(parts)


def find_support(layout: SceneLayout, subject_points: Tensor) -> Plane | None:
    """Return the plane that the (P, 3) `subject_points` rest on. None if there is none, or if they lie flat in it."""
    scene, points = layout.scene, _get_opaque_means(layout.scene)
    if scene.is_subject_alone:
        return None
    subject_points, distance = subsample_points(subject_points), _measure_distance(scene, subject_points)
    centre = subject_points.median(0).values
    radius = float((subject_points - centre).norm(dim=1).quantile(0.9))
    thickness = min(_PLANE_THICKNESS * distance, 0.08 * radius)
    points = points[(points - centre).norm(dim=1) < 2.2 * radius]
    gaps = KDTree(subject_points.numpy()).query(points.numpy(), distance_upper_bound=2 * thickness)[0]
    viewpoint = scene.space.to_local_points(layout.input_cameras.centres.mean(0)).float()
    plane = fit_support_plane(points[gaps == np.inf], subject_points, viewpoint, layout.up.float(), thickness)
    if plane is None:
        return None
    low, high = plane.compute_heights(subject_points).quantile(torch.tensor([0.1, 0.8])).tolist()
    return plane if low > -3 * thickness and high > 2 * plane.noise else None


def extend_to_support(points: Tensor, support: Plane | None) -> Tensor:
    """Add the projections of the lowest (P, 3) `points` onto `support`, as selecting a subject leaves out its base."""
    if support is None:
        return points
    heights = support.compute_heights(points)
    if not 1e-5 < heights.min() < 6 * support.noise:
        return points
    return torch.cat([points, (points - heights[:, None] * support.normal)[heights <= heights.quantile(0.04)]])


def estimate_ground(scene: Scene, up: Tensor) -> Plane:
    """Return the level plane beneath an isolated object that has no support."""
    return Plane(up * (subsample_points(_get_opaque_means(scene)) @ up).quantile(0.002), up)


def _get_opaque_means(scene: Scene) -> Tensor:
    gaussians = scene.gaussians
    return gaussians.means[gaussians.opacities >= min(_MIN_OPACITY, float(gaussians.opacities.median()))]


def _measure_distance(scene: Scene, points: Tensor) -> float:
    """Return the median distance from the input cameras to the median of `points`."""
    centres = scene.space.to_local_points(scene.views.cameras.centres)
    return float((centres - points.median(0).values).norm(dim=1).median())


def _select_clusters(points: Tensor, weights: Tensor, voxel_size: float, min_weight_ratio: float) -> Tensor:
    """Return the (P, 3) `points` of the clusters whose sum of `weights` is at least `min_weight_ratio` of the largest.

    Clusters are the 26-connected components of the voxels that hold two or more points.
    """
    if not len(points):
        return points
    voxels = tuple(((points - points.amin(0)) / voxel_size).long().T.numpy())
    counts = np.zeros([int(axis.max()) + 1 for axis in voxels], np.int32)
    np.add.at(counts, voxels, 1)
    labels = ndimage.label(counts > 1, np.ones((3, 3, 3)))[0][voxels]
    cluster_weights = np.bincount(labels, weights.numpy() * (labels > 0))
    return points[(cluster_weights[labels] > min_weight_ratio * cluster_weights.max())]

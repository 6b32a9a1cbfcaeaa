"""Initialization of a fit: the local coordinate space, surface points, and per-view disparity maps.

Only the plane sweep runs on the backend's device. The other steps are small and run on the CPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..cameras import Cameras, LocalSpace, find_nearest_neighbours, sample_farthest_cameras
from ..errors import SplatentError
from ..gaussians import Gaussians
from ..ops.images import fill_holes
from ..progress import Progress
from ..raster.reference.backend import Backend
from ..views import Views
from ..warping import unproject_disparity
from .depth_fusion import fill_from_prior, find_depth_outliers, remove_depth_outliers
from .depth_priors import DepthPriors, fuse_depth_priors
from .point_cloud import PointCloud
from .stereo import DisparityRange, run_plane_sweep
from .visibility import count_views_for_area, list_observed_points

_CPU = torch.device("cpu")
_MIN_POINT_COUNT = 10
_COARSE_PIXEL_COUNT, _STEREO_PIXEL_COUNT = 4_000, 10_000
_MIN_STEREO_VIEW_COUNT, _STEREO_VIEWS_PER_AREA = 32, 24
"""Stereo uses a subset of the views, for wide baselines. It grows with the area, so that neighbours still overlap."""
_UNRELIABLE_DENSITY = 0.3
"""The density of initial Gaussians where stereo is unreliable, relative to where it is reliable."""
_MIN_PRIOR_RATIO = 1.75
"""A disparity prior is at least this multiple of the minimum disparity of the plane sweep."""
_CLEARANCE_RATIO = 0.6
"""A camera's clearance radius is this fraction of the 2nd percentile of its distances to the sparse points."""


@dataclass(frozen=True, eq=False)
class Initialization:
    gaussians: Gaussians
    disparity_maps: dict[int, Tensor]
    """(1, 1, h, w) disparity by view index, for the views that stereo used. Unreliable pixels are interpolated."""
    clearance_radii: Tensor
    """(V,): the radius around each camera within which Gaussians are pruned."""


def initialize_sparse(views: Views, backend: Backend, progress: Progress) -> tuple[LocalSpace, PointCloud]:
    """Return the local space, in which the median depth is 1, and the views' sparse points in that space.

    If the median view sees fewer than `_MIN_POINT_COUNT` points, a coarse plane sweep adds more.
    """
    centres = views.cameras.centres
    origin, camera_spread = centres.mean(0), float(centres.std(0).norm())
    if camera_spread <= 1e-12 * max(float(origin.norm()), 1.0):
        raise SplatentError(
            "The cameras never move, so depth cannot be estimated. Walk around the subject as you shoot."
        )
    views = views.select_views(_select_stereo_views(views))
    provisional_space = LocalSpace(origin, camera_spread)
    cameras = provisional_space.to_local_cameras(views.cameras).to_device(_CPU)
    cloud = PointCloud(provisional_space.to_local_points(views.points).float(), views.point_colours / 255)
    visible_counts = sorted(observed.shape[1] for observed in list_observed_points(cloud.points, cameras))
    if visible_counts[len(cameras) // 2] < _MIN_POINT_COUNT:
        stereo_cameras, images = _downsample_views(views, cameras, _COARSE_PIXEL_COUNT, backend)
        # Surfaces nearer than about one baseline look too different in two views to match, which bounds the disparity.
        baselines = torch.cdist(cameras.centres, cameras.centres).sort(1).values[:, 1:3].mean(1).clamp(min=1e-3)
        ranges = [DisparityRange(0.01 / baseline, 1.2 / baseline, 80) for baseline in baselines.tolist()]
        maps = run_plane_sweep(stereo_cameras, images, ranges, None, backend, progress)
        cloud += _sample_surface_points(views, stereo_cameras, images, maps.disparity, maps.is_reliable + 1e-4, 5_000)
    median_depth = float(torch.cat(list_observed_points(cloud.points, cameras), 1)[2].median())
    return LocalSpace(origin, camera_spread * median_depth), PointCloud(cloud.points / median_depth, cloud.colours)


def initialize_dense(
    views: Views,
    space: LocalSpace,
    sparse_cloud: PointCloud,
    point_count: int,
    backend: Backend,
    progress: Progress,
    depth_priors: DepthPriors | None = None,
) -> Initialization:
    """Create about `point_count` Gaussians: up to a third from `sparse_cloud`, and the rest from a plane sweep."""
    cameras = space.to_local_cameras(views.cameras).to_device(_CPU)
    prior_indices = [index for index, name in enumerate(cameras.names) if name in (depth_priors or ())]
    indices = sorted({*_select_stereo_views(views), *prior_indices})
    views = views.select_views(indices)
    stereo_cameras, images = _downsample_views(views, cameras[indices], _STEREO_PIXEL_COUNT, backend)
    neighbours = find_nearest_neighbours(stereo_cameras, 2)
    ranges, priors = _estimate_disparity_priors(stereo_cameras, neighbours, sparse_cloud)
    stereo_maps = run_plane_sweep(stereo_cameras, images, ranges, priors, backend, progress)
    low, high = _stack_bounds(ranges)
    maps = replace(stereo_maps, disparity=fill_from_prior(stereo_maps, priors).clamp(low, high))
    if depth_priors:
        maps = fuse_depth_priors(stereo_cameras, images, maps, depth_priors)
    maps = remove_depth_outliers(stereo_cameras, maps)
    densities = torch.where(maps.is_reliable, 1, _UNRELIABLE_DENSITY) * ~find_depth_outliers(stereo_cameras, maps)
    sparse_samples = sparse_cloud.sample_points(point_count // 3)
    cloud = sparse_samples + _sample_surface_points(
        views, stereo_cameras, images, maps.disparity, densities, point_count - len(sparse_samples)
    )
    disparity_maps = dict(zip(indices, maps.disparity.split(1), strict=True))
    return Initialization(
        cloud.sort_spatially().to_gaussians(0.3, cameras),
        disparity_maps,
        _compute_clearance_radii(cameras, sparse_samples.points),
    )


def _select_stereo_views(views: Views) -> list[int]:
    count = count_views_for_area(views.points, views.cameras, _STEREO_VIEWS_PER_AREA)
    return sample_farthest_cameras(views.cameras, max(count, _MIN_STEREO_VIEW_COUNT))


def _stack_bounds(ranges: Sequence[DisparityRange]) -> Tensor:
    """(2, V, 1, 1, 1): each view's minimum and maximum disparity, shaped to broadcast over its map."""
    bounds = [(disparity_range.min_disparity, disparity_range.max_disparity) for disparity_range in ranges]
    return torch.tensor(bounds).T[..., None, None, None]


def _compute_clearance_radii(cameras: Cameras, points: Tensor) -> Tensor:
    points = points[:: len(points) // 5_000 + 1]
    return _CLEARANCE_RATIO * torch.cdist(cameras.centres, points).quantile(0.02, dim=1)


def _downsample_views(views: Views, cameras: Cameras, pixel_count: int, backend: Backend) -> tuple[Cameras, Tensor]:
    """Return cameras and (V, 3, H, W) images of about `pixel_count` pixels.

    All have one size, so they form one batch. Photos of another aspect ratio are stretched, and so are their
    intrinsics.
    """
    size = cameras.scale_resolution(cameras.compute_downscale_factor(pixel_count)).most_common_size
    images = backend.map_tasks(lambda index: views.get_image(index, _CPU, size), range(len(views)))
    return cameras.resize_to([size] * len(cameras)), torch.stack(images)


def _estimate_disparity_priors(
    cameras: Cameras, neighbours: list[list[int]], sparse_cloud: PointCloud
) -> tuple[list[DisparityRange], Tensor]:
    """Return each view's disparity range, and the (V, 1, H, W) disparity of a smooth surface through its points."""
    centres, pixels = cameras.centres, cameras.create_pixel_grid()
    baselines = (centres[torch.tensor(neighbours)] - centres[:, None]).norm(dim=2).mean(1)
    observed_points = list_observed_points(sparse_cloud.points, cameras)
    ranges, planes, residuals = zip(*map(_fit_disparity_plane, observed_points, cameras, baselines), strict=True)
    sums, counts = torch.stack(residuals).split(1, 1)
    residual_maps = fill_holes(sums / counts.clamp(min=1), counts.clamp(max=1), default_value=0)
    low, high = _stack_bounds(ranges)
    priors = torch.einsum("vj,jhw->vhw", torch.stack(planes), pixels)[:, None] + residual_maps
    return list(ranges), priors.clamp(_MIN_PRIOR_RATIO * low, high)


def _fit_disparity_plane(
    observed_points: Tensor, camera: Cameras, baseline: Tensor
) -> tuple[DisparityRange, Tensor, Tensor]:
    """Return one camera's disparity range, the least-squares plane through its points, and the residuals.

    `observed_points` is (3, M) pixel x, pixel y and depth. The range has about one sweep plane per pixel of parallax.
    The plane is 3 coefficients that map a homogeneous pixel to disparity.
    The residuals are (2, H, W): their sums and their counts per pixel.
    """
    width, height = camera.size
    # An added point at the image centre and depth 1 keeps the system solvable if the camera sees no points.
    x, y, depth = torch.cat([observed_points, camera.K.new_tensor([[width / 2], [height / 2], [1]])], 1)
    far_disparity, near_disparity = depth.reciprocal().quantile(depth.new_tensor([0.02, 0.98])).tolist()
    disparity = depth.reciprocal().clamp(far_disparity, near_disparity)
    min_disparity = 0.4 * far_disparity
    max_disparity = 1.4 * near_disparity
    max_pixel_shift = (max_disparity - min_disparity) * camera.K[0, 0, 0] * baseline

    # A 3D plane's disparity is linear in the pixel coordinates, so floors and walls extrapolate beyond the points.
    basis = torch.stack([x / width - 0.5, y / height - 0.5, torch.ones_like(x)], 1)
    plane = (basis.T @ basis + torch.diag(x.new_tensor([0.1, 0.1, 0]))).inverse() @ basis.T @ disparity
    pixel_indices = y.long().clamp(max=height - 1) * width + x.long().clamp(max=width - 1)
    terms = torch.stack([disparity - basis @ plane, torch.ones_like(x)])
    residuals = x.new_zeros(2, height * width).index_add_(1, pixel_indices, terms).view(2, height, width)
    plane = torch.stack([plane[0] / width, plane[1] / height, plane[2] - (plane[0] + plane[1]) / 2])
    return DisparityRange(min_disparity, max_disparity, int(max_pixel_shift.clamp(24, 96))), plane, residuals


def _sample_surface_points(
    views: Views, cameras: Cameras, images: Tensor, disparity: Tensor, densities: Tensor, point_count: int
) -> PointCloud:
    """Unproject about `point_count` random pixels. `disparity` and the relative `densities` are (V, 1, H, W)."""
    cloud = PointCloud(
        *(planes.movedim(1, -1).flatten(0, 2) for planes in (unproject_disparity(cameras, disparity), images))
    )
    weights = densities.flatten()
    if views.mattes is None:
        return cloud[torch.rand_like(weights) * weights.sum() < weights * point_count]
    mattes = torch.stack([views.get_matte(index, _CPU, cameras.size) for index in range(len(views))])
    weights = weights * mattes.amin(1).flatten() + 1e-9
    cloud = cloud[torch.rand_like(weights) * weights.sum() < weights * point_count]
    return cloud.carve_empty_space(cameras, list(mattes[:, 0]))

"""COLMAP's mapper and bundle adjuster. Both run single-threaded, so that results are deterministic."""

from itertools import count
from pathlib import Path

import numpy as np
import pycolmap
from numpy.typing import NDArray
from pycolmap import Reconstruction as Model
from scipy.spatial import KDTree

from ..workload import KEYFRAME_MAPPING_COST, PHOTO_MAPPING_COST
from .graph import MatchGraph
from .progress import ProgressStage

NEIGHBOUR_COUNT = 3


def map_fragments(graph: MatchGraph, is_tracked: bool, stage: ProgressStage) -> list[Model]:
    """Return a model for each set of images that the mapper can register together. They may share images."""
    options = pycolmap.IncrementalPipelineOptions(min_model_size=3, random_seed=0, num_threads=1, init_num_trials=40)
    options.ba_local_max_refinements, options.ba_global_max_refinements = 1, 1 if is_tracked else 2
    options.ba_local_max_num_iterations, options.ba_global_max_num_iterations = (8, 20) if is_tracked else (15, 40)
    options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.6 if is_tracked else 1.25
    options.ba_local_function_tolerance, options.ba_global_function_tolerance = 1e-3, 1e-5
    if is_tracked:
        options.mapper.init_min_tri_angle, options.init_num_trials = 8, 12
        # At this stage, distortion would absorb a change of focal length, and later frames would fail to register.
        options.ba_refine_extra_params = False
    else:  # With wide baselines, few points are observed in three images.
        options.triangulation.ignore_two_view_tracks = False
    database, registered_counter = Path("database.db"), count(2)
    cost = len(graph) * (KEYFRAME_MAPPING_COST if is_tracked else PHOTO_MAPPING_COST)
    stage.report_progress(0, cost)
    graph.write_database(database)
    Path("models").mkdir(exist_ok=True)
    models = pycolmap.incremental_mapping(
        database,
        "images",
        "models",
        options,
        next_image_callback=lambda: stage.report_progress(next(registered_counter) / len(graph), cost),
    )
    return list(models.values())


def list_registered_images(model: Model | None) -> list[int]:
    return sorted(image_id - 1 for image_id in model.reg_image_ids()) if model else []


def compute_duration(model: Model | None, graph: MatchGraph) -> float:
    """The seconds of footage that the registered images represent."""
    return sum(graph.durations[image] for image in list_registered_images(model))


def get_focal_length(camera: pycolmap.Camera) -> float:
    """In pixels. For a panorama, it is the number of pixels per radian."""
    return camera.width / (2 * np.pi) if camera.is_spherical() else camera.focal_length


def get_observations(model: Model, image: int) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]]:
    """Return an image's triangulated keypoints: (N,) indices, (N, 2) pixels and (N, 3) camera-space positions."""
    colmap_image = model.image(image + 1)
    indices, points = colmap_image.get_observation_point2D_idxs(), colmap_image.get_observation_points2D()
    positions = np.array([model.point3D(point.point3D_id).xyz for point in points]).reshape(-1, 3)
    return (
        np.array(indices, np.int64),
        np.array([p.xy for p in points]).reshape(-1, 2),
        colmap_image.cam_from_world() * positions,
    )


def unproject_at_neighbour_depth(model: Model, image: int, pixels: NDArray) -> NDArray[np.float64]:
    """Return (N, 3) world points at `pixels`, each at the median distance of the nearest triangulated keypoints.

    It serves matches that cannot be triangulated, because their two poses have drifted or are in separate models.
    """
    colmap_image, (_, known_pixels, points) = model.image(image + 1), get_observations(model, image)
    neighbours = KDTree(known_pixels).query(pixels, NEIGHBOUR_COUNT)[1]
    distances = np.median(np.linalg.norm(points, axis=1)[neighbours], 1, keepdims=True)
    return colmap_image.cam_from_world().inverse() * (colmap_image.camera.cam_ray_from_img(pixels) * distances)


def run_bundle_adjustment(model: Model, loss_scale: float, max_iterations: int) -> None:
    """Adjust `model` in place under a Cauchy loss, which downweights errors above `loss_scale` pixels."""
    options = pycolmap.BundleAdjustmentOptions(print_summary=False)
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    options.ceres.loss_function_scale = loss_scale
    solver = options.ceres.solver_options
    solver.max_num_iterations, solver.function_tolerance, solver.num_threads = max_iterations, 1e-4, 1
    pycolmap.bundle_adjustment(model, options)


def drop_outliers(model: Model, max_error_pixels: float) -> None:
    pycolmap.ObservationManager(model).filter_all_points3D(max_error_pixels, 1.0)


def compute_image_error(model: Model, image: int) -> float:
    """The mean reprojection error of one image, in pixels."""
    _, pixels, points = get_observations(model, image)
    return float(np.nanmean(np.hypot(*(model.image(image + 1).camera.img_from_cam(points) - pixels).T)))

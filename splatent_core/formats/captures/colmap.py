"""Locating, reading and writing COLMAP sparse models."""

import logging
import math
from pathlib import Path

import torch
from scipy.spatial.transform import Rotation

from ...errors import SplatentError
from ...media.photos import write_photo
from ...system.files import write_atomically
from ...views import Views
from .capture import MAX_POINTS, MAX_VIEWS, Capture, NoPosesError, ViewRecord
from .colmap_records import CameraRecord, ImageRecord, read_cameras, read_images, read_points
from .finder import ImageFinder
from .lens import Lens
from .point_cloud import read_ply_points

_MODEL_DIRECTORY_PATTERNS = ("sparse/*/", "sparse/", "colmap/sparse/*/", "colmap/sparse/", "")


def find_models(directory: Path) -> list[Path]:
    """Return the cameras file of each model in a COLMAP project, preferring `cameras.bin` to `cameras.txt`."""
    for pattern in _MODEL_DIRECTORY_PATTERNS:
        files_by_directory = {
            file.parent: file for suffix in ("txt", "bin") for file in directory.glob(f"{pattern}cameras.{suffix}")
        }
        if files_by_directory:
            return sorted(files_by_directory.values())
    return []


def read_colmap(models: list[Path], finder: ImageFinder) -> Capture:
    """Read the model with the most photos on disk. `models` are the paths of cameras files.

    Rig files are not read, as the images file holds each photo's full pose.
    """
    images_by_model = {file: _read_poses(file.with_stem("images"), finder) for file in models}
    file = max(
        images_by_model, key=lambda model: (_count_photos(images_by_model[model], finder), len(images_by_model[model]))
    )
    if not (images := images_by_model[file]):
        # Points without poses imply a damaged images file. A model with neither is a calibration or a failed solve.
        if len(_read_point_cloud(file, finder)):
            cause = "cannot be read: it is cut short" if file.with_stem("images").is_file() else "is missing"
            raise SplatentError(f"{file.with_stem('images')} {cause}, and it holds the poses.")
        raise NoPosesError(file)
    if len(models) > 1:
        message = "Splatent: of %d COLMAP models, took the largest: %s, with %d views"
        logging.getLogger("splatent").warning(message, len(models), file.parent.name, len(images))
    cameras_by_id = {camera.id: camera for camera in read_cameras(finder.allowed.check_path(file), MAX_VIEWS)}
    records = []
    for image in images:
        if image.camera_id not in cameras_by_id:
            raise SplatentError(f"{file} has no camera {image.camera_id}, which {image.name} uses.")
        name = finder.resolve_name(image.name, file.with_stem("images"))
        records.append(_create_view_record(name, image, cameras_by_id[image.camera_id]))
    return Capture(file.parent, sorted(records, key=lambda record: record.name), _read_point_cloud(file, finder))


def _read_poses(images_file: Path, finder: ImageFinder) -> list[ImageRecord]:
    return read_images(finder.allowed.check_path(images_file), MAX_VIEWS) if images_file.is_file() else []


def _read_point_cloud(cameras_file: Path, finder: ImageFinder) -> torch.Tensor:
    """Return (P, 6) positions and 0..255 colours. P is 0 if the model has no points file."""
    if (path := cameras_file.with_stem("points3D")).is_file():
        return torch.from_numpy(read_points(finder.allowed.check_path(path), MAX_POINTS))
    if (path := path.with_suffix(".ply")).is_file():
        return read_ply_points(finder.allowed.check_path(path))
    return torch.zeros(0, 6, dtype=torch.float64)


def _count_photos(images: list[ImageRecord], finder: ImageFinder) -> int:
    return sum(bool(finder.find_copies(image.name)) for image in images)


def _create_view_record(name: str, image: ImageRecord, camera: CameraRecord) -> ViewRecord:
    values, (w, x, y, z, *translation) = camera.parameters, image.pose
    fx, fy = (values["f"], values["f"]) if "f" in values else (values["fx"], values["fy"])
    pose = torch.zeros(3, 4, dtype=torch.float64)  # Stays singular for an invalid quaternion; Capture rejects it.
    if 0.5 < math.hypot(w, x, y, z) < 2:
        pose[:, :3] = torch.from_numpy(Rotation.from_quat([x, y, z, w]).as_matrix()).T
    pose[:, 3] = -pose[:, :3] @ pose.new_tensor(translation)
    lens = Lens.from_parameters(values, "FISHEYE" in camera.model)
    return ViewRecord(name, (camera.width, camera.height), (fx, fy, values["cx"], values["cy"]), pose, lens)


def list_project_files(views: Views, directory: Path) -> list[Path]:
    """Return the paths that `write_colmap` writes: the three model files, then the photos."""
    model = [directory / "sparse" / "0" / f"{name}.txt" for name in ("images", "points3D", "cameras")]
    return model + [directory / "images" / name for name in views.cameras.names]


def write_colmap(views: Views, output_directory: Path) -> None:
    """Write a text model with PINHOLE cameras to `sparse/0`, and the photos to `images`."""
    cameras, images = [], []
    for record_id, (camera, photo) in enumerate(zip(views.cameras, views.photos, strict=True), 1):
        (fx, _, cx), (_, fy, cy), _ = camera.K[0].tolist()
        x, y, z, w = Rotation.from_matrix(camera.rotations[0].numpy()).as_quat().tolist()
        cameras.append([record_id, "PINHOLE", *camera.size, fx, fy, cx, cy])
        images += [[record_id, w, x, y, z, *camera.world_to_camera[0, :3, 3].tolist(), record_id, camera.names[0]], []]
        write_photo(photo, output_directory / "images" / camera.names[0])
    coloured_points = zip(views.points.tolist(), views.point_colours.tolist(), strict=True)
    points = [[record_id, *point, *colour, 0] for record_id, (point, colour) in enumerate(coloured_points, 1)]
    for file, rows in zip(list_project_files(views, output_directory), (images, points, cameras), strict=False):
        with write_atomically(file) as temporary_path:
            temporary_path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")

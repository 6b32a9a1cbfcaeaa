"""Quality on captures other than a clean COLMAP project. Scores are PSNR before the VAE."""

import shutil
import sys
import tempfile
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

from splatent_core.fit.fitting import fit
from splatent_core.formats.captures.colmap import write_colmap
from splatent_core.formats.source import load_views
from splatent_core.measure.metrics import compute_psnr
from splatent_core.ops.images import to_float, to_uint8
from splatent_core.raster.backends import choose_backend
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.splat import Splatter
from splatent_core.system.allowed_roots import AllowedRoots
from splatent_core.views import Views
from splatent_core.warping import sample_images

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.helpers import compute_rotation_errors  # noqa: E402

_BARREL_K1 = -0.08


def format_psnr(views: Views, test_views: Views) -> str:
    backend = choose_backend()
    frames = ReferenceRefiner(Splatter(fit(views, backend), backend)).frames(test_views.cameras)
    psnrs = (compute_psnr(frame.image, test_views.get_image(i, backend.device)) for i, frame in enumerate(frames))
    return f"{fmean(psnrs):.2f} dB"


def benchmark_blender(scene_directory: Path, temporary_directory: Path) -> str:
    return format_psnr(
        load_views(scene_directory / "transforms_train.json"), load_views(scene_directory / "transforms_test.json")
    )


def benchmark_unposed(scene_directory: Path, temporary_directory: Path) -> str:
    expected = load_views(scene_directory / "dense").cameras
    actual = load_views(
        shutil.copytree(scene_directory / "dense/images", temporary_directory / "photos"),
        allowed=AllowedRoots(cache=temporary_directory),
    ).cameras
    errors = compute_rotation_errors(actual, expected[[expected.names.index(name) for name in actual.names]])
    return f"{len(actual)} of {len(expected)} registered; rotation error {errors.mean():.2f}°, max {errors.max():.2f}°"


def benchmark_distorted(scene_directory: Path, temporary_directory: Path) -> str:
    """Resample each photo with barrel distortion, which keeps its whole field of view, and fit the result."""
    views, photos, lines = load_views(scene_directory / "dense"), [], []
    for camera_id, (camera, photo) in enumerate(zip(views.cameras, views.photos, strict=True), 1):
        distorted = torch.einsum("ij,jhw->ihw", camera.K[0].inverse()[:2], camera.create_pixel_grid())
        undistorted = distorted
        for _ in range(20):
            undistorted = distorted / (1 + _BARREL_K1 * undistorted.square().sum(0))
        (fx, _, cx), (_, fy, cy), _ = camera.K[0].tolist()
        width, height = camera.size
        grid = torch.stack([(fx * undistorted[0] + cx) * 2 / width - 1, (fy * undistorted[1] + cy) * 2 / height - 1])
        photos.append(to_uint8(sample_images(to_float(photo)[None], grid[None].float(), "bicubic")[0]))
        lines.append(f"{camera_id} OPENCV {width} {height} {fx} {fy} {cx} {cy} {_BARREL_K1} 0 0 0\n")
    names = tuple(f"{name}.png" for name in views.cameras.names)
    write_colmap(replace(views, cameras=replace(views.cameras, names=names), photos=tuple(photos)), temporary_directory)
    (temporary_directory / "sparse/0/cameras.txt").write_text("".join(lines))
    return format_psnr(load_views(temporary_directory), load_views(scene_directory / "test"))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    checks = {"blender": benchmark_blender, "unposed": benchmark_unposed, "distorted": benchmark_distorted}
    parser.add_argument("check", choices=checks)
    parser.add_argument("scene", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print(checks[options.check](options.scene, Path(directory)))

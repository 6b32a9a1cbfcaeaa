"""Accuracy and steadiness of depth, normals and hole masks against ray-traced ground truth. Prints a Markdown table."""

import math
from argparse import ArgumentParser
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor
from traced_scenes import HELD_OUT_SEEDS, TUNING_SEEDS, create_test_cameras, create_test_primitives, trace_capture

from splatent_core.cameras import Cameras, build_pose_matrices
from splatent_core.demo import trace_depth, trace_view
from splatent_core.fit.fitting import fit
from splatent_core.frames import Frame
from splatent_core.measure.metrics import compute_psnr
from splatent_core.ops.images import apply_box_blur, to_float
from splatent_core.ops.rotations import convert_rotvecs_to_matrices
from splatent_core.raster.backends import choose_backend
from splatent_core.refine.renderer import Renderer
from splatent_core.scene import Scene
from splatent_core.splat import Splatter
from splatent_core.surfaces import compute_one_sided_differences, compute_tangent_planes, snap_to_edges
from splatent_core.warping import compute_border_distance, reproject_view, sample_images

_SKY_DEPTH, _OCCLUSION_DEPTH_RATIO, _EDGE_DEPTH_RATIO, _EDGE_WINDOW = 1e3, 1.03, 1.15, 7
_MAX_PLANE_CURVATURE = 1e-10
"""A pixel is on a plane if the second differences of the true disparity are below this."""
_ERROR_WINDOW, _MAX_CORRECT_ERROR, _MIN_SMEARED_ERROR = 19, 0.1, 0.15
"""An observed pixel is correct or smeared according to the image's RMS colour error in a window around it."""
_PATH_STEP = math.radians(1)
"""Steadiness is measured between each test camera and the same camera orbited by this angle."""
_PRIOR_BLUR_WINDOW, _PRIOR_GRID_SHAPE, _PRIOR_LOG_STD, _PRIOR_MAX_SHIFT = 7, (3, 4), 0.12, 0.05
COLUMN_FORMATS = {
    "depth error": ".1%",
    "near outlines": ".1%",
    "normal error on planes": ".1f",
    "normal change": ".1f",
    "unseen, marked": ".0%",
    "seen, marked": ".1%",
    "seen and correct, marked": ".1%",
    "seen and smeared, marked": ".0%",
    "hole outlines": ".1f",
    "hole change": ".2%",
    "PSNR on the path": ".2f",
    "off it": ".2f",
}


class GroundTruth(NamedTuple):
    photo: Tensor
    depth: Tensor
    is_observed: Tensor
    """(H, W) bool: whether the pixel's surface point is visible in any input view."""


def trace_ground_truth(seed: int, input_cameras: Cameras) -> list[GroundTruth]:
    primitives, ground_truths = create_test_primitives(seed), []
    depth_maps = [trace_depth(camera, primitives).nan_to_num(_SKY_DEPTH) for camera in input_cameras]
    for camera in create_test_cameras(seed):
        photo = trace_view(camera, primitives)[0]
        depth = trace_depth(camera, primitives).nan_to_num(_SKY_DEPTH)
        points = (camera.centres[0, :, None, None] + camera.compute_ray_directions()[0] * depth).flatten(1).T
        is_observed = torch.zeros(len(points), dtype=torch.bool)
        for source, depths in zip(input_cameras, depth_maps, strict=True):
            (x, y, z), is_inside = source.project_points(points)
            surface_depths = depths[y[is_inside].long(), x[is_inside].long()]
            is_observed[is_inside] |= z[is_inside].clamp(max=_SKY_DEPTH) < _OCCLUSION_DEPTH_RATIO * surface_depths
        ground_truths.append(GroundTruth(to_float(photo), depth, is_observed.view_as(depth)))
    return ground_truths


def create_depth_priors(seed: int, cameras: Cameras) -> dict[str, Tensor]:
    """Imitate a monocular model: blurred true disparity, with a smooth random gain and a random scale and shift."""
    primitives, generator, priors = create_test_primitives(seed), torch.Generator().manual_seed(0), {}
    for camera in cameras:
        disparity = 1 / trace_depth(camera, primitives).nan_to_num(_SKY_DEPTH).float()
        blurred = apply_box_blur(apply_box_blur(disparity, _PRIOR_BLUR_WINDOW), _PRIOR_BLUR_WINDOW)
        log_gains = _PRIOR_LOG_STD * torch.randn(1, 1, *_PRIOR_GRID_SHAPE, generator=generator)
        gains = F.interpolate(log_gains, disparity.shape, mode="bicubic", align_corners=True)[0, 0].exp()
        scale, shift = torch.rand(2, generator=generator)
        priors[camera.names[0]] = (0.5 + scale) / (blurred * gains + _PRIOR_MAX_SHIFT * shift)
    return priors


def render_frames(scene: Scene, cameras: Cameras) -> list[Frame]:
    batches = Renderer(Splatter(scene, choose_backend())).render_batches(cameras, ["normals"])
    return [frame for batch in batches for frame in batch]


def decode_normals(frames: list[Frame], cameras: Cameras) -> Tensor:
    """Return the normals passes as (N, 3, H, W) world-space vectors that point away from the cameras."""
    normals = torch.stack([frame.passes["normals"].cpu() for frame in frames]) * 2 - 1
    return torch.einsum("nji,njhw->nihw", cameras.rotations.float() * torch.tensor([[-1], [1], [1]]), normals)


def compute_angles(first: Tensor, second: Tensor) -> Tensor:
    """Return the (N, H, W) angles in degrees between (N, 3, H, W) vectors."""
    return F.cosine_similarity(first, second).clamp(-1, 1).acos().rad2deg()


def measure_steadiness(
    scene: Scene, cameras: Cameras, frames: list[Frame], disparity: Tensor, is_plane: Tensor
) -> dict[str, float]:
    """Compare `frames` with those one step along an orbit, which are warped back by the true `disparity`.

    The changes are the mean angle between normals on planes, and the fraction of pixels whose hole mask differs.
    """
    rotation = convert_rotvecs_to_matrices(cameras.K.new_tensor([[0, 0, _PATH_STEP]]))[0]
    poses = build_pose_matrices(cameras.rotations @ rotation.T, cameras.centres @ rotation.T)
    next_cameras = replace(cameras, world_to_camera=poses)
    next_frames = render_frames(scene, next_cameras)
    positions = torch.cat(
        [reproject_view(*view)[0] for view in zip(cameras, disparity.split(1), next_cameras, strict=True)]
    )
    holes, next_holes = (torch.stack([frame.holes.cpu() for frame in part]) for part in (frames, next_frames))
    next_planes = torch.cat([decode_normals(next_frames, next_cameras), next_holes[:, None]], 1)
    warped, is_inside = (
        sample_images(next_planes, positions.float(), "nearest"),
        compute_border_distance(positions)[:, 0] > 0,
    )
    return {
        "normal change": float(
            compute_angles(decode_normals(frames, cameras), warped[:, :3])[is_inside & is_plane].mean()
        ),
        "hole change": float((holes - warped[:, 3]).abs()[is_inside].mean()),
    }


def compute_scores(scene: Scene, cameras: Cameras, expected: list[GroundTruth]) -> dict[str, float]:
    """Return the value of each column in COLUMN_FORMATS.

    The depth error is the mean of |log(rendered / true)| over observed pixels, without the sky. The normal error is the
    median angle in degrees. `hole outlines` counts a frame's separate holes and the islands in them.
    """
    frames = render_frames(scene, cameras)
    photos, depth, is_observed = map(torch.stack, zip(*expected, strict=True))
    images, holes = (torch.stack([getattr(frame, name).cpu() for frame in frames]) for name in ("image", "holes"))
    disparity = torch.cat([snap_to_edges(frame.disparity[None, None], frame.image[None])[0] for frame in frames])
    errors = (scene.space.unit / disparity.cpu() / depth).log().abs()
    is_edge = F.max_pool2d(depth, 3, 1, 1) > -_EDGE_DEPTH_RATIO * F.max_pool2d(-depth, 3, 1, 1)
    is_near_edge = F.max_pool2d(is_edge.float(), _EDGE_WINDOW, 1, _EDGE_WINDOW // 2) > 0
    is_surface, true_disparity = is_observed & (depth < _SKY_DEPTH), 1 / depth[:, None]
    x_curvature, y_curvature = ((a - b).abs()[:, 0] for a, b in compute_one_sided_differences(true_disparity))
    is_plane = is_surface & (x_curvature + y_curvature < _MAX_PLANE_CURVATURE)
    angles = compute_angles(decode_normals(frames, cameras), compute_tangent_planes(cameras, true_disparity).float())
    colour_errors = apply_box_blur((images - photos).square().mean(1), _ERROR_WINDOW).sqrt()
    psnrs = [compute_psnr(a[:, mask], b[:, mask]) for a, b, mask in zip(images, photos, is_observed, strict=True)]
    selections = {
        "depth error": errors[is_surface],
        "near outlines": errors[is_surface & is_near_edge],
        "unseen, marked": holes[~is_observed],
        "seen, marked": holes[is_observed],
        "seen and correct, marked": holes[is_observed & (colour_errors < _MAX_CORRECT_ERROR)],
        "seen and smeared, marked": holes[is_observed & (colour_errors > _MIN_SMEARED_ERROR)],
    }
    return {
        **{name: float(values.mean()) for name, values in selections.items()},
        **measure_steadiness(scene, cameras, frames, true_disparity, is_plane),
        "normal error on planes": float(angles[is_plane].median()),
        "hole outlines": fmean(ndimage.label(mask)[1] + ndimage.label(1 - mask)[1] - 1 for mask in holes.numpy()),
        "PSNR on the path": fmean(psnrs[: len(psnrs) // 2]),
        "off it": fmean(psnrs[len(psnrs) // 2 :]),
    }


def format_row(label: object, scores: dict[str, float]) -> str:
    return f"| {label} | {' | '.join(format(scores[name], spec) for name, spec in COLUMN_FORMATS.items())} |"


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="use the tuning scenes instead of the held-out scenes")
    parser.add_argument("--depth-prior", action="store_true", help="fit with distorted true depth as a prior")
    arguments = parser.parse_args()
    print(f"| scene | {' | '.join(COLUMN_FORMATS)} |", "|---" * (len(COLUMN_FORMATS) + 1) + "|", sep="\n")
    for seed in TUNING_SEEDS if arguments.tuning else HELD_OUT_SEEDS:
        views = trace_capture(seed)
        priors = create_depth_priors(seed, views.cameras) if arguments.depth_prior else None
        scene = fit(views, choose_backend(), depth_priors=priors)
        expected = trace_ground_truth(seed, views.cameras)
        print(format_row(seed, compute_scores(scene, create_test_cameras(seed), expected)))

"""Normals and hole masks, on synthetic maps whose ground truth is known and on the traced scene."""

import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage

from splatent_core.cameras import Cameras
from splatent_core.demo import trace_view
from splatent_core.direct.move import Move, camera_move
from splatent_core.raster.reference.blend import COLOUR_ERROR, RAY_WEIGHT, SAMPLE_PLANE_COUNT
from splatent_core.refine.holes import create_hole_mask, estimate_smear
from splatent_core.refine.normals import estimate_normals
from splatent_core.refine.renderer import Renderer
from splatent_core.refine.stacking import stack_frames

WIDTH, HEIGHT = SIZE = 200, 150


def create_camera(size=SIZE):
    K = torch.tensor([[200.0, 0, size[0] / 2], [0, 200, size[1] / 2], [0, 0, 1]])
    return Cameras.from_poses(torch.eye(3)[None], torch.zeros(1, 3), K, size)


def create_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def compute_angles(actual, expected):
    return F.cosine_similarity(actual, expected, -3).clamp(-1, 1).acos().rad2deg()


def test_noisy_planes_have_flat_normals_and_a_sharp_crease():
    """A floor meets a wall between rows 94 and 95. The noise tilts finite differences by about 30 degrees."""
    camera, planes = create_camera(), torch.tensor([[0, 0, 0.5], [0, 1, 0.4]])
    disparity, indices = torch.einsum("pi,ihw->phw", planes, camera.compute_ray_directions()[0]).max(0)
    actual = estimate_normals(camera, disparity * (1 + 0.002 * create_noise(1, 1, HEIGHT, WIDTH)))
    row_errors = compute_angles(actual[0], planes[indices].permute(2, 0, 1)).mean(1)
    assert row_errors.median() < 1 and row_errors[:91].max() < 5 and row_errors[99:].max() < 5


def test_normals_do_not_tilt_at_a_depth_edge():
    disparity = torch.full((1, 1, HEIGHT, WIDTH), 0.5)
    disparity[..., 41:87, 53:101] = 1
    assert estimate_normals(create_camera(), disparity)[:, 2].min() > 0.999


@pytest.mark.parametrize("size", [(1, 1), (4, 30), (12, 9)])
@pytest.mark.parametrize("disparity", [0.0, 1e-6, 1e4])
def test_degenerate_disparity_gives_unit_normals(size, disparity):
    normals = estimate_normals(create_camera(size), torch.full((1, 1, *size[::-1]), disparity))
    assert torch.allclose(normals.norm(dim=1), torch.tensor(1.0)) and normals[:, 2].min() > 0.9


def test_traced_table_top_has_flat_normals(splatter, held_out_views):
    camera = held_out_views.cameras[0]
    heights = trace_view(camera)[1][..., 2]
    normals = stack_frames(Renderer(splatter), camera, ["normals"]).passes["normals"][0] * 2 - 1
    expected = camera.rotations[0, :, 2].float() * torch.tensor([1, -1, -1])
    angles = compute_angles(normals.permute(2, 0, 1), expected[:, None, None])
    assert angles[(heights - 0.5).abs() < 1e-3].median() < 5


def test_hole_mask_drops_specks_and_islands_and_keeps_outlines():
    observed = (torch.arange(WIDTH) >= 80).float().expand(1, 1, HEIGHT, -1).clone()
    observed[..., 20:24, 150:154], observed[..., 60:64, 30:34] = 0, 1
    mask = create_hole_mask(observed, torch.zeros_like(observed), (2 * WIDTH, 2 * HEIGHT))
    assert (mask == (torch.arange(2 * WIDTH) < 160)).all()


@pytest.mark.parametrize(
    ("ray_angle", "colour_error", "plane_noise", "is_hole"),
    [(0.5, 0.2, 1, True), (0.05, 0.2, 1, False), (0.5, 0.02, 1, False), (0.5, 0.2, 0, False)],
)
def test_smear_needs_oblique_rays_colour_error_and_roughness(ray_angle, colour_error, plane_noise, is_hole):
    samples, ones = torch.ones(1, 1, SAMPLE_PLANE_COUNT, HEIGHT, WIDTH), torch.ones(1, 1, HEIGHT, WIDTH)
    samples[:, :, RAY_WEIGHT], samples[:, :, COLOUR_ERROR] = ray_angle**-2, colour_error**2
    smear = estimate_smear(samples, ones, 1 + plane_noise * create_noise(1, 3, HEIGHT, WIDTH))
    assert (create_hole_mask(ones, smear, SIZE) == is_hole).all()


def test_holes_off_the_path_are_few_steady_regions(scene, splatter):
    start = camera_move(scene, Move(elevation=-15), 2)[1]
    path = camera_move(scene, Move(orbit=2, easing="linear"), 4, start)
    holes = stack_frames(Renderer(splatter), path, ["holes"]).passes["holes"][..., 0]
    assert 0.2 < holes.mean() < 0.5 and holes.diff(dim=0).abs().mean() < 0.015
    assert max(ndimage.label(mask)[1] + ndimage.label(1 - mask)[1] for mask in holes.numpy()) <= 10

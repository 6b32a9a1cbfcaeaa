import json
import math
from dataclasses import replace

import pytest
import torch
from scipy.spatial.transform import Rotation

from splatent_core.cameras import LocalSpace
from splatent_core.direct.upright import (
    EXPORT_SPACES,
    UprightSpace,
    check_export_space,
    measure_subject_length,
    to_export_space,
    to_upright_cameras,
    to_upright_gaussians,
)
from splatent_core.errors import SplatentError
from splatent_core.formats.outputs.gltf import write_gltf
from splatent_core.formats.outputs.writers import write_splats
from splatent_core.formats.splats.files import read_splats
from splatent_core.gaussians import evaluate_sh
from splatent_core.motions import camera_path
from splatent_core.raster.reference.projection import project_gaussians
from splatent_core.scene import Plane
from splatent_core.splat import Splatter


@pytest.mark.parametrize("space_name", EXPORT_SPACES)
def test_exported_gaussians_project_and_shade_as_local_ones(scene, space_name):
    gaussians, camera = scene.gaussians[torch.arange(0, len(scene.gaussians), 20)], scene.views.cameras[3]
    colour_sh = torch.randn(len(gaussians), 16, 3, generator=torch.Generator().manual_seed(0))
    local_camera = scene.space.to_local_cameras(camera)
    gaussians = replace(gaussians, colour_sh=colour_sh)[local_camera.project_points(gaussians.means.double())[1]]
    exported = to_export_space(scene, gaussians, space_name)
    camera = UprightSpace.from_scene(scene).transform_cameras(camera) if space_name == "upright" else camera
    pairs = (exported, camera), (gaussians, local_camera)
    splats = [project_gaussians(part, view.projections.float(), view.size).gaussians2d for part, view in pairs]
    assert len(gaussians) > 50 and torch.allclose(*splats, atol=1e-3)
    colours = [evaluate_sh(part.colour_sh, part.means, view.centres.float()) for part, view in pairs]
    assert torch.allclose(*colours, atol=1e-3)


def test_unknown_space_and_map_coordinates_are_refused(scene):
    with pytest.raises(SplatentError, match="Unknown space 'local'. Expected one of: upright, source"):
        to_export_space(scene, scene.gaussians, "local")
    georeferenced = replace(scene, space=LocalSpace(torch.tensor([4e5, 5e6, 90]).double(), 40))
    check_export_space(georeferenced, "upright")
    with pytest.raises(SplatentError, match="5,000,000 units from its origin"):
        check_export_space(georeferenced, "source")


def set_subject_points(scene, upright_points, length):
    """Return the scene with a subject whose points have upright axes, at local scale."""
    subject = torch.as_tensor(upright_points).double() @ UprightSpace.from_scene(scene).axes
    return replace(scene, subject=subject.float(), subject_length=length)


def create_box_corners(*sides):
    return torch.cartesian_prod(*(torch.tensor([0.0, side]) for side in sides))


@pytest.mark.parametrize("yaw", [0, 27, 45])
@pytest.mark.parametrize(
    "points",
    [
        create_box_corners(0.3, 0.4, 0.3),
        create_box_corners(0.4, 0.05, 0.3),
        torch.tensor([[0, 0, 0], [0.2, 0.05, 0.1], [0.4, 0, 0]]),
    ],
    ids=["tall", "flat", "curved"],
)
def test_subject_length_is_the_longest_side_at_any_yaw(scene, points, yaw):
    rotated = Rotation.from_euler("y", yaw, degrees=True).apply(points.numpy())
    assert measure_subject_length(set_subject_points(scene, rotated, 0)) == pytest.approx(0.4 * scene.space.unit, 0.005)


@pytest.mark.parametrize("has_photos", [True, False])
def test_subject_length_scales_the_upright_space_only(scene, has_photos):
    unscaled = replace(set_subject_points(scene, create_box_corners(0.1, 0.4, 0.1), 0), has_photos=has_photos)
    metric = replace(unscaled, subject_length=0.12)
    bottom, top = UprightSpace.from_scene(metric).transform_points(scene.space.to_world_points(metric.subject[[0, 2]]))
    assert float((top - bottom).norm()) == pytest.approx(0.12)
    ratio = UprightSpace.from_scene(metric).scale / UprightSpace.from_scene(unscaled).scale
    for space_name, factor in (("upright", ratio), ("source", 1)):
        actual, expected = (to_export_space(part, scene.gaussians, space_name) for part in (metric, unscaled))
        assert torch.allclose(actual.means, expected.means * factor, atol=1e-6)
        assert torch.allclose(actual.scales, expected.scales * factor)
    with pytest.raises(SplatentError, match="no extent"):
        UprightSpace.from_scene(replace(metric, subject=metric.subject[:1]))


def test_gltf_camera_projects_the_glb_splat_as_frames_do(scene, backend, tmp_path):
    offsets = torch.tensor([0.01, -0.02, 0.01, 0.02, 0, 0.01]).expand_as(scene.corrections.offsets)
    scene = replace(scene, corrections=replace(scene.corrections, offsets=offsets))
    scene = set_subject_points(scene, create_box_corners(0.1, 0.4, 0.1), 0.02)
    splatter, camera = Splatter(scene, backend), camera_path(scene, "orbit", 5)[1]
    typical_depth = scene.space.unit * UprightSpace.from_scene(scene).scale
    write_gltf(to_upright_cameras(splatter, camera), 30, tmp_path / "a.gltf", typical_depth)
    write_splats(to_upright_gaussians(scene), tmp_path / "a.glb")

    document = json.loads((tmp_path / "a.gltf").read_text())
    node, perspective = document["nodes"][0], document["cameras"][0]["perspective"]
    points = read_splats(tmp_path / "a.glb").means.numpy() * [1, -1, -1]
    x, y, z = torch.from_numpy(Rotation.from_quat(node["rotation"]).inv().apply(points - node["translation"])).T
    pixels = torch.stack([x, -y]) / -z * 52 / math.tan(perspective["yfov"] / 2) + torch.tensor([[80], [52]])
    expected, is_visible = splatter.to_local_cameras(camera).project_points(scene.gaussians.means.to(backend.device))
    expected, is_visible = expected.cpu(), is_visible.cpu()
    assert is_visible.sum() > 500 and (pixels - expected[:2])[:, is_visible].abs().max() < 0.01
    assert perspective["znear"] < (-z[is_visible]).min() < 0.1 and (-z).max() < perspective["zfar"]
    assert node["name"] == "Camera 160x104 30 fps"


@pytest.mark.parametrize(("tilt", "expected_tilt"), [(4, 0), (80, 80)], ids=["floor", "wall"])
def test_upright_space_levels_a_floor_but_not_a_wall(scene, tilt, expected_tilt):
    right, down, _ = UprightSpace.from_scene(scene).axes
    normal = right * math.sin(math.radians(tilt)) - down * math.cos(math.radians(tilt))
    axes = UprightSpace.from_scene(replace(scene, ground=Plane(torch.zeros(3), normal.float()))).axes
    assert math.degrees(math.asin((axes @ normal)[::2].norm())) == pytest.approx(expected_tilt, abs=1e-3)
    assert torch.allclose(axes @ axes.T, torch.eye(3).double()) and axes.det() > 0 > axes[1] @ normal

"""Crop Scene's box, and its effect on frames, latents and exports."""

from dataclasses import replace

import pytest
import torch
from support.assertions import assert_equal
from support.helpers import BlockVae

from splatent_core.demo import trace_view
from splatent_core.direct.crop import Box, crop_scene
from splatent_core.direct.crop_preview import draw_crop_preview
from splatent_core.direct.isolation.pipeline import isolate_subject
from splatent_core.direct.scene_layout import estimate_scene_layout
from splatent_core.direct.upright import UprightSpace
from splatent_core.errors import SplatentError
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.splat import Splatter

TABLE_TOP = Box(1.0, 0.3, 1.0, up=0.05)


def render_frame(scene, backend, camera):
    return next(ReferenceRefiner(Splatter(scene, backend)).frames(camera))


def trace_kept_pixels(scene, box, camera):
    points = scene.space.to_local_points(trace_view(camera)[1])
    return box.find_kept_points(points.flatten(0, 1)).view(points.shape[:2])


def get_box_centre(scene, box):
    linear, translation = box.locate_in_scene(scene).transform.double().split([3, 1], 1)
    return scene.space.to_world_points(torch.linalg.solve(linear, -translation).T)


def test_box_directions_are_those_of_the_central_photo(scene):
    camera = estimate_scene_layout(scene).central_camera
    start = camera.project_points(get_box_centre(scene, Box()))[0][:, 0]
    right, up, forward = (
        camera.project_points(get_box_centre(scene, Box(**{name: 0.1})))[0][:, 0] - start
        for name in ("right", "up", "forward")
    )
    assert right[0] == pytest.approx(0.1 * float(camera.K[0, 0, 0]), rel=0.05) and up[1] < -10 and forward[2] > 0.2
    axes = Box(rotation=90).locate_in_scene(scene).transform[:, :3].double()
    assert torch.cosine_similarity(axes[0], UprightSpace.from_scene(scene).axes[2], 0) > 0.999


@pytest.mark.slow
def test_kept_box_is_shown_alone_in_frames_latents_and_exports(scene, backend, held_out_views, tmp_path):
    box, camera = TABLE_TOP.locate_in_scene(scene), held_out_views.cameras[0]
    cropped = crop_scene(scene, box, backend)
    frame, expected = render_frame(cropped, backend, camera), trace_kept_pixels(scene, box, camera)
    actual = frame.alpha.cpu() > 0.5
    assert (actual & expected).sum() > 0.8 * (actual | expected).sum()
    errors = (frame.image - render_frame(scene, backend, camera).image).abs().mean(0).cpu()
    assert errors[actual & expected].mean() < 0.05 and frame.image[:, 0, 0].min() > 0.99
    vae, latents = BlockVae(), Splatter(cropped, backend).render_latents(camera)
    assert (vae.decode(latents) - vae.decode(vae.encode(frame.image[None]))).abs().mean() < 0.04
    assert isolate_subject(cropped, backend) is cropped
    assert cropped.find_uncropped_points(scene.gaussians.means).sum() == len(cropped.gaussians) < len(scene.gaussians)
    save_scene(cropped, tmp_path / "scene")
    assert_equal(load_scene(tmp_path / "scene"), cropped)


@pytest.mark.slow
def test_removed_box_is_in_no_photo_and_the_rest_is_unchanged(scene, backend, tmp_path):
    box, camera = Box(0.5, 0.3, 0.5, up=0.12).locate_in_scene(scene, invert=True), scene.views.cameras[3]
    cropped, is_kept = crop_scene(scene, box, backend), trace_kept_pixels(scene, box, camera)
    assert (cropped.views.mattes[3][~is_kept, 1] == 0).float().mean() > 0.95 and cropped.background is None
    errors = (render_frame(cropped, backend, camera).image - render_frame(scene, backend, camera).image).abs().mean(0)
    assert errors[~is_kept].mean() > 0.1 and errors[:, :20].mean() < 0.01
    save_scene(cropped, tmp_path / "scene")
    assert_equal(load_scene(tmp_path / "scene"), cropped)


@pytest.mark.slow
def test_cropping_a_subject_keeps_the_scale_in_metres(scene, backend):
    points = scene.space.to_local_points(torch.rand(500, 3, generator=torch.Generator().manual_seed(0)).double())
    scene = replace(scene, subject=points.float(), subject_length=2.0)
    cropped = crop_scene(scene, Box(0.2, 0.2, 0.2).locate_in_scene(scene), backend)
    assert cropped.subject_length < 1.5
    assert UprightSpace.from_scene(cropped).scale == pytest.approx(UprightSpace.from_scene(scene).scale)


def test_preview_draws_the_edges_and_darkens_what_is_removed(scene, splatter):
    images = draw_crop_preview(splatter, Box(0.4, 0.4, 0.4).locate_in_scene(scene))
    assert images.shape == (4, 104, 160, 3) and images[:, :, :10].max() <= 0.31 < images[:, 45:60, 70:90].quantile(0.9)
    assert all((images == torch.tensor(colour)).all(3).sum() > 50 for colour in ([1, 0, 0], [0, 1, 0]))


def test_invalid_boxes_are_rejected(scene, backend):
    with pytest.raises(SplatentError, match="`height` is 0"):
        Box(height=0)
    with pytest.raises(SplatentError, match="Make the box larger"):
        crop_scene(scene, Box(up=90).locate_in_scene(scene), backend)

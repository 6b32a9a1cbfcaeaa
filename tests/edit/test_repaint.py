"""Colour grades, faint edits, filled holes and VAE changes."""

from dataclasses import replace

import pytest
import torch
from support.helpers import BlockVae, render_gaussians_only
from support.rendering import FINE_VAE, render_refined, stack_images

from splatent_core.direct.framing import Framing
from splatent_core.edit.added_views import append_views
from splatent_core.edit.encoding import encode_scene
from splatent_core.edit.repaint import repaint_scene
from splatent_core.measure.metrics import compute_psnr
from splatent_core.motions import camera_path
from splatent_core.splat import Splatter

BLUE = torch.tensor([0.0, 0, 1])[:, None, None]
GRADES = {
    "multiply": lambda image: image - 0.8 * (31 / 255) * BLUE * image,
    "wash": lambda image: image.lerp(BLUE, 0.11),
    "gamma": lambda image: image**0.7,
}


@pytest.fixture(scope="module")
def clip_scene(scene, held_out_views, splatter):
    """A scene with six captured views, one added view and three extra video frames."""
    indices, corrections = [0, 1, 2, 3, 15, 16], splatter.interpolate_corrections(held_out_views.cameras)
    views = replace(scene.views.select_views(indices), extra_views=held_out_views)
    small_scene = replace(scene, views=views, corrections=scene.corrections[indices], extra_corrections=corrections)
    latents = scene.encoding.latents[4:5]
    return append_views(small_scene, scene.views.cameras[4], scene.views.photos[4:5], latents, scene.corrections[[4]])


@pytest.mark.parametrize("through_repaint", [False, True])
def test_vae_change_preserves_photos_extras_and_gaussians(clip_scene, backend, through_repaint):
    vae, views = BlockVae(16, seed=2), clip_scene.views
    if through_repaint:
        result = repaint_scene(clip_scene, 1.005 * vae.encode(stack_images(views)[:6]), vae, backend)
    else:
        result = encode_scene(clip_scene, vae, backend)
    assert torch.equal(stack_images(result.views), stack_images(views))
    assert result.views.extra_views.photos == views.extra_views.photos
    assert result.gaussians is clip_scene.gaussians and result.latent_features.shape[1] == 16
    decoded = vae.decode(Splatter(result, backend).render_latents(views.cameras))
    assert compute_psnr(decoded, vae.decode(vae.encode(stack_images(views)))) > 25


def test_small_edit_is_kept_and_unedited_photos_are_unchanged(clip_scene, backend, caplog):
    edited = stack_images(clip_scene.views)[:6]
    edited[2, :, 48:56, 80:88] = BLUE
    result = repaint_scene(clip_scene, BlockVae().encode(edited), BlockVae(), backend)
    assert result.views.photos[2][52, 84].tolist() == [0, 0, 255] and "4 added views and extra" in caplog.text
    assert torch.equal(stack_images(result.views)[[0, 1, 3, 4, 5]], edited[[0, 1, 3, 4, 5]])


@pytest.mark.slow
@pytest.mark.parametrize("name", GRADES)
def test_grade_of_one_frame_applies_to_all_photos_and_preserves_detail(clip_scene, backend, held_out_views, name):
    grade, camera = GRADES[name], held_out_views.cameras[0]
    masks = torch.ones(1, 8, 8) if name == "wash" else None
    latents = FINE_VAE.encode(grade(render_refined(clip_scene, backend, camera)[0]))
    result = repaint_scene(clip_scene, latents, FINE_VAE, backend, camera, masks=masks)
    assert compute_psnr(stack_images(result.views), grade(stack_images(clip_scene.views))) > 40
    assert compute_psnr(stack_images(result.views.extra_views), grade(stack_images(held_out_views))) > 40
    actual, original = (
        next(render_gaussians_only(Splatter(rendered_scene, backend), camera)).image.cpu()
        for rendered_scene in (result, clip_scene)
    )
    assert compute_psnr(actual, grade(original)) > 35


@pytest.mark.slow
@pytest.mark.parametrize(("columns", "strength"), [(slice(60, 100), 0.1), (slice(0, 125), 0.3)])
def test_faint_or_large_local_edit_is_propagated_without_grading(
    clip_scene, backend, held_out_views, columns, strength
):
    camera = held_out_views.cameras[0]
    original = render_refined(clip_scene, backend, camera)[0]
    edited = original.clone()
    edited[..., 30:, columns] = edited[..., 30:, columns].lerp(BLUE, strength)
    edited[..., :30, columns] = edited[..., :30, columns].lerp(BLUE, strength * (strength > 0.2))
    result = repaint_scene(clip_scene, FINE_VAE.encode(edited), FINE_VAE, backend, camera)
    change = (render_refined(result, backend, camera)[0] - original)[0, 2]
    assert change[40:, 70:90].mean() > 0.7 * (edited - original)[0, 2, 40:, 70:90].mean()
    assert torch.equal(result.views.photos[4][:8], clip_scene.views.photos[4][:8])


def test_grey_filled_holes_are_not_detected_as_edits(clip_scene, backend):
    camera = camera_path(clip_scene, "dolly", 1, Framing(fov=100))
    frames, holes = render_refined(clip_scene, backend, camera)
    result = repaint_scene(
        clip_scene, FINE_VAE.encode(frames.lerp(torch.tensor(0.5), holes)), FINE_VAE, backend, camera
    )
    assert holes.mean() > 0.4 and torch.equal(stack_images(result.views), stack_images(clip_scene.views))

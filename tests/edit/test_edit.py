"""Repainting, added views, mattes and scene noise."""

from dataclasses import replace

import pytest
import torch
from support.helpers import QUICK_CONFIG, BlockVae, render_gaussians_only
from support.rendering import FINE_VAE, render_refined, stack_images

from splatent_core.corrections import Corrections
from splatent_core.demo import create_demo_cameras
from splatent_core.direct.framing import Framing
from splatent_core.direct.upright import UprightSpace
from splatent_core.edit.added_views import append_views, match_cameras_to_frames
from splatent_core.edit.extend import add_views
from splatent_core.edit.noise import generate_scene_noise
from splatent_core.edit.repaint import repaint_scene
from splatent_core.errors import SplatentError
from splatent_core.fit.fitting import fit
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.measure.metrics import compute_psnr
from splatent_core.motions import camera_path
from splatent_core.ops.images import resize_images
from splatent_core.splat import Splatter
from splatent_core.warping import compute_border_distance, reproject_view, sample_images


@pytest.mark.slow
def test_repainting_all_views_replaces_appearance_and_vae(scene, held_out_views, backend):
    repainted = repaint_scene(scene, FINE_VAE.encode(1 - stack_images(scene.views)), FINE_VAE, backend)
    assert torch.equal(repainted.gaussians.means, scene.gaussians.means)
    cameras, expected = held_out_views.cameras, 1 - stack_images(held_out_views)
    assert compute_psnr(render_refined(repainted, backend, cameras)[0], expected) > 21
    splatter = Splatter(repainted, backend)
    assert compute_psnr(FINE_VAE.decode(splatter.render_latents(cameras)), expected) > 19
    assert compute_psnr(next(render_gaussians_only(splatter, cameras)).image.cpu(), expected[0]) > 19
    with pytest.raises(SplatentError, match="3 frames, but the scene has 30"):
        repaint_scene(scene, FINE_VAE.encode(stack_images(held_out_views)), FINE_VAE, backend)


@pytest.mark.slow
@pytest.mark.parametrize("is_input_view", [False, True])
def test_edit_of_one_view_propagates_only_to_visible_surfaces(scene, held_out_views, backend, is_input_view):
    edited = scene.views.select_views([2]) if is_input_view else held_out_views.select_views([0])
    stripes = 0.2 * (torch.arange(160) // 16 % 2)  # Prevents detection as a colour grade.
    green = 0.1 * stack_images(edited) + stripes + torch.tensor([0, 0.7, 0])[:, None, None]
    repainted = repaint_scene(scene, FINE_VAE.encode(green), FINE_VAE, backend, edited.cameras)
    assert len(repainted.views) == 30 + (not is_input_view)
    cameras = create_demo_cameras(max_side=160, phase=0.5)[[3, 17]]
    near, opposite = render_refined(repainted, backend, cameras)[0]
    _, before = render_refined(scene, backend, cameras)[0]
    assert (near[1] - near[0] > 0.4).float().mean() > 0.5
    assert (opposite - before)[:, :20].abs().mean() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("with_masks", [False, True])
def test_small_edits_stay_local_and_do_not_overwrite_each_other(scene, held_out_views, backend, with_masks):
    cameras, magenta = held_out_views.cameras[[0, 1]], torch.tensor([1.0, 0, 1])[:, None, None]
    masks = torch.zeros(2, 104, 160)
    masks[:, 78:88, 72:88] = 1
    edited = render_refined(scene, backend, cameras)[0].lerp(magenta, masks[:, None])
    repainted = repaint_scene(
        scene, FINE_VAE.encode(edited), FINE_VAE, backend, cameras, masks=masks if with_masks else None
    )
    path = camera_path(scene, "orbit", 8)
    changes = (render_refined(repainted, backend, path)[0] - render_refined(scene, backend, path)[0]).abs().amax(1)
    assert 0.003 < (changes > 0.03).float().mean((1, 2)).max() < 0.05
    errors = (render_refined(repainted, backend, cameras)[0] - magenta)[..., 81:85, 76:84].abs()
    assert errors.amax((1, 2, 3)).max() < 0.3


def test_added_views_do_not_affect_paths_or_upright_space(scene, backend):
    wide_cameras = camera_path(scene, "spiral", 9, Framing(64, 64, 90))
    extended = append_views(
        scene,
        wide_cameras,
        [torch.zeros(64, 64, 3).byte()] * 9,
        [torch.zeros(4, 8, 8)] * 9,
        Corrections.create_identity(9),
    )
    assert torch.equal(camera_path(extended, "dolly", 2).projections, camera_path(scene, "dolly", 2).projections)
    assert torch.equal(UprightSpace.from_scene(extended).axes, UprightSpace.from_scene(scene).axes)
    assert len(extended.views.captured_indices) == 30


@pytest.mark.slow
def test_added_view_fills_holes_in_nearby_frames(scene, backend, tmp_path):
    path = camera_path(scene, "orbit", 60, Framing(fov=90))
    (image,), (holes,) = render_refined(scene, backend, path[0])
    magenta = torch.tensor([1.0, 0, 1])[:, None, None]
    extended = add_views(scene, path[0], image.lerp(magenta, holes)[None], backend, BlockVae(), steps=60)
    save_scene(extended, tmp_path / "scene")
    extended = load_scene(tmp_path / "scene")
    (new_image,), (new_holes,) = render_refined(extended, backend, path[1])
    _, (old_holes,) = render_refined(scene, backend, path[1])
    assert old_holes.mean() > 0.1 and new_holes.mean() < 0.3 * old_holes.mean()
    assert (new_image - magenta).abs().mean(0)[old_holes > 0].median() < 0.1
    splatted = next(render_gaussians_only(Splatter(extended, backend), path[1])).image.cpu()
    assert (splatted - magenta).abs().mean(0)[old_holes > 0].median() < 0.2
    input_renders = render_refined(extended, backend, scene.views.cameras[[1, 15]])[0]
    assert compute_psnr(input_renders, stack_images(scene.views)[[1, 15]]) > 25
    with pytest.raises(SplatentError, match="does not match the scene"):
        add_views(scene, path[0], image[None], backend, BlockVae(seed=1))


@pytest.mark.slow
def test_masked_pixels_do_not_appear_in_renders(views, held_out_views, backend):
    corrupted, mattes = torch.stack(views.photos), torch.full((30, 104, 160, 2), 255, dtype=torch.uint8)
    corrupted[2:4, 30:70, 50:110], mattes[2:4, 30:70, 50:110, 1] = torch.tensor([255, 0, 255]).byte(), 0
    scene = fit(replace(views, photos=tuple(corrupted), mattes=tuple(mattes)), backend, QUICK_CONFIG)
    (image,), _ = render_refined(scene, backend, held_out_views.cameras[0])
    assert (image[2] - image[1]).max() < 0.45 and compute_psnr(image, stack_images(held_out_views)[0]) > 21


@pytest.mark.slow
def test_empty_space_stays_white(splatter, views, held_out_views, backend, tmp_path):
    def mask_background(original):
        local_cameras, photos, mattes = splatter.to_local_cameras(original.cameras), [], []
        for camera, frame, photo in zip(
            local_cameras, render_gaussians_only(splatter, original.cameras), original.photos, strict=True
        ):
            rays = camera.compute_ray_directions()[0]
            points = (camera.centres[0, :, None, None] + rays / frame.disparity).cpu().movedim(0, -1)
            world = points * splatter.scene.space.unit + splatter.scene.space.origin
            is_opaque = ((world - torch.tensor([0, 0, 0.75])).norm(dim=2) < 0.45)[..., None]
            photos.append(torch.where(is_opaque, photo, 255))
            mattes.append(255 * torch.cat([is_opaque, is_opaque | True], 2).byte())
        return replace(
            original,
            photos=tuple(photos),
            mattes=tuple(mattes),
            points=original.points[:0],
            point_colours=original.point_colours[:0],
        )

    save_scene(fit(mask_background(views).encode_latents(BlockVae()), backend, QUICK_CONFIG), tmp_path / "scene")
    scene = load_scene(tmp_path / "scene")
    renders, holes = render_refined(scene, backend, held_out_views.cameras)
    assert compute_psnr(renders, stack_images(mask_background(held_out_views))) > 22
    assert holes.mean() < 0.01
    assert renders[..., :20].min() > 0.97
    assert BlockVae().decode(Splatter(scene, backend).render_latents(held_out_views.cameras))[..., :16].min() > 0.95


def compute_correlation(first, second):
    return float(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1])


@pytest.mark.slow
def test_scene_noise_is_white_and_follows_the_surfaces(splatter):
    path, size = camera_path(splatter.scene, "orbit", 2400)[range(100)], (40, 26)
    noise = generate_scene_noise(splatter, path, 16, size, seed=1)
    for frame in noise[[0, 50, 99]]:
        assert abs(frame.mean()) < 0.03 and abs(frame.var() - 1) < 0.05
        pairs = (frame[..., 1:], frame[..., :-1]), (frame[:, 1:], frame[:, :-1]), (frame[1:], frame[:-1])
        assert all(abs(compute_correlation(*pair)) < 0.05 for pair in pairs)

    def compute_warped_correlation(first, second):
        cameras = splatter.to_local_cameras(path[[first, second]])
        disparity = resize_images(splatter.render_coarse(cameras[0]).disparity, size)
        positions = reproject_view(cameras[0].resize_to([size]), disparity, cameras[1])[0].cpu()
        is_inside = compute_border_distance(positions)[0, 0] > 0
        return compute_correlation(
            noise[first][:, is_inside], sample_images(noise[second, None], positions, "nearest")[0][:, is_inside]
        )

    assert compute_warped_correlation(0, 1) > 0.7 and compute_warped_correlation(98, 99) > 0.7
    assert compute_warped_correlation(0, 60) > 0.35 > 2 * compute_correlation(noise[0], noise[60])
    assert torch.equal(generate_scene_noise(splatter, path[[0, 1]], 16, size, seed=1), noise[:2])


@pytest.mark.parametrize("scale", [1, 2])
def test_cameras_match_frames_cropped_by_any_vae(views, scale):
    actual = match_cameras_to_frames(views.cameras, 30, (160 * scale, 96 * scale), 8, "")
    assert torch.allclose(actual.K, views.cameras.crop_to_multiple(16).scale_resolution(scale).K)

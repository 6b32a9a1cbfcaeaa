from dataclasses import replace
from itertools import pairwise
from statistics import median

import pytest
import torch
from support.helpers import QUICK_CONFIG, BlockVae, render_gaussians_only
from support.rendering import ScalingDenoiser

from splatent_core.cameras import Cameras
from splatent_core.demo import render_views, trace_depth, trace_view
from splatent_core.direct.framing import scale_focal_length
from splatent_core.errors import SplatentError
from splatent_core.fit.fitting import fit
from splatent_core.measure.consistency import compute_reprojection_error
from splatent_core.measure.metrics import compute_psnr
from splatent_core.motions import MOTIONS, camera_path
from splatent_core.ops.images import apply_box_blur, resize_images, to_float
from splatent_core.raster.reference.blend import VISIBILITY
from splatent_core.refine.blend_inputs import ReferenceCandidates, create_guides, create_reference_set, create_surface
from splatent_core.refine.passes import PassSettings
from splatent_core.refine.renderer import Renderer, RenderOptions
from splatent_core.refine.stacking import stack_frames
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.splat import CoarseRender, Splatter
from splatent_core.surfaces import snap_to_edges
from splatent_core.warping import UNIT_SIZE


def render_refined(splatter, cameras, vae=None):
    return list(ReferenceRefiner(splatter).frames(cameras, vae))


def test_refining_adds_detail_that_the_gaussians_lack(splatter, held_out_views):
    cameras = held_out_views.cameras
    for refined_frame, splatted, photo in zip(
        render_refined(splatter, cameras), render_gaussians_only(splatter, cameras), held_out_views.photos, strict=True
    ):
        assert (
            compute_psnr(refined_frame.image.cpu(), to_float(photo))
            > compute_psnr(splatted.image.cpu(), to_float(photo)) + 1
        )
        assert refined_frame.holes.mean() < 0.02


def test_input_camera_reproduces_its_photo(splatter, views):
    assert compute_psnr(render_refined(splatter, views.cameras[7])[0].image.cpu(), to_float(views.photos[7])) > 35


@pytest.mark.parametrize("scale", [0.6, 0.25])
def test_small_frame_matches_the_downsampled_large_frame(splatter, held_out_views, scale):
    camera = held_out_views.cameras[0]
    (large,), (small,) = render_refined(splatter, camera), render_refined(splatter, camera.scale_resolution(scale))
    expected = resize_images(large.image[None].cpu(), camera.scale_resolution(scale).size, "bicubic")[0]
    assert compute_psnr(small.image.cpu(), expected) > 33


def test_the_vae_gets_batches_and_latents_are_splatted_once(scene, splatter, monkeypatch):
    vae, path, batch_sizes, splatted_counts = BlockVae(), camera_path(scene, "orbit", 5), [], []
    encode, splat = vae.encode, splatter.render_latents
    monkeypatch.setattr(vae, "encode", lambda images: batch_sizes.append(len(images)) or encode(images))
    monkeypatch.setattr(
        splatter, "render_latents", lambda cameras: splatted_counts.append(len(cameras)) or splat(cameras)
    )
    assert len(stack_frames(Renderer(splatter, RenderOptions(vae=vae)), path).latents) == sum(batch_sizes) == 5
    assert max(batch_sizes) > 1 and not splatted_counts
    options = RenderOptions("grid", vae, ScalingDenoiser(1.0), input_gain=1.0)
    monkeypatch.setattr("splatent_core.refine.renderer.require_sd_latents", lambda scene: None)
    assert len(stack_frames(Renderer(splatter, options), path).latents) == sum(splatted_counts) == 5


def test_frame_is_independent_of_batching(splatter, held_out_views):
    batched = render_refined(splatter, held_out_views.cameras)[2]
    single = render_refined(splatter, held_out_views.cameras[2])[0]
    assert torch.allclose(batched.image, single.image, atol=1e-4)


def test_frame_is_centre_cropped_to_the_vae_ratio(splatter, held_out_views):
    vae = BlockVae(48, 16)
    (frame,) = render_refined(splatter, held_out_views.cameras[0], vae)
    assert frame.image.shape == (3, 96, 160)
    assert torch.equal(frame.latent, vae.encode(frame.image[None])[0])
    (uncropped,) = render_refined(splatter, held_out_views.cameras[0])
    assert compute_psnr(frame.image.cpu(), uncropped.image[:, 4:100].cpu()) > 33


@pytest.mark.slow
def test_a_path_does_not_flicker(scene, splatter):
    path = camera_path(scene, "through", 120)
    posed = zip(ReferenceRefiner(splatter).frames(path), splatter.to_local_cameras(path), strict=True)
    errors = [compute_reprojection_error(*first, *second) for first, second in pairwise(posed)]
    assert median(errors) < 0.02, "the median detects constant flicker, which has no spikes"
    for index, error in enumerate(errors):
        assert error < 2 * median(errors[max(index - 3, 0) : index] + errors[index + 1 : index + 4])


def test_unobserved_regions_are_masked_and_filled_smoothly(views, backend):
    splatter = Splatter(fit(views.select_views(range(4)), backend, replace(QUICK_CONFIG, steps=40)), backend)
    camera = views.cameras[1]
    wide = replace(camera, K=camera.K * camera.K.new_tensor([0.35, 0.35, 1]))
    (frame,) = render_refined(splatter, wide)
    holes, image = frame.holes.cpu() > 0, frame.image.cpu()
    assert holes[:10].all() and holes[-5:].all() and not holes[42:62, 65:95].any()
    is_hole_interior = torch.max_pool2d((~holes).float()[None], 9, 1, 4)[0] == 0
    assert image[:, is_hole_interior].amax(0).min() > 0.08
    assert image.diff(dim=2).abs()[:, is_hole_interior[:, 1:]].max() < 0.04


@pytest.mark.slow
def test_transient_occluder_in_one_photo_is_suppressed(views, backend, splatter, held_out_views):
    photo = views.photos[2].clone()
    photo[20:, 60:90] = torch.tensor([255, 0, 255])
    scene = fit(replace(views, photos=(*views.photos[:2], photo, *views.photos[3:])), backend, QUICK_CONFIG)
    expected = to_float(held_out_views.photos[0])
    corrupted, clean = (
        render_refined(s, held_out_views.cameras[0])[0].image.cpu() for s in (Splatter(scene, backend), splatter)
    )
    assert compute_psnr(corrupted, expected) > compute_psnr(clean, expected) - 1.5


@pytest.mark.parametrize("motion", MOTIONS)
def test_motions_stay_within_photo_coverage(scene, splatter, motion):
    path = camera_path(scene, motion, 5)
    assert len(path) == 5 and path.size == scene.views.cameras.size and path.centres.std(0).norm() > 0.05
    assert torch.allclose(path.rotations @ path.rotations.mT, torch.eye(3).double(), atol=1e-6)
    assert path.rotations[:, 0, 2].abs().max() < 0.03, "the horizon is level"
    assert max(frame.holes.mean() for frame in render_refined(splatter, path)) < 0.05
    assert len(camera_path(scene, motion, 1)) == 1


def test_paths_above_the_frame_limit_are_rejected(scene):
    with pytest.raises(SplatentError, match="10,000"):
        camera_path(scene, "orbit", 10_001)


def render_passes(splatter, path, *names, **settings):
    return stack_frames(Renderer(splatter, RenderOptions(settings=PassSettings(**settings))), path, names)


def test_depth_pass_maps_near_to_white_in_each_range_mode(scene, splatter):
    path = camera_path(scene, "dolly", 3, amount=2)
    per_path, per_frame, fixed = (
        render_passes(splatter, path, "depth", **settings).passes["depth"][..., 0]
        for settings in ({}, {"depth_range": "each frame"}, {"near": 0.1, "far": 1})
    )
    assert per_path.min() == 0 and per_path.max() == 1 and per_path[0, 60, 80] > per_path[0, 2, 10] + 0.1
    assert per_path[2, 60, 80] > per_path[0, 60, 80] + 0.1, "the subject is brighter at a smaller depth"
    assert per_path[0].max() < 0.8 and per_frame[0].max() == 1 and fixed[0, :5].max() == 0 and fixed.max() < 0.5


def test_depth_snaps_to_image_edges(dense_views):
    camera = dense_views.cameras[0]
    expected = 1 / trace_depth(camera).nan_to_num(1e3).float()
    blurred = apply_box_blur(expected, 3)
    snapped = snap_to_edges(blurred[None, None], to_float(dense_views.photos[0])[None])[0, 0]
    is_edge = (blurred / expected).log().abs() > 0.05
    before, after = ((actual / expected).log().abs()[is_edge].median() for actual in (blurred, snapped))
    assert after < 0.5 * before


def test_table_top_normals_point_up(splatter, held_out_views):
    camera = held_out_views.cameras[0]
    points, normals = trace_view(camera)[1], render_passes(splatter, camera, "normals").passes["normals"][0] * 2 - 1
    actual = normals[(points[..., 2] - 0.5).abs() < 1e-3].mean(0).double() * torch.tensor([1, -1, -1])
    assert torch.cosine_similarity(actual @ camera.rotations[0], torch.tensor([0, 0, 1.0]), 0) > 0.95


def test_unobserved_underside_is_a_hole_with_grey_fill(splatter, views):
    up = torch.tensor([0, 0, 1.0], dtype=torch.float64)
    camera = Cameras.from_look_at(up.new_tensor([[1.9, 0.4, 0.1]]), 0.45 * up, up, views.cameras.K[0], (160, 104))
    _, (image,), passes = render_passes(splatter, camera, "holes", "confidence", fill="grey")
    holes, underside = passes["holes"][0, ..., 0] > 0, (trace_view(camera)[1][..., 2] - 0.42).abs() < 1e-3
    assert holes[underside].float().mean() > 0.25 and (image[holes] == 0.5).all()
    assert passes["confidence"][0, underside].mean() < 0.5


def test_back_facing_reference_has_zero_visibility(backend):
    """Two references at the same distance from a plane, one on each side. Nothing occludes either."""
    centres = torch.tensor([[0, 0, -1], [0.1, 0, -1], [0.1, 0, 1]])
    K = torch.tensor([[8.0, 0, 4], [0, 8, 4], [0, 0, 1]])
    cameras = Cameras.from_look_at(centres, torch.zeros(3), torch.tensor([0, -1.0, 0]), K, (8, 8)).to_device(
        backend.device
    )
    ones, rows = torch.ones(1, 3, 8, 8, device=backend.device), torch.tensor([[1, 2]], device=backend.device)
    surface = create_surface(cameras[0], CoarseRender(ones, ones[:, :1], ones[:, :1]), backend)
    guides = create_guides(0.5 * ones[:, :1], ones, ones[:, :1], ones[:, :1])
    candidates = ReferenceCandidates(rows, rows.float(), torch.ones_like(rows).float())
    references = create_reference_set(surface, cameras.resize_to([UNIT_SIZE] * 3), candidates, guides, 0 * rows)
    front, back = backend.sample_references(surface, references)[0, :, VISIBILITY, 2:6, 2:6]
    assert front.min() > 0.99 and back.max() == 0


def test_confidence_falls_where_the_photos_disagree(scene, splatter, held_out_views, backend):
    photos = list(scene.views.photos)
    photos[2] = torch.cat([255 - photos[2][:, :80], photos[2][:, 80:]], 1)
    corrupted = Splatter(replace(scene, views=replace(scene.views, photos=tuple(photos))), backend)
    ratio = (
        render_refined(corrupted, held_out_views.cameras[0])[0].confidence
        / render_refined(splatter, held_out_views.cameras[0])[0].confidence
    )
    assert ratio[:, 10:60].nanmedian() < 0.7 and ratio[:, 110:].nanmedian() > 0.95


def test_distant_references_cover_what_the_nearest_miss(scene, backend):
    """Twenty close-ups share the frame's pose, so they displace the other views from the nearest references."""
    close_ups = render_views(scale_focal_length(scene.views.cameras[[0] * 20], 3))
    cameras = Cameras.concatenate([scene.views.cameras[range(1, 30)], close_ups.cameras])
    views = replace(scene.views, cameras=cameras, photos=scene.views.photos[1:] + close_ups.photos, encoding=None)
    close_up_scene = replace(
        scene, views=views, corrections=scene.corrections[[*range(1, 30), *[0] * 20]], latent_features=None
    )
    (frame,) = render_refined(Splatter(close_up_scene, backend), scene.views.cameras[0])
    assert frame.holes.mean() < 0.1 and compute_psnr(frame.image.cpu(), to_float(scene.views.photos[0])) > 21

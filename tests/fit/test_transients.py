"""Moving objects and overlays are masked. Gloss and clean captures are left alone."""

from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from support.assertions import assert_equal
from support.helpers import QUICK_CONFIG, BlockVae
from support.scenes import move_to_extra_views
from support.simulated_device import create_torch_backend, simulate_device

from splatent_core.fit.fitting import fit
from splatent_core.fit.transients import mask_transients
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.ops.images import to_float
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.splat import Splatter

pytestmark = pytest.mark.slow

OBJECT_REGIONS = {index: (slice(50, 80), slice(18 * index - 130, 18 * index - 102)) for index in range(8, 14)}


def edit_photos(views, edit):
    photos = [photo.clone() for photo in views.photos]
    for index, photo in enumerate(photos):
        edit(index, photo)
    return replace(views, photos=tuple(photos), encoding=None)


def draw_object(index, photo):
    if index in OBJECT_REGIONS:
        photo[OBJECT_REGIONS[index]] = torch.tensor([230, 40, 200], dtype=torch.uint8)


def get_masked_indices(scene):
    return [index for index, matte in enumerate(scene.merge_extra_views().views.mattes) if matte[..., 1].min() == 0]


def test_a_clean_capture_is_unchanged(scene, backend):
    assert scene.views.mattes is None and mask_transients(scene, backend) is scene


def test_gloss_that_keeps_the_texture_is_not_masked(scene, backend):
    def add_gloss(index, photo):
        if index in OBJECT_REGIONS:
            photo[OBJECT_REGIONS[index]] = photo[OBJECT_REGIONS[index]] // 2 + 127

    glossy_scene = replace(scene, views=edit_photos(scene.views, add_gloss), latent_features=None)
    assert mask_transients(glossy_scene, backend) is glossy_scene


def test_a_moving_object_leaves_the_frames_and_the_scene_saves_with_its_latents(views, backend, tmp_path):
    encoded_views = edit_photos(views, draw_object).encode_latents(BlockVae())
    scene = fit(encoded_views, backend, QUICK_CONFIG)
    assert get_masked_indices(scene) == list(OBJECT_REGIONS)
    frames = ReferenceRefiner(Splatter(scene, backend)).frames(views.cameras[list(OBJECT_REGIONS)])
    for (index, region), frame in zip(OBJECT_REGIONS.items(), frames, strict=True):
        plate, shot = (to_float(source.photos[index][region]) for source in (views, encoded_views))
        assert (frame.image.cpu()[:, *region] - plate).abs().mean() < 0.2 * (shot - plate).abs().mean()
        decoded = BlockVae().decode(scene.encoding.latents[index][None])[0]
        assert (decoded[:, *region] - shot).abs().amax(0).min() > 0.2
    save_scene(scene, tmp_path / "scene")
    assert_equal(load_scene(tmp_path / "scene").encoding, scene.encoding)


def test_extra_views_are_masked_and_a_user_mask_is_kept(scene, backend):
    views = edit_photos(scene.views, draw_object)
    mattes = tuple(torch.full_like(photo[..., :2], 255) for photo in views.photos)
    mattes[0][:9, :9, 1] = 0
    split_scene = move_to_extra_views(replace(scene, views=replace(views, mattes=mattes)), [9, 11])
    result = mask_transients(split_scene, backend)
    assert get_masked_indices(result) == [0, 8, 9, 10, 11, 28, 29]
    assert result.views.extra_views.mattes[1][OBJECT_REGIONS[11]][..., 1].max() == 0


def test_a_timestamp_is_masked_in_every_view(scene, backend):
    def draw_timestamp(index, photo):
        image, style = Image.fromarray(photo.numpy()), {"font": ImageFont.load_default(11), "stroke_width": 1}
        ImageDraw.Draw(image).text((4, 88), f"2025-03-04 12:{index:02d}", "white", stroke_fill="black", **style)
        photo.numpy()[:] = image

    views = edit_photos(scene.views, draw_timestamp)
    result = mask_transients(replace(scene, views=views, latent_features=None), backend)
    for clean, stamped, matte in zip(scene.views.photos, views.photos, result.views.mattes, strict=True):
        is_hidden = matte[..., 1] == 0
        assert is_hidden[(clean != stamped).any(2)].float().mean() > 0.99 and not is_hidden[:75].any()


def test_masks_on_a_simulated_device_match_the_cpu(scene, backend):
    views, indices = edit_photos(scene.views, draw_object), list(range(5, 17))
    scene = replace(scene, views=views.select_views(indices), corrections=scene.corrections[indices])
    with simulate_device():
        actual = mask_transients(scene, create_torch_backend())
    assert get_masked_indices(actual) == get_masked_indices(mask_transients(scene, backend)) != []

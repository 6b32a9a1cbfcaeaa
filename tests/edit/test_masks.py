"""Mask Views and Erase Object."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.helpers import BlockVae
from support.scenes import move_to_extra_views, split_extra_views
from support.simulated_device import create_torch_backend, simulate_device

from splatent_core.demo import trace_view
from splatent_core.demo.layout import create_primitives
from splatent_core.edit.erase import erase_object
from splatent_core.edit.view_masks import mask_views
from splatent_core.errors import SplatentError
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.ops.images import to_float
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.splat import Splatter
from splatent_core.views import Timeline

WITHOUT_CUBE = np.delete(create_primitives(), 9, 0)
CUBE_BASE = torch.tensor([[-0.55, -0.35, 0.5]]).double()


@pytest.fixture
def clip(views):
    """Frames 0, 2 and 4 are views, and frames 1 and 3 are extra views."""
    views = views.select_views(range(5))
    return replace(split_extra_views(views, [1, 3]), timeline=Timeline(views.cameras, torch.arange(5.0), 5))


def create_moving_masks(frames):
    masks = torch.zeros(5, 52, 80)
    for frame in range(5):
        masks[frame, 20:30, 15 * frame : 15 * frame + 8] = 1
    return masks[frames]


def get_hidden_masks(views):
    """(V, 52, 80) masks of the views and then the extra views, at half their size."""
    return torch.stack(views.merge_extra_views().mattes)[:, ::2, ::2, 1] == 0


def test_one_mask_of_any_size_applies_to_every_view_and_extra_view(clip):
    mask = (torch.arange(40) < 10).float().expand(1, 7, 40)
    ignored = get_hidden_masks(mask_views(clip, mask, "ignore"))
    kept = get_hidden_masks(mask_views(clip, mask, "keep"))
    assert len(ignored) == 5 and ignored[..., :20].all() and not ignored[..., 22:].any()
    assert kept[..., 20:].all() and not kept[..., :18].any()


@pytest.mark.parametrize("mode", ["ignore", "keep"])
def test_a_masked_object_does_not_come_back_from_an_extra_view(clip, mode):
    masks = create_moving_masks([0, 2, 4])
    hidden = get_hidden_masks(mask_views(clip, masks if mode == "ignore" else 1 - masks, mode))[3:]
    assert hidden[create_moving_masks([1, 3]) > 0].all() and hidden.float().mean() < 0.2


def test_extra_views_in_which_an_object_may_enter_are_removed(clip):
    masks = create_moving_masks([0, 2, 4]) * torch.tensor([0, 0, 1])[:, None, None]
    extra_views = mask_views(clip, masks).extra_views
    assert extra_views.cameras.names == ("00001.png",) and extra_views.mattes is None


def test_masks_of_the_whole_video_go_to_their_frames(clip):
    hidden = get_hidden_masks(mask_views(clip, create_moving_masks(range(5))))
    expected = create_moving_masks([0, 2, 4, 1, 3]) > 0
    assert hidden[expected].all() and hidden.sum() < 1.4 * expected.sum()


def test_masks_accumulate_and_drop_latents_unless_they_are_empty(clip, caplog):
    encoded = clip.encode_latents(BlockVae())
    assert mask_views(encoded, torch.zeros(1, 64, 64)).encoding is encoded.encoding and not caplog.text
    masked = mask_views(mask_views(encoded, create_moving_masks([0])), create_moving_masks([4]))
    assert masked.encoding is None and "Encode Latents after Mask Views" in caplog.text
    assert get_hidden_masks(masked)[:, 25, [4, 64]].all()


@pytest.mark.parametrize(
    ("count", "mode", "message"),
    [(2, "ignore", "2 masks for 3 views.*5 frames"), (1, "keep", "leaves nothing"), (1, "blur", "Unknown mode")],
)
def test_invalid_view_masks_are_rejected(clip, count, mode, message):
    with pytest.raises(SplatentError, match=message):
        mask_views(clip, torch.zeros(count, 8, 8), mode)


def trace_cube(camera):
    """Return the clean plate, and the (H, W) mask of the cube."""
    plate, points = trace_view(camera, WITHOUT_CUBE)
    return to_float(plate), (points.nan_to_num() - trace_view(camera)[1].nan_to_num()).norm(dim=2) > 1e-6


@pytest.fixture(scope="module")
def cube_masks_by_name(views):
    return {camera.names[0]: trace_cube(camera)[1] for camera in views.cameras}


@pytest.mark.slow
@pytest.mark.parametrize("indices", [[17], [14, 21]])
def test_an_erased_object_leaves_every_photo_and_a_hole_under_it(scene, backend, tmp_path, cube_masks_by_name, indices):
    cameras, split_scene = scene.views.cameras, move_to_extra_views(scene, [12, 24])
    masks = torch.stack([trace_cube(camera)[1] for camera in cameras[indices]])
    save_scene(erase_object(split_scene, cameras[indices], masks.float(), backend), tmp_path / "scene")
    assert not [name for name in load_file(tmp_path / "scene") if "latent" in name]
    result = load_scene(tmp_path / "scene")
    views = result.merge_extra_views().views
    cube_masks = torch.stack([cube_masks_by_name[name] for name in views.cameras.names])
    is_hidden = torch.stack(views.mattes)[..., 1] == 0
    assert is_hidden[cube_masks].float().mean() > 0.995 and is_hidden.sum() < 2.5 * cube_masks.sum()
    assert is_hidden[-2:][cube_masks[-2:]].all()

    camera, (plate, cube_mask) = cameras[19], trace_cube(cameras[19])
    frame = next(ReferenceRefiner(Splatter(result, backend)).frames(camera))
    x, y = camera.project_points(CUBE_BASE)[0][:2, 0].long().tolist()
    is_filled = cube_mask & (frame.holes.cpu() == 0)
    assert frame.holes[y, x] == 1 and is_filled.sum() > 0.2 * cube_mask.sum()
    before, after = (
        (image - plate).abs()[:, is_filled].mean() for image in (to_float(scene.views.photos[19]), frame.image.cpu())
    )
    assert after < 0.4 * before


@pytest.mark.slow
@pytest.mark.parametrize(("count", "message"), [(2, "2 masks for 1 cameras"), (1, "mask is empty")])
def test_invalid_object_masks_are_rejected(scene, backend, count, message):
    with pytest.raises(SplatentError, match=message):
        erase_object(scene, scene.views.cameras[0], torch.zeros(count, 8, 8), backend)


@pytest.mark.slow
def test_erasing_on_a_simulated_device_matches_the_cpu(scene, backend):
    indices = [14, 17, 21]
    scene = replace(scene, views=scene.views.select_views(indices), corrections=scene.corrections[indices])
    arguments = scene, scene.views.cameras[1], trace_cube(scene.views.cameras[1])[1][None].float()
    with simulate_device():
        actual = erase_object(*arguments, create_torch_backend())
    expected = erase_object(*arguments, backend)
    assert (torch.stack(actual.views.mattes) != torch.stack(expected.views.mattes)).float().mean() < 0.002

"""A saved scene contains no data derived from masked pixels."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support.assertions import assert_equal
from support.helpers import BlockVae

from splatent_core.direct.upright import to_upright_gaussians
from splatent_core.edit.encoding import encode_scene
from splatent_core.fit.fitting import fit
from splatent_core.fit.presets import SurfaceFitConfig
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.ops.images import to_float
from splatent_core.views import redact_views

SECRET_POSITION = torch.tensor([[0, 0, 0.75]]).double()


def add_secret(views, seed):
    """Add masked pixels to every second view, and one point behind them, with colours that depend on `seed`."""
    generator, photos, mattes = torch.Generator().manual_seed(seed), [], []
    for index, (camera, photo) in enumerate(zip(views.cameras, views.photos, strict=True)):
        photo, matte = photo.clone(), torch.full_like(photo[..., :2], 255)
        x, y = camera.project_points(SECRET_POSITION)[0][:2, 0].long().tolist()
        if index % 2 == 0:
            region = slice(y - 13, y + 13), slice(x - 19, x + 19)
            photo[region], matte[region][..., 1] = torch.randint(256, (26, 38, 3), generator=generator).byte(), 0
        photos.append(photo)
        mattes.append(matte)
    colours = torch.cat([views.point_colours, torch.randint(256, (1, 3), generator=generator).byte()])
    points = torch.cat([views.points, SECRET_POSITION])
    return replace(views, photos=tuple(photos), mattes=tuple(mattes), points=points, point_colours=colours)


def assert_same_files(directory):
    first, second = (load_file(directory / str(seed)) for seed in range(2))
    assert [name for name in first if not torch.allclose(first[name], second[name], atol=1e-4)] == []


def test_usable_pixels_are_kept_and_redacting_twice_changes_nothing(views):
    masked = add_secret(views, 0)
    redacted = redact_views(masked)
    is_usable = masked.mattes[0][..., 1] > 0
    assert torch.equal(redacted.photos[0][is_usable], masked.photos[0][is_usable])
    assert redacted.photos[1] is masked.photos[1] and len(redacted.points) > 0.9 * len(views.points)
    assert_equal(redact_views(redacted), redacted)


def test_points_on_a_masked_object_are_dropped(views):
    redacted = redact_views(add_secret(views, 0).select_views(range(5)))
    assert torch.cdist(SECRET_POSITION, redacted.points).min() > 0


@pytest.mark.slow
def test_a_fit_saves_and_exports_the_same_whatever_was_hidden(views, backend, tmp_path):
    exported_colours = []
    for seed in range(2):
        scene = fit(
            add_secret(views.select_views(range(4)), seed).encode_latents(BlockVae()),
            backend,
            SurfaceFitConfig(10, 999, 2_000),
        )
        save_scene(scene, tmp_path / str(seed))
        exported_colours.append(to_upright_gaussians(scene).colour_sh)
    assert_same_files(tmp_path)
    assert torch.allclose(*exported_colours, atol=1e-4)


@pytest.mark.slow
def test_saving_redacts_a_scene_that_still_holds_hidden_pixels(scene, backend, tmp_path, caplog):
    for seed in range(2):
        views = add_secret(scene.views, seed)
        views = replace(views, encoding=replace(views, mattes=None).encode_latents(BlockVae()).encoding)
        save_scene(replace(scene, views=views), tmp_path / str(seed))
    assert_same_files(tmp_path)
    assert "latents encode masked pixels" in caplog.text
    save_scene(encode_scene(replace(scene, views=views), BlockVae(), backend), tmp_path / "encoded")
    saved_views = load_scene(tmp_path / "encoded").views
    assert torch.allclose(saved_views.encoding.latents[0], BlockVae().encode(to_float(saved_views.photos[0])[None])[0])

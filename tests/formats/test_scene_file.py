import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.assertions import assert_equal
from support.helpers import render_gaussians_only

from splatent_core.errors import SplatentError
from splatent_core.formats.scene_file import load_scene, require_replaceable, save_scene
from splatent_core.measure.metrics import compute_psnr
from splatent_core.ops.images import to_float
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.scene import TRANSPARENT
from splatent_core.splat import Splatter
from splatent_core.system.files import write_atomically
from splatent_core.views import create_opaque_matte

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def test_a_scene_round_trips_with_and_without_latents(scene, tmp_path):
    for original in (scene, replace(scene, views=replace(scene.views, encoding=None), latent_features=None)):
        save_scene(original, tmp_path / "scene")
        assert_equal(load_scene(tmp_path / "scene"), original)


@pytest.mark.parametrize(("version", "expected"), [(1, "2"), (2, "2"), (3, "3"), (4, "4")])
def test_resaving_a_stored_scene_keeps_its_keys_and_writes_the_compatible_version(tmp_path, version, expected):
    stored_path, saved_path = DATA_DIRECTORY / f"scene_v{version}.safetensors", tmp_path / "scene"
    scene = load_scene(stored_path)
    # Latents are not saved if any pixel is masked.
    mattes = scene.views.mattes and tuple(torch.full_like(matte, 255) for matte in scene.views.mattes)
    save_scene(replace(scene, views=replace(scene.views, mattes=mattes)), saved_path)
    with safe_open(stored_path, "pt") as stored, safe_open(saved_path, "pt") as saved:
        assert (stored.metadata()["version"], saved.metadata()["version"]) == (str(version), expected)
        assert saved.keys() == stored.keys()
        assert json.loads(saved.metadata()["settings"]).keys() == json.loads(stored.metadata()["settings"]).keys()


def test_the_stored_format_1_scene_loads_and_renders(backend):
    scene = load_scene(DATA_DIRECTORY / "scene_v1.safetensors")
    assert (len(scene.views), scene.encoding.vae.channels) == (3, 4) and scene.views.mattes[0][0, 0].tolist() == [
        255,
        0,
    ]
    for index, frame in enumerate(render_gaussians_only(Splatter(scene, backend), scene.views.cameras)):
        assert compute_psnr(frame.image.cpu(), to_float(scene.views.photos[index])) > 20
        assert torch.cosine_similarity(frame.latent.flatten(), scene.encoding.latents[index].flatten(), 0) > 0.95


def test_the_stored_format_2_scene_loads_and_renders(backend):
    scene = load_scene(DATA_DIRECTORY / "scene_v2.safetensors")
    extra_views, timeline = scene.views.extra_views, scene.views.timeline
    assert (len(scene.views), len(extra_views), timeline.seconds.tolist()) == (3, 2, [0, 0.5, 1, 1.5, 2])
    assert scene.extra_corrections.log_gains[0].exp().mean() == pytest.approx(0.7, abs=0.05)
    for index, frame in enumerate(ReferenceRefiner(Splatter(scene, backend)).frames(timeline.cameras[[1, 3]])):
        assert (
            torch.cosine_similarity(frame.image.cpu().flatten(), to_float(extra_views.photos[index]).flatten(), 0)
            > 0.99
        )


def test_the_stored_format_3_scene_has_the_mattes_of_its_extra_views(tmp_path):
    scene = load_scene(DATA_DIRECTORY / "scene_v3.safetensors")
    mattes = scene.merge_extra_views().views.mattes
    assert [int((matte[..., 1] == 0).sum()) for matte in mattes] == [0, 0, 0, 48, 0]
    assert mattes[3][4, 8].tolist() == [255, 0]
    save_scene(scene, tmp_path / "scene")
    assert_equal(load_scene(tmp_path / "scene").views.extra_views.mattes, scene.views.extra_views.mattes)


def test_the_stored_format_4_scene_has_its_subject_settings_and_crop():
    scene = load_scene(DATA_DIRECTORY / "scene_v4.safetensors")
    assert (scene.background, scene.subject_length, scene.shadow_opacity) == (TRANSPARENT, 0.25, 0.5)
    assert scene.ground.compute_heights(torch.tensor([0.0, -1, 0])) == 2
    assert scene.find_uncropped_points(torch.tensor([[0.0, 0, 0], [0, 0, 1]])).tolist() == [False, True]
    assert scene.subject_masks.cameras.names == scene.views.cameras.names[:1]
    assert int((scene.subject_masks.images[0] == 255).sum()) == 24


@pytest.mark.parametrize("change", [{"subject_length": -1}, {"shadow_opacity": 2}, {"inverted_crops": [True, True]}])
def test_invalid_subject_settings_are_rejected(tmp_path, change):
    with safe_open(DATA_DIRECTORY / "scene_v4.safetensors", "pt") as file:
        metadata = file.metadata() | {"settings": json.dumps(json.loads(file.metadata()["settings"]) | change)}
    save_file(load_file(DATA_DIRECTORY / "scene_v4.safetensors"), tmp_path / "scene", metadata)
    with pytest.raises(SplatentError, match="damaged"):
        load_scene(tmp_path / "scene")


def test_a_scene_with_extra_views_and_mattes_only_on_its_views_is_version_3(tmp_path):
    scene = load_scene(DATA_DIRECTORY / "scene_v2.safetensors")
    mattes = tuple(map(create_opaque_matte, scene.views.photos))
    save_scene(replace(scene, views=replace(scene.views, mattes=mattes)), tmp_path / "scene")
    with safe_open(tmp_path / "scene", "pt") as file:
        assert file.metadata()["version"] == "3"
    assert_equal(load_scene(tmp_path / "scene").views.mattes, mattes)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({}, {"version": "99"}, "version 99. Update"),
        ({}, {"format": "pt"}, "not a Splatent scene"),
        ({}, {"settings": "{"}, "damaged"),
        ({}, {"settings": '{"names": ["a", "b", "c"], "max_side": 9, "unit": NaN, "render_scale": 1}'}, "unit"),
        ({"gaussians.scales": torch.ones(2, 3)}, {}, "gaussians.scales"),
        ({"frame.origin": torch.full((3,), torch.nan).double()}, {}, "frame.origin"),
    ],
)
def test_invalid_files_are_rejected(tmp_path, tensors, metadata, message):
    with safe_open(DATA_DIRECTORY / "scene_v1.safetensors", "pt") as file:
        save_file(
            load_file(DATA_DIRECTORY / "scene_v1.safetensors") | tensors, tmp_path / "scene", file.metadata() | metadata
        )
    with pytest.raises(SplatentError, match=message):
        load_scene(tmp_path / "scene")


def test_a_truncated_scene_is_rejected(tmp_path):
    (tmp_path / "scene").write_bytes((DATA_DIRECTORY / "scene_v1.safetensors").read_bytes()[:-9])
    with pytest.raises(SplatentError, match="cut short"):
        load_scene(tmp_path / "scene")


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_only_a_scene_may_be_replaced(tmp_path):
    require_replaceable(DATA_DIRECTORY / "scene_v1.safetensors")
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(SplatentError, match="not a scene"):
        require_replaceable(tmp_path / "model.safetensors")

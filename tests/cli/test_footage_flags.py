"""Masks, depth maps and time ranges on the command line."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.cli import run_splatent
from support.helpers import QUICK_CONFIG, BlockVae

from splatent_core.cli import commands
from splatent_core.demo import trace_depth, trace_view
from splatent_core.fit.presets import PRESETS
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.media.photos import write_photo

GLOBE_CENTRE = torch.tensor([-0.12, 0.2, 0.89])


@pytest.mark.slow
def test_fit_takes_a_mask_and_depth_maps(colmap_project, views, tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "fast", replace(QUICK_CONFIG, steps=30))
    mask = torch.full((104, 160), 255, dtype=torch.uint8)
    mask[:20, :40] = 0
    write_photo(mask, tmp_path / "mask.png")
    for camera in views.cameras[range(4)]:
        np.save(tmp_path / camera.names[0].replace(".png", ".npy"), trace_depth(camera).numpy())
    command = ["fit", colmap_project, "--preset", "fast", "--vae", "none", "--mask", tmp_path / "mask.png"]
    assert run_splatent(*command, "--keep-moving", "--out", tmp_path / "a") == 0
    assert run_splatent(*command, "--keep-moving", "--out", tmp_path / "b", "--depth", tmp_path) == 0
    first, second = load_scene(tmp_path / "a"), load_scene(tmp_path / "b")
    assert all(torch.equal(matte[..., 1], mask) for matte in first.views.mattes)
    assert not torch.equal(first.gaussians.means[:100], second.gaussians.means[:100])


def test_a_time_range_needs_a_video(colmap_project, capsys):
    assert run_splatent("inspect", colmap_project, "--start-time", 1) == 2
    assert "video" in capsys.readouterr().err


@pytest.mark.slow
def test_erase_masks_the_object_in_other_views_and_keeps_its_input(scene, tmp_path, capsys, monkeypatch):
    def trace_globe(index):
        return (trace_view(scene.views.cameras[index])[1] - GLOBE_CENTRE).norm(dim=2) < 0.325

    save_scene(scene, tmp_path / "scene")
    write_photo(255 * trace_globe(8).byte(), tmp_path / "mask.png")
    command = ["erase", tmp_path / "scene", "--vae", "none", "--mask"]
    arguments = [*command, scene.views.cameras.names[8], tmp_path / "mask.png", "--out"]
    assert run_splatent(*arguments, tmp_path / "erased") == 0
    assert (load_scene(tmp_path / "erased").views.mattes[11][..., 1][trace_globe(11)] == 0).float().mean() > 0.95
    assert run_splatent(*arguments, tmp_path / "scene") == 2 and load_scene(tmp_path / "scene").views.mattes is None
    assert run_splatent(*command, "absent.png", tmp_path / "mask.png", "--out", tmp_path / "other") == 2
    assert "has no view absent.png" in capsys.readouterr().err
    for seed, status in (1, 2), (0, 0):  # The scene was encoded by the VAE of seed 0.
        monkeypatch.setattr(commands, "_load_vae", lambda _, seed=seed: BlockVae(seed=seed))
        assert run_splatent(*arguments, tmp_path / "encoded") == status
    assert load_scene(tmp_path / "encoded").latent_features is not None

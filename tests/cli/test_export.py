"""`splatent export`: baking, spaces and formats."""

import pytest
from support.cli import run_splatent

from splatent_core.bake.baking import bake_splat
from splatent_core.bake.presets import QUALITIES, BakeConfig
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.formats.splats.files import read_splats
from splatent_core.measure.metrics import compute_psnr


@pytest.fixture(scope="module")
def scene_path(scene, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "scene.safetensors"
    save_scene(scene, path)
    return path


@pytest.mark.slow
def test_a_bake_in_source_space_lines_up_with_the_capture(scene_path, backend, tmp_path, monkeypatch):
    monkeypatch.setitem(QUALITIES, "draft", BakeConfig(steps=20, max_gaussians=1))
    flags = "--bake draft --max-gaussians 7000 --sh-degree 1 --space source"
    assert run_splatent("export", scene_path, *flags.split(), "--out", tmp_path / "baked.spz") == 0
    scene, exported = load_scene(scene_path), read_splats(tmp_path / "baked.spz")
    assert len(scene.gaussians) < len(exported) <= 7_000 and exported.colour_sh.shape[1] == 4
    cameras, device = scene.views.cameras[[0, 12]], backend.device
    actual = backend.render_gaussians(exported.to(device), cameras.to_device(device))
    baked = bake_splat(scene, backend, "draft", 7_000, 1).to(device)
    expected = backend.render_gaussians(baked, scene.space.to_local_cameras(cameras).to_device(device))
    assert compute_psnr(actual[:, :3], expected[:, :3]) > 35
    render = "render", tmp_path / "baked.spz", "--motion", "orbit", "--frames", 2, "--vae", "none", "--width", 64
    assert run_splatent(*render, "--out", tmp_path / "frames") == 0
    assert (tmp_path / "frames/00001.png").is_file()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bake high --out a.obj", ".ply"),
        ("--max-gaussians 5000 --out a.ply", "need --bake"),
        ("--bake draft --max-gaussians 5 --out a.ply", "from 1,000"),
    ],
)
def test_bad_flags_are_refused_and_leave_no_file(scene_path, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert run_splatent("export", scene_path, *flags.split()) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.glob("a.*"))

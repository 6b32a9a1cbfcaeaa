import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import av
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support.cli import run_splatent
from support.helpers import QUICK_CONFIG, create_random_unet, save_paper_checkpoint

from splatent_core.cli import commands, main
from splatent_core.direct.upright import to_upright_gaussians
from splatent_core.fit.presets import PRESETS
from splatent_core.formats.captures.colmap import write_colmap
from splatent_core.formats.captures.point_cloud import read_ply_points
from splatent_core.formats.scene_file import load_scene


@pytest.fixture(scope="module", autouse=True)
def _short_presets():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PRESETS, "fast", replace(QUICK_CONFIG, steps=50))
        yield


def list_file_names(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, views, held_out_views):
    """Captures and a fitted scene. The fit downloads the default VAE."""
    directory, test = tmp_path_factory.mktemp("cli"), held_out_views.select_views([0])
    write_colmap(views.select_views(range(6)), directory / "inputs")
    write_colmap(replace(test, cameras=replace(test.cameras, names=("day 1/shot.v2.jpg",))), directory / "test")
    flags = ["--preset", "fast", "--max-side", 96]
    assert run_splatent("fit", directory / "inputs", "--out", directory / "scene", *flags) == 0
    shutil.copytree(directory / "inputs/images", directory / "inputs/images_2")
    for name in ("orbit.mp4", "points3D.ply", "sheet.png", "capture/sparse/0/cameras.txt"):
        (directory / "existing" / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / "existing" / name).write_text("user data")
    return directory


@pytest.mark.slow
def test_names_outside_the_code_page_can_be_printed_to_a_pipe(views, tmp_path):
    one = views.select_views([0])
    write_colmap(replace(one, cameras=replace(one.cameras, names=("照片.png",))), tmp_path)
    command = [sys.executable, Path(commands.__file__).parents[1], "inspect", tmp_path]
    windows_environment = {"PYTHONIOENCODING": "cp1252"}
    assert "照片.png" in subprocess.check_output(command, env=os.environ | windows_environment).decode()


@pytest.mark.slow
def test_inspect_prints_cameras_in_source_coordinates(colmap_project, views):
    run = subprocess.run(
        [sys.executable, "-I", "-m", "splatent_core", "inspect", colmap_project, "--json"], capture_output=True
    )
    actual = json.loads(run.stdout)
    assert actual["points"] == len(views.points) and len(actual["views"]) == 4
    assert (actual["views"][1]["name"], actual["views"][1]["width"]) == ("00001.png", 160)
    assert torch.allclose(
        torch.tensor(actual["views"][1]["world_to_camera"]), views.cameras.world_to_camera[1].float(), atol=1e-6
    )


@pytest.mark.download
def test_render_replaces_its_own_frames(workspace, tmp_path):
    for width in (64, 48):
        flags = f"--motion orbit --frames 1 --vae none --width {width} --height 32".split()
        assert run_splatent("render", workspace / "scene", "--out", tmp_path, *flags) == 0
        assert Image.open(tmp_path / "00000.png").size == (width, 32)


@pytest.mark.download
def test_render_removes_stale_frames_and_preserves_modified_ones(workspace, tmp_path):
    def render_orbit(frames, *flags):
        return run_splatent(
            "render", workspace / "scene", "--out", tmp_path, "--motion", "orbit", "--frames", frames, *flags
        )

    assert render_orbit(3, "--width", 32) == 0
    (tmp_path / "00009.png").write_text("user data")
    assert render_orbit(2, "--vae", "none") == 0
    assert list_file_names(tmp_path) == ["00000.png", "00001.png", "00009.png", "orbit.mp4"]
    (tmp_path / "00001.png").write_text("retouched")
    assert render_orbit(2, "--vae", "none") == 2 and (tmp_path / "00001.png").read_text() == "retouched"


@pytest.mark.download
def test_given_cameras_are_framed_and_holes_are_reported(workspace, tmp_path, capsys):
    flags = ["--cameras", workspace / "test", "--vae", "none", "--width", 48, "--height", 64, "--fov", 140]
    assert run_splatent("render", workspace / "scene", "--out", tmp_path, *flags) == 0
    assert Image.open(tmp_path / "day 1/shot.v2.png").size == (48, 64) and "mostly holes" in capsys.readouterr().err


@pytest.mark.download
def test_evaluate_reports_psnr_without_vgg(workspace, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics.functional.image.lpips", None)
    assert run_splatent("evaluate", workspace / "scene", "--views", workspace / "test", "--json", "--vae", "none") == 0
    mean = json.loads(capsys.readouterr().out)["mean"]
    assert mean["psnr"] > 20 and mean["lpips"] is None


@pytest.mark.parametrize("refine", ["reference", "none", "grid"])
@pytest.mark.download
def test_render_writes_an_image_and_a_latent_per_camera(workspace, tmp_path, base_model, refine):
    save_paper_checkpoint(create_random_unet(), tmp_path / "ckpt.pkl")
    flags = ["--refiner", tmp_path / "ckpt.pkl", "--base", base_model] if refine == "grid" else []
    flags += ["--cameras", workspace / "test", "--refine", refine]
    assert run_splatent("render", workspace / "scene", "--out", tmp_path, *flags) == 0
    assert Image.open(tmp_path / "day 1/shot.v2.png").size == (96, 56)
    saved = load_file(tmp_path / "day 1/shot.v2.latent")
    assert saved["latent_tensor"].shape == (1, 4, 7, 12) and "latent_format_version_0" in saved


@pytest.mark.download
def test_a_motion_without_a_vae_gives_frames_and_a_video(workspace, tmp_path):
    flags = ["--motion", "orbit", "--frames", 3, "--vae", "none"]
    assert run_splatent("render", workspace / "scene", "--out", tmp_path, *flags) == 0
    assert list_file_names(tmp_path) == ["00000.png", "00001.png", "00002.png", "orbit.mp4"]
    with av.open(tmp_path / "orbit.mp4") as video:
        assert len(list(video.decode(video=0))) == 3


@pytest.mark.download
def test_evaluate_reports_vae_round_trip_scores(workspace, tmp_path, capsys):
    assert (
        run_splatent("evaluate", workspace / "scene", "--views", workspace / "test", "--json", "--out", tmp_path) == 0
    )
    mean = json.loads(capsys.readouterr().out)["mean"]
    assert 16 < mean["psnr"] < mean["vae_round_trip"]["psnr"] + 1 and 0 < mean["lpips"] < 0.4 < mean["ssim"]
    assert list_file_names(tmp_path) == ["sheet.png", "spectrum.png"]


@pytest.mark.download
def test_evaluate_holds_views_out_of_one_capture(workspace, capsys):
    assert (
        run_splatent("evaluate", workspace / "inputs", "--holdout", "every:3", "--preset", "fast", "--vae", "none") == 0
    )
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert rows[1:4] == ["00000.png", "00003.png", "mean"]


def test_export_writes_a_standard_splat_ply(tmp_path):
    stored = Path(__file__).parents[1] / "data/scene_v1.safetensors"
    assert main(["export", str(stored), "--out", str(tmp_path / "a.ply")]) == 0
    assert torch.allclose(
        read_ply_points(tmp_path / "a.ply")[:, :3].float(), to_upright_gaussians(load_scene(stored)).means
    )
    assert b"f_dc_2" in (tmp_path / "a.ply").read_bytes()[:999]


@pytest.mark.download
def test_demo_writes_a_scene_and_a_video(tmp_path, views, monkeypatch):
    monkeypatch.setattr(commands, "render_demo_views", lambda progress: views)
    monkeypatch.setattr(commands, "_DEMO_FRAME_COUNT", 4)
    assert run_splatent("demo", "--out", tmp_path) == 0
    assert len(load_scene(tmp_path / "scene.safetensors").views) == 30
    assert (tmp_path / "flythrough.mp4").stat().st_size > 1000 and (tmp_path / "still.latent").is_file()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit nowhere --out new", "nowhere does not exist"),
        ("fit test --out new", "at least two views"),
        ("fit inputs --out inputs/images/00000.png", "is not a scene"),
        ("fit inputs --out new --vae inputs", "The VAE inputs cannot be loaded"),
        ("fit inputs --out new --device cpu --backend gsplat", "gsplat backend cannot be used"),
        ("render inputs/images/00000.png --motion orbit --out new", "not a Splatent scene"),
        ("render scene --motion orbit --out new --refine grid", "needs --refiner"),
        ("render scene --cameras test --vae none --out scene/frames", "cannot be written"),
        ("render scene --cameras inputs --out inputs/images", "contains the source photos"),
        ("render scene --cameras inputs --out inputs/images_2", "contains the source photos"),
        ("render scene --motion orbit --frames 2 --out inputs/images", "00000.png exists and is not Splatent"),
        ("render scene --motion orbit --frames 2 --vae none --out existing", "orbit.mp4 exists"),
        ("export scene --out existing/points3D.ply", "points3D.ply exists"),
        ("demo --vae none --out existing", "cameras.txt exists"),
        ("evaluate scene --views test --out existing", "sheet.png exists"),
    ],
)
@pytest.mark.download
def test_bad_input_gives_status_2_one_message_and_no_file(workspace, monkeypatch, capsys, command, message):
    monkeypatch.chdir(workspace)
    before = {path: path.stat().st_mtime_ns for path in workspace.rglob("*")}
    assert run_splatent(*command.split()) == 2
    (line,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("splatent: "))
    assert message in line
    assert {path: path.stat().st_mtime_ns for path in workspace.rglob("*")} == before

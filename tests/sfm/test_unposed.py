"""Loading of unposed photos, videos and depth maps."""

import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image
from pillow_heif import register_heif_opener
from support.helpers import compute_rotation_errors, write_video
from support.video import decode_test_frames, encode_hlg, encode_pq

from splatent_core.demo import trace_depth
from splatent_core.errors import SplatentError
from splatent_core.fit.fitting import fit
from splatent_core.formats.source import load_views
from splatent_core.measure.holdout import split_views
from splatent_core.measure.metrics import compute_psnr
from splatent_core.media.depth_maps import create_views_from_depth_maps
from splatent_core.ops.images import to_float
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.sfm import runner
from splatent_core.splat import Splatter
from splatent_core.system.child_process import run_module


@pytest.mark.slow
def test_unposed_photos_are_solved_and_cached(dense_views, tmp_path, caplog, monkeypatch):
    register_heif_opener()
    directory = tmp_path / "photos"
    directory.mkdir()
    for index, photo in enumerate(dense_views.photos):
        image, exif = Image.fromarray(photo.numpy()), Image.Exif()
        if index == 2:
            image, exif[0x0112] = image.rotate(90, expand=True), 6
        image.save(directory / f"IMG {index}.{'heic' if index == 1 else 'JPG'}", exif=exif, quality=95)
    Image.new("RGB", dense_views.cameras.size).save(directory / "pocket.jpg")
    actual = load_views(directory)
    assert "placed 8 of 9" in caplog.text and actual.cameras.names[1] == "IMG 1.heic"
    assert compute_rotation_errors(actual.cameras, dense_views.cameras).max() < 1 and len(actual.points) > 200
    monkeypatch.setattr(runner, "_run_solver", None)
    assert torch.equal(load_views(directory, 160).cameras.world_to_camera, actual.cameras.world_to_camera)


def test_solver_does_not_import_torch(tmp_path, monkeypatch):
    """Without a job, the solver fails after all its imports, which the interpreter lists on stderr."""
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = run_module("sfm.solver", tmp_path, lambda lines: None)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "job.json" in result.stderr and "pycolmap" in imported
    assert imported.isdisjoint({"torch", "numba"})


def test_without_pycolmap_only_unposed_inputs_are_rejected(colmap_project, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    assert len(load_views(colmap_project)) == 4
    with pytest.raises(SplatentError, match=r"needs pycolmap.*Python 3.12 to 3.14.*Views from Depth"):
        load_views(colmap_project / "images")


@pytest.mark.slow
def test_registration_failure_includes_advice(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(4, 64, 64, 3), dtype=np.uint8)
    write_video(tmp_path / "a.mp4", list(noise))
    with pytest.raises(SplatentError, match="None of the 4 keyframes of .*a.mp4 could be placed. Walk slowly"):
        load_views(tmp_path / "a.mp4")


def test_cancelled_solve_removes_temporary_files(dense_views, tmp_path):
    def cancel_when_solver_starts(done, total, preview=None):
        if any((tmp_path / "cache").glob("*/progress.txt")):
            raise KeyboardInterrupt

    write_video(tmp_path / "a.mp4", [photo.numpy() for photo in dense_views.photos])
    with pytest.raises(KeyboardInterrupt):
        load_views(tmp_path / "a.mp4", progress=cancel_when_solver_starts)
    assert not any((tmp_path / "cache").iterdir())


def test_trimmed_clip_numbers_frames_from_zero(dense_views, tmp_path):
    write_video(tmp_path / "a.mp4", [photo.numpy() for photo in dense_views.photos] * 5)
    assert list(decode_test_frames(tmp_path / "a.mp4", start=2, duration=1.5)) == list(range(15))


_EARLY_STOP_SCRIPT = """
import sys, av, pathlib
from splatent_core.media import video
av.logging.set_level(av.logging.ERROR)
for _ in range(100):
    list(video.iter_frames(video.Clip(pathlib.Path(sys.argv[1]), "", 0, 0.25), lambda *_: None))
"""


@pytest.mark.slow
def test_stopping_early_does_not_deadlock_the_decoder(dense_views, tmp_path):
    """Once any library has switched av's logging on, as torchvision does, the decoder's threads need the GIL."""
    write_video(tmp_path / "a.mp4", [photo.numpy() for photo in dense_views.photos] * 3)
    subprocess.run([sys.executable, "-c", _EARLY_STOP_SCRIPT, tmp_path / "a.mp4"], check=True, timeout=120)


@pytest.mark.parametrize("clockwise", [0, 90, 180, 270])
def test_rotation_tags_are_applied(views, tmp_path, clockwise):
    write_video(tmp_path / "a.mp4", [np.rot90(views.photos[0].numpy(), clockwise // 90).copy()], clockwise)
    (frame,) = decode_test_frames(tmp_path / "a.mp4").values()
    assert compute_psnr(to_float(frame), to_float(views.photos[0])) > 28


@pytest.mark.parametrize(("curve", "transfer"), [(encode_hlg, 18), (encode_pq, 16)])
@pytest.mark.parametrize("colour", [(118, 118, 118), (190, 70, 50), (60, 150, 190)])
def test_ten_bit_hdr_keeps_its_colours(tmp_path, curve, transfer, colour):
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
    red, _, blue = signal = curve(203 * to_bt2020 @ ((np.array(colour) / 255 + 0.055) / 1.055) ** 2.4)
    luma = signal @ [0.2627, 0.678, 0.0593]
    frame = av.VideoFrame(64, 64, "yuv420p10le")
    levels = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
    for plane, level in zip(frame.planes, levels, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(level), np.uint16))
    write_video(tmp_path / "a.mov", [frame], color_trc=transfer, color_primaries=9, colorspace=9, color_range=1)
    (actual,) = decode_test_frames(tmp_path / "a.mov").values()
    assert (actual[32, 32] - torch.tensor(colour)).abs().max() <= 3


def test_truncated_videos_and_playlists_are_rejected(views, tmp_path):
    write_video(tmp_path / "a.mp4", [photo.numpy() for photo in views.photos])
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "a.mp4").read_bytes()[:9_000])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    for name in ("cut.mp4", "list.mp4"):
        with pytest.raises(SplatentError, match=f"{name} cannot be read as a video"):
            load_views(tmp_path / name)


@pytest.fixture(scope="module")
def geometry(views):
    """Mimics Depth Anything 3's output, whose intrinsics refer to a different image size."""
    depths = [trace_depth(camera) for camera in views.cameras]
    K = views.cameras.K.clone()
    K[:, :2] *= 504 / 160
    return {
        "mode": "multiview",
        "image": torch.stack(views.photos) / 255,
        "depth": torch.stack(depths),
        "confidence": torch.ones(len(views), 104, 160),
        "extrinsics": views.cameras.world_to_camera[None, :, :3].float(),
        "intrinsics": K[None].float(),
    }


@pytest.mark.slow
def test_depth_maps_give_a_feed_forward_scene(geometry, views, held_out_views, backend):
    actual = create_views_from_depth_maps(geometry, 960)
    assert torch.allclose(actual.cameras.K, views.cameras.K, atol=1.5)
    refined = ReferenceRefiner(Splatter(fit(actual, backend, "feed-forward"), backend)).frames(held_out_views.cameras)
    pairs = zip(refined, held_out_views.photos, strict=True)
    assert min(compute_psnr(frame.image.cpu(), to_float(photo)) for frame, photo in pairs) > 21
    with pytest.raises(SplatentError, match="needs depth maps"):
        fit(views, backend, "feed-forward")
    with pytest.raises(SplatentError, match="multiview mode"):
        create_views_from_depth_maps(geometry | {"mode": "mono"}, 960)


@pytest.mark.slow
def test_holdout_removes_the_points_of_test_views(geometry, backend):
    actual = create_views_from_depth_maps(geometry, 960)
    inputs, _ = split_views(actual, "every", 3)
    assert torch.equal(inputs.points, actual.points[actual.point_view_indices % 3 > 0])
    assert len(fit(inputs, backend, "feed-forward").gaussians) > 20_000

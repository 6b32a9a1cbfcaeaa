"""Commands preserve earlier outputs, and a rerun after a killed process succeeds and removes its temporary files."""

import errno
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from splatent_core.cli import commands, main
from splatent_core.errors import SplatentError
from splatent_core.formats.outputs.manifest import WritePolicy, claim_outputs
from splatent_core.formats.scene_file import load_scene, save_scene
from splatent_core.formats.source import load_views
from splatent_core.system.files import write_atomically

ROOT = Path(__file__).parents[2]
FIRST_SCENE, SECOND_SCENE = (ROOT / f"tests/data/scene_v{version}.safetensors" for version in (1, 2))
WRITER_SCRIPT = """
import sys
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from splatent_core.formats.outputs.manifest import WritePolicy, claim_outputs
from splatent_core.system.cache import create_scratch_directory
from splatent_core.system.files import write_atomically

directory = Path(sys.argv[3])
paths = [directory / f"{index:05d}.png" for index in range(3)]
with claim_outputs(paths, WritePolicy.from_source(Path(sys.argv[2]), False)):
    for path in paths[:2]:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("frame")
    with (
        write_atomically(paths[2]) as temporary_path,
        write_atomically(directory / "scene") as other_path,
        create_scratch_directory(directory),
    ):
        temporary_path.write_text("half")
        other_path.write_text("half")
        print("ready", flush=True)
        sys.stdin.read()
"""


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def run_render(scene_path, directory, frame_count, *flags):
    motion = ["--motion", "dolly", "--frames", frame_count, "--vae", "none", "--refine", "none"]
    return run_command("render", scene_path, "--out", directory, *motion, *flags)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@contextmanager
def run_writer(directory):
    """Run a process that pauses while writing frames of FIRST_SCENE, and kill it when the block exits."""
    command = [sys.executable, "-c", WRITER_SCRIPT, ROOT, FIRST_SCENE, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield
        finally:
            process.kill()


def test_render_replaces_another_scenes_frames_only_with_overwrite(tmp_path, capsys):
    assert run_render(FIRST_SCENE, tmp_path, 3) == 0
    before = read_files(tmp_path)
    assert run_render(SECOND_SCENE, tmp_path, 2) == 2 and "another source" in capsys.readouterr().err
    assert read_files(tmp_path) == before
    assert run_render(SECOND_SCENE, tmp_path, 2, "--overwrite") == 0
    assert sorted(read_files(tmp_path)) == [".splatent", "00000.png", "00001.png", "dolly.mp4"]
    assert run_render(SECOND_SCENE, tmp_path, 2) == 0


def test_another_sources_files_are_never_stale(tmp_path):
    for name in ("first", "second"):
        with (
            claim_outputs([tmp_path / name], WritePolicy(name), lambda _: True),
            write_atomically(tmp_path / name) as temporary_path,
        ):
            temporary_path.write_text(name)
    assert sorted(read_files(tmp_path)) == [".splatent", "first", "second"]


def test_export_distinguishes_scenes_at_one_path(tmp_path):
    for stored_path, expected_status in ((FIRST_SCENE, 0), (SECOND_SCENE, 2)):
        shutil.copy(stored_path, tmp_path / "scene")
        assert run_command("export", tmp_path / "scene", "--out", tmp_path / "a.ply") == expected_status


def test_fit_replaces_only_the_unedited_scene_of_its_source(colmap_project, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "_encode_and_fit", lambda *_: load_scene(FIRST_SCENE))
    other_project, scene_path = shutil.copytree(colmap_project, tmp_path / "other"), tmp_path / "scene"

    def run_fit(source, *flags):
        return run_command("fit", source, "--out", scene_path, "--vae", "none", *flags)

    assert [
        run_fit(colmap_project),
        run_fit(colmap_project),
        run_fit(other_project),
        run_fit(other_project, "--overwrite"),
    ] == [0, 0, 2, 0]
    save_scene(load_scene(SECOND_SCENE), scene_path)
    assert run_fit(other_project) == 2 and load_scene(scene_path).views.timeline


def test_a_running_writer_blocks_only_its_own_files_and_a_killed_one_none(tmp_path, capsys):
    with run_writer(tmp_path):
        assert run_render(FIRST_SCENE, tmp_path, 2, "--overwrite") == 2
        assert "Another command is writing" in capsys.readouterr().err
        assert run_command("export", FIRST_SCENE, "--out", tmp_path / "a.ply") == 0
        assert len(list(tmp_path.glob(".splatent-*/"))) == 3
    assert run_render(FIRST_SCENE, tmp_path, 2) == 0
    assert sorted(read_files(tmp_path)) == [".splatent", "00000.png", "00001.png", "a.ply", "dolly.mp4"]


def test_a_frame_edited_after_a_kill_is_kept(tmp_path):
    with run_writer(tmp_path):
        pass
    (tmp_path / "00001.png").write_text("retouched")
    assert run_render(FIRST_SCENE, tmp_path, 2) == 2 and (tmp_path / "00001.png").read_text() == "retouched"


def test_a_failed_command_leaves_no_directory(tmp_path):
    with pytest.raises(SplatentError), claim_outputs([tmp_path / "new/a.png"], WritePolicy("source")):
        raise SplatentError
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_not_reported_as_an_invalid_zip(colmap_project, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "capture", "zip", colmap_project)

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", raise_disk_full)
    with pytest.raises(SplatentError, match="^The disk that holds the cache .* is full"):
        load_views(Path(archive))
    assert not list((tmp_path / "cache").iterdir())

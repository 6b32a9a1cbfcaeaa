"""Runs the example in docs/library.md as written."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from support.helpers import QUICK_CONFIG, BlockVae, compute_rotation_errors, write_video

from splatent_core.fit.presets import PRESETS
from splatent_core.hub import DEFAULT_VAE

LIBRARY_PAGE = Path(__file__).parents[2] / "docs/library.md"


@pytest.mark.slow
def test_library_example_renders_an_orbit_from_a_video(dense_views, tmp_path, monkeypatch, capsys):
    """Only the VAE download and the length of the fit are replaced."""
    requested_vaes = []

    def load_block_vae(name, device):
        requested_vaes.append(name)
        return BlockVae()

    monkeypatch.setattr("splatent_core.hub.vae.DiffusersVae", load_block_vae)
    monkeypatch.setitem(PRESETS, "fast", replace(QUICK_CONFIG, steps=50))
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "walk.mp4", [photo.numpy() for photo in dense_views.photos])
    example = re.search(r"```python\n(.*?)```", LIBRARY_PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]

    namespace = {}
    exec(compile(example, str(LIBRARY_PAGE), "exec"), namespace)

    scene, frame = namespace["scene"], namespace["frame"]
    width, height = dense_views.cameras.size
    expected_line = f"torch.Size([4, {height // 8}, {width // 8}]) torch.Size([3, {height}, {width}])"
    assert capsys.readouterr().out.splitlines() == [expected_line] * 4
    assert requested_vaes == [DEFAULT_VAE]
    assert compute_rotation_errors(scene.views.cameras, dense_views.cameras).max() < 1
    assert frame.latent.isfinite().all() and frame.latent.std() > 0.1
    assert frame.image.min() >= 0 and frame.image.max() <= 1 and frame.image.std() > 0.05

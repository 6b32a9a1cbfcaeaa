import shutil
from pathlib import Path

import pytest
import torch
from support.comfy_server import open_browser_page, start_server
from support.helpers import QUICK_CONFIG, BlockVae, create_random_unet, write_test_models, write_video

from splatent_core.demo import create_demo_cameras, render_demo_views, render_views
from splatent_core.fit.fitting import fit
from splatent_core.formats.captures.colmap import write_colmap
from splatent_core.media.photos import write_photo
from splatent_core.raster.backends import choose_backend
from splatent_core.splat import Splatter

MAX_SIDE = 160
FIXTURE_MARKERS = {"comfyui": "server", "download": "server", "browser": "page"}
"""The fixture that implies each marker."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark tests by the fixtures that they use, and skip `gpu` tests on a machine without one.

    With `--dist loadgroup`, one process runs all tests that need the ComfyUI server. The rest are grouped by package.
    """
    for item in items:
        for marker, fixture in FIXTURE_MARKERS.items():
            if fixture in item.fixturenames:
                item.add_marker(marker)
        item.add_marker(pytest.mark.xdist_group("server" if "server" in item.fixturenames else item.path.parent.name))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATENT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def dense_views():
    """Closely spaced views, with enough detail to estimate cameras from."""
    return render_views(create_demo_cameras(60, 480)[range(8)])


@pytest.fixture(scope="session")
def backend():
    return choose_backend()


@pytest.fixture(scope="session")
def views():
    return render_demo_views(MAX_SIDE)


@pytest.fixture(scope="session")
def held_out_views():
    """Views halfway between the input views."""
    return render_views(create_demo_cameras(max_side=MAX_SIDE, phase=0.5)[[2, 11, 23]], MAX_SIDE)


@pytest.fixture(scope="session")
def scene(views, backend):
    return fit(views.encode_latents(BlockVae()), backend, QUICK_CONFIG)


@pytest.fixture(scope="session")
def splatter(scene, backend):
    return Splatter(scene, backend)


@pytest.fixture
def colmap_project(views, tmp_path):
    """A COLMAP text project of four views."""
    write_colmap(views.select_views(range(4)), tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    """A directory in SD-Turbo's layout, with a small random UNet and text encoder."""
    from transformers import CLIPTextConfig, CLIPTextModel

    directory = tmp_path_factory.mktemp("base")
    create_random_unet().save_pretrained(directory / "unet")
    config = CLIPTextConfig(hidden_size=1024, intermediate_size=8, num_hidden_layers=1, num_attention_heads=16)
    CLIPTextModel(config).half().save_pretrained(directory / "text_encoder")
    return directory


@pytest.fixture(scope="session")
def server(tmp_path_factory, views, dense_views):
    base, scenes = tmp_path_factory.mktemp("comfyui"), tmp_path_factory.mktemp("scenes")
    write_colmap(views.select_views(range(4)), scenes / "four views")
    write_test_models(base / "models")
    shutil.copytree(Path(__file__).parent / "probe_pack", base / "custom_nodes/probe_pack")
    with start_server(base, scenes) as comfy_server:
        comfy_server.run_node("ProbeShortenPresets")
        comfy_server.run_node("ProbeWriteSd15")
        comfy_server.run_node("ProbeWriteDepthModel")
        comfy_server.run_node("ProbeWriteWan")
        write_photo(dense_views.photos[0], base / "input/my_photo.png")
        for index in range(3):
            write_photo(dense_views.photos[index], base / f"input/my_photos/{index}.png")
        write_video(base / "input/my_video.mp4", [photo.numpy() for photo in dense_views.photos])
        yield comfy_server


@pytest.fixture(scope="module")
def page(server):
    with open_browser_page(server) as browser:
        yield browser

import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from support.helpers import (
    CPU,
    BlockVae,
    compute_paper_step,
    create_random_unet,
    find_nearest_latents,
    save_paper_checkpoint,
)
from support.rendering import ScalingDenoiser

from splatent_core.errors import SplatentError
from splatent_core.hub.unet import DiffusersDenoiser, load_unet
from splatent_core.refine.calibration import calibrate_gain
from splatent_core.refine.grid import choose_references, get_reference_tiles, refine_latents
from splatent_core.refine.weights import read_refiner, write_refiner

PROMPT = torch.randn(1, 77, 1024, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def unet():
    return create_random_unet()


@pytest.mark.slow
@pytest.mark.parametrize("reference_count", [0, 1, 3, 5])
def test_each_layout_matches_the_papers_formula(unet, scene, held_out_views, reference_count, tmp_path):
    write_refiner(unet.state_dict(), PROMPT, tmp_path / "refiner.safetensors")
    denoiser = DiffusersDenoiser.from_checkpoint(tmp_path / "refiner.safetensors", "no base is needed", CPU)
    cameras = held_out_views.cameras[[0, 2]]
    latents = 5 * torch.randn(2, 4, 13, 20, generator=torch.Generator().manual_seed(0))
    refined = refine_latents(denoiser, latents, scene, cameras, reference_count)
    for actual, latent, camera in zip(refined, latents, cameras, strict=True):
        assert torch.allclose(
            actual,
            compute_paper_step(unet, PROMPT, latent, find_nearest_latents(scene, camera, reference_count)),
            atol=1e-3,
        )


@pytest.mark.parametrize("factor", [0.6, 1.0, 1.9, 3.0])
def test_calibration_inverts_a_known_gain(splatter, factor):
    assert 1 / calibrate_gain(ScalingDenoiser(factor), splatter, 3) == pytest.approx(factor, rel=0.04)


def test_calibration_excludes_each_view_from_its_references(scene, splatter):
    denoiser = ScalingDenoiser(1.0)
    calibrate_gain(denoiser, splatter, 1)
    assert not any(torch.equal(grid[:, 13:], scene.encoding.latents[0]) for grid in denoiser.grids[::3])
    assert choose_references(scene, scene.views.cameras[0], 1) == [0]


def test_the_gain_scales_the_render_and_not_its_references(scene, splatter, held_out_views):
    denoiser, latents = ScalingDenoiser(1.0), splatter.render_latents(held_out_views.cameras)
    assert torch.equal(refine_latents(denoiser, latents, scene, held_out_views.cameras, 1, gain=0.5), 0.5 * latents)
    assert torch.equal(denoiser.grids[0][:, 13:], find_nearest_latents(scene, held_out_views.cameras[0], 1)[0])


def test_references_of_another_shape_are_not_stretched(scene):
    (tile,) = get_reference_tiles(scene, [0], torch.empty(4, 20, 10))
    assert torch.equal(tile[:, 3:16], scene.encoding.latents[0][:, :, 5:15]) and not tile[:, :3].any()


@pytest.mark.parametrize(
    ("shape", "reference_count", "message"),
    [
        ((3, 16, 13, 20), 3, "16 channels"),
        ((2, 4, 13, 20), 3, "2 frames, but there are 3 cameras"),
        ((3, 4, 8, 8), 3, "64×64 px images, but the cameras are 160×104"),
        ((3, 4, 13, 20), 2, "0, 1, 3 or 5"),
    ],
)
def test_invalid_latent_shape_or_reference_count_is_rejected(scene, held_out_views, shape, reference_count, message):
    with pytest.raises(SplatentError, match=message):
        refine_latents(ScalingDenoiser(1), torch.zeros(shape), scene, held_out_views.cameras, reference_count)


def test_scene_of_another_latent_space_is_rejected(scene, held_out_views):
    flux_scene = replace(scene, views=scene.views.encode_latents(BlockVae(16)))
    with pytest.raises(SplatentError, match="scene's latents have 16 channels"):
        refine_latents(ScalingDenoiser(1), torch.zeros(3, 4, 13, 20), flux_scene, held_out_views.cameras)


def test_paper_checkpoint_loads(unet, tmp_path):
    save_paper_checkpoint(unet, tmp_path / "ckpt.pkl")
    loaded = load_unet(read_refiner(tmp_path / "ckpt.pkl"), CPU, torch.float32).state_dict()
    assert all(torch.equal(loaded[name], value) for name, value in unet.state_dict().items())


@pytest.mark.parametrize("name", ["ckpt.pkl", "refiner.safetensors"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.9999])
def test_truncated_checkpoint_is_rejected(unet, tmp_path, name, kept_fraction):
    save_paper_checkpoint(unet, tmp_path / "ckpt.pkl")
    write_refiner(unet.state_dict(), PROMPT, tmp_path / "refiner.safetensors")
    os.truncate(tmp_path / name, int(kept_fraction * (tmp_path / name).stat().st_size))
    with pytest.raises(SplatentError, match=f"{name} is truncated"):
        read_refiner(tmp_path / name)


def test_pickle_with_code_is_rejected_without_execution(tmp_path):
    class SideEffectOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict_unet": {}, "optimizer": SideEffectOnUnpickle()}, tmp_path / "ckpt.pkl")
    with pytest.raises(SplatentError, match="references code"):
        read_refiner(tmp_path / "ckpt.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"add_embedding.linear_1.weight": torch.zeros(2, 2)}, "SDXL"),
        ({"conv_in.weight": torch.zeros(64, 16, 3, 3)}, "not of SD-Turbo's"),
        ({"conv_out.bias": None}, "1 missing, such as conv_out.bias"),
        ({"spare.weight": torch.zeros(1)}, "1 extra, such as spare.weight"),
        ({"conv_out.bias": torch.zeros(5)}, "1 wrongly shaped"),
    ],
)
def test_incompatible_weights_are_rejected(unet, tmp_path, change, message):
    tensors = {name: value for name, value in (unet.state_dict() | change).items() if value is not None}
    save_file(tensors, tmp_path / "other.safetensors")
    with pytest.raises(SplatentError, match=message):
        load_unet(read_refiner(tmp_path / "other.safetensors"), CPU, torch.float32)


def test_format_1_refiner_loads_and_newer_format_is_rejected(unet, tmp_path):
    """A UNet is too large to store as test data, so the test writes the format's keys explicitly."""
    path = tmp_path / "refiner.safetensors"
    save_file(unet.state_dict() | {"splatent.prompt": PROMPT}, path, {"format": "splatent-refiner", "version": "1"})
    weights = read_refiner(path)
    assert torch.equal(weights.prompt, PROMPT) and weights.tensors.keys() == unet.state_dict().keys()
    save_file(unet.state_dict(), path.with_stem("new"), {"format": "splatent-refiner", "version": "2"})
    with pytest.raises(SplatentError, match="Update Splatent"):
        read_refiner(path.with_stem("new"))

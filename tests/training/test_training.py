import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from diffusers import AutoencoderKL
from safetensors.torch import load_file
from support.helpers import CPU, QUICK_CONFIG, create_random_unet

from splatent_core.errors import SplatentError
from splatent_core.fit.presets import PRESETS
from splatent_core.formats.captures.colmap import write_colmap
from splatent_core.hub.unet import DiffusersDenoiser
from splatent_core.training.loop import train_refiner
from splatent_core.training.pairs import PairDataset
from splatent_core.training.settings import PairSettings, RunConfig, TrainSettings

# The `run` fixture trains with the LPIPS loss, which downloads VGG.
pytestmark = [pytest.mark.slow, pytest.mark.download]


@pytest.fixture(scope="module")
def run(tmp_path_factory, views):
    """Two steps from scratch, with a small random VAE. Its pairs are cached for the other tests."""
    directory = tmp_path_factory.mktemp("training")
    write_colmap(views.select_views(range(8)), directory / "first")
    write_colmap(views.select_views(range(15, 19)), directory / "second")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=4, **blocks).save_pretrained(directory / "vae")
    pairs = PairSettings(input_count=5, preset="fast", max_side=64, vae=str(directory / "vae"))
    settings = TrainSettings(from_scratch=(64,), learning_rate=1e-3)
    run = RunConfig(
        (directory / "first",), directory / "out", 2, pairs, settings, (directory / "second",), directory / "pairs", 2
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PRESETS, "fast", replace(QUICK_CONFIG, steps=10))
        train_refiner(run, on_cpu=True)
    return run


def load_weights(run):
    return load_file(run.output_directory / "refiner.safetensors")


def test_run_writes_refiner_and_validation_images(run):
    report = json.loads((run.output_directory / "validation/0000002.json").read_text())
    assert report["refined"] != report["unrefined"] and (run.output_directory / "validation/0000002.png").is_file()
    denoiser = DiffusersDenoiser.from_checkpoint(run.output_directory / "refiner.safetensors", "no base is needed", CPU)
    assert denoiser(torch.zeros(1, 4, 10, 16)).abs().sum() > 0


def test_no_target_is_among_its_references(run):
    pairs = PairDataset(list(run.cache_directory.glob("first-*")))
    assert len(pairs) == 3
    assert not any(torch.equal(pairs[i].latent, tile) for i in range(3) for j in range(3) for tile in pairs[j].tiles)


def test_loss_decreases(run, tmp_path):
    settings = replace(run.training, lpips_weight=0, rgb_weight=0, learning_rate=1e-4)
    train_refiner(
        replace(
            run, output_directory=tmp_path, steps=36, checkpoint_interval=12, training=settings, validation_scenes=()
        ),
        on_cpu=True,
    )
    first, _, last = (json.loads(path.read_text())["loss"] for path in sorted(tmp_path.glob("validation/*.json")))
    assert last < 0.7 * first


def test_interrupted_run_resumes_exactly(run, tmp_path):
    def cancel_at_step_4(done, total, preview=None):
        if done == 4:
            raise KeyboardInterrupt

    uninterrupted, interrupted = (
        replace(run, output_directory=tmp_path / name, steps=5, validation_scenes=()) for name in ("a", "b")
    )
    train_refiner(uninterrupted, on_cpu=True)
    with pytest.raises(KeyboardInterrupt):
        train_refiner(interrupted, on_cpu=True, progress=cancel_at_step_4)
    assert not torch.equal(load_weights(uninterrupted)["conv_out.weight"], load_weights(interrupted)["conv_out.weight"])
    train_refiner(interrupted, on_cpu=True)
    torch.testing.assert_close(load_weights(interrupted), load_weights(uninterrupted), rtol=0, atol=0)
    with pytest.raises(SplatentError, match="different references"):
        train_refiner(replace(interrupted, training=replace(run.training, reference_count=0)), on_cpu=True)


def test_a_lora_changes_only_its_layers(run, base_model, tmp_path):
    settings = TrainSettings(base=str(base_model), lora_rank=2, learning_rate=1e-3)
    lora = replace(run, output_directory=tmp_path, training=settings, gradient_checkpointing=True, validation_scenes=())
    train_refiner(lora, on_cpu=True)
    tuned = load_weights(lora)
    changed = {name for name, value in create_random_unet().state_dict().items() if not torch.equal(value, tuned[name])}
    assert len(changed) == len(load_file(tmp_path / "lora.safetensors")) // 2 > 20
    assert "conv_in.weight" not in changed


@pytest.mark.skipif(os.name == "nt", reason="torch's launcher needs libuv, which its Windows wheels lack")
def test_two_processes_combine_gradients(run, tmp_path):
    launch = [sys.executable, "-I", "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    flags = f"--out {tmp_path} --cache {run.cache_directory} --vae {run.pairs.vae} --steps 1 --inputs 5 --preset fast"
    flags += " --max-side 64 --from-scratch 64 --learning-rate 1e-3 --device cpu"
    command = [*launch, "-m", "splatent_core", "train", *run.scenes, *flags.split()]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"})
    distributed = replace(run, output_directory=tmp_path)
    # Adam's first step is the learning rate times the gradient's sign, which reveals whether gradients were averaged.
    single_process = replace(run, output_directory=tmp_path / "single", steps=1, validation_scenes=())
    train_refiner(single_process, on_cpu=True)
    signs = [load_weights(config)["conv_out.weight"].sign() for config in (distributed, single_process)]
    agreement = (signs[0] == signs[1]).float().mean()
    assert 0.5 < agreement < 0.97
    with pytest.raises(SplatentError, match="different number of processes"):
        train_refiner(distributed, on_cpu=True)


def test_training_scene_is_rejected_for_validation(run):
    with pytest.raises(SplatentError, match="both training and validation"):
        train_refiner(replace(run, validation_scenes=run.scenes), on_cpu=True)

"""Time and memory of Grid Refine, with random weights of SD-Turbo's size in the authors' file format."""

import tempfile
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from timing import HEADING, StageTimer

from splatent_core.hub.unet import PROMPT_TOKENS, DiffusersDenoiser, create_unet
from splatent_core.raster.backends import choose_device
from splatent_core.refine.grid import TIMESTEP
from splatent_core.refine.weights import UnetShape

SD_TURBO = UnetShape((320, 640, 1280, 1280), (True, True, True, False), 2)


def write_models(directory: Path, grid: torch.Tensor) -> None:
    from transformers import CLIPTextConfig, CLIPTextModel

    weights = create_unet(SD_TURBO).state_dict()
    moments = {name: {"exp_avg": value.clone(), "exp_avg_sq": value.clone()} for name, value in weights.items()}
    torch.save({"state_dict_unet": weights, "optimizer": {"state": moments}}, directory / "refiner.pkl")
    config = CLIPTextConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=23, num_attention_heads=16)
    CLIPTextModel(config).save_pretrained(directory / "text_encoder")
    size = sum(value.nbytes for value in weights.values()) / 2**30
    print(f"The UNet is {size:.1f} GB, in a file of {(directory / 'refiner.pkl').stat().st_size / 2**30:.1f} GB.\n")
    print(HEADING, flush=True)


def benchmark_library(directory: Path, grid: torch.Tensor) -> None:
    timer, device = StageTimer("library", f"{grid[0, 0].numel():,} tokens"), choose_device()
    denoiser = timer.time_call(
        "load", lambda: DiffusersDenoiser.from_checkpoint(directory / "refiner.pkl", str(directory), device)
    )
    for run in ("cold", "warm"):
        timer.time_call(f"refine, {run}", lambda: denoiser(grid))


@torch.no_grad()
def benchmark_baseline(directory: Path, grid: torch.Tensor) -> None:
    """diffusers in fp32, with the prompt encoded on each call."""
    from transformers import CLIPTextModel

    timer, device = StageTimer("baseline", f"{grid[0, 0].numel():,} tokens"), choose_device()
    unet = create_unet(SD_TURBO).to(device)
    encoder = CLIPTextModel.from_pretrained(directory / "text_encoder").to(device)
    tokens = torch.tensor([PROMPT_TOKENS], device=device)
    for run in ("cold", "warm"):
        timer.time_call(f"refine, {run}", lambda: unet(grid.to(device), TIMESTEP, encoder(tokens).last_hidden_state))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(960, 536), help="of a frame, with 3 references")
    width, height = parser.parse_args().size
    with tempfile.TemporaryDirectory() as temporary_directory:
        for job in (write_models, benchmark_library, benchmark_baseline):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(job, Path(temporary_directory), torch.randn(1, 4, height // 4, width // 4)).result()

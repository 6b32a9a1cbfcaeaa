"""A training run, on one device or on many under `accelerate launch`."""

import json
import logging
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import SplatentError, wrap_load_errors
from ..formats.outputs.manifest import require_writable_outputs
from ..formats.source import load_cameras
from ..hub.unet import estimate_clean_latents
from ..hub.vae import DiffusersVae
from ..measure.metrics import Scorer
from ..media.photos import write_photo
from ..progress import Progress, ignore_progress
from ..raster.backends import resolve_backend
from ..refine.grid import LATENT_SCALE
from ..system.files import write_atomically
from .checkpoint import list_checkpoints, restore_checkpoint, save_checkpoint
from .model import export_refiner, initialize_model
from .objective import compute_refiner_loss, validate_refiner
from .pairs import PairDataset, TrainingPair, get_pair_path, write_pairs
from .settings import RunConfig

log = logging.getLogger("splatent")


def train_refiner(
    config: RunConfig, on_cpu: bool = False, backend_name: str = "auto", progress: Progress = ignore_progress
) -> None:
    """Train on one pair per process per step. Resumes from the output directory's checkpoint, if there is one."""
    for source in (*config.scenes, *config.validation_scenes):
        load_cameras(source)
    if shared := {path.resolve() for path in config.scenes} & {path.resolve() for path in config.validation_scenes}:
        raise SplatentError(f"{min(shared)} is given for both training and validation.")
    settings, accelerator = config.training, _create_accelerator(config, on_cpu)
    device, is_main = accelerator.device, accelerator.is_main_process
    torch.manual_seed(config.pairs.seed % 2**64)
    unet, prompt = initialize_model(settings)
    unet, prompt = unet.to(device).train(), prompt.to(device)
    if config.gradient_checkpointing:
        unet.enable_gradient_checkpointing()
    vae, scorer = DiffusersVae(config.pairs.vae, device), Scorer(device)
    training_files, validation_files = _prepare_pair_files(config, accelerator, vae, backend_name)
    pairs, validation_pairs = PairDataset(training_files), PairDataset(validation_files)

    parameters = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(parameters, settings.learning_rate, weight_decay=0.01)
    checkpoint_settings = (
        settings.to_dict() | config.pairs.to_dict() | {"scenes": [path.name for path in training_files]}
    )
    checkpoint_settings["number of processes"] = accelerator.num_processes
    if not list_checkpoints(config.output_directory):  # A resumed run may overwrite its own outputs.
        require_writable_outputs(
            [
                config.output_directory / "refiner.safetensors",
                config.output_directory / "lora.safetensors",
                *config.output_directory.glob("validation/*"),
            ]
        )
    distributed_unet, distributed_optimiser = accelerator.prepare(unet, optimiser)
    completed_steps = restore_checkpoint(accelerator, config.output_directory, checkpoint_settings)
    if completed_steps and is_main:
        log.info("Resuming after step %d", completed_steps)

    def refine_pair(pair: TrainingPair, model: Any = unet) -> Tensor:
        height, width = pair.latent.shape[-2:]
        grid = LATENT_SCALE * pair.build_grid(settings.reference_count)[None].to(device)
        return estimate_clean_latents(model, grid, prompt)[..., :height, :width]

    losses = []
    for step in range(completed_steps + 1, config.steps + 1):
        pair = pairs.sample_pair((step - 1) * accelerator.num_processes + accelerator.process_index, config.pairs.seed)
        refined = refine_pair(pair, distributed_unet)
        with accelerator.autocast():
            loss = compute_refiner_loss(refined, pair, settings, vae, scorer)
        accelerator.backward(loss)
        if not accelerator.clip_grad_norm_(parameters, 1.0).isfinite():
            raise SplatentError(f"Training diverged at step {step}. Lower --learning-rate.")
        distributed_optimiser.step()
        distributed_optimiser.zero_grad()
        losses.append(loss.item())
        if is_main:
            progress(step, config.steps)
        if is_main and (step % config.checkpoint_interval == 0 or step == config.steps):
            report: dict[str, Any] = {"step": step, "loss": sum(losses) / len(losses)}
            losses.clear()
            save_checkpoint(accelerator, config.output_directory, step, checkpoint_settings)
            export_refiner(unet, prompt, config.output_directory)
            if len(validation_pairs):
                scores, sheet = validate_refiner(refine_pair, validation_pairs, vae, scorer)
                write_photo(sheet, config.output_directory / "validation" / f"{step:07d}.png")
                report |= scores
            with write_atomically(config.output_directory / "validation" / f"{step:07d}.json") as temporary_path:
                temporary_path.write_text(json.dumps(report))
            log.info("%s", json.dumps(report))
    # The previous run may have stopped between its last checkpoint and the export.
    if is_main and completed_steps >= config.steps:
        export_refiner(unet, prompt, config.output_directory)
    accelerator.wait_for_everyone()
    accelerator.end_training()


def _create_accelerator(config: RunConfig, on_cpu: bool) -> Any:
    with wrap_load_errors("accelerate (install the `train` extra)"):
        from accelerate import Accelerator, InitProcessGroupKwargs
    # Processes wait for each other while they fit their scenes, which can take hours.
    process_group_options = InitProcessGroupKwargs(backend=None, timeout=timedelta(days=2))
    precision = "bf16" if config.training.precision == "bf16" else "no"
    return Accelerator(cpu=on_cpu, mixed_precision=precision, kwargs_handlers=[process_group_options])


def _prepare_pair_files(
    config: RunConfig, accelerator: Any, vae: DiffusersVae, backend_name: str
) -> tuple[list[Path], list[Path]]:
    """Return the training and the validation pair files. The processes divide the missing files among themselves."""
    sources = (*config.scenes, *config.validation_scenes)
    files = [
        get_pair_path(source, config.pairs, config.cache_directory or config.output_directory / "pairs")
        for source in sources
    ]
    for index in range(accelerator.process_index, len(sources), accelerator.num_processes):
        if not files[index].exists():
            log.info("Generating pairs from %s", sources[index])
            write_pairs(
                sources[index], files[index], config.pairs, vae, resolve_backend(accelerator.device, backend_name)
            )
    accelerator.wait_for_everyone()
    if missing := [path for path in files if not path.exists()]:
        raise SplatentError(f"{missing[0]} is missing. All machines must share the scenes, --out and --cache.")
    return files[: len(config.scenes)], files[len(config.scenes) :]

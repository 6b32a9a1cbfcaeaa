"""Reading and writing refiner checkpoints: the paper's pickle or safetensors, both with diffusers' tensor names."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import SplatentError
from ..system.files import write_atomically

FORMAT = "splatent-refiner"
VERSION = 1
REFINER_SUFFIXES = (".safetensors", ".pkl", ".pt", ".pth", ".ckpt")
PROMPT_WIDTH = 1024
HEAD_WIDTH = 64
_PROMPT_KEY = "splatent.prompt"


@dataclass(frozen=True)
class UnetShape:
    """The architecture of a UNet of the SD-Turbo family, with any width and depth."""

    widths: tuple[int, ...]
    """The channel count of each resolution level."""
    attention: tuple[bool, ...]
    """Whether each level has attention blocks."""
    layers: int
    """The number of residual blocks in each down block."""


@dataclass(frozen=True, eq=False)
class RefinerWeights:
    path: Path
    tensors: dict[str, Tensor]
    """Memory-mapped from the file, so they occupy memory only when read."""
    shape: UnetShape
    prompt: Tensor | None
    """The (1, 77, 1024) text embedding used in training, or None if the file does not store it."""

    def require_tensors(self, expected: Mapping[str, torch.Size]) -> None:
        """Raise SplatentError unless the tensors have exactly the `expected` names and shapes."""
        common_names = expected.keys() & self.tensors.keys()
        mismatches = {
            "missing": expected.keys() - common_names,
            "extra": self.tensors.keys() - common_names,
            "wrongly shaped": {name for name in common_names if self.tensors[name].shape != expected[name]},
        }
        for mismatch, names in mismatches.items():
            if names:
                raise SplatentError(
                    f"{self.path} is not a whole refiner: {len(names)} {mismatch}, such as {min(names)}."
                )


def read_refiner(path: Path) -> RefinerWeights:
    if not path.is_file():
        raise SplatentError(f"There is no refiner file at {path}.")
    tensors = _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_pickle(path)
    prompt = tensors.pop(_PROMPT_KEY, None)
    return RefinerWeights(path, tensors, infer_unet_shape(tensors, str(path)), prompt)


def write_refiner(tensors: Mapping[str, Tensor], prompt: Tensor, path: Path) -> None:
    contents = {name: value.detach().cpu().contiguous() for name, value in {**tensors, _PROMPT_KEY: prompt}.items()}
    with write_atomically(path) as temporary_path:
        save_file(contents, temporary_path, {"format": FORMAT, "version": str(VERSION)})


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") == FORMAT and metadata.get("version") != str(VERSION):
                raise SplatentError(f"{path} has format version {metadata.get('version')}. Update Splatent to open it.")
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError) as error:
        raise SplatentError(f"{path} is truncated, or is not a safetensors file ({error}).") from error


def _read_pickle(path: Path) -> dict[str, Tensor]:
    if torch.__version__ < "2.6":  # A TorchVersion, so the comparison is numeric.
        raise SplatentError(f"{path} is a pickle, which torch before 2.6 cannot load without executing code in it.")
    if not zipfile.is_zipfile(path):
        raise SplatentError(f"{path} is truncated, or is not a PyTorch checkpoint. Download it again.")
    try:
        # With mmap, the optimizer state (two thirds of the paper's checkpoint) is never read.
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise SplatentError(
            f"{path} is rejected: its pickle references code, but a refiner has only tensors."
        ) from error
    except Exception as error:  # torch raises many exception types for a corrupt file.
        raise SplatentError(f"{path} is damaged, or is not a PyTorch checkpoint ({type(error).__name__}).") from error
    tensors = checkpoint.get("state_dict_unet") if isinstance(checkpoint, dict) else None
    if not isinstance(tensors, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in tensors.items()):
        raise SplatentError(f"{path} is not a refiner: it has no `state_dict_unet` of tensors.")
    return dict(tensors)


def infer_unet_shape(tensors: Mapping[str, Tensor], source: str) -> UnetShape:
    """Infer the architecture from tensor names and shapes. `source` names the file in error messages."""
    if any("add_embedding" in name or "label_emb" in name for name in tensors):
        raise SplatentError(f"{source} is an SDXL model, but a refiner is a UNet of SD-Turbo's (SD 2.1's) family.")

    def get_dimension(name: str, axis: int) -> int:
        return tensors[name].shape[axis] if name in tensors and tensors[name].ndim > axis else 0

    widths: list[int] = []
    while level_width := get_dimension(f"down_blocks.{len(widths)}.resnets.0.conv1.weight", 0):
        widths.append(level_width)
    layer_count = 0
    while get_dimension(f"down_blocks.0.resnets.{layer_count}.conv1.weight", 0):
        layer_count += 1
    if not widths:
        raise SplatentError(f"{source} is not a refiner: it has no down_blocks.0.resnets.0.conv1.weight.")
    # A missing tensor has dimension 0 here. `require_tensors` reports it by name later.
    prompt_width = get_dimension("mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight", 1)
    if (
        get_dimension("conv_in.weight", 1) not in (0, 4)
        or prompt_width not in (0, PROMPT_WIDTH)
        or any(level_width % HEAD_WIDTH or level_width % widths[0] for level_width in widths)
    ):
        raise SplatentError(f"{source} is a UNet, but not of SD-Turbo's (SD 2.1's) family, as a refiner must be.")
    attention = (
        any(name.startswith(f"down_blocks.{level}.attentions.") for name in tensors) for level in range(len(widths))
    )
    return UnetShape(tuple(widths), tuple(attention), layer_count)

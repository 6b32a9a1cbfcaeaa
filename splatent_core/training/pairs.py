"""Training pairs: the render of a held-out view, its reference latents, and its ground-truth latent."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import SplatentError
from ..fit.fitting import fit
from ..formats.source import compute_source_signature, load_views
from ..measure.holdout import split_views
from ..raster.reference.backend import Backend
from ..refine.grid import GRID_LAYOUTS, choose_references, get_reference_tiles, make_grid, validate_grid_inputs
from ..splat import Splatter
from ..system.files import write_atomically
from ..vae import Vae
from .settings import PairSettings

_TENSOR_KEYS = "tiles", "latent", "photo"
"""The stored key of each field of `TrainingPair`, in field order."""


@dataclass(frozen=True, eq=False)
class TrainingPair:
    tiles: Tensor
    """(6, 4, h, w), unscaled: the render, then its references, nearest first."""
    latent: Tensor
    """(4, h, w), unscaled: the encoded photo."""
    photo: Tensor
    """(H, W, 3) uint8"""

    def build_grid(self, reference_count: int) -> Tensor:
        return make_grid(list(self.tiles[: reference_count + 1]))


def get_pair_path(source: Path, settings: PairSettings, cache_directory: Path) -> Path:
    """The name hashes the source and the settings, and is the same on every machine that shares the cache."""
    source = source.resolve()
    # Checkpoints store these file names, so a change to the hashed text would prevent a run from resuming.
    values = ", ".join(f"{key}={value!r}" for key, value in settings.to_dict().items())
    digest = hashlib.sha256(f"{compute_source_signature(source)}PairSettings({values})".encode()).hexdigest()
    return cache_directory / f"{source.name}-{digest[:16]}.safetensors"


def write_pairs(source: Path, path: Path, settings: PairSettings, vae: Vae, backend: Backend) -> None:
    views = load_views(source, settings.max_side)
    if len(views) < 3:
        raise SplatentError(
            f"{source} has {len(views)} views, but training needs at least 3: two inputs and one target."
        )
    # A short capture keeps a quarter of its views as targets.
    inputs, targets = split_views(views.encode_latents(vae), "farthest", min(settings.input_count, len(views) * 3 // 4))
    scene = fit(inputs, backend, settings.preset, settings.seed)
    splatter = Splatter(scene, backend)
    tensors: dict[str, Tensor] = {}
    assert targets.encoding is not None
    for index, camera in enumerate(targets.cameras):
        render = splatter.render_latents(camera)
        validate_grid_inputs(render, scene, camera, max(GRID_LAYOUTS))
        references = get_reference_tiles(scene, choose_references(scene, camera, max(GRID_LAYOUTS)), render)
        pair = TrainingPair(
            torch.stack([render[0], *references]), targets.encoding.latents[index], targets.photos[index]
        )
        values = pair.tiles, pair.latent, pair.photo
        tensors |= {f"{index}.{key}": value.contiguous() for key, value in zip(_TENSOR_KEYS, values, strict=True)}
    with write_atomically(path) as temporary_path:
        save_file(tensors, temporary_path, {"count": str(len(targets))})


class PairDataset:
    """The pairs of several files, loaded on demand."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._entries: list[tuple[Path, int]] = []
        for path in files:
            with safe_open(path, "pt") as file:
                self._entries += [(path, index) for index in range(int(file.metadata()["count"]))]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, position: int) -> TrainingPair:
        path, index = self._entries[position]
        with safe_open(path, "pt") as file:
            return TrainingPair(*(file.get_tensor(f"{index}.{key}") for key in _TENSOR_KEYS))

    def sample_pair(self, sample_index: int, seed: int) -> TrainingPair:
        """Index a sequence that is reshuffled every epoch. It is stateless, so a resumed run gets the same order."""
        epoch, position = divmod(sample_index, len(self))
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed((seed * 1_000_003 + epoch) % 2**63))
        return self[int(order[position])]

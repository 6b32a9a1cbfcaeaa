"""Training configuration. The defaults are the paper's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..hub import DEFAULT_BASE, DEFAULT_VAE
from ..refine.grid import DEFAULT_REFERENCE_COUNT
from ..views import DEFAULT_MAX_SIDE


@dataclass(frozen=True)
class PairSettings:
    """Settings of the scene fits that generate training pairs."""

    input_count: int = 30
    preset: str = "paper"
    max_side: int = DEFAULT_MAX_SIDE
    vae: str = DEFAULT_VAE
    seed: int = 0

    def to_dict(self) -> dict[str, Any]:
        """The keys are stored in checkpoints and hashed, in this order, into the names of pair files."""
        return {
            "inputs": self.input_count,
            "preset": self.preset,
            "max_side": self.max_side,
            "vae": self.vae,
            "seed": self.seed,
        }


@dataclass(frozen=True)
class TrainSettings:
    """Model and optimisation settings. A run can resume only if they are unchanged."""

    reference_count: int = DEFAULT_REFERENCE_COUNT
    base: str = DEFAULT_BASE
    from_scratch: tuple[int, ...] = ()
    """Level widths of a new UNet to train instead of the base model's."""
    lora_rank: int = 0
    """0 tunes the whole UNet."""
    learning_rate: float = 2e-5
    lpips_weight: float = 2.0
    rgb_weight: float = 1.0
    precision: str = "bf16"

    def to_dict(self) -> dict[str, Any]:
        """The keys are stored in checkpoints."""
        return {
            "references": self.reference_count,
            "base": self.base,
            "from_scratch": self.from_scratch,
            "lora_rank": self.lora_rank,
            "learning_rate": self.learning_rate,
            "lpips_weight": self.lpips_weight,
            "rgb_weight": self.rgb_weight,
            "precision": self.precision,
        }


@dataclass(frozen=True)
class RunConfig:
    scenes: tuple[Path, ...]
    output_directory: Path
    steps: int
    pairs: PairSettings = PairSettings()
    training: TrainSettings = TrainSettings()
    validation_scenes: tuple[Path, ...] = ()
    cache_directory: Path | None = None
    checkpoint_interval: int = 1_000
    gradient_checkpointing: bool = False

"""Training checkpoints in accelerate's format.

Each is written under a temporary name and renamed when complete, so an interruption cannot corrupt it.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from ..errors import SplatentError, wrap_load_errors

_METADATA_FILE = "splatent.json"


def list_checkpoints(output_directory: Path) -> list[Path]:
    """Return the checkpoint directories, oldest first."""
    return sorted(file.parent for file in output_directory.glob(f"checkpoint-*/{_METADATA_FILE}"))


def save_checkpoint(accelerator: Any, output_directory: Path, step: int, settings: dict[str, Any]) -> None:
    older, temporary_directory = list_checkpoints(output_directory), output_directory / ".checkpoint"
    accelerator.save_state(str(temporary_directory))
    (temporary_directory / _METADATA_FILE).write_text(json.dumps({"step": step, "identity": settings}))
    temporary_directory.rename(output_directory / f"checkpoint-{step:09d}")
    for directory in older:
        shutil.rmtree(directory)


def restore_checkpoint(accelerator: Any, output_directory: Path, settings: dict[str, Any]) -> int:
    """Restore the latest checkpoint and return its step, or 0 if there is none. Raise if its `settings` differ."""
    if not (directories := list_checkpoints(output_directory)):
        return 0
    with wrap_load_errors(f"The checkpoint {directories[-1]}"):
        saved = json.loads((directories[-1] / _METADATA_FILE).read_bytes())
    changed = [name for name, value in json.loads(json.dumps(settings)).items() if saved["identity"].get(name) != value]
    if changed:
        raise SplatentError(
            f"{output_directory} contains a run with different {', '.join(changed)}. "
            "Restore those settings, or use a new --out."
        )
    with wrap_load_errors(f"The checkpoint {directories[-1]}"):
        accelerator.load_state(str(directories[-1]))
    return int(saved["step"])

"""Constants and indexing without host-to-device copies, each of which forces a GPU sync."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def get_constant(values: tuple[Any, ...], like: Tensor) -> Tensor:
    """Return `values` as a tensor with the dtype and device of `like`. It is cached: never modify it in place."""
    return _create_constant(values, like.dtype, like.device)


@lru_cache(256)
def _create_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def select_rows(rows: Tensor | Sequence[Tensor], indices: Sequence[int]) -> Tensor:
    """Return `rows[indices]` without an index tensor. For a single index, the result is a view."""
    return rows[indices[0]][None] if len(indices) == 1 else torch.stack([rows[index] for index in indices])

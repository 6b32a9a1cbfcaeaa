"""Arrays that a fit reuses between steps. A new allocation page-faults on first use, on a single core."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .jit import FloatArray

_GROWTH_FACTOR = 1.25


class BufferPool:
    """Scratch arrays by name. Requesting a name again reuses its memory, which invalidates the earlier array."""

    def __init__(self) -> None:
        self._memory: dict[str, FloatArray] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    def get_empty(self, name: str, *shape: int, dtype: type = np.float32) -> NDArray:
        word_count = math.prod(shape) * np.dtype(dtype).itemsize // 4
        if name not in self._memory or len(self._memory[name]) < word_count:
            # torch aligns allocations to a cache line, and numpy does not.
            self._memory[name] = torch.empty(round(word_count * _GROWTH_FACTOR)).numpy()
        return self._memory[name][:word_count].view(dtype).reshape(shape)

    def get_padded(self, name: str, *shape: int, inner_shape: tuple[int, ...]) -> FloatArray:
        """An array whose padding is zero, provided that the caller writes only to a region of `inner_shape`."""
        array = self.get_empty(name, *shape)
        if self._shapes.get(name) != shape + inner_shape:
            self._shapes[name] = shape + inner_shape
            array.fill(0)
        return array


def to_numpy(tensor: Tensor) -> NDArray:
    return tensor.detach().contiguous().numpy()

"""Adam for one tensor, with a learning rate per row.

torch.optim takes a second to import and has no per-row learning rates.
"""

import torch
from torch import Tensor

from ..raster.reference.adam import AdamState
from ..raster.reference.backend import Backend


class Adam:
    """All state is in device tensors, so a step captured in a CUDA graph can be replayed."""

    def __init__(self, values: Tensor, betas: tuple[float, float], eps: float, weight_decay: float = 0) -> None:
        """`values` is (D, N). The (D, 1) `learning_rates` start at 0, so the caller must set them."""
        self.values = values.clone(memory_format=torch.contiguous_format).requires_grad_()
        self.moments, self.learning_rates = values.new_zeros(2, *values.shape), values.new_zeros(len(values), 1)
        self._hyperparameters = betas, eps, weight_decay
        self._betas, self._beta_powers = values.new_tensor(betas), values.new_ones(2)

    @property
    def state_tensors(self) -> list[Tensor]:
        """The tensors that a step modifies in place."""
        return [self.values, self.moments, self._beta_powers]

    @torch.no_grad()
    def step(self, backend: Backend) -> None:
        gradient, self.values.grad = self.values.grad, None
        if gradient is not None:
            state = AdamState(
                self.moments, self.learning_rates, self._beta_powers.mul_(self._betas), *self._hyperparameters
            )
            backend.update_adam(self.values, gradient, state)

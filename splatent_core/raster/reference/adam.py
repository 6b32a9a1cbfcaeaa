"""The Adam update of a (D, N) parameter tensor, with one learning rate per row and decoupled weight decay."""

from typing import NamedTuple

from torch import Tensor


class AdamState(NamedTuple):
    moments: Tensor
    """(2, D, N): running means of the gradient and of its square."""
    learning_rates: Tensor
    """(D, 1)"""
    beta_powers: Tensor
    """(2,): each beta to the power of the step count."""
    betas: tuple[float, float]
    epsilon: float
    weight_decay: float


def decay_weights(values: Tensor, state: AdamState) -> None:
    if state.weight_decay:
        values.mul_(1 - state.weight_decay * state.learning_rates)


def compute_step_sizes(state: AdamState) -> Tensor:
    """(D, 1) learning rates multiplied by Adam's bias correction."""
    bias_correction1, bias_correction2 = 1 - state.beta_powers
    return state.learning_rates * (bias_correction2.sqrt() / bias_correction1)


def update_adam(values: Tensor, gradient: Tensor, state: AdamState) -> None:
    """Update `values` and `state.moments` in place."""
    first_moment, second_moment = state.moments
    decay_weights(values, state)
    first_moment.lerp_(gradient, 1 - state.betas[0])
    second_moment.mul_(state.betas[1]).addcmul_(gradient, gradient, value=1 - state.betas[1])
    values.addcdiv_(first_moment * compute_step_sizes(state), second_moment.sqrt().add_(state.epsilon), value=-1)

"""The Adam update as one fused Warp kernel."""

import warp as wp
from torch import Tensor

from ..reference.adam import AdamState
from .launch import create_module, launch_kernel

kernel = create_module("adam", fast_math=False)


@kernel
def update_values(
    values: wp.array2d[float],
    gradients: wp.array2d[float],
    moments: wp.array3d[float],
    learning_rates: wp.array2d[float],
    beta_powers: wp.array[float],
    betas: wp.vec2,
    epsilon: float,
    weight_decay: float,
) -> None:
    row, index = wp.tid()
    gradient, rate = float(gradients[row, index]), float(learning_rates[row, 0])
    first_moment = wp.lerp(gradient, moments[0, row, index], betas[0])
    second_moment = wp.lerp(gradient * gradient, moments[1, row, index], betas[1])
    moments[0, row, index] = first_moment
    moments[1, row, index] = second_moment
    step = wp.sqrt(1.0 - beta_powers[1]) / (1.0 - beta_powers[0]) * first_moment / (wp.sqrt(second_moment) + epsilon)
    values[row, index] = values[row, index] * (1.0 - weight_decay * rate) - rate * step


def update_adam(values: Tensor, gradient: Tensor, state: AdamState) -> None:
    constants = wp.vec2(*state.betas), state.epsilon, state.weight_decay
    launch_kernel(
        update_values,
        values.shape,
        values,
        gradient,
        state.moments,
        state.learning_rates,
        state.beta_powers,
        *constants,
    )

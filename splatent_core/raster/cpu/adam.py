"""The Adam update, fused into one kernel."""

from torch import Tensor

from ..reference.adam import AdamState, compute_step_sizes, decay_weights
from .buffers import to_numpy
from .jit import FloatArray, compile_kernel
from .simd.arithmetic import absolute, select_greater, sqrt
from .simd.memory import load_partial, store_partial
from .simd.vector import SIMD_WIDTH
from .tasks import TaskQueue, claim_tasks, get_band
from .threads import count_bands_per_image, launch_kernel

_MIN_MOMENT = 1e-36
"""Smaller moments are set to 0. Those of an invisible Gaussian would decay to denormals, which are slow."""
_MIN_PARALLEL_VALUE_COUNT = 20_000
"""A smaller update finishes before a second thread would start."""


def update_adam(values: Tensor, gradient: Tensor, state: AdamState) -> None:
    """Update (D, N) `values` and the (2, D, N) moments in `state` in place. Each row has its own learning rate."""
    decay_weights(values, state)
    arrays = values.detach().numpy(), to_numpy(gradient), state.moments.numpy(), to_numpy(compute_step_sizes(state))
    band_count = count_bands_per_image(len(values))
    launch_kernel(
        _update_rows,
        len(values) * band_count,
        *arrays,
        state.betas,
        state.epsilon,
        band_count,
        single_threaded=values.numel() < _MIN_PARALLEL_VALUE_COUNT,
    )


@compile_kernel
def _update_rows(
    queue: TaskQueue,
    values: FloatArray,
    gradient: FloatArray,
    moments: FloatArray,
    rates: FloatArray,
    betas: tuple[float, float],
    epsilon: float,
    band_count: int,
) -> None:
    count = values.shape[1]
    for task in claim_tasks(queue):
        row, (first, end) = get_band(task, band_count, count)
        rate = rates[row, 0]
        for start in range(first, end, SIMD_WIDTH):
            offset, remaining = row * count + start, end - start
            grad = load_partial(gradient, offset, remaining)
            mean = load_partial(moments, offset, remaining) * betas[0] + grad * (1 - betas[0])
            square = load_partial(moments, values.size + offset, remaining) * betas[1] + grad * grad * (1 - betas[1])
            store_partial(moments, offset, remaining, select_greater(absolute(mean), _MIN_MOMENT, mean, 0))
            store_partial(moments, values.size + offset, remaining, select_greater(square, _MIN_MOMENT, square, 0))
            updated = load_partial(values, offset, remaining) - mean * rate / (sqrt(square) + epsilon)
            store_partial(values, offset, remaining, updated)

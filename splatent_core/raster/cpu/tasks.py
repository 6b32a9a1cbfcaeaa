"""An atomic task counter, through which the threads that run one kernel divide its work."""

from typing import Any

from numba import types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from .jit import IndexRange, Int64Array, compile_inline

TaskQueue = Int64Array
"""Two integers: the index of the next task, and the task count."""
CHUNK_SIZE = 2048
"""Gaussians per task. A multiple of the SIMD width."""


class _TaskIteratorType(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("TaskIterator", types.int64)


@register_model(_TaskIteratorType)
class _TaskIteratorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, manager[types.CPointer(types.int64)].get_value_type())


@intrinsic
def claim_tasks(_: Any, queue: Any) -> Any:
    """Iterate over task indices, each claimed atomically by one thread, until `queue` is exhausted."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(queue)(context, builder, values[0]).data

    return _TaskIteratorType()(queue), generate_ir


@lower_builtin("iternext", _TaskIteratorType)
@iternext_impl(RefType.UNTRACKED)
def _claim_next_task(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    one = context.get_constant(types.int64, 1)
    task = builder.atomic_rmw("add", values[0], one, "monotonic")
    result.set_valid(builder.icmp_signed("<", task, builder.load(builder.gep(values[0], [one]))))
    result.yield_(task)


@compile_inline
def get_band(task: int, band_count: int, row_count: int) -> tuple[int, IndexRange]:
    """The image index and row range of `task`, where each image is split into `band_count` equal bands."""
    band = task % band_count
    return task // band_count, (row_count * band // band_count, row_count * (band + 1) // band_count)


def count_chunks(gaussian_count: int) -> int:
    return -(-gaussian_count // CHUNK_SIZE)


@compile_inline
def get_chunk_range(task: int, gaussian_count: int) -> IndexRange:
    return task * CHUNK_SIZE, min((task + 1) * CHUNK_SIZE, gaussian_count)

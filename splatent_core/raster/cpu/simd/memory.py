"""SIMD loads and stores on C-contiguous float32 arrays. Offsets are flat element indices."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .vector import (
    IR_FLOAT_VECTOR,
    IR_INT32,
    IR_INT_VECTOR,
    SIMD_FLOAT,
    SIMD_WIDTH,
    IntrinsicDefinition,
    emit_deinterleave,
    emit_shuffle,
)

_GATHER_LENGTH = 8
_PREFETCH_DISTANCE = 4
"""In vectors. Kernels stream more rows at once than the hardware prefetcher tracks, so each row is prefetched."""


def _get_address(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, pointee_type: Any = IR_FLOAT_VECTOR
) -> Any:
    if array_type.dtype != types.float32 or array_type.layout != "C":
        raise TypeError(f"SIMD access needs a C-contiguous float32 array, got {array_type}.")
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), pointee_type.as_pointer())


@intrinsic
def load(_: Any, array: Any, offset: Any) -> IntrinsicDefinition:
    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_get_address(context, builder, array, *values), align=4)

    return SIMD_FLOAT(array, types.intp), generate_ir


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> IntrinsicDefinition:
    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _get_address(context, builder, array, *values[:2]), align=4)

    return types.void(array, types.intp, vector), generate_ir


def _emit_prefetch(builder: Any, address: Any) -> None:
    address = builder.bitcast(address, ir.IntType(8).as_pointer())
    function_type = ir.FunctionType(ir.VoidType(), [address.type, IR_INT32, IR_INT32, IR_INT32])
    builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch"),
        [address, *map(IR_INT32, (0, 3, 1))],
    )


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> IntrinsicDefinition:
    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _emit_prefetch(builder, _get_address(context, builder, array, *values))

    return types.void(array, types.intp), generate_ir


def _prepare_partial_access(context: Any, builder: Any, array: Any, values: Any) -> tuple[Any, Any, Any]:
    """The address, a vector-sized stack buffer, and whether the access is partial and must use that buffer."""
    data, offset, remaining = values[:3]
    is_partial = builder.icmp_signed("<", remaining, remaining.type(SIMD_WIDTH))
    address = _get_address(context, builder, array, data, offset)
    _emit_prefetch(builder, builder.gep(address, [IR_INT32(_PREFETCH_DISTANCE)]))
    return address, cgutils.alloca_once(builder, IR_FLOAT_VECTOR), is_partial


@intrinsic
def load_partial(_: Any, array: Any, offset: Any, remaining: Any) -> IntrinsicDefinition:
    """Load at most `remaining` values, where `remaining` is at least 1. The other lanes are set to 1."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, stack_buffer, is_partial = _prepare_partial_access(context, builder, array, values)
        with cgutils.if_unlikely(builder, is_partial):
            builder.store(IR_FLOAT_VECTOR([1.0] * SIMD_WIDTH), stack_buffer, align=4)
            cgutils.raw_memcpy(builder, stack_buffer, address, values[2], 4)
        return builder.load(builder.select(is_partial, stack_buffer, address), align=4)

    return SIMD_FLOAT(array, types.intp, types.intp), generate_ir


@intrinsic
def store_partial(_: Any, array: Any, offset: Any, remaining: Any, vector: Any) -> IntrinsicDefinition:
    """Store at most `remaining` lanes."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, stack_buffer, is_partial = _prepare_partial_access(context, builder, array, values)
        builder.store(values[3], builder.select(is_partial, stack_buffer, address), align=4)
        with cgutils.if_unlikely(builder, is_partial):
            cgutils.raw_memcpy(builder, address, stack_buffer, values[2], 4)

    return types.void(array, types.intp, types.intp, SIMD_FLOAT), generate_ir


@intrinsic
def gather_8(_: Any, array: Any, offset: Any, rows: Any, row_stride: Any, columns: Any) -> IntrinsicDefinition:
    """For each lane, load 8 consecutive values from `offset + row * row_stride + column`. Returns 8 vectors.

    `rows` and `columns` are vectors of integer-valued floats. Vector i of the result holds each lane's value i.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, offset, rows, stride, columns = values
        stride = builder.insert_element(IR_INT_VECTOR(ir.Undefined), builder.trunc(stride, IR_INT32), IR_INT32(0))
        starts = builder.mul(
            builder.fptosi(rows, IR_INT_VECTOR), emit_shuffle(builder, stride, stride, [0] * SIMD_WIDTH)
        )
        starts, segments = builder.add(starts, builder.fptosi(columns, IR_INT_VECTOR)), []
        for lane in range(SIMD_WIDTH):
            start = builder.add(offset, builder.zext(builder.extract_element(starts, IR_INT32(lane)), offset.type))
            segment_type = ir.VectorType(ir.FloatType(), _GATHER_LENGTH)
            segments.append(builder.load(_get_address(context, builder, array, data, start, segment_type), align=4))
            if lane % 4 == 0:  # The next output row usually reads the next source row.
                _emit_prefetch(builder, _get_address(context, builder, array, data, builder.add(start, values[3])))
        vectors = [
            emit_shuffle(builder, segments[lane], segments[lane + 1], range(SIMD_WIDTH))
            for lane in range(0, SIMD_WIDTH, 2)
        ]
        for _ in range(_GATHER_LENGTH.bit_length() - 1):
            evens, odds = zip(
                *(emit_deinterleave(builder, *vectors[index : index + 2]) for index in range(0, _GATHER_LENGTH, 2)),
                strict=True,
            )
            vectors = [*evens, *odds]
        return context.make_tuple(builder, signature.return_type, vectors)

    return_type = types.UniTuple(SIMD_FLOAT, _GATHER_LENGTH)
    return return_type(array, types.intp, SIMD_FLOAT, types.intp, SIMD_FLOAT), generate_ir


@intrinsic
def to_pointer(_: Any, address: Any) -> IntrinsicDefinition:
    """Convert an integer address to the void pointer that `numba.carray` takes."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate_ir

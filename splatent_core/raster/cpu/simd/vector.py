"""The numba type of a SIMD vector, and LLVM IR builders for defining its intrinsics."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

SIMD_WIDTH = 16
LANE_INDICES = np.arange(SIMD_WIDTH, dtype=np.float32)
IR_INT32 = ir.IntType(32)
IR_FLOAT_VECTOR, IR_INT_VECTOR = ir.VectorType(ir.FloatType(), SIMD_WIDTH), ir.VectorType(IR_INT32, SIMD_WIDTH)

SimdFloat = Any
"""Annotation for a SIMD vector, which exists only in compiled code."""
IntrinsicDefinition = tuple[Any, Callable[..., Any]]
"""What a numba intrinsic returns: its signature and its code generator."""


class _SimdFloatType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="SimdFloat")


SIMD_FLOAT = _SimdFloatType()


@register_model(_SimdFloatType)
class _SimdFloatModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, IR_FLOAT_VECTOR)


def emit_shuffle(builder: Any, first: Any, second: Any, indices: Iterable[int]) -> Any:
    mask = list(indices)
    return builder.shuffle_vector(first, second, ir.VectorType(IR_INT32, len(mask))(mask))


def emit_deinterleave(builder: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """The even and the odd lanes of the concatenation of two vectors."""
    evens, odds = (emit_shuffle(builder, first, second, range(start, 2 * SIMD_WIDTH, 2)) for start in (0, 1))
    return evens, odds


def define_elementwise(return_type: Any, operands: tuple[Any, ...], emit: Callable[..., Any]) -> IntrinsicDefinition:
    """Define an intrinsic that broadcasts its scalar operands and then calls `emit(builder, *vectors)`."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def broadcast_operand(value: Any, numba_type: Any) -> Any:
            if numba_type == SIMD_FLOAT:
                return value
            scalar = context.cast(builder, value, numba_type, types.float32)
            first = builder.insert_element(IR_FLOAT_VECTOR(ir.Undefined), scalar, IR_INT32(0))
            return emit_shuffle(builder, first, first, [0] * SIMD_WIDTH)

        return emit(builder, *map(broadcast_operand, values, signature.args))

    return return_type(*operands), generate_ir

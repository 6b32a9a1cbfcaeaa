"""Arithmetic, comparisons and reductions on SIMD vectors, as numba intrinsics."""

import operator
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from .vector import (
    IR_FLOAT_VECTOR,
    IR_INT_VECTOR,
    LANE_INDICES,
    SIMD_FLOAT,
    SIMD_WIDTH,
    IntrinsicDefinition,
    define_elementwise,
    emit_deinterleave,
    emit_shuffle,
)

# Without flags of its own, an instruction gets numba's, which may reassociate the rounding in exp2 away.
_FMA_FLAGS = ("contract",)


def _make_constant(value: float) -> Any:
    return (IR_INT_VECTOR if isinstance(value, int) else IR_FLOAT_VECTOR)([value] * SIMD_WIDTH)


def _call_llvm_intrinsic(
    builder: Any, name: str, return_type: Any, *values: Any, fastmath: tuple[str, ...] = _FMA_FLAGS
) -> Any:
    signature = ir.FunctionType(return_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{SIMD_WIDTH}f32")
    return builder.call(function, values, fastmath=fastmath)


def _compare_greater(builder: Any, vector: Any, threshold: Any) -> Any:
    return builder.fcmp_ordered(">", vector, threshold, flags=_FMA_FLAGS)


def _define_operators(instruction: str, *operators: Callable[..., Any]) -> None:
    def infer_type(_: Any) -> Any:
        return lambda left, right: SIMD_FLOAT if SIMD_FLOAT in (left, right) else None

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        apply = define_elementwise(
            SIMD_FLOAT, signature.args, lambda _, a, b: getattr(builder, instruction)(a, b, flags=_FMA_FLAGS)
        )[1]
        return apply(context, builder, signature, values)

    for python_operator in operators:
        type_callable(python_operator)(infer_type)
        for operands in product((type(SIMD_FLOAT), types.Number), repeat=2):
            if type(SIMD_FLOAT) in operands:
                lower_builtin(python_operator, *operands)(generate_ir)


_define_operators("fadd", operator.add, operator.iadd)
_define_operators("fsub", operator.sub, operator.isub)
_define_operators("fmul", operator.mul, operator.imul)
_define_operators("fdiv", operator.truediv)


def _define_unary(name: str) -> Any:
    return intrinsic(
        lambda _, vector: define_elementwise(
            SIMD_FLOAT, (vector,), lambda builder, a: _call_llvm_intrinsic(builder, name, IR_FLOAT_VECTOR, a)
        )
    )


sqrt, floor, absolute = map(_define_unary, ("sqrt", "floor", "fabs"))


@intrinsic
def broadcast(_: Any, scalar: Any) -> IntrinsicDefinition:
    return define_elementwise(SIMD_FLOAT, (scalar,), lambda builder, vector: vector)


@intrinsic
def reduce_sum(_: Any, vector: Any) -> IntrinsicDefinition:
    """The scalar sum of all lanes."""

    def emit(builder: Any, vector: Any) -> Any:
        return _call_llvm_intrinsic(
            builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(-0.0), vector, fastmath=("reassoc",)
        )

    return define_elementwise(types.float32, (vector,), emit)


@intrinsic
def reduce_sums(_: Any, vectors: Any) -> IntrinsicDefinition:
    """A vector whose lane i is the sum of `vectors[i]`, for up to 16 vectors. Costs about three single reductions."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        level = cgutils.unpack_tuple(builder, values[0])
        for _ in range(SIMD_WIDTH.bit_length() - 1):
            pairs = zip(level[::2], [*level[1::2], _make_constant(0.0)], strict=False)
            level = [builder.fadd(*emit_deinterleave(builder, *pair), flags=_FMA_FLAGS) for pair in pairs]
        return level[0]

    return SIMD_FLOAT(vectors), generate_ir


@intrinsic
def sum_2x2(_: Any, vector: Any) -> IntrinsicDefinition:
    """Treat the lanes as 4×4 pixels, and give each the sum of the aligned 2×2 square that contains it."""

    def emit(builder: Any, vector: Any) -> Any:
        for step in (1, 4):
            partners = emit_shuffle(builder, vector, vector, (lane ^ step for lane in range(SIMD_WIDTH)))
            vector = builder.fadd(vector, partners, flags=_FMA_FLAGS)
        return vector

    return define_elementwise(SIMD_FLOAT, (vector,), emit)


@intrinsic
def mask_greater(_: Any, vector: Any, threshold: Any) -> IntrinsicDefinition:
    """An integer whose bit i is set if lane i is greater than `threshold`."""

    def emit(builder: Any, vector: Any, threshold: Any) -> Any:
        return builder.zext(
            builder.bitcast(_compare_greater(builder, vector, threshold), ir.IntType(SIMD_WIDTH)), ir.IntType(64)
        )

    return define_elementwise(types.int64, (vector, threshold), emit)


@intrinsic
def select_greater(_: Any, vector: Any, threshold: Any, if_greater: Any, otherwise: Any) -> IntrinsicDefinition:
    """Per lane, `if_greater` if `vector > threshold`, else `otherwise`. NaN selects `otherwise`."""

    def emit(builder: Any, vector: Any, threshold: Any, if_greater: Any, otherwise: Any) -> Any:
        return builder.select(_compare_greater(builder, vector, threshold), if_greater, otherwise)

    return define_elementwise(SIMD_FLOAT, (vector, threshold, if_greater, otherwise), emit)


@intrinsic
def clamp(_: Any, vector: Any, low: Any, high: Any) -> IntrinsicDefinition:
    """Clamp each lane to `low`..`high`. NaN becomes `low`, so the result is safe to index with."""

    def emit(builder: Any, vector: Any, low: Any, high: Any) -> Any:
        clamped_low = builder.select(_compare_greater(builder, vector, low), vector, low)
        return builder.select(_compare_greater(builder, high, clamped_low), clamped_low, high)

    return define_elementwise(SIMD_FLOAT, (vector, low, high), emit)


@intrinsic
def sign(_: Any, vector: Any) -> IntrinsicDefinition:
    def emit(builder: Any, vector: Any) -> Any:
        otherwise = builder.select(
            _compare_greater(builder, _make_constant(0.0), vector), _make_constant(-1.0), _make_constant(0.0)
        )
        return builder.select(_compare_greater(builder, vector, _make_constant(0.0)), _make_constant(1.0), otherwise)

    return define_elementwise(SIMD_FLOAT, (vector,), emit)


@intrinsic
def mask_first(_: Any, count: Any) -> IntrinsicDefinition:
    """A float vector with 1 in the first `count` lanes and 0 in the rest."""

    def emit(builder: Any, count: Any) -> Any:
        return builder.select(
            _compare_greater(builder, count, IR_FLOAT_VECTOR(LANE_INDICES.tolist())),
            _make_constant(1.0),
            _make_constant(0.0),
        )

    return define_elementwise(SIMD_FLOAT, (count,), emit)


def _evaluate_polynomial(builder: Any, x: Any, coefficients: Sequence[float]) -> Any:
    """Horner's method. `coefficients` start with the highest power."""
    series = _make_constant(coefficients[0])
    for coefficient in coefficients[1:]:
        series = builder.fadd(builder.fmul(series, x, flags=_FMA_FLAGS), _make_constant(coefficient), flags=_FMA_FLAGS)
    return series


@intrinsic
def exp2(_: Any, vector: Any) -> IntrinsicDefinition:
    """2 to the power of each lane, for lanes in −126..127. Accurate to about 3e-6."""

    def emit(builder: Any, vector: Any) -> Any:
        # Adding 1.5 · 2²³ rounds to an integer and leaves it in the low mantissa bits.
        rounding_bias = _make_constant(1.5 * 2**23)
        shifted = builder.fadd(vector, rounding_bias, flags=_FMA_FLAGS)
        fraction = builder.fsub(vector, builder.fsub(shifted, rounding_bias, flags=_FMA_FLAGS), flags=_FMA_FLAGS)
        series = _evaluate_polynomial(
            builder, fraction, (0.0013333558, 0.0096181291, 0.0555041087, 0.240226507, 0.69314718, 1.0)
        )
        exponent = builder.shl(builder.bitcast(shifted, IR_INT_VECTOR), _make_constant(23))
        return builder.bitcast(builder.add(builder.bitcast(series, IR_INT_VECTOR), exponent), IR_FLOAT_VECTOR)

    return define_elementwise(SIMD_FLOAT, (vector,), emit)


@intrinsic
def log2(_: Any, vector: Any) -> IntrinsicDefinition:
    """The base-2 logarithm of positive lanes. Accurate to about 1e-7."""

    def emit(builder: Any, vector: Any) -> Any:
        # The mantissa is normalised to √½..√2, where the atanh series converges quickly.
        bits = builder.bitcast(vector, IR_INT_VECTOR)
        exponent = builder.ashr(builder.sub(bits, _make_constant(0x3F3504F3)), _make_constant(23))
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, _make_constant(23))), IR_FLOAT_VECTOR)
        t = builder.fdiv(
            *(add(mantissa, _make_constant(1.0), flags=_FMA_FLAGS) for add in (builder.fsub, builder.fadd)),
            flags=_FMA_FLAGS,
        )
        series = _evaluate_polynomial(
            builder, builder.fmul(t, t, flags=_FMA_FLAGS), [2.88539008 / power for power in (7, 5, 3, 1)]
        )
        return builder.fadd(
            builder.fmul(series, t, flags=_FMA_FLAGS), builder.sitofp(exponent, IR_FLOAT_VECTOR), flags=_FMA_FLAGS
        )

    return define_elementwise(SIMD_FLOAT, (vector,), emit)

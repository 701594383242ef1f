"""A 16-lane vector type for numba.

Kernels written with it read as scalar code and treat 16 matrix rows at once. LLVM lowers the vectors to
whatever the CPU has (AVX-512, AVX2, NEON). No operation is reordered, so all of them give the same bits.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
type Lanes = Any

_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class Vector(types.Type):
    """numba's type for 16 floats or 16 integers. A scalar operand counts in every lane."""

    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar
        super().__init__(f"{scalar}x{LANES}")


FLOATS = Vector(types.float32)
INTS = Vector(types.int32)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _FLOATS if vector == FLOATS else _INTS)


def _broadcast(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    blank = context.get_value_type(wanted)(ir.Undefined)
    scalar = context.cast(builder, value, given, wanted.scalar)
    first = builder.insert_element(blank, scalar, _INT(0))
    return builder.shuffle_vector(first, blank, _INTS([0] * LANES))


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    pairs = zip(values, signature.args)
    return [_broadcast(context, builder, value, given, signature.return_type) for value, given in pairs]


def _binary(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Teach numba an operator or a built-in function on vectors."""

    @type_callable(function)
    def infer(_: Any) -> Any:
        return lambda a, b: next((side for side in (a, b) if isinstance(side, Vector)), None)

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    @lower_builtin(function, types.Number, Vector)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_operands(context, builder, signature, values))


def _less(builder: Any, a: Any, b: Any) -> Any:
    compare = builder.fcmp_ordered if a.type == _FLOATS else builder.icmp_signed
    return compare("<", a, b)


def _add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b) if a.type == _FLOATS else builder.add(a, b)


_binary(operator.add, _add)
_binary(operator.sub, ir.IRBuilder.fsub)
_binary(operator.mul, ir.IRBuilder.fmul)
_binary(operator.truediv, ir.IRBuilder.fdiv)
_binary(operator.and_, ir.IRBuilder.and_)
_binary(operator.or_, ir.IRBuilder.or_)
_binary(operator.lshift, ir.IRBuilder.shl)
_binary(operator.rshift, ir.IRBuilder.lshr)
_binary(min, lambda builder, a, b: builder.select(_less(builder, a, b), a, b))
_binary(max, lambda builder, a, b: builder.select(_less(builder, b, a), a, b))


def _emit(signature: Any, emit: Callable[..., Any]) -> Any:
    """What `@intrinsic` wants returned, for `emit(builder, *operands)`."""
    return signature, lambda context, builder, _, values: emit(builder, *values)


def _emit_broadcast(signature: Any, emit: Callable[..., Any]) -> Any:
    """The same, with scalar operands made vectors first."""
    return signature, lambda context, builder, *call: emit(builder, *_operands(context, builder, *call))


def _llvm(name: str) -> Callable[..., Any]:
    def call(builder: Any, *values: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(values))
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, values)

    return call


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """One value in every lane."""
    result = INTS if isinstance(value, types.Integer) else FLOATS
    return _emit_broadcast(result(value), lambda _, x: x)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _emit_broadcast(FLOATS(a, b, c), _llvm("fma"))


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return _emit_broadcast(
        FLOATS(a, b, then, otherwise),
        lambda builder, x, y, *sides: builder.select(_less(builder, x, y), *sides),
    )


@intrinsic
def count_less(_: Any, a: Any, b: Any) -> Any:
    """In how many lanes."""

    def emit(builder: Any, x: Any, y: Any) -> Any:
        flags = builder.bitcast(_less(builder, x, y), ir.IntType(LANES))
        return builder.zext(builder.ctpop(flags), _INT)

    return _emit(types.int32(FLOATS, FLOATS), emit)


@intrinsic
def rint(_: Any, value: Any) -> Any:
    return _emit(FLOATS(value), _llvm("rint"))


@intrinsic
def fabs(_: Any, value: Any) -> Any:
    return _emit(FLOATS(value), _llvm("fabs"))


@intrinsic
def reinterpret(_: Any, value: Any) -> Any:
    """The same bits as the other kind: floats as integers, or integers as floats."""
    if value == FLOATS:
        return _emit(INTS(value), lambda builder, x: builder.bitcast(x, _INTS))
    return _emit(FLOATS(value), lambda builder, x: builder.bitcast(x, _FLOATS))


@intrinsic
def cast(_: Any, value: Any) -> Any:
    """The same whole numbers as the other kind."""
    if value == FLOATS:
        return _emit(INTS(value), lambda builder, x: builder.fptosi(x, _INTS))
    return _emit(FLOATS(value), lambda builder, x: builder.sitofp(x, _FLOATS))


def _pointer(context: Any, builder: Any, kind: Any, array: Any, offset: Any, element: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    start = builder.gep(data, [offset])
    return builder.bitcast(start, ir.VectorType(element, LANES).as_pointer())


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        element = context.get_value_type(array.dtype)
        pointer = _pointer(context, builder, array, values[0], values[1], element)
        return builder.load(pointer, align=1)

    result = FLOATS if array.dtype == types.float32 else INTS
    return result(array, types.intp), emit


@intrinsic(prefer_literal=True)
def load_widened(_: Any, array: Any, offset: Any, bits: Any) -> Any:
    """Sixteen unsigned integers of a constant number of bits."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = _pointer(context, builder, array, values[0], values[1], ir.IntType(bits.literal_value))
        return builder.zext(builder.load(pointer, align=1), _INTS)

    return INTS(array, types.intp, bits), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = _pointer(context, builder, array, values[0], values[1], values[2].type.element)
        builder.store(values[2], pointer, align=1)

    return types.void(array, types.intp, value), emit


def _perfect_shuffle(builder: Any, block: list[Any]) -> list[Any]:
    """Each row of the upper half is interleaved with its row of the lower half, which gives two rows."""
    half = LANES // 2
    shuffled = []
    for upper, lower in zip(block[:half], block[half:]):
        for first in (0, half):
            picks = []
            for lane in range(first, first + half):
                picks += [lane, LANES + lane]
            shuffled.append(builder.shuffle_vector(upper, lower, _INTS(picks)))
    return shuffled


@intrinsic
def transpose(_: Any, source: Any, start: Any, stride: Any, target: Any, to: Any, to_stride: Any) -> Any:
    """Copy a 16 x 16 block of 32-bit words, transposed. Offsets count each array's own elements."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        def rows(kind: Any, array: Any, first: Any, step: Any) -> list[Any]:
            offsets = [builder.add(first, builder.mul(step, step.type(row))) for row in range(LANES)]
            return [_pointer(context, builder, kind, array, offset, _INT) for offset in offsets]

        block = [builder.load(pointer, align=1) for pointer in rows(source, *values[:3])]
        for _ in range(4):  # Four perfect shuffles make a transpose.
            block = _perfect_shuffle(builder, block)
        for row, pointer in zip(block, rows(target, *values[3:])):
            builder.store(row, pointer, align=1)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit

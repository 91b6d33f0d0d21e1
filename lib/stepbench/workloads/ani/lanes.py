# mypy: disable-error-code="misc, untyped-decorator"
"""Short vectors for numba, held in registers.

LLVM's vectoriser leaves loops of 4 or 8 turns scalar, and without Intel's library any loop that
calls exp. These values map straight onto LLVM's vector types, which suit any CPU. They mix with
numbers in + - *, and keep their own precision.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

FUSE = ("contract",)  # Allows fused multiply-add, and keeps NaN's meaning.


class Lanes(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.width))


def _pick(builder: Any, vector: Any, places: Any) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(places)), list(places))
    return builder.shuffle_vector(vector, vector, mask)


def _filled(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def _spread(context: Any, builder: Any, value: Any, given: Any, kind: Lanes) -> Any:
    if isinstance(given, Lanes):
        return value
    empty = ir.Constant(context.get_value_type(kind), ir.Undefined)
    number = context.cast(builder, value, given, kind.dtype)
    return _pick(
        builder, builder.insert_element(empty, number, ir.IntType(32)(0)), [0] * kind.width
    )


def _define(function: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        kind = a if isinstance(a, Lanes) else b

        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            given = zip(args, signature.args, strict=True)
            both = (_spread(context, builder, *each, kind) for each in given)
            return getattr(builder, instruction)(*both, flags=FUSE)

        return kind(a, b), code

    @overload(function)
    def _(a, b):  # type: ignore[no-untyped-def]
        return (lambda a, b: apply(a, b)) if Lanes in (type(a), type(b)) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@intrinsic
def at(_: Any, source: Any, offset: Any) -> Any:
    """A pointer into an array, or further on from a pointer. Nothing checks its bounds."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = args[0]
        if isinstance(source, types.Array):
            start = context.make_array(source)(context, builder, start).data
        return builder.gep(start, [args[1]])

    return types.CPointer(source.dtype)(source, types.intp), code


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, offset: Any, width: Any) -> Any:
    kind = Lanes(pointer.dtype, width.literal_value)

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = builder.gep(args[0], [args[1]])
        place = builder.bitcast(place, context.get_value_type(kind).as_pointer())
        return builder.load(place, align=4)

    return kind(pointer, types.intp, width), code


@intrinsic
def store(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = builder.bitcast(builder.gep(args[0], [args[1]]), args[2].type.as_pointer())
        builder.store(args[2], place, align=4)

    return types.none(pointer, types.intp, vector), code


@intrinsic
def add(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    """Add a vector to what is stored."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = builder.bitcast(builder.gep(args[0], [args[1]]), args[2].type.as_pointer())
        total = builder.fadd(builder.load(place, align=4), args[2], flags=FUSE)
        builder.store(total, place, align=4)

    return types.none(pointer, types.intp, vector), code


def _fold(builder: Any, vector: Any, width: int) -> Any:
    while (count := vector.type.count) > width:
        halves = (_pick(builder, vector, range(at, at + count // 2)) for at in (0, count // 2))
        vector = builder.fadd(*halves, flags=FUSE)
    return vector


@intrinsic
def dot(_: Any, a: Any, b: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = _fold(builder, builder.fmul(*args, flags=FUSE), 1)
        return builder.extract_element(total, ir.IntType(32)(0))

    return a.dtype(a, b), code


@intrinsic
def outer(_: Any, column: Any, row: Any) -> Any:
    """The matrix of all products, row after row."""
    places = range(column.width * row.width)

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        repeated = _pick(builder, args[0], [place // row.width for place in places])
        tiled = _pick(builder, args[1], [place % row.width for place in places])
        return builder.fmul(repeated, tiled, flags=FUSE)

    return Lanes(row.dtype, len(places))(column, row), code


@intrinsic
def combine(_: Any, weights: Any, matrix: Any) -> Any:
    """The weighted sum of a matrix's rows."""
    width = matrix.width // weights.width

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = None
        for row in range(weights.width):
            values = _pick(builder, args[1], range(row * width, (row + 1) * width))
            term = builder.fmul(_pick(builder, args[0], [row] * width), values, flags=FUSE)
            total = term if total is None else builder.fadd(total, term, flags=FUSE)
        return total

    return Lanes(matrix.dtype, width)(weights, matrix), code


def _polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    """By Estrin's scheme, whose products do not wait for each other as Horner's do."""
    terms = [_filled(x.type, coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        joined = [builder.fadd(a, builder.fmul(b, x, flags=FUSE), flags=FUSE) for a, b in pairs]
        terms, x = joined + terms[2 * len(joined) :], builder.fmul(x, x)
    return terms[0]


def _zero_below(builder: Any, x: Any, floor: float, value: Any) -> Any:
    small = builder.fcmp_ordered("<", x, _filled(x.type, floor))
    return builder.select(small, _filled(x.type, 0.0), value)


# `decay` and `base` give zero for what would end below 2e-13 (1e-32 in float64). That is far below
# the rounding of a sum, and products of such numbers are denormal, which is slow on many CPUs.


@intrinsic
def decay(_: Any, x: Any) -> Any:
    """exp(x) for x <= 0, as 2^n exp(x - n ln 2)."""
    bits = x.dtype.bitwidth
    terms, floor, mantissa, bias = (8, -30.0, 23, 127) if bits == 32 else (14, -80.0, 52, 1023)

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (value,), kind = args, args[0].type
        whole = ir.VectorType(ir.IntType(bits), x.width)
        name = f"llvm.rint.v{x.width}f{bits}"
        rint = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind]), name)
        n = builder.call(rint, [builder.fmul(value, _filled(kind, 1 / math.log(2)))])
        taken = builder.fmul(n, _filled(kind, math.log(2)), flags=FUSE)
        rest = builder.fsub(value, taken, flags=FUSE)
        series = _polynomial(builder, rest, [1 / math.factorial(k) for k in range(terms)])
        exponent = builder.add(builder.fptosi(n, whole), _filled(whole, bias))
        power = builder.bitcast(builder.shl(exponent, _filled(whole, mantissa)), kind)
        return _zero_below(builder, value, floor, builder.fmul(series, power))

    return x(x), code


@intrinsic
def base(_: Any, x: Any) -> Any:
    """x, about to be raised to the 32nd power."""
    floor = 0.4 if x.dtype.bitwidth == 32 else 0.1
    return x(x), lambda context, builder, _, args: _zero_below(builder, args[0], floor, args[0])


@intrinsic
def sine(_: Any, x: Any) -> Any:
    """sin(x) for |x| <= π/2."""
    terms = range(7 if x.dtype.bitwidth == 32 else 11)
    coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in terms]

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        square = builder.fmul(args[0], args[0])
        return builder.fmul(args[0], _polynomial(builder, square, coefficients))

    return x(x), code


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return vector.dtype(vector, types.intp), lambda c, builder, s, args: builder.extract_element(
        *args
    )


@intrinsic
def like(_: Any, model: Any, number: Any) -> Any:
    """A number in the precision of `model`. numba would widen a float32 that meets a literal."""
    return model(model, model), lambda context, builder, signature, args: args[1]

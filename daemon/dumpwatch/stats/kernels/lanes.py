"""Short vectors as values in Numba code, in LLVM's portable terms.

LLVM's own vectoriser gives a loop that mixes narrow elements with float64 sums half the speed, and adds in an order
that depends on the processor. With the lanes spelt out, every machine gets the same bits.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from dumpwatch.stats.compiled import target
from dumpwatch.stats.kernels.machine import primitive
from dumpwatch.stats.records import LANES, WIDE_LANES

_REGISTER_BITS = target().register_bits


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, length: int = LANES) -> None:
        self.element, self.length = element, length
        self.is_float = isinstance(element, types.Float)
        self.signed = getattr(element, "signed", False)
        self.bits = getattr(element, "bitwidth", 1)
        scalar = {32: ir.FloatType(), 64: ir.DoubleType()}[self.bits] if self.is_float else ir.IntType(self.bits)
        self.llvm = ir.VectorType(scalar, length)
        super().__init__(f"{length} x {element}")


register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))
_MASK = Lanes(types.boolean)


def _select(builder: Any, vector: Any, indices: range | list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(indices))(list(indices)))


def _split(builder: Any, vector: Any, length: int) -> list[Any]:
    return [_select(builder, vector, range(start, start + length)) for start in range(0, vector.type.count, length)]


def _spread(context: Any, builder: Any, value: Any, given: Any, kind: Lanes) -> Any:
    """A number in every lane. Lanes stay as they are."""
    if isinstance(given, Lanes):
        return value
    first = builder.insert_element(
        kind.llvm(None), context.cast(builder, value, given, kind.element), ir.IntType(32)(0)
    )
    return _select(builder, first, [0] * kind.length)


def _llvm(builder: Any, name: str, *arguments: Any) -> Any:
    vector = arguments[0].type
    signature = ir.FunctionType(vector, [argument.type for argument in arguments])
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


Combine = Callable[[Any, Lanes, Any, Any], Any]


def _arithmetic(name: str) -> Combine:
    return lambda builder, kind, a, b: getattr(builder, "f" * kind.is_float + name)(a, b)


def _comparison(sign: str) -> Combine:
    def compare(builder: Any, kind: Lanes, a: Any, b: Any) -> Any:
        method = "fcmp_ordered" if kind.is_float else "icmp_signed" if kind.signed else "icmp_unsigned"
        return getattr(builder, method)(sign, a, b)

    return compare


def _extreme(sign: str) -> Combine:
    return lambda builder, kind, a, b: builder.select(_comparison(sign)(builder, kind, a, b), a, b)


def _fold(builder: Any, kind: Lanes, combine: Combine, vector: Any, length: int) -> Any:
    while vector.type.count > length:
        vector = combine(builder, kind, *_split(builder, vector, vector.type.count // 2))
    return vector


def _define(combine: Combine, *functions: Any, result: Lanes | None = None) -> None:
    """The right side may be a number. If it has more lanes than the left, it is first combined with itself."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, given = signature.args
        right = _fold(builder, kind, combine, _spread(context, builder, arguments[1], given, kind), kind.length)
        return combine(builder, kind, arguments[0], right)

    for function in functions:
        type_callable(function)(lambda _: lambda a, b: (result or a) if isinstance(a, Lanes) else None)
        lower_builtin(function, Lanes, types.Any)(lower)


def _reduction(combine: Combine) -> Any:
    def reduce(context: Any, builder: Any, kinds: Any, vector: Any) -> Any:
        return builder.extract_element(_fold(builder, kinds[0], combine, vector, 1), ir.IntType(32)(0))

    return primitive(lambda lanes: lanes.element)(reduce)


def minimum(a: Any, b: Any) -> Any: ...
def maximum(a: Any, b: Any) -> Any: ...


_define(_arithmetic("add"), operator.add, operator.iadd)
_define(_arithmetic("sub"), operator.sub)
_define(_arithmetic("mul"), operator.mul)
_define(_arithmetic("and_"), operator.and_)
_define(_arithmetic("or_"), operator.or_)
_define(_arithmetic("shl"), operator.lshift)
_define(_extreme("<"), minimum)
_define(_extreme(">"), maximum)
_define(_comparison("<"), operator.lt, result=_MASK)
_define(_comparison("=="), operator.eq, result=_MASK)

total = _reduction(_arithmetic("add"))
least = _reduction(_extreme("<"))
greatest = _reduction(_extreme(">"))


def _pointer(builder: Any, address: Any, index: Any, vector: Any) -> Any:
    first = builder.gep(builder.inttoptr(address, vector.element.as_pointer()), [index])
    return builder.bitcast(first, vector.as_pointer())


def loader(length: int) -> Any:
    """A function that loads so many elements from `index` on of the array at `address`, which need not be aligned."""

    def load(context: Any, builder: Any, kinds: Any, address: Any, index: Any, _: Any) -> Any:
        return builder.load(_pointer(builder, address, index, Lanes(kinds[2].dtype, length).llvm), align=1)

    return primitive(lambda address, index, element: Lanes(element.dtype, length))(load)


load = loader(LANES)


@primitive(lambda address, index, lanes: types.none)
def store(context: Any, builder: Any, kinds: Any, address: Any, index: Any, lanes: Any) -> Any:
    builder.store(lanes, _pointer(builder, address, index, lanes.type), align=1)
    return context.get_dummy_value()


@primitive(lambda value, element: Lanes(element.dtype))
def full(context: Any, builder: Any, kinds: Any, value: Any, _: Any) -> Any:
    return _spread(context, builder, value, kinds[0], Lanes(kinds[1].dtype))


def _fitting(element: Any, bits: int, most: int = WIDE_LANES) -> Lanes:
    return Lanes(element, min(most, bits // element.bitwidth))


def _running_value(bits: int) -> Any:
    """A number in as many lanes as so many bits hold. A loop has few registers for all its running values."""

    def fill(context: Any, builder: Any, kinds: Any, value: Any, _: Any) -> Any:
        return _spread(context, builder, value, kinds[0], _fitting(kinds[1].dtype, bits))

    return primitive(lambda value, element: _fitting(element.dtype, bits))(fill)


running_extreme = _running_value(_REGISTER_BITS)
"""An extreme is the same in any order, so it takes the width that suits the processor."""
running_sum = _running_value(512)
"""A sum is rounded in the order of its lanes, so it has the same width on every processor."""
running_squares = _running_value(1024)
"""Adding a square takes longer, so more lanes are under way at once."""


def _marker(sign: str) -> Any:
    """A comparison whose result is an integer with a bit set for each lane where it holds.

    Counting with these falls to the scalar units, which the sums leave idle. Lanes of one width use the same bits.
    """

    def mark(context: Any, builder: Any, kinds: Any, lanes: Any, limit: Any) -> Any:
        kind, number = _fitting(kinds[0].element, _REGISTER_BITS, kinds[0].length), ir.IntType(64)
        limit, marks = _spread(context, builder, limit, kinds[1], kinds[0]), number(0)
        parts = zip(_split(builder, lanes, kind.length), _split(builder, limit, kind.length), strict=True)
        for index, pair in enumerate(parts):
            mask, wanted = _comparison(sign)(builder, kind, *pair), -1
            if kind.bits == 16 and _REGISTER_BITS < 512:  # AVX2 gathers one bit from each byte, but not from each pair
                halves = builder.bitcast(builder.sext(mask, kind.llvm), Lanes(types.int8, 2 * kind.length).llvm)
                mask, wanted = builder.icmp_signed("<", halves, halves.type(None)), 0xAAAAAAAA
            part = builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), number)
            marks = builder.or_(
                marks,
                builder.shl(builder.and_(part, number(wanted)), number(index * 64 * kind.length // kinds[0].length)),
            )
        return marks

    return primitive(lambda lanes, limit: types.int64)(mark)


below, at_most, equal, at_least = map(_marker, ("<", "<=", "==", ">="))


@primitive(lambda marks: types.int64)
def count(context: Any, builder: Any, kinds: Any, marks: Any) -> Any:
    return builder.ctpop(marks)


@primitive(lambda mask, chosen, otherwise: chosen)
def where(context: Any, builder: Any, kinds: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return builder.select(mask, chosen, _spread(context, builder, otherwise, kinds[2], kinds[1]))


@primitive(lambda lanes: lanes)
def absolute(context: Any, builder: Any, kinds: Any, lanes: Any) -> Any:
    return _llvm(builder, "fabs", lanes) if kinds[0].is_float else _llvm(builder, "abs", lanes, cgutils.false_bit)


@primitive(lambda sums, lanes: sums)
def add_squares(context: Any, builder: Any, kinds: Any, sums: Any, lanes: Any) -> Any:
    """Fused where the processor can, so only for exact squares: others would differ between machines."""
    for part in _split(builder, lanes, kinds[0].length):
        if kinds[0].is_float:
            sums = _llvm(builder, "fmuladd", part, part, sums)
        else:
            sums = builder.add(sums, builder.mul(part, part))
    return sums


@primitive(lambda lanes, element: Lanes(element.dtype, lanes.length))
def view(context: Any, builder: Any, kinds: Any, lanes: Any, _: Any) -> Any:
    """The same bits as another type of the same width."""
    return builder.bitcast(lanes, Lanes(kinds[1].dtype, kinds[0].length).llvm)


@primitive(lambda lanes, element: Lanes(element.dtype, lanes.length))
def widen(context: Any, builder: Any, kinds: Any, lanes: Any, _: Any) -> Any:
    """The same values as a type that is at least as wide."""
    source, wide = kinds[0], Lanes(kinds[1].dtype, kinds[0].length)
    if source.is_float:
        return builder.fpext(lanes, wide.llvm)
    if wide.is_float:
        return (builder.sitofp if source.signed else builder.uitofp)(lanes, wide.llvm)
    return (builder.sext if source.signed else builder.zext)(lanes, wide.llvm)


@primitive(lambda lanes: Lanes(types.float32, lanes.length))
def from_half(context: Any, builder: Any, kinds: Any, lanes: Any) -> Any:
    """float16 bits as float32. On a processor without the instruction, LLVM calls a function that is not there."""
    halves = builder.bitcast(lanes, ir.VectorType(ir.HalfType(), kinds[0].length))
    return builder.fpext(halves, Lanes(types.float32, kinds[0].length).llvm)

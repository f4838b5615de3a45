"""What the pickle in a `.pt` file says of its tensor. Nothing is imported or called: the opcodes are only read."""

import pickletools
from functools import lru_cache
from typing import Any, NamedTuple

from dumpwatch.errors import UnreadableError

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
}
# Types that came after the storage classes are named outright.
_DTYPES = (
    *_STORAGES.values(),
    *("uint16", "uint32", "uint64", "complex32"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
_REBUILD = "torch._utils._rebuild_"
_TYPE_NAMES = {f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()} | {f"torch.{n}": n for n in _DTYPES}
_NAMES = {
    *_TYPE_NAMES,
    *(_REBUILD + kind for kind in ("tensor_v2", "tensor_v3", "parameter", "parameter_with_state")),
    "torch._tensor._rebuild_from_type_v2",
    "torch.Tensor",
    "torch.storage.UntypedStorage",
    "collections.OrderedDict",
}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "NONE"}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_NOT_A_TENSOR = "it holds something other than a single plain tensor"


class Description(NamedTuple):
    key: str
    """Of the storage's member in the archive."""
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Name(NamedTuple):
    text: str


class _Call(NamedTuple):
    function: object
    arguments: object


@lru_cache(maxsize=256)
def describe(pickle: bytes) -> Description:
    """Raises UnreadableError."""
    try:
        value = _evaluate(pickle)
    except (ValueError, IndexError, KeyError, DeprecationWarning) as error:  # the last under -W error
        raise UnreadableError("its pickle is malformed") from error
    while True:
        match value:
            case _Call(_Name("torch._tensor._rebuild_from_type_v2"), (function, _, arguments, _)):
                value = _Call(function, arguments)  # a tensor with attributes
            case _Call(_Name(name), (inner, *_)) if name.startswith(_REBUILD + "parameter"):
                value = inner
            case _Call(_Name("torch._utils._rebuild_tensor_v2"), (("storage", kind, str(key), _, _), *view)):
                return _description(key, kind, view[:3], view[5:])
            case _Call(_Name("torch._utils._rebuild_tensor_v3"), (("storage", _, str(key), _, _), *view)) if view[5:]:
                return _description(key, view[5], view[:3], view[6:])
            case _:
                raise UnreadableError(_NOT_A_TENSOR)


def _description(key: str, kind: object, view: list[Any], metadata: list[Any]) -> Description:
    if any(metadata):
        raise UnreadableError("it holds a lazily conjugated or negated view; save tensor.resolve_conj().resolve_neg()")
    match kind, view:
        case _Name(name), [offset, tuple(shape), tuple(strides)] if name in _TYPE_NAMES and len(shape) == len(strides):
            if all(type(number) is int and 0 <= number < 2**63 for number in (offset, *shape, *strides)):
                return Description(key, _TYPE_NAMES[name], offset, shape, strides)
    raise UnreadableError("its type, offset, shape or strides are impossible")


def _name(module: object, name: object) -> _Name:
    text = f"{module}.{name}" if type(module) is str and type(name) is str else "?"
    if text not in _NAMES:
        raise UnreadableError(f"its pickle names {text[:100]!r}, which no plain tensor needs; nothing was executed")
    return _Name(text)


def _evaluate(pickle: bytes) -> object:  # noqa: C901, PLR0912 - one flat case for each opcode
    """The pickle as inert values. Dictionaries become lists of their keys and values, so nothing is even hashed."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[object, object] = {}
    for opcode, argument, _ in pickletools.genops(pickle):
        match code := opcode.name:
            case _ if code in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(code == "NEWTRUE")
            case "GLOBAL":
                stack.append(_name(*str(argument).partition(" ")[::2]))
            case "STACK_GLOBAL":
                stack[-2:] = [_name(stack[-2], stack[-1])]
            case "REDUCE":
                stack[-2:] = [_Call(stack[-2], stack[-1])]
            case "MARK":
                outer.append(stack)
                stack = []
            case "TUPLE":
                items, stack = tuple(stack), outer.pop()
                stack.append(items)
            case _ if code in _TUPLES:
                stack.append(tuple([stack.pop() for _ in range(_TUPLES[code])][::-1]))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append([])
            case "SETITEMS" | "APPENDS":
                added, stack = stack, outer.pop()
                _extend(stack[-1], added)
            case "SETITEM" | "APPEND":
                added = [stack.pop() for _ in range(2 if code == "SETITEM" else 1)]
                _extend(stack[-1], added[::-1])
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "PROTO" | "FRAME" | "STOP" | "BINPERSID":  # a storage stays the tuple that identifies it
                pass
            case _:
                raise UnreadableError(_NOT_A_TENSOR)
    return stack[-1]


def _extend(container: object, items: list[Any]) -> None:
    if not isinstance(container, list):
        raise UnreadableError(_NOT_A_TENSOR)
    container += items

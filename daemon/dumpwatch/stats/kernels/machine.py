"""What Numba code needs to work on bare addresses."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import cfunc, from_dtype, types
from numba.extending import lower_builtin, register_jitable, type_callable

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
"""No exceptions, and no reference counts."""


def kernel(argument: type[ctypes.Structure]) -> Callable[[Callable[[Any], int]], Any]:
    """Compile a function that takes the address of one record and returns a number."""
    return cfunc(types.int64(from_dtype(np.dtype(argument))), **_OPTIONS)  # type: ignore[no-any-return]


def inner(function: F) -> F:
    """A function that only kernels call."""
    compiled: F = register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function)
    return compiled


def primitive(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """A function written in LLVM instructions. `result` gives its type from the types of its arguments."""

    def define(emit: Callable[..., Any]) -> Any:
        type_callable(emit)(lambda _: result)
        lower_builtin(emit, types.VarArg(types.Any))(
            lambda context, builder, signature, arguments: emit(context, builder, signature.args, *arguments)
        )
        return emit

    return define


@primitive(lambda address, dtype: dtype.dtype)
def record(context: Any, builder: Any, kinds: Any, address: Any, _: Any) -> Any:
    """The record of this NumPy type at `address`."""
    return builder.inttoptr(address, context.get_value_type(kinds[1].dtype))


@primitive(lambda value: types.int64)
def address_of(context: Any, builder: Any, kinds: Any, value: Any) -> Any:
    return builder.ptrtoint(value, ir.IntType(64))


@primitive(lambda address, element: types.CPointer(element.dtype))
def array(context: Any, builder: Any, kinds: Any, address: Any, _: Any) -> Any:
    """The numbers of this type from `address` on."""
    return builder.inttoptr(address, context.get_data_type(kinds[1].dtype).as_pointer())


@primitive(lambda kernel, argument: types.int64)
def call(context: Any, builder: Any, kinds: Any, kernel: Any, argument: Any) -> Any:
    """Call the kernel at this address with a record."""
    signature = ir.FunctionType(ir.IntType(64), [argument.type])
    return builder.call(builder.inttoptr(kernel, signature.as_pointer()), [argument])


@primitive(lambda address: types.int64)
def take_number(context: Any, builder: Any, kinds: Any, address: Any) -> Any:
    """Advance a counter that threads share, and return the value it had."""
    number = ir.IntType(64)
    return builder.atomic_rmw("add", builder.inttoptr(address, number.as_pointer()), number(1), "monotonic")


@primitive(lambda: types.none)
def keep_apart(context: Any, builder: Any, kinds: Any) -> Any:
    """Neither inline the calling function nor unroll its loops, which only costs registers and time to compile."""
    builder.function.attributes.add("optsize")
    builder.function.attributes.add("noinline")
    return context.get_dummy_value()


@primitive(lambda number: number)
def disguise(context: Any, builder: Any, kinds: Any, number: Any) -> Any:
    """The same number, by way of an empty piece of assembly that LLVM cannot see through."""
    return builder.asm(ir.FunctionType(number.type, [number.type]), "", "=r,0", [number], side_effect=False)

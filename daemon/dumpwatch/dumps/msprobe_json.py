"""The text of msprobe's `dump.json`, as a list of tensors in the order of execution."""

import codecs
import operator
import re
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct

from dumpwatch import table
from dumpwatch.dumps import reported
from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.model import Direction, Tensor
from dumpwatch.table import Catalog, Rows

MAX_LABEL_LENGTH = 1000
"""Of a tensor's place in its record, such as `output.0.logits`. This bounds the nesting too."""

# msprobe writes bare NaN and Infinity, which msgspec refuses, and Python's json takes several times the time and
# memory. So they become two arbitrary numbers, far beyond float32 but not so large that they parse slowly. No name has
# these words before a comma or a bracket, and in any other string the digits do no harm.
_NAN, _INFINITY = 1.6180339887498947e200, 1.4142135623730951e200
_BARE = [
    (re.compile(word + rb"(?=\s*[,\]}])"), b"%r" % number)
    for word, number in ((b"NaN", _NAN), (b"Infinity", _INFINITY))
]

_MODULES = ("Module.", "Cell.")
_GRADIENTS = re.compile(r"\.parameters_grad(\.\d+)?\Z")
_INPUTS = ("input_args", "input_kwargs", "input", "parameters")


class _File(Struct):
    data: dict[str, Raw]  # decoded one at a time, so that memory holds little more than the text
    task: Any = None


class Dump(Struct, frozen=True):
    task: object
    rows: Rows
    """In the order of execution, which `sequence` counts."""
    files: list[object]
    """Per row: its `data_name`, or None."""
    gradients: list[int]
    """The rows of `parameters_grad` records."""
    returned: int
    """How many rows precede those of the modules that have not returned yet."""


def parse(text: bytes, catalog: Catalog) -> Dump:
    """Raises IncompleteError if the text is cut off and UnreadableError if it is malformed."""
    text = text.removeprefix(codecs.BOM_UTF8)
    for word, number in _BARE:
        text = word.sub(number, text)
    try:
        file = msgspec.json.decode(text, type=_File)
        return _Flattener(catalog).flatten(file)
    except RecursionError:
        raise UnreadableError("the JSON is nested too deeply") from None
    except msgspec.ValidationError as error:
        raise UnreadableError(f"not a dump.json of msprobe: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if b"\0" in text[:4]:
            raise UnreadableError("the text is not UTF-8; save it as UTF-8") from None
        if "truncated" in str(error) or not text[-4096:].rstrip().endswith(b"}"):
            raise IncompleteError("the JSON is cut off") from None
        raise UnreadableError(str(error)) from None


class _Flattener:
    """Collects the columns. Its loop runs once per tensor of a step, so it does as little as it can."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._layouts: dict[tuple[Any, ...], int] = {}
        self._numbers: list[Any] = []
        self._files: list[object] = []

    def flatten(self, file: _File) -> Dump:
        decode = msgspec.json.Decoder(dict[str, Any] | None).decode
        open_calls = []
        gradients: list[int] = []
        outputs = False
        for name in _execution_order(list(file.data)):
            saved = name.endswith(".debug")  # a value that the script saved itself, of any structure
            record = {"output": msgspec.json.decode(file.data[name])} if saved else decode(file.data[name]) or {}
            if ".parameters_grad" in name and _GRADIENTS.search(name):
                first = len(self._files)
                self._add_gradients(name, record)
                gradients += range(first, len(self._files))
            elif "output" not in record and name.startswith(_MODULES):
                open_calls.append((name, record))  # msprobe moves such a record to the end when the module returns
            else:
                outputs = outputs or "output" in record
                self._add_call(name, record)
        returned = len(self._files)
        for name, record in open_calls:
            self._add_call(name, record)
        # If no call has an output, then only inputs are being dumped, and there is nothing to wait for.
        return Dump(file.task, self._rows(), self._files, gradients, returned if outputs else len(self._files))

    def _add_call(self, name: str, record: dict[str, Any]) -> None:
        op_type = _op_type(name)
        inputs: list[tuple[str, dict[str, Any]]] = []
        for field in _INPUTS:
            if value := record.get(field):
                _find_tensors(value, field, inputs)
        self._add(op_type, name, "input", enumerate(inputs))
        outputs: list[tuple[str, dict[str, Any]]] = []
        _find_tensors(record.get("output"), "output", outputs)
        self._add(op_type, name, "output", enumerate(outputs))

    def _add_gradients(self, name: str, record: dict[str, Any]) -> None:
        slot = 0
        for parameter, value in record.items():
            found: list[tuple[str, dict[str, Any]]] = []
            _find_tensors(value[0] if type(value) is list and len(value) == 1 else value, parameter, found)
            self._add(_op_type(name), name, "output", enumerate(found, slot))
            slot += len(found) or 1  # old versions keep a null in the place of a gradient that is yet to come

    def _add(
        self, op_type: str, name: str, io: Direction, found: Iterable[tuple[int, tuple[str, dict[str, Any]]]]
    ) -> None:
        for slot, (label, value) in found:
            get = value.get
            try:
                layout = self._layouts[value["dtype"], *value["shape"]]
            except (KeyError, TypeError):
                layout = self._new_layout(value["dtype"], value["shape"])
            tensor = self._catalog.tensors.id(Tensor(0, op_type, name, io, slot, label))
            self._numbers += (
                get("Max"),
                get("Min"),
                get("Mean"),
                get("Norm"),
                tensor,
                layout,
                get("requires_grad") is True,
            )
            self._files.append(get("data_name"))

    def _new_layout(self, dtype: str, shape: Any) -> int:
        if type(shape) is not list or not all(type(length) is int for length in shape):
            return reported.layout_id(self._catalog, dtype, (-1,))  # a nested or symbolic tensor
        layout = self._layouts[dtype, *shape] = reported.layout_id(self._catalog, dtype, tuple(shape))
        return layout

    def _rows(self) -> Rows:
        try:
            numbers = np.fromiter(self._numbers, np.float64, len(self._numbers)).reshape(-1, 7).T
        except (TypeError, ValueError, OverflowError):
            raise UnreadableError("a tensor's Max, Min, Mean or Norm is not a number") from None
        rows = table.blank(len(self._files))
        rows["sequence"] = np.arange(len(rows))
        rows["tensor"], rows["layout"], rows["flags"] = numbers[4], numbers[5], numbers[6] * table.REQUIRES_GRAD
        said_nan = {}
        for index, name in enumerate(reported.MOMENTS):
            values = numbers[index].copy()
            said_nan[name] = np.abs(values) == _NAN
            # Tools that insist on strict JSON turn the bare words into strings.
            for row in np.flatnonzero(np.isnan(values)).tolist():
                said_nan[name][row] = self._numbers[7 * row + index] is not None
            values[said_nan[name]] = np.nan
            values[np.abs(values) == _INFINITY] *= np.inf
            rows[name] = values
        reported.interpret(rows, said_nan, self._catalog)
        return rows


def _find_tensors(value: Any, label: str, found: list[tuple[str, dict[str, Any]]]) -> None:
    if len(label) > MAX_LABEL_LENGTH:
        raise UnreadableError(f"a tensor's place in its record is longer than {MAX_LABEL_LENGTH} characters")
    if type(value) is list:
        for index, item in enumerate(value):
            _find_tensors(item, f"{label}.{index}", found)
    elif type(value) is dict:
        # Keyword arguments may be called `dtype` or `type` too, but their values are never bare strings.
        if type(value.get("dtype")) is str and "shape" in value:
            found.append((label, value))
        elif type(value.get("type")) is not str:
            for key, item in value.items():
                _find_tensors(item, f"{label}.{key}", found)


def _op_type(name: str) -> str:
    """`exp` of `Torch.exp.0.forward`, and `Linear` of `Module.fc1.Linear.forward.0`."""
    for part in reversed(name.rsplit(".", 3)):
        if not part.isdecimal() and part not in ("forward", "backward", "parameters_grad", "debug"):
            return part
    return name


def _execution_order(names: list[str]) -> list[str]:
    """File order, with each module's parameter gradients after the backward calls that led to them."""
    if all(map(operator.lt, names, names[1:])) and _backward_comes_first(names):
        raise UnreadableError(
            "its keys were sorted, which loses the order of execution; use the file as msprobe wrote it"
        )
    gradients = [index for index, name in enumerate(names) if ".parameters_grad" in name and _GRADIENTS.search(name)]
    if not gradients:
        return names
    position = {name: index for index, name in enumerate(names)}
    backward = [index for index, name in enumerate(names) if ".backward" in name]
    last_backward = {names[index].rpartition(".backward")[0]: index for index in backward}
    end_of_run: dict[int, int] = {}  # of operators' backward calls
    for index in reversed(backward):
        if names[index].endswith(".backward"):
            end_of_run[index] = end_of_run.get(index + 1, index)

    places: list[float] = list(range(len(names)))
    for index in gradients:
        module, _, number = names[index].rpartition(".parameters_grad")
        if number:
            # It is recorded when computed, which is just before the record of the gradient that it came from.
            if names[index + 1 : index + 2] == [f"{module}.backward{number}"]:
                places[index] = index + 1.5
            continue
        # Versions up to 8.3 leave it behind the module's forward call, which follows the operators inside.
        inner = names[max(0, position.get(f"{module}.forward.0", index) - 1)]
        computed = position.get(inner.removesuffix(".forward") + ".backward", -1)
        returned = last_backward.get(module, -1)
        # A module whose input needs no gradient has its backward record before those of its operators.
        after = end_of_run[computed] if computed > returned else returned
        if after < 0:
            after = backward[-1] if backward else len(names)
        places[index] = max(index, after + 0.5)
    return [names[index] for index in sorted(range(len(names)), key=places.__getitem__)]


def _backward_comes_first(sorted_names: list[str]) -> bool:
    return not {name.replace(".backward", ".forward") for name in sorted_names if ".backward" in name}.isdisjoint(
        sorted_names
    )

"""The text of msprobe's `dump.json`, as a list of tensors in the order of execution."""

import json
import math
import operator
import re
import sys
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.model import Direction, Tensor
from dumpwatch.sources import reported
from dumpwatch.sources.msprobe.names import children_first
from dumpwatch.sources.msprobe.names import op_type as op_type_of
from dumpwatch.table import Catalog, Rows

MAX_BYTES = 1 << 30
MAX_LABEL_LENGTH = 1000
"""Of a tensor's place in its record, such as `output.0.logits`. This bounds the nesting too."""

# msprobe writes bare NaN and Infinity, which msgspec refuses, and Python's json takes several times the time and
# memory. So they become two arbitrary numbers, far beyond float32 but not so large that they parse slowly. No name has
# these words before a comma or a bracket, and in any other string the digits do no harm.
_NAN, _INFINITY = 1.6180339887498947e200, 1.4142135623730951e200
_BARE = [
    (re.compile(word + r"(?=\s*[,\]}])"), repr(number)) for word, number in (("NaN", _NAN), ("Infinity", _INFINITY))
]

_BATCH = 100
_MOMENTS = ("Max", "Min", "Mean", "Norm")
_MODULES = ("Module.", "Cell.")
_GRADIENTS = re.compile(r"\.parameters_grad(\.\d+)?\Z")
_INPUTS = ("input_args", "input_kwargs", "input", "parameters")
_ABSENT = math.nan
"""Stands for a key that a tensor lacks, which is not the same as null."""
_FLAG = "is_nan"
"""All that task `nan_check` records. It belongs to a call in msprobe 26.2, and to a tensor in later versions."""


class _File(Struct):
    data: dict[str, Raw]  # decoded one at a time, so that memory holds little more than the text
    task: Any = None
    framework: Any = None


class Dump(Struct, frozen=True):
    calls: int
    rows: Rows
    """In the order of execution, which `sequence` counts."""
    files: list[object]
    """Per row: its `data_name`, or None."""
    gradients: list[int]
    """The rows of `parameters_grad` records."""
    returned: int
    """How many rows precede those of the modules that have not returned yet."""


def parse(text: str, catalog: Catalog) -> Dump:
    """Raises IncompleteError if the text is cut off and UnreadableError if it is malformed."""
    for word, number in _BARE:
        text = word.sub(number, text)
    try:
        flattener = _Flattener(catalog, msgspec.json.decode(text, type=_File))
        flattener.walk()
    except RecursionError:
        raise UnreadableError("the JSON is nested too deeply") from None
    except msgspec.ValidationError as error:
        raise UnreadableError(f"not a dump.json of msprobe: {error}") from None
    except msgspec.DecodeError as error:
        if "truncated" in str(error) or not text[-4096:].rstrip().endswith("}"):
            raise IncompleteError("the JSON is cut off") from None
        raise UnreadableError(str(error)) from None
    del text  # the rows take about as much memory again
    return flattener.dump()


def record(text: str, name: str) -> dict[str, Any]:
    """One call's record, without the work of parsing the others. It is empty if there is no readable one."""
    start = re.search(rf'"{re.escape(name)}"\s*:\s*(?={{)', text)
    try:
        return json.JSONDecoder().raw_decode(text, start.end())[0] if start else {}
    except (ValueError, RecursionError):
        return {}


class _Flattener:
    """Walks the records, and turns the tensors that it finds into columns a batch at a time, which is faster."""

    def __init__(self, catalog: Catalog, file: _File) -> None:
        self._catalog = catalog
        self._file = file
        self._layouts: dict[tuple[Any, ...], int] = {}
        self._tensors: list[Tensor] = []
        self._gradients: list[int] = []
        self._calls = self._returned = 0
        self._batch: list[dict[str, Any]] = []
        keys = (*_MOMENTS, "requires_grad", "data_name", "layout", *([_FLAG] if file.task == "nan_check" else []))
        self._columns: dict[str, list[Any]] = {key: [] for key in keys}
        self._flagged: list[tuple[range, bool]] = []
        """The rows of each call that the device was asked about, and whether it reported an overflow."""

    def walk(self) -> None:
        file = self._file
        if file.task == "structure":
            raise UnreadableError("msprobe's task `structure` records no values; use the task `statistics`")
        decode = msgspec.json.Decoder(dict[str, Any] | None).decode
        open_calls = []
        gradients = self._gradients
        outputs = False
        for name in _execution_order(list(file.data)):
            saved = name.endswith(".debug")  # a value that the script saved itself, of any structure
            record = {"output": msgspec.json.decode(file.data[name])} if saved else decode(file.data[name]) or {}
            if ".parameters_grad" in name and _GRADIENTS.search(name):
                first = len(self._tensors)
                self._add_gradients(name, record)
                gradients += range(first, len(self._tensors))
            elif "output" not in record and name.startswith(_MODULES):
                open_calls.append((name, record))  # msprobe moves such a record to the end when the module returns
            else:
                outputs = outputs or "output" in record
                self._add_call(name, record)
            if len(self._batch) > _BATCH:
                self._end_batch()
        returned = len(self._tensors)
        for name, record in open_calls:
            self._add_call(name, record)
        self._end_batch()
        # If no call has an output, then only inputs are being dumped, and there is nothing to wait for.
        self._returned, self._calls = returned if outputs else len(self._tensors), len(file.data)
        if self._has_only_checksums():
            raise UnreadableError("it holds only checksums, which hide NaN; set msprobe's summary_mode to `statistics`")
        file.data.clear()

    def dump(self) -> Dump:
        return Dump(self._calls, self._rows(), self._columns["data_name"], self._gradients, self._returned)

    def _add_call(self, name: str, record: dict[str, Any]) -> None:
        op_type, slot, first = op_type_of(name), 0, len(self._tensors)
        for field in _INPUTS:
            if value := record.get(field):
                slot = self._add(op_type, name, "input", slot, value, field)
        slot = self._add(op_type, name, "output", 0, record.get("output"), "output")
        if (flag := record.get(_FLAG)) is not None:
            if flag:  # a row for the device's report, which is no tensor
                self._add(op_type, name, "output", slot, {"dtype": "", "shape": []}, _FLAG)
            self._flagged.append((range(first, len(self._tensors)), bool(flag)))

    def _add_gradients(self, name: str, record: dict[str, Any]) -> None:
        op_type, slot = op_type_of(name), 0
        for parameter, value in record.items():
            gradient = value[0] if type(value) is list and len(value) == 1 else value
            # Old versions keep a null in the place of a gradient that is yet to come.
            slot = max(slot + 1, self._add(op_type, name, "output", slot, gradient, parameter))

    def _add(self, op_type: str, name: str, io: Direction, slot: int, value: Any, label: str) -> int:
        """Add the tensors in a value. Returns the next free slot."""
        if len(label) > MAX_LABEL_LENGTH:
            raise UnreadableError(f"a tensor's place in its record is longer than {MAX_LABEL_LENGTH} characters")
        if type(value) is list:
            for index, item in enumerate(value):
                slot = self._add(op_type, name, io, slot, item, f"{label}.{index}")
        elif type(value) is dict:
            # Keyword arguments may be called `dtype` or `type` too, but their values are never bare strings.
            if type(value.get("dtype")) is str and "shape" in value:
                self._tensors.append(Tensor(0, op_type, name, io, slot, sys.intern(label)))
                self._batch.append(value)
                return slot + 1
            if type(value.get("type")) is not str:
                for key, item in value.items():
                    slot = self._add(op_type, name, io, slot, item, f"{label}.{key}")
        return slot

    def _end_batch(self) -> None:
        for key, column in self._columns.items():
            if key == "layout":
                column += map(self._layout, self._batch)
            else:
                column += map(dict.get, self._batch, repeat(key), repeat(_ABSENT if key in _MOMENTS else None))
        self._batch.clear()

    def _layout(self, tensor: dict[str, Any]) -> int:
        dtype, shape = tensor["dtype"], tensor["shape"]
        try:
            return self._layouts[dtype, *shape]
        except (KeyError, TypeError):
            if type(shape) is not list or not all(type(length) is int for length in shape):
                return reported.layout_id(self._catalog, dtype, (-1,))  # a nested or symbolic tensor
            return self._layouts.setdefault((dtype, *shape), reported.layout_id(self._catalog, dtype, tuple(shape)))

    def _rows(self) -> Rows:
        rows = table.blank(len(self._tensors))
        said_nan, null = {}, np.zeros(len(rows), bool)
        for key, name in zip(_MOMENTS, reported.MOMENTS, strict=True):
            given = self._columns[key]
            try:
                values = np.fromiter(given, np.float64, len(given))
            except (TypeError, ValueError, OverflowError):
                raise UnreadableError(f"a tensor's {key} is not a number") from None
            said_nan[name] = np.abs(values) == _NAN
            # Tools that insist on strict JSON turn the bare words into strings.
            for row in np.flatnonzero(np.isnan(values)).tolist():
                null[row] |= given[row] is None
                said_nan[name][row] = given[row] is not None and given[row] is not _ABSENT
            values[said_nan[name]] = np.nan
            values[np.abs(values) == _INFINITY] *= np.inf
            rows[name] = values
        rows["sequence"] = np.arange(len(rows))
        rows["tensor"] = self._catalog.tensors.ids(self._tensors)
        rows["layout"] = self._columns["layout"]
        rows["flags"] = np.fromiter(map(bool, self._columns["requires_grad"]), bool) * table.REQUIRES_GRAD
        if self._file.framework == "mindspore" and null.any():
            said_nan["max"] |= null & self._must_have_numbers(rows)
        if _FLAG in self._columns:
            said_nan["max"] |= np.fromiter(map(bool, self._columns[_FLAG]), bool)
            rows["nan"][[flag == 0 for flag in self._columns[_FLAG]]] = 0
        self._apply_flags(rows)
        reported.interpret(rows, said_nan, self._catalog)
        rows["flags"][[own[-1] for own, overflowed in self._flagged if overflowed]] = table.OVERFLOW_RECORD
        return rows

    def _must_have_numbers(self, rows: Rows) -> NDArray[np.bool_]:
        """The rows whose null is NaN, as msprobe spells it for MindSpore's static graphs.

        Otherwise it leaves all numbers out only for complex tensors, and for empty ones, which hold no NaN anyway.
        """
        is_real = np.array([not layout.dtype.startswith("complex") for layout in self._catalog.layouts.values])
        blank = np.isnan([rows[name] for name in reported.MOMENTS]).all(axis=0)
        return np.asarray(is_real[rows["layout"]] & blank)

    def _apply_flags(self, rows: Rows) -> None:
        """The device's flag is set by any step of a call, so it shows an overflow and not that a result holds NaN."""
        for number, (own, overflowed) in enumerate(self._flagged):
            rows["task"][own.start : own.stop] = number
            if not overflowed:
                outputs = [row for row in own if self._tensors[row].io == "output"]
                rows["nan"][outputs] = rows["pos_inf"][outputs] = rows["neg_inf"][outputs] = 0

    def _has_only_checksums(self) -> bool:
        """As with the summary mode `xor`. The mode `md5` gives the numbers too."""
        if any(given is not _ABSENT for given in self._columns["Max"]) or any(self._columns["data_name"]):
            return False
        return any(b'"md5"' in bytes(record) for record in self._file.data.values())


def _execution_order(names: list[str]) -> list[str]:
    """File order, with each module's parameter gradients after the backward calls that led to them."""
    if all(map(operator.lt, names, names[1:])) and _backward_comes_first(names):
        raise UnreadableError(
            "its keys were sorted, which loses the order of execution; use the file as msprobe wrote it"
        )
    gradients = [index for index, name in enumerate(names) if ".parameters_grad" in name and _GRADIENTS.search(name)]
    if not gradients:
        return children_first(names)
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

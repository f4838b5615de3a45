"""The text of msprobe's `dump.json`, as a list of tensors in the order of execution."""

import functools
import json
import math
import re
import sys
from itertools import compress, count, repeat, starmap
from operator import attrgetter, lt
from typing import Any, BinaryIO

import msgspec
import numpy as np
from msgspec import UNSET, Raw, Struct, UnsetType
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.files import text
from dumpwatch.model import Tensor
from dumpwatch.sources import reported
from dumpwatch.sources.msprobe.names import children_first, op_type
from dumpwatch.table import Catalog, Rows

MAX_BYTES = 1 << 30
MAX_LABEL_LENGTH = 1000
"""Of a tensor's place in its record, such as `output.0.logits`. This bounds the nesting too."""

# msprobe writes bare NaN and Infinity, which msgspec refuses, and Python's json takes several times the time and
# memory. So they become two arbitrary numbers, far beyond float32 but not so large that they parse slowly. No name has
# these words before a comma or a bracket, and in any other string the digits do no harm.
_NAN, _INFINITY = 1.6180339887498947e200, 1.4142135623730951e200
_BARE = [
    (word[:1], re.compile(word + rb"(?=\s*[,\]}])"), b"%r" % number)
    for word, number in ((b"NaN", _NAN), (b"Infinity", _INFINITY))
]

_PIECE_BYTES = 1 << 16
_BATCH = 100
_MOMENTS = ("Max", "Min", "Mean", "Norm")
_MODULES = ("Module.", "Cell.")
_GRADIENTS = re.compile(r"\.parameters_grad(\.\d+)?\Z")
_INPUTS = ("input_args", "input_kwargs", "input", "parameters")
_ABSENT = math.nan
"""Stands for a key that a tensor lacks, which is not the same as null."""
_FLAG = "is_nan"
"""All that task `nan_check` records. It belongs to a call in msprobe 26.2, and to a tensor in later versions."""


class _Leaf(Struct, gc=False):
    """An object that holds no tensors: a tensor itself if it has `dtype` and `shape`, or else a plain value."""

    type: str
    dtype: str | UnsetType = UNSET
    shape: tuple[int, ...] | UnsetType = UNSET
    Max: Any = _ABSENT
    Min: Any = _ABSENT
    Mean: Any = _ABSENT
    Norm: Any = _ABSENT
    requires_grad: Any = None
    data_name: Any = None
    is_nan: Any = None


_Leaves = list[_Leaf | list[_Leaf | None] | None]
_USUAL_RECORD = msgspec.json.Decoder(dict[str, _Leaves | dict[str, _Leaves | _Leaf | None] | int | bool | None])
"""Nearly every record has this form, in which msgspec decodes it a third faster."""
_ANY_RECORD = msgspec.json.Decoder(dict[str, Any] | None)


class _File(Struct):
    data: dict[str, Raw]  # decoded one at a time, so that memory holds little more than the text
    task: Any = None
    framework: Any = None


class Dump(Struct, frozen=True):
    calls: int
    rows: Rows
    """In the order of execution, which `sequence` counts."""
    files: dict[int, str]
    """The `data_name` of each row that has one."""
    gradients: list[int]
    """The rows of `parameters_grad` records."""
    returned: int
    """How many rows precede those of the modules that have not returned yet."""


def load(file: BinaryIO, size: int = MAX_BYTES) -> bytearray:
    """At most so many bytes of a file as strict JSON. They are changed piece by piece, so memory holds them once."""
    content = bytearray()
    rest: list[bytes] = []
    while size > 0 and (piece := file.read(min(size, _PIECE_BYTES))):
        size -= len(piece)
        whole, comma, begun = piece.rpartition(b",")  # so that no word is cut from what follows it
        if comma:
            content += _without_bare_words(b"".join([*rest, whole, comma]))
            rest.clear()
        rest.append(begun)
    content += _without_bare_words(b"".join(rest))
    return content


def _without_bare_words(piece: bytes) -> bytes:
    for initial, word, number in _BARE:
        if initial in piece:  # one letter is found many times faster than a word
            piece = word.sub(number, piece)
    return piece


def parse(content: bytes | bytearray, catalog: Catalog) -> Dump:
    """Takes what `load` gives. Raises IncompleteError if the text is cut off and UnreadableError if it is malformed."""
    if not content.isascii():
        content = text(bytes(content)).encode()
    try:
        flattener = _Flattener(catalog, msgspec.json.decode(content, type=_File))
        flattener.walk()
    except RecursionError:
        raise UnreadableError("the JSON is nested too deeply") from None
    except msgspec.ValidationError as error:
        raise UnreadableError(f"not a dump.json of msprobe: {error}") from None
    except msgspec.DecodeError as error:
        if "truncated" in str(error) or not content[-4096:].rstrip().endswith(b"}"):
            raise IncompleteError("the JSON is cut off") from None
        raise UnreadableError(str(error)) from None
    del content  # the rows take about as much memory again
    return flattener.dump()


def record(content: str, name: str) -> dict[str, Any]:
    """One call's record, without the work of parsing the others. It is empty if there is no readable one."""
    start = re.search(rf'"{re.escape(name)}"\s*:\s*(?={{)', content)
    try:
        return json.JSONDecoder().raw_decode(content, start.end())[0] if start else {}
    except (ValueError, RecursionError):
        return {}


def _decode(name: str, raw: Raw) -> dict[str, Any]:
    if name.endswith(".debug"):  # a value that the script saved itself, of any structure
        return {"output": msgspec.json.decode(raw)}
    try:
        return _USUAL_RECORD.decode(raw)
    except msgspec.ValidationError:
        return _ANY_RECORD.decode(raw) or {}


def _as_tensor(given: dict[str, Any]) -> _Leaf:
    """For a tensor in a record of an unusual form. A nested or symbolic tensor has no shape in whole numbers."""
    shape = given["shape"]
    is_plain = type(shape) is list and all(type(length) is int for length in shape)
    return msgspec.convert(given | {"type": "", "shape": shape if is_plain else [-1]}, _Leaf)


class _Place(dict[str | int, "_Place"]):
    """A place in a record, and by key or index those inside it. Records share them, so each label is made once."""

    __slots__ = ("label",)

    def __init__(self, label: str = "") -> None:
        if len(label) > MAX_LABEL_LENGTH:
            raise UnreadableError(f"a tensor's place in its record is longer than {MAX_LABEL_LENGTH} characters")
        self.label = sys.intern(label)

    def __missing__(self, key: str | int) -> "_Place":
        return self.setdefault(key, _Place(f"{self.label}.{key}" if self.label else str(key)))


class _Flattener:
    """Walks the records, and turns the tensors that it finds into columns a batch at a time, which is faster."""

    def __init__(self, catalog: Catalog, file: _File) -> None:
        self._catalog = catalog
        self._file = file
        self._layout = functools.cache(functools.partial(reported.layout_id, catalog))
        self._top = _Place()
        self._labels: list[str] = []
        self._batch: list[_Leaf] = []
        keys = (*_MOMENTS, "requires_grad", "data_name", *([_FLAG] if file.task == "nan_check" else []))
        self._columns: dict[str, list[Any]] = {key: [] for key in keys}
        self._layouts: list[int] = []
        self._names: list[str] = []
        self._bounds = [0]
        """The rows at which each of the named calls begins, has its first output, and ends."""
        self._gradients: dict[int, int] = {}
        """The rows of `parameters_grad` records, and their slots."""
        self._calls = self._returned = 0
        self._flagged: list[tuple[range, bool]] = []
        """The rows of each call that the device was asked about, and whether it reported an overflow."""

    def walk(self) -> None:
        file = self._file
        if file.task == "structure":
            raise UnreadableError("msprobe's task `structure` records no values; use the task `statistics`")
        open_calls = []
        outputs = False
        for name in _execution_order(list(file.data)):
            record = _decode(name, file.data[name])
            if ".parameters_grad" in name and _GRADIENTS.search(name):
                self._add_gradients(name, record)
            elif "output" not in record and name.startswith(_MODULES):
                open_calls.append((name, record))  # msprobe moves such a record to the end when the module returns
            else:
                outputs = outputs or "output" in record
                self._add_call(name, record)
            if len(self._batch) > _BATCH:
                self._end_batch()
        returned = len(self._labels)
        for name, record in open_calls:
            self._add_call(name, record)
        self._end_batch()
        # If no call has an output, then only inputs are being dumped, and there is nothing to wait for.
        self._returned, self._calls = returned if outputs else len(self._labels), len(file.data)
        if self._has_only_checksums():
            raise UnreadableError("it holds only checksums, which hide NaN; set msprobe's summary_mode to `statistics`")
        file.data.clear()

    def dump(self) -> Dump:
        names = self._columns["data_name"]
        files = {row: name for row, name in compress(enumerate(names), names) if type(name) is str}
        return Dump(self._calls, self._rows(), files, list(self._gradients), self._returned)

    def _add_call(self, name: str, record: dict[str, Any]) -> None:
        for field in _INPUTS:
            if value := record.get(field):
                self._add(value, self._top[field])
        first_output = len(self._labels)
        self._add(record.get("output"), self._top["output"])
        if (flag := record.get(_FLAG)) is not None:
            if flag:  # a row for the device's report, which is no tensor
                self._add(_Leaf("", "", ()), self._top[_FLAG])
            self._flagged.append((range(self._bounds[-1], len(self._labels)), bool(flag)))
        self._names.append(name)
        self._bounds += first_output, len(self._labels)

    def _add_gradients(self, name: str, record: dict[str, Any]) -> None:
        first_output, slot = len(self._labels), 0
        for parameter, value in record.items():
            first = len(self._labels)
            self._add(value[0] if type(value) is list and len(value) == 1 else value, self._top[parameter])
            rows = range(first, len(self._labels))
            self._gradients.update(zip(rows, count(slot)))
            slot += max(1, len(rows))  # old versions keep a null in the place of a gradient that is yet to come
        self._names.append(name)
        self._bounds += first_output, len(self._labels)

    def _add(self, value: Any, place: _Place) -> None:
        """Add the tensors in a value."""
        if type(value) is _Leaf:
            if value.dtype is not UNSET and value.shape is not UNSET:
                self._labels.append(place.label)
                self._batch.append(value)
        elif type(value) is list:
            for index, item in enumerate(value):
                self._add(item, place[index])
        elif type(value) is dict:
            # Keyword arguments may be called `dtype` or `type` too, but their values are never bare strings.
            if type(value.get("dtype")) is str and "shape" in value:
                self._add(_as_tensor(value), place)
            elif type(value.get("type")) is not str:
                for key, item in value.items():
                    self._add(item, place[key])

    def _end_batch(self) -> None:
        for key, column in self._columns.items():
            column += map(attrgetter(key), self._batch)
        self._layouts += starmap(self._layout, map(attrgetter("dtype", "shape"), self._batch))
        self._batch.clear()

    def _tensors(self) -> list[Tensor]:
        bounds = np.array(self._bounds)
        side = np.arange(len(bounds) - 1).repeat(np.diff(bounds))  # a call's inputs, or else its outputs
        slots = np.arange(len(side)) - bounds[side]
        slots[list(self._gradients)] = list(self._gradients.values())
        op_types, nodes = (
            np.fromiter(column, object)[side // 2].tolist() for column in (map(op_type, self._names), self._names)
        )
        directions = np.array(["input", "output"], object)[side % 2].tolist()
        return list(map(Tensor, repeat(0), op_types, nodes, directions, slots.tolist(), self._labels))

    def _rows(self) -> Rows:
        rows = table.blank(len(self._labels))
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
        rows["tensor"] = self._catalog.tensors.ids(self._tensors())
        rows["layout"] = self._layouts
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
                outputs = [row for row in own if self._catalog.tensors[rows["tensor"][row]].io == "output"]
                rows["nan"][outputs] = rows["pos_inf"][outputs] = rows["neg_inf"][outputs] = 0

    def _has_only_checksums(self) -> bool:
        """As with the summary mode `xor`. The mode `md5` gives the numbers too."""
        if any(given is not _ABSENT for given in self._columns["Max"]) or any(self._columns["data_name"]):
            return False
        return any(b'"md5"' in bytes(record) for record in self._file.data.values())


def _execution_order(names: list[str]) -> list[str]:
    """File order, with each module's parameter gradients after the backward calls that led to them."""
    if all(map(lt, names, names[1:])) and _backward_comes_first(names):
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

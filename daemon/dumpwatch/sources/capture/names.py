"""The names, meanings and forms that a capture's file declares, in the catalog's terms."""

from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from dumpwatch import roles, table
from dumpwatch.capture import format
from dumpwatch.errors import UnreadableError
from dumpwatch.model import Direction, Tensor
from dumpwatch.roles import Declaration, Fact, Frame, Role, Weight
from dumpwatch.sources import reported
from dumpwatch.table import Catalog, Rows

MAX_KEYS = 2_000_000
"""In one file."""
MAX_FEEDERS = 4096

Index = Annotated[int, Meta(ge=0)]
Text = Annotated[str, Meta(max_length=4096)]

_ROLES: dict[str | None, Role] = {
    "batch": Role.BATCH,
    "activation": Role.ACTIVATION,
    "gradient": Role.GRADIENT,
    "loss": Role.LOSS,
    "weight": Role.WEIGHT,
    "weight_gradient": Role.GRADIENT,
    "statistic": Role.RUNNING_STATISTICS,
}
_MARKS = {
    "backward": roles.BACKWARD | roles.DERIVATIVE,
    "batch": roles.HOLDS_BATCH,
    "leftover": roles.LEFTOVER,
    "state": roles.HOLDS_STATE,
    "trained": roles.TRAINED,
    "update": roles.UPDATE | roles.BACKWARD,
    "weight": roles.HOLDS_WEIGHT,
}
_FACT_MARKS = {Fact.LOSS_SCALE: roles.IS_SCALE, Fact.APPLIED: roles.UPDATE, Fact.RATE: roles.IS_RATE}
_FACTS = {fact.value: fact for fact in Fact}
_FEEDERS = {format.CONSTANT: roles.CONSTANT}
_GATHERING = ("loss", "weight_gradient", "statistic", "weight")
"""Each trace feeds these from calls of its own, and ranks differ, so they keep all the edges that they were given."""


class _Series(Struct):
    key: Index
    role: Text | None = None
    fact: Text | None = None
    marks: list[Text] = []
    name: Text | None = None
    module: Text | None = None
    stack: Index | None = None
    feeders: list[Index | Text] | None = None
    forward: Text | None = None
    arguments: dict[Text, Text] = {}
    output_of: list[Text] = []
    same_as: Index | None = None
    gradient: Index | None = None
    before: Index | None = None
    change: Index | None = None
    rate: Index | None = None
    applied: Index | None = None
    shard: bool = False


class _Form(Struct):
    columns: tuple[str, ...]
    type: Literal["float32", "float64"]
    series: list[Index]
    layout: list[Index]
    layouts: list[tuple[Text, tuple[int, ...]]]


class _Frame(Struct):
    keys: list[tuple[Text, Text, Direction, Annotated[int, Meta(ge=0, lt=1 << 31)], Text]] = []
    stacks: list[list[tuple[Text, Annotated[int, Meta(ge=0, lt=1 << 31)], Text]]] = []
    series: list[_Series] = []
    forms: list[_Form] = []


class Form(Struct, frozen=True):
    """The rows of a section, without their numbers."""

    columns: tuple[str, ...]
    dtype: np.dtype[np.floating]
    rows: Rows
    facts: list[Fact | None]

    @property
    def size(self) -> int:
        return len(self.columns) * len(self.rows) * self.dtype.itemsize


class Names:
    def __init__(self, catalog: Catalog) -> None:
        self.forms: list[Form] = []
        self.number_layout = reported.layout_id(catalog, "float64", ())
        self._catalog = catalog
        self._tensors: list[int] = []
        self._stacks: list[tuple[Frame, ...]] = []

    def add(self, content: memoryview) -> None:
        """Raises UnreadableError."""
        try:
            frame = msgspec.json.decode(content, type=_Frame)
            if len(self._tensors) + len(frame.keys) > MAX_KEYS:
                raise UnreadableError(f"it names more than {MAX_KEYS:,} tensors")
            self._tensors += self._catalog.tensors.ids([Tensor(0, *key) for key in frame.keys])
            self._stacks += [tuple(Frame(*line) for line in lines) for lines in frame.stacks]
            for series in frame.series:
                self._catalog.declare(self._tensors[series.key], self._declaration(series))
            self.forms += map(self._form, frame.forms)
        except (msgspec.DecodeError, IndexError, RecursionError, UnicodeError) as error:
            raise UnreadableError(f"its names are malformed: {error}") from error

    def negation_of(self, tensors: NDArray[np.int32]) -> NDArray[np.int32]:
        """For gradients, and for `applied`: the facts that a step has in their place when there was none."""
        known, which = np.unique(tensors, return_inverse=True)
        return np.array([self._negation(tensor) for tensor in known.tolist()], np.int32)[which]

    def _negation(self, tensor: int) -> int:
        node, own = self._catalog.tensors[tensor].node, self._catalog.declarations.get(tensor, Declaration())
        skipped = own.fact == Fact.APPLIED
        node = node.replace("applied", "skipped") if skipped else f"{node.removesuffix('.grad')}.no_gradient"
        negation = self._catalog.tensors.id(Tensor(0, "Scalar", node, "output", 0))
        # A step without a gradient is still one that trains.
        fact, marks = (Fact.SKIPPED, 0) if skipped else (Fact.NO_GRADIENT, roles.BACKWARD)
        self._catalog.declare(
            negation, Declaration(fact=fact, marks=roles.IS_PARAMETER | marks, concerns=tensor, module=own.module)
        )
        return negation

    def _tensor(self, key: int | None) -> int | None:
        return None if key is None else self._tensors[key]

    def _declaration(self, series: _Series) -> Declaration:
        """What a later version may add is passed over."""
        tensor, fact = self._tensors[series.key], _FACTS.get(series.fact or "")
        role, marks = _ROLES.get(series.role, Role.UNKNOWN), 0
        for mark in series.marks:
            marks |= _MARKS.get(mark, 0)
        if series.fact and not series.role:
            marks |= roles.IS_PARAMETER | (_FACT_MARKS.get(fact, 0) if fact else 0)
        weight = None
        if role == Role.WEIGHT:
            links = (series.before, series.gradient, series.rate, series.applied, series.change)
            before, gradient, rate, update, change = map(self._tensor, links)
            weight = Weight(tensor, before, gradient, rate, update, change, series.shard)
        return Declaration(
            role=role,
            marks=marks,
            name=series.name,
            weight=weight,
            feeders=self._feeders(tensor, series),
            forward=series.forward,
            module=series.module,
            frames=() if series.stack is None else self._stacks[series.stack],
            fact=fact,
            concerns=self._tensor(series.same_as),
            arguments=tuple(series.arguments.items()),
            output_of=tuple(series.output_of),
        )

    def _feeders(self, tensor: int, series: _Series) -> tuple[int, ...] | None:
        given = series.feeders or ()
        feeders = [
            _FEEDERS.get(each, roles.UNDUMPED) if isinstance(each, str) else self._tensors[each] for each in given
        ]
        if series.role not in _GATHERING:
            return None if series.feeders is None else tuple(feeders)
        earlier = self._catalog.declarations.get(tensor, Declaration()).feeders or ()
        return tuple(dict.fromkeys([*earlier, *feeders]))[-MAX_FEEDERS:] or None

    def _form(self, form: _Form) -> Form:
        if len(form.layout) != len(form.series) or form.columns not in format.COLUMNS:
            raise UnreadableError("a form's columns or layouts do not fit")
        layouts = np.array([reported.layout_id(self._catalog, *layout) for layout in form.layouts], np.int32)
        counts = np.array([reported.count_of(shape) for _, shape in form.layouts])
        tensors = [self._tensors[key] for key in form.series]
        declared = [self._catalog.declarations.get(tensor, Declaration()) for tensor in tensors]
        which = np.array([range(len(layouts))[at] for at in form.layout], np.intp)
        rows = table.blank(len(tensors))
        rows["tensor"], rows["layout"], rows["count"] = tensors, layouts[which], counts[which]
        # A loss is recorded because it was meant for a backward pass, even if none followed.
        rows["flags"] = [table.REQUIRES_GRAD * (each.role in (Role.LOSS, Role.WEIGHT)) for each in declared]
        return Form(form.columns, np.dtype(form.type).newbyteorder("<"), rows, [each.fact for each in declared])

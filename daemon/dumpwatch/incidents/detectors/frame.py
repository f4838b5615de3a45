"""A step as the detectors see it: the graph's answers as arrays, and the rows that they point to."""

import math
import zlib
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.findings import Finding
from dumpwatch.graph import Graph, Role
from dumpwatch.graph.model_graph import Landmarks
from dumpwatch.graph.operators import plain
from dumpwatch.incidents.detectors import points
from dumpwatch.model import Incident, Observation, Tensor
from dumpwatch.roles import Fact
from dumpwatch.stats.dtypes import LARGEST
from dumpwatch.table import Catalog, Points, Step, some

Ids = NDArray[np.intp]
"""Tensors by their numbers in the catalog, or rows by their places in a step; -1 for none."""
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

T = TypeVar("T")

NO_IDS: Ids = np.zeros(0, np.intp)

FLOWING = (Role.BATCH, Role.WEIGHT, Role.ACTIVATION, Role.LOSS, Role.GRADIENT)
RECTIFIERS = frozenset(["relu", "relu6", "inplacerelu", "gelu", "fastgelu", "silu", "hswish", "hardswish"])
RECTIFIERS |= {f"{name}activation" for name in ("gelu", "newgelu", "fastgelu", "quickgelu", "silu")}
STEP_FACTS = (
    *(Fact.APPLIED, Fact.SKIPPED, Fact.OPTIMIZER_STEPS, Fact.MICRO_BATCHES, Fact.CARRIED_GRADIENT, Fact.CHECKPOINT),
    *(Fact.BATCH_FINGERPRINT, Fact.BATCH_RECEIVED, Fact.DATA_PARALLEL),
    *(Fact.TRAINING_MODE, Fact.TRAINED_IN_EVAL, Fact.MODAL_MODULES_IN_EVAL, Fact.EVALUATIONS),
)
"""Those of which a step has a few rows, however large the model."""


def is_result(graph: Graph, number: int) -> bool:
    """Whether a tensor is the first output of a forward call. A backward call may have the same op type."""
    tensor = graph.calls.catalog.tensors[number]
    return tensor.io == "output" and tensor.slot == 0 and graph.forward_of(number) is None


def shows_any(places: Ids) -> bool:
    return len(places) > 0 and places.item(places.argmax()) >= 0


class Index:
    """What the detectors look up by tensor or layout, kept as long as the run's catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.rectifiers = NO_IDS
        self.largest: Floats = np.zeros(0)
        """By layout: the largest finite value of its type, or NaN for a type that is not a float."""
        self.half: Mask = np.zeros(0, np.bool_)
        self.places: Ids = np.full(1, -1)
        """Scratch space of -1, with one more element at the end for the id -1."""

    def refresh(self, graph: Graph) -> None:
        tensors, layouts = self.catalog.tensors.values, self.catalog.layouts.values
        known = len(self.places) - 1
        if known == len(tensors) and len(self.half) == len(layouts):
            return
        if known < len(tensors):
            op_types = [tensor.op_type for tensor in tensors[known:]]
            wanted = {op_type for op_type in set(op_types) if plain(op_type) in RECTIFIERS}
            new = [at for at, op_type in enumerate(op_types, known) if op_type in wanted and is_result(graph, at)]
            self.rectifiers = np.append(self.rectifiers, new) if new else self.rectifiers
            self.places = np.full(len(tensors) + 1, -1)
        if dtypes := [layout.dtype for layout in layouts[len(self.half) :]]:
            self.largest = np.append(self.largest, [LARGEST.get(dtype, math.nan) for dtype in dtypes])
            self.half = np.append(self.half, [dtype in ("float16", "bfloat16") for dtype in dtypes])


class Parts:
    """The tensors of one rank's model, by what they are for."""

    def __init__(self, graph: Graph, logged: Landmarks | None = None) -> None:
        """`logged` has the curves of a step that shows nothing else of the model."""
        self.version = graph.version
        self.shows = graph.shows
        self.logged = logged
        roles, self.landmarks = (np.zeros(0), logged) if logged else (graph.roles(), graph.landmarks())
        self.flowing = np.flatnonzero(np.isin(roles, FLOWING))
        """Batch, weights, activations, loss and gradients."""
        self.backward = roles[self.flowing] == Role.GRADIENT
        self.stored = roles[self.flowing] == Role.WEIGHT
        self.batch = roles[self.flowing] == Role.BATCH
        self.has_backward = bool(self.backward.any())
        weights = sorted(self.landmarks.weights, key=lambda weight: weight.value)
        fields = [(weight.value, weight.before, weight.gradient, weight.rate, weight.update) for weight in weights]
        numbers = [[-1 if number is None else number for number in five] for five in fields]
        self.table: Ids = np.array(numbers, np.intp).reshape(-1, 5).T.copy()
        self.weights: Ids = self.table[0]
        self.gradients: Ids = self.table[2]
        self.trained: Mask = (self.gradients >= 0) | (self.table[4] >= 0)
        self.loss = self.landmarks.loss
        singles = (self.loss, self.landmarks.scale, self.landmarks.gradient_norm, self.landmarks.rate)
        self.singles = [-1 if number is None else number for number in (*singles, *self.landmarks.more_losses)]
        self.facts = {} if logged else {number: fact for fact in STEP_FACTS for number in graph.facts(fact)}
        self.is_fact: Mask = np.zeros(max(self.facts, default=-1) + 2, np.bool_)
        """By tensor. The last element stands for all later ones."""
        self.is_fact[list(self.facts)] = True
        self.derived: dict[object, Any] = {}
        """What `Frame.once` has worked out."""


class WeightPrint(NamedTuple):
    """Checksums of the trained weights that a step shows."""

    which: int
    values: int


class _lazy(Generic[T]):
    """`functools.cached_property` without the lock that it takes in Python 3.11, a dozen times for every step."""

    def __init__(self, compute: Callable[["Frame"], T]) -> None:
        self._compute = compute

    def __get__(self, frame: "Frame", _: type) -> T:
        value = frame.__dict__[self._compute.__name__] = self._compute(frame)
        return value


class Frame:
    """Arrays named for a part of a weight have one element per `parts.weights`. NaN is absent or not finite."""

    def __init__(self, step: Step, index: Index, graph: Graph, parts: Parts) -> None:
        self.step, self.index, self.graph, self.parts = step, index, graph, parts
        self.rows = rows = step.rows
        self.shows = parts.shows
        # One element longer than the rows, so that the place -1 reads as NaN.
        self.magnitudes: Floats = np.empty(len(rows) + 1)
        """Per row: the largest absolute value, or the norm where the source gives no extremes."""
        own = np.fmax(-rows["min"], rows["max"], out=self.magnitudes[:-1])
        np.copyto(own, rows["l2"], where=own != own)
        self.non_finite: Mask = np.zeros(len(rows) + 1, np.bool_)
        self.is_finite = not some(signs := rows["flags"] & table.NON_FINITE)
        self.magnitudes[-1] = math.nan
        if not self.is_finite:
            self.non_finite[:-1] = signs
            self.magnitudes[self.non_finite] = math.nan

        self.flowing = self.rectifiers = self.values = self.befores = NO_IDS
        self.gradients = self.rates = self.updates = NO_IDS
        self.loss_row = self.scale_row = self.norm_row = self.rate_row = -1
        self.more_loss_rows: list[int] = []
        self.training = True
        """False for evaluation, which has no backward pass where other steps have one."""
        self.ruined = self.overflowed = False
        """Whether the loss or a weight is not finite, and whether a gradient is not."""
        self.has_values = self.has_gradients = False
        """Whether the step shows any weight, and any gradient of one."""
        if len(parts.flowing) or max(parts.singles) >= 0 or len(parts.weights) or len(index.rectifiers):
            self._locate()

    def _locate(self) -> None:
        places, parts = self.index.places, self.parts
        tensors = self.rows["tensor"].astype(np.intp)
        places[tensors] = np.arange(len(tensors))  # of several copies that a loop wrote, the last stays
        self.flowing, self.rectifiers = places[parts.flowing], places[self.index.rectifiers]
        if len(parts.weights):
            self.values, self.befores, self.gradients, self.rates, self.updates = places[parts.table]
        singles = map(places.item, parts.singles)
        self.loss_row, self.scale_row, self.norm_row, self.rate_row, *self.more_loss_rows = singles
        places[tensors] = -1
        self.training = not parts.has_backward or shows_any(self.flowing[parts.backward])
        if not self.is_finite:
            # A stored mask passes for a frozen weight, and its minus infinity is no ruin.
            masks = self.rows["flags"][self.values] & table.NON_FINITE == table.NEG_INF
            self.values[masks & ~parts.trained] = -1
            self.ruined = bool(self.non_finite[self.loss_row] or self.non_finite[self.values].any())
            self.overflowed = bool(self.non_finite[self.gradients].any())
        self.has_values, self.has_gradients = shows_any(self.values), shows_any(self.gradients)

    def once(self, derive: Callable[["Frame"], T]) -> T:
        """What a detector works out from the graph, kept until that changes."""
        if derive not in self.parts.derived:
            self.parts.derived[derive] = derive(self)
        return self.parts.derived[derive]  # type: ignore[no-any-return]

    def places(self, ids: Ids) -> Ids:
        """The last row of each of these tensors."""
        scratch, tensors = self.index.places, self.rows["tensor"].astype(np.intp)
        scratch[tensors] = np.arange(len(tensors))
        found = scratch[ids]
        scratch[tensors] = -1
        return found

    @_lazy
    def facts(self) -> dict[Fact, dict[int, float]]:
        """What the step states of itself: for each of `STEP_FACTS` that it has, the values by their rows, in order."""
        found: dict[Fact, dict[int, float]] = {}
        if self.parts.facts:
            tensors = self.rows["tensor"]
            places = self.parts.is_fact.take(tensors, mode="clip").nonzero()[0]
            columns = (places, tensors[places], self.rows["max"][places])
            for place, tensor, value in zip(*(column.tolist() for column in columns), strict=True):
                found.setdefault(self.parts.facts[tensor], {})[place] = value
        return found

    def total(self, fact: Fact) -> float:
        """The sum of a fact's values, which is 0 if the step has none."""
        return sum(self.facts[fact].values()) if fact in self.facts else 0

    @_lazy
    def weight_print(self) -> WeightPrint | None:
        shown = self.parts.trained & (self.values >= 0)
        if not shown.any():
            return None
        # float32 hides that sums differ in their last bits between the machines of a cluster.
        values = self.weight_statistics[:, shown].astype(np.float32)
        return WeightPrint(zlib.crc32(self.parts.weights[shown].tobytes()), zlib.crc32(values.tobytes()))

    @_lazy
    def loss(self) -> float:
        """The job's own: that of the whole batch, where it is split into micro-batches."""
        if self.loss_row < 0:
            return math.nan
        shown = [row for row in (self.loss_row, *self.more_loss_rows) if row >= 0]
        whole = (1 + len(self.more_loss_rows)) / len(shown) * self.parts.landmarks.loss_factor if self.training else 1
        return sum(map(self._value, shown)) * whole

    @_lazy
    def is_contested(self) -> bool:
        """Whether the loss is not meant to fall, as where two optimizers each have their own, in a GAN."""
        if len(self.facts.get(Fact.APPLIED, ())) < 2:
            return self.parts.landmarks.contested
        return bool(np.count_nonzero(self.graph.roles()[self.rows["tensor"]] == Role.LOSS) > 1)

    @_lazy
    def gradient_norm(self) -> float:
        """The job's own: without the loss scale, and before clipping where the dump shows that."""
        if self.norm_row >= 0:
            return self._value(self.norm_row)
        scale = self._value(self.scale_row) if self.parts.landmarks.scaled_gradients else 1
        return self._norm(self.gradients) / scale if scale and self.has_gradients else math.nan

    @_lazy
    def rate(self) -> float:
        """The job's learning rate, or the highest of the weights' own."""
        if self.rate_row >= 0 or not len(self.rates):
            return self._value(self.rate_row)
        return float(np.fmax.reduce(self.magnitudes[self.rates]))

    @_lazy
    def curve(self) -> Points:
        """The points of the steps that were skimmed before this one, and then its own if it shows any curve."""
        values = (self.loss, self.gradient_norm, self.rate, self._value(self.scale_row))
        signs = () if self.is_finite else self._signs()
        own = points.of_step(self.step.iteration, values, signs)
        passed = self.step.passed
        return np.concatenate([points.of_skimmed(passed, self.parts.landmarks), own]) if len(passed) else own

    @_lazy
    def lines(self) -> points.Lines:
        return points.lines(self.curve)

    def _signs(self) -> tuple[int, ...]:
        """For each curve, the non-finite flags of the rows that it is made of."""
        flags = np.append(self.rows["flags"] & table.NON_FINITE, 0)
        norm = flags[self.norm_row] if self.norm_row >= 0 else np.bitwise_or.reduce(flags[self.gradients])
        loss = np.bitwise_or.reduce(flags[[self.loss_row, *self.more_loss_rows]])
        return loss, norm & table.NAN or (norm and table.POS_INF), flags[self.rate_row], flags[self.scale_row]

    def _value(self, place: int) -> float:
        if place < 0 or self.non_finite[place]:
            return math.nan
        mean: float = self.rows["mean"].item(place)
        return self.rows["max"].item(place) if math.isnan(mean) else mean

    @_lazy
    def weight_norm(self) -> float:
        return self._norm(self.values) if self.has_values else math.nan

    def _norm(self, places: Ids) -> float:
        shown = places[places >= 0]
        if not self.is_finite and some(self.non_finite[shown]):
            return math.nan
        return math.hypot(*self.rows["l2"][shown].tolist())

    @_lazy
    def weight_statistics(self) -> Floats:
        return self.statistics(self.values)

    def statistics(self, places: Ids) -> Floats:
        """Minimum, maximum, mean and norm as four lines, with 0 for unknown. They mean nothing at the place -1."""
        rows = table.pick(self.rows, places)
        found = np.array([rows["min"], rows["max"], rows["mean"], rows["l2"]])
        return np.where(found == found, found + 0.0, 0.0)  # the sum turns -0 into 0

    def tensor(self, place: int) -> Tensor:
        return self.index.catalog.tensors[self.rows["tensor"][place]]

    def name(self, place: int) -> str:
        tensor = self.tensor(place)
        return f"{tensor.node} ({tensor.label})" if tensor.label else tensor.node

    def called(self, place: int) -> str:
        """The node of a row. One that is only numbered, as in a `Sequential`, has its type with it."""
        tensor = self.tensor(place)
        is_vague = tensor.node.rpartition(".")[2].isdigit() and plain(tensor.op_type) not in plain(tensor.node)
        return f"{tensor.op_type} {tensor.node}" if is_vague else tensor.node

    def observe(self, *places: int) -> tuple[Observation, ...]:
        return tuple(table.observe(self.index.catalog, self.step, place) for place in places if place >= 0)

    def operator(self, place: int) -> list[int]:
        """The rows of the operator that this row belongs to, inputs first."""
        node = self.tensor(place).node
        near = range(max(0, place - 16), min(len(self.rows), place + 16))
        return [other for other in near if self.tensor(other).node == node]

    def finding(self, kind: str, place: int, summary: str, **details: Any) -> Finding:
        """A warning that names the tensor of a row, dated from this step unless `details` say otherwise."""
        details = {"sequence": int(self.rows["sequence"][place])} | details
        return self.finding_of(kind, int(self.rows["tensor"][place]), summary, **details)

    def finding_of(self, kind: str, number: int, summary: str, **details: Any) -> Finding:
        """The same for a tensor of the catalog, which this step need not show."""
        step, tensor, code = self.step, self.index.catalog.tensors[number], self.graph.code(number)
        details = {"iteration": step.iteration, "last_iteration": step.iteration, "hits": 1} | details
        details.setdefault("severity", "warning")
        incident = Incident(
            kind=kind,
            rank=step.rank,
            ranks=(step.rank,),
            graph=tensor.graph,
            node=tensor.node,
            op_type=tensor.op_type,
            source=code.source,
            user_source=code.user_source,
            summary=summary,
            execution=step.execution,
            **details,
        )
        return Finding(incident=incident)

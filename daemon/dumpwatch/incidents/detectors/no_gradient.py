"""A weight asks for a gradient and shapes the loss, and has never had one."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct, field

from dumpwatch import table
from dumpwatch.findings import Finding
from dumpwatch.graph import operators
from dumpwatch.incidents.detectors.detector import Detector, PatientLimits, State, Steps
from dumpwatch.incidents.detectors.frame import Frame, Mask
from dumpwatch.incidents.detectors.memory import Ledger
from dumpwatch.incidents.detectors.wiring import Wiring
from dumpwatch.roles import DERIVATIVE, Fact

INQUIRIES = 2
"""So many steps of a launch are searched for what cuts a weight off."""
DETACHES = frozenset(["detach", "stopgradient", "data", "getdata", "tensor"])
FLAT = frozenset(["round", "sign", "floor", "ceil", "trunc", "heaviside"])
"""Their slope is 0 everywhere."""

_CHECKPOINT = (
    "It ran without a graph: under `no_grad`, or in a re-entrant checkpoint none of whose inputs needs a gradient."
)
_CHECKPOINT_ADVICE = (
    "Give the checkpoint `use_reentrant=False`, or take the call out of `no_grad`. "
    "If the weight is meant to be frozen, call `requires_grad_(False)` on it."
)
_ZEROS = "It is all zeros and so is its input, so neither it nor the weight before it can ever leave zero."
_ZEROS_ADVICE = "Initialise one of the two at random, as LoRA does its first matrix."
_FLAT_ADVICE = "Pass the gradient straight through, as `x + (x.round() - x).detach()` does."


class NoGradientLimits(PatientLimits, frozen=True, kw_only=True):
    patience: Steps = 7


class Cut(Struct, frozen=True):
    """Why a weight has no gradient."""

    reason: str
    advice: str | None
    call: int
    """Whose line of code to show."""


class NoGradientState(State, kw_only=True):
    weights: Ledger = field(default_factory=Ledger)
    """Whether each has had a gradient, in how many steps it had none, and the first of those."""
    cuts: dict[int, Cut] = field(default_factory=dict)
    inquiries: int = 0
    is_settled: bool = False
    """No weight is under suspicion, and none can come under it."""


class NoGradient(Detector[NoGradientLimits, NoGradientState]):
    limits_type = NoGradientLimits
    state_type = NoGradientState

    def look(self, frame: Frame, state: NoGradientState) -> None:
        if state.is_settled or not len(frame.gradients) or frame.ruined or frame.overflowed:
            return
        sizes, ids = frame.magnitudes[frame.gradients], frame.parts.weights
        if not (sizes > 0).any():
            return
        had, steps, onset = state.weights.lines(ids, 3)
        had += sizes > 0
        absent = _is_absent(frame)
        lacks = (absent | (sizes == 0)) & (had == 0)
        onset[lacks & (steps == 0)] = frame.step.iteration
        steps += lacks
        if state.inquiries < INQUIRIES and not frame.graph.calls.output[frame.rows["tensor"]].all():
            state.inquiries += 1
            if lacks.any():
                state.cuts = _Inquiry(frame, sizes > 0).cuts(lacks, absent) | state.cuts
        cut = np.isin(ids, list(state.cuts)) & (had == 0)
        due = cut & (steps >= self.limits.patience)
        if state.is_open and not due.any():  # it was held back on purpose, as for the first steps of a fine-tuning
            told = state.episodes[-1].told(f"It had a gradient in iteration {frame.step.iteration}.")
            state.put(-1, told.revised(severity="info", recovered_iteration=frame.step.iteration))
        if state.begins(frame, due):
            state.put(None, _finding(frame, state, due))
        state.steps += 1
        state.is_settled = not cut.any() and (state.inquiries == INQUIRIES or state.steps > self.limits.patience)


def _is_absent(frame: Frame) -> Mask:
    """The weights that asked for a gradient and got none."""
    if not frame.facts:
        asks = frame.rows["flags"][frame.values] & table.REQUIRES_GRAD > 0
        return asks & (frame.values >= 0) & (frame.gradients < 0) & (frame.updates < 0)  # type: ignore[no-any-return]
    stated = np.array(frame.graph.facts(Fact.NO_GRADIENT), np.intp)
    declarations = frame.index.catalog.declarations
    gradients = [declarations[fact].concerns for fact in stated[frame.places(stated) >= 0].tolist()]
    # One that no optimizer holds is not meant to learn, as a teacher's or a frozen encoder's under `no_grad`.
    absent: Mask = np.isin(frame.parts.gradients, np.array(gradients, np.intp)) & (frame.parts.table[4] >= 0)
    return absent


class _Inquiry:
    """Follows the results of weights through one step that shows its operators."""

    def __init__(self, frame: Frame, learns: Mask) -> None:
        self._frame, self._wiring = frame, Wiring(frame)
        graph, wiring, tensors = frame.graph, self._wiring, frame.rows["tensor"]
        backward = tensors[graph.marks(frame.rows) & DERIVATIVE > 0].tolist()
        nodes = {(frame.index.catalog.tensors[each].graph, graph.forward_of(each)) for each in backward}
        self._differentiated = {graph.calls.named(number, node) for number, node in nodes if node}
        self._learning = {call for weight in frame.parts.weights[learns].tolist() for call in wiring.users(weight)}
        self._after_learning = wiring.reach(self._learning)
        self._rows: dict[int, list[int]] = {}
        for place, call in enumerate(graph.calls.call[tensors].tolist()):
            self._rows.setdefault(call, []).append(place)

    def cuts(self, lacks: Mask, absent: Mask) -> dict[int, Cut]:
        found = {}
        for weight, is_absent in zip(self._frame.parts.weights[lacks].tolist(), absent[lacks].tolist(), strict=True):
            users = [call for call in sorted(self._wiring.users(weight)) if self._ran(call)]
            if users and (cut := self._of_absent(users) if is_absent else self._of_zero(users)):
                found[weight] = cut
        return found

    def _ran(self, call: int) -> bool:
        return call in self._rows and bool(self._frame.rows["count"][self._rows[call]].all())

    def _of_absent(self, users: list[int]) -> Cut | None:
        """Its result must join what is differentiated, and not just as a target, as a teacher's does."""
        wiring = self._wiring
        if not self._differentiated.isdisjoint(users):
            return None  # the source has only left its gradient out
        reached = wiring.reach(users, lambda call: call not in self._differentiated)
        joins = [call for call in reached if call in self._differentiated]
        is_added = any(wiring.has(call, operators.ADDS) for call in joins)
        if not is_added and self._learning.isdisjoint(wiring.reach(joins)):
            return None
        if (cut := self._first(reached, DETACHES)) is not None:
            return Cut(f"Its result is cut off from the graph by {self._where(cut)}.", None, cut)
        if self._had_a_graph(users) or all(self._is_a_number(call) for call in joins):
            return Cut(
                "Its result joins the loss without its graph, as after `detach`, `.data` or `torch.tensor`.",
                None,
                users[0],
            )
        return Cut(_CHECKPOINT, _CHECKPOINT_ADVICE, users[0]) if self._is_meant_to_learn(users) else None

    def _of_zero(self, users: list[int]) -> Cut | None:
        """Zeros have many harmless causes, so only two that are none count."""
        for call in users:
            inputs = [place for place in self._rows[call] if self._frame.tensor(place).io == "input"]
            if self._wiring.has(call, operators.MIXES) and inputs[1:] and not self._frame.magnitudes[inputs[:2]].any():
                # A dead rectifier says more.
                is_own = call in self._differentiated and self._frame.magnitudes[self._frame.rectifiers].all()
                return Cut(_ZEROS, _ZEROS_ADVICE, call) if is_own else None
        reached = self._wiring.reach(users, lambda call: self._wiring.name(call) not in FLAT)
        flat = self._first(self._differentiated.intersection(reached), FLAT)
        # If it had another way to the loss, that would end in a sum or in a layer that learns.
        is_only_way = not any(call in self._learning or self._wiring.has(call, operators.LOSS) for call in reached)
        if flat is None or not is_only_way:
            return None
        return Cut(f"Its result passes through {self._where(flat)}, whose slope is 0.", _FLAT_ADVICE, flat)

    def _first(self, calls: Iterable[int | None], names: frozenset[str]) -> int | None:
        return next((call for call in calls if call is not None and self._wiring.name(call) in names), None)

    def _where(self, call: int) -> str:
        source = self._frame.graph.source(call)
        return f"`{self._frame.index.catalog.tensors[call].op_type}`" + (f" at {source}" if source else "")

    def _is_a_number(self, call: int) -> bool:
        return call in self._rows and bool(self._frame.rows["count"][self._rows[call][-1]] == 1)

    def _had_a_graph(self, users: list[int]) -> bool:
        results = (self._rows[call][-1] for call in users)
        return any(self._frame.rows["flags"][place] & table.REQUIRES_GRAD for place in results)

    def _is_meant_to_learn(self, users: list[int]) -> bool:
        """A dump hides what the optimizer holds. An encoder under `no_grad` comes first, and nothing is frozen."""
        frame = self._frame
        frozen = (frame.rows["flags"][frame.values] & table.REQUIRES_GRAD == 0) & (frame.values >= 0)
        return bool(frame.facts or frozen.any() or not self._after_learning.keys().isdisjoint(users))


def _finding(frame: Frame, state: NoGradientState, due: Mask) -> Finding:
    """It names the weight that comes last, which is nearest to the cut."""
    _, steps, onset = state.weights.lines(frame.parts.weights, 3)
    which = max(np.flatnonzero(due).tolist(), key=lambda at: (state.cuts[frame.parts.weights.item(at)].call, -at))
    weight = int(frame.parts.weights[which])
    cut, name = state.cuts[weight], frame.graph.full_name(weight) or frame.index.catalog.tensors[weight].node
    summary = f"{name} is trainable and shapes the loss, but has had no gradient since iteration {onset[which]:.0f}"
    summary += f"; {due.sum()} weights are cut off in all." if due.sum() > 1 else "."
    details = {"iteration": int(onset[which]), "hits": int(steps[which]), "reason": cut.reason, "advice": cut.advice}
    evidence, code = frame.observe(int(frame.values[which])), frame.graph.code(cut.call)
    finding = frame.finding_of("no_gradient", weight, summary, evidence=evidence, **details)
    return finding.revised(source=code.source, user_source=code.user_source)

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import config
from dumpwatch.model import Incident, Tensor
from dumpwatch.runs import finished
from dumpwatch.web import spread
from dumpwatch.web.spread import State
from tests.support.kit import Dump

INF, NAN = np.inf, np.nan


def drawn(root, **origin):
    incident = Incident(kind="spike", severity="warning", rank=0, op_type="", summary="", **origin) if origin else None
    with finished.check(str(root), config.load()) as report:
        return spread.draw(report.view.reader, report.view.reader.graph(0), 0, incident)


def test_each_operator_is_compared_with_its_own_beginning(tmp_path):
    dump = Dump(tmp_path)
    courses = {
        "Steady-op0": ([5e8, 4e8, 6e8, 9e8, 1e8, 5e8], "steady " * 6),
        "Grow-op1": ([1, 1, 1, -20, 3e3, 2e6], "steady " * 3 + "tenfold thousandfold millionfold"),
        "Die-op2": ([1, 1, 1, 0.1, 1e-5, 0], "steady " * 4 + "shrunk shrunk"),
        "Mask-op3": ([-INF, -INF, -INF, -INF, INF, NAN], "mask " * 4 + "inf nan"),
        "Log-op4": ([1, 1, 1, 1, -INF, -INF], "steady " * 4 + "inf inf"),
        "Branch-op5": ([1, None, 1, None, 1, 1], "steady absent " * 2 + "steady steady"),
    }
    for iteration in range(6):
        for node, (values, _) in courses.items():
            if values[iteration] is not None:
                dump.write(iteration, node, [NAN], io="input")  # an operator is judged by its results
                dump.write(iteration, node, [values[iteration]])
    found = drawn(tmp_path)
    assert (found.iterations, found.onset) == (list(range(6)), None)
    assert [(band.tensor.node, [cell.state.name.lower() for cell in band.cells]) for band in found.bands] == [
        (node, states.split()) for node, (_, states) in courses.items()
    ]


def test_a_dump_of_inputs_alone_is_drawn_too(tmp_path):
    dump = Dump(tmp_path)
    for iteration, value in enumerate([1, NAN]):
        dump.write(iteration, "Add-op0", [value], io="input")
    assert [cell.state for cell in drawn(tmp_path).bands[0].cells] == [State.STEADY, State.NAN]


def test_the_window_holds_an_onset_that_lies_far_back(tmp_path):
    dump = Dump(tmp_path)
    for iteration in range(200):
        dump.write(iteration, "Add-op0", [1])
    around = drawn(tmp_path, node="Add-op0", iteration=50)
    assert (around.iterations, around.onset) == (list(range(18, 66)), 32)
    assert around.bands[0].is_origin
    lost = drawn(tmp_path, node="Add-op0", iteration=999)
    assert (lost.iterations, lost.onset) == (list(range(152, 200)), None)


def test_a_rank_with_no_step_has_no_map(tmp_path):
    assert drawn(tmp_path) is None


@given(count=st.integers(1, 3000), seed=st.integers(0, 99))
def test_bands_cover_every_operator_once_and_hide_no_nan(count, seed):
    random = np.random.default_rng(seed)
    tensors = [Tensor(0, "Add", str(number), "output", 0) for number in range(count)]
    states = np.where(random.random((count, 3)) < 0.01, State.NAN, State.STEADY)
    origin = int(random.integers(count))
    bands = spread._bands(states, tensors, origin)
    assert sum(band.operators for band in bands) == count
    assert len(bands) <= 2 * spread.MAX_BANDS
    assert [(band.tensor.node, band.operators) for band in bands if band.is_origin] == [(str(origin), 1)]
    shown = sum(cell.operators for band in bands for cell in band.cells if cell.state is State.NAN)
    assert shown == (states == State.NAN).sum()

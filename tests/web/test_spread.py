import numpy as np

from dumpwatch import config
from dumpwatch.model import Incident
from dumpwatch.runs import finished
from dumpwatch.web import spread
from tests.support.kit import Dump
from tests.support.web import states_of

INF, NAN = np.inf, np.nan


def drawn(root, **origin):
    incident = Incident(kind="spike", severity="warning", rank=0, op_type="", summary="", **origin) if origin else None
    with finished.check(str(root), config.load()) as report:
        return next(iter(spread.draw(report.view.reader, 0, incident).grids), None)


def iterations(grid):
    return [first for first, _ in grid.spans]


def test_each_operator_is_compared_with_its_own_beginning(tmp_path):
    dump = Dump(tmp_path)
    courses = {
        "Steady-op0": ([5e8, 4e8, 6e8, 9e8, 1e8, 5e8], "steady " * 6),
        "Grow-op1": ([1, 1, 1, -20, 3e3, 2e6], "steady " * 3 + "tenfold thousandfold millionfold"),
        "Die-op2": ([1, 1, 1, 0.1, 1e-5, 0], "steady " * 4 + "shrunk shrunk"),
        "Mask-op3": ([-INF, -INF, -INF, -INF, INF, NAN], "mask " * 4 + "inf nan"),
        "Log-op4": ([1, 1, 1, 1, -INF, -INF], "steady " * 4 + "inf inf"),
        "Branch-op5": ([1, None, 1, None, 1, 1], "steady absent " * 2 + "steady steady"),
        "Late-op6": ([None] * 5 + [1e9], "absent " * 5 + "finite"),
    }
    for iteration in range(6):
        for node, (values, _) in courses.items():
            if values[iteration] is not None:
                dump.write(iteration, node, [NAN], io="input")  # an operator is judged by its results
                dump.write(iteration, node, [values[iteration]])
    found = drawn(tmp_path)
    assert (iterations(found), found.onset) == (list(range(6)), None)
    assert list(states_of(found).items()) == [(node, states.split()) for node, (_, states) in courses.items()]


def test_a_dump_of_inputs_alone_is_drawn_too(tmp_path):
    dump = Dump(tmp_path)
    for iteration, value in enumerate([1, NAN]):
        dump.write(iteration, "Add-op0", [value], io="input")
    assert states_of(drawn(tmp_path)) == {"Add-op0": ["steady", "nan"]}


def test_the_window_holds_an_onset_that_lies_far_back(tmp_path):
    dump = Dump(tmp_path)
    for iteration in range(200):
        dump.write(iteration, "Add-op0", [1])
    around = drawn(tmp_path, node="Add-op0", iteration=50)
    assert (iterations(around), around.onset) == (list(range(18, 66)), 32)
    assert around.origin == 0
    lost = drawn(tmp_path, node="Add-op0", iteration=999)
    assert (iterations(lost), lost.onset) == (list(range(152, 200)), None)


def test_a_rank_with_no_step_has_no_map(tmp_path):
    assert drawn(tmp_path) is None


def test_a_cell_leads_to_the_result_that_is_in_its_state(tmp_path):
    dump = Dump(tmp_path)
    for iteration, values in enumerate([(1, 1, 1), (1, 1, 1), (1, 1e4, 1), (1, 1, NAN)]):
        for slot, value in enumerate(values):
            dump.write(iteration, "Split-op0", [value], slot=slot)
    with finished.check(str(tmp_path), config.load()) as report:
        (line,), tensors = spread.draw(report.view.reader, 0, None).grids[0].lines, report.view.reader.catalog.tensors
    assert [tensors[line.others.get(column, line.tensor)].slot for column in (2, 3)] == [1, 2]

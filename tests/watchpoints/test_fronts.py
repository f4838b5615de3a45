"""The daemon's engine, `check` and `dbg_services` against one plain NumPy model."""

import itertools
import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dumpwatch import config
from dumpwatch.dbg_services import DbgServices, Parameter
from dumpwatch.runs import finished
from tests.support.kit import Dump, npy
from tests.support.live import Live
from tests.support.watchpoint_cases import EVERY_CONDITION, tensors
from tests.support.watchpoint_model import IDS, model

ITERATIONS = (0, 1, 3)
NODES = ("Add-op0", "fc1.weight")
TENSORS = [("Add-op0", "input"), ("Add-op0", "output"), ("fc1.weight", "output")]
PLACES = [(rank, *tensor) for rank in (0, 1) for tensor in TENSORS]

SELECTIONS = st.fixed_dictionaries(
    {
        "ranks": st.sampled_from([[0, 1], [0, 1], [1]]),
        "nodes": st.sampled_from([list(NODES), list(NODES), ["Default/net/Add-op0"], ["fc1.weight"]]),
        "io": st.sampled_from(["output", "output", "input"]),
    }
)


def expected(values, points):
    """The hits, and how many tensors each watchpoint cannot evaluate."""
    hits, skipped = [], Counter()
    for name, (condition, parameters, selection) in points.items():
        for rank, node in itertools.product(selection["ranks"], selection["nodes"]):
            place, previous = (rank, node.rpartition("/")[2], selection["io"]), None
            for iteration in ITERATIONS if place in PLACES else ():
                outcome = model(condition, parameters, values[iteration, place], previous)
                previous = values[iteration, place]
                hits += [(name, iteration, *place[:2])] if outcome else []
                skipped[name] += outcome is None
    return sorted(hits), +skipped


def of_engine(hits, status):
    found = [(hit.watchpoint, hit.iteration, hit.rank, hit.node) for hit in hits if hit.watchpoint != "non_finite"]
    return sorted(found), +Counter({point.name: point.not_evaluated for point in status.watchpoints})


def of_api(root, points):
    services = DbgServices(str(root))
    services.initialize("Net")
    for number, (condition, parameters, selection) in enumerate(points.values()):
        entry = {"rank_id": selection["ranks"], "root_graph_id": [0], "is_output": selection["io"] == "output"}
        listed = [Parameter(name, False, value) for name, value in parameters.items()]
        services.add_watchpoint(number, IDS[condition], dict.fromkeys(selection["nodes"], entry), listed)
    hits, skipped = [], Counter()
    for iteration in ITERATIONS:
        for hit in services.check_watchpoints(iteration):
            name = list(points)[hit.watchpoint_id]
            if hit.error_code:
                skipped[name] += 1
            else:
                hits.append((name, iteration, hit.rank_id, hit.name.rpartition("/")[2]))
    return sorted(hits), skipped


@settings(max_examples=15, phases=[Phase.generate])  # shrinking a whole dump takes minutes
@given(EVERY_CONDITION, st.data())
def test_every_front_gives_the_models_hits(conditions, data):
    points = {f"my_{name}": (name, parameters, data.draw(SELECTIONS)) for name, parameters in conditions.items()}
    tables = [{"name": name, "condition": c, **parameters, **keys} for name, (c, parameters, keys) in points.items()]
    values = {}
    with tempfile.TemporaryDirectory() as folder:
        dump = Dump(Path(folder, "dump"))
        for rank in (0, 1):
            (orders := dump.root / f"rank_{rank}" / "execution_order").mkdir(parents=True)
            (orders / "ms_global_execution_order_graph_0.csv").write_text("".join(f"{i}\n" for i in ITERATIONS))

        live = Live(dump.root, Path(folder, "state"), {"watchpoint": tables})
        for iteration, place in itertools.product(ITERATIONS, PLACES):
            value = values[iteration, place] = data.draw(tensors())
            path = dump.path(iteration, place[1], rank=place[0], io=place[2])
            event = data.draw(st.sampled_from(["none", "none", "none", "poll", "half-written", "restart"]))
            if event == "half-written":
                path.write_bytes(npy(value)[:-1])
            if event != "none":
                live.poll()
            if event == "restart":
                live.restart()
            path.write_bytes(npy(value))
        status = live.settle()
        from_daemon = of_engine(live.reader.hits(), status)
        live.close()

        want = expected(values, points)
        assert of_api(dump.root, points) == want
        with finished.check(str(dump.root), config.parse({"watchpoint": tables}, dump.root)) as report:
            assert of_engine(report.hits, report.status) == want
        assert from_daemon == want

import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import config
from dumpwatch.graph import Role
from dumpwatch.graph.calls import signatures
from dumpwatch.model import Tensor
from dumpwatch.runs import finished
from tests.support.court import INF, NAN, Court, alarms, backward, forward, gist, op, parameter, record, tensor
from tests.support.graph_files import NODES, graph_text, write_graph
from tests.support.live import checked

NAMES = [name.partition(".")[2] for name in NODES]
MATMUL, MASKING, SOFTMAX, ADD, LOSS, HELPER, GRADIENT, UPDATE = NAMES


def operators(inputs=True, spoilt=()):
    """A step of the graph in `graph_files`. The nodes and parameters in `spoilt` hold NaN."""
    values = {name: [NAN if name in spoilt else at, 0.5] for at, name in enumerate([*NAMES, "x", "fc_weight"], 1)}
    values[MASKING][1], values[LOSS] = -INF, values[LOSS][0]
    values[UPDATE] = values["fc_weight"]
    given = {MATMUL: [values["x"], [7, 7]], UPDATE: [values[UPDATE], [8, 8], 0.1, values[GRADIENT]]} if inputs else {}
    return (
        *(op(name, values[name], inputs=given.get(name, ())) for name in NAMES),
        *(
            parameter(name, values.get(name, [9, 9]))
            for name in ("fc_weight", "x", "speed_fc_weight", "rate", "frozen")
        ),
    )


def learnt(root, **options):
    court = Court(root)
    court.settle(0, *operators(**options))
    return court, court.graphs.of(0)


def output(court, node):
    return next(i for i, t in enumerate(court.catalog.tensors.values) if (t.node, t.io) == (node, "output"))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_roles_come_from_the_data_flow(tmp_path, newline):
    write_graph(tmp_path, graph_text().replace("\n", newline))
    court, graph = learnt(tmp_path)
    expected = {
        "x": Role.BATCH,
        **dict.fromkeys(["fc_weight", "frozen"], Role.WEIGHT),
        **dict.fromkeys(["speed_fc_weight", "rate"], Role.OPTIMIZER_STATE),
        **dict.fromkeys([MATMUL, SOFTMAX], Role.ACTIVATION),
        **dict.fromkeys([HELPER, GRADIENT], Role.GRADIENT),
        LOSS: Role.LOSS,
    }
    assert {node: graph.roles()[output(court, node)] for node in expected} == expected
    assert (graph.loss(), graph.shows.has_edges) == (output(court, LOSS), True)
    assert graph.source(output(court, SOFTMAX)) == "model.py:43"
    assert graph.code(output(court, SOFTMAX)).innermost.code == "x = self.layer(x) / 2"


def test_a_files_number_counts_the_graphs_operators_in_order_and_through_later_graphs(tmp_path):
    write_graph(tmp_path)
    write_graph(tmp_path, graph=1)
    court, graph = learnt(tmp_path)
    later = [court.catalog.tensors.id(Tensor(1, "Add", f"Default_Add-op{n}", "output", 0)) for n in (2, 3)]
    names = [graph.full_name(tensor_id) for tensor_id in (output(court, MASKING), output(court, ADD), *later)]
    assert names == ["Default/Add-op1", "Default/Add-op0"] * 2


@pytest.mark.parametrize("inputs", [True, False])
def test_a_weight_is_linked_to_its_gradient_and_rate(tmp_path, inputs):
    write_graph(tmp_path)
    court, graph = learnt(tmp_path, inputs=inputs)
    trained, frozen = graph.weights()
    gradient, rate = (court.catalog.tensors[i] for i in (trained.gradient, trained.rate))
    expected = [(UPDATE, 3), (UPDATE, 2)] if inputs else [(GRADIENT, 0), ("rate", 0)]
    assert [(gradient.node, gradient.slot), (rate.node, rate.slot)] == expected
    assert (frozen.value, frozen.gradient, frozen.update) == (output(court, "frozen"), None, None)


def test_without_a_graph_file_types_and_equal_values_serve(tmp_path):
    court, graph = learnt(tmp_path)
    (trained,) = (weight for weight in graph.weights() if weight.gradient is not None)
    assert (trained.value, court.catalog.tensors[trained.gradient].slot) == (output(court, "fc_weight"), 3)
    assert (graph.loss(), graph.shows.has_edges) == (output(court, LOSS), False)


def test_with_outputs_alone_the_graph_shows_that_the_batch_was_bad(tmp_path):
    write_graph(tmp_path)
    court, _ = learnt(tmp_path, inputs=False)
    found = court.settle(1, *operators(False, ["x", MATMUL, GRADIENT, "fc_weight"]))
    assert gist(found) == [("non_finite", "critical", 0, 1, MATMUL, "batch")]


def test_the_graph_shows_that_a_mask_is_harmless_although_its_softmax_is_not_dumped(tmp_path):
    write_graph(tmp_path)
    assert not alarms(Court(tmp_path).settle(0, op(MASKING, [1, -INF])))


def test_ranks_with_one_model_share_it_and_a_new_job_is_read_again(tmp_path):
    for rank in (0, 1):
        write_graph(tmp_path, rank=rank)
    court, graph = learnt(tmp_path)
    court.settle(0, *operators(), rank=1)
    assert graph.roles() is court.graphs.of(1).roles()
    version = graph.version
    write_graph(tmp_path, graph_text().replace("Default/Add-op1", "Default/Add-op77"))
    court.settle(0, *operators(), execution=1)
    assert graph.full_name(output(court, MASKING)) == "Default/Add-op77"
    assert graph.version > version


def test_a_graph_file_that_is_a_fifo_or_half_written_is_passed_over(tmp_path):
    path = write_graph(tmp_path, graph_text()[:-400])
    os.mkfifo(path.with_name("ms_output_trace_code_graph_1.ir"))
    court, graph = learnt(tmp_path)
    assert not graph.shows.has_edges
    write_graph(tmp_path)
    court.settle(1, *operators(), folders=("1",))
    assert graph.shows.has_edges


@given(
    st.lists(st.tuples(st.integers(0, len(graph_text())), st.integers(0, 40), st.text("%para0127(), \n[]", max_size=6)))
)
def test_a_damaged_graph_file_never_raises(tmp_path_factory, edits):
    text, root = graph_text(), tmp_path_factory.getbasetemp() / "damaged"
    for start, length, filling in edits:
        text = text[:start] + filling + text[start + length :]
    write_graph(root, text)
    court, graph = learnt(root, spoilt=[SOFTMAX, "fc_weight"])
    assert len(graph.roles()) == len(court.catalog.tensors)
    assert court.incidents()


def judged(root):
    """The first rank's graph and the rows of its first step, after `check`."""
    with finished.check(str(root), config.load()) as report:
        reader = report.view.reader
        return reader.graph(0), reader.rows(reader.steps(0)[0][1].id)


@pytest.mark.parametrize("name", ["diverge_ms20", "diverge_ms210", "half_ms210"])
def test_in_real_dumps_each_input_equals_the_output_that_the_graph_says_feeds_it(samples, name):
    graph, rows = judged(samples("mindspore") / name)
    tensors = graph.calls.catalog.tensors
    values = dict(zip(rows["tensor"].tolist(), signatures(rows).tolist(), strict=True))
    links = [(i, graph.feeders(i)[tensors[i].slot]) for i in values if tensors[i].io == "input"]
    links = [(i, feeder) for i, feeder in links if feeder >= 0 and tensors[feeder].op_type != "Parameter"]
    assert len(links) >= 4
    assert [values[i] for i, _ in links] == [values[feeder] for _, feeder in links]


@pytest.mark.parametrize("name", ["torch_scaler_healthy", "torch_diverge_v1.3.0", "torch_diverge_tensor"])
def test_msprobes_records_show_weights_and_the_loss_before_its_scale(samples, name):
    graph, _ = judged(samples("msprobe") / name)
    assert [graph.full_name(w.value) for w in graph.weights()] == ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]
    assert all(weight.gradient is not None for weight in graph.weights())
    assert (graph.scale() is not None) == ("scaler" in name)
    if "tensor" not in name:
        assert graph.calls.catalog.tensors[graph.loss()].op_type == "mse_loss"


def test_operators_alone_show_a_weight_by_its_update(tmp_path, monkeypatch):
    gain, hidden, gradient = tensor(1.5, 2.5, grad=True), tensor(0.3, 0.5, grad=True), tensor(0.25, -0.125)
    calls = {
        "Torch.mul.0.forward": forward([gain, tensor(0.2, 0.21)], hidden),
        "Torch.sum.0.forward": forward([hidden], tensor(0.8, grad=True)),
        "Torch.sum.0.backward": backward([tensor(1)], tensor(1, 1)),
        "Torch.mul.0.backward": backward([tensor(1, 1)], gradient),
        "Tensor.add_.0.forward": forward([gain, gradient], tensor(1.4, 2.6, grad=True)),
    }
    record(tmp_path, 0, calls)
    graph, _ = judged(tmp_path)
    tensors, (weight,) = graph.calls.catalog.tensors, graph.weights()
    found = [weight.value, weight.gradient, graph.loss(), *np.flatnonzero(graph.roles() == Role.BATCH)]
    assert [(tensors[i].op_type, tensors[i].slot) for i in found] == [("mul", 0), ("add_", 1), ("sum", 0), ("mul", 1)]


FRAMES = ["File /job/train.py, line 7, in main, \n y = x.log()"]


@pytest.mark.parametrize(
    ("text", "source"),
    [
        (json.dumps({"Torch.log.0.forward": FRAMES}), "train.py:7"),
        ("\ufeff" + json.dumps({"0": [["Torch.log.0.forward"], FRAMES]}), "train.py:7"),
        (json.dumps({"0": [["Torch.log.0.forward"], FRAMES]})[:-9], None),
        (json.dumps({"0": [["Torch.log.0.forward"], [1, None, "x"]], "1": 5}), None),
        ('{"0": ' + "[" * 100_000, None),
    ],
    ids=["by name", "grouped", "cut off", "odd", "deep"],
)
def test_a_source_line_comes_from_stack_json_if_that_can_be_read(tmp_path, text, source):
    folder = record(tmp_path, 0, {"Torch.log.0.forward": forward([tensor(-1, 2)], tensor(NAN, 1))})
    (folder / "stack.json").write_text(text, encoding="utf-8")
    assert [incident.source for incident in checked(tmp_path).incidents] == [source]


def test_minus_infinity_in_the_batch_of_a_product_is_no_mask(tmp_path):
    write_graph(tmp_path)
    court, _ = learnt(tmp_path, inputs=False)
    found = court.settle(1, op(MATMUL, [INF, -INF]), parameter("fc_weight", [NAN, 1]), parameter("x", [-INF, 1]))
    assert gist(found) == [("non_finite", "critical", 0, 1, MATMUL, "batch")]

"""An exception in the judge would stop the daemon, so it must take whatever rows a dump can give."""

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from dumpwatch import table
from dumpwatch.model import Layout, Tensor
from tests.support.court import INF, NAN, Court, number
from tests.support.graph_files import NODES, write_graph

KERNELS = [
    *NODES,
    *("Parameter.fc_weight", "Parameter.inputs0", "Parameter.scale_sense", "Parameter.moments_fc_weight"),
    *("Adam.Adam-op1", "Select.Select-op2", "AllReduce.AllReduce-op3", "IsFinite.IsFinite-op4", "Cast.Cast-op5"),
    *("Softmax.Softmax-op6", "GetNext.GetNext-op7", "Tensor.x", ".", "Assign.fc_weight"),
]
RECORDS = [
    *(
        f"{name}.0.{way}"
        for name in ("Torch.log", "Functional.linear", "Tensor.__mul__")
        for way in ("forward", "backward")
    ),
    *(f"Module.fc.Linear.{way}.0" for way in ("forward", "backward", "parameters_grad")),
    *(f"{name}.0.forward" for name in ("Tensor.add_", "Torch.softmax", "Functional.mse_loss", "Torch.empty")),
    *(f"{name}.0.forward" for name in ("Distributed.broadcast", "Distributed.all_reduce", "Tensor.copy_")),
]
FLAGS = [0, 0, 0, 1, 2, 4, 4, 7, 1 | 8 | 32, 16, 64, 64 | 1, 128, 256 | 1]


def tensors(recorded):
    def kernel(name, io, slot, graph):
        return Tensor(graph, *name.split(".", 1), io, slot)

    def record(name, io, slot, label):
        return Tensor(0, name.split(".")[2 if name.startswith("Module") else 1], name, io, slot, label)

    places = st.sampled_from(["input", "output"]), st.sampled_from([0, 0, 0, 1, 3, 9])
    if recorded:
        labels = st.sampled_from(["input_args.0", "output.0", "parameters.weight", "weight"])
        return st.builds(record, st.sampled_from(RECORDS), *places, labels)
    return st.builds(kernel, st.sampled_from(KERNELS), *places, st.sampled_from([0, 0, 0, 1]))


def runs(recorded):
    row = st.tuples(
        tensors(recorded),
        st.sampled_from(FLAGS),
        st.sampled_from([NAN, 0, 1, -1, 1024, 1e30, INF]),
        st.sampled_from([(), (4,), None]),
    )
    step = st.tuples(st.lists(row, max_size=16), st.integers(0, 1), st.sampled_from([1, 1, 1, 5, -1, None]))
    return st.lists(step, min_size=1, max_size=8)


@settings(max_examples=40)
@given(st.booleans().flatmap(runs), st.booleans(), st.booleans())
def test_any_rows_are_judged_and_a_restart_changes_nothing(tmp_path_factory, run, charted, ignoring):
    root = tmp_path_factory.getbasetemp() / f"any_step_{charted}"
    if charted and not root.exists():
        write_graph(root)
    ignores = [{"nodes": "*[Ll]og*"}] * ignoring
    court = Court(root, ignores=ignores)
    # This one goes back to a checkpoint after every step, so all that it knows has passed through one.
    restored = Court(root, court.catalog, ignores)
    execution = iteration = 0
    for described, rank, advance in run:
        execution, iteration = (execution, max(iteration + advance, 0)) if advance else (execution + 1, 0)
        rows = table.blank(len(described))
        for row, (tensor, flags, value, shape) in zip(rows, described, strict=True):
            row["tensor"], row["flags"], row["task"] = number(court.catalog, tensor), flags, tensor.slot - 1
            row["min"] = row["max"] = row["mean"] = row["l2"] = value
            if shape is not None:
                row["layout"], row["count"] = court.catalog.layouts.id(Layout("float32", shape)), 4 if shape else 1
        step = table.Step(rank=rank, execution=execution, iteration=iteration, rows=rows)
        for each in (court, restored):
            each.show(replace(step, rows=rows[: len(rows) // 2]), whole=False)
            each.show(step)
        found = court.stored
        assert len({incident.id for incident in found}) == len(found)
        assert all(incident.summary for incident in found)
        msgspec.json.encode(found)
        assert [replace(each, opened_at=0) for each in restored.stored] == [
            replace(each, opened_at=0) for each in found
        ]
        restored.judge.restore(rank, execution, restored.judge.checkpoint(rank, execution))

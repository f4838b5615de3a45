"""The MindSpore scripts behind the `reports` and `practice` samples, and more in other styles."""

import pytest

from dumpwatch.roles import UNDUMPED
from tests.support.captured import MS_JOBS, Rows, line_with, truth_of


@pytest.mark.parametrize(
    ("name", "text", "node"),
    [
        ("ms_amp_o2_overflow", "lambda i: train(", "2/MatMul.0"),
        ("ms_no_matched_boxes", "box_loss = ", "Div.0"),
    ],
)
def test_a_reported_fault(server, tmp_path, name, text, node):
    (incident,) = server.run(tmp_path, MS_JOBS / "run_report.py", name).alerts()
    assert (incident.iteration, incident.cause, incident.severity, incident.node) == (6, "computed", "critical", node)
    assert incident.source == line_with(MS_JOBS / f"reports/{name}.py", text)


def test_a_fault_in_a_compiled_backward_pass_is_dated_by_updates_and_not_by_evaluations(server, tmp_path):
    script = MS_JOBS / "practice/ms_jit_backward.py"
    job = server.run(tmp_path, script, "eval")
    (incident,) = job.alerts()
    assert (incident.iteration, incident.last_good_iteration, incident.source) == (6, 5, line_with(script, "ops.sqrt("))
    assert Rows(job.capture).of("evaluations") == dict.fromkeys((2, 4, 6, 8), 3)


@pytest.mark.parametrize("style", ["pynative", "modelgraph"])
def test_a_bad_pixel(server, tmp_path, style):
    """Under `Model.train`, the monitor of the loss ends the job in that step."""
    job = server.run(tmp_path, MS_JOBS / "practice/ms_today.py", style, "nan")
    (incident,) = job.alerts()
    assert (incident.iteration, incident.cause, incident.node) == (6, "batch", "fc1/MatMul.0")
    assert incident.location.startswith("In sample 5 of 16") and job.status == (style != "pynative")


def test_a_trace_has_every_kind_of_operator_with_its_edges_and_cell(server, tmp_path):
    script = MS_JOBS / "fresh/many_layers_healthy.py"
    job = server.both(tmp_path, script, trace="1")
    rows = Rows(job.capture)
    tensors, declared = rows.catalog.tensors, rows.catalog.declarations
    feeders = {tensors[at].node: own.feeders for at, own in declared.items() if tensors[at].io == "output"}
    assert job.alerts() == [] and list(rows.of("conv.0/Conv2D.0.backward")) == [0, 1]
    assert [tensors[at].op_type for at in feeders["Concat.0"]] == ["Flatten", "SiLU"]
    assert [tensors[at].op_type for at in feeders["SiLU.0"]] == ["__setitem__"]
    assert not [node for node, own in feeders.items() if UNDUMPED in (own or ())]
    assert {"conv.0", "encoder", "gru", "out", ""} <= {name for own in declared.values() for name in own.output_of}


FRESH = sorted(path.name for path in MS_JOBS.glob("fresh/*.py") if path.stem != "many_layers_healthy")


@pytest.mark.parametrize("name", FRESH)
def test_a_script_in_another_style(server, tmp_path, name):
    script = MS_JOBS / "fresh" / name
    assert server.both(tmp_path, script).gist() == truth_of(script)

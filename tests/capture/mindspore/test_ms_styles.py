"""Each way of training in MindSpore, healthy and faulty."""

import pytest

from tests.support.captured import MS_JOBS, Rows, line_with

SCRIPT = MS_JOBS / "ms_styles.py"
STEPS, BAD_STEP = range(7), 4

# Each style has one of the faults, so that every kind of replay meets each of them.
SHOWS_GRADIENTS = {
    "functional": "forward",
    "experimental": "batch",
    "jit_construct": "backward",
    "jit_gradients": "forward",
    "graph_functional": "backward",
    "cell": "backward",
    "fixed_scale": "backward",
    "scaling": "forward",
    "scaling_cell": "forward",
    "model": "batch",
}
COMPILED = {
    "jit_step": "backward",
    "jit_scaling": "forward",
    "graph_cell": "forward",
    "graph_scaling_cell": "forward",
    "graph_sink": "batch",
}
STYLES = SHOWS_GRADIENTS | COMPILED


@pytest.fixture(scope="session")
def reference(server, tmp_path_factory):
    return Rows(server.run(tmp_path_factory.mktemp("reference"), SCRIPT, "functional").capture)


@pytest.mark.parametrize("style", STYLES)
def test_a_healthy_job_is_recorded_and_unchanged(server, tmp_path, reference, style):
    job = server.both(tmp_path, SCRIPT, style)
    assert job.alerts() == []
    rows = Rows(job.capture)
    printed = next(line for line in job.stdout.splitlines() if line.startswith("LOSSES")).split()[1:]
    assert rows.of("loss") == pytest.approx(dict(zip(STEPS, map(float, printed), strict=True)))
    assert rows.of("lr") == pytest.approx(dict.fromkeys(STEPS, 0.01))
    assert rows.of("applied") == dict.fromkeys(STEPS, 1)
    assert rows.of("loss_scale") == dict.fromkeys(STEPS if "scal" in style else (), 128 if "fixed" in style else 1024)
    # All styles train the same model on the same data.
    for node, statistic in (("head.out.weight", "l2"), ("body.1.moving_mean", "l2"), ("batch_fingerprint", "max")):
        assert rows.of(node, statistic) == pytest.approx(reference.of(node, statistic), rel=1e-4)
        assert list(rows.of(node)) == list(STEPS)
    assert rows.gradient_norms() == pytest.approx({} if style in COMPILED else reference.gradient_norms(), rel=1e-4)


@pytest.mark.parametrize("style", STYLES)
def test_a_fault_gets_its_line(server, tmp_path, style):
    fault, is_skipped = STYLES[style], "scaling" in style
    # A job that skips the bad step trains on, and so would show whatever the replay had left behind.
    (incident,) = (server.both if is_skipped else server.run)(tmp_path, SCRIPT, style, fault).alerts()
    assert (incident.iteration, incident.severity) == (BAD_STEP, "warning" if is_skipped else "critical")
    assert (incident.cause, incident.source) == (
        "batch" if fault == "batch" else "computed",
        line_with(SCRIPT, f"# {fault}"),
    )
    assert incident.location.startswith("In sample 5 of 8")
    assert {"batch": "The batch", "forward": "negative input (-1)", "backward": "input of zero"}[
        fault
    ] in incident.summary

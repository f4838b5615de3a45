"""Steps whose update is compiled into them, where no replay can be made."""

import json
import re

import pytest

from tests.support.captured import MS_JOBS, Rows, line_with
from tests.support.live import checked

TOO_LARGE = """
    if settings := sys.argv[2:]:
        os.environ["MINDSPORE_DUMP_CONFIG"] = settings[0]
    else:
        sys.modules["dumpwatch.capture.mindspore.compiled"].KEPT_SHARE = 0
    ms.set_context(mode=ms.GRAPH_MODE)
    train = cell(*parts())
    for x, y in batches(sys.argv[1]):
        train(x, y)
"""


def test_large_weights_give_the_step_and_the_weights_and_a_rerun_gives_the_operator(server, script, tmp_path):
    job = server.run(tmp_path, script(TOO_LARGE), "backward")
    (incident,) = job.alerts()
    assert (incident.iteration, incident.last_good_iteration, incident.source) == (4, 3, None)
    assert incident.summary.startswith("NaN first showed in 4 weights, among them body.0.weight")

    (traced,) = server.run(tmp_path / "traced", script(TOO_LARGE), "backward", trace="4").alerts()
    assert (traced.iteration, traced.source) == (4, line_with(MS_JOBS / "ms_styles.py", "# backward"))

    settings = re.search(r"{.*}", incident.advice)[0]
    (tmp_path / "dump.json").write_text(settings)
    server.run(tmp_path / "dumped", script(TOO_LARGE), "backward", tmp_path / "dump.json", captured=False)
    path = json.loads(settings)["common_dump_settings"]["path"]
    assert path == f"{job.capture}_dump"
    (dumped,) = (each for each in checked(tmp_path / "run_dump").incidents if each.is_alert)
    assert dumped.iteration == 4 and "Sqrt" in dumped.node


@pytest.mark.parametrize(
    ("fault", "start"), [("batch", "The batch already held NaN, and"), ("forward", "NaN first showed in the loss")]
)
def test_large_weights_tell_whether_the_batch_held_it(server, script, tmp_path, fault, start):
    (incident,) = server.run(tmp_path, script(TOO_LARGE), fault).alerts()
    assert incident.iteration == 4 and incident.summary.startswith(start)
    assert (incident.location or "").startswith("In sample 5 of 8") == (fault == "batch")


def test_a_call_that_makes_several_steps_keeps_the_count(server, script, tmp_path):
    code = """
        net = nn.Dense(4, 1)
        optimizer = nn.SGD(net.trainable_params(), 0.01)

        def forward(x):
            return ops.log(x * net(x) ** 2).mean()

        grad_fn = ms.value_and_grad(forward, None, optimizer.parameters)

        @ms.jit
        def sink(data):
            loss = ms.Tensor(0.0)
            for at in range(3):
                loss, gradients = grad_fn(data[at])
                optimizer(gradients)
            return loss

        for call in range(3):
            sink(ops.ones((3, 2, 4)) * (-1 if call == 2 else 1))
    """
    job = server.run(tmp_path, script(code))
    (incident,) = job.alerts()
    assert list(Rows(job.capture).of("loss")) == [2, 5, 8] and incident.last_good_iteration == 5
    assert "one call ran several steps" in incident.summary


def test_a_whole_step_that_is_captured_from_bytecode_is_replayed_as_python(server, script, tmp_path):
    code = """
        step = ms.jit(functional(*parts()), capture_mode="bytecode")
        for x, y in batches("forward"):
            step(x, y)
    """
    assert server.run(tmp_path, script(code)).gist() == [(4, 0, line_with(MS_JOBS / "ms_styles.py", "# forward"))]

"""Ranks, resumes, evaluations and datasets, and that nothing of the capture's reaches the job."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.captured import ENVIRONMENT, MS_JOBS, Job, Rows, line_with
from tests.support.kit import dumpwatch

COMMAND = [sys.executable, "-m", "dumpwatch"]
STYLES = MS_JOBS / "ms_styles.py"


@pytest.mark.parametrize("mode", ["pynative", "graph"])
def test_under_msrun_the_rank_that_began_it_is_named(ms_python, tmp_path, mode):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder = Path(ms_python).parent
    options = f"--worker_num 2 --local_worker_num 2 --master_addr 127.0.0.1 --master_port {port} --join True".split()
    environment = {**os.environ, **ENVIRONMENT, "PATH": f"{folder}:{os.environ['PATH']}"}
    with open(tmp_path / "stderr", "w") as log:
        command = [
            *COMMAND,
            "capture",
            "run",
            "--no-watch",
            "--",
            folder / "msrun",
            *options,
            MS_JOBS / "ms_ranks.py",
            mode,
        ]
        status = subprocess.call(command, cwd=tmp_path, env=environment, stdout=log, stderr=log, timeout=600)
    assert status == 0
    (incident,) = Job(tmp_path, status).alerts()
    assert (incident.iteration, incident.rank, incident.source) == (4, 1, line_with(STYLES, "# backward"))
    assert sorted(incident.ranks) == [0, 1]
    report = dumpwatch("check", Job(tmp_path, status).capture, "--html", page := tmp_path / "page.html").stdout
    assert ("Not evaluated: gradients" in report) == ("Not evaluated:" in page.read_text()) == (mode == "graph")


def test_model_train_with_evaluations_checkpoints_and_a_resume(server, script, tmp_path):
    code = """
        ms.set_context(mode=ms.GRAPH_MODE)
        net, loss_fn, optimizer = parts()
        model, first = ms.Model(net, loss_fn, optimizer, metrics={"accuracy"}), int(sys.argv[1])
        if first:
            ms.load_checkpoint("net-1_7.ckpt", net)  # without the optimizer's count
        saver = ms.train.ModelCheckpoint(f"net{first or ''}", ".", ms.train.CheckpointConfig(7))
        data = dataset(batches("forward" if first else "")).map(lambda x: x, "x")
        model.fit(2, data, dataset(batches(steps=2)), callbacks=[saver], initial_epoch=first)
        fingerprint(net)
    """
    job = server.run(tmp_path, script(code), 0)
    rows = Rows(job.capture)
    assert job.alerts() == [] and rows.of("job_step") == {at: at for at in range(14)}
    assert rows.of("evaluations") == {7: 2} and rows.of(".*net-1_7.ckpt") == {7: 7}
    counters = json.loads((job.capture / "pipeline_counters_0.json").read_text())
    assert sorted(op["rows"] for op in counters["ops"] if "consumer" in op) == [4, 14]

    (incident,) = server.run(tmp_path, script(code), 1).alerts()
    assert (incident.execution, incident.iteration, incident.source) == (1, 11, line_with(STYLES, "# forward"))


def test_a_loop_goes_on_from_the_optimizer_s_count_and_a_new_model_is_a_new_launch(server, script, tmp_path):
    code = """
        for count in (40, 0):
            net, loss_fn, optimizer = parts()
            ms.load_param_into_net(optimizer, {"global_step": ms.Parameter(ms.Tensor([count], ms.int32))})
            step = functional(net, loss_fn, optimizer)
            for x, y in batches(steps=11):
                step(x, y)
    """
    job = server.run(tmp_path, script(code))
    numbers = [list(Rows(job.capture, launch=launch).of("head.out.weight.grad")) for launch in (0, 1)]
    assert numbers == [list(range(40, 51)), list(range(11))]


def test_gradients_are_those_before_clipping_and_an_unused_weight_has_none(server, script, tmp_path):
    code = """
        net, spare = nn.Dense(4, 1), nn.Dense(1, 1)
        net.spare = spare
        optimizer = nn.SGD(net.trainable_params(), [0.1, 0.2, 0.3])
        grad_fn = ms.grad(lambda x: (net(x) ** 2).mean(), None, optimizer.parameters)
        for step, (x, _) in enumerate(batches(steps=3)):
            gradients = grad_fn(x)
            print(float(sum((each**2).sum() for each in gradients) ** 0.5))
            optimizer(ops.clip_by_global_norm(gradients, 1e-3) if step < 2 else tuple(each / 0 for each in gradients))
    """
    job = server.run(tmp_path, script(code))
    rows, printed = Rows(job.capture), list(map(float, job.stdout.split()))
    assert [rows.gradient_norms()[at] for at in (0, 1)] == pytest.approx(printed[:2])
    assert rows.of("lr") == pytest.approx({0: 0.1, 1: 0.2, 2: 0.3}) and list(rows.of("spare.bias.no_gradient")) == [
        0,
        1,
    ]
    (incident,) = (each for each in job.alerts() if each.kind == "non_finite")
    assert incident.iteration == 2 and "on their way from the backward pass to the optimizer" in incident.summary


@pytest.mark.parametrize(("style", "fault"), [("scaling_cell", "forward"), ("graph_cell", "batch")])
def test_the_reductions_for_an_accelerator_give_the_same_numbers(server, script, tmp_path, style, fault):
    code = f"""
        import runpy
        sys.modules["dumpwatch.capture.mindspore.measure"].is_on_host = lambda: False
        runpy.run_path({str(STYLES)!r}, run_name="__main__")
    """
    host, device = (
        server.run(tmp_path / name, each, style, fault) for name, each in (("a", STYLES), ("b", script(code)))
    )
    assert device.outcome == host.outcome and [each.iteration for each in device.alerts()] == [4]
    for node, statistic in (
        ("loss", "max"),
        ("loss_scale", "max"),
        (r"head.out.weight(\.update)?", "l2"),
        ("lr", "max"),
    ):
        expected = Rows(host.capture).of(node, statistic)
        assert Rows(device.capture).of(node, statistic) == pytest.approx(expected, rel=1e-4, nan_ok=True)


def test_an_error_of_ours_switches_the_capture_off(server, script, tmp_path):
    code = """
        net, loss_fn, optimizer = parts()
        step = functional(net, loss_fn, optimizer)
        if measure := sys.modules.get("dumpwatch.capture.mindspore.measure"):
            measure.statistics = None  # in the middle of the first trace
        fingerprint([step(x, y) for x, y in batches(steps=3)], net)
    """
    alone, job = (server.run(tmp_path / str(each), script(code), captured=each) for each in (False, True))
    assert job.outcome == alone.outcome and job.stderr.count("the capture is switched off") == 1


def test_an_error_of_the_job_s_own_operator_still_reaches_the_job(server, script, tmp_path):
    """MindSpore raises it in whoever waits next, which is the capture."""
    code = """
        table = nn.Embedding(4, 2)
        optimizer = nn.SGD(table.trainable_params(), 0.1)
        grad_fn = ms.value_and_grad(lambda index: table(index).sum(), None, optimizer.parameters)
        for index in (0, 1, 9):
            loss, gradients = grad_fn(ms.Tensor([index]))
            optimizer(gradients)
            print(float(loss))
    """
    job = server.run(tmp_path, script(code))
    assert job.status == 1 and "should be in the range [0, 4)" in job.stderr and "switched off" not in job.stderr


def test_a_replay_that_fails_or_meets_a_collective_leaves_the_job_as_it_was(server, script, tmp_path):
    code = """
        net, loss_fn, optimizer = parts()
        seen = __import__("tempfile").mkdtemp(dir=".")

        def forward(x, y, step):
            loss = loss_fn(net(x), y)
            if os.path.exists(f"{seen}/{step}"):
                ops.AllReduce()(loss) if step == 1 else ops.matmul(x, x)
            os.mkdir(f"{seen}/{step}")
            return loss * ops.log(ms.Tensor(-1.0 if step in (1, 3) else 2.0))

        for step, (x, y) in enumerate(batches()):
            loss, gradients = ms.value_and_grad(forward, None, optimizer.parameters)(x, y, step)
            if ops.isfinite(loss):
                optimizer(gradients)
        fingerprint(net)
    """
    job = server.both(tmp_path, script(code))
    excuses = {each.label for each in Rows(job.capture).catalog.tensors.values if each.node == "not_replayed"}
    assert excuses == {
        "it runs a collective, for which the other ranks would have to join",
        "it failed with RuntimeError",
    }

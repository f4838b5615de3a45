"""Whatever befalls the capture, the job runs on, and the run is not called healthy."""

import os
import signal
import subprocess

import pytest

from tests.support.captured import ENVIRONMENT, ROOT, Rows
from tests.support.live import checked

TRAINING = """
        train(model := Net(), adam(model), batches(60), after=trouble)
"""
TROUBLES = {
    "TypeError at ledger.py": """
        def trouble():
            sys.modules["dumpwatch.capture.pytorch.measure"].fingerprint = None
""",
    "File too large": """
        import resource
        def trouble():
            resource.setrlimit(resource.RLIMIT_FSIZE, (25000, 25000))
""",
    "does not answer": """
        from dumpwatch.capture import writer
        def trouble():
            writer.HUNG_SECONDS, writer._write = 0.1, lambda *_: time.sleep(1000)
            time.sleep(0.02)
""",
}


@pytest.mark.parametrize("reason", TROUBLES, ids=["an_error_of_ours", "a_full_disk", "a_hung_folder"])
def test_trouble_switches_it_off_with_one_warning(server, script, tmp_path, reason):
    alone = server.run(tmp_path / "alone", script(f"        trouble = bool{TRAINING}"), captured=False)
    done = server.run(tmp_path, script(TROUBLES[reason] + TRAINING))
    assert done.outcome == alone.outcome
    (warning,) = done.stderr.splitlines()
    assert warning.startswith("dumpwatch: the capture is switched off") and reason in warning
    if reason != "does not answer":  # such a folder cannot be told
        status = checked(done.capture)
        assert status.verdict == "unchecked" and 0 < status.checked.iterations < 60
        assert "switched itself off" in status.unreadable[0].reason


def test_a_folder_that_cannot_be_made_is_one_warning(job, tmp_path):
    (tmp_path / "run").write_text("")
    done = job("train(model := Net(), adam(model))")
    assert (done.status, len(done.stderr.splitlines())) == (0, 1)
    assert f"cannot write into {tmp_path}/run" in done.stderr


def test_after_kill_9_the_steps_before_it_are_read(job):
    done = job("""
        steps = iter(range(99))
        def trouble():
            if next(steps) == 20:
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGKILL)
        train(model := Net(), adam(model), batches(60), after=trouble)
    """)
    assert (done.status, list(Rows(done.capture).of("loss"))) == (-signal.SIGKILL, list(range(21)))


def test_what_the_job_lets_go_of_is_freed(job):
    done = job("""
        gc.disable()
        optimizer = adam(model := Net())
        held = []
        for x, gain, y in batches(6):
            for _ in range(4):
                held.append(weakref.ref(x := x.clone()))
                F.cross_entropy(model(x, gain), y).backward()
            optimizer.step()
        assert sum(each() is not None for each in held) == 1

        kept, held = [], []
        with torch.no_grad():
            for _ in range(100):
                held.append(weakref.ref(x := torch.ones(50000, 8)))
                kept.append(model(x, x[:, :1]).mean())
        assert sum(each() is not None for each in held) < 12

        weight = weakref.ref(model.head.weight)
        del model, optimizer
        gc.collect()
        assert weight() is None
    """)
    assert (done.status, done.stderr) == (0, "")


def test_a_healthy_step_waits_for_the_device_once_and_no_step_is_lost(job):
    done = job("""
        class Behind:
            recorded = finished = waits = 0

            def record(self, stream):
                self.number = Behind.recorded = Behind.recorded + 1

            def query(self):
                return self.number <= Behind.finished

            def synchronize(self):
                Behind.finished, Behind.waits = self.number, Behind.waits + 1

        torch.cpu.Event = Behind
        sys.modules["dumpwatch.capture.pytorch.measure"].is_on_host = lambda _: False
        optimizer = torch.optim.Adam((model := Net()).parameters())
        for step, (x, gain, y) in enumerate(batches(16)):
            Behind.waits = 0
            optimizer.zero_grad()
            for _ in range(3):
                F.cross_entropy(model(x, gain), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            print(Behind.waits)
        model.head.weight.grad.zero_()
        optimizer = torch.optim.Adam(model.parameters(), eps=0)
        (0 * model(x, gain).sum()).backward()
        optimizer.step()
    """)
    assert done.stdout.split()[1:] == ["1"] * 15
    assert list(Rows(done.capture).of("loss")) == list(range(17))
    assert [(each.iteration, each.op_type) for each in done.alerts()] == [(16, "Adam.step")]


def test_numbers_that_come_from_an_accelerator_are_the_same(server, script, tmp_path):
    code = """
        if sys.argv[1] == "device":
            sys.modules["dumpwatch.capture.pytorch.measure"].is_on_host = lambda _: False
        train(model := Net(), adam(model))
    """
    host, device = (Rows(server.run(tmp_path / each, script(code), each).capture) for each in ("host", "device"))
    for node, statistic in (("loss", "max"), ("head", "min"), *((f"head.weight{e}", "l2") for e in ("", ".grad"))):
        assert device.of(node, statistic) == host.of(node, statistic) != {}


def test_a_capture_that_is_off_says_nothing_more_as_python_exits(torch_python, tmp_path):
    code = """if True:
        import gc, torch
        from dumpwatch import capture
        capture.start("run")
        optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters())
        model(torch.ones(2)).backward()
        optimizer.step()
        capture.session.SESSION.switch_off(OSError("no room"))
        gc.freeze()  # the model is then freed after the capture's modules
    """
    environment = {**os.environ, **ENVIRONMENT, "PYTHONPATH": str(ROOT / "daemon")}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    done = subprocess.run([torch_python, "-c", code], timeout=300, **options)
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1), done.stderr


def test_pytorch_s_other_tools_work_as_before(server, script, tmp_path):
    path = script("""
        import copy, io, pickle
        from torch.utils.flop_counter import FlopCounterMode

        optimizer = adam(model := nn.Sequential(nn.Linear(8, 3), nn.Tanh()))
        x, results = torch.ones(4, 8), []
        for step in range(2):
            with FlopCounterMode(display=False) as counter:
                model(x).sum().backward()
            results += [counter.get_total_flops(), torch.jit.trace(model, x)(x), torch.fx.symbolic_trace(model).code]
            results += [torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)]
            results += [torch.export.export(model, (x,)).module()(x), torch.autograd.functional.jacobian(model, x)]
            with torch.inference_mode():
                results += [model(x).mul_(2), model(x.clone().add_(1))]
            with torch.device("meta"):
                results += [nn.Linear(2, 2)(torch.ones(2)).shape]
            torch.set_default_device("meta")
            results += [nn.Linear(2, 2)(torch.ones(2)).device]
            torch.set_default_device(None)
            optimizer.step()
        train(model := Net(), optimizer := adam(model))
        torch.__future__.set_swap_module_params_on_conversion(True)
        saved = pickle.dumps([copy.deepcopy(model.double()), optimizer, torch.save, nn.utils.clip_grad_norm_])
        fingerprint(results, model, b"dumpwatch" in saved)
    """)
    assert server.both(tmp_path, path).status == 0


def test_a_signal_that_arrives_during_a_replay_is_not_undone(job):
    done = job("""
        stop = False
        def ask_to_stop(*_):
            global stop
            stop = True
        signal.signal(signal.SIGUSR1, ask_to_stop)

        class Signalling(Net):
            def forward(self, x, gain):
                if sys.getprofile():
                    signal.raise_signal(signal.SIGUSR1)
                return super().forward(x, -gain if len(x) == 7 else gain)

        train(model := Signalling(), adam(model), [[each[:size] for each in next(batches())] for size in (8, 7)])
        assert stop
    """)
    assert done.status == 0, done.stderr


def test_a_warning_names_the_job_s_line(job):
    done = job("""
        optimizer = adam(model := nn.Linear(8, 1))
        for x, _, y in batches(3):
            torch.ones(1).std()
            F.mse_loss(model(x), y.float()).backward()
            optimizer.step()
    """)
    assert "UserWarning: std()" in done.stderr and "UserWarning: Using a target size" in done.stderr
    assert "  torch.ones(1).std()\n" in done.stderr and "dumpwatch" not in done.stderr

"""`dumpwatch capture` itself, as a user runs it."""

import ast
import json
import os
import re
import signal
import subprocess
import sys

import httpx
import numpy as np
import pytest

from tests.support.captured import ENVIRONMENT, JOBS, Rows, line_with
from tests.support.kit import COMMAND, ROOT, Daemon, dumpwatch, until

MODEL = line_with("styles.py", "# origin: model")
COUNTING = """
import signal, sys, time
got = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: got.append(number))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(40 + len(got))
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """The job's environment knows nothing of dumpwatch, but for the scripts' own folder."""
    monkeypatch.chdir(tmp_path)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def capture(*arguments, **options):
    return dumpwatch("capture", "run", *arguments, **options)


def test_streams_arguments_and_status_pass_through():
    code = "import sys; print(sys.stdin.read(), sys.argv[1:]); sys.stderr.write('own\\n'); sys.exit(7)"
    done = capture("--", sys.executable, "-c", code, "--trace", "a b", input="typed")
    assert (done.returncode, done.stdout) == (7, "typed ['--trace', 'a b']\n")
    assert done.stderr.startswith("own\ndumpwatch: no training was seen") and not os.path.exists("run")


@pytest.mark.parametrize(("words", "status"), [(["sh", "-c", "kill -9 $$"], 137), (["./absent"], 127), (["/"], 126)])
def test_a_job_that_is_killed_or_cannot_start_has_the_shell_s_status(words, status):
    assert capture("--no-watch", "--", *words).returncode == status


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--trace", "5-2"], "rising range"),
        (["--no-watch", "--web.listen-address", ":1"], "--no-watch leaves nothing"),
        (["--web.listen-address", "nonsense"], "nonsense"),
        (["--config", "absent.toml"], "absent.toml"),
    ],
)
def test_bad_usage_is_refused_before_the_job_starts(options, words):
    done = capture(*options, "--", "touch", "started")
    assert (done.returncode, os.path.exists("started")) == (2, False) and words in done.stderr


def test_the_command_s_first_word_is_not_taken_for_a_forgotten_folder():
    done = dumpwatch("capture", "--", "env", "touch", "started")
    assert (done.returncode, os.listdir()) == (2, []) and "before the `--`" in done.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to_the_command", "to_its_group"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_signal_reaches_the_job_exactly_once(send, number):
    words = [*COMMAND, "capture", "run", "--no-watch", "--", sys.executable, "-c", COUNTING]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        process.stdout.readline()
        send(process.pid, number)
        assert process.wait(30) == 41


def test_other_python_processes_are_left_alone_and_keep_their_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    code = "import sitecustomize, sys, threading; print(sitecustomize.MARK, sys.path, threading.active_count())"
    code += "; print([name for name in sys.modules if not name.startswith(('_dumpwatch', '__future__'))])"
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}:{ROOT / 'daemon'}"}
    alone = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert capture("--no-watch", "--", sys.executable, "-c", code, env=environment).stdout == alone


def test_the_part_inside_the_job_is_python_3_9_and_imports_only_its_framework():
    frameworks = {"pytorch": {"torch"}, "mindspore": {"mindspore", "numpy"}}  # MindSpore cannot run without NumPy
    for path in (ROOT / "daemon/dumpwatch/capture").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        foreign = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
        assert foreign <= frameworks.get(path.parent.name, set()), path


def test_under_torchrun_the_incident_is_printed_and_a_second_start_tells_only_its_own(torch_python, script):
    path = script("""
        from torch.utils.data import DataLoader
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        model = nn.parallel.DistributedDataParallel(Net())
        train(model, adam(model), DataLoader(list(batches(at=5 if rank else -1, seed=rank)), None))
        if rank == 0:
            torch.save(model.state_dict(), "last.pt")
        torch.distributed.destroy_process_group()
    """)
    launcher = [torch_python, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    with_kit = ["sh", "-c", f'PYTHONPATH="$PYTHONPATH:{JOBS}" exec "$@"', "sh"]
    done = capture("--", *with_kit, *launcher, "--nproc-per-node", 2, path, "bad")
    assert done.returncode == 0, done.stderr
    assert "CRITICAL non_finite in iteration 5 on rank 1" in done.stderr and f"source:   {MODEL}" in done.stderr
    assert re.search(r"spoilt: \S+/last.pt", done.stderr)
    assert done.stderr.splitlines()[-1].startswith("CRITICAL: NaN or infinity began in iteration 5 on rank 1")

    done = capture("--", torch_python, JOBS / "styles.py", "plain")
    assert "CRITICAL" not in done.stderr and done.stderr.splitlines()[-1].startswith("HEALTHY"), done.stderr


def test_spawned_and_compiled_processes_are_reached_and_nothing_is_compiled_again(torch_python, tmp_path):
    (tmp_path / "spawning.py").write_text(
        f"import sys, torch\nsys.path.append({str(JOBS)!r})\nimport styles\n"
        "def member(_):\n    torch._dynamo.config.error_on_recompile = True\n    styles.compiled()\n"
        "if __name__ == '__main__':\n    torch.multiprocessing.spawn(member)\n"
    )
    done = capture("--no-watch", "--", torch_python, "spawning.py", "bad")
    assert (done.returncode, "dumpwatch" in done.stderr) == (0, False), done.stderr
    assert [each["source"] for each in json.loads(dumpwatch("check", "run", "--json").stdout)["incidents"]] == [MODEL]
    assert len(list(tmp_path.glob("run/launch_*"))) == 1


def test_the_page_the_metrics_and_the_incident_come_while_the_job_runs(torch_python, tmp_path):
    code = f"import sys; sys.path.append({str(JOBS)!r}); import styles; styles.loader(); input()"
    words = [*COMMAND, "capture", "run", "--web.listen-address", "127.0.0.1:0", "--", torch_python, "-c", code, "bad"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        url = re.search(r"the page is at (\S+)/", process.stderr.readline())[1]
        assert any("CRITICAL non_finite in iteration 5" in line for line in process.stderr)
        with httpx.Client(base_url=url, trust_env=False) as client:
            assert "block/log.0" in client.get("/").text
            until(lambda: "dumpwatch_pipeline_rows_total" in client.get("/metrics").text)
        assert process.communicate("\n")[1].splitlines()[-1].startswith("CRITICAL")
    assert process.returncode == 0


def test_a_capture_that_switched_itself_off_is_reported_as_unchecked(torch_python, tmp_path):
    (tmp_path / "run").write_text("")
    done = capture("--", torch_python, JOBS / "styles.py", "by_hand")
    assert done.returncode == 0 and done.stderr.count("the capture is switched off") == 1
    assert done.stderr.splitlines()[-1].startswith("dumpwatch: UNCHECKED")


def test_a_daemon_gives_history_metrics_and_a_snapshot_with_the_origin_s_input(server, tmp_path):
    root = tmp_path / "job/run"
    with Daemon(tmp_path / "state", root) as daemon:
        server.run(root.parent, "styles.py", "skips_bad_losses", "bad")
        until(lambda: daemon.run()["checked"]["iterations"] == 12)
        (incident,) = daemon.incidents()
        assert (incident["iteration"], incident["source"]) == (5, MODEL)
        rows = Rows(root)
        assert daemon.metric("dumpwatch_loss") == rows.of("loss")[11]
        assert daemon.metric("dumpwatch_gradient_norm") == pytest.approx(rows.gradient_norms()[11])
        history = dumpwatch("history", "loss", "--url", daemon.url).stdout
        assert f"{rows.of('loss')[11]:.3f}"[:-1] in history, history
        until(lambda: daemon.metric("dumpwatch_snapshots_total", trigger="incident"))
    (copy,) = (tmp_path / "state/snapshots").rglob("TENSOR.*.npy")
    assert np.load(copy)[3].max() < 0 < np.load(copy)[2].min()


@pytest.mark.parametrize(
    "data",
    [
        "Accelerator(cpu=True).prepare(probe.watch(DataLoader(rows, 4), 'run'))",
        "skip_first_batches(probe.watch(DataLoader(rows, 4), 'run'), 0)",
        "probe.watch(Accelerator(cpu=True).prepare(DataLoader(rows, 4)), 'run')",
        "DataLoader(probe.watch(rows, 'run'), 4)",
    ],
)
@pytest.mark.parametrize("captured", [False, True])
def test_the_probe_survives_a_loader_that_is_built_anew(job, data, captured):
    done = job(
        f"""
        from accelerate import Accelerator, skip_first_batches
        from dumpwatch import probe
        from torch.utils.data import DataLoader, TensorDataset
        rows = TensorDataset(*map(torch.cat, zip(*batches())))
        optimizer = adam(model := Net())
        train(model, optimizer, {data})
        """,
        captured=captured,
    )
    assert [op["rows"] for op in json.loads((done.capture / "pipeline_counters_0.json").read_text())["ops"]] == [24]

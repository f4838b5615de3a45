"""Real runs with known outcomes get their truth: in one pass, in pieces, and from files that appear one by one."""

import json
import os
import random
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from dumpwatch import config
from dumpwatch.runs import finished
from dumpwatch.table import Step
from tests.support.court import Court, alarms, gist
from tests.support.live import Live, checked, findings

ZOO = [
    *("healthy_plain", "healthy_causal_mask", "healthy_loss_scale", "healthy_frozen_warmup"),
    *("mask_then_divergence", "masked_row", "nan_batch", "persistent_overflow", "spike", "dead_relu"),
    *("vanishing_gradient", "stuck_weight", "replica_drift"),
]
SQUARE = "Default_network-WithLossCell__loss_fn-MSELoss_Square-op0"
EXP = ("critical", 0, 3, "Torch.exp.0.forward", "computed")
OTHERS = {
    "mindspore/diverge_ms20": ("critical", 0, 3, "Square-op57", "computed"),
    "mindspore/statistic_ms20_columns": ("critical", 0, 3, "Square-op57", "computed"),
    **dict.fromkeys(
        ["mindspore/diverge_ms210", "mindspore/statistic_all_ms210", "mindspore/statistic_default_ms210"],
        ("critical", 0, 3, SQUARE, "computed"),
    ),
    "mindspore/restart_ms20": ("critical", 0, 1, "Square-op57", "unknown"),
    "mindspore/restart_ms210": ("critical", 0, 1, SQUARE, "unknown"),
    "mindspore/bfloat16_ms210": ("warning", 0, 0, "Default_Reciprocal-op0", "computed"),
    **{f"mindspore/{name}_ms{n}": None for name in ("half", "dtypes", "names", "train_eval") for n in (20, 210)},
    **{f"mindspore/{name}_ms210": None for name in ("branches", "sparse", "ranks")},
    **{f"msprobe/torch_{name}": EXP for name in ("diverge_statistics", "diverge_v8.3.3", "diverge_v1.3.0")},
    "msprobe/torch_mask_diverge": EXP,
    "msprobe/torch_diverge_tensor": ("critical", 0, 3, "Module.fc2.Linear.backward.0", "unknown"),
    "msprobe/torch_mask_healthy": None,
    "msprobe/torch_scaler_healthy": None,
    "msprobe/torch_bad_batch": ("critical", 0, 1, "Functional.linear.0.forward", "batch"),
    "msprobe/torch_two_ranks": ("critical", 1, 1, "Torch.log.0.forward", "computed"),
    **dict.fromkeys(
        ["msprobe/mindspore_diverge_statistics", "msprobe/mindspore_diverge_tensor"],
        ("critical", 0, 2, "Functional.exp.0.forward", "computed"),
    ),
}


def check_and_replay(root):
    """Gives what `check` finds, having made sure that the same steps give the same in pieces and with restarts."""
    with finished.check(str(root), config.load()) as report:
        reader, found = report.view.reader, report.status.incidents
        steps = [
            Step(
                rank=rank,
                execution=header.execution,
                iteration=header.iteration,
                rows=reader.rows(header.id),
                folders=tuple(str(root / os.fsdecode(folder)) for folder in header.folders),
            )
            for rank, header in reader.steps()
        ]
    ranks = sorted({step.rank for step in steps})
    for order in {tuple(ranks), tuple(reversed(ranks))}:
        replay(Court(root, reader.catalog), sorted(steps, key=lambda step: order.index(step.rank)), found)
    return found


def replay(court, steps, expected):
    chance, saved, paged = random.Random(5), {}, set()
    for at, step in enumerate(steps):
        for end in sorted(chance.sample(range(1, len(step.rows) + 1), min(len(step.rows), 6))):
            paged |= {i.id for i in alarms(court.show(replace(step, rows=step.rows[:end]), whole=False))}
        before = court.show(step)
        paged |= {incident.id for incident in alarms(before)}
        if at % 4 == 1:
            saved[step.rank, step.execution] = at, court.judge.checkpoint(step.rank, step.execution)
        if at % 5 == 4:
            ended = court.judge.ended
            court.restart()
            court.judge.ended = ended
            for rank, execution in sorted({(each.rank, each.execution) for each in steps[: at + 1]}):
                since, checkpoint = saved.get((rank, execution), (-1, None))
                court.judge.restore(rank, execution, checkpoint)
                for again in steps[since + 1 : at + 1]:
                    if (again.rank, again.execution) == (rank, execution):
                        court.graphs.of(rank).learn(again.rows, again.folders[0], again.execution)
                        court.judge.settle(again)
            assert [(i.id, i.severity, i.node) for i in court.incidents()] == [
                (i.id, i.severity, i.node) for i in before
            ]
    assert gist(court.stored) == gist(expected)
    assert len(court.stored) == len(expected)
    assert paged == {incident.id for incident in alarms(court.stored)}


@pytest.mark.parametrize("name", ZOO)
def test_a_run_of_the_zoo_gets_its_truth(samples, name):
    truth = json.loads((samples("zoo") / "truth.json").read_text())[name]
    found = alarms(check_and_replay(samples("zoo") / name))
    if truth.get("healthy"):
        assert not found
        return
    (incident,) = found
    assert (incident.kind, incident.iteration, incident.cause) == (
        truth["kind"],
        truth["iteration"],
        truth.get("cause"),
    )
    assert incident.node in truth["nodes"]
    assert incident.rank in truth.get("ranks", [truth["rank"]])
    assert incident.source.startswith("zoo.py:")


@pytest.mark.parametrize("path", OTHERS)
def test_a_sample_gets_its_truth(samples, path):
    archive, name = path.split("/")
    truth = OTHERS[path]
    assert gist(check_and_replay(samples(archive) / name)) == ([("non_finite", *truth)] if truth else [])


def test_a_flat_folder_names_its_first_bad_file(samples):
    assert [(i.severity, i.node) for i in checked(samples("mindspore") / "tensordump_ms210").incidents] == [
        ("warning", "after.log")
    ]


@pytest.mark.parametrize("name", ["healthy_loss_scale", "masked_row"])
def test_the_daemon_agrees_with_check_on_files_that_appear_in_order(samples, tmp_path, name):
    source, root = samples("zoo") / name, tmp_path / "run"
    files = [path for path in source.rglob("*") if path.is_file()]
    files.sort(key=lambda path: int(path.name.split(".")[4]) if path.suffix == ".npy" else 0)
    root.mkdir()
    live, paged = Live(root, tmp_path / "state"), set()
    for number, path in enumerate(files):
        copy = root / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        os.link(path, copy)
        if number % 37 == 0:
            paged |= {incident.id for incident in alarms(live.poll().incidents)}
        if number % 900 == 899:
            live.restart()
    status = live.settle()
    live.close()
    assert findings(status)["incidents"] == findings(checked(source))["incidents"]
    assert paged == {incident.id for incident in alarms(status.incidents)}


@pytest.mark.parametrize("name", ["torch_scaler_healthy", "torch_diverge_statistics", "torch_bad_batch"])
def test_a_stray_file_beside_a_dump_changes_no_verdict(samples, tmp_path, name):
    def told(root):
        return [(each.severity, each.node, each.source, each.summary) for each in checked(root).incidents]

    root = shutil.copytree(samples("msprobe") / name, tmp_path / name)
    np.save(root / "labels.npy", np.arange(5))
    assert told(root) == told(samples("msprobe") / name) != []

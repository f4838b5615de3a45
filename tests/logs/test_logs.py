"""Logs through the engine: where they lie, what their tags mean, restarts, and the Trainer's state."""

import codecs
import json
import math
import os
import shutil
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dumpwatch import config, tags
from dumpwatch.runs import finished
from dumpwatch.sources.logs import search
from dumpwatch.sources.logs.stream import LogStream
from dumpwatch.table import Catalog
from tests.pruning.test_pruning import Kept
from tests.support.kit import Dump, npy
from tests.support.live import Live, checked, findings
from tests.support.logs import Writer, trainer_state

NAN = math.nan


def falling(count, first=0, seed=0):
    steps = np.arange(first, first + count)
    return (2 + 6 / (1 + steps / 20) + np.random.default_rng([seed, first]).normal(0, 0.02, count)).tolist()


def gist(status):
    return [(each.kind, each.severity, each.state, each.execution, each.iteration) for each in status.incidents]


def history(root, node):
    with finished.check(str(root), config.load()) as report:
        reader = report.view.reader
        (tensor,) = (number for number, each in enumerate(reader.catalog.tensors.values) if each.node == node)
        points, rows = reader.history([tensor], None)
        return list(zip(points["iteration"].tolist(), rows["mean"].tolist(), strict=True))


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("hf-healthy", []),
        ("hf-restart", []),
        ("hf-nan", [("non_finite", "critical", "open", 0, 25)]),
        ("hf-nan10", [("non_finite", "critical", "open", 0, 30)]),
        ("mindspore-summary/collector-healthy", []),
        ("mindspore-summary/collector-nan", [("non_finite", "critical", "open", 0, 5)]),
        ("mindspore-summary/record", [("non_finite", "warning", "open", 0, 3)]),
        ("tensorboard/lightning", []),
    ],
)
def test_each_real_log_gets_its_truth(samples, root, run, expected):
    status = checked(samples("logs") / run)
    assert (gist(status), status.has_gaps) == (expected, False)
    if run.startswith("hf"):
        shutil.copy(samples("logs") / run / "trainer_state.json", root)
        assert gist(checked(root)) == expected


@pytest.mark.parametrize(
    ("logged", "expected"),
    [
        ("train/loss train/grad_norm train/learning_rate eval/loss train/train_loss", "0 1 2 -"),
        ("train_loss_epoch,train_loss_step,grad_2.0_norm/fc.weight,grad_2.0_norm_total,lr-Adam", "1 3 4 -"),
        ("lm loss vs samples,lm loss,grad-norm,learning-rate,loss-scale,lm loss validation", "1 2 3 4"),
        ("loss_metrics/global_max_loss loss_metrics/global_avg_loss grad_norm lr/AdamW", "1 2 3 -"),
        ("lm-loss loss_vs_samples loss loss-scale", "2 - - 3"),
        ("Loss/test Loss/train LearningRate GradNorm", "1 3 2 -"),
        ("loss/kl loss/ce loss/total lr-Adam-momentum layer1/grad_norm", "2 - - -"),
        ("accuracy val_loss best_loss", "- - - -"),
    ],
)
def test_the_curves_are_known_by_their_tags(root, logged, expected):
    names = logged.split("," if "," in logged else None)
    Writer(root).curves(range(3), {name: [1.0] * 3 for name in names})
    with finished.check(str(root), config.load()) as report:
        reader = report.view.reader
        found = reader.graph(0).landmarks()
        curves = (found.loss, found.gradient_norm, found.rate, found.scale)
        places = ["-" if each is None else str(names.index(reader.catalog.tensors[each].node)) for each in curves]
    assert " ".join(places) == expected


def test_a_log_with_no_loss_is_unchecked_until_the_tag_is_named(root, live):
    Writer(root / "tb").curves(range(200), {"nll": [*falling(150), *[9.0] * 50], "acc": [0.5] * 200})
    for status in (checked(root), live.settle()):
        assert status.verdict == "unchecked"
        assert "it has 'nll', 'acc'" in status.problem
    live.restart()
    assert live.settle().verdict == "unchecked"
    assert gist(checked(root, {"tags": {"loss": " NLL"}})) == [("spike", "warning", "open", 0, 150)]


def test_a_later_launch_with_no_loss_is_unchecked_but_an_evaluation_is_not(root):
    Writer(root / "a", ago=90).losses([1.0, NAN, NAN, NAN])
    Writer(root / "a", ago=60, process=8).losses([0.5, 0.6], tag="eval/accuracy")
    status = checked(root)
    assert (status.verdict, status.problem) == ("critical", None)
    Writer(root / "b", ago=30, process=9).losses([0.5, 0.6], tag="objective")
    assert "'objective'" in checked(root).problem


def test_a_loss_with_no_steps_is_unchecked(root):
    Writer(root).curves([0] * 200, {"loss": falling(200)})
    assert "every loss at step 0" in checked(root).problem


@pytest.mark.parametrize(("name", "setting"), [("loss", {}), ("Train_Loss", {}), ("nll", {"tags": {"loss": "nll"}})])
def test_a_saved_loss_is_a_curve_too(root, name, setting):
    for step, loss in enumerate([*falling(40), 30.0]):
        (root / f"step{step}").mkdir()
        (root / f"step{step}" / f"{name}.npy").write_bytes(npy(np.float32([loss])))
        (root / f"step{step}" / "loss_mask.npy").write_bytes(npy([1.0]))
    assert [(each.kind, each.node, each.iteration) for each in checked(root, setting).incidents] == [
        ("spike", name, 40)
    ]
    assert tags.curve_of("loss_mask", tags.Tags()) and not tags.is_bare("loss_mask")


def test_tags_that_count_samples_or_epochs_go_with_their_step(root):
    writer = Writer(root)
    for step in range(1, 7):
        writer.add(("lr", 0.1, step), ("lr vs samples", step, step * 512), ("lm loss", 1.0, step))
        writer.add(*[("Accuracy/val", step, step // 3)] * (step % 3 == 0))
    assert history(root, "lr vs samples") == [(step, step) for step in range(1, 7)]
    assert history(root, "Accuracy/val") == [(3, 3), (6, 6)]
    assert checked(root).ranks[0].execution == 0


def test_the_values_of_one_step_are_averaged(root):
    Writer(root).curves([0, 0, 1, 1], {"loss": [1.0, 3.0, 2.0, 6.0]})
    assert history(root, "loss") == [(0, 2), (1, 4)]


def test_so_are_those_that_arrive_one_by_one(root, live):
    """The last micro-batch of each step alone would be a leap."""
    writer = Writer(root).add(
        *(("loss", loss + part, step) for step, loss in enumerate(falling(80)) for part in (-2, 2))
    )
    for step, loss in enumerate(falling(10, first=80), 80):
        for part in (-2, 2):
            writer.add(("loss", NAN if (step, part) == (87, -2) else loss + part, step))
            live.poll()
    assert gist(live.settle()) == gist(checked(root)) == [("non_finite", "warning", "closed", 0, 87)]


def test_no_file_of_a_process_gets_ahead_of_the_listing(root):
    writer, stream = Writer(root).losses(falling(3)), LogStream(str(root), Catalog())
    names = stream.claim(os.listdir(root))
    writer.losses(falling(3, first=3), first=3)
    assert stream.read(names, b"", 1000, False).iterations.tolist() == [0, 1, 2]


def test_files_of_one_process_are_one_launch(root):
    train, validation = Writer(root / "loss_train", number=1), Writer(root / "loss_val", number=2)
    Writer(root)
    train.losses([*falling(100), NAN])
    validation.moment = train.moment - 0.05
    validation.add(("loss", 99.0, 50))
    status = checked(root)
    assert [(each.node, each.execution, each.iteration) for each in status.incidents] == [("loss_train/loss", 0, 100)]
    assert history(root, "loss_val/loss") == [(50, 99)]


@pytest.mark.parametrize("how", ["beside", "purged", "in the same file", "in the same process"])
def test_what_a_restart_replaced_belongs_to_the_earlier_launch(root, live, how):
    first = Writer(root / "runs/Jan02_10-00_host", ago=50).losses([*falling(20), *[NAN] * 5])
    assert live.settle().verdict == "critical"
    second = {
        "beside": lambda: Writer(root / "runs/Jan02_10-30_host", ago=20, process=8),
        "purged": lambda: Writer(first.path.parent, ago=20, number=1, purge_step=24),
        "in the same file": lambda: first,
        "in the same process": lambda: Writer(first.path.parent, ago=20, number=1),
    }[how]()
    resumed = 24 if how == "purged" else 15
    second.losses(falling(30, resumed), resumed)
    status = live.settle()
    assert (status.verdict, gist(status)) == ("healthy", [("non_finite", "critical", "closed", 0, 20)])
    assert (status.ranks[0].execution, findings(status)) == (1, findings(checked(root)))


def test_another_job_does_not_close_an_incident(root):
    Writer(root / "llama/runs/1", ago=50).losses([1.0, NAN, NAN, NAN])
    Writer(root / "resnet/runs/1", ago=20, process=8).losses([*falling(100), 40.0], tag="Loss/train")
    assert gist(checked(root)) == [("non_finite", "critical", "open", 0, 1), ("spike", "warning", "open", 1, 100)]


def test_steps_that_fall_back_without_end_are_refused(root):
    Writer(root).curves([0, 1] * 220, {"loss": [1.0] * 440})
    assert "fall back more than 200 times" in checked(root).unreadable[0].reason


def test_a_file_that_is_begun_again_is_read_again(root, live):
    path = Writer(root, ago=50).losses([1.0] * 9).path
    live.settle()
    Writer(root / ".hidden", ago=20).losses([1.0, NAN]).path.rename(path)
    assert gist(live.settle()) == [("non_finite", "warning", "open", 1, 1)]


def test_each_rank_has_its_folder(root):
    for rank in (0, 1):
        Writer(root / f"tb/20250101-1200/rank_{rank}", process=rank).losses([1.0, 1.0, NAN if rank else 1.0])
    assert [(each.rank, each.execution) for each in checked(root).incidents] == [(1, 0)]


@settings(max_examples=8)
@given(st.lists(st.integers(1, 9000), max_size=6), st.integers(0, 5))
def test_the_verdict_does_not_depend_on_how_the_bytes_arrived(tmp_path_factory, cuts, restart_at):
    folder = tmp_path_factory.mktemp("arrival")
    losses = falling(150)
    losses[70], losses[140:] = 30.0, [NAN] * 10
    writer = Writer(folder / "whole").curves(range(150), {"lr": [0.1] * 150, "loss": losses})
    (folder / "run").mkdir()
    live, data = Live(folder / "run", folder / "state"), writer.path.read_bytes()
    for at, end in enumerate([*sorted(cuts), len(data)]):
        (folder / "run" / writer.path.name).write_bytes(data[:end])
        live.poll()
        if at == restart_at:
            live.restart()
    status = live.settle()
    live.close()
    assert findings(status) == findings(checked(folder / "whole"))
    assert [each.iteration for each in status.incidents] == [70, 140]


def test_a_log_that_appears_deep_down_is_found(root, live):
    (root / "outputs").mkdir()
    live.settle()
    Writer(root / "outputs/2025-01-01/12-00-00/lightning_logs/version_0", ago=1).losses([1.0, NAN])
    assert live.poll().verdict == "warning"


def test_a_data_set_is_not_crawled_and_checkpoints_are_no_strays(root, monkeypatch):
    Writer(root / "runs/a").losses([1.0] * 3)
    (root / "latest").symlink_to("runs")
    for number in range(search.MAX_SUBFOLDERS + 1):
        (root / f"images/n{number}").mkdir(parents=True)
    for name in ("data/train.npy", "checkpoint-9/optimizer.pt", "best_model.pt", "predictions.npz"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(npy([1.0]))
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(os.path.basename(path)) or scandir(path))
    search.Search(str(root)).look(os.listdir(root))
    assert "images" in listed and "n0" not in listed
    status = checked(root)
    assert (status.verdict, status.problem, status.checked.tensors) == ("healthy", None, 3)


def test_a_log_beside_a_dump_is_judged_and_closes_nothing(root):
    Dump(root).train(4, bad_from=2)
    Writer(root / "summary").losses([*falling(100), 40.0])
    status = checked(root)
    assert gist(status) == [("non_finite", "critical", "open", 0, 2), ("spike", "warning", "open", 1, 100)]


def test_a_dump_below_a_folder_with_logs_is_still_checked(root):
    Dump(root / "debug").train(4, bad_from=2)
    Writer(root / "runs/a").losses([1.0] * 3)
    assert checked(root).verdict == "critical"


@pytest.mark.parametrize(
    ("norms", "losses", "expected"),
    [
        ([1, 1, NAN, 1, math.inf, 1], [2] * 6, [("non_finite", "info", "closed", 0, 2)]),
        ([NAN] * 12 + [1], [2] * 13, [("non_finite", "info", "closed", 0, 0)]),
        ([1, 1, NAN], [2] * 3, [("non_finite", "warning", "open", 0, 2)]),
        ([1] + [NAN] * 8, [2] * 9, [("persistent_overflow", "warning", "open", 0, 1)]),
        ([1] + [NAN] * 300, [2] * 301, [("persistent_overflow", "critical", "open", 0, 1)]),
        ([1] * 4, [2, NAN, 2, 2], [("non_finite", "warning", "closed", 0, 1)]),
        ([1, 0] + [1] * 300, [2] + [NAN] * 301, [("non_finite", "warning", "open", 0, 1)]),
        ([1] * 200 + [NAN] * 99, [2] + [NAN] * 298, [("non_finite", "critical", "open", 0, 1)]),
        ([1] + [0] * 4, [2] + [NAN] * 4, [("non_finite", "critical", "open", 0, 1)]),
        ([NAN] * 9, [0] * 9, [("non_finite", "warning", "open", 0, 0)]),
        ([NAN] * 40, [0] * 40, [("non_finite", "critical", "open", 0, 0)]),
        ([1] * 9 + [NAN] * 3 + [1], [1e-4] * 9 + [0] * 4, [("non_finite", "info", "closed", 0, 9)]),
    ],
)
def test_a_logged_nan_is_judged_by_what_follows(root, norms, losses, expected):
    Writer(root).curves(range(len(norms)), {"train/loss": losses, "train/grad_norm": norms})
    assert gist(checked(root)) == expected


def test_a_metric_warns_once_it_has_been_finite_and_can_be_ignored(root):
    curves = {"loss": [1.0] * 4, "best": [math.inf, 1, 1, 1], "precision": [1, 1, NAN, 1]}
    Writer(root).curves(range(4), curves)
    assert [(each.node, each.severity) for each in checked(root).incidents] == [
        ("best", "info"),
        ("precision", "warning"),
    ]
    assert not any(each.is_alert for each in checked(root, {"ignore": [{"nodes": ["precision"]}]}).incidents)


def test_any_scalar_can_be_watched(root):
    Writer(root).curves(range(400), {"loss": falling(400), "max_logit": [5.0] * 300 + [2e3] * 9 + [5.0] * 91})
    watchpoint = {"name": "logits", "condition": "too_large", "nodes": ["max_logit"], "max_gt": 1e3}
    status = checked(root, {"watchpoint": [watchpoint]})
    assert (gist(status), status.watchpoints[1].hits) == ([("watchpoint", "warning", "closed", 0, 300)], 9)


def test_the_trainer_s_values_count_once_from_checkpoint_to_checkpoint(root, live):
    losses = falling(60)
    for count in (20, 40, 60):
        trainer_state(root / f"checkpoint-{count * 10}", losses[:count], every=10)
        shutil.rmtree(root / f"checkpoint-{count * 10 - 400}", ignore_errors=True)
        assert live.settle().checked.iterations == count
        live.restart()
    trainer_state(root, losses, every=10)
    os.utime(root / "checkpoint-400/trainer_state.json")  # as a copy leaves it
    for status in (live.settle(), checked(root)):
        assert (status.verdict, status.checked.iterations, status.ranks[0].execution) == ("healthy", 60, 0)


def test_a_trainer_that_resumes_from_an_earlier_checkpoint_is_a_new_launch(root):
    losses = falling(40)
    runs = {20: losses[:20], 40: [*losses[:30], *[0.0] * 10], 35: [*losses[:20], *falling(15, 20, seed=1)]}
    for place, (count, own) in enumerate(runs.items()):
        norms = [1.0 if loss else NAN for loss in own]
        os.utime(
            trainer_state(root / f"checkpoint-{count}", own, grad_norm=norms), (time.time() - 90 + 20 * place,) * 2
        )
    status = checked(root)
    assert (gist(status), status.checked.iterations) == ([("non_finite", "critical", "closed", 0, 31)], 55)


def test_a_state_saved_on_windows_reads_the_same(root):
    path = trainer_state(root, [2.0, NAN])
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert gist(checked(root)) == [("non_finite", "warning", "open", 0, 2)]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"log_history": [{"loss": 1', "cut off"),
        ("[" * 100_000, "nested too deeply"),
        ('{"log_history": [{"loss": 1}]}', "no `step`"),
        ('{"log_history": [{"step": 1e999}]}', "no `step`"),
        ("[1]", "not the Trainer's"),
        ("{'a': 1}", "not JSON"),
    ],
    ids=range(6),
)
def test_a_bad_state_is_named_and_costs_nothing_else(root, content, reason):
    Writer(root / "runs/a").losses([1.0] * 3)
    (root / "trainer_state.json").write_text(content)
    status = checked(root)
    assert (status.checked.tensors, status.unreadable[0].path) == (3, "trainer_state.json")
    assert reason in status.unreadable[0].reason


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4), st.lists, max_leaves=3
)
_ENTRIES = st.fixed_dictionaries(
    {"step": st.integers(-2, 9) | _VALUES}, optional=dict.fromkeys(["loss", "grad_norm", "", "\ud800"], _VALUES)
)


@settings(max_examples=40)
@given(st.lists(_ENTRIES, max_size=5))
def test_any_history_is_judged_or_refused_and_hides_no_other_log(tmp_path_factory, entries):
    root = tmp_path_factory.mktemp("history")
    Writer(root / "other/job").losses([2.0, NAN, NAN, NAN])
    (root / "trainer_state.json").write_text(json.dumps({"log_history": entries}))
    status = checked(root)
    assert status.verdict == "critical"
    assert "internal error" not in (status.problem or "")


def test_logs_are_never_pruned(root):
    logs = [Writer(root / f"runs/version_{each}", process=each).losses(falling(50)).path for each in range(3)]
    logs += [trainer_state(root / f"checkpoint-{steps}", falling(steps, seed=1)) for steps in (10, 20, 30)]
    kept = Kept(Dump(root).train(6), {"keep_last": 1})
    kept.settle()
    kept.close()
    assert len(kept.left()) < 6
    assert all(path.exists() for path in logs)

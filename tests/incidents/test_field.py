"""Runs that re-create public bug reports and everyday work get their truth, and words that fit their scripts."""

import json
import re
import shutil

import pytest

from benchmarks.field import score
from dumpwatch.cli import report
from tests.support.court import alarms
from tests.support.live import Live, checked, findings

# By run: its severity, last good iteration and first sound one after it; what its text must say; and what it must not.
FAULTS = {
    "reports/labels_all_ignored": ("warning", 4, 6, "Every label of the batch is -100", "epsilon|checkpoint"),
    "reports/adam_fp16_eps": ("critical", None, None, "epsilon such as Adam's 1e-8 rounds to 0", "add a|checkpoint"),
    "reports/adam_fp16_eps_foreach": ("critical", None, None, "optimizer's update turned finite gr", "checkpoint"),
    "reports/bn_stats_poisoned": ("critical", 4, None, "running statistics, so evaluation is spoilt", "the weights"),
    "reports/t5_ff_overflow": ("warning", 4, 10, "scaler skipped the update.*came back in iteration 9", "weights"),
    "reports/rmsnorm_fp16_zeros": ("warning", None, None, "rsqrt turned into zeros", "absorbed"),
    "reports/rmsnorm_fp16_zeros_late": ("warning", 4, None, "rsqrt turned into zeros", "absorbed"),
    "reports/focal_pow": ("critical", 9, None, "no finite slope at 0", "scaler|the loss"),
    "reports/nan_labels_masked_late": ("critical", 3, None, "Mask before mse_loss", "how it is loaded"),
    "reports/nan_labels_masked_late_always": ("critical", None, None, "20 steps in a row.*Mask before", "overflowed"),
    "reports/nan_labels_then_sqrt": ("critical", 4, None, "square root has no finite slope", "batch|the loss"),
    "reports/reverse_kl_underflow": ("critical", 4, None, "Only a part of that backward", "not dumped"),
    "reports/kl_metric_padding": ("warning", 3, None, "logged metric.*Mask before exp", "absorbed"),
    "reports/mask_min_overflows": ("critical", 4, None, "Every position of a row is masked", "scaler"),
    "reports/meta_init_skips_norm": ("critical", None, None, r"\(2.weight\).*initialised", "earlier|checkpoint"),
    "reports/ddp_clip_spreads": ("critical", 3, None, "It spread to rank 0", "batch"),
    "reports/ctc_too_short": ("critical", 4, None, "target is too long for its input", "finite inputs"),
    "reports/old10_masked_row": ("critical", 4, None, "Every position of a row is masked", "scaler"),
    "reports/ms_no_matched_boxes": ("critical", 5, None, "mean over an empty selection", "Gradients_|epsilon"),
    "reports/ms_amp_o2_overflow": ("critical", 5, None, "MatMul overflowed float16.*inside 2-Dense", "scaler"),
    "practice/hf_ignored": ("warning", 15, 17, "loss_utils.py:49.*hf_trainer.py:89.*is -100", "epsilon"),
    "practice/hf_ignored_rawloss": ("warning", 15, 17, "is -100.*A running total", "epsilon"),
    "practice/hf_resumenan": ("critical", 5, None, "up_proj.weight.*does not show whether", "batch"),
    "practice/ms_jit_backward": ("critical", 5, None, "SqrtGrad.*In sample 5 of 8", "may lie earlier"),
    "practice/ms_pynative": ("critical", 5, None, "shows no forward pass", "computed"),
}
SOUND = [
    *("reports/t5_ff_clamped", "reports/nan_labels_healthy", "reports/nan_labels_rare_healthy"),
    *("reports/lora_checkpoint_healthy", "reports/ctc_zero_infinity_healthy", "reports/rl_action_mask_healthy"),
    *("reports/scaler_growth_healthy", "reports/fcos_inf_area_healthy", "reports/old03_dummy_collective"),
    *("reports/old05_inner_nan", "reports/old09_receive_buffers", "reports/old16_large_fp16"),
    *("practice/hf_collapse_false_batch_nan", "practice/hf_accumulation_metrics", "practice/gpt2_full_tied_gradnorm"),
    *("practice/twin_fp32", "practice/twin_bf16", "practice/twin_eps"),
]
NON_FINITE = ("non_finite", "persistent_overflow")


def truths(samples, archive):
    return json.loads((samples(archive) / "truth.json").read_text())


def written_at(path):
    match = re.search(r"\.(\d{16})\.|step(\d+)/", str(path))
    return (int(match[1] or match[2]) if match else -1), str(path.parent), path.name == "dump.json"


def judged_both_ways(source, tmp_path):
    """What `check` finds, having made sure that the daemon ends with the same, and is never graver on the way."""
    root, shown = tmp_path / "run", set()
    live = Live(root, tmp_path / "state")
    files = sorted((path.relative_to(source) for path in source.rglob("*") if path.is_file()), key=written_at)
    for number, file in enumerate(files):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / file, root / file)
        if file.name == "dump.json" or (file.suffix == ".npy" and number % 43 == 0):
            shown |= {(each.id, each.severity) for each in alarms(live.poll().incidents) if each.kind in NON_FINITE}
    status, expected = live.settle(), checked(source)
    live.close()
    assert findings(status) == findings(expected)
    final = [each for each in alarms(status.incidents) if each.kind in NON_FINITE]
    assert shown <= {(each.id, severity) for each in final for severity in ("warning", each.severity)}
    assert [each.summary for each in alarms(status.incidents)] == [each.summary for each in alarms(expected.incidents)]
    return expected


def test_no_run_is_left_out(samples):
    for archive in ("reports", "practice"):
        for name, truth in truths(samples, archive).items():
            if truth.get("healthy") or truth.get("kind", truth.get("fault")) in NON_FINITE:
                assert f"{archive}/{name}" in (SOUND if truth.get("healthy") else FAULTS)


@pytest.mark.parametrize("path", FAULTS)
def test_a_fault_gets_its_truth(samples, tmp_path, path):
    archive, name = path.split("/")
    truth = truths(samples, archive)[name] | ({"cause": "unknown"} if name == "reverse_kl_underflow" else {})
    *course, said, unsaid = FAULTS[path]
    (incident,) = alarms(judged_both_ways(samples(archive) / name, tmp_path).incidents)
    assert (incident.kind, incident.iteration) == (truth.get("kind", "non_finite"), truth["iteration"])
    assert (incident.rank, incident.cause) == (truth.get("rank", 0), truth.get("cause", incident.cause))
    assert incident.node in truth.get("nodes", [incident.node])
    assert [incident.severity, incident.last_good_iteration, incident.recovered_iteration] == course
    lines = list(report.of_incident(incident))
    assert lines[-1].startswith("  next:")
    assert re.search(said, " ".join(lines))
    assert not re.search(unsaid, " ".join([incident.summary, incident.reason or "", incident.advice, incident.node]))


@pytest.mark.parametrize("path", SOUND)
def test_a_sound_run_raises_nothing_and_blames_no_batch_for_its_own_work(samples, tmp_path, path):
    archive, name = path.split("/")
    found = [each for each in judged_both_ways(samples(archive) / name, tmp_path).incidents if each.kind in NON_FINITE]
    assert not alarms(found)
    assert ("batch" in [each.cause for each in found]) == name.startswith("nan_labels")


def test_the_verdict_says_when_the_run_recovered(samples):
    verdict = report.of_verdict(checked(samples("reports") / "labels_all_ignored"), live=False)
    assert verdict.endswith("Last good iteration before it: 4. The run recovered in iteration 6.")


@pytest.mark.parametrize("name", ["static_tensor", "static_stat_inf"])
def test_in_a_static_graph_the_innermost_cell_is_named(samples, name):
    assert [each.node for each in checked(samples("layouts") / name).incidents] == ["Cell.network.act.Log.forward.0"]


def test_an_unrecorded_cast_is_not_blamed_on_the_batch(samples):
    (incident,) = checked(samples("layouts") / "cast").incidents
    assert incident.cause == "unknown"
    assert "cast to float16" in incident.reason and "risk_level" in incident.advice


def test_runs_of_the_same_kinds_in_other_shapes_get_their_truths(samples):
    runs = score.truths(samples("field"))
    assert len(runs) == 60
    assert {
        name: found for name, truth in runs.items() if (found := score.mistakes(samples("field") / name, truth))
    } == {}


@pytest.mark.parametrize(
    ("name", "node", "words"),
    [
        (
            "inputs_alone",
            "Tensor.__add__.0.forward",
            "holds no results, so it cannot tell what made it. Before it ran lin",
        ),
        ("backward_alone", "Torch.pow.0.backward", "shows no forward pass"),
        ("forward_alone", "Torch._foreach_norm.0.forward", "may lie earlier"),
    ],
)
def test_a_dump_of_one_side_names_the_first_sign_and_says_that_it_cannot_tell(samples, name, node, words):
    (incident,) = alarms(checked(samples("field") / name).incidents)
    assert (incident.node, incident.cause) == (node, "unknown")
    assert words in incident.summary


@pytest.mark.parametrize("name", ["jit_with_evaluation", "jit_of_two_cells"])
def test_passes_that_are_numbered_apart_are_one_step_however_their_numbers_go(samples, tmp_path, name):
    (incident,) = judged_both_ways(samples("field") / name, tmp_path).incidents
    assert (incident.execution, incident.iteration, incident.last_good_iteration) == (0, 6, 5)

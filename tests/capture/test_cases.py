"""The scripts behind the `reports` and `practice` samples, and others in many styles, under the capture."""

import json

import pytest

from tests.support.captured import JOBS, Rows, line_with, truth_of

# The iteration, the rank, a piece of the line, the cause and the severity.
REPORTS = {
    "adam_fp16_eps": (0, 0, "optimizer.step()", "computed", "critical"),
    "adam_fp16_eps_foreach": (0, 0, "optimizer.step()", "computed", "critical"),
    "bn_stats_poisoned": (4, 0, "model(x[i])", "computed", "critical"),  # one of the steps before it only evaluates
    "ctc_too_short": (5, 0, "loss = criterion(", "computed", "critical"),
    "ddp_clip_spreads": (4, 1, "torch.sqrt(", "computed", "critical"),
    "focal_pow": (10, 0, "torch.pow(", "computed", "critical"),
    "kl_metric_padding": (4, 0, "torch.exp(", "computed", "warning"),
    "labels_all_ignored": (5, 0, "F.cross_entropy(", "computed", "warning"),
    "mask_min_overflows": (5, 0, "torch.softmax(", "computed", "critical"),
    "meta_init_skips_norm": (0, 0, "model(tokens[i])", "weights", "critical"),
    "nan_labels_masked_late": (4, 0, "F.mse_loss(", "batch", "critical"),
    "nan_labels_masked_late_always": (0, 0, "F.mse_loss(", None, "critical"),
    "nan_labels_then_sqrt": (5, 0, "torch.sqrt(", "computed", "critical"),
    "old10_masked_row": (5, 0, "key_padding_mask", "computed", "critical"),
    "reverse_kl_underflow": (5, 0, "F.kl_div(", "computed", "critical"),
    "rmsnorm_fp16_zeros": (0, 0, "x.pow(2)", "computed", "warning"),
    "rmsnorm_fp16_zeros_late": (5, 0, "x.pow(2)", "computed", "warning"),
    "t5_ff_overflow": (5, 0, "self.down(F.relu", "computed", "warning"),
}
SILENT = {"ddp_bypassed", "layer_not_in_optimizer", "lora_checkpoint_no_grad", "old18_bf16_norm_stuck"}
"""They make no NaN, and are the detectors' business."""
HEALTHY = sorted({path.stem for path in JOBS.glob("reports/*.py")} - REPORTS.keys() - SILENT)
TRAINER = "practice/hf_trainer.py"


@pytest.mark.parametrize("name", REPORTS)
def test_a_reported_fault(server, tmp_path, name):
    trace = "0-11" if name == "kl_metric_padding" else ""
    (incident,) = server.both(tmp_path, "run_report.py", name, trace=trace).alerts()
    iteration, rank, text, cause, severity = REPORTS[name]
    assert (incident.iteration, incident.rank, incident.cause, incident.severity) == (iteration, rank, cause, severity)
    assert incident.source == line_with(f"reports/{name}.py", text)


@pytest.mark.parametrize("trace", ["", "0-19"])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_reported_habit_that_is_no_fault(server, tmp_path, name, trace):
    assert server.run(tmp_path, "run_report.py", name, trace=trace).alerts() == []


@pytest.mark.parametrize(("name", "cause"), [("badsample", "batch"), ("fp16", "computed")])
def test_the_bad_sample_is_named(server, tmp_path, name, cause):
    (incident,) = server.run(tmp_path, "practice/loop_bugs.py", name).alerts()
    assert (incident.iteration, incident.cause) == (16, cause)
    assert incident.source == line_with("practice/loop_bugs.py", "cross_entropy")
    assert incident.location.startswith("In sample 5 of 32")


@pytest.mark.parametrize(("name", "kinds"), [("ddp", []), ("nosync", ["replica_drift"])])
def test_ranks_are_compared(server, tmp_path, name, kinds):
    assert [each.kind for each in server.run(tmp_path, "practice/loop_bugs.py", name).alerts()] == kinds


def test_the_trainer_s_batch_without_labels(server, tmp_path):
    (incident,) = server.both(tmp_path, TRAINER, "ignored", 19).alerts()
    assert (incident.iteration, incident.severity) == (16, "warning")
    assert incident.source.startswith("loss_utils.py:") and incident.user_source.startswith("hf_trainer.py:")


@pytest.mark.parametrize("name", ["bf16ckpt", "moe"])
def test_the_trainer_s_sound_runs(server, tmp_path, name):
    assert server.both(tmp_path, TRAINER, name, 4).alerts() == []


def test_the_numbers_are_those_of_the_trainer_s_log_also_after_a_resume(server, tmp_path):
    """With accumulation and tied weights. The Trainer logs a step under the number of steps that are then done."""
    for launch, (name, steps, iterations) in enumerate([("save", 12, range(12)), ("resumenan", 18, range(10, 16))]):
        job = server.run(tmp_path, TRAINER, name, steps)
        log = {entry["step"] - 1: entry for entry in json.loads((tmp_path / "log.json").read_text())}
        rows = Rows(job.capture, launch=launch)
        ours = {"loss": rows.of("loss"), "grad_norm": rows.gradient_norms(), "learning_rate": rows.of("lr")}
        assert list(ours["loss"]) == list(range(iterations[0], steps)) == list(rows.of("job_step").values())
        for key, values in ours.items():
            assert [values[at] for at in iterations] == pytest.approx([log[at][key] for at in iterations], rel=1e-5)
    (incident,) = job.alerts()
    assert (incident.execution, incident.iteration, incident.cause) == (1, 16, "weights")
    assert "layers.1.mlp.up_proj.weight" in incident.summary and incident.source.startswith("modeling_llama.py:")


@pytest.mark.parametrize("name", sorted(path.name for path in JOBS.glob("fresh/*.py")))
def test_a_script_in_another_style(server, tmp_path, name):
    assert server.both(tmp_path, f"fresh/{name}").gist() == truth_of(f"fresh/{name}")

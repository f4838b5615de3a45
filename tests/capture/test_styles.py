"""However the loop is written, the capture names the line of a NaN, and the job computes the same bits."""

import json

import pytest

from tests.support.captured import Rows, line_with
from tests.support.live import checked

STYLES = [
    *("plain", "loader", "checkpointing", "reentrant_checkpointing", "accumulation", "autocast", "scaler"),
    *("fused_scaler", "ddp", "two_optimizers", "split_optimizers", "ema", "custom_optimizer", "by_hand", "closure"),
    *("adversarial", "custom_function", "without_modules", "skips_bad_losses", "on_a_thread", "scripted", "stateful"),
    *("sensitive_kernels", "compiled", "compiled_blocks", "compiled_step"),
]
OWN_LINES = ("custom_function", "without_modules", "stateful")
MODEL = line_with("styles.py", "# origin: model")


@pytest.mark.parametrize("style", STYLES)
def test_a_nan_is_traced_to_its_line(server, tmp_path, style):
    job = server.both(tmp_path, "styles.py", style, "bad")
    line = line_with("styles.py", f"# origin: {style}") if style in OWN_LINES else MODEL
    assert job.gist() == [(5, int(style == "ddp"), line)]
    assert checked(job.capture).checked.iterations == 12


@pytest.mark.parametrize("style", [each for each in STYLES if each != "compiled_step"] + ["fsdp"])
def test_a_sound_job_raises_nothing(server, tmp_path, style):
    assert server.run(tmp_path, "styles.py", style).alerts() == []


@pytest.mark.parametrize(
    "style", ["sensitive_kernels", "reentrant_checkpointing", "two_optimizers", "stateful", "fsdp"]
)
def test_tracing_every_step_changes_no_bit(server, tmp_path, style):
    job = server.both(tmp_path, "styles.py", style, trace="0-11")
    assert list(Rows(job.capture).of(r".*linear\.0\.backward")) == list(range(12))
    assert job.alerts() == []


@pytest.mark.parametrize(
    ("style", "rank", "module", "why"),
    [
        ("fsdp", 1, "block", "runs collectives"),
        ("with_a_collective", 1, "block", "runs collectives"),
        ("with_an_iterator", 0, "Counting", "reads from an iterator"),
    ],
)
def test_where_a_replay_is_not_safe_the_module_and_rank_are_named(server, tmp_path, style, rank, module, why):
    (incident,) = (each for each in server.both(tmp_path, "styles.py", style, "bad").alerts() if each.cause)
    assert (incident.iteration, incident.rank, incident.node, incident.cause) == (5, rank, module, "unknown")
    assert why in incident.summary


def test_a_sharded_model_s_line_is_found_by_tracing_the_step(server, tmp_path):
    assert server.run(tmp_path, "styles.py", "fsdp", "bad", trace="5").gist() == [(5, 1, MODEL)]


@pytest.mark.parametrize("library", ["accelerate", "lightning", "lightning_ddp"])
def test_a_library_s_loop(server, tmp_path, library):
    job = server.both(tmp_path, "libraries.py", library, "bad")
    (incident,) = job.alerts()
    assert (incident.iteration, incident.source) == (5, MODEL)
    assert checked(job.capture).checked.iterations == 12
    counters = json.loads((job.capture / "pipeline_counters_0.json").read_text())
    assert counters["finished"] and counters["ops"][0]["rows"] >= 24
    if library != "accelerate":
        before, after = incident.story[-2:]
        assert "step=4.ckpt, saved after iteration 3" in before
        assert "step=8.ckpt" in after and "step=12.ckpt" in after


@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_a_library_s_sound_loop_raises_nothing(server, tmp_path, library):
    assert server.run(tmp_path, "libraries.py", library).alerts() == []

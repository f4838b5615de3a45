"""Everyday bugs that make no NaN are named under the capture, and the sound habits that resemble them are not."""

import pytest

from benchmarks.bugs import plan

SLOW = {"neither_step_nor_zero_grad", "regression_to_prices", "fsdp_with_a_sampler"}
LIBRARIES = (
    "trainer_with_lora_in_a_reentrant_checkpoint",
    "trainer_with_an_unused_pooler",
    "lightning_with_a_callback_that_samples",
    "lightning_with_accumulation_and_validation",
    "lightning_with_a_stream_that_is_not_split",
    "accelerate_with_no_zero_grad",
)
"""`python -m benchmarks.bugs` runs the slow ones too, and all those of the libraries."""
CASES = [
    *(case for name, case in plan.cases("updates", "layers", "ranks").items() if name not in SLOW),
    *map(plan.cases("libraries").get, LIBRARIES),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_job_gets_its_one_warning_or_none(server, tmp_path, case):
    assert case.mistakes(case.train(server, tmp_path)) == []


@pytest.mark.parametrize(
    ("job", "kind", "iterations"),
    [
        ("practice/hf_trainer.py nozero 6", "stale_gradient", [1]),
        ("practice/hf_trainer.py detached 8", "no_gradient", [0]),
        ("practice/hf_trainer.py lr0 25", "no_update", [16]),
        ("practice/hf_trainer.py lrspike 28", "spike", [16]),
        ("practice/hf_trainer.py logits 40", "growth", range(8, 40)),
        ("practice/loop_bugs.py dead0", "dead_activation", [0]),
        ("practice/loop_bugs.py nostep", "no_update", [0]),
        ("practice/loop_bugs.py resume", "lost_state", [0]),
        ("practice/loop_bugs.py samedata", "same_batches", [0]),
        ("run_report.py lora_checkpoint_no_grad", "no_gradient", [0]),
    ],
)
def test_the_scripts_behind_the_silent_samples(server, tmp_path, job, kind, iterations):
    (incident,) = server.run(tmp_path, *job.split()).alerts()
    assert incident.kind == kind
    assert incident.iteration in iterations

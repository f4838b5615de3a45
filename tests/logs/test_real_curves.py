"""The rules on real training. The held-out runs are left to `python -m benchmarks.curves`, to stay unseen."""

from benchmarks.curves import scoring


def wrong(folder):
    runs = list(scoring.curves(folder))
    return len(runs), [curve.name for curve in runs if not curve.is_right(scoring.dumpwatch(curve.columns))]


def test_every_public_fault_is_dated_and_no_healthy_run_warns(outside_samples):
    assert wrong(outside_samples("curves")) == (16, [])


def test_of_the_runs_trained_for_tuning_only_those_that_the_manual_names_are_wrong(samples):
    assert wrong(samples("trained") / "tuning") == (
        71,
        ["cnn-0.1-constant", "dqn-0.0005-constant", "lstm-30-ramp", "vae-0.02-constant"],
    )

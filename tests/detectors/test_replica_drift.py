import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch.graph import Role
from tests.support.live import checked
from tests.support.staged import Stage


def own(rank, step):
    return 1 + 0.01 * np.random.default_rng([rank, step, 9]).normal(size=8)


def together(stage, count, ranks=2, odd=(), weights=("gain",)):
    for _ in range(count):
        for rank in range(ranks):
            values = own(rank, stage.iterations.get(rank, 0))
            stage.step(rank=rank, **dict.fromkeys(weights if rank in odd else (), values))
    return stage


@pytest.mark.parametrize("reported", [False, True])
def test_one_episode_from_the_first_difference_until_the_copies_agree_again(reported):
    stage = together(together(Stage(reported=reported), 3), 4, odd=[1])
    assert stage.found == [("replica_drift", "gain", 3, "open")]
    assert (stage.finding.ranks, stage.finding.last_iteration) == ((0, 1), 6)
    assert together(stage, 1).finding.state == "closed"


def test_copies_that_part_in_the_first_update_are_found():
    assert together(Stage(), 1, odd=[1]).found == [("replica_drift", "gain", 0, "open")]


@given(st.permutations([rank for rank in range(4) for _ in range(6)]), st.integers(0, 3))
def test_the_outvoted_rank_is_named_however_the_ranks_lag(order, odd):
    stage = Stage()
    for rank in order:
        iteration = stage.iterations.get(rank, 0)
        stage.step(rank=rank, **({"gain": own(rank, iteration)} if rank == odd and iteration >= 3 else {}))
    found = stage.finding
    assert (found.node, found.rank, found.iteration, found.ranks) == ("gain", odd, 3, (0, 1, 2, 3))
    assert (found.state, found.last_iteration) == ("open", 5)


def test_a_rank_that_lags_further_than_the_trail_is_still_compared():
    stage = Stage().step(700).step(100, rank=1)
    for iteration in range(100, 130):
        stage.step(rank=1, gain=own(1, iteration))
    assert 100 <= stage.finding.iteration <= 108


def test_shards_stay_quiet_even_if_they_begin_as_zeros():
    stage = Stage()
    for step in range(10):
        for rank in range(2):
            shard = own(rank, step)
            stage.step(rank=rank, first=shard, first_before=shard, last=shard * (step > 2), last_before=np.zeros(8))
    assert stage.found == []


def test_a_copy_among_shards_is_watched():
    stage = Stage()
    for step in range(8):
        for rank in range(2):
            drifted = {"gain": own(rank, step)} if step >= 5 else {}
            stage.step(rank=rank, first=own(rank, step), first_before=own(rank, 99), **drifted)
    assert stage.found == [("replica_drift", "gain", 5, "open")]


def test_norm_layers_of_stages_stay_quiet_although_they_begin_and_first_move_alike():
    stage = Stage(reported=True)
    stage.add("passed", "Send", Role.UNKNOWN)
    for step in range(8):
        for rank in range(2):
            gain = np.ones(8) if step == 0 else 1 + 0.003 * np.resize([1, -1], 8) if step == 1 else own(rank, step)
            stage.step(rank=rank, first=own(rank, step), first_before=own(rank, 99), gain=gain, passed=1.0)
    assert stage.found == []


@pytest.mark.parametrize("run", ["L0_same_float32", "L1_same_float32", "mix_own_bfloat16"])
def test_real_pipeline_stages_are_no_replicas(samples, run):
    status = checked(samples("stages") / run)
    assert (status.verdict, len(status.ranks)) == ("healthy", 2)


def test_copies_of_one_stage_are_still_compared(samples, tmp_path):
    root = shutil.copytree(samples("stages") / "L0_same_float32", tmp_path / "run")
    for step in range(8):
        file = shutil.copytree(root / f"step{step}/rank1", root / f"step{step}/rank2") / "dump.json"
        dump = json.loads(file.read_text())
        dump["data"]["Module.3.LayerNorm.forward.0"]["parameters"]["weight"]["Max"] += 1e-4 * (step >= 6)
        file.write_text(json.dumps(dump))
    assert [(each.kind, each.iteration, each.ranks) for each in checked(root).incidents] == [
        ("replica_drift", 6, (1, 2))
    ]


def test_evaluation_on_one_rank_that_shifts_its_numbers_stays_quiet():
    stage = Stage()
    for step in range(12):
        for rank in range(2):
            stage.step(rank=rank, **dict.fromkeys(["first", "gain", "last"], own(0, step)))
        if step == 4:
            stage.evaluate(2)
    assert stage.found == []


def test_a_drift_is_found_when_ranks_are_restored_one_after_the_other():
    before = together(Stage(), 3)
    early = before.detectors.checkpoint(0)
    before.step(rank=1, gain=own(1, 3))
    after = Stage()
    after.catalog.layouts = before.catalog.layouts
    after.detectors.restore(0, early)
    after.detectors.settle(before.make(0))
    after.detectors.restore(1, before.detectors.checkpoint(1))
    assert after.found == [("replica_drift", "gain", 3, "open")]

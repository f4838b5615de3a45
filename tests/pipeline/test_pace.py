import os
import subprocess
import sys

import pytest

from dumpwatch import probe
from tests.support.faults import isolated
from tests.support.kit import ROOT
from tests.support.pipelines import Run, chain, probed


def play(run, seconds, *ranks):
    """Each rank is the fields of its file, or a function of the second that gives them; None writes nothing."""
    for second in range(seconds):
        for rank, fields in enumerate(ranks):
            if fields:
                run.write(**(fields(second) if callable(fields) else fields), rank=rank)
        run.tick()


def trained(run, ranks=1, **heartbeat):
    play(run, 10, *[lambda second: probed(10 + 10 * second, **heartbeat)] * ranks)


def dump(run, seconds, *ranks, backlog=0):
    """Each rank is its iteration, or a function of the second that gives it."""
    for second in range(seconds):
        iterations = [each(second) if callable(each) else each for each in ranks]
        run.tick({rank: (0, at, 50 * at + 50) for rank, at in enumerate(iterations)}, backlog)


def summary(run):
    return [(finding.kind, finding.severity, finding.rank) for finding in run.findings]


def test_a_hung_stage_is_named_as_it_happens_and_the_stall_closes(run):
    """User report 21."""
    trained(run)
    play(run, 22, probed(100, "waiting", (None, 0, 0, 16)))
    assert summary(run) == [("stall", "warning", 0)]
    assert (run.findings[0].node, run.findings[0].op_type) == ("MapOp 2 (decode)", "MapOp")
    play(run, 20, probed(100, "waiting", (None, 0, 0, 16)))
    assert len({finding.sequence for finding in run.paged}) == 1
    play(run, 1, probed(101))
    assert run.findings == []


def test_a_hung_map_that_looks_blocked_is_not_taken_for_a_plain_batch_stage(run):
    trained(run)
    play(run, 22, probed(100, "waiting", (None, 14, 16, 16)))
    assert run.findings[0].node == "MapOp 1 (augment)"


def test_of_ranks_that_all_stand_still_the_one_without_data_is_named(run):
    trained(run, 3)
    play(run, 35, probed(100), probed(100), probed(100, "waiting", (None, 0, 0, 0)))
    assert summary(run) == [("stall", "warning", 2)]
    assert (run.findings[0].ranks, run.findings[0].op_type) == ((0, 1, 2), "GeneratorOp")


def test_the_rank_that_died_is_named_though_it_wrote_no_last_word(run):
    """User report 20."""
    trained(run, 3)
    play(run, 40, probed(100), None, probed(100))
    assert summary(run) == [("stall", "warning", 1)]
    assert "killed" in run.findings[0].summary
    play(run, 1, *[probed(0, "starting", started=2.0)] * 3)
    assert run.findings == []


def test_a_hang_in_the_training_step_gives_its_line(run):
    trained(run)
    play(run, 32, probed(100, where="train.py:41"))
    assert (summary(run), run.findings[0].source) == ([("stall", "warning", 0)], "train.py:41")


def test_an_exception_pages_at_once_and_a_normal_end_never(run):
    trained(run, 2)
    play(run, 1, probed(100, finished=True), probed(100, error="ValueError: bad label"))
    play(run, 100)
    assert summary(run) == [("stall", "warning", 1)]
    assert {(finding.ranks, "bad label" in finding.summary) for finding in run.paged} == {((1,), True)}


def test_a_job_that_died_last_week_pages_nobody(run):
    run.write(**probed(100))
    os.utime(run.dump / "pipeline_counters_0.json", (1e9, 1e9))
    play(run, 3)
    assert summary(run) == [("stall", "info", 0)]


@pytest.mark.parametrize(
    "first",
    [lambda second: probed(100, activity=second + 1), probed(100, paused=True)],
    ids=["at work", "declared"],
)
def test_a_long_checkpoint_on_one_rank_excuses_those_that_wait_for_it(run, first):
    """User report 23."""
    trained(run, 2)
    play(run, 120, first, probed(100))
    assert run.paged == []


def test_evaluation_on_one_rank_excuses_those_that_wait_for_it(run):
    def evaluating(second):
        fields = probed(100)
        fields["ops"].append({"op_id": 4, "op_type": "DataLoader", "rows": second})
        return fields

    trained(run, 2)
    play(run, 90, evaluating, probed(100))
    assert run.paged == []


@pytest.mark.parametrize("fields", [probed(0, "starting"), probed(1)], ids=["first batch", "first step"])
def test_start_up_pages_only_when_it_never_ends(run, fields):
    for _ in range(5):
        play(run, 1, fields)
        run.now += 100
    assert run.paged == []
    run.now += 3600
    play(run, 1, fields)
    assert summary(run) == [("stall", "warning", 0)]


def test_the_limit_follows_a_slow_pace(run):
    play(run, 80, lambda second: probed(2 + second // 20))
    play(run, 120, probed(5))
    assert run.paged == []
    play(run, 90, probed(5))
    assert summary(run) == [("stall", "warning", 0)]


def test_a_daemon_that_starts_late_takes_the_pace_from_the_probe(run):
    play(run, 100, lambda second: probed(50, worked=50 * 120 + second))
    assert run.findings == []


def test_an_epoch_may_start_as_slowly_as_the_first(run):
    trained(run)
    fields = probed(100, "waiting", (None, 0, 0, 0))
    fields["ops"][0]["consumer"]["start_seconds"] = 30
    play(run, 60, fields)
    assert run.paged == []


def test_a_pause_that_ended_by_itself_does_not_page_when_it_comes_again(run):
    trained(run)
    play(run, 40, probed(100))
    assert summary(run) == [("stall", "warning", 0)]
    play(run, 200, lambda second: probed(101 + second))
    play(run, 45, probed(300))
    assert run.findings == []
    play(run, 20, probed(300))
    assert summary(run) == [("stall", "warning", 0)]


def test_a_failure_is_one_episode_while_its_last_tensors_are_checked(run):
    run.write(**probed(100, error="OSError"))
    dump(run, 9, lambda second: second, backlog=1000)
    assert (len(run.paged), len({finding.sequence for finding in run.paged})) == (9, 1)


def test_an_old_file_of_the_probes_says_nothing_of_a_new_job_without_it(tmp_path):
    run = Run(tmp_path, stall_after_seconds=5)
    play(run, 100, None, probed(100, finished=True))
    run.now += 100
    dump(run, 30, lambda second: min(second, 20), lambda second: min(second, 20))
    assert (summary(run), run.findings[0].ranks) == ([("stall", "warning", 0)], (0, 1))


def test_a_living_process_without_a_heartbeat_is_not_called_killed(run):
    trained(run, pid=os.getpid(), process_start=probe.process_start(os.getpid()))
    play(run, 25)
    assert run.paged == []
    play(run, 10)
    assert "frozen" in run.paged[0].summary


def test_a_process_that_proc_hides_is_not_called_killed(tmp_path):
    """As another user's is under systemd's `ProtectProc=invisible`."""
    script = f"""if True:
        import pathlib
        from tests.pipeline.test_pace import Run, play, trained
        run = Run(pathlib.Path({str(tmp_path)!r}))
        trained(run, pid={os.getpid()}, process_start={probe.process_start(os.getpid())!r})
        play(run, 35)
        print(run.paged[0].summary)"""
    hidden = isolated(f"mount -t tmpfs none /proc/{os.getpid()}")
    assert "its process lives" in subprocess.check_output([*hidden, sys.executable, "-c", script], cwd=ROOT, text=True)


def test_a_process_that_was_never_in_sight_is_not_called_killed_at_once(run):
    """In a container with the host's name, its id is that of no process of ours."""
    trained(run, pid=2**22 + 1, process_start="7")
    play(run, 55)
    assert run.paged == []
    play(run, 10)
    assert "or is frozen" in run.paged[0].summary


def test_a_process_that_was_in_sight_and_died_is_called_killed(run):
    with subprocess.Popen(["sleep", "60"]) as job:
        trained(run, pid=job.pid, process_start=probe.process_start(job.pid))
        job.kill()
    play(run, 7)
    assert "was killed or has crashed" in run.paged[0].summary


def test_a_heartbeat_from_another_host_is_given_time_for_the_file_systems_cache(run):
    trained(run, host="elsewhere")
    play(run, 55)
    assert run.paged == []
    play(run, 10)
    assert summary(run) == [("stall", "warning", 0)]


@pytest.mark.parametrize(("stall_after", "severity"), [(None, "info"), (5, "warning")])
@pytest.mark.parametrize("source", ["dump", "counters"])
def test_silence_without_the_probe_pages_only_if_asked(tmp_path, source, stall_after, severity):
    run = Run(tmp_path, stall_after_seconds=stall_after)
    if source == "dump":
        dump(run, 100, lambda second: min(second, 9))
    else:
        play(run, 10, lambda second: {"ops": chain(second)})
        play(run, 90)
    assert summary(run) == [("stall", severity, 0)]


def test_nothing_is_said_before_the_first_data_or_of_a_dump_that_was_over(tmp_path):
    run = Run(tmp_path, stall_after_seconds=5)
    dump(run, 50)
    assert run.findings == []
    run = Run(tmp_path)
    dump(run, 10, lambda second: 100 * second, backlog=100_000)
    dump(run, 100, 1000)
    assert run.findings == []


def test_a_sparse_schedule_pages_nobody_and_is_learnt(run):
    dump(run, 400, *[lambda second: 1000 * (second // 100) + min(second % 100, 5)] * 2)
    assert (run.findings, run.paged) == ([], [])


def test_plain_counters_that_show_a_jam_page_and_drained_ones_do_not(run):
    play(run, 10, lambda second: {"ops": chain(second, (9, 9, 9, 9))})
    play(run, 30, {"ops": chain(9, (0, 0, 0, 0))})
    assert run.paged == []
    play(run, 1, {"ops": chain(9, (0, 0, 0, 16))})
    assert (summary(run), run.findings[0].node) == ([("stall", "warning", 0)], "MapOp 2")


def test_a_rank_that_stops_while_the_others_go_on_stays_a_warning_when_they_end(run):
    dump(run, 40, lambda second: second, lambda second: min(second, 9), lambda second: second)
    assert summary(run) == [("stall", "warning", 1)]
    dump(run, 60, 39, 9, 39)
    assert summary(run) == [("stall", "warning", 1)]


def test_a_rank_that_is_done_first_has_not_stalled(run):
    dump(run, 60, lambda second: second, lambda second: min(60, 20 * second))
    assert run.paged == []


def test_a_backlog_is_the_daemons_delay_and_not_a_ranks(tmp_path):
    run = Run(tmp_path, stall_after_seconds=5)
    dump(run, 60, lambda second: second, lambda second: min(second, 9), backlog=10_000)
    assert run.paged == []


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("source", ["dump", "counters"])
def test_a_slow_rank_is_a_straggler_until_it_keeps_pace(run, source, ranks):
    def advance(seconds, usual, slow):
        if source == "dump":
            dump(run, seconds, *[usual] * (ranks - 1), slow)
        else:
            play(run, seconds, *[lambda s: {"ops": chain(usual(s))}] * (ranks - 1), lambda s: {"ops": chain(slow(s))})

    advance(30, lambda second: 2 * second, lambda second: second // 2)
    assert summary(run) == [("straggler", "warning", ranks - 1)]
    assert len({finding.sequence for finding in run.paged}) == 1
    advance(15, lambda second: 60 + 2 * second, lambda second: 15 + 2 * second)
    assert run.findings == []


def test_in_lock_step_the_straggler_is_the_rank_that_waits_for_data(run):
    def fed(second):
        return probed(5 * second, worked=second)

    play(run, 20, fed, lambda s: probed(5 * s, queues=(None, 0, 0, 16), waited=0.6 * s, worked=0.4 * s), fed)
    assert (summary(run), run.findings[0].node) == ([("straggler", "warning", 1)], "MapOp 2 (decode)")


def test_one_pause_or_a_late_start_makes_no_straggler(run):
    """User report 23."""
    dump(run, 80, lambda s: s - min(max(s - 20, 0), 8), lambda s: s, lambda s: s, lambda s: max(0, s - 9))
    assert run.paged == []

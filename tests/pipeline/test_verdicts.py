import json

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from dumpwatch.pipeline.metrics import families
from dumpwatch.pipeline.survey import survey
from tests.support.kit import dumpwatch
from tests.support.pipelines import chain, op, probed, profile

FULL, EMPTY = [16] * 9 + [3], [0] * 9 + [1]


def slow(status):
    return status.bottleneck.op_id if status.bottleneck else status.verdict


@pytest.mark.parametrize(
    ("queues", "expected"),
    [
        ((0, 0, 0, 0), 3),
        ((0, 0, 1, 16), 2),
        ((1, 0, 16, 15), 1),
        ((0, 16, 16, 16), 0),
        ((16, 16, 16, 16), "keeps_up"),
        ((6, 0, 0, 16), "keeps_up"),
        ((None,) * 4, "unknown"),
    ],
)
def test_a_full_queue_before_and_an_empty_one_after_name_the_stage(run, queues, expected):
    """User report 22. The batch stage has an eighth of the others' rate, which must not matter."""
    for step in range(1, 4):
        assert slow(run.feed(chain(10 * step, queues))) == expected


def test_the_verdict_follows_a_change_within_three_samples(run):
    for step in range(30):
        status = run.feed(chain(10 * step, (0, 0, 0, 16) if step < 27 else (0, 0, 16, 16)))
    assert slow(status) == 1


def test_a_long_step_does_not_make_the_wait_share_swing(run):
    waited = worked = 0
    for second in range(60):
        waited, worked = waited + (second % 10 == 0), worked + (second % 10 != 0)
        status = run.feed(**probed(second // 10, waited=waited, worked=worked))
        assert second < 20 or (status.verdict, status.consumer_wait_share) == ("keeps_up", pytest.approx(0.1, abs=0.06))


@pytest.mark.parametrize(("busy", "queue", "expected"), [(0.4, 16, 0), (0.4, 0, 2), (0.9, None, 0), (0.4, None, 2)])
def test_a_timed_function_is_weighed_against_stages_that_are_not_measured(run, busy, queue, expected):
    for second in range(1, 4):
        consumer = {"waited_seconds": second, "worked_seconds": 0}
        batch = op(0, "BatchOp", second, [1], busy_seconds=busy * second, consumer=consumer)
        status = run.feed([batch, op(1, "ShuffleOp", second, [2]), op(2, "MapOp", second, [], queue)])
    assert slow(status) == expected


def test_a_concatenation_is_judged_by_the_branch_that_it_reads(run):
    for rows in 10, 20, 30:
        ended = [op(1, "MapOp", 99, [2], 0), op(2, "CsvOp", 99, [], 0)]
        status = run.feed([op(0, "ConcatOp", rows, [1, 3], 0), *ended, op(3, "TFReaderOp", rows, [], 1)])
    assert slow(status) == 3


@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        ([("ZipOp", [1, 2], None), ("CsvOp", [], FULL), ("MapOp", [3], EMPTY), ("CsvOp", [], FULL)], 2),
        ([("BatchOp", [1], EMPTY), ("ZipOp", [2, 3], EMPTY), ("CsvOp", [], FULL), ("CsvOp", [], EMPTY)], 3),
        ([("BatchOp", [1], EMPTY), ("RepeatOp", [2], None), ("CsvOp", [], FULL)], 0),
        ([("DeviceQueueOp", [1], None), ("BatchOp", [2], FULL), ("CsvOp", [], EMPTY)], "keeps_up"),
        ([("BatchOp", [1], [0, 0]), ("CsvOp", [], [0, 0])], "unknown"),
        ([("BatchOp", [1], []), ("CsvOp", [], [])], "unknown"),
    ],
)
def test_profiling_files_with_branches_and_inlined_operators(run, ops, expected):
    run.replace(profile(*ops), kind="profiling")
    assert slow(survey(str(run.dump)).ranks[0]) == expected


def test_throughput_of_the_older_format_is_shown_per_second(run):
    old = profile(("Batch", [], FULL))
    old["op_info"][0] |= {"children": None}
    old["op_info"][0]["metrics"]["output_queue"]["throughput"] = [0, 0.25, 0.75]
    run.replace(old, kind="profiling")
    assert survey(str(run.dump)).ranks[0].ops[0].rate == 500


@pytest.mark.parametrize("tree", ["profiling_ms20", "profiling_ms210"])
def test_real_profiles_get_their_truth(samples, tree):
    truth = json.loads((samples("mindspore") / "truth.json").read_text())[tree]["bottleneck"]
    result = dumpwatch("pipeline", samples("mindspore") / tree, "--json")
    assert json.loads(result.stdout)["ranks"][0]["bottleneck"] == {"op_id": truth, "op_type": "MapOp"}


def test_every_public_profile_is_read_and_none_is_long_enough_to_judge(outside_samples):
    found = survey(str(outside_samples("mindspore") / "profiling_public"))
    assert ([rank.verdict for rank in found.ranks], found.unreadable) == (["unknown"] * 4, [])
    assert {each.rate for rank in found.ranks for each in rank.ops} == {None}


def test_the_command_shows_the_tree_keeps_names_as_text_and_reports_a_bad_file(run):
    run.replace(profile(("Map\x1b[2J", [1], EMPTY), ("CsvOp", [], FULL)), kind="profiling")
    run.replace(b"{", rank=1, kind="profiling")
    result = dumpwatch("pipeline", run.dump)
    assert r"the slow stage is Map\x1b[2J 0" in result.stdout
    assert "\x1b" not in result.stdout
    assert "Remedy:" in result.stdout
    assert (result.returncode, "pipeline_profiling_1.json: it is cut off" in result.stderr) == (3, True)


def test_the_command_says_what_it_looked_for(run):
    result = dumpwatch("pipeline", run.dump)
    assert (result.returncode, "pipeline_counters_N.json" in result.stderr) == (2, True)


def scrape(run):
    class Collector:
        def collect(self):
            return families({"r": run.sampler.status})

    registry = CollectorRegistry()
    registry.register(Collector())
    return [line for line in generate_latest(registry).decode().splitlines() if not line.startswith("#")]


def test_metrics_come_with_the_first_sample_and_gauges_go_when_the_job_does(run):
    run.feed(chain(5, (0, 0, 0, 16)))
    rows = 'dumpwatch_pipeline_rows_total{op_id="1",op_type="MapOp",rank="0",run="r"} 40.0'
    assert {
        rows,
        'dumpwatch_pipeline_bottleneck{op_id="2",op_type="MapOp",rank="0",run="r"} 1.0',
        'dumpwatch_pipeline_queue_fill_ratio{op_id="3",op_type="GeneratorOp",rank="0",run="r"} 1.0',
        'dumpwatch_pipeline_input_bound{rank="0",run="r"} 1.0',
    } <= set(scrape(run))
    run.now += 20
    run.tick()
    assert rows in scrape(run)
    assert {line.partition("{")[0] for line in scrape(run)} == {
        "dumpwatch_pipeline_rows_total",
        "dumpwatch_pipeline_errors_total",
    }


def test_a_large_job_exports_the_queues_that_matter(run):
    for rank in range(64):
        ops = [op(at, "MapOp", 9, [at + 1] if at < 19 else [], 16 * (at > 7)) for at in range(20)]
        ops[0]["consumer"] = {"waited_seconds": 3, "worked_seconds": 1}
        run.write(ops, rank=rank)
    run.tick()
    lines = scrape(run)
    assert len(lines) == 64 * (20 + 3 + 3) + 1
    assert {line.split('"')[1] for line in lines if "queue_fill" in line} == {"0", "7", "8"}
    assert 'dumpwatch_pipeline_consumer_wait_ratio{rank="63",run="r"} 0.75' in lines

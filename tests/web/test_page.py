"""The page and the report, with no browser."""

import base64
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from dumpwatch import config, pipeline, verdicts
from dumpwatch.errors import ConfigError
from dumpwatch.model import Checked, DiskStatus, Incident, RecorderStatus, RunStatus, Snapshot
from dumpwatch.runs import Overview, RunView, finished
from dumpwatch.web import export, page
from tests.support.kit import Dump, dumpwatch
from tests.support.live import Live
from tests.support.logs import Writer
from tests.support.web import HOSTILE, HOSTILE_RUN, ONSET, SHOWN, Html, overview_of, serving, train, view_of

STAGES = [("BatchOp", [1], 0), ("<i>MapOp", [2], 0), ("GeneratorOp", [], 16)]


def write_counters(root, time):
    ops = [
        {"op_id": n, "op_type": kind, "children": below, "rows": 50 * time, "queue_size": queued, "queue_capacity": 16}
        for n, (kind, below, queued) in enumerate(STAGES)
    ]
    (root / "pipeline_counters_0.json").write_text(json.dumps({"version": 1, "time": time, "ops": ops}))


@pytest.fixture
def start(tmp_path):
    started = []

    def start(**run):
        started.append(Live(tmp_path / "run", tmp_path / "state", {"run": [{"path": ".", **run}]}))
        started[-1].settle()
        return started[-1]

    yield start
    for live in started:
        live.close()


def reported(root):
    with finished.check(str(root), config.load()) as report:
        source = export.render(report.view)
    packed = source.partition('id="packed-data" type="application/gzip">')[2].partition("<")[0]
    return source, json.loads(gzip.decompress(base64.b64decode(packed)))


def test_the_first_screen_names_the_origin_and_names_stay_text(tmp_path, start):
    train(Dump(tmp_path / "run"), range(8))
    with serving(overview_of(start(name=HOSTILE_RUN).engine)) as get:
        whole = Html(get("/").text)
        parts = [Html(get("/view/changing").text)]
        assert HOSTILE_RUN.replace("\n", "\\n") in Html(get("/runs").text).text
        for tag in whole.all("script") + whole.all("link"):
            assert get("/" + (tag.get("src") or tag["href"])).status_code == 200
    assert f"NaN or infinity began in iteration {ONSET} on rank 0 at {SHOWN}" in whole.text
    assert f"Last good iteration{ONSET - 1}" in whole.text
    assert len(whole.all("script")) == 1
    for part in (whole, *parts):
        assert SHOWN in part.text
        assert HOSTILE in [json.loads(each["data-plot"])["node"] for each in part.all("button") if "data-plot" in each]
        assert not part.all("img") and not part.all("b")


def test_the_daemon_starts_without_jinja_or_plotly():
    code = "import sys, dumpwatch.web.app; sys.exit('jinja2' in sys.modules or 'plotly' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_what_was_not_checked_is_listed_and_is_not_healthy(tmp_path, start):
    dump = Dump(tmp_path / "run")
    dump.path(0, "Cut-op9").write_bytes(b"not a tensor")
    train(dump, range(3))
    with serving(overview_of(start(expected_ranks=8).engine)) as get:
        text = Html(get("/").text).text
    assert "but not everything was checked" in text
    assert "ranks 1-7expected, and never wrote" in text
    assert "rank_0/Net/0/0/Cut.Cut-op9." in text
    assert "healthy" not in text.lower()


def test_the_daemons_own_problems_and_snapshots_are_shown():
    view = RunView(status=RunStatus(name="a", path="/a"), root="/a", disk=DiskStatus(problem="all is pinned"))
    recorder = RecorderStatus(
        problem="read-only", snapshots=(Snapshot(path="/kept/1", trigger="signal", time=86_400, bytes=2500),)
    )
    overview = Overview(runs=(view,), recorder=recorder, state_problem="disk full", reload_problem="unknown key")
    text = Html(page.whole(overview, view)).text
    for expected in ("not being saved. disk full", "still runs. unknown key", "failed. read-only", "all is pinned"):
        assert expected in text
    assert "1970-01-02 00:00:00 UTC signal 2.5 kB /kept/1" in text
    assert "Nothing has been checked yet" in text


def test_the_most_urgent_run_is_shown_first():
    views = [
        RunView(status=RunStatus(name=name, path=f"/{name}", verdict=name), root="/")
        for name in ("healthy", "warning", "unchecked")
    ]
    with serving(Overview(runs=tuple(views))) as get:

        def current(response):
            return [link["href"] for link in Html(response.text).all("a") if "aria-current" in link]

        assert current(get("/")) == current(get("/?utm_source=chat")) == ["./?run=warning"]
        assert current(get("/?run=healthy")) == ["./?run=healthy"]
        gone = get("/?run=gone")
        assert (gone.status_code, current(gone)) == (404, ["./?run=warning"])
        assert "No run is named 'gone'" in Html(gone.text).text
    with serving(Overview(runs=())) as get:
        assert "No run yet" in get("/").text and "No run yet" in get("/view/changing").text


def test_the_overview_lists_a_hundred_runs_by_urgency():
    urgent = {70: "critical", 9: "warning", 100: "warning", 33: "unchecked"}
    statuses = [RunStatus(name=f"job{n}", path="/", verdict=urgent.get(n, "healthy")) for n in range(100, 0, -1)]
    with serving(Overview(runs=tuple(RunView(status=each, root="/") for each in statuses))) as get:
        for path in ("/runs", "/view/runs"):
            listed = [int(row["id"].removeprefix("run-job")) for row in Html(get(path).text).all("tr")[1:]]
            assert listed == [*urgent, *(n for n in range(1, 101) if n not in urgent)]
        assert "All 100 runs1 critical, 2 warning, 1 unchecked, 96 healthy" in Html(get("/").text).text


def test_a_report_of_a_log_holds_the_steps_that_were_stored_in_bulk(tmp_path):
    Writer(tmp_path).curves(range(900), {"loss": [2.0] * 900, "accuracy": [n / 900 for n in range(900)]})
    _, data = reported(tmp_path)
    assert data["series"]["0"]["iteration"] == [*range(900), *range(900)]
    assert list(data["parts"]) == ["curves?rank=0"]


def test_a_fault_that_has_closed_is_past_on_the_page_but_counts_in_a_report():
    fault = Incident(
        kind="spike", severity="warning", state="closed", rank=0, iteration=4, node="n", op_type="", summary=""
    )
    status = RunStatus(name="a", path="/a", verdict="healthy", checked=Checked(9, 9, 9), incidents=(fault,))
    assert verdicts.judge(status, live=True)[:2] == ("healthy", "No open incident")
    assert verdicts.judge(status, live=False)[:2] == ("warning", "A spike began in iteration 4 on rank 0")
    assert verdicts.judge(replace(status, verdict="unchecked"), live=True).verdict == "unchecked"


def test_the_pipeline_shows_its_slow_stage(tmp_path, start):
    train(Dump(tmp_path / "run"), range(2))
    sampler = pipeline.Sampler(str(tmp_path / "run"), tmp_path / "out", pipeline.Settings(), None)
    for second in range(1, 8):
        write_counters(tmp_path / "run", second)
        sampler.sample(second)
    with serving(Overview(runs=(view_of(start().engine, pipeline=sampler.status),))) as get:
        assert "the slow stage is <i>MapOp 1" in Html(get("/").text).text
        (rank,) = get("/api/v1/pipeline").json()["runs"][0]["ranks"]
    assert (rank["bottleneck"]["op_id"], rank["ops"][0]["rate"]) == (1, 50)


def test_a_map_that_is_spared_says_so_and_catches_up(tmp_path, start):
    dump = Dump(tmp_path / "run")
    train(dump, range(3))
    live = start()
    with serving(lambda: overview_of(live.engine)) as get:
        assert "[3,3]" not in get("/view/map?rank=0").text
        train(dump, [3])
        live.settle()
        while "x-stale" in (response := get("/view/map?rank=0")).headers:
            assert "[3,3]" not in response.text
        assert "[3,3]" in response.text


def test_the_report_is_one_file_with_the_same_views(tmp_path):
    train(Dump(tmp_path), range(8))
    source, data = reported(tmp_path)
    whole = Html(source)
    assert f"began in iteration {ONSET} on rank 0 at {SHOWN}" in whole.text
    addresses = [value for _, each in whole.tags for name, value in each.items() if name in ("src", "href")]
    assert addresses and all(value.startswith(("#", "data:")) for value in addresses)
    assert len(whole.all("script")) == 2 and not whole.all("img")
    assert sorted(data["parts"]) == ["curves?rank=0", "map?incident=1", "map?rank=0", "weights?rank=0"]
    assert len(data["series"]["0"]["tensor"]) == 8 * len(data["tensors"]) == 48


def test_a_large_report_keeps_the_onset_the_ends_and_all_of_the_origin(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_POINTS", 6 * 6)
    train(Dump(tmp_path), range(20), faulty=False)
    train(Dump(tmp_path), range(20), rank=1)
    _, data = reported(tmp_path)
    assert list(data["series"]) == ["1"]
    series, ids = data["series"]["1"], {(each["node"], each["io"]): each["id"] for each in data["tensors"]}

    def iterations(node):
        return [
            at
            for tensor, at in zip(series["tensor"], series["iteration"], strict=True)
            if tensor == ids[node, "output"]
        ]

    assert iterations("MatMul-op0") == [0, ONSET - 1, ONSET, ONSET + 1, 10, 19]
    assert iterations(HOSTILE) == list(range(20))
    assert (series["steps"], series["steps_in_all"]) == (6, 20)


def test_the_report_of_an_empty_folder_says_so_and_a_bad_path_is_named(tmp_path):
    with finished.check(str(tmp_path), config.load()) as report:
        export.write(report.view, str(tmp_path / "report.html"))
        with pytest.raises(ConfigError, match=r"--html .*absent/report\.html: No such file"):
            export.write(report.view, str(tmp_path / "absent/report.html"))
    assert "Nothing has been checked" in Html(Path(tmp_path, "report.html").read_text()).text


@pytest.mark.parametrize("name", ["zoo/replica_drift", "zoo/persistent_overflow", "msprobe/torch_two_ranks"])
def test_real_dumps_show_their_origin_on_the_map(samples, name):
    archive, _, run = name.partition("/")
    _, data = reported(samples(archive) / run)
    (drawn,) = next(part for name, part in data["parts"].items() if name.startswith("map?incident"))["grids"]
    assert drawn["origin"] is not None and drawn["onset"] is not None
    assert "weight" in {each["role"] for each in data["tensors"]}


def test_an_incident_shows_its_lines_its_course_and_what_to_do(samples, tmp_path):
    pages = {}
    for name in ("hf_ignored", "ms_jit_backward"):
        dumpwatch("check", samples("practice") / name, "--html", tmp_path / "page.html")
        pages[name] = (tmp_path / "page.html").read_text()
    for words in ("loss_utils.py:49", "hf_trainer.py:89", "last good iteration 15", "recovered in iteration 17"):
        assert words in pages["hf_ignored"]
    assert "<strong>Next:</strong> Find out why this batch" in pages["hf_ignored"]
    assert "<strong>Where:</strong> In sample 5 of 8" in pages["ms_jit_backward"]

import csv
import io
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import config
from dumpwatch.engine import Engine
from dumpwatch.model import RunStatus
from dumpwatch.runs import Overview
from tests.support.kit import Dump
from tests.support.live import Live
from tests.support.web import HOSTILE, ONSET, overview_of, serving, train, view_of

LARGE = {"watchpoint": [{"name": "large", "condition": "too_large", "nodes": ["MatMul*"], "max_gt": 2.45}]}
PARAMETERS = {
    "/api/v1/runs": ["run"],
    "/api/v1/incidents": ["run", "state"],
    "/api/v1/hits": ["run", "watchpoint", "rank", "iteration", "node", "after", "limit"],
    "/api/v1/history": ["run", "node", "rank", "io", "slot", "last", "format"],
    "/api/v1/tensors": ["run", "start", "limit"],
    "/api/v1/pipeline": ["run"],
    "/api/v1/daemon": [],
    "/view/changing": ["run"],
    "/view/map": ["run", "incident", "rank"],
    "/view/runs": [],
    "/view/curves": ["run", "rank", "first", "last"],
    "/view/weights": ["run", "rank"],
    "/view/series": ["run", "tensor", "rank"],
}


@pytest.fixture(scope="module")
def get(tmp_path_factory):
    """Run `a` has two ranks, of which the second diverges. Run `b` has one, and only the watchpoint's hits."""
    folder = tmp_path_factory.mktemp("api")
    train(Dump(folder / "a"), range(8), faulty=False)
    train(Dump(folder / "a"), range(8), rank=1)
    train(Dump(folder / "b"), range(8), faulty=False)
    live = Live(folder / "a", folder / "state", LARGE)
    live.settle()
    other = Engine(config.named(config.Run(path=str(folder / "b"))), live.config, live.database, finished=True)
    while other.poll():
        pass
    with serving(overview_of(live.engine, other)) as get:
        yield get
    live.close()


def test_runs_hold_the_whole_status(get):
    runs = msgspec.json.decode(get("/api/v1/runs").content, type=dict[str, list[RunStatus]])["runs"]
    assert [(run.name, run.checked.tensors, run.verdict) for run in runs] == [
        ("a", 96, "critical"),
        ("b", 48, "warning"),
    ]
    assert [run["name"] for run in get("/api/v1/runs", run="b").json()["runs"]] == ["b"]


def test_incidents_name_their_run_and_can_be_filtered(get):
    found = [(each["run"], each["kind"]) for each in get("/api/v1/incidents").json()["incidents"]]
    assert sorted(found) == [("a", "non_finite"), ("a", "watchpoint"), ("b", "watchpoint")]
    (fault,) = [each for each in get("/api/v1/incidents", run="a").json()["incidents"] if each["kind"] == "non_finite"]
    assert (fault["node"], fault["rank"], fault["iteration"]) == (HOSTILE, 1, ONSET)
    assert get("/api/v1/incidents", state="closed").json() == {"incidents": []}


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ({}, 17),
        ({"run": "b"}, 3),
        ({"watchpoint": "large"}, 9),
        ({"watchpoint": "non_finite", "iteration": ONSET}, 4),
        ({"rank": 1}, 11),
        ({"node": HOSTILE}, 2),
        ({"node": "Reduce*", "iteration": 7}, 2),
        ({"node": "' OR 1=1 --"}, 0),
    ],
)
def test_hits_are_filtered(get, query, count):
    answer = get("/api/v1/hits", **query).json()
    assert (len(answer["hits"]), answer["next"]) == (count, None)
    assert all(hit[name] == value for hit in answer["hits"] for name, value in query.items() if name != "node")


@given(limit=st.integers(1, 20))
def test_pages_of_hits_add_up_across_runs(get, limit):
    pages = [get("/api/v1/hits", limit=limit).json()]
    while pages[-1]["next"] is not None:
        pages.append(get("/api/v1/hits", limit=limit, after=pages[-1]["next"]).json())
    assert [hit for page in pages for hit in page["hits"]] == get("/api/v1/hits").json()["hits"]
    assert all(0 < len(page["hits"]) <= limit for page in pages)


def test_history_as_json_and_csv(get):
    query = {"node": "MatMul-op0", "rank": 0, "last": 3}
    runs = get("/api/v1/history", **query).json()["runs"]
    assert [run["run"] for run in runs] == ["a", "b"]
    (series,) = runs[0]["series"]
    assert series["iteration"] == [5, 6, 7]
    assert series["max"] == pytest.approx([2.5, 2.6, 2.7])
    response = get("/api/v1/history", run="a", format="csv", **query)
    assert response.headers["content-type"].startswith("text/csv")
    assert [float(row["max"]) for row in csv.DictReader(io.StringIO(response.text))] == series["max"]


def test_history_of_an_unknown_node_offers_the_nearest(get):
    (run,) = get("/api/v1/history", run="a", node="MatMull-op0").json()["runs"]
    assert run["series"] == []
    assert "MatMul-op0" in run["nearest"]


def test_tensors_are_paged_and_lead_to_their_series(get):
    first = get("/api/v1/tensors", run="a", limit=4).json()
    rest = get("/api/v1/tensors", run="a", start=first["next"]).json()
    tensors = first["tensors"] + rest["tensors"]
    assert ([each["id"] for each in tensors], rest["next"]) == (list(range(6)), None)
    (origin,) = [each for each in tensors if (each["node"], each["io"]) == (HOSTILE, "output")]
    series = get("/view/series", run="a", tensor=origin["id"], rank=1).json()
    assert series["iteration"] == list(range(8))
    assert series["nan"] == [0] * ONSET + [1, 1]
    assert series["zeros"] == [0.5] * ONSET + [0, 0]


def test_a_run_with_no_pipeline_has_no_ranks_there(get):
    assert get("/api/v1/pipeline", run="b").json() == {
        "runs": [{"name": "b", "ranks": [], "errors": 0, "unreadable": []}]
    }


def test_the_daemon_tells_its_problems():
    with serving(Overview(runs=(), ready=False, state_problem="the disk is full")) as get:
        answer = get("/api/v1/daemon").json()
        assert (answer["state_problem"], answer["reload_problem"]) == ("the disk is full", None)
        assert (get("/-/ready").status_code, get("/-/healthy", "HEAD").status_code) == (503, 200)


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/api/v1/hits?rnak=1", 400, "unknown parameter 'rnak'; this path takes run, watchpoint, rank"),
        ("/api/v1/hits?rank=one", 400, "'rank' must be a whole number from 0"),
        ("/api/v1/hits?rank=null", 400, "'rank' must be a whole number from 0"),
        ("/api/v1/hits?rank=" + "9" * 30, 400, "'rank' must be a whole number"),
        ("/api/v1/hits?limit=0", 400, "from 1 to 10000"),
        ("/api/v1/hits?rank=1&rank=2", 400, "more than once"),
        ("/api/v1/hits?run=c", 404, "no run is named 'c'; the runs are: 'a', 'b'"),
        ("/api/v1/runs?run=null", 404, "no run is named 'null'"),
        ("/api/v1/history", 400, "'node' is required"),
        ("/api/v1/history?node=x&format=xml", 400, "must be csv or json"),
        ("/api/v1/tensors", 400, "'run' is required"),
        ("/static/..%2Fapp.py", 404, "Not Found"),
    ],
)
def test_a_bad_request_is_told_why(get, path, status, message):
    response = get(path)
    assert response.status_code == status
    assert message in response.json()["error"]


VALUES = st.one_of(st.text(), st.integers(-2, 2**65), st.integers(0, 7), st.sampled_from(["a", "*", "[", "\0", "csv"]))


@pytest.mark.parametrize("path", PARAMETERS)
@given(data=st.data())
def test_no_query_is_a_server_error_and_all_json_is_strict(get, path, data):
    query = data.draw(st.dictionaries(st.sampled_from(PARAMETERS[path] or ["x"]), VALUES))
    response = get(path, **({"run": "a"} if PARAMETERS[path] else {}) | query)
    assert response.status_code in (200, 400, 404)
    if response.headers["content-type"] == "application/json":
        json.loads(response.text, parse_constant=pytest.fail)


@pytest.mark.parametrize("path", [*PARAMETERS, "/", "/runs", "/metrics", "/-/ready", "/static/page.js"])
def test_every_path_only_reads_and_carries_the_policy(get, path):
    assert get(path, "POST").status_code == 405
    for response in (get(path), get(path, "DELETE")):
        assert response.headers["x-content-type-options"] == "nosniff"
        assert response.headers["content-security-policy"].startswith("default-src 'none'")
        assert "unsafe" not in response.headers["content-security-policy"]


def test_state_that_is_lost_or_not_yet_loaded_is_no_empty_answer(tmp_path):
    train(Dump(tmp_path / "run"), range(2))
    live = Live(tmp_path / "run", tmp_path / "state")
    live.settle()
    live.database.generation += 1  # as when a corrupt file has been set aside
    for view in (view_of(live.engine), view_of(live.engine, reader=None)):
        with serving(Overview(runs=(view,))) as get:
            for path in (
                "/api/v1/hits",
                "/api/v1/history?node=MatMul-op0",
                "/view/map",
                "/view/curves",
                "/view/weights",
                "/view/series?tensor=0&rank=0",
            ):
                response = get(path)
                assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            assert get("/").status_code == get("/api/v1/runs").status_code == 200
    live.close()

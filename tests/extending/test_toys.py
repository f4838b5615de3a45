"""A new source and a new detector need a row in a table each, and nothing else."""

import json
import os

import numpy as np
import pytest
from click.testing import CliRunner

from dumpwatch import kinds, table
from dumpwatch.cli import main
from dumpwatch.incidents.detectors.detector import Detector, Limits, State
from dumpwatch.model import Layout as TensorLayout
from dumpwatch.model import Tensor
from dumpwatch.roles import Declaration, Frame, Role
from dumpwatch.runs import Overview, RunView
from dumpwatch.sources import known
from dumpwatch.sources.paths import Layout
from dumpwatch.sources.records import Records
from dumpwatch.sources.source import Source
from tests.support.live import Live, checked
from tests.support.web import Html, serving

FILE = "numbers.toy"
NODES = ("data", "guess", "error")
"""Each feeds the next. No name says which is the loss; only the declarations do."""


class ToyReader:
    """One growing file for the whole run, in which each line is an iteration and the values of the three nodes."""

    growing = (FILE,)

    def __init__(self, folder, catalog):
        self.path, self.catalog, self.returned = os.path.join(folder, FILE), catalog, 0

    def claim(self, names):
        return [name for name in names if name == FILE]

    def read(self, names, final):
        ids = self.catalog.tensors.ids([Tensor(0, node.title(), node, "output", 0) for node in NODES])
        for line, role in enumerate((Role.BATCH, Role.ACTIVATION, Role.LOSS)):
            frames = (Frame("/toy/model.py", line + 1, NODES[line]),)
            self.catalog.declare(ids[line], Declaration(role=role, feeders=tuple(ids[:line][-1:]), frames=frames))
        lines = np.loadtxt(self.path, ndmin=2)[self.returned :]
        values = lines[:, 1:].ravel()
        rows = table.blank(len(values))
        rows["tensor"], rows["sequence"] = np.tile(ids, len(lines)), np.tile([0, 1, 2], len(lines))
        rows["min"] = rows["max"] = rows["mean"] = values
        rows["count"], rows["nan"], rows["flags"] = 1, np.isnan(values), np.isnan(values) * table.NAN
        rows["layout"] = self.catalog.layouts.id(TensorLayout("float32", ()))
        identities = np.arange(len(rows), dtype=np.uint64) + 3 * self.returned
        self.returned += len(lines)
        return Records(rows, [""] * len(rows), identities, iterations=lines[:, 0].astype(int).repeat(3))


class Toy(Source):
    name = "toy"
    expected = f"toyR/{FILE}"
    layouts = (Layout("toy(?P<rank>[0-9])"),)

    def reader(self, folder, place, catalog):
        return ToyReader(folder, catalog)


class FloorLimits(Limits, frozen=True, kw_only=True):
    floor: float = 0.0


class BelowFloor(Detector):
    limits_type, state_type = FloorLimits, State

    def look(self, frame, state):
        if state.begins(frame, np.array([frame.loss < self.limits.floor])):
            state.put(None, frame.finding("negative_loss", frame.loss_row, f"The loss fell to {frame.loss:g}."))


KIND = kinds.Kind("negative_loss", "A negative loss", "apart", detector=f"{__name__}:BelowFloor")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(known, "SOURCES", (Toy(), *known.SOURCES))
    monkeypatch.setitem(kinds.KINDS, KIND.name, KIND)
    (tmp_path / "run/toy1").mkdir(parents=True)
    return tmp_path / "run"


def write(root, *lines):
    with open(root / "toy1" / FILE, "a") as file:
        file.writelines(f"{line}\n" for line in lines)


def gist(status):
    return [(each.kind, each.state, each.rank, each.iteration, each.node, each.source) for each in status.incidents]


def test_check_and_its_report_show_them(root, tmp_path):
    write(root, "10 1 2 3", "20 1 2 -4", "30 1 2 -5")
    done = CliRunner().invoke(main, ["check", str(root), "--json", "--html", str(tmp_path / "report.html")])
    report = json.loads(done.stdout)
    assert (done.exit_code, report["checked"]["iterations"], report["last_good_iteration"]) == (1, 3, 10)
    assert [(each["kind"], each["iteration"], each["source"]) for each in report["incidents"]] == [
        ("negative_loss", 20, "model.py:3")
    ]
    assert "A negative loss began in iteration 20 on rank 1" in Html((tmp_path / "report.html").read_text()).text


def test_the_page_and_the_metrics_show_them_across_a_restart(root, tmp_path):
    write(root, "10 1 2 3")
    live = Live(root, tmp_path / "state")
    assert live.settle().verdict == "healthy"
    write(root, "20 1 2 -4")
    live.settle()
    live.restart()
    write(root, "30 1 2 -5")
    status = live.settle()
    assert (status.checked.tensors, gist(status)) == (9, [("negative_loss", "open", 1, 20, "error", "model.py:3")])
    with serving(Overview(runs=(RunView(status=status, root=str(root), reader=live.reader),))) as get:
        assert "A negative loss began in iteration 20" in Html(get("/").text).text
        assert 'dumpwatch_incidents_open{kind="negative_loss",run="run",severity="warning"} 1' in get("/metrics").text
        assert 'dumpwatch_loss{rank="1",run="run"} -5' in get("/metrics").text
        assert [each["role"] for each in get("/api/v1/tensors").json()["tensors"]] == ["batch", "activation", "loss"]
    live.close()


def test_the_declared_edges_lead_a_nan_back_to_its_origin(root):
    write(root, "0 1 2 3", "1 1 nan nan")
    (incident,) = checked(root).incidents
    assert (incident.kind, incident.cause, incident.path) == ("non_finite", "computed", ("guess", "error"))


def test_the_detector_is_configured_and_silenced_like_any_other(root):
    write(root, "0 1 2 3", "1 1 2 0.5")
    limits = {"detectors": {"negative_loss": {"floor": 1}}}
    assert [checked(root, settings).verdict for settings in ({}, limits)] == ["healthy", "warning"]
    assert checked(root, limits | {"ignore": [{"kind": "negative_loss"}]}).incidents[0].ignored


def test_a_version_without_them_keeps_what_they_stored(root, tmp_path, monkeypatch):
    write(root, *(f"{step} 1 2 {70 - step}" for step in range(80)))
    live = Live(root, tmp_path / "state")
    before = live.settle()
    monkeypatch.undo()
    live.restart()
    after = live.settle()
    assert (live.database.errors, after.checked, after.incidents) == (0, before.checked, before.incidents)
    with serving(Overview(runs=(RunView(status=after, root=str(root), reader=live.reader),))) as get:
        assert "Negative loss began in iteration 71" in Html(get("/").text).text
    live.close()

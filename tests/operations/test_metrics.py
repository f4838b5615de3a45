import os
import re

from prometheus_client import CollectorRegistry, generate_latest

from dumpwatch.metrics import Collector
from dumpwatch.runs import Overview, RunView
from tests.support.kit import ROOT
from tests.support.live import checked
from tests.support.logs import Writer


def scrape(status):
    registry = CollectorRegistry()
    registry.register(Collector(lambda: Overview(runs=(RunView(status=status, root=status.path),))))
    return generate_latest(registry).decode()


def test_the_public_metrics(dump):
    dump.train(2).write(2, 'a"\n\\b-op1', [float("nan")], op_type="Log")
    dump.write(2, "fc.weight", [float("nan")] * 2)
    dump.path(2, "Cut-op1").touch()
    expected = """
        dumpwatch_tensors_checked_total{rank="0",run="dump"} 8.0
        dumpwatch_bytes_checked_total{rank="0",run="dump"} 60.0
        dumpwatch_last_iteration{rank="0",run="dump"} 2.0
        dumpwatch_watchpoint_hits_total{rank="0",run="dump",watchpoint="non_finite"} 2.0
        dumpwatch_incidents_open{kind="non_finite",run="dump",severity="critical"} 1.0
        dumpwatch_incidents_open{kind="non_finite",run="dump",severity="warning"} 0.0
        dumpwatch_unreadable_files_total{run="dump"} 1.0
        dumpwatch_backlog_files{run="dump"} 0.0
        dumpwatch_snapshots_total{trigger="signal"} 0.0
        dumpwatch_run_healthy{run="dump"} 0.0
        dumpwatch_last_good_iteration{run="dump"} 1.0"""
    text = scrape(checked(dump.root))
    assert {line.strip() for line in expected.strip().splitlines()} - set(text.splitlines()) == set()
    assert r'node="a\"\n\\b-op1"' in text


def test_a_curve_that_is_logged_less_often_than_the_loss_keeps_its_latest_value(tmp_path):
    writer = Writer(tmp_path / "run")
    for first, rate in ((0, 0.5), (100, 0.25)):
        writer.curves([first], {"loss": [2.0], "lr": [rate], "loss_scale": [512 / rate]})
        writer.curves(range(first + 1, first + 100), {"loss": [2.0] * 99})
    lines = scrape(checked(tmp_path / "run")).splitlines()
    assert 'dumpwatch_learning_rate{rank="0",run="run"} 0.25' in lines
    assert 'dumpwatch_loss_scale{rank="0",run="run"} 2048.0' in lines


def test_the_reference_is_current(dump):
    """With DUMPWATCH_WRITE_DOCS=1 this test writes it."""
    families = re.findall(r"# HELP dumpwatch_(\S+) (.*)", scrape(checked(dump.train(1).root)))
    table = "| `dumpwatch_`… | Meaning |\n|---|---|\n" + "".join(f"| `{name}` | {text} |\n" for name, text in families)
    page = ROOT / "docs/metrics.md"
    current = page.read_text().partition("| `dumpwatch_`…")[0] + table
    if os.environ.get("DUMPWATCH_WRITE_DOCS"):
        page.write_text(current)
    assert page.read_text() == current

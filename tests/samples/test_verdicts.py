"""What `check` says of each sample stays as it was recorded. Other tests hold the samples to their truths."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from dumpwatch.cli import main

RECORDED = Path(__file__).with_name("verdicts")
FIELDS = (
    *("kind", "severity", "state", "execution", "rank", "ranks", "first_iteration", "iteration", "last_iteration"),
    *("node", "cause", "source", "user_source", "summary", "reason", "location", "advice", "story"),
    *("harmed", "last_good_iteration", "recovered_iteration"),
)


def verdict(folder):
    done = CliRunner().invoke(main, ["check", str(folder), "--json"], catch_exceptions=False)
    report = json.loads(done.stdout.replace(str(folder), "RUN"))
    return {
        "status": done.exit_code,
        "checked": report["checked"],
        "hits": report["watchpoints"][0]["hits"],
        **{name: report[name] for name in ("unreadable", "problem", "last_good_iteration")},
        "incidents": [{name: incident[name] for name in FIELDS} for incident in report["incidents"]],
    }


@pytest.mark.parametrize("archive", ["zoo", "mindspore", "msprobe", "reports", "practice", "layouts", "logs"])
def test_every_run_keeps_its_verdict(samples, request, archive):
    found = {folder.name: verdict(folder) for folder in sorted(samples(archive).iterdir()) if folder.is_dir()}
    record = RECORDED / f"{archive}.json"
    if request.config.getoption("--update-verdicts"):
        record.write_text(json.dumps(found, indent=1) + "\n")
    recorded = json.loads(record.read_text())
    assert found.keys() == recorded.keys()
    for name in found:
        assert found[name] == recorded[name], name

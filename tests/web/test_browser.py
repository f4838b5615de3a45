"""A real browser on a real daemon that the test changes, and on reports."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from playwright.sync_api import expect

from dumpwatch import config
from dumpwatch.runs import finished
from dumpwatch.web import export
from tests.support.browser import Firefox, go_to, line
from tests.support.captured import JOBS, TORCH_PYTHON
from tests.support.kit import COMMAND, Daemon, Dump, dumpwatch, require, until
from tests.support.twins import Network
from tests.support.web import HOSTILE_RUN, ONSET, SHOWN, train


def report_of(root):
    with finished.check(str(root), config.load()) as report:
        export.write(report.view, file := root.with_suffix(".html"))
    return file.as_uri()


def click_through(page):
    """From the verdict to the incident, the map, the plots and the search."""
    expect(page.locator("h1")).to_have_text(f"NaN or infinity began in iteration {ONSET} on rank 0")
    expect(page.locator("#verdict .origin code")).to_have_text(SHOWN)
    incident = page.locator(".incident").first
    expect(incident.locator(".story")).to_contain_text(SHOWN)
    incident.get_by_role("button", name="input 0").click()
    expect(page.locator("#plotted")).to_have_text(SHOWN)
    expect(page.locator("#plotted-facts")).to_have_text("Log · input 0 · float32 [2]")
    assert list(line(page, "history", "max").values())[:3] == [2, 2.1, 2.2]

    page.get_by_role("link", name="Map").click()
    expect(page.locator("#map .origin th")).to_have_text(SHOWN)
    page.locator("#map .origin td.onset.nan").click()
    expect(page.locator("#history-note")).to_contain_text(f"First NaN in iteration {ONSET}")
    page.locator("#history-plot").hover()

    page.keyboard.press("/")
    page.keyboard.type("<SCRIPT> output")
    expect(page.locator("#matches .name")).to_have_text([SHOWN])
    page.locator("#search").fill("fc/weight")
    page.keyboard.press("Enter")
    expect(page.locator("#plotted")).to_have_text("fc.weight")
    page.locator("#search").fill("reduce")
    for _ in range(2):
        page.keyboard.press("ArrowDown")
    expect(page.locator("#plotted-facts")).to_contain_text("ReduceMean · input 0")
    for scale in ("log", "linear"):
        page.locator("#history").get_by_label("Scale").select_option(scale)
    page.get_by_label("Statistic").select_option("l2")
    assert list(line(page, "history", "L2_norm").values())[:2] == [0.5, 0.5]
    expect(page.locator("#history-note")).to_contain_text("Latest: L2 norm 0.5, NaN.")

    page.get_by_role("link", name="Watchpoints").click()
    expect(page.locator(".hits")).to_contain_text(SHOWN)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_label("Switch between light and dark").click()
    expect(page.locator("body")).not_to_have_css("background-color", light)
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    finding = page.locator(".hits .finding").first
    expect(finding).to_have_text("holds 1 NaN")
    assert finding.bounding_box()["x"] + finding.bounding_box()["width"] <= 360
    assert page.locator("#injected, img").count() == 0


def test_the_page_follows_a_run_from_nothing_to_a_fault_and_past_the_daemons_end(tmp_path, page):
    dump = Dump(tmp_path / "run")
    settings = tmp_path / "dumpwatch.toml"
    settings.write_text(f'[[run]]\nname = {json.dumps(HOSTILE_RUN)}\npath = "run"\n[[run]]\npath = "other"\n')
    with Daemon(tmp_path / "state", "--config", settings) as daemon:
        page.goto(f"{daemon.url}/?run=other")
        page.locator("#runs a:not(.all, [aria-current])").click()
        expect(page.locator("#verdict .eyebrow strong")).to_have_text(HOSTILE_RUN.replace("\n", "\\n"))
        expect(page.locator("h1")).to_have_text("Nothing has been checked yet")
        train(dump, range(ONSET))
        expect(page.locator("h1")).to_have_text("No fault found")
        train(dump, range(ONSET, 8))
        click_through(page)

        # What the reader has typed, shut, focused and scrolled to survives the updates.
        page.set_viewport_size({"width": 1280, "height": 800})
        page.locator(".incident > summary").first.press("Enter")
        summary = page.locator(".incident > summary").first
        summary.scroll_into_view_if_needed()
        top = summary.bounding_box()["y"]
        train(dump, [8, 9])
        expect(page.locator("#ranks header")).to_contain_text("At iteration 9")
        expect(summary).to_be_focused()
        expect(page.locator(".incident .story").first).to_be_hidden()
        expect(page.locator("#search")).to_have_value("reduce")
        assert summary.bounding_box()["y"] == pytest.approx(top, abs=2)
        page.get_by_role("link", name="Tensors").click()
        expect(page.locator("#history-note")).to_contain_text("10 values, up to iteration 9")
        assert page.complaints == []
        assert all(address.startswith(daemon.url) for address in page.asked)

        daemon.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#connection")).to_have_text("Not live", timeout=25_000)  # before the request gives up
        daemon.process.send_signal(signal.SIGCONT)
        expect(page.locator("#connection")).to_have_text("Live")

        assert daemon.stop() == 0
        expect(page.get_by_role("alert")).to_contain_text("Not live: dumpwatch does not answer")
        expect(page).to_have_title("Not live · dumpwatch")


def test_the_report_works_offline(tmp_path, page):
    train(Dump(tmp_path / "run"), range(8))
    report = tmp_path / "report.html"
    assert dumpwatch("check", tmp_path / "run", "--html", report).returncode == 1
    shutil.rmtree(tmp_path / "run")
    page.context.set_offline(True)
    page.goto(report.as_uri())
    click_through(page)
    assert page.complaints == []
    assert [address for address in page.asked if not address.startswith("blob:")] == [report.as_uri()]


def test_the_page_turns_to_a_globs_first_match_and_to_another_daemons_run(tmp_path, page):
    train(Dump(tmp_path / "ready"), range(2))
    train(Dump(tmp_path / "elsewhere/job1"), range(8))
    (tmp_path / "jobs").mkdir()
    with Daemon(tmp_path / "state", tmp_path / "jobs/job*") as daemon:
        page.goto(daemon.url)
        expect(page.locator("#verdict")).to_contain_text(re.compile(r"matches no folder yet.*Next: .*the path", re.S))
        (tmp_path / "ready").rename(tmp_path / "jobs/job1")
        expect(page.locator("#verdict .eyebrow strong")).to_have_text("job1")
        expect(page.locator("#ranks header")).to_contain_text("At iteration 1")
    expect(page.locator("#connection")).to_have_text("Not live")
    expect(page.locator("#top")).to_have_css("filter", "grayscale(1)")
    address = daemon.url.removeprefix("http://")
    with Daemon(tmp_path / "state", tmp_path / "elsewhere/job1", "--web.listen-address", address):
        expect(page.locator("#verdict .eyebrow code")).to_contain_text("elsewhere")
        expect(page.locator("#connection")).to_have_text("Live")
        expect(go_to(page, "history")).to_contain_text("8 values")


def test_a_reload_leaves_only_what_the_watchpoints_and_the_recorder_now_are(tmp_path, page):
    def configure(limit, more=""):
        runs = '[[run]]\npath = "sound"\n[[run]]\npath = "ruined"\n'
        settings.write_text(f'{runs}[[watchpoint]]\nname = "large"\ncondition = "too_large"\nmax_gt = {limit}\n{more}')

    dump, settings = Dump(tmp_path / "sound"), tmp_path / "dumpwatch.toml"
    dump.write(0, "Add-op0", [50])
    Dump(tmp_path / "ruined").train(3, bad_from=1)
    many = (
        f'[[watchpoint]]\nname = "w{n}"\ncondition = "too_large"\nmax_gt = 9\nseverity = "info"\n' for n in range(24)
    )
    configure(10, "".join(many))
    with Daemon(tmp_path / "state", "--config", settings) as daemon:
        page.goto(f"{daemon.url}/?run=sound")
        expect(page.locator(".hits tbody tr")).to_have_count(25)
        (fault,) = until(lambda: [each for each in daemon.incidents() if each["kind"] == "non_finite"])
        snapshot = page.locator("#snapshots tbody tr")
        expect(snapshot).to_contain_text(re.compile(rf"ruined\s+incident #{fault['id']}\s"))
        shutil.rmtree(snapshot.locator("code").inner_text())
        expect(snapshot).to_have_count(0)

        configure(70, "[rdr]\nenable = false")
        daemon.process.send_signal(signal.SIGHUP)
        expect(page.locator("#snapshots")).to_contain_text("The recorder is off")
        expect(page.locator("#gaps")).to_contain_text("was added or changed after the latest tensor")
        dump.write(1, "Add-op0", [60])
        dump.write(2, "Add-op0", [90])
        expect(page.locator(".hits .finding")).to_have_text(["max is 90, above 70"])
        expect(page.locator("#watchpoint-table tbody tr").last).to_have_text(re.compile(r"large\s+1\s+2\s+0"))
        expect(page.locator(".incident > summary", has_text="· open")).to_contain_text(["above 70"])


def test_a_report_says_what_it_lacks(tmp_path, page, browser, monkeypatch):
    monkeypatch.setattr(export, "MAX_POINTS", 8 * 6)
    train(Dump(tmp_path / "run"), range(8))
    train(Dump(tmp_path / "run"), range(8), rank=1, faulty=False)
    (tmp_path / "run/pipeline_counters_0.json").write_text("{")
    page.goto(address := report_of(tmp_path / "run"))
    expect(page.locator("#pipeline")).to_contain_text("pipeline_counters_0.json cannot be read")
    expect(page.locator("#pipeline")).not_to_contain_text("has no counter")
    go_to(page, "map").get_by_label("Show").select_option("rank=1")
    expect(page.locator("#map .nan")).to_have_count(0)
    page.locator("#map td").first.click()
    expect(page.locator("#history-note")).to_contain_text("This report holds no history of rank 1")
    expect(page.locator("#history-plot")).to_be_hidden()

    with browser.new_context(java_script_enabled=False) as context:
        plain = context.new_page()
        plain.goto(address)
        shown = plain.inner_text("body")
    assert "Scripts are off" in shown and "holds 1 NaN" in shown and "Loading" not in shown and "Curves" not in shown


def test_a_comparisons_report_draws_too(tmp_path, page):
    train(Dump(tmp_path / "base"), range(8), faulty=False)
    train(Dump(tmp_path / "other"), range(8))
    done = dumpwatch("compare", tmp_path / "base", tmp_path / "other", "--html", tmp_path / "report.html")
    assert done.returncode == 1, done.stderr
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#operators .point").first).to_be_visible()
    expect(page.locator("#lines")).to_contain_text(SHOWN)
    assert page.complaints == []


def test_the_demos_first_start_shows_a_healthy_run_before_the_fault(tmp_path, page):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "kernels"), "TMPDIR": str(tmp_path)}
    command = [*COMMAND, "demo", "--web.listen-address", "127.0.0.1:0"]
    with open(output := tmp_path / "output", "w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        address = until(lambda: re.search(r"Watch it at (\S+)\n", output.read_text()), 120)[1]
        # Times are compared, since a busy machine may draw the page too late to show each stage.
        first = until(lambda: list(tmp_path.glob("*/demo/rank_0/Net/0/0/*.npy")), 300)[0]
        compiled = [kernel.stat().st_mtime for kernel in (tmp_path / "kernels").glob("*.kernel")]
        assert compiled and max(compiled) <= first.stat().st_mtime
        page.goto(address)
        expect(page.locator("h1")).to_have_text("NaN or infinity began in iteration 28 on rank 0")
        assert len(compiled) == len(list((tmp_path / "kernels").glob("*.kernel")))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
    assert "hung" not in output.read_text()


def test_a_captured_job_shows_its_pipeline_curves_and_weights(tmp_path, page):
    require(TORCH_PYTHON, "DUMPWATCH_TORCH_PYTHON does not name a Python that has PyTorch")
    job = [TORCH_PYTHON, JOBS / "slow_loader.py"]
    command = [*COMMAND, "capture", "run", "--web.listen-address", "127.0.0.1:0", "--", *job]
    with open(log := tmp_path / "log", "w") as file:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=file, cwd=tmp_path)
    try:
        page.goto(until(lambda: re.search(r"the page is at (\S+/)", log.read_text()), 120)[1])
        pipeline = page.locator("#pipeline")
        expect(pipeline.locator("summary")).to_contain_text("input-bound", timeout=180_000)
        expect(pipeline.locator("tr.slow")).to_contain_text("DataLoader")
        expect(pipeline).to_contain_text("Remedy:")
        expect(go_to(page, "curves").locator(".legend")).to_contain_text("checkpoint")
        assert set(line(page, "curves", "learning_rate").values()) == {0.01}
        updates = go_to(page, "weights").locator("table").last
        expect(updates.locator("tr:has(.zero) .name")).to_have_text(["0.bias", "0.weight"])
    finally:
        process.communicate(b"\n", timeout=120)


def test_the_page_and_the_report_in_firefox(tmp_path):
    program = shutil.which("firefox-esr")
    require(program, "firefox-esr is not on PATH")
    train(Dump(tmp_path / "run"), range(8))
    with Daemon(tmp_path / "state", tmp_path / "run") as daemon, Firefox.running(program, tmp_path / "own") as firefox:
        for address in (report_of(tmp_path / "run"), daemon.url):
            firefox.send("WebDriver:Navigate", url=address)
            firefox.wait_for("h1", f"NaN or infinity began in iteration {ONSET}")
            firefox.wait_for("#curves .legend", "NaN")
            firefox.wait_for("#curves-plot .curve")
            firefox.click("#links a[href='#map']")
            firefox.click("#map .origin td.onset")
            firefox.wait_for("#history-note", f"First NaN in iteration {ONSET}")
            firefox.send("WebDriver:ElementSendKeys", id=firefox.wait_for("#search"), text="fc/weight\ue007")
            firefox.wait_for("#plotted", "fc.weight")
            box = firefox.run("return document.querySelector('#history-plot').getBoundingClientRect().toJSON()")
            firefox.point(box["right"] - 15, box["top"] + 60)
            firefox.wait_for("#history .read-out", "Iteration 7")
            assert firefox.run("return document.documentElement.scrollWidth <= innerWidth")
        train(Dump(tmp_path / "run").now(), [8])
        firefox.wait_for("#ranks header", "At iteration 8")


def test_a_comparison_works_offline(page, tmp_path):
    hostile = "<img src=x onerror=alert(1)>."
    runs = [Network(prefix=hostile, epsilons={1: each}).write(tmp_path / str(each)) for each in (1e-5, 0.1)]
    assert dumpwatch("compare", *runs, "--html", tmp_path / "page.html").returncode == 1
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator("h1")).to_have_text("The runs part in iteration 0")
    expect(page.locator("#verdict")).to_contain_text(f"add in {hostile}blocks.1.norm gives another result")
    expect(page.locator("#losses .scatterlayer .trace")).to_have_count(2)
    expect(page.locator("#operators .legendtext")).to_have_text(
        ["what rounding explains", "agrees", "differs", "origin"]
    )
    expect(page.locator("#lines tr").first).to_contain_text("Functional.add.2.forward")
    page.locator("#search").fill("ONERROR head output")
    expect(page.locator("#lines .node").first).to_have_text(f"Module.{hostile}head.Linear.forward.0")
    assert (page.complaints, page.asked) == ([], [page.url])

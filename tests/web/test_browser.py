"""A real browser on a real daemon, and on the report."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.kit import Daemon, Dump, dumpwatch, require
from tests.support.web import HOSTILE_RUN, ONSET, SHOWN, train

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    require(chromium, "chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def page(browser):
    """`page.complaints` holds console errors, exceptions and dialogs; `page.asked` every address requested."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_default_timeout(60_000)
    page.complaints, page.asked = [], []
    page.on("console", lambda message: message.type in ("error", "warning") and page.complaints.append(message.text))
    page.on("pageerror", lambda error: page.complaints.append(error))
    page.on("dialog", lambda dialog: (page.complaints.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: page.asked.append(request.url))
    yield page
    page.close()


def plotted(page, trace=0):
    return page.evaluate("trace => document.getElementById('plot').data[trace].y", trace)


def click_through(page):
    """From the verdict to the incident, the map, the plots and the search."""
    expect(page.locator("h1")).to_have_text(f"NaN or infinity began in iteration {ONSET} on rank 0")
    expect(page.locator("#verdict .origin code")).to_have_text(SHOWN)
    incident = page.locator(".incident").first
    expect(incident.locator(".story")).to_contain_text(SHOWN)
    incident.get_by_role("button", name="input 0").click()
    expect(page.locator("#plotted")).to_have_text(SHOWN)
    expect(page.locator("#plotted-facts")).to_have_text("Log · input 0 · float32 [2]")
    expect(page.locator("#plot .scatterlayer .trace")).to_have_count(3)
    assert plotted(page)[:3] == [2, 2.1, 2.2]

    page.get_by_role("link", name="Map").click()
    expect(page.locator(".map .origin th")).to_have_text(SHOWN)
    page.locator(".map .origin td.onset.nan").click()
    expect(page.locator("#plot-note")).to_contain_text(f"First NaN in iteration {ONSET}")
    page.locator("#plot").hover()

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
        page.get_by_label("Scale").select_option(scale)
    page.get_by_label("Statistic").select_option("l2")
    assert plotted(page)[:2] == [0.5, 0.5]

    page.get_by_role("link", name="Watchpoints").click()
    expect(page.locator(".hits")).to_contain_text(SHOWN)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_label("Switch between light and dark").click()
    expect(page.locator("body")).not_to_have_css("background-color", light)
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("#injected, img").count() == 0


def test_the_page_follows_a_run_from_nothing_to_a_fault_and_past_the_daemons_end(tmp_path, page):
    dump = Dump(tmp_path / "run")
    settings = tmp_path / "dumpwatch.toml"
    settings.write_text(f'[[run]]\nname = {json.dumps(HOSTILE_RUN)}\npath = "run"\n[[run]]\npath = "other"\n')
    with Daemon(tmp_path / "state", "--config", settings) as daemon:
        page.goto(f"{daemon.url}/?run=other")
        page.locator("#runs a").first.click()
        expect(page.locator("#verdict strong")).to_have_text(HOSTILE_RUN.replace("\n", "\\n"))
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
        expect(page.locator("#plot-note")).to_contain_text("10 values, up to iteration 9")
        assert page.complaints == []
        assert all(address.startswith(daemon.url) for address in page.asked)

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
    assert page.asked == [report.as_uri()]

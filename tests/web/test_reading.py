"""A reader's steps through runs with known answers, in a real browser. One daemon serves them all."""

import itertools
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from dumpwatch.demo import data, dump, network
from tests.support.browser import corners, go_to, line, pixel_of, read_out, search, zoom
from tests.support.kit import Daemon, Dump, npy, until
from tests.support.logs import Writer

SAMPLES = ["zoo/masked_row", "zoo/replica_drift", "mindspore/diverge_ms20", "msprobe/torch_diverge_statistics"]
STEPS, SPIKE, RESUMED = 12_000, 7_777, 3_000


def write_demo(root):
    model, writer = network.Network(), dump.Dump(root)
    for iteration, batch in enumerate(itertools.islice(data._batch(data._augment(data._read(), 0)), 31)):
        writer.write(iteration, *model.step(iteration, *batch))


def write_log(root):
    """A resume that goes back, one spike, and NaN in the last hundred steps."""
    losses = np.random.default_rng(0).uniform(2, 2.1, STEPS)
    losses[SPIKE], losses[-100:] = 50, np.nan
    Writer(root, ago=300).losses(losses[: RESUMED + 500].tolist())
    Writer(root, ago=200, process=8).losses(losses[RESUMED:].tolist(), RESUMED)


def write_two_faults(root):
    writer = Dump(root)
    for iteration in range(70):
        for node, fault in (("Log-op0", 3), ("Exp-op1", 60)):
            writer.write(iteration, node, [1], io="input")
            writer.write(iteration, node, [9 if iteration == fault else 1, 0])


def write_others(root):
    for rank in range(4):
        ranks = Dump(root / "ranks")
        for iteration in range(5):
            ranks.step(iteration, iteration >= (2 if rank == 2 else 3), rank=rank)
    mask, cut = Dump(root / "mask"), Dump(root / "cut")
    for iteration in range(4):
        mask.write(iteration, "Select-op0", [-np.inf, 0])
        mask.write(iteration, "Softmax-op1", [0, 1])
    cut.path(0, "Cut-op9").write_bytes(npy([1] * 99)[:-4])
    cut.train(3)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, samples):
    root = tmp_path_factory.mktemp("reading")
    write_demo(root / "demo")
    write_log(root / "log")
    write_two_faults(root / "two")
    write_others(root)
    paths = [samples(archive) / name for archive, name in (each.split("/") for each in SAMPLES)]
    paths += ["demo", "log", "two", "ranks", "mask", "mistyped"]
    text = "settle_seconds = 0.5\n" + "".join(f"[[run]]\npath = {json.dumps(str(path))}\n" for path in paths)
    text += '[[run]]\npath = "cut"\nexpected_ranks = 3\nranks = [0, 2]\n[rdr]\nenable = false\n'
    for node in ("Log", "Exp"):
        text += f'[[watchpoint]]\nname = "{node}"\ncondition = "too_large"\nmax_gt = 5\nnodes = "{node}-op?"\n'
    (root / "dumpwatch.toml").write_text(text)
    with Daemon(root / "state", "--config", root / "dumpwatch.toml") as daemon:
        yield daemon


@pytest.fixture
def visit(daemon, page):
    def visit(run, fragment=""):
        until(lambda: (status := daemon.run(run))["checked"]["tensors"] and not status["backlog"], 180)
        page.goto(f"{daemon.url}/?run={run}{fragment}")

    return visit


def test_the_read_out_is_of_the_iteration_under_the_pointer(visit, page):
    visit("demo")
    expect(page.locator("#curves-note")).to_have_text("31 steps.")
    expect(page.locator("#plotted")).to_contain_text("Square")
    search(page, "loss")
    expect(page.locator("#plotted")).to_have_text("Default_loss-MSELoss_ReduceMean-op0")
    for section, name in (("history", "value"), ("curves", "loss")):
        expect(read_out(page, section, 27)).to_have_text(re.compile(rf"^Iteration 27{name} [\d.]+e\+\d+(?!.*infinity)"))
        expect(read_out(page, section, 28)).to_contain_text(f"Iteration 28{name} infinity")
    expect(page.locator("#ranks tbody td").nth(2)).to_have_text("NaN")
    expect(page.locator("#ranks .legend")).to_have_text("a fault began here")


def test_a_close_zoom_labels_each_iteration_once_and_the_csv_has_its_rows(visit, page):
    visit("demo")
    search(page, "fc1.weight")
    expect(page.locator("#plotted")).to_have_text("fc1_weight")
    zoom(page, "history", 4.4, 6.6)
    expect(page.locator("#history-plot .x-tick")).to_have_text(["4", "5", "6", "7"])
    assert list(line(page, "history", "max")) == [4, 5, 6, 7]
    drawn = [x for x, _ in corners(page.locator("#history-plot .curve").first)]
    assert drawn == pytest.approx([pixel_of(page, "history", each) for each in (4, 5, 6, 7)], abs=0.2)
    page.locator("#history-plot").dblclick()
    expect(page.locator("#history .whole")).to_be_disabled()
    assert page.complaints == []


def test_a_long_log_fills_its_page_keeps_its_spike_and_zooms_to_every_step(visit, page):
    visit("log")
    expect(page.locator("#curves-note")).to_contain_text(f"{STEPS + 500:,} steps, drawn by the highest and lowest")
    drawn = corners(page.locator("#curves-plot .curve:not(.redone)"))
    assert len(drawn) < STEPS / 2
    assert min(drawn, key=lambda corner: corner[1])[0] == pytest.approx(pixel_of(page, "curves", SPIKE), abs=0.5)
    for words in ("critical incident", "new launch", "done again by a later launch", "NaN"):
        expect(page.locator("#curves .legend")).to_contain_text(words)
    expect(page.locator("main h2:visible")).to_have_text(
        [
            "Curves by iteration",
            "Incidents",
            "Logged values",
            "Ranks",
            "Not checked",
            "Watchpoints",
            "Snapshots and disk",
        ]
    )
    zoom(page, "curves", SPIKE - 150, SPIKE + 150)
    expect(page.locator("#curves-note")).to_have_text(re.compile(r"^[23]\d\d steps\.$"))
    expect(read_out(page, "curves", SPIKE)).to_contain_text(f"Iteration {SPIKE:,}, launch 1loss 50")
    page.get_by_role("button", name="Latest 500").click()
    expect(page.locator("#curves-note")).to_have_text("501 steps.")
    expect(read_out(page, "curves", STEPS - 101)).to_contain_text("11,899, launch 1loss 2.")
    expect(read_out(page, "curves", STEPS - 100)).to_contain_text("11,900, launch 1loss NaN")


def test_every_scale_spreads_its_values_and_has_ticks_that_differ(visit, page):
    visit("mask")
    cases = [[0], [3, 3], [1, 1.000001], [-1e308, 1e308], [1e-300, 1, 1e300], [0, 1e-9, 5], [-4e12, -1e-3], [0.1, 0.3]]
    random = np.random.default_rng(0)
    cases += [(random.normal(size=9) * 10.0 ** random.integers(-30, 30, 9)).tolist() for _ in range(30)]
    ask = """cases => cases.flatMap(values => ["auto", "linear", "log"].map(wanted => {
        const { low, high, spread, ticks } = scaleFor(values, wanted, 5);
        return [low, high, values.toSorted((a, b) => a - b).map(spread), ticks, ticks.map(tick => figure(tick, 8))];
    }))"""
    for low, high, places, ticks, labels in page.evaluate(ask, cases):
        assert np.isfinite(places).all() and places == sorted(places) and (low == high or places[0] < places[-1])
        assert 0 < len(set(labels)) == len(ticks) <= 12
        assert all(low - abs(low) * 1e-9 <= tick <= high + abs(high) * 1e-9 for tick in ticks)


@pytest.mark.parametrize(
    ("run", "words", "name"),
    [("torch_diverge_statistics", "fc1.weight", "fc1.weight"), ("diverge_ms20", "conv1 Conv2D", "*/conv1-*/Conv2D-*")],
)
def test_the_search_finds_what_history_finds(daemon, visit, page, run, words, name):
    visit(run)
    (found,) = daemon.get("/api/v1/history", params={"run": run, "node": name}).json()["runs"]
    nodes = {series["tensor"]["node"] for series in found["series"]}
    search(page, words)
    expect(page.locator("#match-count")).to_contain_text(" of ")
    assert nodes and nodes <= set(page.locator("#matches .name").all_inner_texts())


def test_the_second_incidents_origin_leads_to_its_own_onset_and_map(visit, page):
    visit("two")
    expect(page.locator(".incident")).to_have_count(2)
    for node, onset in (("Log-op0", 3), ("Exp-op1", 60)):
        incident = page.locator(".incident", has_text=f"watchpoint {node[:3]}")
        incident.evaluate("(it) => (it.open = true)")
        incident.locator(".path .name").click()
        expect(page.locator("#plotted")).to_have_text(node)
        expect(page.locator("#history-note")).to_contain_text(f"iteration {onset}; the last good one is {onset - 1}.")
        expect(go_to(page, "map").locator("th.onset")).to_have_text(str(onset))
        expect(page.locator("#map .origin .name")).to_have_text(node)
    incident.get_by_role("button", name="Show in the curves").click()
    expect(page.locator("#curves-note")).to_contain_text("dumpwatch capture")


def test_the_first_hit_is_the_earliest_of_any_rank(visit, page):
    visit("ranks")
    expect(page.locator(".hits tbody tr").first).to_have_text(re.compile(r"non_finite\s+2\s+2\s+holds 1 inf"))


def test_a_group_of_the_map_leads_to_an_operator_in_that_state_and_opens(visit, page):
    visit("masked_row")
    drawn = go_to(page, "map")
    for state, words in (("mask", "First infinity in iteration 0"), ("nan.few", "First NaN")):
        cell = drawn.locator(f"tr:has(.opener) td.{state}").first
        name = re.search(r"such as (.*)\)", cell.get_attribute("title"))[1]
        cell.click()
        expect(page.locator("#plotted")).to_have_text(name)
        expect(page.locator("#history-note")).to_contain_text(words)
    group = drawn.locator("tr:has(.opener):has(.mask)").first
    size = 1 + int(group.locator(".opener").inner_text())
    group.locator(".opener").click()
    expect(drawn.locator(".inner")).to_have_count(size)
    expect(drawn.locator(".inner:has(.mask) .name").first).to_contain_text("Select")
    expect(drawn.locator(".inner:has(.mask, .nan)", has_text=group.locator(".name").inner_text())).to_have_count(1)
    grouped = sum(int(text[1:]) for text in drawn.locator(".opener").all_inner_texts())
    expect(drawn.locator(".operator")).to_have_text(
        f"{drawn.locator('tbody tr:not(.inner)').count() + grouped} operators"
    )


def test_drift_between_two_ranks_names_both(visit, page):
    visit("replica_drift")
    expect(page.locator("h1")).to_contain_text("on ranks 0 and 1")
    expect(page.locator("#ranks .dot.suspect")).to_have_count(2)
    expect(page.locator("#ranks .legend")).to_have_text("one of these is at fault")


def test_a_mask_is_not_called_open(visit, page):
    visit("mask")
    expect(page.locator("#incidents header .note")).to_have_text("1 noted")
    expect(page.locator(".incident")).to_contain_text("Next: Nothing")


def test_what_is_unchecked_has_its_next_step(daemon, visit, page):
    visit("cut")
    expect(page.locator("#verdict")).to_contain_text("1 file could not be read. Rank 2 never wrote.")
    expect(page.locator(".gaps tr", has_text="never wrote")).to_contain_text("expected_ranks")
    expect(page.locator(".gaps tr", has_text="Cut-op9")).to_contain_text("copy it again")
    page.goto(f"{daemon.url}/?run=mistyped")
    expect(page.locator("#verdict .reason")).to_contain_text("correct the path")


def test_the_overview_leads_to_each_run(daemon, visit, page):
    visit("demo")
    page.get_by_role("link", name="All 11 runs").click()
    expect(page.locator(".overview .badge").first).to_have_text("critical")
    page.locator(".overview").get_by_role("link", name="mask", exact=True).click()
    expect(page.locator("#verdict .eyebrow strong")).to_have_text("mask")


def test_a_link_to_a_section_and_a_reload_keep_their_place(visit, page):
    def top_of(section):
        expect(page.locator("main")).not_to_contain_text("Loading")
        page.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return page.locator(section).bounding_box()["y"]

    page.set_viewport_size({"width": 1280, "height": 400})
    visit("masked_row", "#watchpoints")
    assert top_of("#watchpoints") == pytest.approx(67, abs=2)
    page.mouse.wheel(0, -250)
    page.wait_for_function("() => document.getElementById('watchpoints').getBoundingClientRect().top > 315")
    before = top_of("#ranks")
    page.reload()
    assert top_of("#ranks") == pytest.approx(before, abs=2)

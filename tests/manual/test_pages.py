"""The manual hangs together: its links lead somewhere, its settings load, and it names all that the program has."""

import re
import tomllib

from dumpwatch import config, kinds
from tests.support.kit import ROOT, dumpwatch

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def test_every_link_leads_somewhere():
    broken = [
        (page.name, file.name, anchor)
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(ROOT.glob("docs/**/*.md")) - {index, *(file for file, _ in links(index))} == set()


def test_every_command_kind_and_alert_is_described():
    commands = re.findall(r"^  ([a-z-]+)  ", dumpwatch("--help").stdout.partition("Commands:")[2], re.MULTILINE)
    alerts = re.findall(r"alert: (\w+)", (ROOT / "config/prometheus/rules.yml").read_text())
    for page, names in (("configuration", commands), ("incidents", kinds.KINDS), ("operations", alerts)):
        text = (ROOT / f"docs/{page}.md").read_text()
        assert names and [name for name in names if not re.search(rf"`{name}[` ]", text)] == []


def test_the_settings_that_the_pages_show_are_valid(tmp_path):
    shown = [text for page in PAGES for text in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)]
    assert len([config.parse(tomllib.loads(text), tmp_path) for text in shown]) > 10

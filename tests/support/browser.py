"""What the browser tests share: a reader's moves on the page, and a way to drive Debian's Firefox."""

import contextlib
import csv
import json
import re
import socket
import subprocess
import time

from playwright.sync_api import expect

from tests.support.kit import until

expect.set_options(timeout=60_000)


def go_to(page, section):
    """Returns the section, once what is drawn in it has come."""
    page.locator(f"#links a[href='#{section}']").click()
    expect(page.locator(f"#{section}")).not_to_contain_text("Loading")
    return page.locator(f"#{section}")


def line(page, section, name):
    """The values of a plotted line by iteration, from the plot's CSV."""
    with page.expect_download() as download:
        page.locator(f"#{section} .csv").click()
    rows = csv.DictReader(download.value.path().read_text().splitlines())
    return {int(row["iteration"]): float(row[name]) for row in rows if row[name]}


def corners(path):
    """The points of a drawn line, in pixels from the plot's corner."""
    return [(float(x), float(y)) for x, y in re.findall(r"[ML]([\d.]+) ([\d.]+)", path.get_attribute("d"))]


def pixel_of(page, section, iteration):
    """How far from the plot's left edge an iteration lies, by the labels of its axis."""
    ticks = page.locator(f"#{section} .x-tick").evaluate_all(
        "all => all.map(it => [it.textContent, it.getAttribute('x')])"
    )
    (first, left), *_, (last, right) = ((int(label.replace(",", "")), float(x)) for label, x in ticks)
    return left + (iteration - first) * (right - left) / (last - first)


def place_of(page, section, iteration):
    plot = page.locator(f"#{section}-plot")
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    return box["x"] + pixel_of(page, section, iteration), box["y"] + box["height"] / 2


def read_out(page, section, iteration):
    page.mouse.move(*place_of(page, section, iteration))
    return page.locator(f"#{section} .read-out")


def zoom(page, section, first, last):
    start, end = place_of(page, section, first), place_of(page, section, last)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()
    expect(page.locator(f"#{section} .whole")).to_be_enabled()


def search(page, words):
    page.keyboard.press("/")
    page.locator("#search").fill(words)
    page.keyboard.press("Enter")


class Firefox:
    """Speaks Marionette, Firefox's own protocol, since Playwright needs a build of its own and Debian has no driver."""

    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.send("WebDriver:NewSession")

    @classmethod
    @contextlib.contextmanager
    def running(cls, program, profile):
        profile.mkdir()
        (profile / "user.js").write_text('user_pref("marionette.port", 0);\nuser_pref("network.dns.disabled", true);')
        command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env={"HOME": str(profile), "PATH": "/usr/bin:/bin"}, **quiet) as process:
            try:
                file = profile / "MarionetteActivePort"
                port = int(until(lambda: file.exists() and file.read_text(), 180))
                with socket.create_connection(("127.0.0.1", port), 180) as peer, peer.makefile("rwb") as stream:
                    yield cls(stream)
            finally:
                process.kill()

    def _receive(self):
        length = b""
        while (byte := self._stream.read(1)) not in (b":", b""):
            length += byte
        return json.loads(self._stream.read(int(length)))

    def send(self, command, **parameters):
        message = json.dumps([0, 1, command, parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._receive()
        assert not error, error
        return result.get("value")

    def run(self, script, *arguments):
        return self.send("WebDriver:ExecuteScript", script=script, args=arguments)

    def wait_for(self, selector, text=""):
        """The first element that matches and holds this text."""
        find = "return [...document.querySelectorAll(arguments[0])].find((it) => it.textContent.includes(arguments[1]))"
        (element,) = until(lambda: self.run(find, selector, text) or time.sleep(0.1), 120).values()
        return element

    def click(self, selector):
        self.send("WebDriver:ElementClick", id=self.wait_for(selector))

    def point(self, x, y):
        """It comes from nearby, since a pointer that stands still sends no event."""
        moves = [{"type": "pointerMove", "x": round(x) - way, "y": round(y)} for way in (3, 0)]
        self.send("WebDriver:PerformActions", actions=[{"type": "pointer", "id": "mouse", "actions": moves}])

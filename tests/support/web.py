"""What the tests of the web layer share: a run with hostile names, and the application on an engine in this process."""

import contextlib
import re
from html.parser import HTMLParser

import httpx
import numpy as np
from anyio.from_thread import start_blocking_portal
from msgspec.structs import replace

from dumpwatch.metrics import Collector
from dumpwatch.runs import Overview, RunReader, RunView
from dumpwatch.web.app import create_app

HOSTILE = "<script>window=1;alert('x')<script>\"><img src=x onerror=alert(1)>\n&amp;{{7*7}}-op1"
SHOWN = HOSTILE.replace("\n", "\\n")
HOSTILE_RUN = "</script><b id=injected>'\"&#\n"
ONSET = 6


def train(dump, iterations, *, faulty=True, rank=0):
    """Three operators and a weight. From ONSET on, the hostile one makes a NaN, which reaches all that follow."""
    for iteration in iterations:
        bad = np.nan if faulty and iteration >= ONSET else 0
        dump.write(iteration, "MatMul-op0", [1, 2 + iteration / 10], rank=rank)
        dump.write(iteration, HOSTILE, [1, 2 + iteration / 10], op_type="Log", io="input", rank=rank)
        dump.write(iteration, HOSTILE, [bad, 0.5], op_type="Log", rank=rank)
        dump.write(iteration, "ReduceMean-op2", [bad, 0.5], io="input", rank=rank)
        dump.write(iteration, "ReduceMean-op2", np.array(0.25 + bad, np.float32), rank=rank)
        dump.write(iteration, "fc.weight", [bad + iteration, 3], rank=rank)


def view_of(engine, **changes):
    view = RunView(
        status=engine.status, root=engine.run.path, reader=RunReader(engine.run.path, engine.store, engine.graphs)
    )
    return replace(view, **changes)


@contextlib.contextmanager
def serving(overview):
    """A function that asks the application for a path. `overview` is an Overview, or makes one."""
    current = overview if callable(overview) else lambda: overview
    transport = httpx.ASGITransport(create_app(current, Collector(current)))
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    with start_blocking_portal() as portal:
        yield lambda path, method="GET", **query: portal.call(
            lambda: client.request(method, path, params=query or None)
        )


def overview_of(*engines, **changes):
    return Overview(runs=tuple(map(view_of, engines)), **changes)


def states_of(grid):
    """By the name of each line, the names of its cells' states."""
    return {line.name: [grid.states[ord(cell) - ord("a")][0] for cell in line.cells] for line in grid.lines}


class Html(HTMLParser):
    """The tags of a document, with their attributes, and its visible text."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)
        self.text = re.sub(r"\s+", " ", self.text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if not self.cdata_elem:
            self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

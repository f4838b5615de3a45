"""The stored format. A change to these tables or structs needs a new VERSION and a migration (`migrations.py`).

A new struct field with a default does not.
"""

from typing import Literal

from msgspec import Struct

from dumpwatch.table import StepHits

VERSION = 2

TABLES = {
    "runs": "(id INTEGER PRIMARY KEY, name TEXT, path BLOB, progress BLOB, UNIQUE (name, path))",
    "tensors": "(run INT, id INT, body BLOB, source TEXT, declaration BLOB, PRIMARY KEY (run, id)) WITHOUT ROWID",
    "layouts": "(run INT, id INT, body BLOB, PRIMARY KEY (run, id)) WITHOUT ROWID",
    "folders": "(run INT, path BLOB, troubled INT, cursor BLOB, PRIMARY KEY (run, path)) WITHOUT ROWID",
    "ranks": "(run INT, rank INT, totals BLOB, PRIMARY KEY (run, rank)) WITHOUT ROWID",
    "checkpoints": "(run INT, rank INT, step INT, state BLOB, UNIQUE (run, rank, step))",
    "steps": """(run INT, id INT, rank INT, execution INT, iteration INT, start INT, head BLOB,
                 PRIMARY KEY (run, id)) WITHOUT ROWID""",
    # `rows` is an array of table.ROW. A settled step is filed by tensor number, BUCKET tensors to a blob, so that
    # one tensor's history reads little. Until then its pieces are appended under negative buckets.
    "history": "(run INT, step INT, bucket INT, rows BLOB, UNIQUE (run, step, bucket))",
    # An array of table.SCALAR: the rows of the steps that were skimmed before this one.
    "skimmed": "(run INT, step INT, scalars BLOB, UNIQUE (run, step))",
    # `points` is an array of curves.STORED, with `size` elements, which have been thinned `level` times.
    "curves": "(run INT, id INT, rank INT, level INT, size INT, points BLOB, UNIQUE (run, id))",
    "hits": """(id INTEGER PRIMARY KEY, run INT, watchpoint TEXT, ordinal INT, rank INT, iteration INT, node TEXT,
                body BLOB, UNIQUE (run, watchpoint, ordinal))""",
    # `hits` is a list of first_hits.Dated.
    "first_hits": "(run INT, watchpoint TEXT, hits BLOB, UNIQUE (run, watchpoint))",
    # The job's checkpoints. Each holds the updates of the iterations before `iterations`.
    "saved": "(run INT, path TEXT, execution INT, iterations INT, UNIQUE (run, path))",
    "incidents": "(id INTEGER PRIMARY KEY, run INT, body BLOB)",
    "claims": "(key TEXT PRIMARY KEY) WITHOUT ROWID",
}

BUCKET = 16

Stamp = tuple[int, ...]
"""What `stat` says of a folder or file, to tell whether it changed."""


class Flaw(Struct, frozen=True):
    reason: str
    stamp: Stamp
    cut: bool = False


class Summary(Struct, frozen=True):
    """Stands in for the identities of a finished folder."""

    count: int
    checksum: int
    last_sequence: int
    time_ns: int
    """Every file counted was whole before this, and any other was created after it."""
    rows: int = 0
    """How many of the records have no file of their own."""


class Cursor(Struct, omit_defaults=True):
    """How far one folder has been read."""

    stamp: Stamp = ()
    """Set only while nothing in the folder is left to do."""
    growing: tuple[bytes, ...] = ()
    identities: bytes = b""
    last_sequence: int = 0
    rows: int = 0
    summary: Summary | None = None
    flaws: dict[bytes, Flaw] = {}
    """The unreadable files."""
    generation: int = 0
    born: int = 0
    """For a folder with no timestamps: when the job that wrote what it holds now first did so, in microseconds."""
    size: int = 0
    """Bytes of elements checked."""
    executions: tuple[int, ...] = ()
    bookmarks: dict[str, bytes] = {}
    """By source: how far its stream has been read."""
    streamed: int = 0
    """How many records that was."""


Order = Literal["timed", "numbered", "streamed", "loose"]
"""What orders a lane's steps: timestamps, the numbers of their folders, a stream, or only their arrival."""


class StepHeader(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A step without its rows."""

    id: int
    start: int
    end: int
    """Timestamps, or positions among all the records of its lane."""
    iteration: int
    graph: int
    first_tensor: int
    lane: str = ""
    series: str = ""
    order: Order = "timed"
    stint: int = 0
    written: int = 0
    found: int = 0
    """When the job wrote it and when a scan first showed it, in microseconds since 1970."""
    born: int = 0
    """The latest `Cursor.born` of its folders."""
    replaces: int = 0
    """When the earlier step with its number was written, if it is known to have overwritten one."""
    whole: bool = False
    """Its source says that no more rows will come."""
    closed: bool = False
    """Its last row is one that its source writes only at the end of a step."""
    differentiated: bool = False
    """It has a backward pass that was compiled apart."""
    restart: bool = False
    """It is the first of a stint."""
    execution: int = 0
    opening: tuple[int, int] = (0, 0)
    """The graph and iteration with which its execution began."""
    reached: int = 0
    """The latest iteration of that graph."""
    ordinal: int = 0
    rows: int = 0
    skimmed: int = 0
    """How many rows of the steps before it came with it in bulk."""
    plotted: tuple[int, int] = (0, 0)
    """Its execution and rows when its point was last added to the curves."""
    pieces: int = 0
    """How many are stored unfiled."""
    settled: bool = False
    folders: tuple[bytes, ...] = ()
    hits: dict[str, StepHits] = {}


class RankTotals(Struct):
    steps: int = 0
    tensors: int = 0
    size: int = 0
    hits: dict[str, int] = {}
    updated_at: float = 0.0
    previous: dict[int, tuple[bytes, int, int]] = {}
    """For change conditions: the path, part and sequence of each tensor's latest value."""
    is_plotted: bool = False
    """False for a rank of format 1, which had no curves, until its stored steps have been added to them."""
    shifts: dict[str, int] = {}
    """By lane: the microseconds by which its clock has been set back."""


class WatchpointTotals(Struct):
    hits: int = 0
    evaluated: int = 0
    reasons: dict[str, int] = {}
    definition: bytes = b""
    """That under which these were counted. Format 1 did not record it."""
    revision: int = 0


class Progress(Struct):
    """What is stored of a run as a whole."""

    next_step: int = 0
    unreadable_total: int = 0
    watchpoints: dict[str, WatchpointTotals] = {}
    revision: int = 0
    """How often a watchpoint has been changed or removed."""
    vanished_at: int = 0
    """When the run's folder, or a rank's, was last found to have gone or been emptied, in microseconds since 1970."""
    incidents_dropped: int = 0

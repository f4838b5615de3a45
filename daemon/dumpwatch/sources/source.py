"""The protocol that a source implements. It needs a name, its layouts, and a `reader` or a `stream`."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msgspec import Struct

from dumpwatch.graph.calls import Calls
from dumpwatch.graph.declared import DeclaredGraph
from dumpwatch.graph.graphs import ByRank
from dumpwatch.graph.model_graph import Capabilities
from dumpwatch.model import Observation, Tensor
from dumpwatch.sources.paths import Layout, Parts
from dumpwatch.sources.records import Records, Stretch, combine
from dumpwatch.table import Catalog


class Place(Struct, frozen=True, kw_only=True):
    """What a folder's path says about its records."""

    rank: int = 0
    graph: int = 0
    iteration: int | None = None
    """None where the path shows none. Then the rows give theirs, or a new one begins whenever a tensor repeats."""
    timed: bool = False
    """Whether sequences are timestamps, which can be compared across folders. If not, they are positions in a step."""
    worker: str = ""
    """For folders that are not timed: a name that differs between starts of the job, if there is one."""
    series: str = ""
    """For a stream: as its stretch names it."""
    sources: tuple["Source", ...] = ()
    """Those whose files may lie there, in the order in which they choose."""


class Reader(Protocol):
    """Reads one source's files in one folder, as they grow. A new reader starts from the beginning."""

    @property
    def growing(self) -> tuple[str, ...]:
        """The files seen so far that change in place, which the folder's own modification time does not show."""

    def claim(self, names: list[str]) -> list[str]:
        """Those of the folder's names, of the ones that no earlier source took, which are this source's."""

    def read(self, names: list[str], final: bool) -> Records:
        """The records that this reader has not yet returned. It never raises on account of a file's content.

        `names` are those that it claimed; in a large folder, less the tensor files that it has returned. `final` says
        that the folder has settled, so nothing should be held back to wait for another file; more may arrive anyway.
        """


class Stream(Protocol):
    """Reads one source's append-only files in one folder, each of which holds many steps.

    The engine stores a stretch's bookmark in one transaction with its findings, and gives it back with the next call,
    also to a new stream after a restart. So a stream's own memory is only a cache.
    """

    @property
    def growing(self) -> tuple[str, ...]:
        """The paths below the folder whose change means that there may be more to read."""

    def claim(self, names: list[str]) -> list[str]:
        """As for a `Reader`."""

    def read(self, names: list[str], bookmark: bytes, limit: int, final: bool) -> Stretch:
        """About `limit` rows from the bookmark on, which is empty at first. It never raises on account of a file."""


class Kept(NamedTuple):
    """The files that a producer wrote beside a row that has its statistics already. Either may be ""."""

    elements: str = ""
    samples: str = ""
    """It says for each place along the tensor's first axis whether a bad element lies there."""


class Operator(NamedTuple):
    """One line of an execution order."""

    name: str
    stream: int | None
    description: str


class Source(Protocol):
    """One producer's files: where they lie, how they are read, what they mean, and which may be copied or deleted."""

    name: str
    """Stored with each of its tensors, so it must never change."""
    expected: str
    """Its layout in a few words, for the message about a folder with nothing to check."""
    layouts: Sequence[Layout]
    shows: Capabilities = Capabilities()
    """For the default graph."""
    passed_over: Sequence[Layout] = ()
    """Folders whose tensors belong to no step, and are left unchecked without a word."""
    subfolders: tuple[str, ...] = ()
    """Folders that belong to the records of the folder that holds them."""
    statistics_files: tuple[str, ...] = ()
    """The files that its rows come from, where they have no tensor file of their own."""

    skimmable: bool = False
    """Whether every row of its streams is a single number, made by `table.of_numbers`."""

    if TYPE_CHECKING:  # a source is hashed as any object is, which a protocol does not say

        def __hash__(self) -> int:
            return id(self)

    def reader(self, folder: str, place: Place, catalog: Catalog) -> Reader | None:
        """For files that each belong to one step. `folder` is an absolute path."""
        return None

    def stream(self, folder: str, place: Place, catalog: Catalog) -> Stream | None:
        """For files that hold many steps, and only grow."""
        return None

    def graphs(self, root: str, calls: Calls) -> ByRank:
        """The graphs of one run's ranks. By default they hold what the reader declares to the catalog."""
        graph = DeclaredGraph(calls, self.name, self.shows)
        return lambda _: graph

    def recognises(self, name: str) -> bool:
        """Whether a file is this source's by its name alone."""
        return name in self.statistics_files

    def read_file(self, folder: str, name: str, catalog: Catalog) -> Records | None:
        """For `dumpwatch stats`: the records of one file, if it is this source's. May raise ConfigError."""
        if not self.recognises(name):
            return None
        if stream := self.stream(folder, Place(), catalog):
            return drain(stream, [name])
        reader = self.reader(folder, Place(), catalog)
        return reader.read([name], final=True) if reader else None

    def kept(self, folder: str, seen: Observation) -> Kept | None:
        """None for a source whose rows name their own files."""
        return None

    def glance(self, folder: str, place: Place, names: list[str]) -> tuple[int, int] | None:
        """The first sequence and about how many records there are, where that is far cheaper than reading them."""
        return None

    def announced(self, root: str, rank: int) -> Iterable[Parts]:
        """Folders in which the producer says that the rank last wrote. This is how a reused folder shows."""
        return ()

    def blind_spot(self, root: str, empty: bool) -> str | None:
        """What the producer's own files show that the run lacks, and what to do. `empty` says that it has no record."""
        return None

    def checkpoints(self, root: str) -> dict[str, int]:
        """Those that the job keeps beside its logs and that no row tells of: by path, the iterations behind each."""
        return {}

    def creation_order(self, file: str) -> int:
        """Orders tensor files whose sequences are equal."""
        return 0

    def ends_step(self, tensor: Tensor) -> bool:
        """Whether the producer writes such a tensor only at the end of a step."""
        return False

    def is_overwritten(self, tensor: Tensor) -> bool:
        """Whether a second record of this tensor in one folder means that its file was written again."""
        return False

    def own_files(self, folder: str, files: set[str], records: Records, catalog: Catalog) -> set[str]:
        """Of an iteration's files, relative to its folder: those that the producer wrote. Only they may be pruned."""
        return set()

    def graph_files(self, root: str, rank: int, folder: str) -> list[str]:
        """The paths that describe the model of the step in `folder`, for a snapshot to copy. They need not exist."""
        return []

    def execution_order(self, root: str, rank: int, graph: int, ran: list[Operator]) -> list[Operator]:
        """A graph's operators in the order that the producer planned, given those that were seen to run."""
        return ran


def drain(stream: Stream, names: list[str], bookmark: bytes = b"") -> Records:
    """All that a stream holds after the bookmark, for those who look at one folder apart from the engine."""
    stretches = [stream.read(names, bookmark, 1 << 16, final=True)]
    while stretches[-1].left:
        stretches.append(stream.read(names, stretches[-1].bookmark, 1 << 16, final=True))
    return combine([stretch.records for stretch in stretches])

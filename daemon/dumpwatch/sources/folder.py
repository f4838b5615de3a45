"""Reads one folder, whichever sources' files it holds."""

import os

from dumpwatch.errors import internal
from dumpwatch.files import Problem
from dumpwatch.sources.records import Records, Stretch, combine, no_records
from dumpwatch.sources.source import Place, Reader, Source, Stream, drain
from dumpwatch.table import Catalog


class FolderReader:
    """Offers the folder's listing to each source in turn, and notes in the catalog whose each new tensor is."""

    def __init__(self, folder: str, place: Place, catalog: Catalog) -> None:
        self.left: list[str] = []
        """The names of the latest listing that are no source's."""
        self._catalog = catalog
        self._failed: dict[str, Problem] = {}
        self._sources = {source.name: source for source in place.sources}
        self._readers: dict[str, Reader] = {}
        self._streams: dict[str, Stream] = {}
        for name, source in self._sources.items():
            if stream := source.stream(folder, place, catalog):
                self._streams[name] = stream
            elif reader := source.reader(folder, place, catalog):
                self._readers[name] = reader
        self._claimed: dict[str, list[str]] = {}
        """By each source that has ever had a file here, since it must hear of it when its last one vanishes."""

    @property
    def growing(self) -> tuple[str, ...]:
        return tuple(name for source in self._claimed for name in self._of(source).growing)

    @property
    def streams(self) -> list[str]:
        """The names of the sources that have a stream here."""
        return [source for source in self._streams if source in self._claimed]

    def read_files(self, names: list[str], final: bool) -> Records:
        """Take in a listing, and give the new records of all sources but the streams."""
        self._claim(names)
        return combine([self._read(source, final) for source in self._claimed if source in self._readers])

    def is_skimmable(self, source: str) -> bool:
        return self._sources[source].skimmable

    def read_stream(self, source: str, bookmark: bytes, limit: int, final: bool) -> Stretch:
        """From the files of the latest listing."""
        self._catalog.expect(source)
        return self._streams[source].read(self._claimed[source], bookmark, limit, final)

    def read(self, names: list[str], final: bool) -> Records:
        return combine([records for _, records in self.read_each(names, final)])

    def read_each(
        self, names: list[str], final: bool, bookmarks: dict[str, bytes] | None = None
    ) -> list[tuple[Source, Records]]:
        """Each source's new records, and the whole of each stream, or what follows its bookmark."""
        self._claim(names)
        marks = bookmarks or {}
        return [(self._sources[source], self._read(source, final, marks.get(source, b""))) for source in self._claimed]

    def _of(self, source: str) -> Reader | Stream:
        return self._readers.get(source) or self._streams[source]

    def _claim(self, names: list[str]) -> None:
        for source in (*self._streams, *self._readers):
            own = self._of(source).claim(names)
            lies_below = source in self._streams and not set(self._streams[source].growing).isdisjoint(names)
            if own or source in self._claimed or lies_below:
                self._claimed[source] = own
            if own:
                taken = set(own) if len(own) < len(names) else None
                names = [name for name in names if name not in taken] if taken else []
        self.left = names

    def _read(self, source: str, final: bool, bookmark: bytes = b"") -> Records:
        self._catalog.expect(source)
        names = self._claimed[source]
        if source in self._streams:
            return drain(self._streams[source], names, bookmark)
        if source not in self._failed:
            try:
                records = self._readers[source].read(names, final)
            except MemoryError:
                raise
            except Exception as error:  # the run's other folders can still be checked, but not by this reader
                self._failed[source] = Problem("unreadable", f"reading it met {internal(error)}; please report this")
            else:
                self.left = [*self.left, *records.left]
                return records
        return no_records({os.curdir: self._failed[source]})

"""Reads one folder, whichever sources' files it holds."""

from dumpwatch.sources.records import Records, Stretch, combine
from dumpwatch.sources.source import Place, Reader, Source, Stream, drain
from dumpwatch.table import Catalog


class FolderReader:
    """Offers the folder's listing to each source in turn, and notes in the catalog whose each new tensor is."""

    def __init__(self, folder: str, place: Place, catalog: Catalog) -> None:
        self._catalog = catalog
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

    def read_stream(self, source: str, bookmark: bytes, limit: int, final: bool) -> Stretch:
        """From the files of the latest listing."""
        self._catalog.expect(source)
        return self._streams[source].read(self._claimed[source], bookmark, limit, final)

    def read(self, names: list[str], final: bool) -> Records:
        return combine([records for _, records in self.read_each(names, final)])

    def read_each(self, names: list[str], final: bool) -> list[tuple[Source, Records]]:
        """Each source's new records, and the whole of each stream."""
        self._claim(names)
        return [(self._sources[source], self._read(source, final)) for source in self._claimed]

    def _of(self, source: str) -> Reader | Stream:
        return self._readers.get(source) or self._streams[source]

    def _claim(self, names: list[str]) -> None:
        for source in self._sources:
            own = self._of(source).claim(names)
            if own or source in self._claimed:
                self._claimed[source] = own
            if own:
                taken = set(own) if len(own) < len(names) else None
                names = [name for name in names if name not in taken] if taken else []

    def _read(self, source: str, final: bool) -> Records:
        self._catalog.expect(source)
        names = self._claimed[source]
        return (
            drain(self._streams[source], names) if source in self._streams else self._readers[source].read(names, final)
        )

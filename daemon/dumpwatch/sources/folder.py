"""Reads one folder, whichever sources' files it holds."""

from dumpwatch.sources.records import Records, combine
from dumpwatch.sources.source import Place, Source
from dumpwatch.table import Catalog


class FolderReader:
    """Offers the folder's listing to each source in turn, and notes in the catalog whose each new tensor is."""

    def __init__(self, folder: str, place: Place, catalog: Catalog) -> None:
        self._catalog = catalog
        self._readers = [(source, source.reader(folder, place, catalog)) for source in place.sources]
        self._active: set[str] = set()
        """The sources that have had a file here. They must hear of it when their last one vanishes."""

    @property
    def growing(self) -> tuple[str, ...]:
        return tuple(name for source, reader in self._readers if source.name in self._active for name in reader.growing)

    def read(self, names: list[str], final: bool) -> Records:
        return combine([records for _, records in self.read_each(names, final)])

    def read_each(self, names: list[str], final: bool) -> list[tuple[Source, Records]]:
        found = []
        for source, reader in self._readers:
            if own := reader.claim(names):
                self._active.add(source.name)
                taken = set(own) if len(own) < len(names) else None
                names = [name for name in names if name not in taken] if taken else []
            if source.name in self._active:
                self._catalog.expect(source.name)
                found.append((source, reader.read(own, final)))
        return found

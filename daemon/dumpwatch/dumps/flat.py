"""Folders with no timestamps."""

from dumpwatch import table
from dumpwatch.dumps.records import Place, Records, identify
from dumpwatch.table import Catalog


class FlatReader:
    def __init__(self, folder: str, place: Place, catalog: Catalog) -> None:
        self.growing: tuple[str, ...] = ()

    def read(self, names: list[str], final: bool) -> Records:
        return Records(table.blank(0), [], identify(table.blank(0)))

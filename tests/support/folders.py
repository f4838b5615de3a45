"""Drives the reader of one folder of a dump."""

import os

from dumpwatch import table
from dumpwatch.sources import layouts
from dumpwatch.sources.folder import FolderReader


class Folder:
    def __init__(self, root, below="rank_0/Net/0/0", catalog=None):
        self.root, self.below = root, below
        self.path = root / below
        self.path.mkdir(parents=True, exist_ok=True)
        self.catalog = catalog or table.Catalog()
        place = layouts.locate(tuple(filter(None, below.split("/"))))
        self.reader = FolderReader(str(self.path), place, self.catalog)

    def anew(self):
        """As after a restart of the daemon."""
        return Folder(self.root, self.below, self.catalog)

    def write(self, name, content, mode="wb"):
        (self.path / name).parent.mkdir(exist_ok=True)
        with open(self.path / name, mode) as file:
            file.write(content.encode() if isinstance(content, str) else content)

    def read(self, final=False):
        records = self.reader.read(os.listdir(self.path), final)
        assert len(records.rows) == len(records.files) == len(set(records.identities.tolist()))
        return records

    def ordered(self, records):
        return table.pick(records.rows, records.rows["sequence"].argsort(kind="stable"))

    def tensors(self, records):
        return [self.catalog.tensors[index] for index in self.ordered(records)["tensor"]]

    def nodes(self, records):
        return [tensor.node for tensor in self.tensors(records)]

    def statistics(self, records):
        return [table.statistics(row, self.catalog.layouts[row["layout"]]) for row in self.ordered(records)]


def kinds(records):
    return {name: problem.kind for name, problem in records.problems.items()}

"""Finds the elements of a tensor file of any format."""

from dumpwatch.stats.elements import Elements
from dumpwatch.tensorfiles import npy, raw

SUFFIXES = (".npy", ".pt")


def locate(path: str, part: int = 0) -> Elements:
    """Raises IncompleteError, UnreadableError or OSError."""
    if path.endswith(".npy"):
        return npy.locate(path)
    if path.endswith(raw.SUFFIXES):
        return raw.locate(path)
    # Imported late: most dumps need neither, and protobuf is slow to load.
    if path.lower().endswith((".pt", ".pth")):
        from dumpwatch.tensorfiles import pt

        return pt.locate(path)
    from dumpwatch.tensorfiles import ascend

    return ascend.locate(path, part)

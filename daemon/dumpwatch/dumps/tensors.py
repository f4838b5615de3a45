"""Finds the elements of a tensor file of any format."""

from dumpwatch.dumps import npy
from dumpwatch.stats.elements import Elements


def locate(path: str, part: int = 0) -> Elements:
    """Raises IncompleteError, UnreadableError or OSError."""
    if path.endswith(".npy"):
        return npy.locate(path)
    # Imported late: most dumps need neither, and protobuf is slow to load.
    if path.endswith(".pt"):
        from dumpwatch.dumps import pt

        return pt.locate(path)
    from dumpwatch.dumps import ascend

    return ascend.locate(path, part)

"""Real dumps with known answers. `tests/samples/README.md` describes them."""

import fcntl
import tarfile

from tests.support.kit import ROOT

OWN = ROOT / "tests" / "samples"
OUTSIDE = ROOT.parent / "shared" / "samples"


def unpack(archive, parent):
    """The folder below `parent` that holds the archive's files. Of several processes, only the first unpacks."""
    folder = parent / archive.name.partition(".")[0]
    parent.mkdir(exist_ok=True)
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tarfile.open(archive) as tar:
                tar.extractall(folder.with_suffix(".part"), filter="data")
            folder.with_suffix(".part").rename(folder)
    return folder

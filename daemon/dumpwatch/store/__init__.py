"""The state database: what was checked, what was found, and the history of every tensor."""

from dumpwatch.store.database import Database, StateLostError
from dumpwatch.store.run import RunStore

__all__ = ["Database", "RunStore", "StateLostError"]

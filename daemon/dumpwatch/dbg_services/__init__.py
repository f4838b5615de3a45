"""A replacement for `mindspore.offline_debug.dbg_services`. See docs/from-mindspore.md."""

from dumpwatch.dbg_services.services import DbgServices, get_version
from dumpwatch.dbg_services.values import (
    Parameter,
    TensorBaseData,
    TensorData,
    TensorInfo,
    TensorStatData,
    WatchpointHit,
)

__all__ = [
    "DbgServices",
    "Parameter",
    "TensorBaseData",
    "TensorData",
    "TensorInfo",
    "TensorStatData",
    "WatchpointHit",
    "get_version",
]

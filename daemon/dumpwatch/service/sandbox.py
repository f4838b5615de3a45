"""Says at the start what an action or pruning will be unable to do, so that nobody finds out during a fault."""

import logging
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from dumpwatch.config import Action, Config
from dumpwatch.errors import printable

log = logging.getLogger(__name__)

SHOWN = 8
_REMEDY = "under systemd, add it to ReadWritePaths= with `systemctl edit`"


def announce(config: Config, state: Path) -> None:
    for run in config.runs:
        if run.prune and not run.prune.dry_run and _is_read_only(run.path):
            log.warning("%s is read-only for dumpwatch, so it cannot be pruned; %s", printable(run.path), _REMEDY)
    if not (action := config.action):
        return
    if not shutil.which(action.command[0]):
        log.warning("the action %s is not a program that this user can run; mend action.command", action.command[0])
    if forbidden := list(_forbidden(action, [run.path for run in config.runs])):
        own = os.environ.get("RUNTIME_DIRECTORY") or str(state)
        cannot = "; or ".join(forbidden)
        log.warning(
            "the action shares dumpwatch's sandbox, so it cannot %s. It can write in %s", cannot, printable(own)
        )


def _forbidden(action: Action, dumps: list[str]) -> Iterator[str]:
    # An argument may hold a secret, so only the folder that it names is shown.
    named = [_existing(word) for word in action.command[1:] if os.path.isabs(word) and "\0" not in word]
    places = dict.fromkeys([*named, *dumps[:SHOWN], os.path.expanduser("~"), "/tmp"])
    if closed := [printable(place) for place in places if _is_read_only(place)]:
        yield f"write in {', '.join(closed)} (read-only; under systemd, see ReadWritePaths=)"
    if b"NoNewPrivs:\t1" in Path("/proc/self/status").read_bytes():
        yield "gain privileges, as sudo does (NoNewPrivileges=)"
    try:
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).close()
    except OSError:
        yield "open a netlink socket, as ip and ss do (RestrictAddressFamilies=)"
    if _is_read_only("/dev"):  # so systemd mounts the one that it has emptied
        yield "use a device, as nvidia-smi and npu-smi do (PrivateDevices=)"


def _existing(path: str) -> str:
    """The nearest folder at or above a path or a glob."""
    return next(str(folder) for folder in (Path(path), *Path(path).parents) if os.path.isdir(folder))


def _is_read_only(path: str) -> bool:
    try:
        return bool(os.statvfs(_existing(os.path.abspath(path))).f_flag & os.ST_RDONLY)
    except OSError:
        return False

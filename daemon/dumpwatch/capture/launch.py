"""Finds this process's folder in a capture: `launch_N_JOB/rank_R`. The ranks agree on it without talking."""

from __future__ import annotations

import contextlib
import os
import re
import time
import zlib

from .format import LAUNCH_DIGITS

LAUNCH = re.compile(r"launch_([0-9]{1,9})_([0-9a-f]{8})")
PRIVATE = 0o700

_JOB_VARIABLES: tuple[str, ...] = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
)
_JOB_VARIABLES += ("MS_SCHED_HOST", "MS_SCHED_PORT")


def job_mark(ranks: int) -> str:
    """What all the ranks of one start have in common, on whichever host, and another job is unlikely to have."""
    facts = [str(ranks), *(os.environ.get(name, "") for name in _JOB_VARIABLES if ranks > 1)]
    return f"{zlib.crc32(os.fsencode(' '.join(facts))):08x}"


def claim(root: str, rank: int, mark: str) -> tuple[str, bytes]:
    """Make the rank's folder, and give it with the launch's identity.

    The rank joins the latest launch, if that is its job's and has not had this rank.
    """
    os.makedirs(root, PRIVATE, exist_ok=True)
    launches = [(int(match[1]), match[2]) for name in os.listdir(root) if (match := LAUNCH.fullmatch(name))]
    number = max((number for number, _ in launches), default=-1)
    number += (number, mark) not in launches
    while True:
        launch = os.path.join(root, f"launch_{number}_{mark}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(launch, PRIVATE)
        try:
            os.mkdir(folder := os.path.join(launch, f"rank_{rank}"), PRIVATE)
        except FileExistsError:
            number += 1
        else:
            return folder, _identity(os.path.join(launch, "identity"))


def create(path: str) -> int:
    """A new file that only its owner can read."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)


def _identity(path: str) -> bytes:
    """It tells a launch from one of the same name in a folder that was deleted. The first rank draws it."""
    own = os.urandom(LAUNCH_DIGITS // 2).hex().encode()
    with contextlib.suppress(FileExistsError), open(create(path), "wb") as file:
        file.write(own)
    for _ in range(100):
        with open(path, "rb") as reader:
            if re.fullmatch(b"[0-9a-f]{%d}" % LAUNCH_DIGITS, shared := reader.read(LAUNCH_DIGITS)):
                return shared
        time.sleep(0.02)
    return own

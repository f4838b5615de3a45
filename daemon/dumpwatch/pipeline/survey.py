"""One look at the pipeline files in or below a folder."""

import contextlib
import os
import time
from collections import defaultdict

from msgspec import Struct

from dumpwatch.errors import ConfigError, UnreadableError, printable
from dumpwatch.files import read_bytes
from dumpwatch.model import Unreadable
from dumpwatch.pipeline import counters, documents, profiling
from dumpwatch.pipeline.documents import FILE_NAME
from dumpwatch.pipeline.history import LIVE_SECONDS, History
from dumpwatch.pipeline.sampler import age_seconds
from dumpwatch.pipeline.status import RankPipeline

MAX_DEPTH = 3
MAX_FOLDERS = 10_000
LOOKS = 4
LOOK_SECONDS = 0.5


class Survey(Struct, frozen=True):
    ranks: list[RankPipeline]
    unreadable: list[Unreadable]


def survey(path: str) -> Survey:
    """The pipelines at `path`, a folder or one file. Those of a running job are followed for two seconds."""
    if not os.path.exists(path):
        raise ConfigError(f"{path} does not exist; give the folder that holds the pipeline's files")
    root, name = (path, "") if os.path.isdir(path) else os.path.split(path)
    files = [name] if FILE_NAME.fullmatch(name) else [] if name else _find(root)
    if not files:
        raise ConfigError(
            f"found no pipeline_profiling_N.json or pipeline_counters_N.json at {path}; "
            "profile the job, or add the probe to it (see `dumpwatch probe`)"
        )
    found: dict[tuple[str, int], list[RankPipeline]] = defaultdict(list)
    histories, problems = {}, {}
    for file in files:
        match = FILE_NAME.fullmatch(os.path.basename(file))
        assert match
        if match[1] == "counters":
            histories[file] = History(int(match[2]), printable(file), LOOKS + 1)
            continue
        try:
            found[os.path.dirname(file), int(match[2])].append(profiling.describe(root, file, int(match[2])))
        except (OSError, UnreadableError) as error:
            problems[file] = documents.reason(error)
    problems |= _follow(root, histories)
    for file, history in histories.items():
        if status := history.status(time.monotonic()):
            found[os.path.dirname(file), history.rank].append(status)
    # Of a rank's two files, the one with a verdict; then the one that is live; then the one with more samples.
    best = [
        max(found[key], key=lambda rank: (rank.verdict != "unknown", rank.live, rank.samples))
        for key in sorted(found)
        if found[key]
    ]
    return Survey(best, [Unreadable(printable(file), cause) for file, cause in sorted(problems.items())])


def _follow(root: str, histories: dict[str, History]) -> dict[str, str]:
    """Feed the histories, and return the problems of the files that gave no sample."""
    problems = {}
    for look in range(LOOKS + 1):
        for file, history in histories.items():
            location = os.path.join(root, file)
            try:
                content = read_bytes(location, counters.MAX_BYTES)
                history.add(counters.parse(content), time.monotonic() - age_seconds(location, LIVE_SECONDS))
            except (OSError, UnreadableError) as error:
                problems[file] = documents.reason(error)
        if look == LOOKS or not any((status := h.status(time.monotonic())) and status.live for h in histories.values()):
            break
        time.sleep(LOOK_SECONDS)
    return {file: cause for file, cause in problems.items() if not histories[file].ring}


def _find(root: str) -> list[str]:
    """The folder's own files, or else those of the folders below it, where profilers put them."""
    files, level = [], [""]
    for _ in range(MAX_DEPTH + 1):
        below = []
        for folder in level[:MAX_FOLDERS]:
            try:
                with os.scandir(os.path.join(root, folder)) as entries:
                    for entry in entries:
                        if FILE_NAME.fullmatch(entry.name):
                            files.append(os.path.join(folder, entry.name))
                        with contextlib.suppress(OSError):
                            if entry.is_dir():
                                below.append(os.path.join(folder, entry.name))
            except OSError as error:
                if not folder:
                    raise ConfigError(f"cannot list {root}: {documents.reason(error)}") from error
        if files and level == [""]:
            break
        level = sorted(below)
    return files

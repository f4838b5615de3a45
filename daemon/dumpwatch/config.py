"""The configuration file. Each package defines its own table; this module puts them together."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from dumpwatch import incidents, watchpoints
from dumpwatch.errors import ConfigError, UnreadableError, printable
from dumpwatch.files import text
from dumpwatch.incidents import detectors
from dumpwatch.pipeline import Settings as PipelineSettings
from dumpwatch.settings import Numbers, Section, convert, numbers, size_bytes
from dumpwatch.tags import Tags

MAX_FILE_BYTES = 4 << 20

Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0)]
Text = Annotated[str, Meta(min_length=1, pattern="^[^\0]*$")]
Size = Annotated[int, Meta(ge=0)] | str


class Prune(Section, frozen=True, kw_only=True):
    keep_last: Annotated[int, Meta(ge=1)] = 20
    keep_around_incident: Count = 5
    max_bytes: Size | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        size_bytes(self.max_bytes or 0)


class Run(Section, frozen=True, kw_only=True):
    path: Text
    name: str = ""
    ranks: Numbers | None = None
    expected_ranks: Numbers | None = None
    stall_after_seconds: Seconds | None = None
    prune: Prune | None = None

    def __post_init__(self) -> None:
        for spec in (self.ranks, self.expected_ranks):
            if spec is not None:
                numbers(spec)

    @property
    def is_glob(self) -> bool:
        return any(sign in self.path for sign in "*?[") and not os.path.isdir(self.path)

    @property
    def own_ranks(self) -> frozenset[int] | None:
        return None if self.ranks is None else numbers(self.ranks)

    @property
    def awaited_ranks(self) -> frozenset[int]:
        """The expected ranks that are this daemon's to watch. A plain number is a count, as in a world size."""
        spec = self.expected_ranks
        expected = frozenset(range(spec)) if isinstance(spec, int) else numbers(spec) if spec else frozenset()
        return expected & (self.own_ranks or expected)


class History(Section, frozen=True, kw_only=True):
    max_bytes: Size = "256 MiB"
    keep_last: Count = 100
    keep_around_incident: Count = 5

    def __post_init__(self) -> None:
        size_bytes(self.max_bytes)


class Rdr(Section, frozen=True, kw_only=True):
    """What is left out comes from `MS_RDR_ENABLE`, `MS_RDR_MODE` and `MS_RDR_PATH`."""

    enable: bool | None = None
    mode: Literal[1, 2] | None = None
    path: Text | None = None
    max_bytes: Size = "2 GiB"
    tensor_bytes: Size = "256 MiB"
    iterations: Annotated[int, Meta(ge=1)] = 8
    min_interval_seconds: Annotated[float, Meta(ge=0)] = 60

    def __post_init__(self) -> None:
        size_bytes(self.max_bytes)
        size_bytes(self.tensor_bytes)


class Action(Section, frozen=True, kw_only=True):
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    timeout_seconds: Seconds = 30


class _File(Section, frozen=True, kw_only=True):
    workers: Annotated[int, Meta(ge=1, le=256)] = 2
    settle_seconds: Seconds = 5
    run: tuple[Run, ...] = ()
    watchpoint: tuple[dict[str, Any], ...] = ()
    ignore: tuple[incidents.Ignore, ...] = ()
    detectors: dict[str, Any] = field(default_factory=dict)
    tags: Tags = field(default_factory=Tags)
    pipeline: PipelineSettings = field(default_factory=PipelineSettings)
    history: History = History()
    rdr: Rdr = Rdr()
    action: Action | None = None


class Config(Struct, frozen=True, kw_only=True):
    workers: int
    settle_seconds: float
    runs: tuple[Run, ...]
    watchpoints: tuple[watchpoints.Watchpoint, ...]
    ignores: tuple[incidents.Ignore, ...]
    detectors: incidents.Settings
    tags: Tags
    pipeline: PipelineSettings
    history: History
    rdr: Rdr
    action: Action | None


def load(file: str | os.PathLike[str] | None = None, folders: Sequence[str] = ()) -> Config:
    """The configuration in `file`, with a run added for each of `folders`. Raises ConfigError."""
    if file is None:
        return parse({}, Path(), folders)
    try:
        with open(file, "rb") as stream:  # it may be a pipe, as from the shell's `<(...)`
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ConfigError(f"larger than {MAX_FILE_BYTES >> 20} MiB, so this is hardly a configuration file")
        return parse(tomllib.loads(text(content)), Path(file).absolute().parent, folders)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}; `dumpwatch config example` prints one to start from") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{file}: not valid TOML: {error}") from error
    except (ConfigError, UnreadableError) as error:
        raise ConfigError(f"{file}: {error}") from error


def parse(raw: dict[str, Any], base: Path, folders: Sequence[str] = ()) -> Config:
    """Relative paths in `raw` start from `base`."""
    file = convert(raw, _File)
    runs = [named(replace(run, path=_absolute(base, run.path))) for run in file.run]
    for folder in map(os.path.abspath, folders):
        if all(run.path != folder for run in runs):
            runs.append(named(Run(path=folder)))
    owners: dict[str, Run] = {}
    for run in runs:
        if run.name and (other := owners.setdefault(run.name, run)) is not run:
            raise ConfigError(
                f"two runs are named {run.name!r}: {other.path} and {run.path}; give each a `name` in a [[run]] table"
            )
    return Config(
        workers=file.workers,
        settle_seconds=file.settle_seconds,
        runs=tuple(runs),
        watchpoints=watchpoints.parse(list(file.watchpoint)),
        ignores=file.ignore,
        detectors=detectors.parse(file.detectors),
        tags=file.tags,
        pipeline=file.pipeline,
        history=file.history,
        rdr=replace(file.rdr, path=_absolute(base, file.rdr.path)) if file.rdr.path else file.rdr,
        action=file.action,
    )


def named(run: Run) -> Run:
    """A run with no name takes its folder's. The runs of a glob are named when they appear."""
    return run if run.name or run.is_glob else replace(run, name=printable(os.path.basename(run.path)) or "root")


def _absolute(base: Path, path: str) -> str:
    return os.path.abspath(base / os.path.expanduser(path))

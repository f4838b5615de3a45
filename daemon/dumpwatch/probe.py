"""dumpwatch's probe: counts rows and times inside a training process. Python 3.9+, standard library only.

    from dumpwatch import probe        # or `dumpwatch probe > probe.py`, then `import probe`

    dataset = probe.watch(dataset, "/data/dumps/run")    # a MindSpore dataset, after its last stage
    loader = probe.watch(loader, "/data/dumps/run")      # any iterable, such as a PyTorch DataLoader

A thread replaces `pipeline_counters_{rank}.json` in that folder twice a second. The job's own threads only add to
numbers: they take no lock and touch no file, so a full or hung disk cannot hold them up.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import json
import logging
import mmap
import multiprocessing.util
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

__all__ = ["finish", "pause", "watch"]

T = TypeVar("T")

BEAT_SECONDS = 0.5
EXIT_SECONDS = 2.0
MAX_STAGES = 1000
ACTIVE_BYTES = 256 * 1024
"""A process that reads or writes this much between two beats is at work."""
RANK_VARIABLES = ("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
SIZE_VARIABLES = ("WORLD_SIZE", "RANK_SIZE", "MS_WORKER_NUM", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")
PAUSING_FUNCTION = re.compile(r"(^|_)(save|eval|evaluate|evaluation|validate|validation)(_|$)|^compile$")

_THREAD = "dumpwatch-probe"
_clock = time.monotonic
_log = logging.getLogger("dumpwatch.probe")
_jobs: dict[tuple[int, str, int], _Job] = {}
_pauses: list[None] = []
_fetching = threading.local()


def watch(data: T, folder: str | os.PathLike[str], name: str | None = None, *, rank: int | None = None) -> T:
    """Instrument a MindSpore dataset, or wrap any iterable, and return what to iterate over in its place.

    Watched iterables that read from one another become the stages of one pipeline, each under its `name`. `rank`
    defaults to what the launcher says. If anything is wrong, this logs a warning and returns `data` as it is.
    """
    try:
        key = (os.getpid(), os.path.abspath(os.fsdecode(folder)), own_rank() if rank is None else int(rank))
        job = _jobs.setdefault(key, _Job(*key))
        caller = sys._getframe(1)
        # A line that runs in every epoch keeps its stages.
        site = (caller.f_code.co_filename, caller.f_lineno, name)
        kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__}
        if ("mindspore", "Dataset") in kinds:
            _instrument(data, job, site)
            return data
        if not hasattr(data, "__iter__") and not hasattr(data, "__getitem__"):
            raise TypeError("it is not iterable")
        if ("torch", "DataLoader") in kinds:
            stage = job.stage(site, "DataLoader", name or type(cast(Any, data).dataset).__name__)
            stage.workers = int(cast(Any, data).num_workers)
            stage.dataset = cast(Any, data).dataset
        else:
            stage = job.stage(site, name or type(data).__name__, "")
        stage.plain = True
        if "torch.utils.data.dataloader" in sys.modules:
            _time_loaders(sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter)
        return cast(T, _wrap(data, stage))
    except Exception as error:
        _log.warning("dumpwatch's probe does not watch this %s: %s", type(data).__name__, error)
        return data


@contextlib.contextmanager
def pause() -> Iterator[None]:
    """Declare that the job takes no batch for a good reason, however long that lasts."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def finish() -> None:
    """Mark the job as finished. A normal exit does so; call this if the process lives on, or leaves by `os._exit`."""
    for job in list(_jobs.values()):
        job.end(None)


def at_exit() -> None:
    """What a normal exit does: mark the job as finished, or as failed if an exception is on its way."""
    for job in list(_jobs.values()):
        job._exit()


def stepped() -> None:
    """For the capture. A job that trains on without taking batches, as on data that it has loaded once, is not hung."""
    for job in list(_jobs.values()):
        job.steps_without_rows += 1


def watch_dataset(dataset: Any, folder: str) -> None:
    """For the capture, which instruments every MindSpore dataset, unless the job has a probe of its own."""
    key = (os.getpid(), folder, own_rank())
    if hasattr(dataset, "_dumpwatch_stage") or any(not job.is_private for job in _jobs.values() if job.pid == key[0]):
        return
    job = _jobs.setdefault(key, _Job(*key))
    job.is_private = True
    with contextlib.suppress(ValueError):
        _instrument(dataset, job, _outline(dataset))


def _outline(node: Any) -> object:
    """A pipeline that is built anew for every epoch keeps its stages."""
    return type(node).__name__, getattr(node, "source_len", None), *map(_outline, node.children)


def stage_of_loader(loader: Any, folder: str) -> _Stage | None:
    """For the capture, which times every DataLoader. None if the job has a probe of its own, or too many stages."""
    key = (os.getpid(), folder, own_rank())
    own_probe = hasattr(sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter, "_dumpwatch")
    if own_probe or (key not in _jobs and any(thread.name == _THREAD for thread in threading.enumerate())):
        return None
    job, name = _jobs.setdefault(key, _Job(*key)), type(loader.dataset).__name__
    job.is_private = True
    with contextlib.suppress(ValueError):
        stage = job.stage((name, type(loader.sampler).__name__, loader.batch_size), "DataLoader", name)
        stage.workers, stage.plain = int(loader.num_workers), True
        return stage
    return None


def process_start(pid: int) -> str:
    """When a living process began, in ticks since boot, which tells it from a later one with the same id."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].decode().split()
        return "" if fields[0] in "ZX" else fields[19]
    except (OSError, IndexError):
        return ""


def own_rank() -> int:
    with contextlib.suppress(Exception):
        if sys.modules["torch.distributed"].is_initialized():
            return int(sys.modules["torch.distributed"].get_rank())
    return next((int(os.environ[name]) for name in RANK_VARIABLES if os.environ.get(name, "").strip().isdecimal()), 0)


def rank_count() -> int:
    return next((int(os.environ[name]) for name in SIZE_VARIABLES if os.environ.get(name, "").strip().isdecimal()), 1)


def _text(value: object) -> str:
    return str(value)[:200].encode(errors="replace").decode()


class _Shared:
    """MindSpore copies a dataset for each iterator. The copies count together; another process counts nothing."""

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __reduce__(self) -> Any:
        return type(None), ()


# The stages of a pipeline, and the time around them


class _Stage(_Shared):
    def __init__(self, job: _Job, op_id: int, op_type: str, name: str) -> None:
        self.job = job
        self.op_id = op_id
        self.op_type = _text(op_type)
        self.name = _text(name)
        self.workers = 1
        self.parent: _Stage | None = None
        self.plain = False
        """It runs inside `next`, so that its time can be taken there."""
        self.dataset: object = None
        """Of a DataLoader. A loader that a library builds in its place is known by this."""
        self.fetched = 0
        self.times: tuple[str | None, float, float, float] = (None, 0.0, 0.0, 0.0)
        """State, since when, seconds waited, seconds worked. One value, so that the thread never sees half a change."""
        self.start_up = 0.0
        self.map: _Map | None = None
        self.function: _Function | None = None
        self.rows_per_row: int | None = None
        """How many rows of each input make one of its own, if that is fixed."""

    def fetch(self, call: Callable[[Any], T], argument: Any, rows: int = 1) -> T:
        """`call(argument)`, timed as a wait for this stage."""
        outer = getattr(_fetching, "stage", None)
        if outer is self:
            return call(argument)
        if self.parent is None and outer is not None and self not in outer.lineage():
            self.parent = outer
        if self.job.thread is None:
            self.job.start()
        if outer is None:
            self.job.loop_thread = threading.get_ident()
        _fetching.stage = self
        self.enter("waiting" if self.fetched else "starting")
        state = "idle"
        try:
            result = call(argument)
            self.fetched += rows
            state = "working" if self.fetched else "starting"
            return result
        finally:
            _fetching.stage = outer
            self.enter(state)

    def enter(self, state: str) -> None:
        now = _clock()
        if self.times[0] == "starting":
            self.start_up += now - self.times[1]
        self.times = (state, now, *self.seconds(now))

    def seconds(self, now: float) -> tuple[float, float]:
        state, since, waited, worked = self.times
        if state == "waiting":
            return waited + max(0.0, now - since), worked
        if state == "working":
            return waited, worked + max(0.0, now - since)
        return waited, worked

    def inside(self, now: float) -> float:
        return self.seconds(now)[0] + self.start_up + (now - self.times[1] if self.times[0] == "starting" else 0.0)

    def lineage(self) -> list[_Stage]:
        return [self, *self.parent.lineage()] if self.parent else [self]


class _Watched:
    """Stands in for an iterable. Everything but iteration goes to the original."""

    _dumpwatch: tuple[Any, _Stage]

    def __init__(self, data: Any, stage: _Stage) -> None:
        object.__setattr__(self, "_dumpwatch", (data, stage))

    def __iter__(self) -> Any:
        data, stage = self._dumpwatch
        # A DataLoader starts its workers here.
        iterator = stage.fetch(iter, data, rows=0)
        return self if iterator is data else _wrap(iterator, stage, passing=True)

    def _next(self) -> Any:
        data, stage = self._dumpwatch
        return stage.fetch(next, data)

    def _leave(self) -> None:
        stage = self._dumpwatch[1]
        if stage.times[0] in ("working", "starting"):
            stage.enter("idle")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._dumpwatch[0].__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dumpwatch[0], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._dumpwatch[0], name, value)

    def __bool__(self) -> bool:
        return bool(self._dumpwatch[0])

    def __repr__(self) -> str:
        return repr(self._dumpwatch[0])

    def __reduce_ex__(self, protocol: object) -> Any:
        # A pickle must load where there is no probe.
        return next, (iter([self._dumpwatch[0]]),)


_FORWARDED = ("__len__", "__getitem__", "__setitem__", "__contains__", "__reversed__", "__enter__", "__exit__")


@functools.cache
def _watched_class(methods: tuple[str, ...], passing: bool) -> type[_Watched]:
    """Python looks up special methods on the class, and callers test for them: it must have the original's only."""

    def forward(method: str) -> Callable[..., Any]:
        def call(self: _Watched, *arguments: object) -> Any:
            result = getattr(self._dumpwatch[0], method)(*arguments)
            return self if method == "__enter__" and result is self._dumpwatch[0] else result

        return call

    members = {method: _Watched._next if method == "__next__" else forward(method) for method in methods}
    return type("Watched", (_Watched,), {**members, "__del__": _Watched._leave} if passing else members)


def _wrap(data: Any, stage: _Stage, passing: bool = False) -> _Watched:
    """`passing` says that it serves one loop, so that its end, as after `break`, is the end of the epoch."""
    methods = tuple(method for method in ("__next__", *_FORWARDED) if hasattr(type(data), method))
    return _watched_class(methods, passing)(data, stage)


# PyTorch


def _time_loaders(iterator: Any) -> None:
    """Accelerate builds new loaders out of the one that it is given, and a loader never iterates over a dataset that
    it can index. Both pass by the stand-in, so the batches are also timed on the class of all loaders' iterators.
    """
    if hasattr(iterator, "_dumpwatch"):
        return
    original = iterator.__next__

    @functools.wraps(original)
    def timed_next(self: Any) -> Any:
        if "_dumpwatch" not in vars(self):
            self._dumpwatch = _stage_of_batches(self)
        return original(self) if self._dumpwatch is None else self._dumpwatch.fetch(original, self)

    iterator.__next__, iterator._dumpwatch = timed_next, None


def _stage_of_batches(batches: Any) -> _Stage | None:
    dataset, outer = getattr(batches, "_dataset", None), getattr(_fetching, "stage", None)
    datasets = [dataset, getattr(dataset, "dataset", dataset)]  # Accelerate wraps one that is iterated over
    if issubclass(type(dataset), _Watched) and not isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset):
        return cast(_Watched, dataset)._dumpwatch[1]
    stages = [stage for job in list(_jobs.values()) for stage in list(job.stages.values()) if stage.dataset is not None]
    fitting = [stage for stage in stages if any(stage.dataset is each for each in datasets)]
    return None if outer in fitting else next(iter(fitting), None)


# MindSpore

_OP_TYPES = {
    "NumpySlices": "Generator",
    "Padded": "Generator",
    "TFRecord": "TFReader",
    "Mind": "MindRecord",
    "Transfer": "DataQueue",
}
_KEEP_ROWS = ("MapOp", "ShuffleOp", "ProjectOp", "RenameOp", "RepeatOp", "ZipOp", "TakeOp", "DataQueueOp")


class _Map(_Shared):
    """Follows the rows inside a `map`, by callbacks as every `step`-th row goes in and comes out.

    MindSpore shows no queue depths, but the rows inside tell them. Its workers have queues before and after them, each
    with room for `capacity` rows in all. A starved map holds next to nothing, a slow one has filled the first, and
    one that waits for the next stage has filled both.
    """

    def __init__(self, job: _Job, workers: int, prefetch: int, batched: int) -> None:
        self.job = job
        self.workers = workers
        self.capacity = workers * (prefetch if workers <= 4 else max(1, prefetch * 4 // workers))
        # No more than a queue's length, or a full queue could hide between two callbacks.
        self.step = max(1, min(max(self.capacity, 8), 64) // batched)
        self.rows = [0, 0]
        """In and out, over all iterators."""
        self.passing: _Pass | None = None
        self._read: tuple[_Pass | None, float, float] = (None, 0.0, 0.0)
        self._weight = 0.0
        self._sums = [0.0, 0.0]

    def create_runtime_obj(self) -> Any:
        """MindSpore calls this on each of a map's `callbacks` when it builds a pipeline."""
        passing = _Pass(self)
        callback = sys.modules["mindspore._c_dataengine"].PyDSCallback(self.step)
        callback.set_step_begin(functools.partial(passing.note, 0))
        callback.set_step_end(functools.partial(passing.note, 1))
        callback.set_epoch_end(passing.end_epoch)
        return callback

    def queues(self, now: float, counts: bool) -> list[dict[str, Any]]:
        """The queues before and after the workers, on average since the last call, and over the calls that count."""
        passing, (known, then, before) = self.passing, self._read
        if passing is None:
            return [{}, {}]
        if passing is not known:
            then, before = passing.began, 0.0
        row_seconds = passing.row_seconds(now)
        self._read = (passing, now, row_seconds)
        queued = (row_seconds - before) / max(now - then, 1e-6) - self.workers - 1
        weight = max(0.0, now - then) * counts
        self._weight += weight
        fields: list[dict[str, Any]] = []
        for side in (0, 1):
            size = min(max(queued - side * self.capacity, 0), self.capacity)
            self._sums[side] += size * weight
            fields.append({"queue_size": round(size), "queue_capacity": self.capacity})
            if self._weight:
                fields[side]["mean_queue_size"] = round(self._sums[side] / self._weight, 2)
        return fields


class _Pass:
    """One iterator's rows through a map. Each side is written by one thread of MindSpore's."""

    def __init__(self, owner: _Map) -> None:
        self.owner = owner
        self.began = _clock()
        self.sides = [(0, 0.0), (0, 0.0)]
        """Rows, and the sum of the times at which they came."""

    def note(self, side: int, context: Any) -> None:
        rows, times = self.sides[side]
        new = context.cur_step_num - rows
        if new > 0:
            self.sides[side] = (rows + new, times + new * (_clock() - self.began))
            owner = self.owner
            owner.rows[side] += new
            owner.passing = self
            if not owner.job.begun:
                owner.job.start()

    def end_epoch(self, context: Any) -> None:
        self.note(0, context)
        self.note(1, context)

    def row_seconds(self, now: float) -> float:
        (entered, entry_times), (left, exit_times) = self.sides
        return (entered - left) * (now - self.began) - entry_times + exit_times


class _Function(_Shared):
    """Times the function of a `filter` or `batch`, which accept no callbacks."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.__name__ = _function_name(function)
        self.cells: Any = memoryview(mmap.mmap(-1, 24)).cast("d")
        """Seconds inside, the latest entry and the latest exit. Forked workers share this memory."""

    def __call__(self, *arguments: object) -> Any:
        self.cells[1] = entered = _clock()
        try:
            return self.function(*arguments)
        finally:
            self.cells[2] = left = _clock()
            self.cells[0] += left - entered

    def __reduce__(self) -> Any:
        return next, (iter([self.function]),)


def _function_name(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _batched(node: Any) -> int:
    """How many rows of the source make one row of this stage."""
    size = getattr(node, "batch_size", 1) if type(node).__name__.endswith("BatchDataset") else 1
    return (max(1, size) if isinstance(size, int) else 32) * max(map(_batched, node.children), default=1)


def _stage_of(node: Any, job: _Job, key: tuple[object, ...]) -> _Stage:
    """Describe one operator of a MindSpore dataset, and put the counters into it."""
    config = sys.modules["mindspore.dataset"].config
    kind = type(node).__name__.removesuffix("Dataset")
    attribute = {"Filter": "predicate", "Batch": "per_batch_map"}.get(kind, "")
    function = getattr(node, attribute, None)
    functions = node.operations if kind == "Map" else [function] if function else []
    name = "predicate" if kind == "Filter" else ", ".join(map(_function_name, functions))
    stage = job.stage((*key, name), f"{_OP_TYPES.get(kind, kind)}Op", name)
    parallel = kind in ("Map", "Batch", "Filter") or not node.children
    stage.workers = int(node.num_parallel_workers or (config.get_num_parallel_workers() if parallel else 1))
    if kind.endswith("Batch") and isinstance(node.batch_size, int) and node.batch_size > 0:
        stage.rows_per_row = node.batch_size
    elif stage.op_type in _KEEP_ROWS:
        stage.rows_per_row = 1
    # With this setting the maps run in another process, whose callbacks would count nothing here.
    if kind == "Map" and os.environ.get("MS_INDEPENDENT_DATASET", "").lower() != "true":
        stage.map = stage.map or _Map(job, stage.workers, config.get_prefetch_size(), _batched(node))
        # The list may be the user's own, and shared between maps.
        node.callbacks = [*node.callbacks, stage.map]
    elif function:
        timed = _Function(function)
        timed.cells = stage.function.cells if stage.function else timed.cells
        stage.function = timed
        setattr(node, attribute, timed)
    return stage


def _instrument(dataset: Any, job: _Job, site: object) -> None:
    iterator = sys.modules["mindspore.dataset.engine.iterators"].Iterator

    def visit(node: Any, parent: _Stage | None, place: tuple[int, ...]) -> None:
        stage = getattr(node, "_dumpwatch_stage", None)
        if stage is None:
            stage = node._dumpwatch_stage = _stage_of(node, job, (site, place))
        if parent and parent.job is stage.job and stage not in parent.lineage():
            stage.parent = stage.parent or parent
        for index, child in enumerate(node.children):
            visit(child, stage, (*place, index))

    visit(dataset, None, ())
    # On the class, since `Model.train` makes its own iterators, and a hook on an object would keep it alive.
    if not hasattr(iterator.__next__, "_dumpwatch"):
        original = iterator.__next__

        @functools.wraps(original)
        def timed_next(self: Any) -> Any:
            node = getattr(self, "dataset", None)
            while node is not None and getattr(node, "_dumpwatch_stage", None) is None:
                node = next(iter(getattr(node, "children", ())), None)
            return original(self) if node is None else node._dumpwatch_stage.fetch(original, self)

        timed_next._dumpwatch = True  # type: ignore[attr-defined]
        iterator.__next__ = timed_next


# Publishing


class _Job:
    """One counter file, and the thread that writes it."""

    def __init__(self, pid: int, folder: str, rank: int) -> None:
        self.pid = pid
        self.path = os.path.join(folder, f"pipeline_counters_{rank}.json")
        self.stages: dict[object, _Stage] = {}
        self.thread: threading.Thread | None = None
        self.begun = self.is_private = False
        self.steps_without_rows = 0
        self.loop_thread: int | None = threading.get_ident()
        self._began = (time.time(), _clock())
        self._earlier_error = getattr(sys, "last_value", None)
        self._ending = threading.Event()
        self._error: str | None = None
        self._rows: dict[int, int] = {}
        self._progress = 0
        self._activity = 0
        self._stacks: collections.deque[object] = collections.deque(maxlen=10)
        self._bytes: int | None = None
        self._warned = False
        self._claim = threading.Lock()
        self._exiting = False

    def stage(self, site: object, op_type: str, name: str) -> _Stage:
        if (site, op_type) not in self.stages and len(self.stages) >= MAX_STAGES:
            raise ValueError(f"there are already {MAX_STAGES} stages")
        return self.stages.setdefault((site, op_type), _Stage(self, len(self.stages), op_type, name))

    def start(self) -> None:
        """Begin with the first row, not before: workers that import the script anew must not write the file."""
        if os.getpid() != self.pid or self._exiting or not self._claim.acquire(blocking=False):
            return
        with contextlib.suppress(RuntimeError):  # The system has no thread to spare.
            self._ending.clear()
            self.thread = threading.Thread(target=self._beat, name=_THREAD, daemon=True)
            self.thread.start()
            if not self.begun:
                self.begun = True
                atexit.register(self._exit)
                # A forked process of `multiprocessing` leaves without `atexit`.
                multiprocessing.util.Finalize(None, self._exit, exitpriority=100)

    def end(self, error: str | None) -> None:
        thread = self.thread
        if os.getpid() == self.pid and thread and thread.is_alive() and not self._ending.is_set():
            self._error = error
            self._ending.set()
            thread.join(EXIT_SECONDS)

    def _exit(self) -> None:
        self._exiting = True
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        harmless = error is self._earlier_error or hasattr(sys, "ps1")
        if error is None or harmless or (isinstance(error, SystemExit) and not error.code):
            self.end(None)
        else:
            self.end(_text(traceback.format_exception_only(type(error), error)[-1].strip().partition("\n")[0]))

    def _beat(self) -> None:
        ending = False
        while True:
            try:
                self._write(json.dumps(self._document(ending)).encode())
            except Exception as error:
                if not self._warned:
                    self._warned = True
                    _log.warning("dumpwatch's probe cannot write %s, and will keep trying: %s", self.path, error)
            if ending:
                break
            ending = self._ending.wait(BEAT_SECONDS)
        # In a notebook, the next loop is the next job.
        self.thread = None
        self._claim.release()

    def _write(self, content: bytes) -> None:
        folder, name = os.path.split(self.path)
        temporary = os.path.join(folder, f".{name}.{self.pid}")
        os.makedirs(folder, 0o700 if self.is_private else 0o777, exist_ok=True)
        opener = functools.partial(os.open, mode=0o600 if self.is_private else 0o666)
        try:
            with open(temporary, "xb", buffering=0, opener=opener) as file:
                if file.write(content) != len(content):
                    raise OSError("the disk is full")
            os.replace(temporary, self.path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise

    def _document(self, ending: bool) -> dict[str, Any]:
        now, stages = _clock(), list(self.stages.values())
        progress = sum(stage.fetched + (sum(stage.map.rows) if stage.map else 0) for stage in stages)
        moved, self._progress = progress != self._progress, progress
        self.steps_without_rows *= not moved
        where = self._look_at_loop(moved)
        heartbeat = {
            "started": self._began[0],
            "host": _text(socket.gethostname()),
            "pid": self.pid,
            "process_start": process_start(self.pid),
            "activity": self._activity,
            "paused": bool(_pauses) or self.steps_without_rows > 2,
            "where": where,
            "error": self._error if ending else None,
        }
        return {
            "version": 1,
            # Setting the system's clock must not bend a rate.
            "time": self._began[0] + (now - self._began[1]),
            "finished": ending and not self._error,
            "heartbeat": heartbeat,
            "ops": self._ops(stages, now, moved or any(stage.times[0] == "waiting" for stage in stages)),
        }

    def _ops(self, stages: list[_Stage], now: float, flowing: bool) -> list[dict[str, Any]]:
        inputs: dict[_Stage | None, list[_Stage]] = collections.defaultdict(list)
        for stage in stages:
            inputs[stage.parent].append(stage)
        ops = []

        def counted(stage: _Stage) -> int | None:
            """Its rows, from its own count or the nearest one before it."""
            if stage.map or stage.times[0]:
                return stage.fetched if stage.times[0] else cast(_Map, stage.map).rows[1]
            below = [counted(child) for child in inputs[stage]]
            if not below or None in below or not (stage.rows_per_row or stage.op_type == "ConcatOp"):
                return None
            known = cast("list[int]", below)
            return min(known) // stage.rows_per_row if stage.rows_per_row else sum(known)

        def visit(stage: _Stage, taken: int | None, queue: dict[str, Any]) -> None:
            rows = counted(stage)
            rows = taken if rows is None else rows
            if rows is not None:
                # A count that falls would read as a restart.
                rows = self._rows[stage.op_id] = max(rows, self._rows.get(stage.op_id, 0))
            children = inputs[stage]
            op: dict[str, Any] = {"op_id": stage.op_id, "op_type": stage.op_type, "name": stage.name}
            op.update(num_workers=stage.workers, children=[c.op_id for c in children], inlined=False, rows=rows)
            before, after = stage.map.queues(now, flowing) if stage.map else ({}, {})
            op.update(queue or after)
            if stage.plain:
                op["busy_seconds"] = max(0.0, stage.inside(now) - sum(child.inside(now) for child in children))
                op["running"] = stage.times[0] in ("starting", "waiting")
            elif stage.function:
                seconds, entered, left = stage.function.cells
                op.update(busy_seconds=seconds / stage.workers, running=entered > left)
            if stage.times[0] and stage.parent is None:
                waited, worked = stage.seconds(now)
                op["consumer"] = {
                    "waited_seconds": waited,
                    "worked_seconds": worked,
                    "state": stage.times[0],
                    "start_seconds": stage.start_up,
                }
            ops.append(op)
            taken = rows * stage.rows_per_row if rows is not None and stage.rows_per_row else None
            for child in children:
                visit(child, stage.map.rows[0] if stage.map else taken, before)

        for root in inputs[None]:
            visit(root, None, {})
        return ops

    def _look_at_loop(self, moved: bool) -> str | None:
        """While no row moves, tell other work from a hang, and find the line of the user's code that runs."""
        before, self._bytes = self._bytes, _bytes_moved()
        frame = None if moved else sys._current_frames().get(self.loop_thread or 0)
        if frame is None:
            self._stacks.clear()
            return None
        stack = [(each.f_code, line) for each, line in traceback.walk_stack(frame)]
        self._stacks.append(stack)
        seen = list(self._stacks)
        # A loop that polls is caught between its sleeps now and then; work is somewhere else again and again.
        roams = len(seen) > 1 and stack != seen[-2] and sum(seen[at] != seen[at - 1] for at in range(1, len(seen))) >= 3
        if (
            roams
            or (before is not None and self._bytes - before >= ACTIVE_BYTES)
            or any(PAUSING_FUNCTION.search(code.co_name) for code, _ in stack)
        ):
            self._activity += 1
        libraries = (os.path.dirname(os.__file__), __file__, "<frozen")
        for code, line in stack:
            if not code.co_filename.startswith(libraries) and "-packages" not in code.co_filename:
                return _text(f"{os.path.basename(code.co_filename)}:{line}")
        return None


def _bytes_moved() -> int:
    try:
        with open("/proc/self/io") as file:
            return sum(int(line.split()[1]) for line in file if line.startswith(("rchar", "wchar")))
    except OSError:
        return 0

"""Compiles each kernel when it is first needed, and keeps its machine code on disk.

Numba's own cache does not serve here. It misses edits to functions in other files, lets processes that compile at once
mix up their entries, and fails where no folder is writable. Above all, loading from it costs half a second and 100 MB,
while a kernel's object file needs only LLVM's linker.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import os
import platform
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dumpwatch import table

_HERE = Path(__file__).parent
_SOURCES = [Path(__file__), Path(table.__file__), _HERE / "records.py", *sorted(_HERE.glob("kernels/*.py"))]
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).digest()
_ENTRY = "kernel"
_CALL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, use_errno=True)


class Kernel(NamedTuple):
    address: int
    run: Callable[[int], int]
    """Takes the address of the kernel's record, and releases the GIL."""


class Target(NamedTuple):
    cpu: str
    features: str

    @property
    def converts_half(self) -> bool:
        return "+f16c" in self.features or platform.machine() in ("aarch64", "arm64")

    @property
    def register_bits(self) -> int:
        """The width of a vector register. LLVM makes one of 256 bits out of two on a processor that has less."""
        return 512 if "+avx512bw" in self.features else 256


_loaded: dict[tuple[str, ...], Kernel] = {}
_loading = threading.Lock()
compiling = threading.Event()
"""Set while a kernel is compiled. Any other thread that needs one then stands still."""


def kernel(*name: str) -> Kernel:
    """A kernel by its module in `stats.kernels`, the function there that makes it, and that function's arguments."""
    if name not in _loaded:
        with _loading:
            if name not in _loaded:
                _loaded[name] = _link(_recall(name) or _keep(name, _compile_openly(name)))
    return _loaded[name]


def _compile_openly(name: tuple[str, ...]) -> bytes:
    compiling.set()
    try:
        return _compile(*name)
    finally:
        compiling.clear()


@functools.cache
def target() -> Target:
    """The processor to compile for, which Numba's variables override."""
    llvm = _llvm()
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = ""
    with contextlib.suppress(RuntimeError):  # LLVM cannot tell on every system
        features = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
    return Target(cpu, os.environ.get("NUMBA_CPU_FEATURES", features))


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def _machine() -> Any:
    llvm = _llvm()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(*target(), opt=3, jit=True)


def _compile(module: str, maker: str, *arguments: str) -> bytes:
    llvm, machine = _llvm(), _machine()
    function = getattr(importlib.import_module(f"{__package__}.kernels.{module}"), maker)(*arguments)
    code = llvm.parse_assembly(function.inspect_llvm())
    code.get_function(function.native_name).name = _ENTRY
    for value in (*code.functions, *code.global_variables):
        if not value.is_declaration and value.name != _ENTRY:
            value.linkage = "internal"
    # With the rest private, LLVM can see that nothing raises, and drops the calls into Python that would report it.
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(code, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    foreign = [value.name for value in code.functions if value.name.startswith(("numba_", "NRT_"))]
    assert not foreign, f"the kernel {maker} needs Numba's runtime: {foreign}"
    return bytes(machine.emit_object(code))


def _link(code: bytes) -> Kernel:
    llvm = _llvm()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(_ENTRY)
    engine.detach()  # never freed: a thread that hangs in a read may wake while the process exits
    return Kernel(address, _CALL(address))


def _seal(code: bytes) -> bytes:
    """Ties code to the sources that it was made from, and shows damage."""
    return hashlib.sha256(_SOURCE_DIGEST + code).digest()


def _places(name: tuple[str, ...]) -> Iterator[Path]:
    """Where a kernel may be kept, best first. Hosts with different processors may share these folders."""
    tag = hashlib.sha256(repr((_HERE, platform.machine(), target())).encode()).hexdigest()[:16]
    user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    usual = [_HERE / "__pycache__", os.path.join(user, "dumpwatch")]
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    for folder in [os.path.abspath(chosen)] if chosen else filter(os.path.isabs, map(str, usual)):
        yield Path(folder, f"{'-'.join(name)}.{tag}.kernel")


def _recall(name: tuple[str, ...]) -> bytes | None:
    for path in _places(name):
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            if content[:32] == _seal(content[32:]):
                return content[32:]
    return None


def _keep(name: tuple[str, ...], code: bytes) -> bytes:
    for path in _places(name):
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_seal(code) + code)
            partial.replace(path)
            break
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
    return code

"""Acts when the job imports a module. In a process that imports no framework, nothing else of the capture is loaded."""

from __future__ import annotations

import sys

from . import FRAMEWORKS

TYPE_CHECKING = False  # importing `typing` would slow the start of every process
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Call `action(module)` as soon as the module has been imported, which may be now. It must not raise."""
    if module := sys.modules.get(name):
        action(module)
        return
    _waiting.setdefault(name, []).append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def await_framework() -> None:
    """Begin the capture that the environment asks for, once a framework is imported."""

    def begin(_: object) -> None:
        from . import session, settings

        if not session.SESSION.folder:
            session.begin(settings.from_environment())

    for name in FRAMEWORKS:
        when_imported(name, begin)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        # An earlier finder has either declined, or is the one that is asking us.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec)
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: Any) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for action in _waiting.pop(self._spec.name, ()):
            action(module)


_FINDER = _Finder()

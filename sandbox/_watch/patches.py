"""Hooks on other modules' functions, in place only while something needs them."""

import functools
import importlib._bootstrap
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

__tracebackhide__ = True

Real = Callable[..., Any]
Hook = TypeVar("Hook", bound=Real)

_INHERITED = object()
_lock = threading.RLock()
_in_place: set["Patches"] = set()


class Patches:
    """Hooks that go in with the first `with` block and come out with the last, on any thread.

    A hook sees every thread's calls, and somebody may keep a reference to it for good. So it
    must ask whether a call concerns it, and otherwise pass the call on.
    """

    def __init__(self) -> None:
        self._users = 0
        self._points: list[_Point] = []
        self._waiting: dict[str, list[tuple[str, Real]]] = {}  # by module, until it is imported

    def on(self, module: str, *names: str) -> Callable[[Hook], Hook]:
        """Have `hook(real, *args, **kwargs)` stand in for each "function" or "Class.method"."""

        def register(hook: Hook) -> Hook:
            self._waiting.setdefault(module, []).extend((name, hook) for name in names)
            return hook

        return register

    def __enter__(self) -> None:
        with _lock:
            self._users += 1
            _in_place.add(self)
            _imports.apply()
            self._apply()

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                for point in self._points:
                    point.restore()
                _in_place.remove(self)
                if not _in_place:
                    _imports.restore()

    def _apply(self) -> None:
        for name in [*filter(sys.modules.__contains__, self._waiting)]:
            module = sys.modules[name]
            loading = getattr(getattr(module, "__spec__", None), "_initializing", False)
            if isinstance(module, ModuleType) and not loading:
                for path, hook in self._waiting.pop(name):
                    parent, _, attribute = path.rpartition(".")
                    owner = getattr(module, parent, None) if parent else module
                    if hasattr(owner, attribute):  # it depends on the platform and the version
                        self._points.append(_Point(owner, attribute, hook))
        for point in self._points:
            point.apply()


class _Point:
    """One attribute. Others may patch it too, so only what is ours is ever taken out."""

    __slots__ = ("attributes", "before", "hook", "name", "ours", "owner")

    def __init__(self, owner: Any, name: str, hook: Real) -> None:
        self.owner, self.attributes, self.name, self.hook = owner, vars(owner), name, hook
        self.before: Any = None
        self.ours: Any = None

    def apply(self) -> None:
        found = self.attributes.get(self.name, _INHERITED)
        if found is self.ours:
            return
        if found is not self.before:
            point, ours, before = getattr(found, "__dict__", {}).get("_patch", (None,) * 3)
            if point is self and ours is found:  # put back by a mock that ended late
                self.ours, self.before = ours, before
                return
            if hasattr(found, "assert_called"):  # a mock does nothing that needs watching
                return
            self.ours, self.before = self._stand_in(found), found
        setattr(self.owner, self.name, self.ours)

    def restore(self) -> None:
        if self.attributes.get(self.name) is not self.ours:
            return
        if self.before is _INHERITED:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.before)

    def _stand_in(self, before: Any) -> Any:
        hook, real = self.hook, getattr(self.owner, self.name)

        @functools.wraps(real)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(real, *args, **kwargs)

        # A built-in function does not bind when a class keeps it, so neither may its stand-in.
        ours: Any = hooked if isinstance(self.owner, type) else staticmethod(hooked)
        ours._patch = self, ours, before
        return ours


def _after_import(real: Real, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A tool may be the first to import a module that has hooks waiting."""
    module = real(name, *args, **kwargs)
    with _lock:
        for patches in [patches for patches in _in_place if name in patches._waiting]:
            patches._apply()
    return module


_imports = _Point(importlib._bootstrap, "_find_and_load", _after_import)

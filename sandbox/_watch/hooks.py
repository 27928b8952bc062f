"""Standing in for other modules' functions while a sandbox needs that, and leaving no trace."""

import functools
import gc
import importlib._bootstrap
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import filterfalse
from operator import call, itemgetter
from types import FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from sandbox._watch.scope import Scope

__tracebackhide__ = True

Real = Callable[..., Any]
Hook = TypeVar("Hook", bound=Real)

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_NOT_THEIRS = sys.stdlib_module_names | {"sandbox"}

# The real call under way, by which a hook tells whether what it sees concerns it.
current: ContextVar["Scope | None"] = ContextVar("call", default=None)
# The traffic of the runs that this code is inside, and the routes of all those that catch requests.
runs: ContextVar[tuple[Any, ...]] = ContextVar("runs", default=())
routes: list[Any] = []
importer: ContextVar["Scope | None"] = ContextVar("importer", default=None)  # whose files count

_lock = threading.RLock()
_in_place: list["Hooks"] = []
_met: set[str] = set()  # the modules that hold no copy of a stand-in
# As of the last look: how many modules, and for each namespace what reads its hooks, and those.
_expected: tuple[int, list[Real], list[dict[str, Any]], list[Any]] = 0, [], [], []


class Hooks:
    """A set of hooks, which `in_place` puts in.

    A hook sees every thread's calls, and somebody may keep a reference to it for good. So it
    must ask whether a call concerns it, and otherwise pass the call on. Two sets must not
    hook the same function.
    """

    def __init__(self, on_import: Real = bool, on_exit: Real = bool) -> None:
        self.users, self._on_import, self._on_exit = 0, on_import, on_exit
        self._points: list[_Point] = []
        self._waiting: dict[str, list[tuple[str, Real]]] = {}  # by module, until it is imported
        self._searched: set[str] = set()  # the modules whose aliases are known
        self._modules = 0  # how many there were then

    def on(self, module: str, *names: str) -> Callable[[Hook], Hook]:
        """Have `hook(real, *args, **kwargs)` stand in for each "function" or "Class.method"."""

        def register(hook: Hook) -> Hook:
            with _lock:
                self._waiting.setdefault(module, []).extend((name, hook) for name in names)
            return hook

        return register

    def on_class(self, owner: type, name: str, hook: Real) -> None:
        self._points.append(_Point(self, owner, name, hook))

    def _put_in(self) -> None:
        self._on_import()
        for name in [*filter(sys.modules.__contains__, self._waiting)]:
            module = sys.modules[name]
            if isinstance(module, ModuleType) and not is_loading(module):
                for path, hook in self._waiting.pop(name):
                    parent, _, attribute = path.rpartition(".")
                    owner = getattr(module, parent, None) if parent else module
                    if hasattr(owner, attribute):  # it depends on the platform and the version
                        self._points.append(_Point(self, owner, attribute, hook))
        for point in self._points:
            point.put_in()
        self._find_aliases()

    def _find_aliases(self) -> None:
        """Names that the project gave to a hooked function, as by `from os import system`."""
        if len(sys.modules) == self._modules:
            return
        self._modules, hooks = len(sys.modules), {id(p.before): p.hook for p in self._points}
        for name, module in modules_but(self._searched):
            if (file := vars(module).get("__file__")) and is_projects(name, file):
                for alias, value in dict(vars(module)).items():
                    if id(value) in hooks and callable(value) and type(value) is not FunctionType:
                        self._points.append(_Alias(self, module, alias, hooks[id(value)]))


@contextmanager
def in_place(*sets: Hooks) -> Iterator[None]:
    """They go in with the first such block and come out with the last, on any thread."""
    with _lock:
        if not _in_place:
            _met.update(sys.modules)
        for hooks in _imports, *sets:
            hooks.users += 1
            if hooks.users == 1:
                _in_place.append(hooks)
        look_again()
    try:
        yield
    finally:
        with _lock:
            for hooks in *sets, _imports:
                hooks.users -= 1
                if not hooks.users:
                    _in_place.remove(hooks)
                    hooks._on_exit()
                    for point in hooks._points:
                        point.take_out()
            look_again()


def renew() -> None:
    """Put back the hooks that a mock has displaced, and hook the modules that are new."""
    modules, getters, spaces, values = _expected
    try:
        if modules == len(sys.modules) and [*map(call, getters, spaces)] == values:
            return
    except KeyError:
        pass
    look_again()


def look_again() -> None:
    global _expected
    with _lock:
        _undo_copies()
        names: dict[int, tuple[dict[str, Any], list[str]]] = {}
        for hooks in _in_place:
            within(None, hooks._put_in)
            for point in hooks._points:
                if not point.is_fixed and point.name in point.space:
                    names.setdefault(id(point.space), (point.space, []))[1].append(point.name)
        getters: list[Real] = [itemgetter(*each) for _, each in names.values()]
        spaces = [space for space, _ in names.values()]
        _expected = len(sys.modules), getters, spaces, [*map(call, getters, spaces)]


def _undo_copies() -> None:
    """A module that was imported under the hooks may have taken a stand-in for the real thing."""
    for _, module in modules_but(_met):
        for name, value in dict(vars(module)).items():
            if type(value) is _Function and value.point.space is not vars(module):
                vars(module)[name] = value.real


def modules_but(met: set[str]) -> Iterator[tuple[str, ModuleType]]:
    """Each is added to `met`, once it has loaded."""
    for name in [*filterfalse(met.__contains__, [*sys.modules])]:
        if not is_loading(module := sys.modules.get(name)):
            met.add(name)
        if type(module) is ModuleType:
            yield name, module


class _Point:
    """One attribute. Others may patch it too, so only what is ours is ever taken out."""

    def __init__(self, hooks: Hooks, owner: Any, name: str, hook: Real) -> None:
        self.hooks, self.owner, self.name, self.hook = hooks, owner, name, hook
        is_class = isinstance(owner, type)
        self.space: dict[str, Any] = gc.get_referents(vars(owner))[0] if is_class else vars(owner)
        self.is_fixed = is_class and bool(owner.__flags__ & _IMMUTABLE)  # no mock can reach it
        self.before: Any = object()  # None where the attribute is inherited
        self.ours: Any = object()

    def put_in(self) -> None:
        found = self.space.get(self.name)
        if found is not self.before and not self._is_ours(found):
            if _is_idle_mock(found):
                return
            self.ours, self.before = self._stand_in(getattr(self.owner, self.name), found), found
        if found is self.before:
            self._assign(self.ours)

    def take_out(self) -> None:
        if self._is_ours(self.space.get(self.name)):
            self._assign(self.before)

    def _is_ours(self, found: Any) -> bool:
        """A mock that ended late may have put back an earlier stand-in."""
        point, ours, before = getattr(found, "__dict__", {}).get("_hooked", (None,) * 3)
        if point is self and ours is found:
            self.ours, self.before = ours, before
        return found is self.ours

    def _assign(self, value: Any) -> None:
        if self.is_fixed:  # nothing else sees a database connection from before the call
            self.space[self.name] = value  # we keep the old one alive until caches have dropped it
            _type_modified()(self.owner)
        elif value is None:
            delattr(self.owner, self.name)
        elif isinstance(self.owner, type):
            setattr(self.owner, self.name, value)
        else:
            self.space[self.name] = value

    def _stand_in(self, real: Real, before: Any) -> Any:
        hooks, hook = self.hooks, self.hook

        def method(*args: Any, **kwargs: Any) -> Any:
            if not hooks.users:
                self.withdraw()
            return hook(real, *args, **kwargs)

        is_method = isinstance(self.owner, type)
        ours: Any = functools.update_wrapper(method if is_method else _Function(self, real), real)
        ours._hooked = self, ours, before
        return ours

    def withdraw(self) -> None:
        """A mock that outlasted the sandbox has put our stand-in back."""
        with _lock:
            if not self.hooks.users:
                self.take_out()


class _Alias(_Point):
    def __init__(self, hooks: Hooks, module: ModuleType, name: str, hook: Real) -> None:
        super().__init__(hooks, module, name, hook)
        super().put_in()

    def put_in(self) -> None:
        if self.space.get(self.name) is self.before:  # else the name now means something else
            self._assign(self.ours)


class _Function:
    """Passes for the function that it stands in for: in a class, a set or a pickle."""

    __slots__ = ("__dict__", "point", "real")

    def __init__(self, point: _Point, real: Real) -> None:
        self.point, self.real = point, real

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (point := self.point).hooks.users:
            point.withdraw()
        return point.hook(self.real, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)  # a mock's own, such as assert_called

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.real

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (f"{self.point.owner.__name__}:{self.point.name}",)


@functools.cache
def _type_modified() -> Real:
    """What C code calls once it has changed a class."""
    import ctypes

    return ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))


def _is_idle_mock(found: Any) -> bool:
    """One that passes no call on does nothing that needs watching."""
    if not hasattr(found, "assert_called"):
        return False
    onward = getattr(found, "_mock_wraps", None) or found.side_effect
    return not callable(onward) or isinstance(onward, type) or onward.__module__ == "unittest.mock"


def is_loading(module: object) -> bool:
    spec = vars(module).get("__spec__") if type(module) is ModuleType else None
    return getattr(spec, "_initializing", False)


def within(scope: "Scope | None", fn: Real, /, *args: Any, **kwargs: Any) -> Any:
    token = current.set(scope)
    try:
        return fn(*args, **kwargs)
    finally:
        current.reset(token)


def callers() -> Iterator[tuple[str, FrameType]]:
    """The frames that led to a hook, each with its module's name, from the nearest outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("sandbox._watch"):
            yield module, frame
        frame = frame.f_back


def is_projects(module: str, file: object) -> bool:
    return module.partition(".")[0] not in _NOT_THEIRS and "-packages" not in str(file or "")


def _import(real: Real, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """An import is done once for all later code, so it is no call's. Hooks may await it."""
    token = importer.set(current.get() or importer.get())
    try:
        module = within(None, real, name, *args, **kwargs)
    finally:
        importer.reset(token)
    # Not for every import, as the lock's holder may itself be waiting for one.
    watch = (scope := current.get()) and scope.watch
    if watch or any(name in hooks._waiting for hooks in tuple(_in_place)):
        look_again()
    if watch:
        watch.imported()
    return module


_imports = Hooks()
_imports._points.append(_Point(_imports, importlib._bootstrap, "_find_and_load", _import))

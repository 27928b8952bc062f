"""Following a call's code: hooks on other modules' functions, in place only while it runs, and a
value that reaches the threads, pool jobs and tasks that it starts."""

import functools
import gc
import importlib._bootstrap
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import BuiltinFunctionType, FrameType, MethodType, ModuleType
from typing import Any, Generic, TypeVar

__tracebackhide__ = True

T = TypeVar("T")
Real = Callable[..., Any]
Hook = TypeVar("Hook", bound=Real)
Values = Mapping["Scope[Any]", Any]
Done = Callable[[], bool]

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_NONE: Values = {}

_lock = threading.RLock()
_in_place: set["Patches"] = set()
_values: ContextVar[Values] = ContextVar("scopes", default=_NONE)


class Patches:
    """Hooks that go in with the first `with` block and come out with the last, on any thread.

    A hook sees every thread's calls, and somebody may keep a reference to it for good. So it
    must ask whether a call concerns it, and otherwise pass the call on. Two sets must not
    hook the same function.
    """

    def __init__(self) -> None:
        self._users = 0
        self._points: list[_Point] = []
        self._modules = 0  # how many there were when points were last looked for
        self._searched: set[str] = set()
        self._waiting: dict[str, list[tuple[str, Real]]] = {}  # by module, until it is imported

    def on(self, module: str, *names: str) -> Callable[[Hook], Hook]:
        """Have `hook(real, *args, **kwargs)` stand in for each "function" or "Class.method"."""

        def register(hook: Hook) -> Hook:
            with _lock:
                self._waiting.setdefault(module, []).extend((name, hook) for name in names)
                self._modules = 0
            return hook

        return register

    def __enter__(self) -> None:
        with _lock:
            self._users += 1
            if not _in_place:
                _imports.apply()
            _in_place.add(self)
            self._apply()

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._users -= 1
            if self._users:
                return
            for point in self._points:
                if point.find(point.name) is point.ours:
                    point.take_out()
            _in_place.remove(self)
            if not _in_place and _imports.find(_imports.name) is _imports.ours:
                _imports.take_out()

    def _apply(self) -> None:
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            self._find_points()
            self._find_aliases()
        for point in self._points:
            if (found := point.find(point.name)) is point.before:
                point.put_in()
            elif found is not point.ours:
                point.apply()

    def _find_points(self) -> None:
        for name in [*filter(sys.modules.__contains__, self._waiting)]:
            module = sys.modules[name]
            loading = getattr(getattr(module, "__spec__", None), "_initializing", False)
            if loading:
                self._modules = 0
            elif isinstance(module, ModuleType):
                for path, hook in self._waiting.pop(name):
                    parent, _, attribute = path.rpartition(".")
                    owner = getattr(module, parent, None) if parent else module
                    if hasattr(owner, attribute):  # it depends on the platform and the version
                        self._points.append(_Point(owner, attribute, hook))

    def _find_aliases(self) -> None:
        functions = ((point, point.find(point.name)) for point in self._points)
        hooks = {id(p.before if found is p.ours else found): p.hook for p, found in functions}
        for name in sys.modules.keys() - self._searched:
            self._searched.add(name)
            module = sys.modules.get(name)
            if type(module) is ModuleType and _is_projects(name, vars(module).get("__file__")):
                for alias, value in [*vars(module).items()]:
                    if type(value) is BuiltinFunctionType and id(value) in hooks:
                        self._points.append(_Alias(module, alias, hooks[id(value)]))


class _Point:
    """One attribute. Others may patch it too, so only what is ours is ever taken out.

    Every real call pays for every point, so `put_in` and `take_out` are ready-made calls.
    """

    __slots__ = ("before", "find", "hook", "name", "ours", "owner", "put_in", "take_out")

    put_in: Real
    take_out: Real

    def __init__(self, owner: Any, name: str, hook: Real) -> None:
        self.owner, self.name, self.hook = owner, name, hook
        self.find = vars(owner).get  # None where the attribute is inherited
        self.before: Any = object()
        self.ours: Any = object()

    def apply(self) -> None:
        found = self.find(self.name)
        if found is not self.before:
            point, ours, before = getattr(found, "__dict__", {}).get("_patch", (None,) * 3)
            if point is self and ours is found:  # put back by a mock that ended late
                self._prepare(ours, before)
            elif hasattr(found, "assert_called"):  # a mock does nothing that needs watching
                return
            else:
                self._prepare(self._stand_in(found), found)
        self.put_in()

    def _prepare(self, ours: Any, before: Any) -> None:
        owner, name = self.owner, self.name
        assign: Real = setattr
        if not isinstance(owner, type):
            assign, owner = operator.setitem, vars(owner)
        elif owner.__flags__ & _IMMUTABLE:
            assign = _forcer(owner)
        self.ours, self.before = ours, before
        self.put_in = functools.partial(assign, owner, name, ours)
        if before is None:
            self.take_out = functools.partial(delattr, self.owner, name)
        else:
            self.take_out = functools.partial(assign, owner, name, before)

    def _stand_in(self, before: Any) -> Any:
        hook, real = self.hook, getattr(self.owner, self.name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return hook(real, *args, **kwargs)

        is_method = isinstance(self.owner, type)
        ours: Any = functools.update_wrapper(method if is_method else _Function(self, real), real)
        ours._patch = self, ours, before
        return ours


class _Alias(_Point):
    """A name that the project gave to a hooked function, as by `from os import system`."""

    def __init__(self, module: ModuleType, name: str, hook: Real) -> None:
        super().__init__(module, name, hook)
        self._prepare(self._stand_in(self.find(name)), self.find(name))

    def apply(self) -> None:
        """The name has since been given to something else."""


class _Function:
    """Passes for the function that it stands in for: in a class, a set or a pickle."""

    __slots__ = ("__dict__", "_point", "_real")

    def __init__(self, point: _Point, real: Real) -> None:
        self._point, self._real = point, real

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._point.hook(self._real, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self._real

    def __hash__(self) -> int:
        return hash(self._real)

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (f"{self._point.owner.__name__}:{self._point.name}",)


def _forcer(cls: type) -> Real:
    """A `setattr` for a class written in C, which works the way that C code would.

    Nothing else sees a database connection that was opened before the call.
    """
    import ctypes

    [attributes] = gc.get_referents(vars(cls))
    modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))

    def force(cls: type, name: str, value: Any) -> None:
        attributes[name] = value  # the point keeps the old one alive until caches have dropped it
        modified(cls)

    return force


def _import(real: Real, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """An import is done once for all later code, so it is in no scope. Hooks may await it."""
    module = _call_with(_NONE, real, name, *args, **kwargs)
    for waiting in [each for each in tuple(_in_place) if name in each._waiting]:
        with _lock:  # not for every import, as its holder may itself be waiting for one
            if waiting._users:
                waiting._modules = 0
                waiting._apply()
    return module


_imports = _Point(importlib._bootstrap, "_find_and_load", _import)


class Scope(Generic[T]):
    """Like a `ContextVar`, but threads inherit it too. Work that outlives the block keeps it.

    `started(value, done)` hears of each such piece of work, but for a library's own housekeeping.
    `around(fn)` wraps each function that will run on another thread.
    """

    def __init__(
        self,
        started: Callable[[T, Done], None] | None = None,
        around: Callable[[Real], Real] | None = None,
    ) -> None:
        self.started, self.around = started, around

    def get(self) -> T | None:
        value: T | None = _values.get().get(self)
        return value

    def entered(self, value: T | None) -> "_Entered":
        return _Entered({**_values.get(), self: value})

    def without(self, fn: Real, /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` as if from outside the scope."""
        return _call_with({**_values.get(), self: None}, fn, *args, **kwargs)


class _Entered:
    __slots__ = ("_token", "_values")

    def __init__(self, values: Values) -> None:
        self._values = values

    def __enter__(self) -> None:
        patches.__enter__()
        self._token = _values.set(self._values)

    def __exit__(self, *_: object) -> None:
        patches.__exit__()
        _values.reset(self._token)


def callers() -> Iterator[tuple[str, FrameType]]:
    """The frames that led to a hook, each with its module's name, from the nearest outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("sandbox._watch"):
            yield module, frame
        frame = frame.f_back


def _call_with(values: Values, fn: Real, /, *args: Any, **kwargs: Any) -> Any:
    token = _values.set(values)
    try:
        return fn(*args, **kwargs)
    finally:
        _values.reset(token)


def _carried(fn: Real) -> Real:
    values = _values.get()
    for scope in values:
        fn = scope.around(fn) if scope.around else fn
    return lambda *args, **kwargs: _call_with(values, fn, *args, **kwargs)


def _announce(done: Done) -> None:
    for scope, value in _values.get().items():
        if scope.started and value is not None:
            scope.started(value, done)


def _is_projects(module: str, file: object) -> bool:
    package = module.partition(".")[0]
    return package not in sys.stdlib_module_names and "-packages" not in str(file or "-packages")


def by_library() -> bool:
    for module, frame in callers():
        if module.partition(".")[0] not in sys.stdlib_module_names:
            return not _is_projects(module, frame.f_code.co_filename)
    return True


patches = Patches()


@patches.on("threading", "Thread.start")
def _start(real: Real, thread: threading.Thread) -> None:
    if not _values.get() or thread.ident is not None:
        real(thread)
        return
    run = _carried(thread.run)

    def run_once(_: object) -> None:
        try:
            run()
        finally:
            vars(thread).pop("run", None)  # or the thread would keep itself alive

    vars(thread)["run"] = MethodType(run_once, thread)  # Sentry takes it apart as a method
    real(thread)
    if not (thread.daemon and by_library()):
        _announce(lambda: not thread.is_alive())


@patches.on("asyncio.base_events", "BaseEventLoop.create_task")
def _create_task(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    task = real(*args, **kwargs)
    if _values.get() and not by_library():
        _announce(task.done)
    return task


@patches.on("concurrent.futures.thread", "ThreadPoolExecutor.submit")
@patches.on("multiprocessing.pool", "ThreadPool.apply_async", "ThreadPool._map_async")
@patches.on("multiprocessing.pool", "ThreadPool.imap", "ThreadPool.imap_unordered")
@patches.on("aiosqlite", "Connection._execute")
def _submit(real: Real, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The job gets the values. A worker that starts for it does not, as it serves others later."""
    if _values.get() and args:
        args = (_carried(args[0]), *args[1:])
    elif _values.get() and "func" in kwargs:
        kwargs["func"] = _carried(kwargs["func"])
    job = _call_with(_NONE, real, pool, *args, **kwargs)
    if done := getattr(job, "done", None) or getattr(job, "ready", None):
        _announce(done)
    return job


@patches.on("multiprocessing.pool", "ThreadPool.__init__")
def _start_workers(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    return _call_with(_NONE, real, *args, **kwargs)

"""The lists and dicts from which the app's own workers take their jobs, which no hook can see.

A worker is a thread or a task that is in a `while` loop of the project's, and calls no tool.
"""

import dis
import gc
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakSet

from sandbox._inspect.threads import frames_of, locals_of
from sandbox._watch.hooks import is_projects

ADDS = frozenset({"append", "appendleft", "extend", "extendleft", "insert", "add"})
_TAKES = frozenset({"pop", "popitem", "clear"})
_PARTS = range(32)  # stand for names where there are none, as in a list of tools

Space = Mapping[Any, Any]
_callers: WeakSet[threading.Thread] = WeakSet()
_loops: dict[int, tuple[bool, CodeType]] = {}  # by the id of the code, whose hash is slow
_known: dict[FrameType, list[tuple[Space, str, set[object]]]] = {}


def inboxes() -> dict[int, tuple[Any, int]]:
    """By its id, each with its size. One that its worker also fills has no size to go by."""
    global _known
    asyncio = sys.modules.get("asyncio")
    loop = getattr(asyncio, "_get_running_loop", bool)()
    if not loop and threading.active_count() == 1:
        return {}
    _callers.add(threading.current_thread())
    others = {each.ident for each in threading.enumerate() if each not in _callers}
    others.discard(threading.main_thread().ident)
    frames = frames_of(others) if others else []
    for task in asyncio.all_tasks(loop) - {asyncio.current_task(loop)} if asyncio and loop else ():
        frames += _down(task.get_coro())
    before = _known  # another thread's call may replace it
    _known = known = {f: before[f] if f in before else _slots(f) for f in frames if is_looping(f)}
    held: Any
    return {
        id(held): (held, len(held) if ADDS.isdisjoint(uses) else sys.maxsize)
        for slots in known.values()
        for space, name, uses in slots
        if type(held := space.get(name)) in (list, deque)
        or (isinstance(held, dict | set) and uses & _TAKES)
    }


def is_looping(frame: FrameType) -> bool:
    if id(code := frame.f_code) not in _loops:
        _loops[id(code)] = _is_projects(frame.f_globals) and _has_while(code), code
    return _loops[id(code)][0]


def _is_projects(module: Space) -> bool:
    return is_projects(str(module.get("__name__")), module.get("__file__"))


def _down(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _has_while(code: CodeType) -> bool:
    steps = {step.offset: step for step in dis.get_instructions(code)}
    ends = (step for step in steps.values() if "JUMP_BACKWARD" in step.opname)
    starts = {steps[end.argval].opname for end in ends}
    return bool(starts - {"FOR_ITER", "GET_ANEXT", "SEND", "END_SEND", "EXTENDED_ARG"})


def _slots(frame: FrameType) -> list[tuple[Space, str, set[object]]]:
    """Each name that the frame's code can reach and does more than add to, with what follows it."""
    uses, met = defaultdict[str, set[object]](set), dict[int, object]()
    spaces: list[Space] = [locals_of(frame), frame.f_globals]
    new: list[Any] = [frame.f_code]
    while new:
        for value in new:
            met[id(value)], kind = value, type(value)
            home = value.__globals__ if kind is FunctionType else {"__name__": kind.__module__}
            if str(home.get("__name__")).startswith(("sandbox._core", "sandbox._adapters")):
                return []
            for step, after in pairwise(dis.get_instructions(value) if kind is CodeType else ()):
                for name in step.argval if type(step.argval) is tuple else [step.argval]:
                    if type(name) is str:
                        uses[name].add(after.argval if type(after.argval) is str else None)
            spaces += _spaces_in(value)
        found = [space.get(name) for space in spaces for name in (*uses, *_PARTS) if name in space]
        new = [*{id(value): value for value in found if id(value) not in met}.values()]
    read = [name for name in uses if uses[name] - ADDS]
    return [(space, name, uses[name]) for space in spaces for name in read if name in space]


def _spaces_in(value: Any) -> list[Space]:
    kind = type(value)
    if kind is FunctionType and _is_projects(value.__globals__):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closure = {name: held for name, cell in cells for held in gc.get_referents(cell)}
        return [{0: value.__code__}, closure, value.__globals__]
    if kind is MethodType:
        return [{0: value.__func__, 1: value.__self__}]
    if kind in (dict, list):
        items = [*value.values()] if kind is dict else value
        return [dict(enumerate(filter(callable, items[:32]))), *[value] * (kind is dict)]
    module = value if kind is ModuleType else sys.modules.get(kind.__module__)
    if kind is SimpleNamespace or _is_projects(getattr(module, "__dict__", {})):
        return [getattr(each, "__dict__", {}) for each in (value, *kind.__mro__[:-1])]
    return []

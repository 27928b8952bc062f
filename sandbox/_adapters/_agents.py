"""`box.patch(agent)`: a switch before each tool, which sends a call through its own run's sandbox.

Runs that overlap share one agent, so the first to come puts a switch in and the last takes it out.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from sandbox._adapters._functions import Function, passing_for
from sandbox._adapters._views import homes
from sandbox._errors import SandboxError
from sandbox._inspect.attributes import attributes_of
from sandbox._inspect.project import in_project
from sandbox._protocols import Router
from sandbox._watch import hooks

Place = tuple[int, object]

_lock = threading.Lock()
_open: list["Patch"] = []
_ours: ContextVar[tuple["Patch", ...]] = ContextVar("patches", default=())
_before: dict[Place, Any] = {}  # what each switch has replaced


class Seat(NamedTuple):
    """The item of a list or dict by which a framework calls a tool, and what is to be called."""

    holder: Any
    key: Any
    wrapper: Function
    inherited: Function | None = None  # the method, where the dict is an object's and lacks it


def bare(fn: Any) -> Any:
    """The function behind a switch."""
    return vars(fn)["__wrapped__"] if getattr(fn, "_switch", None) is fn else fn


def unwrappable(agent: Any, what: str, names: tuple[str, ...]) -> None:
    """It would run for real in a replay, which the user accepts by naming the tools to wrap."""
    if not names:
        raise SandboxError(
            f"Can't patch the agent {agent.name}: its {what} would go around the sandbox. Put "
            "`sandbox mcp` before an MCP server, or wrap the functions that a tool calls. Then "
            'name the tools to patch, or all its function tools: box.patch(agent, "*").'
        )


def near(agent: object) -> Iterator[Any]:
    """The frameworks' objects that an agent leads to, itself and through the code that it holds."""
    found, seen = [agent], {id(agent)}
    for value in found:
        yield value
        for part in _parts(value):
            items = part.values() if type(part) is dict else part
            for item in list(items) if type(part) in (dict, list, tuple) else [part]:
                if id(item) not in seen and (callable(item) or homes(type(item))):
                    seen.add(id(item))
                    found.append(item)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.isfunction(function := getattr(value, "__func__", value)):
        with suppress(ValueError):  # a variable has no value yet
            named = inspect.getclosurevars(function)
            is_own = in_project(function.__code__.co_filename)
            return [*named.nonlocals.values(), *(named.globals.values() if is_own else ())]
    return attributes_of(value).values() if homes(type(value)) else ()


class Patch:
    """One sandbox's wrappers for the tools of some agents."""

    def __init__(self, seats: Iterable[Seat], router: Router) -> None:
        self.seats = {(id(seat.holder), seat.key): seat for seat in seats}
        self.router, self._run = router, set(hooks.runs.get()[-1:])

    def may_claim(self, place: Place) -> bool:
        """For a thread or task that has not patched: it is in this run, or in none."""
        return place in self.seats and (not (runs := hooks.runs.get()) or self._run <= {*runs})

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with _lock:
            for place in self.seats.keys() - _before.keys():
                holder, key, _, inherited = self.seats[place]
                _before[place] = None if inherited else holder[key]
                holder[key] = _switch(place, inherited or bare(holder[key]))
            _open.append(self)
        _ours.set((self, *_ours.get()))
        try:
            yield
        finally:
            _ours.set(tuple(patch for patch in _ours.get() if patch is not self))
            with _lock:
                _open.remove(self)
                for place, (holder, key, *_) in self.seats.items():
                    if not any(place in other.seats for other in _open):
                        _put_back(holder, key, _before.pop(place))


def _put_back(holder: Any, key: Any, before: Any) -> None:
    if before is None:
        del holder[key]
    elif type(holder) is dict:
        holder[key] = before
    else:  # the app may have added to its list, or taken from it
        holder[:] = [before if bare(item) is bare(before) else item for item in holder]


def _switch(place: Place, original: Function) -> Any:
    def route(*positional: Any, **keywords: Any) -> Any:
        ours = [patch for patch in _ours.get() if place in patch.seats][:1]
        patches = ours or [patch for patch in list(_open) if patch.may_claim(place)]
        if len(patches) > 1:
            error = SandboxError(
                "Several sandboxes have patched this agent, and it was run outside them all. Run "
                "it in the thread or task that called box.patch, or through asyncio.to_thread or "
                "contextvars.copy_context().run."
            )
            for patch in patches:
                patch.router.report(error)
            raise error
        return (patches[0].seats[place].wrapper if patches else original)(*positional, **keywords)

    switch = passing_for(original, route)
    switch._switch = switch
    return switch

"""The user's own part of what each framework injects into a call.

The core matches what a tool reads there, and replays what it changes. It sees only plain data, so
each context is shown to it as data of the same shape, less the framework's ids and machinery.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, get_args, get_origin

from sandbox._errors import SandboxError
from sandbox._inspect.signatures import hints_of, kind_of, signature_of
from sandbox._protocols import Args, Router

Real = Callable[[Args], Any]

_GONE: Any = object()


class Injected:
    """What a framework gave one call, by parameter. The call goes to the router through it."""

    def __init__(self, given: Args) -> None:
        self.given = given
        self.answers: Args = {}  # a person's, which join the call's arguments
        self.detach: Callable[[], None] | None = None  # cuts a spent context off from its run
        self._mirrors: list[_Mirror] = []
        self._views: dict[int, Any] = {}  # so that what is reached twice is changed once
        self._ran = self._over = False
        self.contexts = {name: self.view(value) for name, value in given.items()}

    def call(self, router: Router, name: str, real: Real, args: Args, **details: Any) -> Any:
        """`details` are those of `Router.call`."""

        def run(args: Args, _: Args) -> Any:
            with self._real():
                return real(args)

        with self._routing(args) as known:
            return router.call(name, run, **known | details)

    async def acall(self, router: Router, name: str, real: Real, args: Args, **details: Any) -> Any:
        async def run(args: Args, _: Args) -> Any:
            with self._real():
                return await real(args)

        with self._routing(args) as known:
            return await router.acall(name, run, **known | details)

    @contextmanager
    def _routing(self, args: Args) -> Iterator[Args]:
        try:
            yield {"args": args | self.answers, "injected": self.given, "contexts": self.contexts}
        finally:
            self._over = True
            for mirror in () if self._ran else self._mirrors:
                mirror.push(mirror.start, mirror.data)

    @contextmanager
    def _real(self) -> Iterator[None]:
        """To catch up, the call runs on the context as it was, and leaves it as it is."""
        self._ran = True
        if self._over and self.detach:
            self.detach()
            self._mirrors = []
        kept = [mirror.read() for mirror in self._mirrors]
        for mirror, now in zip(self._mirrors if self._over else (), kept, strict=False):
            mirror.push(now, mirror.start)
        try:
            yield
        finally:
            for mirror, before in zip(self._mirrors, kept, strict=True):
                if self._over:
                    mirror.push(mirror.read(), before)
                else:
                    _carry(before, mirror.read(), mirror.data)

    def view(self, value: Any) -> Any:
        if type(value) is dict and "configurable" in value:
            return _config(self, value)
        views = (_VIEWS.get(home_of(cls)) for cls in type(value).__mro__)
        if (view := next(filter(None, views), None)) and id(value) not in self._views:
            self._views[id(value)] = view(self, value)
        return self._views.get(id(value), value)

    def mirror(
        self, read: Callable[[], Mapping[str, Any]], put: Callable[[str, Any], object]
    ) -> Args:
        """A copy of data that only the framework's methods may change, kept in step with it."""
        self._mirrors.append(mirror := _Mirror(read, put))
        return mirror.data

    def unreplayable(self, read: Callable[[], Mapping[str, Any]]) -> Args:
        """Data whose every change is refused when recording, as a value that can't be stored is."""
        return self.mirror(lambda: {key: [_Held(item)] for key, item in read().items()}, _ignore)


class _Held:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and self.value == other.value


class _Mirror:
    def __init__(
        self, read: Callable[[], Mapping[str, Any]], put: Callable[[str, Any], object]
    ) -> None:
        self._read, self._put = read, put
        self.start, self.data = self.read(), self.read()

    def read(self) -> Args:
        return {key: _copied(value) for key, value in self._read().items()}

    def push(self, old: Args, new: Args) -> None:
        """Make in the framework the changes that lead from `old` to `new`."""
        if changed := _changed(old, new):
            _carry(old, new, now := self.read())
            for key in changed:
                self._put(key, now.get(key, _GONE))


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else value


def _changed(old: Args, new: Args) -> list[str]:
    return [key for key in old | new if [old.get(key, _GONE)] != [new.get(key, _GONE)]]


def _carry(old: Args, new: Args, target: Args) -> None:
    """Only what differs is touched, since another call may have changed the rest."""
    for key in _changed(old, new):
        was, now, held = old.get(key), new.get(key), target.get(key)
        if key not in new:
            target.pop(key, None)
        elif type(was) is type(now) is type(held) is dict:
            _carry(was, now, held)
        elif type(was) is type(now) is type(held) is list and now[: len(was)] == was:
            held += _copied(now[len(was) :])
        else:
            target[key] = _copied(now)


def _ignore(key: str, value: Any) -> None:
    pass


def home_of(cls: type) -> tuple[str, str]:
    """A class's package and name, by which it is told without importing its framework."""
    first, *rest = str(cls.__module__).split(".")
    return f"google.{rest[0]}" if first == "google" and rest else first, cls.__name__


def _config(injected: Injected, config: Args) -> Args:
    def own(part: str) -> Args:
        items = (config.get(part) or {}).items()
        return {k: v for k, v in items if not k.startswith(("__", "langgraph_", "checkpoint_"))}

    return {"configurable": own("configurable"), "metadata": own("metadata")}


def _graph_runtime(injected: Injected, runtime: Any) -> SimpleNamespace:
    parts = (name for name in ("context", "state", "config", "store") if hasattr(runtime, name))
    return SimpleNamespace(**{name: injected.view(getattr(runtime, name)) for name in parts})


def _graph_store(injected: Injected, store: Any) -> Args:
    """One on a server is watched as any client is."""

    def read() -> Args:
        spaces = list(store._data.items())
        return {
            "\t".join([*space, k]): v.value for space, items in spaces for k, v in items.items()
        }

    def put(path: str, value: Any) -> None:
        *space, key = path.split("\t")
        store.put(tuple(space), key, None if value is _GONE else value)

    return injected.mirror(read, put)


def _adk(injected: Injected, context: Any) -> SimpleNamespace:
    call, actions = context.function_call_id, context.actions
    if confirmation := context.tool_confirmation:
        injected.answers["*confirmation"] = confirmation.model_dump()

    def read() -> Args:
        names = "transfer_to_agent", "escalate", "skip_summarization"
        asked = actions.requested_tool_confirmations.get(call)
        confirm = asked and {"hint": asked.hint, "payload": asked.payload}
        return {name: getattr(actions, name) for name in names} | {"confirm": confirm}

    def act(name: str, value: Any) -> None:
        if name != "confirm":
            setattr(actions, name, value)
        elif value:
            context.request_confirmation(**value)

    def put(key: str, value: Any) -> None:
        context.state[key] = value

    def detach() -> None:  # its changes are part of the session's history by now
        context._event_actions = type(actions)()
        context._state = type(context.state)(_copied(start), {})

    state = injected.mirror(context.state.to_dict, put)
    start, injected.detach = _copied(state), detach
    return SimpleNamespace(
        state=state,
        user_id=context.user_id,
        agent_name=context.agent_name,
        session=SimpleNamespace(state=state, user_id=context.user_id),
        actions=injected.mirror(read, act),
        artifacts=injected.unreplayable(lambda: actions.artifact_delta),
        credentials=injected.unreplayable(lambda: actions.requested_auth_configs),
    )


def _strands_agent(injected: Injected, agent: Any) -> SimpleNamespace:
    def put(key: str, value: Any) -> None:
        agent.state.delete(key) if value is _GONE else agent.state.set(key, value)

    return SimpleNamespace(
        name=agent.name,
        state=injected.mirror(agent.state.get, put),
        interrupts=injected.unreplayable(lambda: agent._interrupt_state.interrupts),
    )


def _strands(injected: Injected, context: Any) -> SimpleNamespace:
    agent = injected.view(context.agent)
    return SimpleNamespace(agent=agent, invocation_state=context.invocation_state)


def _workflow(injected: Injected, context: Any) -> SimpleNamespace:
    def read() -> Args:
        state = _finish(context.store.get_state())
        return dict(getattr(state, "_data", None) or vars(state))

    def put(key: str, value: Any) -> None:
        _finish(context.store.set(key, None if value is _GONE else value))

    return SimpleNamespace(store=injected.mirror(read, put))


def _finish(coroutine: Any) -> Any:
    """A workflow's store in memory is async only in form."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    coroutine.close()
    raise SandboxError(
        "This workflow's store is busy or is not in memory, so what a tool does to it can't be "
        "replayed. Leave the tools that take a Context unwrapped."
    )


def _attributes(*names: str) -> Callable[[Injected, Any], SimpleNamespace]:
    return lambda _, context: SimpleNamespace(**{name: getattr(context, name) for name in names})


_VIEWS: dict[tuple[str, str], Callable[[Injected, Any], Any]] = {
    ("pydantic_ai", "RunContext"): _attributes("deps", "prompt", "retry"),
    ("agents", "RunContextWrapper"): _attributes("context"),
    ("langgraph", "ToolRuntime"): _graph_runtime,
    ("langgraph", "Runtime"): _graph_runtime,
    ("langgraph", "InMemoryStore"): _graph_store,
    ("google.adk", "ToolContext"): _adk,
    ("google.adk", "Context"): _adk,
    ("strands", "ToolContext"): _strands,
    ("strands", "Agent"): _strands_agent,
    ("workflows", "Context"): _workflow,
}
_FILLED = {*_VIEWS, ("langchain_core", "RunnableConfig")} - {("langgraph", "InMemoryStore")}
_PACKAGES = {package for package, _ in _FILLED}


def context_parameters(fn: Any) -> list[str]:
    """Those of a plain function that a framework will fill, once it makes a tool of it."""
    if not any(package in sys.modules for package in _PACKAGES):
        return []
    function = inspect.unwrap(getattr(fn, "__func__", fn))
    if not inspect.isfunction(function) or kind_of(function).endswith("stream"):
        return []
    hints = hints_of(function)
    found = [name for name, hint in hints.items() if name != "return" and _is_context(hint)]
    by_name = "google.adk" in sys.modules and "tool_context" in signature_of(fn).parameters
    return found or ["tool_context"] * by_name


def _is_context(hint: Any) -> bool:
    kinds = (get_origin(one) or one for one in (hint, *get_args(hint)))
    return any(home_of(cls) in _FILLED for kind in kinds for cls in getattr(kind, "__mro__", ()))

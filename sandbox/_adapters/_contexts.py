"""What each framework injects into a call, shown to the core as plain data of the same shape.

The core matches what a tool reads in such a view, and replays what it changes there. A view holds
the whole context, less what is named here as harmless. Where a tool asks it for something that it
lacks, such as a method, all of it counts.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from types import FunctionType, SimpleNamespace
from typing import Any, get_args, get_origin
from urllib.parse import unquote

from sandbox._adapters._mirrors import GONE, Acts, Mirror, NotReplayable, copied
from sandbox._errors import SandboxError
from sandbox._inspect.attributes import attributes_of, by_class, identical
from sandbox._inspect.signatures import hints_of, kind_of, signature_of
from sandbox._protocols import Args, IfNamed, Router
from sandbox._shapes import with_fields

Real = Callable[[Args], Any]

# What differs from run to run or only reports on the run, and is no reason for an answer.
_HARMLESS = re.compile(
    r"((run|thread|conversation|invocation|task|interaction|\w*call|provider_response)_)?id"
    r"|\w*timestamp|\w+_time|duration|deadline|history_digest|thought_signature|callbacks"
    r"|(langgraph_)?checkpoint_\w+|provider_(details|url)|(response|usage)_metadata|event_loop_\w+"
    r"|long_running_tool_ids|tracer|telemetry_context|in_flight|pending_messages|parent_ctx"
    r"|stream_writer|heartbeat|emit\w*"
)
_PROGRESS = re.compile(r"usage|retries|run_step|context_window_used|langgraph_(step|triggers|path)")
_ASKS = re.compile(
    r"(is|get|list|search)_\w+|load_(artifact|credential)|tool_name_for_kind|attributed_to"
    r"|merge|override|patch_execution_info"
)
_PACKAGES = re.compile(r"agents|openai|pydantic_ai|lang(chain|graph)\w*|starlette|google.*|strands")
_MACHINES = re.compile(r"\w*(Agent|Model|Tool|Toolset|Capability|Manager)")
_MESSAGE_TYPES = re.compile(r"function(_call\w*)?|tool_(call|use)|message|reasoning")


class Injected:
    """What a framework gave one call, by parameter. The call goes to the router through it."""

    def __init__(self, given: Args) -> None:
        self.given = given
        self.answers: Args = {}  # a person's, which join the call's arguments
        self.detach: Callable[[], None] | None = None  # cuts a spent context off from its run
        self._ties: list[Mirror | Acts] = []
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
            for tie in () if self._ran else self._ties:
                tie.replay()

    @contextmanager
    def _real(self) -> Iterator[None]:
        self._ran = True
        if self._over and self.detach:
            self.detach()
            self._ties = []
        with ExitStack() as stack:
            for tie in self._ties:
                stack.enter_context(tie.real(again=self._over))
            yield

    def view(self, value: Any) -> Any:
        if type(value) is dict and "configurable" in value:
            return _config(value)
        views = (_VIEWS.get(home_of(cls)) for cls in type(value).__mro__)
        if view := next(filter(None, views), None):
            if id(value) not in self._views:
                self._views[id(value)] = view(self, value)
            return self._views[id(value)]
        return _state(value)

    def whole(self, context: Any, /, *replayed: str, **parts: Any) -> SimpleNamespace:
        """The view of a call's own context. `parts` stand in for the members of those names.

        `replayed` are the methods that do no harm when a replay calls them as the tool did.
        """
        methods = [name for name in _members(type(context), FunctionType) if name not in parts]
        acts = [
            name for name in methods if not (_ASKS.fullmatch(name) or _HARMLESS.fullmatch(name))
        ]
        if acts:
            self._ties.append(tie := Acts(context, acts, replayed))
            parts |= tie.data
        harmless = dict.fromkeys(filter(_HARMLESS.fullmatch, methods))
        return SimpleNamespace(**_shown(_fields(context, but=parts)) | harmless | parts)

    def mirror(
        self,
        read: Callable[[], Mapping[str, Any]],
        put: Callable[[str, Any], object],
        into: Args | None = None,
    ) -> Args:
        self._ties.append(mirror := Mirror(read, put, {} if into is None else into))
        return mirror.data

    def unchanged(self, kept: Sized) -> Args:
        """Stops the recording of a call that adds to what the framework keeps, such as messages."""
        mark = NotReplayable()
        return self.mirror(lambda: {str(len(kept)): [mark]}, lambda key, value: None)


def home_of(cls: type) -> tuple[str, str]:
    """A class's package and name, by which it is told without importing its framework."""
    first, *rest = str(cls.__module__).split(".")
    return f"google.{rest[0]}" if first == "google" and rest else first, cls.__name__


@by_class
def homes(kind: type) -> list[str]:
    """The names of a class and its ancestors, of those that a framework defines."""
    return [name for package, name in map(home_of, kind.__mro__) if _PACKAGES.fullmatch(package)]


def _members(kind: type, sort: type) -> list[str]:
    members = {name: member for cls in kind.__mro__[::-1] for name, member in vars(cls).items()}
    return [name for name, member in members.items() if type(member) is sort and name[0] != "_"]


def _fields(value: Any, but: Args) -> Args:
    """An object's public attributes and properties."""
    fields = {k: v for k, v in attributes_of(value).items() if k[0] != "_" and k not in but}
    for name in _members(type(value), property):
        if _HARMLESS.fullmatch(name):
            fields[name] = None
        elif name not in but and not hasattr(getattr(type(value), name).fget, "__deprecated__"):
            with suppress(Exception):  # it has no value in this kind of run
                fields[name] = getattr(value, name)
    return fields


def _shown(fields: Args, show: Callable[[Any], Any] | None = None) -> Args:
    def shown(name: str, value: Any) -> Any:
        if _PROGRESS.fullmatch(name) and homes(type(value)):
            return SimpleNamespace(**{k: IfNamed(v) for k, v in _fields(value, {}).items()})
        if _PROGRESS.fullmatch(name):
            return IfNamed(value)
        return None if _HARMLESS.fullmatch(name) else (show or _plain)(value)

    return {name: shown(name, value) for name, value in fields.items()}


def _plain(value: Any) -> Any:
    """What a framework holds, as data. The user's own objects in it stay themselves."""
    kind = type(value)
    if kind in (list, tuple):
        items = list(map(_plain, value))
        return value if identical(items, value) else kind(items)
    if kind is dict:
        is_message = "toolUseId" in value or "role" in value
        is_message |= type(value.get("type")) is str and bool(
            _MESSAGE_TYPES.fullmatch(value["type"])
        )
        ids = ("id", "call_id", "tool_call_id", "toolUseId", "tracking_id") if is_message else ()
        entries = {key: _plain(item) for key, item in value.items() if key not in ids}
        return value if identical(entries.values(), value.values()) else entries
    if not homes(kind) or isinstance(value, Enum | str):
        return value
    fields = {name: item for name, item in attributes_of(value).items() if name[0] != "_"}
    is_record = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "model_fields")
    if not is_record or any(map(_MACHINES.fullmatch, homes(kind))):
        fields = {
            name: item for name, item in fields.items() if isinstance(item, str | int | float)
        }
        for name in "name", "model_name", "system_prompt", "identity", "permissions":
            with suppress(Exception):
                fields[name] = getattr(value, name)
    return SimpleNamespace(**{"kind": kind.__name__} | copied(_shown(fields)))


def _state(value: Any) -> Any:
    """A graph's state or a part of it, which is the user's own but for its messages."""

    def plain(part: Any) -> Any:
        first = part[0] if type(part) is list and part else part
        return _plain(part) if "BaseMessage" in homes(type(first)) else part

    fields = value if type(value) is dict else attributes_of(value)
    changed = {name: shown for name, part in fields.items() if (shown := plain(part)) is not part}
    return with_fields(value, changed) if changed else plain(value)


def _config(config: Args) -> Args:
    def part(settings: Any) -> Any:
        if type(settings) is not dict:
            return settings
        own = {name: value for name, value in settings.items() if not name.startswith("__")}
        graphs = {k: v for k, v in own.items() if k.startswith(("langgraph_", "checkpoint_"))}
        return {k: v for k, v in own.items() if k not in ("thread_id", "run_id")} | _shown(graphs)

    return {"metadata": {}} | _shown(config, part)


def _graph_runtime(injected: Injected, runtime: Any) -> SimpleNamespace:
    parts = (name for name in ("state", "config", "store") if hasattr(runtime, name))
    views = {name: injected.view(getattr(runtime, name)) for name in parts}
    return injected.whole(runtime, context=runtime.context, **views)


def _graph_store(injected: Injected, store: Any) -> SimpleNamespace:
    """One on a server is watched as any client is."""

    def read() -> Args:
        spaces = list(store._data.items())
        items = {"\t".join([*space, k]): v.value for space, held in spaces for k, v in held.items()}
        return items | dict.fromkeys(["put", "aput", "delete", "adelete"])  # which read nothing

    def put(path: str, value: Any) -> None:
        *space, key = path.split("\t")
        store.put(tuple(space), key, None if value is GONE else value)

    injected.mirror(read, put, vars(view := SimpleNamespace()))
    return view


def _pydantic_ai(injected: Injected, context: Any) -> SimpleNamespace:
    history = injected.unchanged(context.messages)
    return injected.whole(context, "enqueue", deps=context.deps, history=history)


def _openai(injected: Injected, context: Any) -> SimpleNamespace:
    """Calls may share this context, so it is watched by its approvals and not by its methods."""
    approves = dict.fromkeys(
        ["approve_tool", "reject_tool"], injected.unchanged(context._approvals)
    )
    return injected.whole(context, context=context.context, **approves)


def _adk(injected: Injected, context: Any) -> SimpleNamespace:
    call, actions = context.function_call_id, context.actions
    if confirmation := context.tool_confirmation:
        injected.answers["*confirmation"] = confirmation.model_dump()

    def read() -> Args:
        fields = dict(actions)
        asked = fields.pop("requested_tool_confirmations").get(call)
        return fields | {"confirm": asked and {"hint": asked.hint, "payload": asked.payload}}

    def act(name: str, value: Any) -> None:
        if name == "state_delta":  # which also has the keys that were set to what they were
            context.state.update(value)
        elif name != "confirm":
            setattr(actions, name, value)
        elif value:
            context.request_confirmation(**value)

    def detach() -> None:  # its changes are part of the session's history by now
        context._event_actions = type(actions)()
        context._state = type(context.state)(copied(start), {})

    state = injected.mirror(context.state.to_dict, context.state.__setitem__)
    start, injected.detach = copied(state), detach
    session = SimpleNamespace(**vars(_plain(context.session)) | {"state": state})
    parts = {"state": state, "session": session, "actions": injected.mirror(read, act)}
    return injected.whole(context, request_confirmation=None, **parts | _adk_services(context))


def _adk_services(context: Any) -> Args:
    """What the methods that ask a service in memory can find. Any other is watched as a client."""
    run, session = context._invocation_context, context.session
    artifacts = {}
    for path, versions in getattr(run.artifact_service, "artifacts", {}).items():
        *owner, scope, name = map(unquote, path.split("/", 3))
        if owner == [session.app_name, session.user_id] and scope in ("user", session.id):
            artifacts[name] = [_plain(version.data) for version in versions]
    parts: Args = dict.fromkeys(["load_artifact", "get_artifact_version"], artifacts)
    parts["list_artifacts"] = sorted(artifacts)
    if (memory := getattr(run.memory_service, "_session_events", None)) is None:
        return parts | dict.fromkeys(n for n in dir(context) if n.endswith("_memory"))
    remembered = memory.get((session.app_name, session.user_id), {})
    return parts | {"search_memory": _plain(list(remembered.values()))}


def _strands_agent(injected: Injected, agent: Any) -> SimpleNamespace:
    def put(key: str, value: Any) -> None:
        agent.state.delete(key) if value is GONE else agent.state.set(key, value)

    return SimpleNamespace(
        **vars(_plain(agent)),
        state=injected.mirror(agent.state.get, put),
        messages=_plain(agent.messages),
        history=injected.unchanged(agent.messages),
    )


def _strands(injected: Injected, context: Any) -> SimpleNamespace:
    state = context.invocation_state

    def read() -> Args:
        loops = ("agent", "model", "messages", "tool_config", "system_prompt")
        return {
            k: v for k, v in state.items() if k not in loops and not k.startswith("event_loop_")
        }

    def put(key: str, value: Any) -> None:
        state.pop(key) if value is GONE else state.update({key: value})

    agent = injected.view(context.agent)
    return injected.whole(context, agent=agent, invocation_state=injected.mirror(read, put))


def _workflow(injected: Injected, context: Any) -> SimpleNamespace:
    def read() -> Args:
        state = _finish(context.store.get_state())
        return dict(getattr(state, "_data", None) or vars(state))

    def put(key: str, value: Any) -> None:
        _finish(context.store.set(key, None if value is GONE else value))

    return SimpleNamespace(store=injected.mirror(read, put), write_event_to_stream=None)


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


_VIEWS: dict[tuple[str, str], Callable[[Injected, Any], Any]] = {
    ("pydantic_ai", "RunContext"): _pydantic_ai,
    ("agents", "RunContextWrapper"): _openai,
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


def context_parameters(fn: Any) -> list[str]:
    """Those of a plain function that a framework will fill, once it makes a tool of it."""
    if not any(package in sys.modules for package, _ in _FILLED):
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

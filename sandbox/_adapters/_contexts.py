"""What each framework injects into a call, as a view in which the core sees all that a tool reads.

Where a tool asks a view for something that it lacks, such as a method, all of it counts. What a
tool changes there is replayed, and a tie carries that between the view and the framework.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from types import FunctionType, SimpleNamespace
from typing import Any, get_args, get_origin
from urllib.parse import unquote

from sandbox._adapters._ties import GONE, Acts, Mirror, NotReplayable
from sandbox._adapters._views import HARMLESS, copied, homes, members, plain, public, shown
from sandbox._errors import SandboxError
from sandbox._inspect.attributes import attributes_of
from sandbox._inspect.signatures import hints_of, kind_of, signature_of
from sandbox._protocols import Args, IfNamed, Router
from sandbox._shapes import with_fields

Real = Callable[[Args], Any]

_ASKS = re.compile(  # the methods of a context that change nothing
    r"(is|get|list|search)_\w+|load_(artifact|credential)|tool_name_for_kind|attributed_to"
    rf"|merge|override|patch_execution_info|{HARMLESS.pattern}"
)
# What an agent's loop keeps for itself among the user's entries.
_OF_STRANDS = re.compile(r"agent|model|messages|tool_config|system_prompt|event_loop_\w+")
_OF_LLAMA_INDEX = re.compile(r"memory|scratchpad|current_(tool_calls|reasoning)|num_\w+")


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
        if not (view := _view_for(type(value))):
            return _state(value)
        if id(value) not in self._views:
            self._views[id(value)] = view(self, value)
        return self._views[id(value)]

    def whole(self, context: Any, /, *replayed: str, **parts: Any) -> SimpleNamespace:
        """The view of a call's own context. `parts` stand in for the members of those names.

        `replayed` are the methods that do no harm when a replay calls them as the tool did.
        """
        methods = [name for name in members(type(context), FunctionType) if name not in parts]
        if acts := [name for name in methods if not _ASKS.fullmatch(name)]:
            self._ties.append(tie := Acts(context, acts, replayed))
            parts |= tie.data
        harmless = dict.fromkeys(filter(HARMLESS.fullmatch, methods))
        return SimpleNamespace(**shown(public(context, but=parts)) | harmless | parts)

    def mirror(
        self, read: Callable[[], Mapping[str, Any]], put: Callable[[str, Any], object], into: Args
    ) -> Args:
        self._ties.append(Mirror(read, put, into))
        return into

    def unchanged(self, kept: Sized) -> Args:
        """Stops the recording of a call that adds to what the framework keeps, such as messages."""
        mark = NotReplayable()
        return self.mirror(lambda: {str(len(kept)): [mark]}, lambda key, value: None, {})


def _state(value: Any) -> Any:
    """A graph's state or a part of it, which is the user's own but for its messages."""

    def view(part: Any) -> Any:
        first = part[0] if type(part) is list and part else part
        return plain(part) if "langchain.BaseMessage" in homes(type(first)) else part

    fields = value if type(value) is dict else attributes_of(value)
    changed = {name: new for name, part in fields.items() if (new := view(part)) is not part}
    return with_fields(value, changed) if changed else view(value)


def _config(config: Args) -> Args:
    def view(settings: Args) -> Args:
        own = {k: v for k, v in settings.items() if not re.match(r"__|(thread|run)_id$", k)}
        return own | shown({k: own[k] for k in own if k.startswith(("langgraph_", "checkpoint_"))})

    return shown(config) | {
        part: view(config.get(part) or {}) for part in ("configurable", "metadata")
    }


def _graph_runtime(injected: Injected, runtime: Any) -> SimpleNamespace:
    parts = (name for name in ("state", "config", "store") if hasattr(runtime, name))
    views = {name: injected.view(getattr(runtime, name)) for name in parts}
    return injected.whole(runtime, context=runtime.context, **views)


def _graph_store(injected: Injected, store: Any) -> SimpleNamespace:
    """One on a server is watched as any client is."""

    def read() -> Args:
        spaces = dict(store._data).items()
        return {"\t".join([*space, k]): v.value for space, held in spaces for k, v in held.items()}

    def put(path: str, value: Any) -> None:
        *space, key = path.split("\t")
        store.put(tuple(space), key, None if value is GONE else value)

    view = SimpleNamespace(put=None, aput=None, delete=None, adelete=None)  # these read nothing
    injected.mirror(read, put, vars(view))
    return view


def _pydantic_ai(injected: Injected, context: Any) -> SimpleNamespace:
    history = injected.unchanged(context.messages)
    return injected.whole(context, "enqueue", deps=context.deps, history=history)


def _openai(injected: Injected, context: Any) -> SimpleNamespace:
    """Calls may share this context, so it is watched by its approvals and not by its methods."""
    same = injected.unchanged(context._approvals)
    return injected.whole(context, context=context.context, approve_tool=same, reject_tool=same)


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

    state = injected.mirror(context.state.to_dict, context.state.__setitem__, {})
    start, injected.detach = copied(state), detach
    session = SimpleNamespace(**vars(plain(context.session)) | {"state": state})
    parts = {"state": state, "session": session, "actions": injected.mirror(read, act, {})}
    return injected.whole(context, request_confirmation=None, **parts | _adk_services(context))


def _adk_services(context: Any) -> Args:
    """What the methods that ask a service in memory can find. Any other is watched as a client."""
    run, session = context._invocation_context, context.session
    artifacts = {}
    for path, versions in getattr(run.artifact_service, "artifacts", {}).items():
        *owner, scope, name = map(unquote, path.split("/", 3))
        if owner == [session.app_name, session.user_id] and scope in ("user", session.id):
            artifacts[name] = [plain(version.data) for version in versions]
    parts: Args = dict.fromkeys(["load_artifact", "get_artifact_version"], artifacts)
    parts["list_artifacts"] = sorted(artifacts)
    if (memory := getattr(run.memory_service, "_session_events", None)) is None:
        return parts | dict.fromkeys(n for n in dir(context) if n.endswith("_memory"))
    remembered = memory.get((session.app_name, session.user_id), {})
    return parts | {"search_memory": plain(list(remembered.values()))}


def _strands_agent(injected: Injected, agent: Any) -> SimpleNamespace:
    def put(key: str, value: Any) -> None:
        agent.state.delete(key) if value is GONE else agent.state.set(key, value)

    state, history = injected.mirror(agent.state.get, put, {}), injected.unchanged(agent.messages)
    parts = {"state": state, "messages": plain(agent.messages), "history": history}
    return SimpleNamespace(**vars(plain(agent)) | parts)


def _strands(injected: Injected, context: Any) -> SimpleNamespace:
    state = context.invocation_state

    def read() -> Args:
        return {key: value for key, value in state.items() if not _OF_STRANDS.fullmatch(key)}

    def put(key: str, value: Any) -> None:
        state.pop(key) if value is GONE else state.update({key: value})

    agent = injected.view(context.agent)
    return injected.whole(context, agent=agent, invocation_state=injected.mirror(read, put, {}))


def _workflow(injected: Injected, context: Any) -> SimpleNamespace:
    def read(*, own: bool = True) -> Args:
        state = _finish(context.store.get_state())
        entries = (getattr(state, "_data", None) or vars(state)).items()
        return {key: value for key, value in entries if own != bool(_OF_LLAMA_INDEX.fullmatch(key))}

    def put(key: str, value: Any) -> None:
        _finish(context.store.set(key, None if value is GONE else value))

    loops = {key: IfNamed(value) for key, value in read(own=False).items()}
    return SimpleNamespace(store=injected.mirror(read, put, loops), write_event_to_stream=None)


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


_VIEWS: dict[str, Callable[[Injected, Any], Any]] = {
    "pydantic_ai.RunContext": _pydantic_ai,
    "agents.RunContextWrapper": _openai,
    "langchain.ToolRuntime": _graph_runtime,
    "langchain.Runtime": _graph_runtime,
    "langchain.InMemoryStore": _graph_store,
    "google.adk.ToolContext": _adk,
    "google.adk.Context": _adk,
    "strands.ToolContext": _strands,
    "strands.Agent": _strands_agent,
    "llama_index.Context": _workflow,
}


def _view_for(kind: type) -> Callable[[Injected, Any], Any] | None:
    return next(filter(None, map(_VIEWS.get, homes(kind))), None)


def context_parameters(fn: Any) -> list[str]:
    """Those of a plain function that a framework will fill, once it makes a tool of it."""
    packages = ("pydantic_ai", "agents", "langchain_core", "google.adk", "strands", "workflows")
    if sys.modules.keys().isdisjoint(packages):
        return []
    function = inspect.unwrap(getattr(fn, "__func__", fn))
    if not inspect.isfunction(function) or kind_of(function).endswith("stream"):
        return []
    found = [name for name, hint in hints_of(function).items() if name != "return" and _fills(hint)]
    by_name = "google.adk" in sys.modules and "tool_context" in signature_of(fn).parameters
    return found or ["tool_context"] * by_name


def _fills(hint: Any) -> bool:
    kinds = (get_origin(one) or one for one in (hint, *get_args(hint)))
    return any(
        _view_for(kind) not in (None, _graph_store) or "langchain.RunnableConfig" in homes(kind)
        for kind in kinds
        if isinstance(kind, type)
    )

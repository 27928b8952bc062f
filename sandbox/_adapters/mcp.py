"""The official MCP SDK: a client whose calls go through the sandbox."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mcp import Client, ClientSession, ConnectionClosedError, MCPError, RequestTimeoutError, types
from mcp.client.context import ClientRequestContext
from pydantic import BaseModel

from sandbox._adapters import mcp_results as results
from sandbox._errors import CassetteError, CassetteMiss, SandboxError, run_with
from sandbox._protocols import Args, Router
from sandbox._redaction import find_placeholder

Ask = Callable[[types.ElicitRequest], Awaitable[Any]]
Model = TypeVar("Model", bound=BaseModel)

MAX_PAGES = 1000
NOT_A_TOOL = {"\0request": True}  # marks the calls that are no tool's
_ASKED = "*asked"  # in a stored result: each question that the tool put to the user, and the answer


class Read(NamedTuple):
    method: str
    result: type[BaseModel]
    params: type[BaseModel] = types.PaginatedRequestParams


READ_BY = ("cursor", "uri", "name", "arguments")  # what a read is matched on
# By the client's method.
READS = {
    "list_resources": Read("resources/list", types.ListResourcesResult),
    "list_resource_templates": Read("resources/templates/list", types.ListResourceTemplatesResult),
    "read_resource": Read(
        "resources/read", types.ReadResourceResult, types.ReadResourceRequestParams
    ),
    "list_prompts": Read("prompts/list", types.ListPromptsResult),
    "get_prompt": Read("prompts/get", types.GetPromptResult, types.GetPromptRequestParams),
}


def wrap(client: Any, router: Router) -> Any:
    return _Sandboxed(client, Tools(router))


class _Sandboxed:
    """What is not a tool's call, or a read that a call may have changed, reaches the original."""

    def __init__(self, client: Client | ClientSession, tools: "Tools") -> None:
        self.__client, self.__tools = client, tools

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__client)

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self).get("_Sandboxed__client"), name)
        if name in READS:
            return partial(self.__read, READS[name], found)
        return _Sandboxed(found, self.__tools) if name == "session" else found

    async def __aenter__(self) -> "_Sandboxed":
        await self.__client.__aenter__()
        return self

    async def __aexit__(self, *details: Any) -> bool | None:
        return await self.__client.__aexit__(*details)

    async def call_tool(
        self, name: str, arguments: dict[str, Any] | None = None, *more: Any, **options: Any
    ) -> Any:
        client, tools = self.__client, self.__tools
        inspect.signature(client.call_tool).bind(name, arguments, *more, **options)
        session = client.session if isinstance(client, Client) else client
        if name not in tools:
            tools.declare(await list_all(session), source=session)

        async def send(arguments: Args | None) -> Any:
            return await client.call_tool(name, arguments, *more, **options)

        async def ask(request: types.ElicitRequest) -> Any:
            context = ClientRequestContext(session=session, request_id=name, meta=None)
            return await type(session).dispatch_input_request(session, context, request)

        injected = {"_meta": options.get("meta")}
        return await tools.call(name, copy.deepcopy(arguments), send, session, ask, injected)

    async def __read(self, read: Read, send: Any, *positional: Any, **keywords: Any) -> Any:
        if not self.__tools.written:  # so the server is as it was when recording
            return await send(*positional, **keywords)
        given = inspect.signature(send).bind(*positional, **keywords).arguments
        args = vars(given["params"]) if given.get("params") else given
        return await self.__tools.read(read, args, lambda: send(*positional, **keywords))


class Tools:
    """One server's tools in a sandbox, for a wrapped client and for the proxy alike."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._defaults: dict[str, Args] = {}
        self._source: object = None
        self._hinted = False
        self._read_only: set[str] = set()
        self._dialogues: list[_Dialogue] = []  # of the real calls that are under way
        self.written = False  # a call may have changed the server

    def __contains__(self, name: str) -> bool:
        return name in self._defaults

    def declare(self, listed: Sequence[types.Tool], *, source: object = None) -> None:
        """Where no tool of a server has `readOnlyHint`, effects are unknown."""
        self._source = self._source or source
        hints = [tool.annotations and tool.annotations.read_only_hint for tool in listed]
        self._hinted |= any(hint is not None for hint in hints)
        for tool in listed:
            self._declare(tool)
        self._router.check_names()

    def _declare(self, tool: types.Tool) -> None:
        read_only = bool(tool.annotations and tool.annotations.read_only_hint)
        self._defaults[tool.name] = _defaults(tool)
        self._router.declare(
            tool.name,
            source=self._source,
            parameters=tool.input_schema.get("properties") or None,
            defaults=self._defaults[tool.name],
            returns=str,
            status=results.status,
            read_only=read_only if self._hinted else None,
            content=results.payload_of,
            with_content=partial(results.with_payload, tool),
        )
        if read_only:
            self._read_only.add(tool.name)

    async def call(
        self,
        name: str,
        arguments: Args | None,
        send: Callable[[Args | None], Awaitable[object]],
        session: ClientSession | None,
        ask: Ask,
        injected: Mapping[str, Any],
    ) -> types.CallToolResult:
        """`session` leads to the real server, and `ask` to the user."""
        dialogue = _Dialogue(name, ask)

        async def run(args: Args, injected: Args) -> Args:
            with self._listening(session, dialogue):
                result = await answer_to(
                    name, lambda: send(arguments and {k: args[k] for k in arguments})
                )
            if not isinstance(result, types.CallToolResult):
                raise SandboxError(
                    f"{name} answered with a {type(result).__name__}, which can't be recorded. "
                    "Call it through a Client, which carries a call on to its result."
                )
            return results.dump(result) | ({_ASKED: dialogue.asked} if dialogue.asked else {})

        if name not in self:  # the server is the judge of a name that it did not list
            self._declare(types.Tool(name=name, input_schema={}))
        self.written |= name not in self._read_only
        args = {**self._defaults[name], **(arguments or {})}
        with _timeouts_raised():
            stored = await self._router.acall(name, run, args, injected, results.failure)
        result = _validated(types.CallToolResult, stored, name)
        if miss := await dialogue.replay(stored.get(_ASKED, [])):
            raise self._router.report(miss)
        return result

    async def read(
        self, read: Read, given: Mapping[str, Any], send: Callable[[], Awaitable[Any]]
    ) -> Any:
        """A resource or a prompt. It is no tool's result, so no fault alters it."""

        async def run(args: Args, injected: Args) -> Args:
            return results.dump(await answer_to(read.method, send))

        nothing = dict.fromkeys(
            ["contents", "resources", "resourceTemplates", "prompts", "messages"], ()
        )
        self._router.declare(
            read.method,
            source=self._source,
            read_only=True,
            content=lambda wire: None,
            with_content=lambda wire, _: wire or nothing,
        )
        args = {name: given[name] for name in READ_BY if given.get(name) is not None}
        with _timeouts_raised():
            stored = await self._router.acall(read.method, run, args, NOT_A_TOOL)
        return _validated(read.result, stored, read.method)

    @contextmanager
    def _listening(self, session: Any, dialogue: "_Dialogue") -> Iterator[None]:
        async def dispatch(context: ClientRequestContext, request: Any) -> Any:
            if not isinstance(request, types.ElicitRequest):
                return await type(session).dispatch_input_request(session, context, request)
            if len(self._dialogues) == 1:
                return await self._dialogues[0].answer(request)
            for each in self._dialogues:
                each.obstacle = "the server asked the user while several calls were under way"
            return await dialogue.ask(request)

        self._dialogues.append(dialogue)
        session.dispatch_input_request = dispatch
        try:
            with dialogue.real():
                yield
        finally:
            self._dialogues.remove(dialogue)
            if not self._dialogues:
                del session.dispatch_input_request


class _Dialogue:
    """A call's questions to the user. Its result holds only for the answers that were given."""

    def __init__(self, tool: str, ask: Ask) -> None:
        self.tool, self.ask = tool, ask
        self.asked: list[Args] = []
        self.obstacle: str | None = None
        self._ran = False
        self._answers: list[Any] = []  # the user's on replay, for when the call is caught up

    @contextmanager
    def real(self) -> Iterator[None]:
        self._refuse()
        self._ran, self.asked = True, []
        try:
            yield
        except MCPError:
            self.obstacle = "it asked the user, and then ended in a protocol error" * bool(
                self.asked
            )
            self._refuse()
            raise
        self._refuse()

    def _refuse(self) -> None:
        if self.obstacle:
            raise SandboxError(
                f"This call to {self.tool} can't be recorded or run again, since {self.obstacle}."
            )

    async def answer(self, request: types.ElicitRequest) -> Any:
        answer = self._answers.pop(0) if self._answers else await self.ask(request)
        self.asked.append({"question": results.dump(request.params), "answer": _said(answer)})
        return answer

    async def replay(self, recorded: list[Args]) -> CassetteMiss | None:
        for turn in () if self._ran else recorded:
            request = types.ElicitRequest.model_validate({"params": turn["question"]})
            self._answers.append(answer := await self.ask(request))
            if not _agree(turn["answer"], _said(answer)):
                self.obstacle = "the user's answer is not the recorded one"
                return CassetteMiss(
                    f"{self.tool} asked the user {request.params.message!r}, and was recorded with "
                    "another answer.\n  Fix: give each answer a cassette of its own, and record it "
                    f"with {run_with('record')}."
                )
        return None


def _said(answer: BaseModel) -> Args:
    return answer.model_dump(mode="json", include={"action", "content", "code"}, exclude_none=True)


def _agree(recorded: Any, now: Any) -> bool:
    if type(recorded) is dict and type(now) is dict:
        return recorded.keys() == now.keys() and all(_agree(recorded[k], now[k]) for k in now)
    return bool(recorded == now or (type(recorded) is str and find_placeholder(recorded.encode())))


class _TimedOut(BaseException):
    """Passes through the core as a cancellation does, since it is no answer of the server's."""


@contextmanager
def _timeouts_raised() -> Iterator[None]:
    try:
        yield
    except _TimedOut as timeout:
        raise timeout.args[0] from None


async def answer_to(name: str, send: Callable[[], Awaitable[Any]]) -> Any:
    """A protocol error is the server's answer. A lost connection is not, and is never recorded."""
    try:
        return await send()
    except RequestTimeoutError as error:
        raise _TimedOut(error) from None
    except Exception as error:
        answered = isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError)
        if answered or isinstance(error, SandboxError):
            raise
        raise SandboxError(
            f"The MCP server gave no usable answer to {name}: {error}. Check its log and run again."
        ) from error


def _validated(kind: type[Model], stored: Any, name: str) -> Model:
    try:
        return kind.model_validate(stored)
    except ValueError as error:
        raise CassetteError(
            f"The recording of {name} is not an MCP result. Undo any edit, redact no field "
            f'named "content" or "type", and record again. {error}'
        ) from None


async def list_all(session: ClientSession) -> list[types.Tool]:
    """A cursor is opaque, so an empty one is a cursor too. One that comes again ends the list."""
    tools: dict[str, types.Tool] = {}
    cursors: list[str | None] = [None]
    while len(cursors) <= MAX_PAGES:
        try:
            page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursors[-1]))
        except MCPError:
            if cursors[-1] != "":  # by which this server meant the end
                raise
            return list(tools.values())
        tools |= {tool.name: tool for tool in page.tools}
        if page.next_cursor in cursors:
            return list(tools.values())
        cursors.append(page.next_cursor)
    raise SandboxError(f"The MCP server's list of tools did not end within {MAX_PAGES} pages.")


def _defaults(tool: types.Tool) -> Args:
    # To many a server, null differs from an argument that was left out.
    fields = tool.input_schema.get("properties") or {}
    return {
        name: field["default"]
        for name, field in fields.items()
        if isinstance(field, dict) and field.get("default") is not None
    }

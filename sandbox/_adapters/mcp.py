"""The official MCP SDK: a client whose calls go through the sandbox."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from mcp import Client, ClientSession, ConnectionClosedError, MCPError, RequestTimeoutError, types
from mcp.client.context import ClientRequestContext
from pydantic import BaseModel

from sandbox._adapters import mcp_results as results
from sandbox._errors import CassetteError, CassetteMiss, SandboxError, run_with
from sandbox._protocols import Args, Router
from sandbox._redaction import find_placeholder

Ask = Callable[[types.ElicitRequest], Awaitable[Any]]
Send = Callable[[Args | None], Awaitable[Any]]

MAX_PAGES = 1000
NOT_A_TOOL = {"\0request": True}  # marks the calls that are no tool's
_ASKED = "*asked"  # in a stored result: each question that the tool put to the user, and the answer
READ_BY = ("cursor", "uri", "name", "arguments")  # what a read is matched on
# The client's methods that read, each with its name in the protocol and its result.
READS: dict[str, tuple[str, Any]] = {
    "list_resources": ("resources/list", types.ListResourcesResult),
    "list_resource_templates": ("resources/templates/list", types.ListResourceTemplatesResult),
    "read_resource": ("resources/read", types.ReadResourceResult),
    "list_prompts": ("prompts/list", types.ListPromptsResult),
    "get_prompt": ("prompts/get", types.GetPromptResult),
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
            return partial(self.__read, name, found)
        return _Sandboxed(found, self.__tools) if name == "session" else found

    async def __aenter__(self) -> "_Sandboxed":
        await self.__client.__aenter__()
        return self

    async def __aexit__(self, *details: Any) -> bool | None:
        return await self.__client.__aexit__(*details)

    async def call_tool(self, name: str, arguments: Any = None, *more: Any, **options: Any) -> Any:
        client, tools = self.__client, self.__tools
        inspect.signature(client.call_tool).bind(name, arguments, *more, **options)
        session = client.session if isinstance(client, Client) else client
        if name not in tools.defaults:
            tools.declare(await list_all(session), source=session)

        def send(arguments: Args | None) -> Any:
            return client.call_tool(name, arguments, *more, **options)

        context = ClientRequestContext(session=session, request_id=name, meta=None)
        ask = partial(type(session).dispatch_input_request, session, context)
        injected = {"_meta": options.get("meta")}
        return await tools.call(name, copy.deepcopy(arguments), send, session, ask, injected)

    async def __read(self, read: str, send: Any, *positional: Any, **keywords: Any) -> Any:
        given = inspect.signature(send).bind(*positional, **keywords).arguments
        args = vars(given["params"]) if given.get("params") else given
        sent = partial(send, *positional, **keywords)
        # Until a write, the server is as it was when recording.
        return await (self.__tools.read(read, args, sent) if self.__tools.written else sent())


class Tools:
    """One server's tools in a sandbox, for a wrapped client and for the proxy alike."""

    def __init__(self, router: Router) -> None:
        self.defaults: dict[str, Args] = {}  # by tool
        self.written = False  # a call may have changed the server
        self._router, self._source = router, None
        self._read_only: dict[str, bool] = {}  # where no tool has that hint, effects are unknown
        self._under_way: list[_Dialogue] = []

    def declare(self, listed: Sequence[types.Tool], *, source: Any = None) -> None:
        self._source = self._source or source
        hints = {tool.name: tool.annotations and tool.annotations.read_only_hint for tool in listed}
        self._read_only |= {name: bool(hint) for name, hint in hints.items() if hint is not None}
        for tool in listed:
            fields = tool.input_schema.get("properties") or {}
            given = {k: field.get("default") for k, field in fields.items() if type(field) is dict}
            # To many a server, null differs from an argument that was left out.
            self.defaults[tool.name] = {k: v for k, v in given.items() if v is not None}
            self._router.declare(
                tool.name,
                source=self._source,
                parameters=fields or None,
                defaults=self.defaults[tool.name],
                returns=str,
                status=results.status,
                read_only=self._read_only.get(tool.name, False) if self._read_only else None,
                content=results.payload_of,
                with_content=partial(results.with_payload, tool),
            )
        self._router.check_names()

    async def call(
        self, name: str, arguments: Args | None, send: Send, session: Any, ask: Ask, injected: Args
    ) -> Any:
        """`session` leads to the real server, and `ask` to the user."""
        dialogue = _Dialogue(name, ask, self._under_way)

        async def run(args: Args, injected: Args) -> Args:
            with dialogue.real(session):
                result = await answer_to(name, send(arguments and {k: args[k] for k in arguments}))
            if not isinstance(result, types.CallToolResult):
                raise SandboxError(
                    f"{name} answered with a {type(result).__name__}, which can't be recorded. "
                    "Call it through a Client, which carries a call on to its result."
                )
            return results.dump(result) | ({_ASKED: dialogue.asked} if dialogue.asked else {})

        if name not in self.defaults:  # the server is the judge of a name that it did not list
            self.declare([types.Tool(name=name, input_schema={})])
        self.written |= not self._read_only.get(name)
        args = self.defaults[name] | (arguments or {})
        calling = self._router.acall(name, run, args, injected, results.failure)
        stored, result = await _delivered(name, calling, types.CallToolResult)
        if miss := await dialogue.replay(stored.get(_ASKED, [])):
            raise self._router.report(miss)
        return result

    async def read(self, read: str, given: Args, send: Callable[[], Awaitable[Any]]) -> Any:
        """A resource or a prompt. It is no tool's result, so no fault alters it."""
        name, kind = READS[read]

        async def run(args: Args, injected: Args) -> Args:
            return results.dump(await answer_to(name, send()))

        parts = ("contents", "resources", "resourceTemplates", "prompts", "messages")
        self._router.declare(
            name,
            source=self._source,
            read_only=True,
            content=lambda wire: None,
            with_content=lambda wire, _: wire or dict.fromkeys(parts, ()),
        )
        args = {key: given[key] for key in READ_BY if given.get(key) is not None}
        return (await _delivered(name, self._router.acall(name, run, args, NOT_A_TOOL), kind))[1]


class _Dialogue:
    """A call's questions to the user. Its result holds only for the answers that were given."""

    def __init__(self, tool: str, ask: Ask, under_way: list["_Dialogue"]) -> None:
        self.asked: list[Args] = []
        self._tool, self._ask, self._under_way = tool, ask, under_way
        self._obstacle, self._ran = "", False
        self._answers: list[Any] = []  # the user's on replay, for when the call is caught up

    @contextmanager
    def real(self, session: Any) -> Iterator[None]:
        self._refuse()
        self._ran, self.asked = True, []
        self._under_way.append(self)
        session.dispatch_input_request = partial(self._dispatch, session)
        try:
            yield
        except MCPError:
            if self.asked:
                self._obstacle = "it asked the user, and then ended in a protocol error"
            self._refuse()
            raise
        finally:
            self._under_way.remove(self)
            if not self._under_way:
                del session.dispatch_input_request
        self._refuse()

    def _refuse(self) -> None:
        if why := self._obstacle:
            raise SandboxError(f"This call to {self._tool} can't be recorded or run again: {why}.")

    async def _dispatch(self, session: Any, context: ClientRequestContext, request: Any) -> Any:
        if not isinstance(request, types.ElicitRequest):
            return await type(session).dispatch_input_request(session, context, request)
        call, *others = self._under_way
        for each in self._under_way if others else ():
            each._obstacle = "the server asked the user while several calls were under way"
        answer = call._answers.pop(0) if call._answers else await call._ask(request)
        call.asked.append({"question": results.dump(request.params), "answer": _said(answer)})
        return answer

    async def replay(self, recorded: list[Args]) -> CassetteMiss | None:
        for turn in () if self._ran else recorded:
            request = types.ElicitRequest.model_validate({"params": turn["question"]})
            self._answers.append(answer := await self._ask(request))
            if not _agree(turn["answer"], _said(answer)):
                self._obstacle = "the user's answer is not the recorded one"
                return CassetteMiss(
                    f"{self._tool} asked the user {request.params.message!r}, and was recorded "
                    "with another answer.\n  Fix: give each answer a cassette of its own, and "
                    f"record it with {run_with('record')}."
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


async def answer_to(name: str, sending: Awaitable[Any]) -> Any:
    """A protocol error is the server's answer. A lost connection is not, and is never recorded."""
    try:
        return await sending
    except RequestTimeoutError as error:
        raise _TimedOut(error) from None
    except Exception as error:
        if isinstance(error, MCPError | SandboxError) and type(error) is not ConnectionClosedError:
            raise
        raise SandboxError(
            f"The MCP server gave no usable answer to {name}: {error}. Check its log and run again."
        ) from error


async def _delivered(name: str, calling: Awaitable[Args], kind: Any) -> tuple[Args, Any]:
    """What the sandbox gives for a call, as it is stored and as the client would give it."""
    try:
        stored = await calling
    except _TimedOut as timeout:
        raise timeout.args[0] from None
    try:
        return stored, kind.model_validate(stored)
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
            page = types.ListToolsResult(tools=[])
        tools |= {tool.name: tool for tool in page.tools}
        if page.next_cursor in cursors:
            return list(tools.values())
        cursors.append(page.next_cursor)
    raise SandboxError(f"The MCP server's list of tools did not end within {MAX_PAGES} pages.")

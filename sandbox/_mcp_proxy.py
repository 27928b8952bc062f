"""`sandbox mcp`: a stdio MCP server that stands in for another, through a sandbox."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from mcp import Client, MCPError, StdioServerParameters, stdio_server, types
from mcp.server.lowlevel import Server
from pydantic import BaseModel

from sandbox._adapters import mcp_results as results
from sandbox._adapters.mcp import Tools, answer_to, list_all
from sandbox._core.registry import Options
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._errors import CassetteError, CassetteMiss, SandboxError
from sandbox._protocols import Args, Router
from sandbox._trace import Trace
from sandbox.faults._typed import Injection

Handler = Callable[[Any, Any], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class _Read:
    method: str
    sender: str  # the Client's method
    result: type[BaseModel]
    params: type[BaseModel] = types.PaginatedRequestParams


_READS = {
    "resources": [
        _Read("resources/list", "list_resources", types.ListResourcesResult),
        _Read(
            "resources/templates/list", "list_resource_templates", types.ListResourceTemplatesResult
        ),
        _Read(
            "resources/read",
            "read_resource",
            types.ReadResourceResult,
            types.ReadResourceRequestParams,
        ),
    ],
    "prompts": [
        _Read("prompts/list", "list_prompts", types.ListPromptsResult),
        _Read("prompts/get", "get_prompt", types.GetPromptResult, types.GetPromptRequestParams),
    ],
}
_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK")]
_LISTING = "tools/list"
_NOT_A_TOOL = {"\0request": True}  # marks the calls that no fault may hit


@dataclass(frozen=True, slots=True)
class Settings:
    writes: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    injections: Sequence[Injection] = ()


class Proxy:
    """`real` is `None` in replay. `complain` hears of each error at once, as clients hide them."""

    def __init__(self, box: Sandbox, real: Client | None, complain: Callable[[str], None]) -> None:
        self._box, self._session = box, session_of(box)
        self._real, self._complain = real, complain
        self._reads = self._router(Options(writes=()))

    async def server(self, settings: Settings) -> Server[Any]:
        description = await self._describe()
        try:
            info = types.Implementation.model_validate(description["server"])
            listing = types.ListToolsResult.model_validate({"tools": description["tools"]})
            reads = [read for name in description["serves"] for read in _READS[name]]
        except (ValueError, LookupError, TypeError) as error:
            raise CassetteError(
                f"The cassette's {_LISTING} line does not describe a server ({error!r}). "
                "Record again with --mode record."
            ) from None
        options = Options(writes=settings.writes, ignore=settings.ignore)
        tools = Tools(self._router(options))
        tools.declare(listing.tools)
        for one in settings.injections:
            self._box.inject(one.tool, one.fault, calls=one.calls, rate=one.rate, where=_is_tool)
        self._session.check_names()  # now, since no other wrap will follow

        async def list_tools(context: object, params: object) -> types.ListToolsResult:
            return listing

        async def call_tool(context: object, params: types.CallToolRequestParams) -> BaseModel:
            name, arguments = params.name, params.arguments
            meta: Any = results.own_meta(params.meta) or None
            return await tools.call(
                name, arguments, lambda: self._client.call_tool(name, arguments, meta=meta), {}
            )

        server = Server(
            **dict(info),
            instructions=description.get("instructions"),
            on_list_tools=list_tools,
            on_call_tool=self._loud(call_tool),
        )
        for read in reads:
            server.add_request_handler(read.method, read.params, self._loud(self._reader(read)))
        return server

    @property
    def _client(self) -> Client:
        assert self._real is not None, "replay runs no recorded call"
        return self._real

    def _router(self, options: Options) -> Router:
        with self._session.router(options) as router:
            return router

    async def _describe(self) -> Any:
        """Asked once, before any write, so that clients may list tools in any state."""

        async def describe() -> Any:
            client, tools = self._client, []
            if client.server_capabilities.tools is not None:
                tools = await list_all(lambda cursor: client.list_tools(cursor=cursor))
            info = client.server_info or types.Implementation(name="unnamed", version="")
            offered = client.server_capabilities
            found = {
                "server": results.dump(info),
                "instructions": client.instructions,
                "serves": [name for name in _READS if getattr(offered, name) is not None],
                "tools": list(map(results.dump, tools)),
            }
            return _renamed(found, shield)

        def shield(name: str) -> str:
            # A schema names fields but holds none, so --redact must not match its keys.
            return f".{name}" if self._session.redactor.has_fields or name[:1] == "." else name

        try:
            description = await self._read(_LISTING, {}, describe)
        except CassetteMiss:
            self._box.errors.clear()
            raise CassetteError(
                f"{self._session.path} holds no MCP server. Check the path, or record "
                "it first: sandbox mcp --mode record --cassette FILE -- COMMAND..."
            ) from None
        return _renamed(description, lambda name: name.removeprefix("."))

    async def _read(self, method: str, args: Args, ask: Callable[[], Awaitable[Args]]) -> Args:
        answer: Args = await self._reads.acall(
            method, lambda *_: answer_to(method, ask), args, _NOT_A_TOOL
        )
        return answer

    def _reader(self, read: _Read) -> Handler:
        async def handle(context: object, params: BaseModel) -> BaseModel:
            args = params.model_dump(
                include={"cursor", "uri", "name", "arguments"}, exclude_none=True
            )

            async def ask() -> Args:
                return results.dump(await getattr(self._client, read.sender)(**args))

            return read.result.model_validate(await self._read(read.method, args, ask))

        return handle

    def _loud(self, handler: Handler) -> Handler:
        """A protocol error, since a model would read an error result and carry on."""

        async def handle(context: object, params: object) -> Any:
            try:
                return await handler(context, params)
            except SandboxError as error:
                message = f"{type(error).__name__}: {error}"
                if isinstance(error, CassetteMiss):
                    message += "\n  With `sandbox mcp`, these are --mode and --writes."
                self._complain(message)
                raise MCPError(types.INTERNAL_ERROR, message) from None

        return handle


def agents_trace(box: Sandbox) -> Trace:
    """The trace, less the proxy's own first call."""
    steps = [step for step in box.trace if step.tool != _LISTING]
    return Trace._of_run(lambda: steps, session_of(box).coder, session_of(box).redactor)


def _is_tool(args: Mapping[str, Any]) -> bool:
    return args.keys().isdisjoint(_NOT_A_TOOL)


def _renamed(node: Any, rename: Callable[[str], str]) -> Any:
    if type(node) is dict:
        return {rename(name): _renamed(item, rename) for name, item in node.items()}
    return [_renamed(item, rename) for item in node] if type(node) is list else node


async def serve(
    box: Sandbox, command: Sequence[str], settings: Settings, complain: Callable[[str], None]
) -> SandboxError | None:
    """Serve until the client leaves. A failure to start is raised, and a later one returned."""
    started, failure = False, None
    # The cassette is saved before the real server is stopped, which may take seconds.
    async with _connected(command if box.mode != "replay" else ()) as real:
        try:
            with box:
                server = await Proxy(box, real, complain).server(settings)
                started = True
                await _over_stdio(server)
        except SandboxError as error:  # the SDK's task groups would wrap it
            failure = error
    if failure and not started:
        raise failure
    return failure


async def _over_stdio(server: Server[Any]) -> None:
    lines: Any = _input_lines()
    try:
        async with stdio_server(stdin=lines) as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())
    except* ConnectionError:
        pass  # the client left before its last answer


@asynccontextmanager
async def _connected(command: Sequence[str]) -> AsyncIterator[Client | None]:
    if not command:
        yield None
        return
    # The client gave this process the environment that it meant for the server.
    launch = StdioServerParameters(command=command[0], args=list(command[1:]), env=dict(os.environ))
    async with AsyncExitStack() as stack:
        try:
            # Judging results against their schemas is left to the client, as without the proxy.
            real = Client(launch, cache=None, validate_tool_results=False)
            await stack.enter_async_context(real)
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise SandboxError(
                f"{command[0]} did not start as a stdio MCP server: {cause}. "
                "Check the command after `--` by running it alone."
            ) from error
        yield real


async def _input_lines() -> AsyncIterator[str]:
    """Standard input, until it closes or a signal comes. The SDK's reader can't be interrupted."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str | None]()

    def put(line: str | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lines.put_nowait, line)

    def read() -> None:
        # Not sys.stdin, whose lock the interpreter needs at exit.
        with suppress(OSError), open(0, encoding="utf-8", errors="replace", closefd=False) as file:
            for line in file:
                put(line)
        put(None)

    for number in _SIGNALS:
        signal.signal(number, lambda *_: put(None))
    threading.Thread(target=read, daemon=True).start()
    while (line := await lines.get()) is not None:
        yield line


def save_even_if_killed() -> None:
    """Go on in a child, to which a kill of this process is only a signal to save and stop.

    Call it before any thread starts. Only the child returns.
    """
    if sys.platform == "win32":
        return
    watched, held = os.pipe()
    if child := os.fork():
        for number in _SIGNALS:
            signal.signal(number, lambda received, _: os.kill(child, received))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    os.close(held)
    os.setsid()  # some clients kill the whole process group

    def watch() -> None:
        os.read(watched, 1)  # returns when the parent is gone
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()

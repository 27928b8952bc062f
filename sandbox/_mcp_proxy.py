"""`sandbox mcp`: a stdio MCP server that stands in for another, through a sandbox."""

import asyncio
import json
import os
import signal
import sys
import threading
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import anyio
from mcp import Client, MCPError, StdioServerParameters, stdio_server, types
from mcp.client import advertise
from mcp.server.lowlevel import Server
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel, ValidationError

from sandbox._adapters import mcp_results as results
from sandbox._adapters.mcp import NOT_A_TOOL, READ_BY, READS, Tools, answer_to, list_all
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._core.tools import Options
from sandbox._errors import CassetteError, CassetteMiss, SandboxError
from sandbox._protocols import Args, Router
from sandbox._text import printable
from sandbox._trace import Trace
from sandbox.faults._plan import Injection

Handler = Callable[[Any, Any], Awaitable[Any]]

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK")]
_LISTING = "tools/list"
_TASKS = "io.modelcontextprotocol/tasks"  # a server would answer with a task, and no result
_ROOTS_SECONDS = 5  # how long a server that asks for roots as it starts is kept waiting
_SETTLE_SECONDS = 0.25
_NO_ANSWER = types.ErrorData(code=types.INVALID_PARAMS, message="The client gave no answer.")
_UNNAMED = types.Implementation(name="unnamed", version="")
_ROOTS = "notifications/roots/list_changed"
_PARAMS: Args = {
    "read_resource": types.ReadResourceRequestParams,
    "get_prompt": types.GetPromptRequestParams,
}


class _Description(BaseModel):
    """Of the real server. It is the cassette's first call."""

    server: types.Implementation
    instructions: str | None = None
    serves: tuple[str, ...]
    tools: list[types.Tool]
    extensions: Args = {}


class Caller:
    """The proxy's client, to which the real server's requests for input are passed on."""

    def __init__(self, first_message: str | None) -> None:
        self._offers = types.ClientCapabilities()
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            sent = json.loads(first_message or "")["params"]  # which has them under either protocol
            named = sent.get("capabilities") or sent["_meta"][types.CLIENT_CAPABILITIES_META_KEY]
            self._offers = types.ClientCapabilities.model_validate(named)
        self._questions = asyncio.Queue[tuple[Any, asyncio.Future[Any]]]()
        self._paused: dict[str, tuple[asyncio.Future[Any], asyncio.Future[Any]]] = {}
        self._roots: Any = None
        self._has_roots = asyncio.Event()

    def callbacks(self) -> Args:
        """For the real server's client, which then offers just what this one does."""

        def relay(kind: Any) -> Handler:
            return lambda context, params: self.ask(kind(params=params))

        async def roots(context: object) -> Any:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_roots.wait(), _ROOTS_SECONDS)
            return self._roots or types.ListRootsResult(roots=[])

        offers, extensions = self._offers, []
        for name, settings in (offers.extensions or {}).items():
            with suppress(TypeError):  # a name that the protocol does not allow
                extensions += [advertise(name, settings)] if name != _TASKS else []
        return {
            "elicitation_callback": offers.elicitation and relay(types.ElicitRequest),
            "elicitation_capabilities": offers.elicitation,
            "sampling_callback": offers.sampling and relay(types.CreateMessageRequest),
            "sampling_capabilities": offers.sampling,
            "list_roots_callback": offers.roots and roots,
            "extensions": extensions,
        }

    async def pass_on_roots(self, real: Client) -> None:
        """Before a real call, since a client can be asked only in the course of one."""
        if self._offers.roots and not self._has_roots.is_set():
            self._roots = await self.ask(types.ListRootsRequest())
            self._has_roots.set()
            if real.protocol_version not in MODERN_PROTOCOL_VERSIONS:
                await real.session.send_notification(types.RootsListChangedNotification())
                await asyncio.sleep(_SETTLE_SECONDS)  # a server does not say when it has them

    async def roots_changed(self, context: object, params: object) -> None:
        self._has_roots.clear()

    async def ask(self, request: Any) -> Any:
        answer = asyncio.get_running_loop().create_future()
        self._questions.put_nowait((request, answer))
        return await answer

    async def during(self, context: Any, params: Any, work: Callable[[], Awaitable[Any]]) -> Any:
        """The result of `work`, or under the 2026 protocol a question that it has paused on."""
        if paused := self._paused.pop(getattr(params, "request_state", None) or "", None):
            task, answer = paused
            answer.set_result((params.input_responses or {}).get("input", _NO_ANSWER))
        else:
            task = asyncio.ensure_future(work())
        while True:
            question = asyncio.ensure_future(self._questions.get())
            try:
                await asyncio.wait([task, question], return_when=asyncio.FIRST_COMPLETED)
                if not question.done():
                    return task.result()
                request, answer = question.result()
                if context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    self._paused[state := uuid.uuid4().hex] = task, answer
                    asked = {"input": request}
                    return types.InputRequiredResult(input_requests=asked, request_state=state)
                answer.set_result(await _answer_of(context, request))
            except asyncio.CancelledError:
                task.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([task])
                raise
            finally:
                question.cancel()


async def _answer_of(context: Any, request: Any) -> Any:
    kinds = {"roots/list": types.ListRootsResult, "elicitation/create": types.ElicitResult}
    kind = kinds.get(request.method, types.CreateMessageResultWithTools)
    try:
        return await context.session.send_request(request, kind)
    except MCPError as error:
        return error.error


class Proxy:
    """`real` is `None` in replay."""

    def __init__(self, box: Sandbox, real: Any, caller: Caller) -> None:
        self._box, self._session, self._real, self._caller = box, session_of(box), real, caller

    async def server(self, options: Options, injections: Sequence[Injection]) -> Server[Any]:
        with (
            self._session.router(Options(writes=())) as own,
            self._session.router(options) as given,
        ):
            tools, reads = Tools(given), Tools(own)
        described = await self._describe(own)
        tools.declare(described.tools)
        for one in injections:
            self._box.inject(one.tool, one.fault, calls=one.calls, rate=one.rate, where=_is_tool)
        self._session.check_names()  # now, since no other wrap will follow

        async def list_tools(context: object, params: object) -> types.ListToolsResult:
            return types.ListToolsResult(tools=described.tools)

        def call_tool(params: types.CallToolRequestParams) -> Any:
            meta = results.own_meta(params.meta) or None
            send = partial(self._send, "call_tool", params.name, meta=meta)
            session = self._real and self._real.session
            return tools.call(params.name, params.arguments, send, session, self._caller.ask, {})

        def read(name: str, params: BaseModel) -> Any:
            args = params.model_dump(include={*READ_BY}, exclude_none=True)
            return reads.read(name, args, partial(self._send, name, **args))

        server = Server(
            **dict(described.server),
            instructions=described.instructions,
            on_list_tools=list_tools,
            on_call_tool=partial(self._loudly, call_tool),
        )
        server.extensions = described.extensions
        for name, (method, _) in READS.items():
            if method.startswith(described.serves):
                params = _PARAMS.get(name, types.PaginatedRequestParams)
                server.add_request_handler(
                    method, params, partial(self._loudly, partial(read, name))
                )
        server.add_notification_handler(
            _ROOTS, types.NotificationParams, self._caller.roots_changed
        )
        return server

    async def _send(self, method: str, *positional: Any, **keywords: Any) -> Any:
        await self._caller.pass_on_roots(self._real)
        return await getattr(self._real, method)(*positional, **keywords)

    async def _describe(self, router: Router) -> _Description:
        """Asked once, before any write, so that clients may list tools in any state."""

        async def describe() -> Any:
            real, offered = self._real, self._real.server_capabilities
            tools = [] if offered.tools is None else await list_all(real.session)
            found = {
                "server": results.dump(real.server_info or _UNNAMED),
                "instructions": real.instructions,
                "serves": [name for name in ("resources", "prompts") if getattr(offered, name)],
                "tools": list(map(results.dump, tools)),
            }
            extensions = {k: v for k, v in (offered.extensions or {}).items() if k != _TASKS}
            return _renamed(found | ({"extensions": extensions} if extensions else {}), shield)

        def shield(name: str) -> str:
            # A schema names fields but holds none, so --redact must not match its keys.
            return f".{name}" if self._session.redactor.has_fields or name[:1] == "." else name

        try:
            stored = await router.acall(
                _LISTING, lambda *_: answer_to(_LISTING, describe()), {}, NOT_A_TOOL
            )
            return _Description.model_validate(_renamed(stored, lambda k: k.removeprefix(".")))
        except (CassetteMiss, ValidationError):
            self._box.errors.clear()
            raise CassetteError(
                f"{self._session.path} holds no MCP server. Check the path, or record "
                "it first: sandbox mcp --mode record --cassette FILE -- COMMAND..."
            ) from None

    async def _loudly(self, handler: Callable[[Any], Any], context: object, params: object) -> Any:
        """A protocol error, since a model would read an error result and carry on."""
        try:
            return await self._caller.during(context, params, partial(handler, params))
        except SandboxError as error:
            message = f"{type(error).__name__}: {error}"
            if isinstance(error, CassetteMiss):
                message += "\n  With `sandbox mcp`, these are --mode and --writes."
            complain(message)  # at once, as clients hide such errors
            raise MCPError(types.INTERNAL_ERROR, message) from None


def complain(message: str) -> None:
    with suppress(OSError):  # the client may have gone
        print(printable(f"sandbox mcp: {message}"), file=sys.stderr, flush=True)


def agents_trace(box: Sandbox) -> Trace:
    """The trace, less the proxy's own first call."""
    steps = [step for step in box.trace if step.tool != _LISTING]
    return Trace._of_run(lambda: steps, session_of(box).coder, session_of(box).redactor)


def _is_tool(args: Mapping[str, Any]) -> bool:
    return args.keys().isdisjoint(NOT_A_TOOL)


def _renamed(node: Any, rename: Callable[[str], str]) -> Any:
    if type(node) is dict:
        return {rename(name): _renamed(item, rename) for name, item in node.items()}
    return [_renamed(item, rename) for item in node] if type(node) is list else node


async def serve(
    box: Sandbox, command: Sequence[str], options: Options, injections: Sequence[Injection]
) -> SandboxError | None:
    """Serve until the client leaves. A failure to start is raised, and a later one returned."""
    server, failure, lines, is_real = None, None, _input_lines(), box.mode != "replay"
    # What the real server is offered depends on what the client offers.
    caller = Caller(first := await anext(lines, None) if is_real else None)
    async with AsyncExitStack() as stack:
        real = await _connect(command, caller, stack) if is_real else None
        try:
            with box:  # which saves before the real server is stopped, as that may take seconds
                server = await Proxy(box, real, caller).server(options, injections)
                await _over_stdio(server, first, lines)
        except SandboxError as error:  # the SDK's task groups would wrap it
            failure = error
    if failure and not server:
        raise failure
    return failure


async def _over_stdio(server: Server[Any], first: str | None, rest: AsyncIterator[str]) -> None:
    async def lines() -> Any:
        if first:
            yield first
        async for line in rest:
            yield line

    try:
        async with stdio_server(stdin=lines()) as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())
    except* ConnectionError:
        pass  # the client left before its last answer


async def _connect(command: Sequence[str], caller: Caller, stack: AsyncExitStack) -> Client:
    # The client gave this process the environment that it meant for the server.
    launch = StdioServerParameters(command=command[0], args=list(command[1:]), env=dict(os.environ))
    # Judging results against their schemas is left to the client, as without the proxy.
    options: Args = {"cache": None, "validate_tool_results": False, "middleware": [_mend_schemas]}
    try:
        return await stack.enter_async_context(Client(launch, **options | caller.callbacks()))
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise SandboxError(
            f"{command[0]} did not start as a stdio MCP server: {cause}. "
            "Check the command after `--` by running it alone."
        ) from error


async def _mend_schemas(message: Any, call_next: Any) -> Any:
    """Arguments are always an object, though some servers write `{}` for a tool that takes none."""
    result = await call_next(message)
    for tool in result.get("tools", ()) if message.method == _LISTING else ():
        tool["inputSchema"] = {"type": "object"} | (tool.get("inputSchema") or {})
    return result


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

"""One session, from starting the real server to saving the cassette."""

import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from mcp import Client, StdioServerParameters, stdio_server
from mcp.server.lowlevel import Server

from sandbox._core.sandbox import Sandbox
from sandbox._errors import SandboxError
from sandbox._mcp_proxy.endings import input_lines
from sandbox._mcp_proxy.proxy import Proxy, Settings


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
    lines: Any = input_lines()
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

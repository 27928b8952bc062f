"""The official MCP SDK: a client whose `call_tool` goes through the sandbox."""

import copy
import inspect
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from mcp import Client, ClientSession, ConnectionClosedError, MCPError
from mcp.types import CallToolResult, ListToolsResult, PaginatedRequestParams, Tool

from sandbox._adapters import mcp_results as results
from sandbox._errors import CassetteError, SandboxError, SandboxWarning
from sandbox._protocols import Args, Router

MAX_PAGES = 1000
_READS = ("read_resource", "list_resources", "get_prompt")


def wrap(client: Any, router: Router) -> Any:
    if not isinstance(client, Client | ClientSession):
        raise SandboxError(
            f"Can't wrap a {type(client).__name__}. Wrap each of its sessions, or put "
            "`sandbox mcp` before each server."
        )
    return _Sandboxed(client, Tools(router))


class _Sandboxed:
    """Everything but `call_tool` reaches the original."""

    def __init__(self, client: Client | ClientSession, tools: "Tools") -> None:
        self.__client, self.__tools = client, tools

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__client)

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self).get("_Sandboxed__client"), name)
        if name in _READS and self.__tools.unsent:
            warnings.warn(
                f"{name} asks the real server, which never got the replayed call to "
                f"{self.__tools.unsent}, so its answer may be stale. Put `sandbox mcp` before the "
                "server, which records resources and prompts too.",
                SandboxWarning,
                stacklevel=2,
            )
        return _Sandboxed(found, self.__tools) if name == "session" else found

    async def __aenter__(self) -> "_Sandboxed":
        await self.__client.__aenter__()
        return self

    async def __aexit__(self, *details: Any) -> bool | None:
        return await self.__client.__aexit__(*details)

    async def call_tool(
        self, name: str, arguments: dict[str, Any] | None = None, *more: Any, **options: Any
    ) -> Any:
        client, tools, arguments = self.__client, self.__tools, copy.deepcopy(arguments)
        inspect.signature(client.call_tool).bind(name, arguments, *more, **options)
        if name not in tools:
            session = client.session if isinstance(client, Client) else client
            listed = await list_all(
                lambda cursor: session.list_tools(params=PaginatedRequestParams(cursor=cursor))
            )
            tools.declare(listed, source=session)
        return await tools.call(
            name,
            arguments,
            lambda: client.call_tool(name, arguments, *more, **options),
            {"_meta": options.get("meta")},
        )


class Tools:
    """One server's tools in a sandbox, for a wrapped client and for the proxy alike."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._defaults: dict[str, Args] = {}
        self._source: object = None
        self._hinted = False
        self._read_only: set[str] = set()
        self.unsent: str | None = None  # a replayed call that may have changed the server

    def __contains__(self, name: str) -> bool:
        return name in self._defaults

    def declare(self, listed: Sequence[Tool], *, source: object = None) -> None:
        """Where no tool of a server has `readOnlyHint`, effects are unknown."""
        self._source = self._source or source
        hints = [tool.annotations and tool.annotations.read_only_hint for tool in listed]
        self._hinted |= any(hint is not None for hint in hints)
        for tool in listed:
            self._declare(tool)
        self._router.check_names()

    def _declare(self, tool: Tool) -> None:
        read_only = bool(tool.annotations and tool.annotations.read_only_hint)
        self._router.declare(
            tool.name,
            source=self._source,
            returns=str,
            status=results.status,
            read_only=read_only if self._hinted else None,
            content=results.payload_of,
            with_content=partial(results.with_payload, tool),
        )
        self._defaults[tool.name] = _defaults(tool)
        if read_only:
            self._read_only.add(tool.name)

    async def call(
        self,
        name: str,
        arguments: Args | None,
        send: Callable[[], Awaitable[object]],
        injected: Mapping[str, Any],
    ) -> CallToolResult:
        sent = False

        async def run(args: Args, injected: Args) -> Args:
            nonlocal sent
            sent, self.unsent = True, None  # a real call comes only after catching up
            result = await answer_to(name, send)
            if not isinstance(result, CallToolResult):
                raise SandboxError(
                    f"{name} answered with a {type(result).__name__}, which can't be recorded. "
                    "Call it through a Client, which carries a call on to its result."
                )
            return results.dump(result)

        if name not in self:  # the server is the judge of a name that it did not list
            self._declare(Tool(name=name, input_schema={}))
        args = {**self._defaults[name], **(arguments or {})}
        stored = await self._router.acall(name, run, args, injected, results.failure)
        try:
            result = CallToolResult.model_validate(stored)
        except ValueError as error:
            raise CassetteError(
                f"The recording of {name} is not an MCP result. Undo any edit, redact no field "
                f'named "content" or "type", and record again. {error}'
            ) from None
        if not (sent or result.is_error or name in self._read_only):
            self.unsent = name
        return result


async def answer_to(name: str, send: Callable[[], Awaitable[Any]]) -> Any:
    """A protocol error is the server's answer. A lost connection is not, and is never recorded."""
    try:
        return await send()
    except Exception as error:
        answered = isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError)
        if answered or isinstance(error, SandboxError):
            raise
        raise SandboxError(
            f"The MCP server gave no usable answer to {name}: {error}. Check its log and run again."
        ) from error


async def list_all(page_at: Callable[[str | None], Awaitable[ListToolsResult]]) -> list[Tool]:
    tools: list[Tool] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await page_at(cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise SandboxError(f"The MCP server's list of tools did not end within {MAX_PAGES} pages.")


def _defaults(tool: Tool) -> Args:
    # To many a server, null differs from an argument that was left out.
    fields = tool.input_schema.get("properties") or {}
    return {
        name: field["default"]
        for name, field in fields.items()
        if isinstance(field, dict) and field.get("default") is not None
    }

"""One server's tools in a sandbox, for a wrapped client and for the proxy alike."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from mcp import ConnectionClosedError, MCPError
from mcp.types import CallToolResult, ListToolsResult, Tool

from sandbox._adapters.mcp import results
from sandbox._errors import CassetteError, SandboxError
from sandbox._protocols import Args, Router

MAX_PAGES = 1000


class Tools:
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

"""A client whose `call_tool` goes through the sandbox."""

import copy
import inspect
import warnings
from typing import Any

from mcp import Client, ClientSession
from mcp.types import PaginatedRequestParams

from sandbox._adapters.mcp.tools import Tools, list_all
from sandbox._errors import SandboxError, SandboxWarning
from sandbox._protocols import Router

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

    def __init__(self, client: Client | ClientSession, tools: Tools) -> None:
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

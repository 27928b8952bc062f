"""pydantic-ai: a copy of the `Tool`, or a `WrapperToolset` around the toolset."""

import copy
import dataclasses
import typing
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from pydantic_ai import RunContext, Tool, ToolReturn
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    PrefixedToolset,
    RenamedToolset,
    ToolsetTool,
    WrapperToolset,
)

from sandbox._adapters._functions import describe, returns_of
from sandbox._protocols import Args, Router

Real = Callable[[Args, RunContext[Any]], Awaitable[Any]]


def wrap(tool: Tool[Any] | AbstractToolset[Any], router: Router) -> Any:
    if isinstance(tool, AbstractToolset):
        known = _known_tools(tool)
        for name, member in known.items():
            _declare(router, name, member.function)
        return SandboxedToolset(tool, router, tool, set(known))
    _declare(router, tool.name, tool.function)

    async def call(args: Args, ctx: RunContext[Any]) -> Any:
        may_ask = tool.takes_ctx and not tool.requires_approval
        return await _call(router, tool.name, tool.function_schema.call, args, ctx, may_ask=may_ask)

    wrapped = copy.copy(tool)
    wrapped.function_schema = copy.copy(tool.function_schema)
    vars(wrapped.function_schema)["call"] = call
    return wrapped


@dataclasses.dataclass
class SandboxedToolset(WrapperToolset[Any]):
    router: Router = dataclasses.field(repr=False)
    source: object = dataclasses.field(repr=False)  # `wrapped` may be replaced for each run
    declared: set[str] = dataclasses.field(repr=False)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        if late := tools.keys() - self.declared:
            for name in late:
                _declare(self.router, name, self.source)
            self.declared |= late
            self.router.check_names()
        return tools

    async def call_tool(
        self, name: str, tool_args: Args, ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async def real(args: Args, ctx: RunContext[Any]) -> Any:
            return await self.wrapped.call_tool(name, args, ctx, tool)

        may_ask = tool.tool_def.kind != "unapproved"
        return await _call(self.router, name, real, tool_args, ctx, may_ask=may_ask)


def _known_tools(toolset: AbstractToolset[Any]) -> dict[str, Tool[Any]]:
    """The tools that can be named before a run, so that a misspelled option fails at once."""
    if isinstance(toolset, FunctionToolset):
        return toolset.tools
    if isinstance(toolset, CombinedToolset):
        return {name: t for part in toolset.toolsets for name, t in _known_tools(part).items()}
    tools = _known_tools(toolset.wrapped) if isinstance(toolset, WrapperToolset) else {}
    if isinstance(toolset, PrefixedToolset):
        return {f"{toolset.prefix}_{name}": tool for name, tool in tools.items()}
    if isinstance(toolset, RenamedToolset):
        renamed = {old: new for new, old in toolset.name_map.items()}
        return {renamed.get(name, name): tool for name, tool in tools.items()}
    return tools


def _declare(router: Router, name: str, source: object) -> None:
    returns = returns_of(source)
    if typing.get_origin(returns) is ToolReturn:
        (returns,) = typing.get_args(returns)
    router.declare(
        name, source=source, returns=returns, content=_content, with_content=_with_content
    )


async def _call(
    router: Router, name: str, real: Real, args: Args, ctx: RunContext[Any], *, may_ask: bool
) -> Any:
    async def run(given: Args, injected: Args) -> Any:
        return await real({key: given[key] for key in args}, ctx)

    # The call that asks for approval and the approved one must never get each other's outcome.
    approval = {"*approved": True} if may_ask and ctx.tool_call_approved else {}
    return await router.acall(name, run, args | approval, {"context": ctx}, failed=_fail)


def _fail(error: Exception) -> NoReturn:
    if isinstance(error, ModelRetry | ToolFailed | ApprovalRequired | CallDeferred):
        raise error
    raise ToolFailed(describe(error)) from error


def _content(result: Any) -> Any:
    return result.return_value if isinstance(result, ToolReturn) else result


def _with_content(result: Any, content: Any) -> Any:
    if isinstance(result, ToolReturn):
        return dataclasses.replace(result, return_value=content)
    return content

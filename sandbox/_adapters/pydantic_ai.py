"""pydantic-ai: a copy of the `Tool`, or a `WrapperToolset` around the toolset."""

import copy
import dataclasses
import typing
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NoReturn

from pydantic_ai import Agent, RunContext, Tool, ToolReturn
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FilteredToolset,
    FunctionToolset,
    PrefixedToolset,
    RenamedToolset,
    ToolsetTool,
    WrapperToolset,
)

from sandbox._adapters._agents import Seat
from sandbox._adapters._contexts import Injected
from sandbox._adapters._functions import declare, describe, refuse_answers, returns_of
from sandbox._calls import matches
from sandbox._inspect.signatures import signature_of
from sandbox._protocols import Args, Router

Real = Callable[[Args, RunContext[Any]], Awaitable[Any]]


def wrap(tool: Tool[Any] | AbstractToolset[Any], router: Router) -> Any:
    if isinstance(tool, AbstractToolset):
        return _toolset(tool, router, tool, ("*",))
    schema = tool.function_schema
    _declare(router, tool.name, tool.function, schema, alone=True)

    async def call(args: Args, ctx: RunContext[Any]) -> Any:
        may_ask = tool.takes_ctx and not tool.requires_approval
        return await _call(router, tool.name, schema, schema.call, args, ctx, may_ask=may_ask)

    wrapped = copy.copy(tool)
    wrapped.function_schema = copy.copy(schema)
    vars(wrapped.function_schema)["call"] = call
    return wrapped


def seats(agent: Any, router: Router, names: tuple[str, ...]) -> Iterator[Seat]:
    """Toolsets are wrapped as each run lists them, since an override may have replaced them."""

    def toolsets(*positional: Any, **keywords: Any) -> list[Any]:
        listed = method(*positional, **keywords)
        return [_toolset(toolset, router, agent, names or ("*",)) for toolset in listed]

    if isinstance(agent, Agent):  # and not a wrapper around one
        method = type(agent)._build_toolset_list.__get__(agent)
        toolsets()
        yield Seat(vars(agent), "_build_toolset_list", toolsets, method)


def _toolset(toolset: Any, router: Router, source: object, names: tuple[str, ...]) -> Any:
    known = {name: tool for name, tool in _known_tools(toolset).items() if matches(name, *names)}
    for name, tool in known.items():
        _declare(router, name, tool.function, tool.function_schema, alone=_only_lists(toolset))
    return SandboxedToolset(toolset, router, source, set(known), names)


@dataclasses.dataclass
class SandboxedToolset(WrapperToolset[Any]):
    router: Router = dataclasses.field(repr=False)
    source: object = dataclasses.field(repr=False)  # `wrapped` may be replaced for each run
    listed: set[str] = dataclasses.field(repr=False)  # the tools that were known before a run
    names: tuple[str, ...] = dataclasses.field(repr=False)  # those to wrap
    late: dict[str, Any] = dataclasses.field(repr=False, default_factory=dict)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        new = (name for name in tools.keys() - self.listed if matches(name, *self.names))
        schemas = {name: _schema_of(tools[name]) for name in new}
        for name, schema in schemas.items():
            if self.late.get(name, ...) is not schema:  # each run may build its tools anew
                _declare(self.router, name, self.source, schema, alone=False)
        if schemas.keys() - self.late.keys():
            self.router.check_names()
        self.late |= schemas
        return tools

    async def call_tool(
        self, name: str, tool_args: Args, ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async def real(args: Args, ctx: RunContext[Any]) -> Any:
            return await self.wrapped.call_tool(name, args, ctx, tool)

        if not matches(name, *self.names):
            return await real(tool_args, ctx)
        may_ask = tool.tool_def.kind != "unapproved"
        return await _call(
            self.router, name, _schema_of(tool), real, tool_args, ctx, may_ask=may_ask
        )


def _schema_of(tool: Any) -> Any:
    """The `FunctionSchema` behind a toolset's tool, if a function is."""
    while inner := getattr(tool, "source_tool", None):
        tool = inner
    return getattr(getattr(tool, "call_func", None), "__self__", None)


def _only_lists(toolset: AbstractToolset[Any]) -> bool:
    """Whether a call reaches its function as it is."""
    if isinstance(toolset, CombinedToolset):
        return all(map(_only_lists, toolset.toolsets))
    if isinstance(toolset, PrefixedToolset | RenamedToolset | FilteredToolset):
        return _only_lists(toolset.wrapped)
    return type(toolset).call_tool is FunctionToolset.call_tool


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


def _declare(router: Router, name: str, source: object, schema: Any, *, alone: bool) -> None:
    """`alone` says that the function is the whole tool, and can be run with no agent."""
    options: Args = {"source": source, "content": _content, "with_content": _with_content}
    if schema is None:
        router.declare(name, **options)
        return
    returns = returns_of(schema.function)
    if typing.get_origin(returns) is ToolReturn:
        (returns,) = typing.get_args(returns)

    async def run(args: Args, supplied: Args) -> Any:
        refuse_answers(args)
        return await schema.call(args, next(iter(supplied.values()), None))

    options |= {"run": run if alone else None, "returns": returns}
    declare(router, name, schema.function, _context_name(schema), **options)


def _context_name(schema: Any) -> list[str]:
    return [*signature_of(schema.function).parameters][:1] if schema and schema.takes_ctx else []


async def _call(
    router: Router,
    name: str,
    schema: Any,
    real: Real,
    args: Args,
    ctx: RunContext[Any],
    *,
    may_ask: bool,
) -> Any:
    async def run(given: Args) -> Any:
        return await real({key: given[key] for key in args}, ctx)

    # The call that asks for approval and the approved one must never get each other's outcome.
    approval = {"*approved": True} if may_ask and ctx.tool_call_approved else {}
    given = dict.fromkeys(_context_name(schema), ctx)
    details: Args = {"injected": {"context": ctx} | given, "failed": _fail}
    return await Injected(given).acall(router, name, run, args | approval, **details)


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

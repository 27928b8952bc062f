"""pydantic-ai: a copy of the `Tool`, or a `WrapperToolset` around the toolset."""

import dataclasses
import typing
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NoReturn

from pydantic_ai import Agent, RunContext, Tool, ToolReturn, toolsets
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed

from sandbox._adapters import _functions as functions
from sandbox._adapters._agents import Seat
from sandbox._adapters._contexts import Injected
from sandbox._calls import matches
from sandbox._inspect.signatures import signature_of
from sandbox._protocols import Args, Router

Real = Callable[[Args, RunContext[Any]], Awaitable[Any]]

_ONLY_LIST = (toolsets.PrefixedToolset, toolsets.RenamedToolset, toolsets.FilteredToolset)


def wrap(tool: Tool[Any], router: Router) -> Any:
    schema = tool.function_schema
    _declare(router, tool.name, tool.function, schema, alone=True)
    may_ask = tool.takes_ctx and not tool.requires_approval
    call = _routed(router, tool.name, schema, schema.call, may_ask)
    return functions.with_members(tool, function_schema=functions.with_members(schema, call=call))


def wrap_toolset(toolset: Any, router: Router, agent: object = None, *names: str) -> Any:
    listed = set()
    for name, tool, alone in _known_tools(toolset):
        if matches(name, *names or "*"):
            _declare(router, name, tool.function, tool.function_schema, alone=alone)
            listed.add(name)
    return SandboxedToolset(toolset, router, agent or toolset, listed, names or ("*",), {})


def seats(agent: Any, router: Router, names: tuple[str, ...]) -> Iterator[Seat]:
    """Toolsets are wrapped as each run lists them, since an override may have replaced them."""

    def wrapped(*positional: Any, **keywords: Any) -> list[Any]:
        listed = method(*positional, **keywords)
        return [wrap_toolset(toolset, router, agent, *names) for toolset in listed]

    if isinstance(agent, Agent):  # and not a wrapper around one
        method = type(agent)._build_toolset_list.__get__(agent)
        wrapped()
        yield Seat(vars(agent), "_build_toolset_list", wrapped, method)


@dataclasses.dataclass(repr=False)
class SandboxedToolset(toolsets.WrapperToolset[Any]):
    router: Router
    source: object  # `wrapped` may be replaced for each run
    listed: set[str]  # the tools that were known before a run
    names: tuple[str, ...]  # those to wrap
    late: dict[str, Any]  # the others' schemas

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, Any]:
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

    async def call_tool(self, name: str, tool_args: Args, ctx: RunContext[Any], tool: Any) -> Any:
        async def real(args: Args, ctx: RunContext[Any]) -> Any:
            return await self.wrapped.call_tool(name, args, ctx, tool)

        may_ask = tool.tool_def.kind != "unapproved"
        routed = _routed(self.router, name, _schema_of(tool), real, may_ask)
        return await (routed if matches(name, *self.names) else real)(tool_args, ctx)


def _schema_of(tool: Any) -> Any:
    """The `FunctionSchema` behind a toolset's tool, if a function is."""
    while inner := getattr(tool, "source_tool", None):
        tool = inner
    return getattr(getattr(tool, "call_func", None), "__self__", None)


def _known_tools(toolset: Any) -> Iterator[tuple[str, Tool[Any], bool]]:
    """Those that can be named before a run, each with whether a call reaches it as it is."""
    if isinstance(toolset, toolsets.FunctionToolset):
        is_stock = type(toolset).call_tool is toolsets.FunctionToolset.call_tool
        yield from ((name, tool, is_stock) for name, tool in toolset.tools.items())
    elif isinstance(toolset, toolsets.CombinedToolset):
        yield from (known for part in toolset.toolsets for known in _known_tools(part))
    elif isinstance(toolset, toolsets.WrapperToolset):
        prefix = f"{toolset.prefix}_" if isinstance(toolset, toolsets.PrefixedToolset) else ""
        renamed = {old: new for new, old in getattr(toolset, "name_map", {}).items()}
        for name, tool, alone in _known_tools(toolset.wrapped):
            yield prefix + renamed.get(name, name), tool, alone and isinstance(toolset, _ONLY_LIST)


def _declare(router: Router, name: str, source: object, schema: Any, *, alone: bool) -> None:
    """`alone` says that the function is the whole tool, and can be run with no agent."""
    options: Args = {"source": source, "content": _content, "with_content": _with_content}
    if schema is None:
        router.declare(name, **options)
        return
    if typing.get_origin(returns := functions.returns_of(schema.function)) is ToolReturn:
        (returns,) = typing.get_args(returns)

    async def run(args: Args, supplied: Args) -> Any:
        functions.refuse_answers(args)
        return await schema.call(args, next(iter(supplied.values()), None))

    options |= {"run": run if alone else None, "returns": returns}
    functions.declare(router, name, schema.function, _context_name(schema), **options)


def _context_name(schema: Any) -> list[str]:
    return [*signature_of(schema.function).parameters][:1] if schema and schema.takes_ctx else []


def _routed(router: Router, name: str, schema: Any, real: Real, may_ask: object) -> Real:
    async def call(args: Args, ctx: RunContext[Any]) -> Any:
        async def run(given: Args) -> Any:
            return await real({key: given[key] for key in args}, ctx)

        # The call that asks for approval and the approved one must never get each other's outcome.
        approval = {"*approved": True} if may_ask and ctx.tool_call_approved else {}
        given = dict.fromkeys(_context_name(schema), ctx)
        details: Args = {"injected": {"context": ctx} | given, "failed": _fail}
        return await Injected(given).acall(router, name, run, args | approval, **details)

    return call


def _fail(error: Exception) -> NoReturn:
    if isinstance(error, ModelRetry | ToolFailed | ApprovalRequired | CallDeferred):
        raise error
    raise ToolFailed(functions.describe(error)) from error


def _content(result: Any) -> Any:
    return result.return_value if isinstance(result, ToolReturn) else result


def _with_content(result: Any, content: Any) -> Any:
    is_boxed = isinstance(result, ToolReturn)
    return dataclasses.replace(result, return_value=content) if is_boxed else content

"""The OpenAI Agents SDK: a copy of the `FunctionTool`, with the sandbox inside its invoker."""

import copy
import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import pydantic_core
from agents import FunctionTool, ToolOutputText
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.tool import (
    _DEFAULT_FAILURE_HANDLED_ATTR,
    _FailureHandlingFunctionToolInvoker,
    maybe_invoke_function_tool_failure_error_function,
)

from sandbox._adapters._agents import Seat, bare, unwrappable
from sandbox._adapters._contexts import Injected
from sandbox._adapters._functions import declare, refuse_answers, returns_of
from sandbox._adapters._views import plain
from sandbox._calls import CUT_MARKER, matches
from sandbox._errors import SandboxError
from sandbox._inspect.signatures import signature_of
from sandbox._protocols import Args, Router
from sandbox._shapes import from_json_text

Invoke = Callable[[Any, str], Awaitable[Any]]

_RUN_HERE = ("executor", "computer", "editor", "on_invoke_tool")  # a hosted tool has none


def wrap(tool: FunctionTool, router: Router) -> FunctionTool:
    wrapped = copy.copy(tool)  # with a stock invoker of its own
    seat = _seat(wrapped, router)
    seat.holder[seat.key] = seat.wrapper
    return wrapped


def seats(agent: Any, router: Router, names: tuple[str, ...]) -> Iterator[Seat]:
    """An agent that is a tool runs, and has its own tools wrapped."""
    if agent.mcp_servers:
        unwrappable(agent, "MCP servers", names)
    for tool in agent.tools:
        if not isinstance(tool, FunctionTool):
            if any(getattr(tool, part, None) for part in _RUN_HERE):
                unwrappable(agent, type(tool).__name__, names)
        elif not tool._is_agent_tool and matches(tool.qualified_name, *names or "*"):
            yield _seat(tool, router)


def _seat(tool: FunctionTool, router: Router) -> Seat:
    """A stock invoker makes text of exceptions, and approvals look for it, so it stays outside."""
    stock = isinstance(invoker := tool.on_invoke_tool, _FailureHandlingFunctionToolInvoker)
    holder, key = (vars(invoker), "_invoke_tool_impl") if stock else (vars(tool), "on_invoke_tool")
    return Seat(holder, key, _routed(tool, bare(holder[key]), router, stock=stock))


def _routed(tool: FunctionTool, real: Invoke, router: Router, *, stock: bool) -> Invoke:
    name, handler, agent = tool.qualified_name, inspect.unwrap(real), tool._agent_instance
    # A decorated function and its `FuncSchema`, which the SDK keeps nowhere else.
    is_decorated = getattr(handler, "__qualname__", "").startswith("function_tool.")
    held = inspect.getclosurevars(handler).nonlocals if is_decorated else {}
    function = getattr(tool, "__wrapped__", held.get("the_func")) if held else None
    schema: Any = held.get("schema")
    code = _running(agent) if agent else function or handler
    hidden = [*signature_of(code).parameters][:1] if not schema or schema.takes_context else []

    async def again(args: Args, supplied: Args) -> Any:
        if function is None:
            return await handler(*supplied.values(), json.dumps(args))
        refuse_answers(args)
        parsed = schema.params_pydantic_model.model_validate(args, by_name=True)
        positional, keywords = schema.to_call_args(parsed)
        result = function(*supplied.values(), *positional, **keywords)
        return await result if inspect.isawaitable(result) else result

    known: Args = {"source": function or handler, "run": None if agent else again}
    known |= {"returns": str if agent else returns_of(function or real)}
    known |= {} if schema else {"parameters": None}
    declare(router, name, code, hidden, content=_content, with_content=_with_content, **known)
    properties = tool.params_json_schema.get("properties", {}) if function else {}
    defaults = {key: field["default"] for key, field in properties.items() if "default" in field}

    @functools.wraps(real)  # the SDK reads its annotations and attributes
    async def invoke(context: Any, arguments: str) -> Any:
        parsed = from_json_text(arguments or "{}")
        args = sent = defaults | (parsed if type(parsed) is dict else {"*arguments": arguments})
        if schema and type(parsed) is dict:
            with suppress(Exception):  # the real tool says what is wrong with them
                args = dict(vars(schema.params_pydantic_model(**copy.deepcopy(sent))))

        async def run(given: Args) -> Any:
            # The recorded value of a volatile argument, or a real token for its placeholder.
            if changed := {key: value for key, value in given.items() if value != args.get(key)}:
                context._function_tool_arguments = None
                return await real(context, pydantic_core.to_json(sent | changed).decode())
            result = await real(context, arguments)
            _refuse_pause(tool, context)
            return result

        given = dict.fromkeys(hidden, context)
        details: Args = {"injected": {"context": context} | given, "as_sent": sent}
        details["failed"] = None if stock else functools.partial(_report, tool, context)
        shown = {"context": SimpleNamespace(context=context.context)} if agent else given
        result = await Injected(shown).acall(router, name, run, dict(args), **details)
        if _broken_by_fault(tool, result):
            setattr(context, _DEFAULT_FAILURE_HANDLED_ATTR, True)  # lets it past the schema
        return await result if inspect.iscoroutine(result) else result

    return invoke


def _running(agent: Any) -> Callable[..., Any]:
    """Stands for an agent that is a tool: its settings, its tools' code and the context count."""
    own = [getattr(tool, "__wrapped__", None) for tool in agent.tools]
    return functools.partial(lambda context, **read: None, agent=plain(agent), tools=own)


async def _report(tool: FunctionTool, context: Any, error: Exception) -> str:
    """An injected error, as the stock invoker would word it."""
    word = maybe_invoke_function_tool_failure_error_function
    if (message := await word(function_tool=tool, context=context, error=error)) is None:
        raise error
    return message


def _broken_by_fault(tool: FunctionTool, result: Any) -> bool:
    """Whether a fault left something that the tool's output schema would end the run on."""
    if result is None:
        return tool._output_type_adapter is not None  # which has checked every real result
    is_cut = type(result) is str and (result.endswith(CUT_MARKER) or CUT_MARKER.startswith(result))
    return is_cut and tool.output_json_schema is not None


def _refuse_pause(tool: FunctionTool, context: Any) -> None:
    """An agent's is kept beside its result, so a replay would go on without the approval."""
    if tool._is_agent_tool and (call := getattr(context, "tool_call", None)):
        inner = peek_agent_tool_run_result(call, scope_id=get_agent_tool_state_scope(context))
        if inner is not None and inner.interruptions:
            raise SandboxError(
                f"The agent behind {tool.name} paused for an approval, which a cassette can't "
                "hold. Use box.patch on the agent that asks it, in place of wrap."
            )


def _content(result: Any) -> Any:
    return result.text if isinstance(result, ToolOutputText) else result


def _with_content(result: Any, content: Any) -> Any:
    is_text = isinstance(result, ToolOutputText) and isinstance(content, str)
    return ToolOutputText(text=content) if is_text else content

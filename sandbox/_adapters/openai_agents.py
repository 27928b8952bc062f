"""The OpenAI Agents SDK: a copy of the `FunctionTool`, with the sandbox inside its invoker."""

import copy
import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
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
from sandbox._adapters._functions import declare, returns_of
from sandbox._calls import CUT_MARKER, matches
from sandbox._errors import CannotRebuild, SandboxError
from sandbox._inspect.signatures import signature_of
from sandbox._protocols import Args, Router

Invoke = Callable[[Any, str], Awaitable[Any]]

_RUN_HERE = ("executor", "computer", "editor", "on_invoke_tool")  # a hosted tool has none


@dataclass(frozen=True)
class _Failure:
    error: Exception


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
    name, handler = tool.qualified_name, inspect.unwrap(real)
    # A decorated function and its `FuncSchema`, which the SDK keeps nowhere else.
    is_decorated = getattr(handler, "__qualname__", "").startswith("function_tool.")
    held = inspect.getclosurevars(handler).nonlocals if is_decorated else {}
    function = getattr(tool, "__wrapped__", held.get("the_func")) if held else None
    schema: Any = held.get("schema")
    code = function or (_reads_it_all if tool._is_agent_tool else handler)
    hidden = [*signature_of(code).parameters][:1] if not schema or schema.takes_context else []

    async def again(args: Args, supplied: Args) -> Any:
        if function is None:
            return await handler(*supplied.values(), json.dumps(args))
        if "*arguments" in args:
            raise CannotRebuild("the model's arguments were not JSON")
        parsed = schema.params_pydantic_model.model_validate(args, by_name=True)
        positional, keywords = schema.to_call_args(parsed)
        result = function(*supplied.values(), *positional, **keywords)
        return await result if inspect.isawaitable(result) else result

    declare(
        router,
        name,
        code,
        hidden,
        source=function or handler,
        run=None if tool._is_agent_tool else again,
        returns=str if tool._is_agent_tool else returns_of(function or real),
        content=_content,
        with_content=_with_content,
        **{} if schema else {"parameters": None},
    )
    properties = tool.params_json_schema.get("properties", {}) if function else {}
    defaults = {key: field["default"] for key, field in properties.items() if "default" in field}

    @functools.wraps(real)  # the SDK reads its annotations and attributes
    async def invoke(context: Any, arguments: str) -> Any:
        sent = defaults | _parse(arguments)
        args = _converted(schema, sent)

        async def run(given: Args) -> Any:
            # The recorded value of a volatile argument, or a real token for its placeholder.
            if changed := {key: value for key, value in given.items() if value != args.get(key)}:
                context._function_tool_arguments = None
                return await real(context, pydantic_core.to_json(sent | changed).decode())
            result = await real(context, arguments)
            if tool._is_agent_tool:
                _refuse_paused_agent(name, context)
            return result

        given = dict.fromkeys(hidden, context)
        result = await Injected(given).acall(
            router,
            name,
            run,
            dict(args),
            injected={"context": context} | given,
            failed=None if stock else _Failure,
            as_sent=sent,
        )
        if isinstance(result, _Failure):
            return await _report(tool, context, result.error)
        if _broken_by_fault(tool, result):
            setattr(context, _DEFAULT_FAILURE_HANDLED_ATTR, True)  # lets it past the schema
        return result

    return invoke


def _reads_it_all(context: Any) -> str:
    """Stands for the code of an agent that is a tool, whose own tools get the same context."""
    return f"{context.context}"


def _converted(schema: Any, sent: Args) -> Args:
    """As the function will get them. Where they don't fit it, the real tool says so."""
    if schema is None or "*arguments" in sent:
        return sent
    try:
        return dict(vars(schema.params_pydantic_model(**copy.deepcopy(sent))))
    except Exception:
        return sent


async def _report(tool: FunctionTool, context: Any, error: Exception) -> str:
    """An injected error, as the stock invoker would word it."""
    message = await maybe_invoke_function_tool_failure_error_function(
        function_tool=tool, context=context, error=error
    )
    if message is None:
        raise error
    return message


def _broken_by_fault(tool: FunctionTool, result: Any) -> bool:
    """Whether a fault left something that the tool's output schema would end the run on."""
    if result is None:
        return tool._output_type_adapter is not None  # which has checked every real result
    is_cut = type(result) is str and (result.endswith(CUT_MARKER) or CUT_MARKER.startswith(result))
    return is_cut and tool.output_json_schema is not None


def _parse(arguments: str) -> Args:
    with suppress(ValueError, RecursionError):
        if isinstance(args := json.loads(arguments or "{}"), dict):
            return args
    return {"*arguments": arguments}  # the real tool says what is wrong with them


def _refuse_paused_agent(name: str, context: Any) -> None:
    """Its pause is kept beside the result, so a replay would go on without the approval."""
    if call := getattr(context, "tool_call", None):
        inner = peek_agent_tool_run_result(call, scope_id=get_agent_tool_state_scope(context))
        if inner is not None and inner.interruptions:
            raise SandboxError(
                f"The agent behind {name} paused for an approval, which a cassette can't hold. "
                f"Wrap that agent's own tools, and leave {name} unwrapped."
            )


def _content(result: Any) -> Any:
    return result.text if isinstance(result, ToolOutputText) else result


def _with_content(result: Any, content: Any) -> Any:
    is_text = isinstance(result, ToolOutputText) and isinstance(content, str)
    return ToolOutputText(text=content) if is_text else content

"""The OpenAI Agents SDK: a copy of the `FunctionTool`, with the sandbox inside its invoker."""

import copy
import functools
import inspect
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agents import FunctionTool, ToolOutputText
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.tool import (
    _DEFAULT_FAILURE_HANDLED_ATTR,
    _FailureHandlingFunctionToolInvoker,
    maybe_invoke_function_tool_failure_error_function,
)

from sandbox._adapters._functions import returns_of
from sandbox._calls import CUT_MARKER
from sandbox._errors import SandboxError
from sandbox._protocols import Args, Router

Invoke = Callable[[Any, str], Awaitable[Any]]


@dataclass(frozen=True)
class _Injected:
    error: Exception


def wrap(tool: FunctionTool, router: Router) -> FunctionTool:
    wrapped = copy.copy(tool)  # with a stock invoker of its own
    invoker = wrapped.on_invoke_tool
    if isinstance(invoker, _FailureHandlingFunctionToolInvoker):
        # It turns exceptions into text, and approvals look for it, so it stays on the outside.
        invoker._invoke_tool_impl = _gated(wrapped, invoker._invoke_tool_impl, router, stock=True)
    else:
        wrapped.on_invoke_tool = _gated(wrapped, tool.on_invoke_tool, router, stock=False)
    return wrapped


def _gated(tool: FunctionTool, real: Invoke, router: Router, *, stock: bool) -> Invoke:
    name, function = tool.qualified_name, getattr(tool, "__wrapped__", None)
    # Only for a decorated function is it certain that the schema's defaults are applied.
    properties = tool.params_json_schema.get("properties", {}) if function else {}
    defaults = {key: field["default"] for key, field in properties.items() if "default" in field}
    router.declare(
        name,
        source=function or inspect.unwrap(real),
        returns=str if tool._is_agent_tool else returns_of(function or real),
        content=_content,
        with_content=_with_content,
    )

    @functools.wraps(real)  # the SDK reads its annotations and attributes
    async def invoke(context: Any, arguments: str) -> Any:
        async def run(args: Args, injected: Args) -> Any:
            result = await real(context, arguments)
            if tool._is_agent_tool:
                _refuse_paused_agent(name, context)
            return result

        args = defaults | _parse(arguments)
        failed = None if stock else _Injected
        result = await router.acall(name, run, args, {"context": context}, failed=failed)
        if isinstance(result, _Injected):
            return await _report(tool, context, result.error)
        if _broken_by_fault(tool, result):
            setattr(context, _DEFAULT_FAILURE_HANDLED_ATTR, True)  # lets it past the schema
        return result

    return invoke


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

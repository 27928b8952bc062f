"""The frameworks whose tool is a function inside an object: a copy, around a wrapped function."""

import functools
import inspect
import json
import re
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any, NoReturn

from sandbox._adapters._agents import Seat, bare, unwrappable
from sandbox._adapters._contexts import context_parameters
from sandbox._adapters._functions import refuse_detours, rerun, returns_of, seam, with_members
from sandbox._adapters._views import homes
from sandbox._calls import Status, matches
from sandbox._errors import SandboxError
from sandbox._inspect.signatures import kind_of, signature_of
from sandbox._protocols import Args, Router
from sandbox._shapes import is_empty

_ADK_STEERS = re.compile(r"\.(AgentTool|BaseNode|FinishTaskTool|LoadArtifactsTool|NodeTool)$")


def function(fn: Any, router: Router) -> Any:
    """A plain function that takes a framework's context, as Google ADK's tools mostly are."""
    return seam(router, fn.__name__, fn, context_parameters(fn))(fn)


def google_adk(tool: Any, router: Router) -> Any:
    return with_members(tool, func=_adk_function(tool, router))


def google_adk_seats(node: Any, router: Router, names: tuple[str, ...]) -> Iterator[Seat]:
    """Of an agent, or of a workflow's node that is one tool."""
    adk = sys.modules["google.adk.tools"]
    tools = getattr(node, "tools", None) or [*filter(None, [getattr(node, "tool", None)])]
    for place, given in enumerate(tools):
        tool = adk.FunctionTool(bare(given)) if callable(given) else given
        if not isinstance(tool, adk.FunctionTool):
            at_provider = getattr(type(tool), "run_async", None) is adk.BaseTool.run_async
            if not (at_provider or any(map(_ADK_STEERS.search, homes(type(tool))))):
                unwrappable(node, type(tool).__name__, names)
        elif matches(tool.name, *names or "*"):
            holder, key = (vars(tool), "func") if tool is given else (tools, place)
            yield Seat(holder, key, _adk_function(tool, router))


def _adk_function(tool: Any, router: Router) -> Any:
    if kind_of(fn := bare(tool.func)).endswith("stream"):
        raise SandboxError(f"Can't wrap {tool.name}, which streams. Wrap what it reads from.")
    return seam(router, tool.name, fn, tool._ignore_params)(fn)


def llama_index(tool: Any, router: Router) -> Any:
    hidden = [tool.ctx_param_name, *tool.partial_params]
    run, needs = rerun(tool.real_fn, tool.partial_params), hidden[:1] * tool.requires_context
    wrap = seam(router, tool.metadata.get_name(), tool.real_fn, hidden, run=run, needs=needs)
    return with_members(tool, _fn=wrap(tool.fn), _async_fn=wrap(tool.async_fn))


def crewai(tool: Any, router: Router) -> Any:
    refuse_detours(tool, ["run", "arun"], "crewai", "_run")
    is_stock = type(tool).__module__.startswith("crewai.") and hasattr(tool, "func")
    names = ["func"] if is_stock else ["_run", "_arun"]
    wrap = seam(router, tool.name, getattr(tool, names[0]))
    return with_members(tool, **{name: wrap(getattr(tool, name)) for name in names})


def smolagents(tool: Any, router: Router) -> Any:
    refuse_detours(tool, ["__call__"], "smolagents", "forward")

    @functools.wraps(tool.forward)
    def forward(*positional: Any, **keywords: Any) -> Any:
        if not tool.is_initialized:  # it loads models and connects, which replay has no use for
            tool.setup()
        return tool.forward(*positional, **keywords)

    def to_dict() -> NoReturn:
        raise SandboxError(
            f"The wrapped {tool.name} can't be saved or sent to a remote executor, where its code "
            'would run outside the sandbox. Use executor_type="local".'
        )

    # `@tool` gives its function a `self` that it does not take.
    parameters = [p for p in signature_of(tool.forward).parameters.values() if p.name != "self"]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    if (returns := returns_of(tool.forward)) is ...:
        returns = {"string": str, "array": list, "object": dict}.get(tool.output_type, ...)
    known = {"source": inspect.unwrap(tool.forward), "function": tool.forward, "returns": returns}
    wrapper = seam(router, tool.name, forward, **known)(forward)
    return with_members(tool, forward=wrapper, to_dict=to_dict, is_initialized=True)


def strands(tool: Any, router: Router) -> Any:
    fn, hidden = tool._tool_func, [tool._metadata._context_param, "agent"]
    streams = inspect.isasyncgenfunction(fn)

    async def whole(**args: Any) -> Any:
        return _unaddressed([item async for item in fn(**args)] if streams else await fn(**args))

    def plain(*positional: Any, **args: Any) -> Any:
        return _unaddressed(fn(*positional, **args))

    async def stream(**args: Any) -> AsyncIterator[Any]:
        for item in await wrapper(**args):
            yield item

    def last(result: Any) -> Any:  # what a stream gives before that is only progress
        return result[-1] if streams and result else result

    def with_content(result: Any, shown: Any) -> Any:
        changed = _with_text(last(result), shown) if _is_reply(last(result)) else shown
        return [*(result or ())[:-1], changed] if streams else changed

    real = functools.wraps(fn)(whole if kind_of(fn).startswith("async") else plain)
    known = {"source": fn, "function": fn, "returns": ... if streams else returns_of(fn)}
    known |= {"status": lambda r: _status(last(r)), "content": lambda r: _text(last(r))}
    wrapper = seam(router, tool.tool_name, real, hidden, with_content=with_content, **known)(real)
    return with_members(tool, _tool_func=functools.wraps(fn)(stream) if streams else wrapper)


def _unaddressed(result: Any) -> Any:
    """Strands puts the call's id back, and a model makes up a new one on every run."""
    return {k: v for k, v in result.items() if k != "toolUseId"} if _is_reply(result) else result


def claude_agent_sdk(tool: Any, router: Router) -> Any:
    async def by_name(**args: Any) -> Any:
        return await tool.handler(args)

    async def handler(args: Args) -> Any:
        return await wrapper(**args)

    hints = tool.annotations.model_dump(by_alias=True) if tool.annotations else {}
    known = {"source": tool.handler, "function": tool.handler, "returns": str}
    known |= {"status": _status, "content": _text, "with_content": _with_text}
    wrapper = seam(router, tool.name, by_name, read_only=hints.get("readOnlyHint"), **known)(
        by_name
    )
    return with_members(tool, handler=handler)


# Strands and the Claude Agent SDK let a tool write its own reply, as a dict with a list of blocks.


def _is_reply(result: Any) -> bool:
    if type(result) is not dict or type(result.get("content")) is not list:
        return False
    return "status" in result or all("type" in block for block in result["content"])


def _text(result: Any) -> Any:
    if not _is_reply(result):
        return result
    parts = [block.get("text", block.get("json", block)) for block in result["content"]]
    return parts[0] if len(parts) == 1 else parts


def _with_text(result: Any, shown: Any) -> Any:
    if _is_reply(shown):
        return shown
    own = result["content"] if _is_reply(result) else []
    kind = {} if result and "status" in result else {"type": "text"}

    def block(part: Any) -> Any:
        text = part if isinstance(part, str) else json.dumps(part, default=str, ensure_ascii=False)
        return part if part in own else kind | {"text": text}

    keeps_media = type(shown) is list and any(part in own for part in shown)
    return (result or {}) | {"content": list(map(block, shown if keeps_media else [shown]))}


def _status(result: Any) -> Status:
    if _is_reply(result) and (result.get("is_error") or result.get("status") == "error"):
        return "error"
    return "empty" if is_empty(_text(result)) else "ok"

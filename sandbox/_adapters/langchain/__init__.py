"""LangChain and LangGraph: a copy of the tool, with the sandbox around the function that it runs.

So validation, callbacks and the tool's error handling work on a replayed call as on a real one.
"""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, Tool

from sandbox._adapters._functions import refuse_detours, returns_of
from sandbox._adapters.langchain import messages
from sandbox._adapters.langchain.calls import CALL_ID, Seam, ToolCall
from sandbox._adapters.langchain.interrupts import Paused
from sandbox._protocols import Args, Router


def wrap(tool: BaseTool, router: Router) -> BaseTool:
    refuse_detours(tool, ["invoke", "ainvoke", "run", "arun"], [StructuredTool, Tool], "_run")
    seams = _seams(tool)
    _declare(tool, next(filter(None, seams.values()), None), router)
    wrapped = tool.model_copy()
    paused: Paused = {}
    for (name, fn), shell in zip(seams.items(), (_sync, _async), strict=True):
        if fn is not None:
            vars(wrapped)[name] = functools.wraps(fn)(shell(Seam(wrapped, fn, paused), router))

    def to_args_and_kwargs(tool_input: Any, tool_call_id: str | None) -> tuple[Any, Args]:
        positional, keywords = tool._to_args_and_kwargs(tool_input, tool_call_id)
        return positional, keywords | {CALL_ID: tool_call_id}

    vars(wrapped)["_to_args_and_kwargs"] = to_args_and_kwargs  # the last step that has the id
    return wrapped


def _seams(tool: BaseTool) -> dict[str, Any]:
    """The attributes that hold the sync and the async function. Either may be `None`."""
    cls = type(tool)
    if any((cls._run, cls._arun) == (stock._run, stock._arun) for stock in (StructuredTool, Tool)):
        return {name: getattr(tool, name) for name in ("func", "coroutine")}
    return {"_run": tool._run, "_arun": None if cls._arun is BaseTool._arun else tool._arun}


def _declare(tool: BaseTool, fn: Any, router: Router) -> None:
    returns, paired = returns_of(fn), tool.response_format == "content_and_artifact"
    if paired:
        returns = next(iter(typing.get_args(returns)), ...)

    def first(result: Any) -> Any:
        return result[0] if paired and _is_pair(result) else result

    def with_content(result: Any, shown: Any) -> Any:
        changed = messages.with_content(first(result), shown)
        return (changed, result[1] if _is_pair(result) else None) if paired else changed

    router.declare(
        tool.name,
        source=fn and inspect.unwrap(fn),
        returns=returns,
        status=lambda result: messages.status(first(result)),
        content=lambda result: messages.content(first(result)),
        with_content=with_content,
    )


def _is_pair(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2


def _sync(seam: Seam, router: Router) -> Callable[..., Any]:
    def shell(*positional: Any, **keywords: Any) -> Any:
        call = ToolCall(seam, positional, keywords)

        def run(args: Args, injected: Args) -> Any:
            with call.real(args) as real:
                return call.stored(real())

        while True:
            with call.dialogue.pausing():
                result = router.call(call.name, run, call.args(), call.injected, failed=call.failed)
                return call.delivered(result)

    return shell


def _async(seam: Seam, router: Router) -> Callable[..., Any]:
    async def shell(*positional: Any, **keywords: Any) -> Any:
        call = ToolCall(seam, positional, keywords)

        async def run(args: Args, injected: Args) -> Any:
            with call.real(args) as real:
                return call.stored(await real())

        while True:
            with call.dialogue.pausing():
                result = router.acall(
                    call.name, run, call.args(), call.injected, failed=call.failed
                )
                return call.delivered(await result)

    return shell

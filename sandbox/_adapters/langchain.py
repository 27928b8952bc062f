"""LangChain and LangGraph: a copy of the tool, with the sandbox around the function that it runs.

So validation, callbacks and the tool's error handling work on a replayed call as on a real one.
"""

import dataclasses
import functools
import inspect
import operator
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.messages.base import TextAccessor
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException
from langchain_core.tools.base import (
    FILTERED_ARGS,
    InjectedToolCallId,
    _get_runnable_config_param,
    _is_injected_arg_type,
    get_all_basemodel_annotations,
)

from sandbox._adapters._contexts import Injected
from sandbox._adapters._functions import (
    Function,
    bind,
    declare,
    describe,
    refuse_detours,
    rerun,
    returns_of,
)
from sandbox._adapters.langgraph import Dialogue, Paused, answering
from sandbox._calls import Status
from sandbox._inspect.signatures import defaults_of, signature_of
from sandbox._protocols import Args, Router
from sandbox._shapes import fields_of, is_empty, with_fields

_CALL_ID, _RESUME = "*tool_call_id", "*resume"
# Stands for the call's id in a cassette, since a model makes up a new one on every run.
_THIS_CALL = "<this call>"
_THE_STATES = "<the run's messages>"  # and for those that a handoff copies from the state


def wrap(tool: BaseTool, router: Router) -> BaseTool:
    refuse_detours(tool, ["invoke", "ainvoke", "run", "arun"], "langchain_core", "_run")
    wrapped = tool.model_copy()
    paused: Paused = {}
    functions = _functions(tool)
    _declare(_Seam(tool, next(filter(None, functions.values())), paused), router)
    for (name, fn), shell in zip(functions.items(), (_Seam.shell, _Seam.ashell), strict=True):
        if fn is not None:
            vars(wrapped)[name] = functools.wraps(fn)(shell(_Seam(wrapped, fn, paused), router))

    def to_args_and_kwargs(tool_input: Any, tool_call_id: str | None) -> tuple[Any, Args]:
        positional, keywords = tool._to_args_and_kwargs(tool_input, tool_call_id)
        return positional, keywords | {_CALL_ID: tool_call_id}

    vars(wrapped)["_to_args_and_kwargs"] = to_args_and_kwargs  # the last step that has the id
    return wrapped


def _functions(tool: BaseTool) -> dict[str, Any]:
    """The attributes that hold the sync and the async function. Either may be `None`."""
    cls = type(tool)
    if any((cls._run, cls._arun) == (stock._run, stock._arun) for stock in (StructuredTool, Tool)):
        return {name: getattr(tool, name) for name in ("func", "coroutine")}
    return {"_run": tool._run, "_arun": None if cls._arun is BaseTool._arun else tool._arun}


def _declare(seam: "_Seam", router: Router) -> None:
    tool, fn = seam.tool, seam.fn
    returns, paired = returns_of(fn), tool.response_format == "content_and_artifact"
    if paired:
        returns = next(iter(typing.get_args(returns)), ...)

    def first(result: Any) -> Any:
        return result[0] if paired and _is_pair(result) else result

    def with_content(result: Any, shown: Any) -> Any:
        changed = _with_content(first(result), shown)
        return (changed, result[1] if _is_pair(result) else None) if paired else changed

    hints = get_all_basemodel_annotations(tool.get_input_schema())
    ids = [name for name in hints if _is_injected_arg_type(hints[name], InjectedToolCallId)]
    fixed = dict.fromkeys(ids, _THIS_CALL) | dict.fromkeys(seam.hidden & set(FILTERED_ARGS))
    pauses = "interrupt" in getattr(getattr(inspect.unwrap(fn), "__code__", None), "co_names", ())
    declare(
        router,
        tool.name,
        fn,
        seam.hidden,
        source=inspect.unwrap(fn),
        run=None if pauses else rerun(fn, fixed),
        needs=sorted(seam.hidden - fixed.keys()),
        defaults=seam.defaults,
        returns=returns,
        status=lambda result: _status(first(result)),
        content=lambda result: _content(first(result)),
        with_content=with_content,
    )


def _is_pair(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2


class _Seam:
    """The sync or the async function of a tool."""

    def __init__(self, tool: BaseTool, fn: Function, paused: Paused) -> None:
        self.tool, self.fn, self.paused = tool, fn, paused
        self.name = tool.name  # as the options know it, even if the copy is renamed
        self.signature = signature_of(fn)
        self.config_name = _get_runnable_config_param(fn)
        schema = tool.args_schema
        fields = schema.get("properties", ()) if isinstance(schema, dict) else tool.args
        self._shown = [name for name in fields if name != self.config_name]
        self.defaults = {k: v for k, v in defaults_of(self.signature).items() if k in self._shown}
        # LangChain injects these only where a parameter asks, so in **kwargs they are the model's.
        self._shown += [name for name in FILTERED_ARGS if name not in self.signature.parameters]
        self.hidden = self.split(dict.fromkeys(self.signature.parameters))[1].keys()

    def split(self, given: Args) -> tuple[Args, Args]:
        """The model's arguments and the injected ones. One that may be either is the model's."""
        kept = {*self._shown, *self.tool._filter_injected_args(given)} - {self.config_name}
        args = {name: value for name, value in given.items() if name in kept}
        return self.defaults | args, {k: v for k, v in given.items() if k not in kept}

    def shell(self, router: Router) -> Function:
        def shell(*positional: Any, **keywords: Any) -> Any:
            call = _ToolCall(self, positional, keywords)

            def run(args: Args) -> Any:
                with call.real(args) as real:
                    return call.stored(real())

            while True:
                with call.dialogue.pausing():
                    return call.delivered(call.attempt(Injected.call, router, run))

        return shell

    def ashell(self, router: Router) -> Function:
        async def shell(*positional: Any, **keywords: Any) -> Any:
            call = _ToolCall(self, positional, keywords)

            async def run(args: Args) -> Any:
                with call.real(args) as real:
                    return call.stored(await real())

            while True:
                with call.dialogue.pausing():
                    return call.delivered(await call.attempt(Injected.acall, router, run))

        return shell


class _ToolCall:
    """One call: all that the sync and the async path share."""

    def __init__(self, seam: _Seam, positional: tuple[Any, ...], keywords: Args) -> None:
        self._seam = seam
        self._id: str | None = keywords.pop(_CALL_ID, None)
        self._config = ensure_config()
        given, self._call = bind(seam.fn, seam.signature, positional, keywords)
        self._args, self._hidden = seam.split(given)
        self.dialogue = Dialogue(self._config, self._id or repr(self._args), seam.paused)

    def attempt(self, through: Function, router: Router, run: Function) -> Any:
        """Each answer to a question leads to another attempt."""
        runtime = self._config["configurable"].get("__pregel_runtime")
        asked_for = {
            "get_config()": self._config,
            "ensure_config()": self._config,
            "get_runtime()": runtime,
            "get_store()": getattr(runtime, "store", None),
        }
        given = {name: value for name, value in self._hidden.items() if value is not self._id}
        answers = self.dialogue.answers
        args = self._args | ({_RESUME: list(answers)} if answers else {})
        details = {"injected": {"config": self._config} | self._hidden, "failed": self.failed}
        return through(Injected(given | asked_for), router, self._seam.name, run, args, **details)

    @contextmanager
    def real(self, args: Args) -> Iterator[Callable[[], Any]]:
        """The real call, under its own config even when it runs later, to catch up."""
        with answering(self._config, args.get(_RESUME, [])) as config:
            hidden = self._hidden if config is self._config else self._hidden_under(config)
            token = var_child_runnable_config.set(config)
            try:
                yield lambda: self._call(args | hidden)
            finally:
                var_child_runnable_config.reset(token)

    def stored(self, result: Any) -> Any:
        if isinstance(result, TextAccessor):  # `message.text`, as a tool that asks a model returns
            return str(result)
        return _readdressed(self._updating(result, _folded), self._id, _THIS_CALL)

    def delivered(self, result: Any) -> Any:
        return self._updating(_readdressed(result, _THIS_CALL, self._id), _unfolded)

    def _updating(self, result: Any, change: Callable[[list[Any], list[Any]], list[Any]]) -> Any:
        """A `Command`, with `change` made to each list that it sets and that the state has."""
        update = getattr(result, "update", None) if isinstance(result, ToolOutputMixin) else None
        if type(update) is not dict:
            return result
        states = (getattr(value, "state", value) for value in self._hidden.values())
        fields = (item for state in states for item in (fields_of(state) or {}).items())
        lists = {k: held for k, held in fields if type(held) is type(update.get(k)) is list}
        changed = {key: change(update[key], held) for key, held in lists.items()}
        return with_fields(result, {"update": update | changed})

    def failed(self, error: Exception) -> Any:
        """An injected error. Raised in a graph, it would end the run before the model saw it."""
        tool = self._seam.tool
        if tool.handle_tool_error:
            raise error if isinstance(error, ToolException) else ToolException(describe(error))
        if self._id is None:  # called with bare arguments, so there is no message to reply with
            raise error
        text = f"Error: {describe(error)}"
        reply = ToolMessage(text, name=tool.name, tool_call_id=self._id, status="error")
        return (reply, None) if tool.response_format == "content_and_artifact" else reply

    def _hidden_under(self, config: Any) -> Args:
        """The tool may hand the config that it is given to a graph of its own."""
        hidden, settings = dict(self._hidden), {"configurable": config["configurable"]}
        for name, value in self._hidden.items():
            if name == self._seam.config_name:
                hidden[name] = value | settings
            elif type(value).__name__ == "ToolRuntime":
                hidden[name] = dataclasses.replace(value, config=value.config | settings)
        return hidden


def _folded(items: list[Any], held: list[Any]) -> list[Any]:
    copies = held and len(items) >= len(held) and all(map(operator.is_, items, held))
    is_messages = copies and isinstance(held[0], BaseMessage)
    return [_THE_STATES, *items[len(held) :]] if is_messages else items


def _unfolded(items: list[Any], held: list[Any]) -> list[Any]:
    return [*held, *items[1:]] if items[:1] == [_THE_STATES] else items


def _readdressed(result: Any, old: str | None, new: str | None) -> Any:
    """`result`, with its replies to call `old` made replies to call `new`."""
    return _edit(result, old, lambda reply: {"tool_call_id": new}) if old and new else result


def _content(result: Any) -> Any:
    """What the model is shown."""
    return reply["content"] if (reply := _reply(result)) else result


def _with_content(result: Any, shown: Any) -> Any:
    if _reply(result) is None:
        return shown
    return _edit(result, _THIS_CALL, lambda reply: {"content": shown})


def _status(result: Any) -> Status:
    if (reply := _reply(result)) and reply.get("status") == "error":
        return "error"
    return "empty" if is_empty(_content(result)) else "ok"


def _reply(result: Any) -> dict[str, Any] | None:
    replies: list[dict[str, Any]] = []

    def note(reply: dict[str, Any]) -> dict[str, Any]:
        replies.append(reply)
        return {}

    _edit(result, _THIS_CALL, note)
    return replies[0] if replies else None


def _edit(result: Any, call_id: str, changes: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    def walk(value: Any) -> Any:
        if type(value) in (list, tuple):
            items = [walk(item) for item in value]
            same = all(new is old for new, old in zip(items, value, strict=True))
            return value if same else type(value)(items)
        fields = fields_of(value) or {}
        if fields.get("tool_call_id") == call_id and "content" in fields:
            changed = changes(fields)
        elif isinstance(value, ToolMessage):
            return value
        else:
            changed = {k: new for k, old in fields.items() if (new := walk(old)) is not old}
        return with_fields(value, changed) if changed else value

    parts = result if type(result) in (list, tuple) else [result]
    return walk(result) if any(isinstance(part, ToolOutputMixin) for part in parts) else result

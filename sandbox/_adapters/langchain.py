"""LangChain and LangGraph: a copy of the tool, with the sandbox around the function that it runs.

So validation, callbacks and the tool's error handling work on a replayed call as on a real one.

A real tool's `interrupt()` never talks to the graph. Its question is recorded as the call's outcome
and put to the graph from outside, and the answers join the next call's arguments. So a replay
pauses where the recording did, and another answer is another call.
"""

import dataclasses
import functools
import inspect
import itertools
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.messages.base import TextAccessor
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException, base

from sandbox._adapters import _functions as functions
from sandbox._adapters._contexts import Injected
from sandbox._adapters._functions import Function
from sandbox._calls import Status
from sandbox._inspect.attributes import identical
from sandbox._inspect.signatures import defaults_of, signature_of
from sandbox._protocols import Args, Router
from sandbox._shapes import fields_of, is_empty, with_fields

_CALL_ID, _ANSWERS = "*tool_call_id", "*resume"
_SCRATCHPAD, _SEND = "__pregel_scratchpad", "__pregel_send"
# Stands for the call's id in a cassette, since a model makes up a new one on every run.
_THIS_CALL = "<this call>"
_THE_STATES = "<the run's messages>"  # and for those that a handoff copies from the state


def wrap(tool: BaseTool, router: Router) -> BaseTool:
    functions.refuse_detours(tool, ["invoke", "ainvoke", "run", "arun"], "langchain_core", "_run")
    wrapped, cls = tool.model_copy(), type(tool)
    if any((cls._run, cls._arun) == (stock._run, stock._arun) for stock in (StructuredTool, Tool)):
        held = {name: getattr(tool, name) for name in ("func", "coroutine")}
    else:
        held = {"_run": tool._run, "_arun": None if cls._arun is BaseTool._arun else tool._arun}
    seams = {name: _Seam(wrapped, fn, router) for name, fn in held.items() if fn}
    next(iter(seams.values())).declare()
    for name, seam in seams.items():
        vars(wrapped)[name] = seam.wrapper(is_async=name in ("coroutine", "_arun"))

    def to_args_and_kwargs(tool_input: Any, tool_call_id: str | None) -> tuple[Any, Args]:
        positional, keywords = tool._to_args_and_kwargs(tool_input, tool_call_id)
        return positional, keywords | {_CALL_ID: tool_call_id}

    vars(wrapped)["_to_args_and_kwargs"] = to_args_and_kwargs  # the last step that has the id
    return wrapped


class _Seam:
    """The sync or the async function of a tool."""

    def __init__(self, tool: BaseTool, fn: Function, router: Router) -> None:
        self.tool, self.fn, self.router = tool, fn, router
        self.name = tool.name  # as the options know it, even if the copy is renamed
        self.is_paired = tool.response_format == "content_and_artifact"
        self.paused: dict[object, list[Any]] = {}  # each call's questions, to spare the tool a run
        self.signature = signature_of(fn)
        self.config_name = base._get_runnable_config_param(fn)
        schema = tool.args_schema
        fields = schema.get("properties", ()) if isinstance(schema, dict) else tool.args
        self._shown = [name for name in fields if name != self.config_name]
        self._defaults = {k: v for k, v in defaults_of(self.signature).items() if k in self._shown}
        # LangChain injects these only where a parameter asks, so in **kwargs they are the model's.
        self._shown += [n for n in base.FILTERED_ARGS if n not in self.signature.parameters]

    def split(self, given: Args) -> tuple[Args, Args]:
        """The model's arguments and the injected ones. One that may be either is the model's."""
        kept = {*self._shown, *self.tool._filter_injected_args(given)} - {self.config_name}
        args = {name: value for name, value in given.items() if name in kept}
        return self._defaults | args, {k: v for k, v in given.items() if k not in kept}

    def declare(self) -> None:
        def is_pair(result: Any) -> bool:
            return self.is_paired and isinstance(result, tuple) and len(result) == 2

        def first(result: Any) -> Any:
            return result[0] if is_pair(result) else result

        def with_content(result: Any, shown: Any) -> Any:
            if _reply(first(result)):
                shown = _edit(first(result), _THIS_CALL, lambda reply: {"content": shown})
            return (shown, result[1] if is_pair(result) else None) if self.is_paired else shown

        hidden = self.split(dict.fromkeys(self.signature.parameters))[1].keys()
        hints = base.get_all_basemodel_annotations(self.tool.get_input_schema())
        ids = [n for n in hints if base._is_injected_arg_type(hints[n], base.InjectedToolCallId)]
        fixed = dict.fromkeys(ids, _THIS_CALL) | dict.fromkeys(hidden & {*base.FILTERED_ARGS})
        source, returns = inspect.unwrap(self.fn), functions.returns_of(self.fn)
        pauses = "interrupt" in getattr(getattr(source, "__code__", None), "co_names", ())
        functions.declare(
            self.router,
            self.name,
            self.fn,
            hidden,
            source=source,
            run=None if pauses else functions.rerun(self.fn, fixed),
            needs=sorted(hidden - fixed.keys()),
            defaults=self._defaults,
            returns=next(iter(typing.get_args(returns)), ...) if self.is_paired else returns,
            status=lambda result: _status(first(result)),
            content=lambda result: _content(first(result)),
            with_content=with_content,
        )

    def wrapper(self, *, is_async: bool) -> Function:
        def sync(*positional: Any, **keywords: Any) -> Any:
            call = _Call(self, positional, keywords)
            while True:
                with call.pausing():
                    return call.delivered(call.attempt(Injected.call, call.run))

        async def asynchronous(*positional: Any, **keywords: Any) -> Any:
            call = _Call(self, positional, keywords)
            while True:
                with call.pausing():
                    return call.delivered(await call.attempt(Injected.acall, call.arun))

        return functools.wraps(self.fn)(asynchronous if is_async else sync)


class _Call:
    """A resumed graph makes it again from its start, and each answer leads to another attempt."""

    def __init__(self, seam: _Seam, positional: tuple[Any, ...], keywords: Args) -> None:
        self._seam, self._id = seam, keywords.pop(_CALL_ID, None)
        self._config: Any = ensure_config()
        self._settings = self._config["configurable"]
        given, self._call = functions.bind(seam.fn, seam.signature, positional, keywords)
        self._args, self._hidden = seam.split(given)
        self._place = self._settings.get("checkpoint_ns"), self._id or repr(self._args)
        self._questions = seam.paused.pop(self._place, [])
        self._answers = list(map(self._ask, self._questions))

    def attempt(self, through: Function, run: Function) -> Any:
        runtime = self._settings.get("__pregel_runtime")
        given = {name: value for name, value in self._hidden.items() if value is not self._id}
        given |= dict.fromkeys(["get_config()", "ensure_config()"], self._config)
        given |= {"get_runtime()": runtime, "get_store()": getattr(runtime, "store", None)}
        args = self._args | ({_ANSWERS: list(self._answers)} if self._answers else {})
        details = {"injected": {"config": self._config} | self._hidden, "failed": self._failed}
        return through(Injected(given), self._seam.router, self._seam.name, run, args, **details)

    def run(self, args: Args) -> Any:
        with self._answering(args.get(_ANSWERS, [])) as hidden:
            return self._stored(self._call(args | hidden))

    async def arun(self, args: Args) -> Any:
        with self._answering(args.get(_ANSWERS, [])) as hidden:
            return self._stored(await self._call(args | hidden))

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """Put the tool's question to the graph. If that has the answer, the block ends quietly."""
        try:
            yield
        except Exception as error:
            if not (question := self._question_in(error)):
                raise
            self._questions.append(question)
            self._answers.append(self._ask(question))

    def _ask(self, question: Any) -> Any:
        """The answer, if the graph has been resumed with one. Otherwise this pauses it."""
        from langgraph.types import interrupt

        schema = getattr(question, "response_schema", None)
        self._seam.paused[self._place] = self._questions
        answer = interrupt(question.value, **{"response_schema": schema} if schema else {})
        del self._seam.paused[self._place]
        return answer

    def _question_in(self, error: Exception) -> Any:
        errors = _SCRATCHPAD in self._settings and sys.modules["langgraph.errors"]
        return (
            errors and isinstance(error, errors.GraphInterrupt) and next(iter(error.args[0]), None)
        )

    @contextmanager
    def _answering(self, answers: list[Any]) -> Iterator[Args]:
        """The call's own config, even in a catch-up, where `interrupt()` gives just `answers`."""
        settings, latest, hidden = dict(self._settings), answers[-1:], dict(self._hidden)

        def get_latest(consume: bool = False) -> Any:  # which a graph run by the tool asks for too
            return latest.pop() if latest and consume else next(iter(latest), None)

        if scratchpad := settings.get(_SCRATCHPAD):
            send, counter = settings[_SEND], itertools.count().__next__
            settings[_SEND] = lambda writes: send([w for w in writes if w[0] != "__resume__"])
            settings[_SCRATCHPAD] = dataclasses.replace(
                scratchpad,
                resume=answers[:-1],
                get_null_resume=get_latest,
                interrupt_counter=counter,
            )
            for name, value in self._hidden.items():  # the tool may hand these to its own graph
                if name == self._seam.config_name:
                    hidden[name] = value | {"configurable": settings}
                elif type(value).__name__ == "ToolRuntime":
                    config = value.config | {"configurable": settings}
                    hidden[name] = dataclasses.replace(value, config=config)
        token = var_child_runnable_config.set(self._config | {"configurable": settings})
        try:
            yield hidden
        except Exception as error:
            if question := self._question_in(error):  # its id differs from run to run
                error.args = ((dataclasses.replace(question, id=""),),)
            raise
        finally:
            var_child_runnable_config.reset(token)

    def _stored(self, result: Any) -> Any:
        def folded(items: list[Any], held: list[Any]) -> list[Any]:
            is_copy = (
                held and isinstance(held[0], BaseMessage) and identical(items[: len(held)], held)
            )
            return [_THE_STATES, *items[len(held) :]] if is_copy else items

        if isinstance(result, TextAccessor):  # `message.text`, as a tool that asks a model returns
            return str(result)
        return _readdressed(self._updating(result, folded), self._id, _THIS_CALL)

    def delivered(self, result: Any) -> Any:
        def unfolded(items: list[Any], held: list[Any]) -> list[Any]:
            return [*held, *items[1:]] if items[:1] == [_THE_STATES] else items

        return self._updating(_readdressed(result, _THIS_CALL, self._id), unfolded)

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

    def _failed(self, error: Exception) -> Any:
        """An injected error. Raised in a graph, it would end the run before the model saw it."""
        tool, text = self._seam.tool, functions.describe(error)
        if tool.handle_tool_error:
            raise error if isinstance(error, ToolException) else ToolException(text)
        if self._id is None:  # called with bare arguments, so there is no message to reply with
            raise error
        reply = ToolMessage(f"Error: {text}", name=tool.name, tool_call_id=self._id, status="error")
        return (reply, None) if self._seam.is_paired else reply


def _readdressed(result: Any, old: str | None, new: str | None) -> Any:
    """`result`, with its replies to call `old` made replies to call `new`."""
    return _edit(result, old, lambda reply: {"tool_call_id": new}) if old and new else result


def _content(result: Any) -> Any:
    """What the model is shown."""
    return _reply(result).get("content", result)


def _status(result: Any) -> Status:
    if _reply(result).get("status") == "error":
        return "error"
    return "empty" if is_empty(_content(result)) else "ok"


def _reply(result: Any) -> Args:
    """The fields of the message in which the tool answers its own call, if it wrote one."""
    _edit(result, _THIS_CALL, (replies := list[Args]()).append)
    return replies[0] if replies else {}


def _edit(result: Any, call_id: str, changes: Callable[[Args], Args | None]) -> Any:
    def walk(value: Any) -> Any:
        if type(value) in (list, tuple):
            items = list(map(walk, value))
            return value if identical(items, value) else type(value)(items)
        fields = fields_of(value) or {}
        if "tool_call_id" in fields and "content" in fields:
            changed = changes(fields) if fields["tool_call_id"] == call_id else None
        else:
            changed = {k: new for k, old in fields.items() if (new := walk(old)) is not old}
        return with_fields(value, changed) if changed else value

    parts = result if type(result) in (list, tuple) else [result]
    return walk(result) if any(isinstance(part, ToolOutputMixin) for part in parts) else result

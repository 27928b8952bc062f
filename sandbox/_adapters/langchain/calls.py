"""One call of a LangChain tool: all that the sync and the async path share."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.messages.base import TextAccessor
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langchain_core.tools import BaseTool, ToolException
from langchain_core.tools.base import FILTERED_ARGS, _get_runnable_config_param

from sandbox._adapters._functions import bind, defaults_of, describe
from sandbox._adapters.langchain.interrupts import Dialogue, Paused, answering
from sandbox._adapters.langchain.messages import THIS_CALL, readdressed
from sandbox._protocols import Args

CALL_ID = "*tool_call_id"
_RESUME = "*resume"


class Seam:
    """The sync or the async function of a tool."""

    def __init__(self, tool: BaseTool, fn: Callable[..., Any], paused: Paused) -> None:
        self.tool, self.fn, self.paused = tool, fn, paused
        self.name = tool.name  # as the options know it, even if the copy is renamed
        self.signature = inspect.signature(fn)
        self.config_name = _get_runnable_config_param(fn)
        schema = tool.args_schema
        fields = schema.get("properties", ()) if isinstance(schema, dict) else tool.args
        self._shown = [name for name in fields if name != self.config_name]
        self._defaults = defaults_of(self.signature, self._shown)
        # LangChain injects these only where a parameter asks, so in **kwargs they are the model's.
        self._shown += [name for name in FILTERED_ARGS if name not in self.signature.parameters]

    def split(self, given: Args) -> tuple[Args, Args]:
        """The model's arguments and the injected ones. One that may be either is the model's."""
        kept = {*self._shown, *self.tool._filter_injected_args(given)} - {self.config_name}
        args = {name: value for name, value in given.items() if name in kept}
        return self._defaults | args, {k: v for k, v in given.items() if k not in kept}


class ToolCall:
    def __init__(self, seam: Seam, positional: tuple[Any, ...], keywords: Args) -> None:
        self.name = seam.name
        self._seam = seam
        self._id: str | None = keywords.pop(CALL_ID, None)
        self._config = ensure_config()
        self._bound = bind(seam.signature, positional, keywords)
        self._args, self._hidden = seam.split(self._bound.args)
        self.injected = {"config": self._config} | self._hidden
        self.dialogue = Dialogue(self._config, self._id or repr(self._args), seam.paused)

    def args(self) -> Args:
        answers = self.dialogue.answers
        return self._args | ({_RESUME: list(answers)} if answers else {})

    @contextmanager
    def real(self, args: Args) -> Iterator[Callable[[], Any]]:
        """The real call, under its own config even when it runs later, to catch up."""
        with answering(self._config, args.get(_RESUME, [])) as config:
            hidden = self._hidden if config is self._config else self._hidden_under(config)
            token = var_child_runnable_config.set(config)
            try:
                yield lambda: self._bound.call(self._seam.fn, args | hidden)
            finally:
                var_child_runnable_config.reset(token)

    def stored(self, result: Any) -> Any:
        if isinstance(result, TextAccessor):  # `message.text`, as a tool that asks a model returns
            return str(result)
        return readdressed(result, self._id, THIS_CALL)

    def delivered(self, result: Any) -> Any:
        return readdressed(result, THIS_CALL, self._id)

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

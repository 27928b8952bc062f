"""LangGraph's `interrupt()` inside a wrapped tool.

The real tool never talks to the graph. Its question is recorded as the call's outcome and put to
the graph from outside, and the answers join the next call's arguments. So a replay pauses where
the recording did, and another answer is another call.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import patch_config

_SCRATCHPAD, _SEND, _RESUME = "__pregel_scratchpad", "__pregel_send", "__resume__"

Paused = dict[tuple[str, str], list[Any]]  # the questions so far, by task and call


class Dialogue:
    """One call's questions and answers. A resumed graph makes the call again from its start."""

    def __init__(self, config: RunnableConfig, call: str, paused: Paused) -> None:
        self._config, self._paused = config, paused
        self._place = (config["configurable"].get("checkpoint_ns", ""), call)
        # Remembered only to spare the tool a run: `pausing` would find the same questions.
        self._questions = paused.get(self._place, [])
        self.answers = [_ask(question) for question in self._questions]
        paused.pop(self._place, None)

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """Put the tool's question to the graph. If that has the answer, the block ends quietly."""
        try:
            yield
        except Exception as error:
            if (question := _question_in(error, self._config)) is None:
                raise
            self._paused[self._place] = self._questions = [*self._questions, question]
            self.answers.append(_ask(question))
            self._paused.pop(self._place, None)


@contextmanager
def answering(config: RunnableConfig, answers: list[Any]) -> Iterator[RunnableConfig]:
    """A config under which `interrupt()` gives exactly `answers`, and then raises."""
    if not _in_graph(config):
        yield config
        return
    settings, latest = config["configurable"], answers[-1:]

    def get_latest(consume: bool = False) -> Any:  # which a graph run by the tool asks for too
        return latest.pop() if latest and consume else next(iter(latest), None)

    def send(writes: Any) -> None:
        settings[_SEND]([write for write in writes if write[0] != _RESUME])

    scratchpad = dataclasses.replace(
        settings[_SCRATCHPAD],
        resume=answers[:-1],
        get_null_resume=get_latest,
        interrupt_counter=itertools.count().__next__,
    )
    try:
        yield patch_config(config, configurable={_SCRATCHPAD: scratchpad, _SEND: send})
    except Exception as error:
        if question := _question_in(error, config):
            # Its id differs from run to run, and the graph is given a new one.
            error.args = ((dataclasses.replace(question, id=""),),)
        raise


def _in_graph(config: RunnableConfig) -> bool:
    return _SCRATCHPAD in config.get("configurable", {})


def _question_in(error: Exception, config: RunnableConfig) -> Any:
    """The `Interrupt` that `error` carries, or `None`."""
    if not _in_graph(config):
        return None  # and LangGraph may not be installed
    from langgraph.errors import GraphInterrupt

    return next(iter(error.args[0]), None) if isinstance(error, GraphInterrupt) else None


def _ask(question: Any) -> Any:
    """The answer, if the graph has been resumed with one. Otherwise this pauses it."""
    from langgraph.types import interrupt

    schema = getattr(question, "response_schema", None)
    return (
        interrupt(question.value, response_schema=schema) if schema else interrupt(question.value)
    )

"""The commonest call, a replayed read with JSON arguments and one answer, served in one function.

It gives what the engine would, several times sooner, and leaves anything else to the engine.
"""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from msgspec import Raw

from sandbox._codec import key, plain_json
from sandbox._core.attempt import Attempt
from sandbox._core.engine import Engine
from sandbox._errors import CassetteError
from sandbox._trace import Entry

NOT_TAKEN: Any = object()


def shortcut_for(engine: Engine) -> Callable[[Attempt], Any]:
    """A function that gives a call's result, or `NOT_TAKEN`. It is not for streams."""
    if engine.mode != "replay":
        return lambda attempt: NOT_TAKEN
    injections, unchecked = engine.plan.injections, engine.registry.unchecked
    redactor, loads = engine.capture.redactor, engine.coder.loads
    take_read, trace = engine.matcher.take_read, engine.entries.append

    def serve(attempt: Attempt) -> Any:
        started, tool = perf_counter(), attempt.tool
        if tool.ignored or tool.vary or tool.passthrough:
            return NOT_TAKEN
        if injections or unchecked or redactor.eager or not engine.open:
            return NOT_TAKEN
        # A recorded key holds no credential, so a call with one finds nothing here.
        args = plain_json(attempt.args)
        if args is None or (stored := take_read(tool.name, key(attempt.args))) is None:
            return NOT_TAKEN
        try:
            result = loads(bytes(stored))
        except CassetteError:
            return NOT_TAKEN
        next(tool.numbers)
        seconds = perf_counter() - started
        trace(Entry(tool, Raw(args), stored, None, "cassette", seconds, False))
        return result

    return serve

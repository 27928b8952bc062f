"""What the agent sees of a call that faults hit."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sandbox._calls import Outcome
from sandbox._core.run_tool import PendingCall, Resumable
from sandbox._shapes import is_error
from sandbox.faults._fault import Fault, Target

__tracebackhide__ = True


def with_faults(
    call: PendingCall,
    faults: list[Fault],
    answer: Callable[[PendingCall], Resumable[Outcome]],
    results: Callable[[PendingCall], Iterable[Any]],
) -> Resumable[Outcome]:
    """`answer` gives the true outcome, and `results` what the tool has been seen to return."""
    tool = call.tool
    for fault in faults:
        if fault._seconds:
            call.faults += (fault.name,)
            yield fault._seconds
    hitting = [fault for fault in faults if not fault._replaces]
    if replacing := next((fault for fault in faults if fault._replaces), None):
        call.source, hitting = "fault", [replacing, *hitting]
        true = seen = Outcome()
    else:
        true = seen = yield from answer(call)
        if true.error is None:
            seen = replace(true, result=tool.content(true.result))
    target = Target(tool.name, call.stream, tool.returns, lambda: map(tool.content, results(call)))
    whole = seen
    for fault in hitting:
        if (altered := fault._apply(seen, target)) is not seen:
            call.faults += (fault.name,)
            call.stored, seen = None, altered
    if seen is whole:
        return true
    if set(call.faults) <= {"truncate", "delay"}:
        with suppress(Exception):  # a failure that is cut short is a failure still
            failed = tool.status(true.result) == "error" if tool.status else is_error(whole.result)
            call.status = "error" if failed else None
    if seen.error is None:
        seen.result = tool.with_content(true.result, seen.result)
    return seen

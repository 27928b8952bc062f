"""Running real tools, and noticing what they do to each other."""

import threading
from contextvars import ContextVar

from sandbox._calls import Outcome
from sandbox._core.attempt import Attempt
from sandbox._core.capture import Capture
from sandbox._core.jobs import Job
from sandbox._core.registry import Tool
from sandbox._errors import SandboxError, WorldDiverged

__tracebackhide__ = True


class Runner:
    def __init__(self, capture: Capture, *, has_world: bool) -> None:
        self._inside: ContextVar[Attempt | None] = ContextVar("inside", default=None)
        self._capture = capture
        self._has_world = has_world
        self._lock = threading.Lock()
        self._watched: dict[Attempt, bool] = {}  # whether each has met another call's write
        self._writing: set[Attempt] = set()
        self._refusals: dict[Attempt, SandboxError] = {}

    def run(self, attempt: Attempt) -> Job[Outcome]:
        self._capture.refuse_placeholders(attempt)
        attempt.source, attempt.running = "live", True
        token = self._inside.set(None if attempt.tool.passthrough else attempt)
        try:
            outcome: Outcome = yield attempt
        finally:
            attempt.running = False  # a task that it started may outlive it
            self._inside.reset(token)
        if refusal := self._refusals.pop(attempt, None):
            raise refusal
        if isinstance(outcome.error, SandboxError):
            raise outcome.error
        return outcome

    def in_tool(self) -> bool:
        """Whether this code runs inside a real tool whose answer is being recorded."""
        outer = self._inside.get()
        return outer is not None and outer.running

    def is_inner(self, tool: Tool) -> bool:
        """Whether a real tool is making this call. If so, its effects count as that tool's."""
        outer = self._inside.get()
        if outer is None or not outer.running:
            return False
        if tool.external and outer.again:
            raise self._refusals.setdefault(outer, _repeat_refused(outer, tool))
        outer.external |= tool.external
        if tool.writes or (tool.writes is None and not self._has_world):
            self.mark_write(outer)
        return True

    def watch(self, attempt: Attempt) -> None:
        with self._lock:
            self._watched[attempt] = bool(self._writing)

    def mark_write(self, attempt: Attempt) -> None:
        attempt.write = True
        with self._lock:
            if attempt in self._watched:
                self._writing.add(attempt)
            for other in self._watched:
                if other is not attempt:
                    self._watched[other] = True

    def overlapped(self, attempt: Attempt) -> bool:
        """Whether another call wrote while this one was watched."""
        return self._watched[attempt]

    def unwatch(self, attempt: Attempt) -> None:
        with self._lock:
            del self._watched[attempt]
            self._writing.discard(attempt)


def _repeat_refused(outer: Attempt, tool: Tool) -> SandboxError:
    return WorldDiverged(
        f"Running {outer.tool.name} again would call the external {tool.name}, which its "
        "recording does not show, so it was stopped. Record afresh with --sandbox-mode=record."
    )

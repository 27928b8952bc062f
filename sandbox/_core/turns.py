"""The order in which real calls run: reads together, anything else alone, first come first.

Turns only make overlaps rare. Whether one happened is judged afterwards, so a turn can be forced
where waiting would hang.
"""

import threading
from collections import deque
from typing import TYPE_CHECKING

from sandbox._errors import SandboxError

if TYPE_CHECKING:
    from concurrent.futures import Future

PATIENCE = 3.0  # seconds with no call ending, after which a read and a write may overlap
STALL = 20  # patiences with no call ending, after which waiting is taken for a deadlock


class Turn:
    __slots__ = ("alone", "ended", "idle", "ready", "thread", "tool", "turns")

    def __init__(self, turns: "Turns", tool: str, alone: bool) -> None:
        self.turns = turns
        self.tool = tool
        self.alone = alone
        self.thread = threading.get_ident()
        self.ready: Future[None] | None = None  # None if there was no need to wait
        self.ended = 0
        self.idle = 0


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[Turn] = set()
        self._alone: list[Turn] = []  # the running turns that asked to be alone
        self._waiting: deque[Turn] = deque()
        self._ended = 0

    def ask(self, tool: str, *, alone: bool) -> Turn:
        turn = Turn(self, tool, alone)
        with self._lock:
            if not self._waiting and self._fits(turn):
                self._start(turn)
            else:
                from concurrent.futures import Future  # most runs never wait

                turn.ready, turn.ended = Future(), self._ended
                turn.ready.set_running_or_notify_cancel()
                self._waiting.append(turn)
        return turn

    def end(self, turn: Turn) -> None:
        with self._lock:
            self._ended += 1
            if turn not in self._running:
                self._waiting.remove(turn)
            elif turn.alone:
                self._alone.remove(turn)
            self._running.discard(turn)
            while self._waiting and self._fits(self._waiting[0]):
                self._start(self._waiting.popleft())

    def block(self, turn: Turn) -> None:
        """A thread is about to wait, which stops its own event loop's tasks from ever ending."""
        with self._lock:
            if turn in self._running:
                return
            if any(other.thread == turn.thread for other in self._running):
                self._force(turn)
            elif any(o.thread == turn.thread and o is not turn for o in self._waiting):
                self._waiting.remove(turn)
                self._waiting.appendleft(turn)
                if self._fits(turn):
                    self._force(turn)

    def lose_patience(self, turn: Turn) -> None:
        """One call may be waiting for another that is queued behind it."""
        with self._lock:
            turn.idle = turn.idle + 1 if turn.ended == self._ended else 0
            turn.ended = self._ended
            if turn in self._running or not turn.idle:
                return
            if not (turn.alone and self._alone):
                self._force(turn)
            elif turn.idle >= STALL:
                holder = self._alone[0].tool
                raise SandboxError(
                    f"{turn.tool} waited {STALL * PATIENCE:g} s for {holder}, as calls that may "
                    f"write run one at a time. If {holder} calls tools from a thread of its own, "
                    "start it with contextvars.copy_context().run; else don't overlap the two."
                )

    def _fits(self, turn: Turn) -> bool:
        return not (self._running if turn.alone else self._alone)

    def _force(self, turn: Turn) -> None:
        self._waiting.remove(turn)
        self._start(turn)

    def _start(self, turn: Turn) -> None:
        self._running.add(turn)
        if turn.alone:
            self._alone.append(turn)
        if turn.ready:
            turn.ready.set_result(None)

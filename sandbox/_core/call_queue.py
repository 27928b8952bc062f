"""The order in which real calls run: reads together, anything else alone, first come first.

The queue only makes overlaps rare. Whether one happened is judged afterwards, so a call can be let
through where waiting would hang.
"""

import threading
from collections import deque
from typing import TYPE_CHECKING

from sandbox._errors import SandboxError

if TYPE_CHECKING:
    from concurrent.futures import Future

PATIENCE = 3.0  # seconds with no call ending, after which a read and a write may overlap
STALL = 20  # patiences with no call ending, after which waiting is taken for a deadlock


class Ticket:
    __slots__ = ("alone", "ended", "idle", "queue", "ready", "thread", "tool")

    def __init__(self, queue: "CallQueue", tool: str, alone: bool) -> None:
        self.queue = queue
        self.tool = tool
        self.alone = alone
        self.thread = threading.get_ident()
        self.ready: Future[None] | None = None  # None if there was no need to wait
        self.ended = 0
        self.idle = 0

    def wait(self) -> None:
        if self.ready:
            self.queue.block(self)
            while not self.ready.done():
                try:
                    self.ready.result(PATIENCE)
                except TimeoutError:
                    self.queue.lose_patience(self)

    async def await_(self) -> None:
        import asyncio

        if self.ready:
            ready = asyncio.wrap_future(self.ready)
            while not (await asyncio.wait([ready], timeout=PATIENCE))[0]:
                self.queue.lose_patience(self)


class CallQueue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[Ticket] = set()
        self._alone: list[Ticket] = []  # the running calls that asked to be alone
        self._waiting: deque[Ticket] = deque()
        self._ended = 0

    def ask(self, tool: str, *, alone: bool) -> Ticket:
        ticket = Ticket(self, tool, alone)
        with self._lock:
            if not self._waiting and self._fits(ticket):
                self._start(ticket)
            else:
                from concurrent.futures import Future  # most runs never wait

                ticket.ready, ticket.ended = Future(), self._ended
                ticket.ready.set_running_or_notify_cancel()
                self._waiting.append(ticket)
        return ticket

    def end(self, ticket: Ticket) -> None:
        with self._lock:
            self._ended += 1
            if ticket not in self._running:
                self._waiting.remove(ticket)
            elif ticket.alone:
                self._alone.remove(ticket)
            self._running.discard(ticket)
            while self._waiting and self._fits(self._waiting[0]):
                self._start(self._waiting.popleft())

    def block(self, ticket: Ticket) -> None:
        """A thread is about to wait, which stops its own event loop's tasks from ever ending."""
        with self._lock:
            if ticket in self._running:
                return
            if any(other.thread == ticket.thread for other in self._running):
                self._force(ticket)
            elif any(o.thread == ticket.thread and o is not ticket for o in self._waiting):
                self._waiting.remove(ticket)
                self._waiting.appendleft(ticket)
                if self._fits(ticket):
                    self._force(ticket)

    def lose_patience(self, ticket: Ticket) -> None:
        """One call may be waiting for another that is queued behind it."""
        with self._lock:
            ticket.idle = ticket.idle + 1 if ticket.ended == self._ended else 0
            ticket.ended = self._ended
            if ticket in self._running or not ticket.idle:
                return
            if not (ticket.alone and self._alone):
                self._force(ticket)
            elif ticket.idle >= STALL:
                holder = self._alone[0].tool
                raise SandboxError(
                    f"{ticket.tool} waited {STALL * PATIENCE:g} s for {holder}, as calls that may "
                    f"write run one at a time. If {holder} waits for a worker that calls tools, "
                    "start that worker inside it, or name it in passthrough=."
                )

    def _fits(self, ticket: Ticket) -> bool:
        return not (self._running if ticket.alone else self._alone)

    def _force(self, ticket: Ticket) -> None:
        self._waiting.remove(ticket)
        self._start(ticket)

    def _start(self, ticket: Ticket) -> None:
        self._running.add(ticket)
        if ticket.alone:
            self._alone.append(ticket)
        if ticket.ready:
            ticket.ready.set_result(None)

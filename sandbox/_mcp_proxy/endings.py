"""Clients end a stdio server by closing its input, by a signal, or by a kill. All end the input."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import suppress

_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK")
    if hasattr(signal, name)
]


async def input_lines() -> AsyncIterator[str]:
    """Standard input, until it closes or a signal comes. The SDK's reader can't be interrupted."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str | None]()

    def put(line: str | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lines.put_nowait, line)

    def read() -> None:
        # Not sys.stdin, whose lock the interpreter needs at exit.
        with suppress(OSError), open(0, encoding="utf-8", errors="replace", closefd=False) as file:
            for line in file:
                put(line)
        put(None)

    for number in _SIGNALS:
        signal.signal(number, lambda *_: put(None))
    threading.Thread(target=read, daemon=True).start()
    while (line := await lines.get()) is not None:
        yield line


def save_even_if_killed() -> None:
    """Go on in a child, to which a kill of this process is only a signal to save and stop.

    Call it before any thread starts. Only the child returns.
    """
    if sys.platform == "win32":
        return
    watched, held = os.pipe()
    if child := os.fork():
        for number in _SIGNALS:
            signal.signal(number, lambda received, _: os.kill(child, received))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    os.close(held)
    os.setsid()  # some clients kill the whole process group

    def watch() -> None:
        os.read(watched, 1)  # returns when the parent is gone
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()

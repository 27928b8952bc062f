"""Saying why a request missed, and what fixes it."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import msgspec

from sandbox._cassette.diff import differences, shared_start
from sandbox._errors import run_with
from sandbox._http.file import Exchange, Request

_SHOWN = 10


def explain(path: Path, held: Sequence[Exchange], request: Request, trial: int, used: int) -> str:
    """`used` counts the recorded answers to this very request, if they have run out."""
    fix = f"add it with {run_with('extend')}, or start afresh with --sandbox-mode=record."
    ours = [exchange.request for exchange in held if exchange.trial == trial]
    if not held:
        reasons = ["That file does not exist yet, or is empty."]
        fix = f"record it with http=True and {run_with('record')}."
    elif used:
        reasons = [f"Its {used} recorded answers differ from each other, and all are used up."]
    elif not ours:
        reasons = [f"Each trial keeps its own answers, and trial {trial} has none."]
    else:
        reasons = _nearest(ours, request)
    heading = f"{request.method} {request.url} has no recording in {path}."
    return "\n  ".join([heading, *reasons, f"Fix: {fix}"])


def _nearest(recorded: Sequence[Request], request: Request) -> list[str]:
    now, key = msgspec.to_builtins(request), request.key()

    def distance(other: Request) -> tuple[int, int]:
        changed = sum(1 for _ in differences(msgspec.to_builtins(other), now))
        return changed, -shared_start(other.key(), key)

    # A later turn differs from the one before it only by a few messages, so shapes come first.
    alike = [other for other in recorded if _shape(other) == _shape(request)]
    nearest = min(alike or recorded, key=distance)
    changes = islice(differences(msgspec.to_builtins(nearest), now), _SHOWN)
    return [
        f"Nearest: {nearest.method} {nearest.url}",
        *(f"  {change.removeprefix('json.')}" for change in changes),
    ]


def _shape(request: Request) -> list[int]:
    body = request.json if isinstance(request.json, dict) else {}
    turns = (body.get(name) for name in ("messages", "input", "contents"))
    return [len(items) for items in turns if isinstance(items, list)]

"""A trial's sandbox, and what only a suite asks of it."""

from typing import Any

from sandbox._core.call import Policy
from sandbox._core.sandbox import Sandbox, Session


class TrialSandbox(Sandbox):
    def __init__(self, policy: Policy, *args: Any, **options: Any) -> None:
        self._policy = policy
        super().__init__(*args, **options)


def external_tools(session: Session) -> frozenset[str]:
    """Those that were declared external, or whose calls on this run's path are."""
    declared = (tool.name for tool in session.tools.values() if tool.external)
    seen = (line.tool for line in session.pipeline.matcher.path if line.effect == "external")
    return frozenset([*declared, *seen])


def moves(session: Session) -> tuple[str, ...] | None:
    """The tool of each call that changed the world, if one was watched."""
    if end_state(session) is None:
        return None
    if session.mode in ("live", "refresh"):
        return tuple(session.pipeline.path.moves)
    return tuple(line.tool for line in session.pipeline.matcher.path if line.world)


def end_state(session: Session) -> str | None:
    """What tells two runs' worlds apart, if a world was watched."""
    if session.mode in ("live", "refresh"):
        return session.pipeline.path.expected
    changes = [line.world for line in session.pipeline.matcher.path if line.world]
    watched = session.world is not None or ((header := session.cassette.header) and header.world)
    return changes[-1] if changes else "seed" if watched else None

"""What only a suite asks of a session."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sandbox import _clock
from sandbox._core.catch_up import to_seed
from sandbox._core.rebuild import call_of
from sandbox._core.run_tool import PendingCall
from sandbox._core.session import Session
from sandbox._core.wrappers import outcome_of
from sandbox._errors import CannotRebuild, SandboxError
from sandbox._protocols import Change


class TrialControl:
    """Ends the run with `Halt` at its first error, past `max_steps`, or at a new external call.

    Each real call and each reset happens inside `around_call()`. Make it before the session opens.
    """

    def __init__(
        self,
        session: Session,
        *,
        max_steps: int | None = None,
        block_external: bool = False,
        around_call: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._session, self._pipeline = session, session.pipeline
        pipeline, session.warns = session.pipeline, False
        pipeline.halts, pipeline.max_steps, pipeline.tracker.alone = True, max_steps, around_call
        if block_external:
            pipeline.runner.forbid, pipeline.runner.watches = self._refuse, True

    @property
    def halted(self) -> str | None:
        return self._pipeline.halted

    def known_changes(self) -> list[Change] | None:
        """What the agent's calls changed in the world, if no tool has to run to tell."""
        if self._pipeline.tracker.is_behind:
            return [] if self.end_state() == "seed" else None
        return self._pipeline.tracker.arranged.agents_changes()

    def external_tools(self) -> frozenset[str]:
        """Those that were declared external, or whose calls on this run's path are."""
        declared = (tool.name for tool in self._session.tools.values() if tool.external)
        seen = (line.tool for line in self._pipeline.matcher.path if line.effect == "external")
        return frozenset([*declared, *seen])

    def end_state(self) -> str | None:
        """What tells two runs' worlds apart, if a world was watched."""
        session, header = self._session, self._session.cassette.header
        if session.mode in ("live", "refresh"):
            return self._pipeline.tracker.expected
        changes = [line.world for line in self._pipeline.matcher.path if line.world]
        watched = session.world is not None or (header and header.world)
        return changes[-1] if changes else "seed" if watched else None

    def restore_seed(self) -> None:
        """Replay resets no world on entry, so one that it caught up is put back for the next."""
        session = self._session
        if session.world is not None and session.mode == "replay" and session.seed:
            with _clock.pinned(session.now):
                to_seed(session.world)

    def adopt(self, other: Session) -> None:
        """Take over the tools that another run wrapped, and repeat its set-up."""
        for tool in other.tools.values():
            self._session.declarations.admit(tool)
        for fn, args, kwargs in other.set_ups:
            if inspect.iscoroutine(begun := self._session.arrange(fn, args, kwargs)):
                asyncio.run(begun)

    def call(self, name: str, args: Mapping[str, Any]) -> None:
        """Make a call with no agent. It leaves a step, as any other does."""
        if (tool := self._session.tools.get(name)) is None:
            raise CannotRebuild(f"there is no tool named {name}")
        outcome_of(self._pipeline, call_of(tool, dict(args), {}, self._pipeline.capture))

    def _refuse(self, call: PendingCall, doing: str) -> SandboxError:
        self._pipeline.halted = "external"
        return SandboxError(f"{call.tool.name} was not run, since it {doing}.")

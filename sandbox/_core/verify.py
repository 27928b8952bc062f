"""Finding drift: comparing every recorded path with what the real tools say."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Unpack

from sandbox._cassette import store
from sandbox._cassette.format import Cassette
from sandbox._codec import Codec
from sandbox._core import consistency
from sandbox._core.pipeline import Pipeline
from sandbox._core.registry import Names, WrapOptions
from sandbox._core.run_tool import Resumable, drive
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._core.walk import Finding, State, Walk
from sandbox._errors import CannotRebuild, SandboxError
from sandbox._protocols import World
from sandbox._redaction import Rule

__tracebackhide__ = True


@dataclass(frozen=True, slots=True)
class Drift:
    """What `verify` found. It is true if the cassette still holds."""

    checked: int
    changed: tuple[Finding, ...]
    skipped: tuple[Finding, ...]
    _excused: int = field(default=0, repr=False)  # the skips that an external call accounts for

    @property
    def passed(self) -> bool:
        """Nothing changed, something was checked, and only external calls stood in the way."""
        whole = len(self.skipped) == self._excused and (self.checked > 0 or not self.skipped)
        return whole and not self.changed

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        counts = f"{self.checked} checked, {len(self.changed)} changed, {len(self.skipped)} skipped"
        changed = [f"  changed, {finding}" for finding in self.changed]
        return "\n".join([counts, *changed, *(f"  skipped, {finding}" for finding in self.skipped)])


def verify(
    cassette: str | os.PathLike[str],
    tools: Any,
    world: World | None = None,
    *,
    dispatcher: bool = False,
    supply: Mapping[str, Any] | None = None,
    redact: Iterable[Rule] = (),
    reveal: Names = (),
    types: Iterable[Codec | type] = (),
    pin_random: bool = True,
    **options: Unpack[WrapOptions],
) -> Drift:
    """Run every recorded path on the real `tools`, and report what has changed, with a diff.

    `tools` come in any shape that `wrap` takes, or with `dispatcher=True` as one `fn(name, args)`.
    `supply` gives, by name, the arguments that the cassette ignored or redacted, and a framework's
    context. The other options are those that the cassette was recorded with.

    External calls are never run, nor is any write without a world. The file is untouched.
    """
    recorded = store.read_existing(cassette)
    now = consistency.clock_for(recorded, None, "replay")
    if recorded.header and recorded.header.world and world is None:
        raise SandboxError(f"{cassette} was recorded against a world. Pass it to verify.")
    settings: dict[str, Any] = {"redact": redact, "reveal": reveal, "types": types}
    with Sandbox(mode="live", world=world, now=now, pin_random=pin_random, **settings) as box:
        session = session_of(box)
        if session.seed:
            consistency.check_seed(recorded, session.seed)
        (box.wrap_dispatcher if dispatcher else box.wrap)(tools, **options)
        if not callable(tools) and (isinstance(tools, dict) or hasattr(tools, "__dict__")):
            with suppress(SandboxError):  # frozen; `wrap` has raised any other objection
                box.patch(tools, **options)  # to stop a tool that now calls an external one
        return drive(_Check(recorded, session.pipeline, supply or {}).drift(), session.coder)


class _Check(Walk):
    def __init__(self, cassette: Cassette, pipeline: Pipeline, supply: Mapping[str, Any]) -> None:
        super().__init__(cassette, pipeline, supply)
        self._checked = self._excused = 0
        self._changed: list[Finding] = []
        self._skipped: list[Finding] = []
        pipeline.runner.watches = True
        pipeline.capture.open(cassette, "replay")
        # So that a supplied secret is redacted from a reply as it was when recording.
        pipeline.capture.redactor.tree({k: v for k, v in supply.items() if type(v) is str})

    def drift(self) -> Resumable[Drift]:
        yield from self._walk(State(as_recorded=True))
        changed, skipped = (
            tuple(sorted(findings, key=attrgetter("line")))
            for findings in (self._changed, self._skipped)
        )
        return Drift(self._checked, changed, skipped, self._excused)

    def _visit(self, index: int, state: State) -> Resumable[State]:
        line = self.cassette.lines[index]
        if self._is_external(line):
            self._skip(index, "it is external, so it is never run again", excused=True)
            return self._past_external(state, line, line)
        try:
            call = self._rebuild(line, state)
            self._go_to(state)
            if obstacle := self._tracker.obstacle_for(call.tool):
                raise CannotRebuild(obstacle)
            after = yield from self._ask(call, line, state)
        except SandboxError as error:
            if isinstance(error, CannotRebuild):
                self._skip(index, str(error), excused=state.past_external)
            else:
                self._check(index, [str(error)])
            follows = f"it follows line {self.cassette.numbers[index]}"
            lost = state.out_of_reach or (follows if self._is_write(line) else None)
            return replace(state, out_of_reach=lost)
        # The answer may well be the same, but defaults are part of the key.
        if added := self._new_arguments(line, call):
            self._check(
                index, [f"its signature has changed: it now takes {added}, so it will miss"]
            )
        else:
            self._check(index, self._differences(line, call, state))
        return after

    def _check(self, index: int, changes: list[str]) -> None:
        self._checked += 1
        if changes:
            self._changed.append(self._finding(index, changes))

    def _skip(self, index: int, reason: str, *, excused: bool) -> None:
        self._skipped.append(self._finding(index, [reason]))
        self._excused += excused

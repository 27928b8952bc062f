"""Finding drift: running every recorded path on the real tools."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sandbox._calls import Call
from sandbox._cassette import store
from sandbox._cassette.diff import describe_line
from sandbox._cassette.format import Cassette, Line
from sandbox._codec import Codec
from sandbox._core import opening
from sandbox._core.attempt import Attempt
from sandbox._core.catch_up import to_seed
from sandbox._core.engine import Engine
from sandbox._core.jobs import finish
from sandbox._core.rebuilding import Changed, Skip, rebuild
from sandbox._core.registry import Names
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._errors import SandboxError
from sandbox._protocols import World
from sandbox._redaction import Rule

_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Finding:
    """A recorded call that changed, or that could not be run again."""

    line: int
    call: str
    after: str | None  # the write before it
    details: tuple[str, ...]

    def __str__(self) -> str:
        heading = f"line {self.line}: {self.call}" + (f" after {self.after}" if self.after else "")
        return "\n    ".join([heading, *self.details])


@dataclass(frozen=True, slots=True)
class Drift:
    """What `verify` found. It is true if the cassette still holds."""

    checked: int
    changed: tuple[Finding, ...]
    skipped: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        """Nothing changed, and not merely because everything was skipped."""
        return not self.changed and (self.checked > 0 or not self.skipped)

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
    writes: Names | None = None,
    external: Names = (),
    ignore: Names | Mapping[str, Names] = (),
    vary: Callable[[Call], Any] | None = None,
    redact: Iterable[Rule] = (),
    types: Iterable[Codec | type] = (),
) -> Drift:
    """Run every recorded path on the real `tools`, and report what has changed, with a diff.

    `tools` are plain callables in any shape that `wrap` takes, or with `dispatcher=True` one
    `fn(name, args)`. `supply` gives, by name, the arguments that the cassette ignored or redacted.
    The other options are those that the cassette was recorded with.

    External writes are never run, nor is any write without a world. The file is untouched.
    """
    recorded = store.read_existing(cassette)
    now = opening.clock_for(recorded, None, "replay")
    if recorded.header and recorded.header.world and world is None:
        raise SandboxError(f"{cassette} was recorded against a world. Pass it to verify.")
    options: dict[str, Any] = {
        "writes": writes,
        "external": external,
        "ignore": ignore,
        "vary": vary,
    }
    with Sandbox(world=world, now=now, redact=redact, types=types) as box:
        if world is not None:
            opening.check_seed(recorded, to_seed(world))
        (box.wrap_dispatcher if dispatcher else box.wrap)(tools, **options)
        if not callable(tools) and (isinstance(tools, dict) or hasattr(tools, "__dict__")):
            with suppress(SandboxError):  # frozen; `wrap` has raised any other objection
                box.patch(tools, **options)  # to stop a tool that now calls an external one
        walk = _Walk(
            recorded, session_of(box).engine, tools if dispatcher else None, dict(supply or {})
        )
        return walk.everything()


class _Walk:
    """Visits each state once, going back to the seed only to take another branch."""

    def __init__(
        self, cassette: Cassette, engine: Engine, dispatcher: Any, supply: dict[str, Any]
    ) -> None:
        self._cassette = cassette
        self._engine = engine
        self._world = engine.keeper.world
        self._dispatcher = dispatcher
        self._supply = supply
        self._at: str | None = None  # the state that the world is in; "" for none of them
        self._strayed: set[str | None] = set()  # states whose world is no longer as recorded
        self._checked = 0
        self._changed: list[Finding] = []
        self._skipped: list[Finding] = []

    def everything(self) -> Drift:
        # So that a supplied secret is redacted from a reply as it was when recording.
        secrets = {name: value for name, value in self._supply.items() if type(value) is str}
        self._engine.capture.redactor.tree(secrets)
        pending = self._children(None)
        while pending:
            pending += self._visit(pending.pop())
        changed, skipped = (
            tuple(sorted(findings, key=lambda finding: finding.line))
            for findings in (self._changed, self._skipped)
        )
        return Drift(self._checked, changed, skipped)

    def _visit(self, index: int) -> list[int]:
        """Check one line, and give the lines that can be checked after it."""
        line = self._cassette.lines[index]
        try:
            if changes := self._changes(line):
                self._changed.append(self._finding(index, changes[:_SHOWN]))
        except Skip as skip:
            self._skipped.append(self._finding(index, [str(skip)]))
        except Changed as change:
            self._changed.append(self._finding(index, [str(change)]))
            self._checked += 1
            if self._is_read(line):
                return self._children(line)
        else:
            self._checked += 1
            return self._children(line)
        self._skip_after(index)
        return []

    def _children(self, write: Line | None) -> list[int]:
        """As a stack: reads come off first, in file order."""
        if write is not None and self._cassette.writes.get(write.id or "") is not write:
            return []
        indexes = self._cassette.children.get(write.id if write else None, [])
        return sorted(indexes, key=lambda i: (self._cassette.lines[i].id is None, -i))

    def _skip_after(self, index: int) -> None:
        reason = f"it follows line {self._cassette.numbers[index]}"
        pending = self._children(self._cassette.lines[index])
        while pending:
            later = pending.pop()
            self._skipped.append(self._finding(later, [reason]))
            pending += self._children(self._cassette.lines[later])

    def _changes(self, line: Line) -> list[str]:
        attempt = self._attempt(line)
        try:
            self._go_to(line)
            before, self._at = self._fingerprint(), ""
            outcome = finish(self._engine.runner.run(attempt), self._engine.coder)
            after = self._fingerprint()
            changes = list(self._engine.capture.changes(line, attempt, outcome))
        except SandboxError as error:
            raise Changed(str(error)) from None
        self._at = line.id or (line.after if after == before else "")
        if (after != before) != bool(line.world):
            change = f"it {'no longer' if line.world else 'now'} changes the world"
        elif line.world and after != line.world and line.after not in self._strayed:
            change = "the world ends in another state than was recorded"
        else:
            change = None
        # Every later write would end in another state too, and is not to blame for that.
        if line.id and (change or (line.after in self._strayed and after != line.world)):
            self._strayed.add(line.id)
        return [change, *changes] if change else changes

    def _go_to(self, line: Line) -> None:
        if self._at != line.after and self._world is not None:
            self._at = ""
            to_seed(self._world)
            for write in self._cassette.writes_before(line):
                finish(self._engine.runner.run(self._attempt(write)), self._engine.coder)

    def _attempt(self, line: Line) -> Attempt:
        tool = self._engine.registry.declared(line.tool)
        if line.effect == "external" or (tool and tool.external):
            raise Skip("it is external, so it is never run again")
        if tool is None:
            raise Changed(f"there is no tool named {line.tool} any more")
        if self._world is None and not self._is_read(line):
            raise Skip("it may write, and there is no world to run it in; if not, pass writes=")
        return rebuild(line, tool, self._dispatcher, self._supply, self._engine.capture)

    def _is_read(self, line: Line) -> bool:
        tool = self._engine.registry.declared(line.tool)
        return not (self._engine.matcher.is_write(line) or (tool and tool.writes))

    def _fingerprint(self) -> str | None:
        return None if self._world is None else str(self._world.fingerprint())

    def _finding(self, index: int, details: list[str]) -> Finding:
        line, text = self._cassette.lines[index], self._engine.capture.redactor.text
        after = None if line.after is None else describe_line(self._cassette.writes[line.after])
        number = self._cassette.numbers[index]
        return Finding(number, describe_line(line), after, tuple(map(text, details)))

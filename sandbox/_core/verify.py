"""Finding drift: running every recorded path on the real tools."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from sandbox._cassette import files
from sandbox._cassette.diff import describe_line
from sandbox._cassette.format import Cassette, Line
from sandbox._core import binding, opening
from sandbox._core.attempt import Attempt
from sandbox._core.engine import Engine
from sandbox._core.jobs import finish
from sandbox._core.keeper import to_seed
from sandbox._core.sandbox import Sandbox
from sandbox._core.tools import Names
from sandbox._values.codec import Codec
from sandbox._values.errors import CassetteError, SandboxError
from sandbox._values.redaction import Rule, find_placeholder
from sandbox._values.world import World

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
    redact: Iterable[Rule] = (),
    types: Iterable[Codec | type] = (),
) -> Drift:
    """Run every recorded path on the real `tools`, and report what has changed, with a diff.

    `tools` are plain callables in any shape that `wrap` takes, or with `dispatcher=True` one
    `fn(name, args)`. `supply` gives, by name, the arguments that the cassette ignored or redacted.
    External writes are never run, nor is any write without a world. The file is untouched.
    """
    recorded = files.read_existing(cassette)
    now = opening.clock_for(recorded, None, "replay")
    if recorded.header and recorded.header.world and world is None:
        raise SandboxError(f"{cassette} was recorded against a world. Pass it to verify.")
    with Sandbox(world=world, now=now, redact=redact, types=types) as box:
        if world is not None and recorded.header and recorded.header.world:
            opening.check_seed(recorded, to_seed(world))
        wrap = box.wrap_dispatcher if dispatcher else box.wrap
        wrap(tools, writes=writes, external=external)
        walk = _Walk(recorded, box._run.engine, tools if dispatcher else None, dict(supply or {}))
        return walk.everything()


class _Skip(Exception):
    """The reason that a call can't be run again."""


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
        self._at: str | None = None  # the state that the world is in
        self._checked = 0
        self._changed: list[Finding] = []
        self._skipped: list[Finding] = []

    def everything(self) -> Drift:
        pending = self._children(None)
        while pending:
            index = pending.pop()
            line = self._cassette.lines[index]
            try:
                if changes := self._changes(line):
                    self._changed.append(self._finding(index, changes[:_SHOWN]))
                self._checked += 1
            except _Skip as skip:
                self._skip(index, str(skip))
            else:
                pending += self._children(line)
        changed, skipped = (
            tuple(sorted(findings, key=lambda finding: finding.line))
            for findings in (self._changed, self._skipped)
        )
        return Drift(self._checked, changed, skipped)

    def _children(self, write: Line | None) -> list[int]:
        """As a stack: reads come off first, in file order."""
        if write is not None and self._cassette.writes.get(write.id or "") is not write:
            return []
        indexes = self._cassette.children.get(write and write.id, [])
        return sorted(indexes, key=lambda i: (self._cassette.lines[i].id is None, -i))

    def _skip(self, index: int, reason: str) -> None:
        self._skipped.append(self._finding(index, [reason]))
        pending = self._children(self._cassette.lines[index])
        while pending:
            later = pending.pop()
            reason = f"it follows line {self._cassette.numbers[index]}"
            self._skipped.append(self._finding(later, [reason]))
            pending += self._children(self._cassette.lines[later])

    def _changes(self, line: Line) -> list[str]:
        try:
            attempt = self._attempt(line)
        except (LookupError, TypeError) as gone:
            self._at = line.id or self._at
            return [str(gone.args[0])]
        self._go_to(line)
        before = self._fingerprint()
        try:
            outcome = finish(self._engine.runner.run(attempt), self._engine.coder)
            changes = list(self._engine.capture.changes(line, attempt, outcome))
        except SandboxError as error:
            self._at = ""
            return [str(error)]
        after = self._fingerprint()
        self._at = line.id or (line.after if after == before else "")
        watched = self._cassette.header and self._cassette.header.world
        if watched and (after != before) != bool(line.world):
            changes.append(f"it {'no longer' if line.world else 'now'} changes the world")
        elif line.world and after != line.world:
            changes.append("the world ends in another state than was recorded")
        return changes

    def _go_to(self, line: Line) -> None:
        if self._at != line.after and self._world is not None:
            to_seed(self._world)
            for write in self._cassette.writes_before(line):
                try:
                    finish(self._engine.runner.run(self._attempt(write)), self._engine.coder)
                except (LookupError, TypeError, SandboxError):
                    continue  # reported when that write was first visited
            self._at = line.after

    def _attempt(self, line: Line) -> Attempt:
        engine = self._engine
        tool = engine.registry.declared(line.tool)
        if tool is None:
            raise LookupError(f"there is no tool named {line.tool} any more")
        if line.effect == "external" or tool.external:
            raise _Skip("it is external, so it is never run again")
        is_read = line.effect is None or (line.effect == "unknown" and tool.writes is False)
        if self._world is None and (tool.writes or not is_read):
            raise _Skip("it may write, and there is no world to run it in; if not, pass writes=")
        fn = self._dispatcher or tool.source
        if tool.adapted and not self._dispatcher:
            raise SandboxError(
                f"verify runs plain callables. Pass the function behind {line.tool}."
            )
        args = self._arguments(line)
        if self._dispatcher:
            positional, keywords = (line.tool, args), dict[str, Any]()
        else:
            positional, keywords = self._fit(fn, args)
        attempt = Attempt(tool, fn, binding.kind_of(fn), positional, keywords, args, again=True)
        # So that a supplied secret is redacted from the reply as it was when recording.
        engine.capture.redactor.tree({k: v for k, v in self._supply.items() if type(v) is str})
        return attempt

    def _arguments(self, line: Line) -> dict[str, Any]:
        try:
            args = dict(self._engine.coder.loads(bytes(line.args)))
        except (CassetteError, TypeError, ValueError) as error:
            raise _Skip(f"its arguments can't be rebuilt: {error}") from None
        for name, tree in msgspec.json.decode(line.args).items():
            if find_placeholder(msgspec.json.encode(tree)):
                if name not in self._supply:
                    raise _Skip(f'{name} was redacted; pass supply={{"{name}": ...}}')
                args[name] = self._supply[name]
        return args

    def _fit(self, fn: Any, args: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        signature = binding.signature_of(fn)
        supplied = {k: v for k, v in self._supply.items() if k in signature.parameters}
        positional, keywords = binding.unbind(signature, supplied | args)
        try:
            signature.bind(*positional, **keywords)
        except TypeError as error:
            raise TypeError(
                f"its signature has changed: {error}. If the cassette ignored that, pass supply="
            ) from None
        return positional, keywords

    def _fingerprint(self) -> str | None:
        return None if self._world is None else str(self._world.fingerprint())

    def _finding(self, index: int, details: list[str]) -> Finding:
        line, text = self._cassette.lines[index], self._engine.capture.redactor.text
        after = None if line.after is None else describe_line(self._cassette.writes[line.after])
        number = self._cassette.numbers[index]
        return Finding(number, describe_line(line), after, tuple(map(text, details)))

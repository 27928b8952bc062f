"""Finding drift: running every recorded path on the real tools."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Unpack

import msgspec

from sandbox._cassette import store
from sandbox._cassette.diff import describe_line
from sandbox._cassette.format import Cassette, Line
from sandbox._codec import Codec, Coder, key
from sandbox._codec.ignore import without
from sandbox._codec.stored import parse
from sandbox._core import consistency, signatures
from sandbox._core.capture import Capture
from sandbox._core.catch_up import to_seed
from sandbox._core.pipeline import Pipeline
from sandbox._core.registry import Tool, WrapOptions
from sandbox._core.run_tool import PendingCall, drive
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._errors import CassetteError, SandboxError
from sandbox._protocols import World
from sandbox._redaction import Rule, find_placeholder
from sandbox._redaction.placeholders import is_digest, is_distinct

__tracebackhide__ = True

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
    redact: Iterable[Rule] = (),
    reveal: str | Iterable[str] = (),
    types: Iterable[Codec | type] = (),
    **options: Unpack[WrapOptions],
) -> Drift:
    """Run every recorded path on the real `tools`, and report what has changed, with a diff.

    `tools` are plain callables in any shape that `wrap` takes, or with `dispatcher=True` one
    `fn(name, args)`. `supply` gives, by name, the arguments that the cassette ignored or redacted.
    The other options are those that the cassette was recorded with.

    External writes are never run, nor is any write without a world. The file is untouched.
    """
    recorded = store.read_existing(cassette)
    now = consistency.clock_for(recorded, None, "replay")
    if recorded.header and recorded.header.world and world is None:
        raise SandboxError(f"{cassette} was recorded against a world. Pass it to verify.")
    with Sandbox(world=world, now=now, redact=redact, reveal=reveal, types=types) as box:
        if world is not None:
            consistency.check_seed(recorded, to_seed(world))
        (box.wrap_dispatcher if dispatcher else box.wrap)(tools, **options)
        if not callable(tools) and (isinstance(tools, dict) or hasattr(tools, "__dict__")):
            with suppress(SandboxError):  # frozen; `wrap` has raised any other objection
                box.patch(tools, **options)  # to stop a tool that now calls an external one
        walk = _Walk(
            recorded, session_of(box).pipeline, tools if dispatcher else None, dict(supply or {})
        )
        return walk.everything()


class _Walk:
    """Visits each state once, going back to the seed only to take another branch."""

    def __init__(
        self, cassette: Cassette, pipeline: Pipeline, dispatcher: Any, supply: dict[str, Any]
    ) -> None:
        self._cassette = cassette
        self._pipeline = pipeline
        self._world = pipeline.tracker.world
        self._dispatcher = dispatcher
        self._supply = supply
        self._at: str | None = None  # the state that the world is in; "" for none of them
        self._strayed: set[str | None] = set()  # states whose world is no longer as recorded
        self._checked = 0
        self._changed: list[Finding] = []
        self._skipped: list[Finding] = []

    def everything(self) -> Drift:
        # So that a supplied secret is redacted from a reply as it was when recording.
        self._pipeline.capture.open(self._cassette, "replay")
        secrets = {name: value for name, value in self._supply.items() if type(value) is str}
        self._pipeline.capture.redactor.tree(secrets)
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
        call = self._attempt(line)
        try:
            self._go_to(line)
            before, self._at = self._fingerprint(), ""
            outcome = drive(self._pipeline.runner.run(call), self._pipeline.coder)
            after = self._fingerprint()
            changes = list(self._pipeline.capture.changes(line, call, outcome))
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
                drive(self._pipeline.runner.run(self._attempt(write)), self._pipeline.coder)

    def _attempt(self, line: Line) -> PendingCall:
        tool = self._pipeline.registry.declared(line.tool)
        if line.effect == "external" or (tool and tool.external):
            raise Skip("it is external, so it is never run again")
        if tool is None:
            raise Changed(f"there is no tool named {line.tool} any more")
        if self._world is None and not self._is_read(line):
            raise Skip("it may write, and there is no world to run it in; if not, pass writes=")
        return rebuild(line, tool, self._dispatcher, self._supply, self._pipeline.capture)

    def _is_read(self, line: Line) -> bool:
        tool = self._pipeline.registry.declared(line.tool)
        return not (self._pipeline.matcher.is_write(line) or (tool and tool.writes))

    def _fingerprint(self) -> str | None:
        return None if self._world is None else str(self._world.fingerprint())

    def _finding(self, index: int, details: list[str]) -> Finding:
        line, text = self._cassette.lines[index], self._pipeline.capture.redactor.text
        after = None if line.after is None else describe_line(self._cassette.writes[line.after])
        number = self._cassette.numbers[index]
        return Finding(number, describe_line(line), after, tuple(map(text, details)))


Args = dict[str, Any]
_Spread = tuple[tuple[Any, ...], Args]  # positional and keyword arguments


class Skip(Exception):
    """The reason that a call can't be run again."""


class Changed(Exception):
    """The reason that a recorded call no longer fits its tool."""


def rebuild(
    line: Line, tool: Tool, dispatcher: Any, supply: Mapping[str, Any], capture: Capture
) -> PendingCall:
    """`supply` holds, by name, the arguments that the line leaves out."""
    fn = dispatcher or tool.source
    if tool.adapted and not dispatcher:
        raise SandboxError(f"verify runs plain callables. Pass the function behind {line.tool}.")
    parameters, kept = signatures.signature_of(fn).parameters, without(dict(supply), tool.ignored)
    args = {k: v for k, v in supply.items() if k in parameters or (dispatcher and k not in kept)}
    args |= _arguments(line, tool, supply, capture)
    spread = _dispatched(tool, fn, args) if dispatcher else _direct(tool, fn, args, capture.coder)
    call = PendingCall(tool, fn, signatures.kind_of(fn), *spread, args, again=True)
    if line.vary and tool.vary:
        capture.identify(call)
    if line.vary and call.vary != key(parse(line.vary)):
        raise Skip("it was recorded under vary=; pass that, and supply= what gives its value")
    return call


def _arguments(line: Line, tool: Tool, supply: Mapping[str, Any], capture: Capture) -> Args:
    redactor = capture.redactor
    try:
        trees = redactor.restore(parse(redactor.unalias(bytes(line.args))))
        args = dict(capture.coder.decode(trees))
    except (CassetteError, TypeError, ValueError) as error:
        raise Skip(f"its arguments can't be rebuilt: {error}") from None
    for name, tree in trees.items():
        if not (placeholder := find_placeholder(msgspec.json.encode(tree))):
            continue
        if name in supply and not is_digest(placeholder):
            args[name] = supply[name]
        elif tool.defaults.get(name) and not is_distinct(placeholder):
            args[name] = tool.defaults[name]
        else:
            other = ", and is not the one supplied" if name in supply else ""
            raise Skip(f'{name} was redacted{other}; pass supply={{"{name}": ...}}')
    return args


def _direct(tool: Tool, fn: Any, args: Args, coder: Coder) -> _Spread:
    positional, keywords = signatures.unbind(signatures.signature_of(fn), args)
    try:
        bound = signatures.make_binder(tool.name, fn, coder)(*positional, **keywords)
    except TypeError as error:
        raise Changed(
            f"its signature has changed: {error}. If the cassette ignored that, pass supply="
        ) from None
    # The answer may well be the same, but defaults are part of the key.
    if added := [name for name in without(bound, tool.ignored) if name not in args]:
        raise Changed(
            f"its signature has changed: it now takes {', '.join(added)}, so replay will miss. "
            "If the cassette ignored that, pass ignore="
        )
    return positional, keywords


def _dispatched(tool: Tool, fn: Any, args: Args) -> _Spread:
    """A line holds the tool's arguments and the dispatcher's own side by side."""
    _, second, *others = signatures.signature_of(fn).parameters.values()
    if second.kind in signatures.VARIADIC:
        return (tool.name,), args
    args, own = dict(args), {}
    for name in (parameter.name for parameter in others):
        if stored := next((k for k in (f"**{name}", name) if k in args), None):
            own[name] = args.pop(stored)
    as_text = signatures.hints_of(fn).get(second.name) is str
    return (tool.name, json.dumps(args) if as_text else args), own

"""Turning a call and its outcome into what a cassette may hold: keyed, stored and redacted."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from sandbox._calls import Call, Outcome
from sandbox._cassette.diff import describe, differences
from sandbox._cassette.format import Cassette, Line
from sandbox._cassette.matching import Matcher
from sandbox._codec import Coder, call_key, key, plain_json
from sandbox._codec.ignore import encode_without, without
from sandbox._codec.stored import ABSENT, Stored, parse, parse_parts, revive, store
from sandbox._core.tools import PendingCall, Tool
from sandbox._errors import CassetteError, SandboxError, UnstorableValue, run_with
from sandbox._redaction import Redactor, answer, find_placeholder, given_by, without_suffixes
from sandbox._redaction.placeholders import PLACEHOLDER, all_in, is_digest
from sandbox._redaction.redactor import Dummies

_encode = msgspec.json.Encoder().encode
_PLACEHOLDERS = re.compile(PLACEHOLDER.pattern.encode())
_QUOTE = ord('"')


class Keys:
    def __init__(self, coder: Coder, redactor: Redactor, *, records: bool) -> None:
        self.coder = coder
        self.redactor = redactor
        self._records, self._has_rules = records, redactor.eager
        self._dummies: dict[tuple[str, bytes], Dummies] = {}
        self._redacted_calls: dict[str, list[tuple[bytes, Any, Any]]] = {}

    def open(self, cassette: Cassette, *, replaces: bool = False) -> None:
        """Spell each secret as this cassette does, unless it is to be replaced."""
        self.redactor.open(cassette.path)
        if not replaces:
            raws = (
                raw
                for line in cassette.lines
                for raw in (line.args, line.vary, line.bound, *line.parts().values())
            )
            self.redactor.recorded.append(lambda: map(bytes, raws))

    def identify(self, call: PendingCall, replayed: Matcher | None = None) -> None:
        """Fill in the call's stored arguments and its key.

        A key that is already in the cassette being `replayed` need not be searched for secrets.
        """
        tool, redactor, tree = call.tool, self.redactor, call.args
        try:
            if tool.ignored:
                raw = _encode(tree := encode_without(tree, tool.ignored, self.coder))
            else:
                raw = plain_json(tree) or _encode(tree := self.coder.encode(tree))
        except UnstorableValue as error:
            raise self._unstorable_argument(call, error) from error.__cause__
        call.raw = call.redacted = raw
        call.key = call_key(tool.volatile.masked(tree) if tool.volatile else tree)
        if tool.vary is not None:
            call.vary = self._vary(call)
            call.key += call.vary
        if tool.ignored or call.injected:  # a secret that is left out may come back in a result
            for name, value in call.all_args().items():
                if name not in tree or any(path[1:] for path in tool.ignored):
                    self._learn_left_out(name, value)
        whole = not (tool.volatile or self._has_rules or redactor.aliases)
        if replayed and whole and replayed.slot(tool, call.key):
            return
        if redactor.may_change(raw + call.vary):
            self._redact_arguments(call, tree)

    def is_storable(self, value: Any) -> bool:
        with suppress(UnstorableValue):
            self.coder.encode(value)
            return True
        return False

    def line(self, call: PendingCall) -> Line:
        """With no outcome yet."""
        vary = Raw(call.vary) if call.vary else ABSENT
        return Line(call.tool.name, Raw(call.redacted), vary, under=call.under)

    def describe(self, call: PendingCall) -> str:
        return describe(call.tool.name, parse(call.redacted or b"{}"))

    def snapshot(self, call: PendingCall, outcome: Outcome) -> tuple[Line, Outcome]:
        """The call as stored, secrets and all, and its outcome as it will come back."""
        try:
            stored = self.line(call)
            if outcome.error is None and "stream" not in call.kind:
                raw, fresh = self.coder.copy(outcome.result)
                stored.result = Raw(raw)
                return stored, Outcome(fresh)
            store(outcome, self.coder, stored, stream="stream" in call.kind)
            copy = revive(stored, self.coder)
        except CassetteError as error:
            raise UnstorableValue(
                f"The outcome of {self.describe(call)} can't be recorded. {error}"
            ) from error.__cause__
        copy.error = outcome.error  # the original has the traceback
        return stored, copy

    def holds_secret(self, line: Line) -> bool:
        """The arguments count too, as one may be the name that the result was looked up by."""
        raw = bytes(line.result) or b"".join(line.parts().values())
        may_change = self.redactor.may_change
        return may_change(raw + line.args) or bool(raw[0] == _QUOTE and given_by(line.tool))

    def redact(self, line: Line, origin: bytes) -> Line:
        parts = self.redactor.outcome(_labelled(line, line), origin)
        return msgspec.structs.replace(line, **{name: Raw(raw) for name, raw in parts.items()})

    def revive(self, line: Line) -> Outcome:
        """A recorded outcome, with this run's value for each of the world's placeholders."""
        if not self.redactor.aliases:
            return revive(line, self.coder)
        parts = {name: self.redactor.unalias(bytes(raw)) for name, raw in line.parts().items()}
        return revive(Stored(**{name: Raw(raw) for name, raw in parts.items()}), self.coder)

    def gave_secret(self, line: Line) -> bool:
        """Whether a real tool may yet be handed a placeholder from this outcome."""
        raw = b"".join(line.parts().values())
        return self.redactor.holds_unknown(raw)

    def changes(self, recorded: Line, call: PendingCall, outcome: Outcome) -> Iterator[str]:
        """How an outcome differs from its recording. It teaches what the placeholders stand for."""
        stored, _ = self.snapshot(call, outcome)
        if stored.parts() == recorded.parts():
            return
        was = parse_parts(recorded.parts())
        now = self.redactor.recall(was, _labelled(stored, recorded))
        old, new = (parse(without_suffixes(_encode(tree))) for tree in (was, now))
        if call.tool.volatile:
            old, new = call.tool.volatile.masked([old, new])
        yield from differences(old, new)

    def as_recorded(self, call: PendingCall, line: Line) -> PendingCall:
        """A copy for later, with the recorded value for whatever is volatile."""
        later = call.for_later()
        if call.tool.volatile and line.args != call.redacted:
            now, recorded = parse(call.redacted), parse(self.redactor.unalias(bytes(line.args)))
            assert isinstance(now, dict)
            assert isinstance(recorded, dict)
            later.args = {k: v for k, v in later.args.items() if k in recorded or k not in now}
            later.args |= self.coder.decode({k: v for k, v in recorded.items() if now.get(k) != v})
            later.raw = later.redacted = bytes(line.args)
            later.respread()
        return later

    def respell(self, call: PendingCall, matcher: Matcher) -> list[int] | None:
        """Find a recording that spells this call's secrets another way, and spell them so."""
        tool, others = call.tool, self._with_placeholders(call.tool, matcher)
        if not others and call.raw == call.redacted and not call.vary:
            return None
        real: list[Any] = [parse(call.raw), parse((tool.vary and self._vary(call)) or b"null")]
        in_clear = _key_of(tool, real)  # as format 1 had it
        if slot := matcher.slot(tool, in_clear, call.under):
            self._respell(call, real)
            return slot
        redacted, dummies = self.redactor.arguments(real)
        for found, recorded, plain in others:
            if (
                all(
                    redacted[0].get(name) == item or real[0].get(name) == item
                    for name, item in plain
                )
                and (slot := matcher.slot(tool, found, call.under))
                and self.redactor.fits(
                    recorded,
                    real,
                    redacted,
                    lambda more: self._claim(tool, found, dummies | more),  # noqa: B023
                )
            ):
                self._respell(call, recorded)
                return slot
        return None

    def key_hint(self, call: PendingCall, matcher: Matcher) -> str | None:
        """The fix for a miss, where the key may be all that is wrong."""
        signs = [b"~pseudonym."] if b"~pseudonym." in call.redacted else []
        signs += [b".key."] if b"~redacted." in call.redacted else []
        recorded = (bytes(ln.args) for ln in matcher.cassette.lines if ln.tool == call.tool.name)
        if not any(sign in args for args in recorded for sign in signs):
            weak = re.search(rb"~redacted\.([\w-]+)\.0\.", call.redacted)
            return weak and (
                f"so short a {weak[1].decode()} matches by value only under TOOL_SANDBOX_KEY. Set "
                "that, or name the field in reveal=, and record again."
            )
        return (
            "set TOOL_SANDBOX_KEY as it was when recording. If it is so, this value is new: add "
            f"the call with {run_with('extend')}."
        )

    def prepare(self, call: PendingCall) -> None:
        """Make a call fit to run for real: with real secrets, and none that could be guessed."""
        if self._records and not (call.again or call.tool.passthrough):
            self.redactor.require_key()
            if call.redacted is not call.raw or call.vary:
                self.redactor.refuse_guessable(call.redacted + call.vary)
        raw = call.raw
        if call.tool.ignored or call.injected or not raw:
            raw = b" ".join([raw, *map(self._json, call.left_out() if raw else call.args.values())])
        if not (self.redactor.may_change(raw) and find_placeholder(raw)):
            return
        # A context may quote the call, but it is the framework's and can't be changed.
        quoted = b" ".join(map(self._json, (call.injected or {}).values()))
        for placeholder in _PLACEHOLDERS.findall(call.raw):
            quoted = quoted.replace(placeholder, b"")
        if call.injected is None:
            call.positional = tuple(map(self._restored, call.positional))
            call.keywords = {name: self._restored(value) for name, value in call.keywords.items()}
            passed = [*call.positional, *call.keywords.values()]
        else:
            args, injected = call.positional
            args = {name: self._restored(value) for name, value in args.items()}
            call.positional, passed = (args, injected), list(args.values())
        known = _encode(self.redactor.restore(parse(call.raw or b"null")))
        raw = b" ".join([known, quoted, *map(self._json, passed)])
        if placeholder := find_placeholder(raw):
            raise SandboxError(
                f"{self.describe(call)} would hand the placeholder {placeholder} to the real "
                "tool. The secret behind it came from a replayed result and is not known. "
                f"Record this run afresh with {run_with('record')}."
            )

    def _restored(self, value: Any) -> Any:
        raw = self._json(value)
        if not find_placeholder(raw) or (real := self.redactor.restore(tree := parse(raw))) == tree:
            return value
        return self.coder.decode(real)

    def _json(self, value: Any) -> bytes:
        try:
            return self.coder.dumps(value)
        except UnstorableValue:
            return b"null"

    def _vary(self, call: PendingCall) -> bytes:
        assert call.tool.vary is not None
        try:
            value = call.tool.vary(Call(call.tool.name, call.all_args()))
            return b"" if value is None else key(self.coder.encode(value))
        except Exception as error:
            raise SandboxError(
                f"vary= failed on a call to {call.tool.name}: {error!r}. It gets the Call of "
                "every tool in its wrap, and must give a value that can be stored."
            ) from error

    def _learn_left_out(self, name: str, value: Any) -> None:
        raw = self._json(value)
        if self.redactor.may_change(b"%b:%b" % (_encode(ascii(name)), raw)):
            self.redactor.learn(name, parse(raw))

    def _learn_defaults(self, call: PendingCall) -> None:
        """A secret that the agent did not choose matches anything."""
        for name, value in call.args.items():
            default = call.tool.defaults.get(name)
            if value is default or (type(value) is type(default) is str and value == default):
                self.redactor.arguments({name: parse(self._json(value))}, ambient=True)

    def _redact_arguments(self, call: PendingCall, tree: Any) -> None:
        self._learn_defaults(call)
        redacted, dummies = self.redactor.arguments([tree, parse(call.vary or b"null")])
        self._spell(call, redacted)
        if not self._claim(call.tool, call.key, dummies):
            raise SandboxError(
                f"Two calls of {self.describe(call)} differ only in a redacted value, so one "
                "could get the other's answer. Keep the values distinct with "
                'redact=[Pseudonym("field")], or give each its own Secret(name, value).'
            )

    def _spell(self, call: PendingCall, trees: list[Any]) -> None:
        call.redacted, call.key = _encode(trees[0]), _key_of(call.tool, trees)
        call.vary = call.vary and key(trees[1])

    def _respell(self, call: PendingCall, trees: list[Any]) -> None:
        # Its ids came from its recording's key, unless that gained a digest only after the call.
        held = all_in(_encode(trees))
        is_late = held and all(map(is_digest, held)) and not self.redactor.may_change(call.raw)
        self._spell(call, trees)
        if call.placed and not is_late:
            call.follow(*call.placed)

    def _claim(self, tool: Tool, call_key: bytes, dummies: Dummies) -> bool:
        """Whether no other values have stood behind this key's shared placeholders in this run."""
        if not dummies:
            return True
        held = self._dummies.setdefault((tool.name, call_key), dummies)
        return all(
            held.get(placeholder, values) == values for placeholder, values in dummies.items()
        )

    def _with_placeholders(self, tool: Tool, matcher: Matcher) -> list[tuple[bytes, Any, Any]]:
        """For each recorded call that holds one: its key, its trees and its plain arguments."""
        if tool.name not in self._redacted_calls:
            found = {}
            for index, line in enumerate(matcher.cassette.lines):
                raw = b"".join((line.args, line.vary)) if line.tool == tool.name else b""
                if self.redactor.may_change(raw) and find_placeholder(raw):
                    args = without(parse(line.args), tool.ignored)
                    plain = [pair for pair in args.items() if not find_placeholder(_encode(pair))]
                    found[matcher.key(index, tool)] = [args, parse(line.vary or b"null")], plain
            self._redacted_calls[tool.name] = [(k, *rest) for k, rest in found.items()]
        return self._redacted_calls[tool.name]

    def _unstorable_argument(self, call: PendingCall, error: UnstorableValue) -> UnstorableValue:
        culprit = "..."
        for name, value in call.args.items():
            try:
                encode_without({name: value}, call.tool.ignored, self.coder)
            except UnstorableValue:
                culprit = name
                break
        return UnstorableValue(
            f"A call to {call.tool.name} can't be matched. If that argument does not affect "
            f'the answer, leave it out with ignore=["{culprit}"]. {error}'
        )


def _labelled(outcome: Stored, call: Line) -> dict[str, Any]:
    """An outcome's trees, with what its call says of a result or of a stream's items."""
    trees = parse_parts(outcome.parts())
    for name in trees.keys() & {"result", "items"}:
        trees[name] = answer(call.tool, parse(call.args), trees[name])
    return trees


def _key_of(tool: Tool, trees: list[Any]) -> bytes:
    args, vary = trees
    return call_key(tool.matched(args)) + (b"" if vary is None else key(vary))

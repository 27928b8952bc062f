"""Turning a call and its outcome into what a cassette may hold: keyed, stored and redacted."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from sandbox._calls import Call, Outcome
from sandbox._cassette.diff import describe, differences
from sandbox._cassette.format import Line
from sandbox._codec import Coder, key
from sandbox._codec.ignore import encode_without
from sandbox._codec.stored import ABSENT, Stored, parse, revive, store
from sandbox._core.run_tool import PendingCall
from sandbox._errors import CassetteError, SandboxError, UnstorableValue
from sandbox._redaction import Redactor, find_placeholder, without_suffixes

_encode = msgspec.json.Encoder().encode


class Capture:
    def __init__(self, coder: Coder, redactor: Redactor) -> None:
        self.coder = coder
        self.redactor = redactor
        self._secrets: dict[tuple[str, bytes], bytes] = {}

    def identify(self, call: PendingCall) -> None:
        """Fill in the call's stored arguments and its key."""
        tool = call.tool
        try:
            if tool.ignored:
                tree = encode_without(call.args, tool.ignored, self.coder)
            else:
                tree = self.coder.encode(call.args)
        except UnstorableValue as error:
            raise self._unstorable_argument(call, error) from error.__cause__
        call.raw = call.redacted = _encode(tree)
        call.key = key(tree)
        if tool.vary is not None:
            call.vary = self._vary(call)
            call.key += call.vary
        if self.redactor.may_change(call.key):
            self._redact_arguments(call, tree)

    def line(self, call: PendingCall, parts: dict[str, Any], after: str | None = None) -> Line:
        vary = Raw(call.vary) if call.vary else ABSENT
        return Line(call.tool.name, Raw(call.redacted), vary, after, **parts)

    def describe(self, call: PendingCall) -> str:
        return describe(call.tool.name, parse(call.redacted or b"{}"))

    def snapshot(self, call: PendingCall, outcome: Outcome) -> tuple[Stored, Outcome]:
        """The outcome as stored, and as it will come back, which proves that it can."""
        try:
            stored = store(outcome, self.coder, stream=call.stream)
            copy = revive(stored, self.coder)
        except CassetteError as error:
            raise UnstorableValue(
                f"The outcome of {self.describe(call)} can't be recorded. {error}"
            ) from error.__cause__
        copy.error = outcome.error  # the original has the traceback
        return stored, copy

    def holds_secret(self, stored: Stored) -> bool:
        return self.redactor.may_change(b"".join(stored.parts().values()))

    def redact(self, stored: Stored, origin: bytes) -> dict[str, Raw]:
        parts = stored.parts()
        trees = [parse(raw) for raw in parts.values()]
        redacted = self.redactor.tree(trees, origin)
        return {name: Raw(_encode(tree)) for name, tree in zip(parts, redacted, strict=True)}

    def changes(self, recorded: Line, call: PendingCall, outcome: Outcome) -> Iterator[str]:
        """How an outcome differs from its recording."""
        stored, _ = self.snapshot(call, outcome)
        if recorded.same_outcome(stored):
            return
        was, now = (
            {name: parse(without_suffixes(bytes(raw))) for name, raw in parts.items()}
            for parts in (recorded.parts(), self.redact(stored, f"again {recorded.id}".encode()))
        )
        yield from differences(was, now)

    def refuse_placeholders(self, call: PendingCall) -> None:
        raws = [call.raw]
        if call.tool.ignored or call.injected or not call.raw:
            for value in call.left_out() if call.raw else call.args.values():
                with suppress(UnstorableValue):
                    raws.append(self.coder.dumps(value))
        raw = b" ".join(raws)
        if (b"~" in raw or b"Basic " in raw) and (placeholder := find_placeholder(raw)):
            raise SandboxError(
                f"{self.describe(call)} would hand the placeholder {placeholder} to the real "
                "tool. The secret behind it came from a replayed result and is not known. "
                "Record this run afresh with --sandbox-mode=record."
            )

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

    def _redact_arguments(self, call: PendingCall, tree: Any) -> None:
        if self.redactor.has_fields and (call.tool.ignored or call.injected):
            # An ignored secret may come back in a result.
            for name, value in call.all_args().items():
                with suppress(UnstorableValue):
                    self.redactor.tree({name: self.coder.encode(value)})
        tree, varied = self.redactor.tree([tree, parse(call.vary or b"null")])
        real_key, call.vary = call.key, call.vary and key(varied)
        call.redacted, call.key = _encode(tree), key(tree) + call.vary
        if call.key == real_key:
            return
        digest = hashlib.sha256(real_key).digest()
        if self._secrets.setdefault((call.tool.name, call.key), digest) != digest:
            raise SandboxError(
                f"Two calls of {self.describe(call)} differ only in a redacted value, so one "
                "could get the other's answer. Keep the values distinct with "
                'redact=[Pseudonym("field")], or give each its own Secret(name, value).'
            )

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

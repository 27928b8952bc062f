"""Redacting stored trees and text, and remembering each secret so that it is found again."""

import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_plus

import msgspec

from sandbox._codec.stored import parse
from sandbox._errors import CassetteError
from sandbox._redaction import placeholders
from sandbox._redaction.credentials import credentials, may_hold_credential
from sandbox._redaction.known import Known, Span
from sandbox._redaction.placeholders import PLACEHOLDER
from sandbox._redaction.rules import CREDENTIAL, PATTERN, Field, Rule, Rules, Secret, Walk

_SHORTEST = 4  # a shorter value is redacted in its field, but not hunted for elsewhere


class Redactor:
    """One run's secrets.

    A secret that the agent brings gets a shared placeholder, so CI can bring a dummy. One that a
    tool gives out gets a placeholder of its own, made from the `origin` of that result.
    """

    def __init__(self, rules: Rule | Iterable[Rule] = ()) -> None:
        self._rules = Rules(rules)
        self._known = Known()
        self._seen: dict[str, str] = {}
        self._lock = threading.Lock()
        self._origin: bytes | None = None
        self._given_out = 0
        self.learned = 0  # grows with each secret that is hunted for
        self.has_fields = bool(self._rules.fields)
        self.eager = self.has_fields or bool(self._rules.patterns)  # any value may change
        for secret in self._rules.secrets:
            self.add(secret)

    def add(self, secret: Secret) -> None:
        """Hunt for one more literal. A value that has a placeholder keeps it."""
        with self._lock:
            if secret.value and secret.value not in self._seen:
                self._learn(secret.value, placeholders.shared(secret.name), hunt=True)

    def json(self, raw: bytes, origin: bytes | None = None) -> bytes:
        """Redact a stored value. Where it holds no secret, `raw` itself comes back."""
        if not self.may_change(raw):
            return raw
        tree = parse(raw)
        redacted = self.tree(tree, origin)
        return raw if redacted == tree else msgspec.json.encode(redacted)

    def may_change(self, raw: bytes) -> bool:
        return self.eager or may_hold_credential(raw)

    def text(self, text: str) -> str:
        return str(self.tree(text))

    def tree(self, tree: Any, origin: bytes | None = None) -> Any:
        walk = Walk(self._rules, self._hide, self._scrub)
        with self._lock:
            self._origin, self._given_out = origin, 0
            try:
                if self.has_fields:
                    # Names come before looks: a dummy does not look like what it stands for.
                    Walk(self._rules, self._hide, str).visit(tree)
                learned = self.learned
                redacted = walk.visit(tree)
                # A secret that was met late may stand, unnamed, earlier in the same value.
                return redacted if self.learned == learned else walk.visit(tree)
            except RecursionError:
                raise CassetteError("A value nests too deeply to be redacted.") from None

    def _hide(self, value: str, field: Field) -> str:
        """The placeholder for the whole of a named field's value."""
        brought = self._origin is None
        if PLACEHOLDER.fullmatch(value) or not (value or brought):
            return value
        if placeholders.is_distinct(seen := self._seen.get(value, "")):
            return seen
        if field.pseudonym:
            return self._conceal(value, field)
        # A token that a tool gave out stays distinct, also inside "Bearer <token>".
        if (brought or value.startswith("Bearer ")) and (held := self._given_out_in(value)):
            return held
        if PLACEHOLDER.search(value):
            return placeholders.shared(field.name)
        placeholder = self._conceal(value, field)
        for start, end in credentials(value):
            self._conceal(value[start:end], CREDENTIAL)
        if brought and field is not CREDENTIAL and not placeholders.is_distinct(placeholder):
            # By the field, not the value: CI may pass one dummy for several secrets.
            return placeholders.shared(field.name)
        return placeholder

    def _given_out_in(self, value: str) -> str:
        spans = _outermost([*placeholders.spans(value), *self._known.find(value)])
        return "".join(held for *_, held in spans if placeholders.is_own(held))

    def _conceal(self, value: str, field: Field) -> str:
        """The placeholder for `value`, made the first time that it is met."""
        if field.pseudonym:
            placeholder = placeholders.pseudonym(value)
        elif found := self._seen.get(value) or self._known.placeholder_for(value):
            return found
        elif self._origin is None:
            placeholder = placeholders.shared(field.name)
        else:
            self._given_out += 1
            placeholder = placeholders.own(field.name, b"%b %d" % (self._origin, self._given_out))
        if value not in self._seen:
            # A URL's password may be a plain word, which elsewhere is ordinary data.
            word = field is CREDENTIAL and (len(value) < 8 or (value.isalpha() and len(value) < 16))
            self._learn(value, placeholder, hunt=len(value) >= _SHORTEST and not word)
        return placeholder

    def _learn(self, value: str, placeholder: str, *, hunt: bool) -> None:
        self._seen[value] = placeholder
        if hunt:
            self._known.add(value, placeholder)
            self.eager = True
            self.learned += 1

    def _scrub(self, text: str) -> str:
        standing, bare = [], text
        if "~" in text:
            standing = placeholders.spans(text)
            # Blanked, so that no pattern matches in or across a placeholder.
            bare = PLACEHOLDER.sub(lambda match: " " * len(match[0]), text)
        spans = [*self._fields_in(text), *self._matches_in(bare), *self._known.find(bare)]
        if not spans:
            return text
        pieces, done = [], 0
        for start, end, placeholder in _outermost(spans + standing):
            pieces += [text[done:start], placeholder]
            done = end
        return "".join([*pieces, text[done:]])

    def _matches_in(self, text: str) -> Iterator[Span]:
        for pattern in self._rules.patterns:
            group = "secret" if "secret" in pattern.groupindex else 0
            for match in pattern.finditer(text):
                if (match[group] or "").strip():
                    yield *match.span(group), self._conceal(match[group], PATTERN)
        for start, end in credentials(text):
            yield start, end, self._conceal(text[start:end], CREDENTIAL)

    def _fields_in(self, text: str) -> Iterator[Span]:
        if self._rules.field_in_text is None:
            return
        if text.lstrip().startswith(("{", "[", '"')):
            with suppress(ValueError, RecursionError):
                # To learn what lies under nested fields, and in JSON text within this.
                Walk(self._rules, self._hide, self._scrub).visit(msgspec.json.decode(text))
        for match in self._rules.field_in_text.finditer(text):
            name = match["key"] or match["keyword"] or match["parameter"] or match["setting"]
            if (field := self._rules.field((name,))) and (form := match.lastgroup):
                placeholder = self._hide(_unescape(match[form], form), field)
                yield *match.span(form), f'"{placeholder}"' if form == "number" else placeholder


def _outermost(spans: list[Span]) -> Iterator[Span]:
    """In order, less those that lie inside another."""
    done = 0
    for span in sorted(spans, key=lambda span: (span[0], -span[1])):
        if span[1] > done:
            yield span
            done = span[1]


def _unescape(value: str, form: str) -> str:
    if form == "bare":
        return value
    if form == "query":
        return unquote_plus(value)
    if form == "quoted":
        value = value.replace("\\'", "'").replace('"', '\\"')
    with suppress(ValueError):
        return str(json.loads(f'"{value}"'))
    return value

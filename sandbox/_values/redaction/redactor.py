"""Redacting stored trees and text, and remembering each secret so that it is found again."""

import json
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_plus

import msgspec

from sandbox._values.redaction import placeholders
from sandbox._values.redaction.credentials import credentials, may_hold_credential
from sandbox._values.redaction.known import Known
from sandbox._values.redaction.rules import Field, Rule, Rules
from sandbox._values.stored import parse

Span = tuple[int, int, str]

_CREDENTIAL = Field("credential")
_PATTERN = Field("pattern")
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
        self._eager = self.has_fields or bool(self._rules.patterns)
        for secret in self._rules.secrets:
            if secret.value:
                self._learn(secret.value, placeholders.shared(secret.name), hunt=True)

    def json(self, raw: bytes, origin: bytes | None = None) -> bytes:
        """Redact a stored value. Where it holds no secret, `raw` itself comes back."""
        if not self.may_change(raw):
            return raw
        tree = parse(raw)
        redacted = self.tree(tree, origin)
        return raw if redacted == tree else msgspec.json.encode(redacted)

    def may_change(self, raw: bytes) -> bool:
        return self._eager or may_hold_credential(raw)

    def text(self, text: str) -> str:
        return str(self.tree(text))

    def tree(self, tree: Any, origin: bytes | None = None) -> Any:
        with self._lock:
            self._origin, self._given_out, learned = origin, 0, self.learned
            redacted = self._walk(tree)
            # A secret that was met late may stand, unnamed, earlier in the same value.
            return redacted if self.learned == learned else self._walk(tree)

    def _walk(self, node: Any) -> Any:
        if type(node) is str:
            return self._scrub(node)
        if type(node) is list:
            return [self._walk(item) for item in node]
        if type(node) is dict:
            if type(pairs := node.get("!dict")) is list and all(map(_is_pair, pairs)):
                return {"!dict": [[self._walk(k), self._under(k, v)] for k, v in pairs]}
            return {self._key(name): self._under(name, item) for name, item in node.items()}
        if type(node) is int and abs(node) > 99_999:  # a smaller number recurs by chance
            return self._known.placeholders.get(str(node), node)
        return node

    def _key(self, name: str) -> str:
        return name if name.startswith("!") or self._rules.field(name) else self._scrub(name)

    def _under(self, name: object, node: Any) -> Any:
        field = self._rules.field(name)
        return self._walk(node) if field is None else self._hide(node, field)

    def _hide(self, node: Any, field: Field) -> Any:
        """Redact the whole of a named field, keeping the shape of plain lists and dicts."""
        if node is None or type(node) is bool or (node == "" and self._origin is not None):
            return node
        if type(node) is list:
            return [self._hide(item, field) for item in node]
        if type(node) is dict:
            tag, payload = next(iter(node.items()), ("", None))
            if not tag.startswith("!"):
                return {self._key(name): self._hide(item, field) for name, item in node.items()}
            if type(payload) is list:
                self._hide([item for item in payload if not _is_class_name(item)], field)
            node = payload if type(payload) is str else json.dumps(payload)
        return self._named(str(node), field)

    def _named(self, value: str, field: Field) -> str:
        if field.pseudonym and not placeholders.PLACEHOLDER.fullmatch(value):
            return self._conceal(value, field)
        # A token that a tool gave out stays distinct, also inside "Bearer <token>".
        held = placeholders.distinct(value) or "".join(
            placeholders.distinct(placeholder) for *_, placeholder in self._known.find(value)
        )
        if held:
            return placeholders.distinct(self._seen.get(value, "")) or held
        if placeholders.PLACEHOLDER.search(value):
            return value if placeholders.PLACEHOLDER.fullmatch(value) else _shared(field)
        placeholder = self._conceal(value, field)
        for start, end in credentials(value):
            self._conceal(value[start:end], _CREDENTIAL)
        # By the field, not the value: CI may pass one dummy for several secrets.
        brought = self._origin is None and not placeholders.distinct(placeholder)
        return _shared(field) if brought else placeholder

    def _conceal(self, value: str, field: Field) -> str:
        """The placeholder for `value`, made the first time that it is met."""
        if field.pseudonym:
            placeholder = placeholders.pseudonym(field.name, value)
        elif found := self._seen.get(value) or self._known.placeholders.get(value):
            return found
        elif self._origin is None:
            placeholder = _shared(field)
        else:
            self._given_out += 1
            placeholder = placeholders.own(field.name, b"%b %d" % (self._origin, self._given_out))
        if value not in self._seen:
            # A URL's password may be a plain word, which elsewhere is ordinary data.
            word = field is _CREDENTIAL and (
                len(value) < 8 or (value.isalpha() and len(value) < 16)
            )
            self._learn(value, placeholder, hunt=len(value) >= _SHORTEST and not word)
        return placeholder

    def _learn(self, value: str, placeholder: str, *, hunt: bool) -> None:
        self._seen[value] = placeholder
        if hunt:
            self._known.add(value, placeholder)
            self._eager = True
            self.learned += 1

    def _scrub(self, text: str) -> str:
        standing = [(*match.span(), match[0]) for match in placeholders.PLACEHOLDER.finditer(text)]
        # Blanked, so that no pattern matches in or across a placeholder.
        bare = placeholders.PLACEHOLDER.sub(lambda match: " " * len(match[0]), text)
        spans = [*self._fields_in(text), *self._matches_in(bare), *self._known.find(bare)]
        if not spans:
            return text
        pieces, done = [], 0
        for start, end, placeholder in sorted(spans + standing, key=lambda s: (s[0], -s[1])):
            if end > done:
                pieces += [text[done:start], placeholder]
                done = end
        return "".join([*pieces, text[done:]])

    def _matches_in(self, text: str) -> Iterator[Span]:
        for pattern in self._rules.patterns:
            group = "secret" if "secret" in pattern.groupindex else 0
            for match in pattern.finditer(text):
                if (match[group] or "").strip():
                    yield *match.span(group), self._conceal(match[group], _PATTERN)
        for start, end in credentials(text):
            yield start, end, self._conceal(text[start:end], _CREDENTIAL)

    def _fields_in(self, text: str) -> Iterator[Span]:
        if self._rules.field_in_text is None:
            return
        if text.startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                self._walk(msgspec.json.decode(text))  # to learn what lies under nested fields
        for match in self._rules.field_in_text.finditer(text):
            field, form = self._rules.field(match["key"] or match["parameter"]), match.lastgroup
            if field and form:
                placeholder = self._named(_unescape(match[form], form), field)
                yield *match.span(form), f'"{placeholder}"' if form == "number" else placeholder


def _shared(field: Field) -> str:
    return placeholders.shared(field.name)


def _unescape(value: str, form: str) -> str:
    if form == "json":
        with suppress(ValueError):
            return str(json.loads(f'"{value}"'))
    return unquote_plus(value) if form == "query" else value


def _is_pair(item: object) -> bool:
    return type(item) is list and len(item) == 2


def _is_class_name(item: object) -> bool:
    module, colon, _ = item.partition(":") if type(item) is str else ("", "", "")
    return bool(colon) and module in sys.modules

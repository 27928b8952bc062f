"""Redacting one tree: finding the secrets in each text, and choosing their placeholders."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from sandbox._redaction import encoded, glance, looks, names, placeholders, tables
from sandbox._redaction.known import Span
from sandbox._redaction.labels import Header, Labels, may_be_meant
from sandbox._redaction.named import Found, named_in, unescape
from sandbox._redaction.placeholders import PLACEHOLDER, is_distinct, is_own, is_pseudonym, shared
from sandbox._redaction.rules import CREDENTIAL, PATTERN, Field, Rules
from sandbox._redaction.vault import Vault, is_worth_hunting, variable_of
from sandbox._redaction.walk import Walk

Dummies = dict[str, tuple[str, ...]]  # the values behind each shared placeholder

_SHORTEST = 4  # a shorter value is redacted in its field, but not hunted for elsewhere
_may_hold_table = re.compile(rf"(?im){names.NAME_END}(?: *[^\w\s.:=(-]|\t|  |\r?$)|\S  +\S").search


@dataclass(slots=True)
class Scrub:
    rules: Rules
    labels: Labels
    vault: Vault
    aliased: Callable[[str], str]
    may_change: Callable[[bytes], bool]
    origin: bytes | None = None  # where a tool gave the tree out
    ambient: bool = False  # no agent chose it
    in_call: bool = False
    finds: bool = True  # or only looks for the secrets that are known
    dummies: Dummies = field(default_factory=dict)
    _clean: dict[str, int] = field(default_factory=dict)  # when each text was found harmless
    _given_out: int = 0

    def tree(self, tree: Any) -> Any:
        if self.rules.fields:
            # Names come before looks: a dummy does not look like what it stands for.
            self._walk(lambda text, *_: text, self.rules.may_name).visit(tree)
        learned, self.dummies = self.vault.learned, {}
        redacted = self._walk(self._text, self.may_change).visit(tree)
        if self.vault.learned == learned:
            return redacted
        self.dummies = {}  # a secret that was met late may stand, unnamed, earlier
        return self._walk(self._text, self.may_change).visit(tree)

    def _walk(self, scrub: Callable[..., str], worth: Callable[[bytes], bool]) -> Walk:
        return Walk(self.rules, self.labels, self._hide, scrub, worth)

    def _hide(self, value: str, field: Field) -> str:
        """The placeholder for the whole of a value."""
        return note(self.dummies, self._placeholder(value, field), value)

    def _placeholder(self, value: str, field: Field) -> str:
        brought = self.origin is None
        if is_own(seen := self.vault.seen.get(value, "")) or is_pseudonym(seen):
            return seen
        if PLACEHOLDER.fullmatch(value) or not (value or brought):
            return value
        if field.pseudonym:
            return self._conceal(value, field)
        # A token that a tool gave out stays distinct, also inside "Bearer <token>".
        if (brought or value.startswith("Bearer ")) and (held := self._given_out_in(value)):
            return held
        if PLACEHOLDER.search(value) or not value:
            return shared(field.name)
        placeholder = self._conceal(value, field)
        if glance.may_show(value.encode(errors="replace")):
            for start, end in looks.credentials(value):
                self._conceal(value[start:end], CREDENTIAL)
        if brought and field.ruled and not is_own(placeholder):
            # By the field, not the value: CI may pass one dummy for several secrets.
            return placeholder if is_pseudonym(placeholder) else shared(field.name)
        return placeholder

    def _given_out_in(self, value: str) -> str:
        spans = _outermost([*placeholders.spans(value), *self.vault.known.find(value)])
        return "".join(held for *_, held in spans if is_own(held))

    def _conceal(self, value: str, field: Field) -> str:
        """The placeholder for `value`, made the first time that it is met."""
        vault, digests = self.vault, self.vault.digests
        if self.in_call and value in vault.overheard and value in vault.unruled:
            vault.overheard.remove(value)
            if digests.salt and not (field.ruled or self.ambient or variable_of(value)):
                vault.learn(value, digests.secret(field.name, value), hunt=len(value) >= 8)
        if field.pseudonym:
            placeholder = digests.pseudonym(value)
        elif found := vault.placeholder_for(value):
            if value in vault.unruled and not (field.ruled or is_distinct(found)):
                # A value that was recorded by its digest may since have moved to the environment.
                return digests.recorded_secret(value) or found
            return found
        elif self.origin is not None:
            self._given_out += 1
            placeholder = placeholders.own(field.name, b"%b %d" % (self.origin, self._given_out))
        elif field.ruled:
            placeholder = shared(field.name)
        else:
            vault.unruled.add(value)
            variable = variable_of(value)
            if variable or self.ambient or digests.salt is None:
                placeholder = digests.recorded_secret(value) or shared(variable or field.name)
            else:
                placeholder = digests.secret(field.name, value)
        if value not in vault.seen:
            vault.learn(value, placeholder, hunt=self._is_hunted(value, field))
        return placeholder

    def _is_hunted(self, value: str, field: Field) -> bool:
        if field.ruled:
            return len(value) >= _SHORTEST
        return is_worth_hunting(value, brought=self.origin is None)

    def _text(self, text: str, field: Field | None, header: Header | None) -> str:
        """`field` is a name that may give the text away, or that is revealed."""
        plain = not (field or header)
        if plain and self._clean.get(text) == self.vault.learned:
            return text
        original, text = text, self.aliased(text)
        standing, bare = [], text
        if "~" in text:
            standing = placeholders.spans(text)
            # Blanked, so that no pattern matches in or across a placeholder.
            bare = PLACEHOLDER.sub(lambda match: " " * len(match[0]), text)
        raw = text.encode(errors="replace")
        spans: list[Span] = []
        ruled = self.rules.may_name(raw)
        signs = not (field and field.revealed) and glance.may_hold_credential(raw)
        if self.finds and (ruled or signs):
            self._learn_from_json(text)
        if ruled:
            spans += self._fields_in(text)
        if self.rules.patterns:
            spans += self._patterns_in(bare)
        if self.finds and (signs or ruled or not plain) and not (field and field.revealed):
            spans += self._named(text, raw, field, header)
            spans += self._shown(text, bare) if glance.may_show(raw) else ()
        if signs and not (field and names.is_cursor(field.name)):
            spans += self._encoded(text)
        spans += self.vault.known.find(bare)
        if (word := text.rstrip()) in self.vault.words:
            spans.append((0, len(word), self.vault.seen[word]))
        if not spans:
            if plain and text == original:
                self._clean[text] = self.vault.learned
            return text
        spans = list(_outermost(spans + standing))
        for start, end, placeholder in spans:
            note(self.dummies, placeholder, text[start:end])
        return encoded.replaced(text, spans)

    def _learn_from_json(self, text: str) -> None:
        """What lies under nested fields, and in JSON text within this."""
        if text.lstrip().startswith(("{", "[", '"')):
            with suppress(ValueError, RecursionError):
                self._walk(self._text, self.may_change).visit(msgspec.json.decode(text))

    def _fields_in(self, text: str) -> Iterator[Span]:
        for match in self.rules.field_in_text.finditer(text) if self.rules.field_in_text else ():
            name = match["key"] or match["keyword"] or match["parameter"] or match["setting"]
            if (field := self.rules.field((name,))) and (form := match.lastgroup):
                placeholder = self._placeholder(unescape(match[form], form), field)
                yield *match.span(form), f'"{placeholder}"' if form == "number" else placeholder

    def _patterns_in(self, text: str) -> Iterator[Span]:
        for pattern in self.rules.patterns:
            group = "secret" if "secret" in pattern.groupindex else 0
            for match in pattern.finditer(text):
                if (match[group] or "").strip():
                    yield *match.span(group), self._conceal(match[group], PATTERN)

    def _named(
        self, text: str, raw: bytes, field: Field | None, header: Header | None
    ) -> Iterator[Span]:
        """The credentials that a field, a name in the text or a table in it gives away."""
        found = [*self._in_field(0, len(text), text, field)] if field else []
        if names_one := glance.may_name(raw):
            found += named_in(text)
        if header or self.rules.may_name(raw) or (names_one and _may_hold_table(text)):
            for cell, named in tables.labelled_in(text, self.labels, header):
                if named.ruled and cell.text:
                    yield cell.start, cell.end, self._placeholder(cell.text, named)
                elif not named.revealed:
                    found += self._in_field(*cell, named)
        taken = 0
        for start, end, name, value, is_number in sorted(found, key=lambda each: each.start):
            # One that holds a tool's token, or its placeholder, must read alike in both runs.
            made_of_others = PLACEHOLDER.search(value) or (
                self.origin is None and self._given_out_in(value)
            )
            harmless = self.rules.revealed(name) or self._is_sample(value, names.is_stand_in)
            if start >= taken and not (made_of_others or harmless):
                placeholder, taken = self._conceal(value, Field(name, ruled=False)), end
                yield start, end, f'"{placeholder}"' if is_number else placeholder

    def _encoded(self, text: str) -> Iterator[Span]:
        return encoded.changes(text, lambda plain: self._text(plain, None, None))

    def _in_field(self, start: int, end: int, text: str, field: Field) -> Iterator[Found]:
        value = text.rstrip("\r\n") if field.guessed else text  # as read from a file
        spans = names.secrets_in(field.name, value)
        if field.guessed and not may_be_meant(value, field.name):
            return
        if not spans and (text in self.vault.unruled or text in self.vault.settings):
            spans = [(0, len(text))]
        for left, right in spans:
            place = (start + left, start + right) if len(text) == end - start else (start, end)
            yield Found(*place, field.name, value[left:right])

    def _shown(self, text: str, bare: str) -> Iterator[Span]:
        """The credentials that their look gives away."""
        for start, end in *looks.credentials(bare), *looks.more_credentials(text):
            secret = text[start:end]
            if not (PLACEHOLDER.search(secret) or self._is_sample(secret, looks.is_sample)):
                yield start, end, self._conceal(secret, CREDENTIAL)

    def _is_sample(self, value: str, test: names.Test) -> bool:
        """A default or a setting never is, as it must match whatever dummy CI has for it."""
        return not (self.ambient or value in self.vault.settings) and test(value)


def note(dummies: Dummies, placeholder: str, text: str) -> str:
    if text and text != placeholder and "~" in placeholder and not is_distinct(placeholder):
        held = dummies.get(placeholder, ())
        dummies[placeholder] = held if text in held else (*held, text)
    return placeholder


def _outermost(spans: Iterable[Span]) -> Iterator[Span]:
    """In order, less those that lie inside another."""
    done = 0
    for span in sorted(spans, key=lambda span: (span[0], -span[1])):
        if span[1] > done:
            yield span
            done = span[1]

"""Redacting one tree: finding the secrets in each text, and choosing their placeholders."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from sandbox._redaction import looks, names, placeholders, tables
from sandbox._redaction.escapes import Span, layers, recoded, replaced
from sandbox._redaction.labels import Header, Labels
from sandbox._redaction.looks import glance
from sandbox._redaction.named import IN_LAYOUT, Found, named_in, ruled_in
from sandbox._redaction.placeholders import PLACEHOLDER, is_distinct, is_own, is_pseudonym, shared
from sandbox._redaction.rules import CREDENTIAL, PATTERN, Field
from sandbox._redaction.vault import COMMON, Vault, is_telling
from sandbox._redaction.walk import Walk

Dummies = dict[str, tuple[str, ...]]  # the values behind each shared placeholder

_SHORTEST = 4  # a shorter value that a rule names is not hunted for outside its field
_ESCAPED_QUOTE = re.compile("%2[27]|&(?:quot|apos|#3[49]|#x2[27]);")
_may_hold_table = re.compile(rf"(?im){names.NAME_END}(?: *[^\w\s.:=(-]|\t|  |\r*$)|\S  +\S").search


@dataclass(slots=True)
class Scrub:
    labels: Labels
    vault: Vault
    origin: bytes | None = None  # where a tool gave the tree out
    ambient: bool = False  # no agent chose it
    in_call: bool = False
    finds: bool = True  # new secrets, by their names and their looks
    hunts: bool = False  # for the secrets that are known
    dummies: Dummies = field(default_factory=dict)
    _given_out: int = 0
    _met: set[str] = field(default_factory=set)  # first in this tree, and with no rule
    _rest: list[bytes] = field(default_factory=list)  # the text that was not hunted in

    def tree(self, tree: Any) -> tuple[Any, Dummies]:
        """A secret may stand unnamed before its name, so the hunt is a second pass, if needed."""
        vault, learned = self.vault, len(self.vault.seen)
        redacted = Walk(self.labels, self._hide, self._text, self._worth).visit(tree)
        if vault.needles and not self.hunts:
            rest = b" ".join(self._rest)
            brought_one = self.origin is None and len(vault.seen) != learned
            if brought_one or vault.may_occur(rest) or glance(looks.DISGUISED)(rest):
                return replace(self, hunts=True, dummies={}).tree(tree)
        return redacted, self.dummies

    def _worth(self, raw: bytes) -> bool:
        if self.labels.rules.may_apply(raw) or looks.may_hold_credential(raw):
            return True
        self._rest.append(raw)
        return self.hunts and bool(self.vault.needles) and self.vault.may_occur(raw)

    # Placeholders

    def _hide(self, value: str, field: Field) -> str:
        return note(self.dummies, self._placeholder(value, field), value)

    def _placeholder(self, value: str, field: Field) -> str:
        """For the whole of a value that a rule names."""
        brought = self.origin is None
        if (seen := self.vault.seen.get(value)) and (is_own(seen) or is_pseudonym(seen)):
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
        for start, end in looks.credentials(value, looks.UNMISTAKABLE):
            self._conceal(value[start:end], CREDENTIAL)
        # By the field, not the value: CI may pass one dummy for several secrets.
        by_field = (
            brought and field.ruled and not (is_own(placeholder) or is_pseudonym(placeholder))
        )
        return shared(field.name) if by_field else placeholder

    def _given_out_in(self, value: str) -> str:
        known = ((start, end, self.vault.seen[v]) for start, end, v in self.vault.find(value))
        spans = _outermost([*placeholders.spans(value), *known])
        return "".join(held for *_, held in spans if is_own(held))

    def _conceal(self, value: str, field: Field) -> str:
        """The placeholder for `value`, made the first time that it is met."""
        vault, digests = self.vault, self.vault.digests
        overheard = value in vault.overheard and (self.in_call or self.origin is not None)
        if overheard or (field.ruled and value in self._met):  # now more is known of it
            vault.unruled.discard(value)
            self._met.discard(value)
            del vault.seen[value]
        if field.pseudonym:
            placeholder = digests.pseudonym(value)
        elif found := vault.placeholder_for(value):
            # A value that was recorded by its digest may since have moved to the environment.
            moved = value in vault.unruled and not (field.ruled or is_distinct(found))
            return (moved and digests.recorded_secret(value)) or found
        elif self.origin is not None:
            self._given_out += 1
            placeholder = placeholders.own(field.name, b"%b %d" % (self.origin, self._given_out))
        elif field.ruled:
            placeholder = shared(field.name)
        else:
            vault.unruled.add(value)
            self._met.add(value)
            if (variable := variable_of(value)) or self.ambient or digests.salt is None:
                placeholder = digests.recorded_secret(value) or shared(variable or field.name)
            else:
                placeholder = digests.secret(field.name, value)
        if value not in vault.seen:
            vault.learn(value, placeholder, hunt=self._is_hunted(value, field))
        return placeholder

    def _is_hunted(self, value: str, field: Field) -> bool:
        if field.ruled:
            return len(value) >= _SHORTEST
        if self.origin is None and len(value) >= 8:
            return value.lower() not in COMMON and not names.is_stand_in(value)
        return is_worth_hunting(value)

    # Text

    def _text(self, text: str, field: Field | None, header: Header | None) -> str:
        """`field` is a name that may give the text away, or that is revealed."""
        raw, rules = text.encode(errors="replace"), self.labels.rules
        revealed = field is not None and field.revealed
        ruled, signs = rules.may_name(raw), not revealed and looks.may_hold_credential(raw)
        if not (field or header or ruled or signs or rules.patterns or self.hunts):
            self._rest.append(raw)
            return text
        if field and not (ruled or signs or revealed or self.hunts or rules.patterns):
            for start, end, placeholder in self._hidden(self._in_field(text, 0, len(text), field)):
                if end - start == len(text):  # as most are, so nothing else need be looked for
                    return note(self.dummies, placeholder, text)
        text = self.vault.aliased(text)
        standing = placeholders.spans(text)
        # Blanked, so that no pattern matches in or across a placeholder.
        bare = replaced(text, ((start, end, " " * (end - start)) for start, end, _ in standing))
        if self.finds and (ruled or signs) and text.lstrip().startswith(("{", "[", '"')):
            with suppress(ValueError, RecursionError):  # to learn what lies under nested fields
                nested = msgspec.json.decode(text)
                Walk(self.labels, self._hide, self._text, self._worth).visit(nested)
        if self.finds and (ruled or signs) and _ESCAPED_QUOTE.search(text):
            self._text(layers(text)[-1], None, None)  # to learn what is named under the escapes
        spans = [*self._hidden(ruled_in(text, rules) if ruled else ()), *self._matched(bare)]
        if self.finds and not revealed:
            spans += self._found(text, raw, field, header)
        if signs and not (field and names.is_cursor(field.name)):
            spans += self._encoded(text)
        if self.hunts:
            spans += self._known(bare)
        elif not any(end - start == len(text) for start, end, _ in spans):
            self._rest.append(raw)
        spans = list(_outermost(spans + standing))
        for start, end, placeholder in spans:
            note(self.dummies, placeholder, text[start:end])
        return replaced(text, spans)

    def _matched(self, text: str) -> Iterator[Span]:
        for pattern in self.labels.rules.patterns:
            group = "secret" if "secret" in pattern.groupindex else 0
            for match in pattern.finditer(text):
                if (match[group] or "").strip():
                    yield *match.span(group), self._conceal(match[group], PATTERN)

    def _found(
        self, text: str, raw: bytes, field: Field | None, header: Header | None
    ) -> Iterator[Span]:
        """The credentials that a field, a name in the text, a table in it or a look gives away."""
        found = self._in_field(text, 0, len(text), field) if field else []
        if names_one := glance(looks.NAMED)(raw):
            found += named_in(text)
        if ruled := self.labels.rules.may_name(raw):
            found += ruled_in(text, self.labels.rules, IN_LAYOUT)
        if header or ruled or (names_one and _may_hold_table(text)):
            for cell, named in tables.labelled_in(text, self.labels, header):
                found += self._in_field(*cell, named)
        yield from self._hidden(sorted(found, key=lambda each: each.start))
        for start, end in looks.credentials(text):
            secret = text[start:end]
            if not (placeholders.BEGUN.search(secret) or self._is_sample(secret, looks.is_sample)):
                yield start, end, self._conceal(secret, CREDENTIAL)

    def _in_field(self, text: str, start: int, end: int, field: Field) -> list[Found]:
        value = text.rstrip("\r\n") if field.guessed else text  # as read from a file
        if field.ruled:
            return [Found(start, end, field, text)] if text else []
        if field.guessed and not names.may_be_meant(value, field.name):
            return []
        spans = names.secrets_in(field.name, value)
        if not spans and (text in self.vault.unruled or text in self.vault.settings):
            spans = [(0, len(text))]
        if len(text) != end - start:  # it is written with escapes
            return [Found(start, end, field, value[left:right]) for left, right in spans]
        return [
            Found(start + left, start + right, field, value[left:right]) for left, right in spans
        ]

    def _hidden(self, found: Iterable[Found]) -> Iterator[Span]:
        taken = 0
        for start, end, named, value, is_number in found:
            if named.ruled:
                placeholder = self._placeholder(value, named)
            elif start < taken or self.labels.rules.revealed(named.name):
                continue
            # One that holds a tool's token, or its placeholder, must read alike in both runs.
            elif not (
                PLACEHOLDER.search(value)
                or (self.origin is None and self._given_out_in(value))
                or self._is_sample(value, names.is_stand_in)
            ):
                placeholder, taken = self._conceal(value, named), end
            else:
                continue
            yield start, end, f'"{placeholder}"' if is_number else placeholder

    def _is_sample(self, value: str, test: names.Test) -> bool:
        """A default or a setting never is, as it must match whatever dummy CI has for it."""
        return not (self.ambient or value in self.vault.settings) and test(value)

    def _encoded(self, text: str) -> Iterator[Span]:
        return recoded(text, lambda plain: self._text(plain, None, None))

    def _known(self, text: str) -> Iterator[Span]:
        seen = self.vault.seen
        for start, end, value in self.vault.find(text):
            if self.origin is not None and value in self.vault.overheard:
                self._conceal(value, Field(placeholders.label_of(seen[value])))
            yield start, end, seen[value]
        if is_telling(word := text.rstrip(), seen.get(word, "")):
            yield 0, len(word), seen[word]


def is_credential(name: str, value: object) -> bool:
    """Whether a value is or holds a credential or a dummy, going by its name or its own look."""
    if type(value) not in (str, bytes, int):
        return False
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return bool(names.secrets_in(name, text)) or (
        looks.may_hold_credential(text.encode(errors="replace"))
        and any((*looks.credentials(text), *named_in(text)))
    )


def is_worth_hunting(value: str) -> bool:
    """A password may be a plain word or a small number, which elsewhere is ordinary data."""
    return len(value) >= 16 or (len(value) >= 6 and not value.isalpha())


def variable_of(value: str) -> str | None:
    """The environment variable that a credential came from."""
    for name, text in dict(os.environ).items():
        whole = text == value and (names.is_opaque(value) or names.is_setting(name, value))
        if whole or f":{value}@" in text or text == f"Bearer {value}":
            return name
    return None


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

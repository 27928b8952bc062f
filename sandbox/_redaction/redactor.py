"""Redacting stored trees and text, and remembering each secret so that it is found again."""

import copy
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from sandbox._codec.stored import parse
from sandbox._errors import CassetteError
from sandbox._redaction import names, placeholders
from sandbox._redaction.credentials import credentials, may_hold_credential, may_name_credential
from sandbox._redaction.known import Known, Span, layers
from sandbox._redaction.placeholders import (
    EITHER,
    PLACEHOLDER,
    Digests,
    is_distinct,
    is_own,
    shared,
)
from sandbox._redaction.rules import CREDENTIAL, PATTERN, Field, Rule, Rules, Secret
from sandbox._redaction.walk import Walk

Dummies = dict[str, tuple[str, ...]]  # the values behind each shared placeholder

_SHORTEST = 4  # a shorter value is redacted in its field, but not hunted for elsewhere
_COMMON = frozenset({"password", "incorrect", "postgres", "administrator"})
# An escaped letter or digit, which would hide a name or a secret from a quick look.
_DISGUISES = [
    (ord(sign[-1]), re.compile(f"{sign}(?:{rest})".encode()).search)
    for sign, rest in (
        ("%", "(?:25)*(?i:3[0-9]|[46][1-9a-f]|[57][0-9a])"),
        ("\\\\", "(?:x|u00|U000000)(?i:3[0-9]|[46][1-9a-f]|[57][0-9a])"),
        ("#", "(?<=[&;]#)(?!39;|x27;)"),
    )
]


class Redactor:
    """One run's secrets.

    One that a tool gives out gets a placeholder of its own, made from the `origin` of that result.
    One that the agent brings gets a digest. One that a rule names, or that came from a default or
    the environment, gets a shared placeholder, so CI can bring a dummy.

    `legacy` redacts as format 1 did, for the hashes that were made then. It hides far less.
    """

    def __init__(
        self,
        rules: Rule | Iterable[Rule] = (),
        reveal: str | Iterable[str] = (),
        *,
        legacy: bool = False,
    ) -> None:
        self._rules = Rules(rules, reveal, by_name=not legacy)
        self._digests = Digests()
        self._known = Known()
        self._seen: dict[str, str] = {}
        self._real: dict[str, Any] = {}  # by placeholder
        self._unruled: set[str] = set()  # brought, and found with no rule
        self._overheard: set[str] = set()  # from `learn`, and in no call yet
        self._settings: set[str] = set()  # the environment's credentials
        self._lock = threading.RLock()
        self._origin: bytes | None = None
        self._ambient = self._in_call = False
        self.aliases: dict[str, str] = {}
        self._clean: dict[str, int] = {}  # rows repeat their texts: when each was found harmless
        self._given_out = 0
        self._dummies: Dummies = {}
        self.recorded = self._digests.recorded
        self.learned = 0  # grows with each secret that is hunted for
        self.has_fields = bool(self._rules.fields)
        for secret in self._rules.secrets:
            self.add(secret)
        if not legacy:
            self._read_environment()

    refuse_guessable = staticmethod(placeholders.refuse_guessable)

    @property
    def eager(self) -> bool:
        """Whether a rule may change a value, or teach a secret that a later call repeats."""
        return self._rules.any

    def open(self, cassette: Path) -> None:
        """From now on, what the agent brings matches by value."""
        # A salt need only be unique. This one is the same for all processes that fill a cassette.
        self._digests.salt = hashlib.sha256(os.fsencode(cassette.resolve())).hexdigest()[:12]

    def require_key(self) -> None:
        """Refuse, before any real call, a recording that is bound to need a key."""
        if self._rules.has_pseudonyms and not (
            self._digests.keyed or self._digests.has_pseudonyms()
        ):
            raise placeholders.no_key_for_pseudonyms()

    def add(self, secret: Secret) -> None:
        """Hunt for one more literal. A value that has a placeholder keeps it."""
        with self._lock:
            if secret.value and secret.value not in self._seen:
                self._learn(secret.value, shared(secret.name), hunt=True)

    def learn(self, name: str, tree: Any) -> None:
        """Hunt for the secrets in a value that is no part of a call, such as a context.

        One that the agent goes on to pass still matches by value.
        """
        with self._lock:
            count = len(self._seen)
            self.tree({name: tree}, ambient=True)
            self._overheard.update(islice(reversed(self._seen), len(self._seen) - count))

    def digest(self, name: str, value: str) -> str:
        """A placeholder that is the same for this value, and no other, in every run."""
        with self._lock:
            return self._digests.secret(name, value)

    def rule_for(self, name: str) -> Field | None:
        return self._rules.field((name,))

    def revealed(self, name: str) -> bool:
        return self._rules.revealed(name)

    def alias(self, placeholder: str, value: str) -> None:
        """Store a value that is no secret but differs in each run, such as a world's folder."""
        aliases = self.aliases | {value: placeholder}
        self.aliases = dict(sorted(aliases.items(), key=lambda pair: -len(pair[0])))

    def unalias(self, raw: bytes) -> bytes:
        """JSON with this run's value for each alias."""
        for value, placeholder in self.aliases.items():
            raw = raw.replace(_in_json(placeholder), _in_json(value))
        return raw

    def may_change(self, raw: bytes) -> bool:
        """A quick look at JSON. It errs only towards yes."""
        if may_hold_credential(raw) or may_name_credential(raw):
            return True
        if self.aliases and any(_in_json(value) in raw for value in self.aliases):
            return True
        if not (self.learned or self._rules.any):
            return False
        disguised = any(byte in raw and search(raw) for byte, search in _DISGUISES)
        return disguised or self._known.may_occur(raw) or self._rules.may_apply(raw)

    def json(self, raw: bytes, origin: bytes | None = None) -> bytes:
        """Redact a stored value. Where it holds no secret, `raw` itself comes back."""
        if not self.may_change(raw):
            return raw
        tree = parse(raw)
        redacted = self.tree(tree, origin)
        return raw if redacted == tree else msgspec.json.encode(redacted)

    def text(self, text: str) -> str:
        return str(self.tree(text))

    def tree(self, tree: Any, origin: bytes | None = None, *, ambient: bool = False) -> Any:
        """`origin` tells where a tool gave it out, and `ambient` that no agent chose it."""
        walk = Walk(self._rules, self._hide, self._scrub, self.may_change)
        with self._lock:
            self._origin, self._given_out, self._ambient = origin, 0, ambient
            try:
                if self.has_fields:
                    # Names come before looks: a dummy does not look like what it stands for.
                    named = Walk(
                        self._rules, self._hide, lambda text, _: text, self._rules.may_name
                    )
                    named.visit(tree)
                learned, self._dummies = self.learned, {}
                redacted = walk.visit(tree)
                if self.learned == learned:
                    return redacted
                self._dummies = {}
                return walk.visit(tree)  # a secret that was met late may stand, unnamed, earlier
            except RecursionError:
                raise CassetteError("A value nests too deeply to be redacted.") from None
            finally:
                self._clean = {}

    def arguments(self, tree: Any, *, ambient: bool = False) -> tuple[Any, Dummies]:
        """Redact a call, and tell which of its values the result no longer distinguishes."""
        with self._lock:
            self._in_call = True
            try:
                return self.tree(tree, ambient=ambient), self._dummies
            finally:
                self._in_call = False

    def fits(
        self,
        recorded: Any,
        real: Any,
        redacted: Any,
        allow: Callable[[Dummies], bool] = lambda _: True,
    ) -> bool:
        """Whether a call differs from a recording only in how its secrets are spelled.

        The recording may hold one in clear text, as format 1 did; or a shared placeholder, where
        this run has a dummy; or the digest of text that only a later call showed to be a secret.
        """
        found: list[tuple[str, str]] = []

        def agree(was: str, value: Any, now: Any, name: str) -> bool:
            if either := EITHER.fullmatch(was):
                return any(self._stands_for(held, str(value), "") for held in either.groups())
            parts = placeholders.behind(was, "" if value is None else self._aliased(str(value)))
            if not parts or type(value) in (dict, list):
                return False
            for held, text, before in parts:
                setting = re.search(r"([\w-]+)(?:=|: (?:\w+ )?|['\"]: ?['\"])$", before[-80:])
                field = setting[1] if setting else name if was == held else ""
                if not self._stands_for(held, text, field):
                    return False
                found.append((held, text))
            return True

        with self._lock:
            if _overlay(recorded, real, redacted, agree) != recorded:
                return False
            dummies: Dummies = {}
            for held, text in found:
                _note(dummies, held, text)
            if not allow(dummies):
                return False
            for held, text in found:
                if placeholders.is_digest(held) and text != held:
                    self._learn(text, held, hunt=True)
                elif text in self._unruled:  # so that the next call finds its recording at once
                    self._learn(text, held, hunt=names.is_opaque(text))
            return True

    def recall(self, recorded: Any, real: Any) -> Any:
        """Redact an outcome as its recording was, and learn what the placeholders stand for."""
        with self._lock:
            # On a copy, since what this outcome teaches must take the recording's placeholders.
            trial = copy.copy(self)
            trial._known, trial._seen = self._known.copy(), dict(self._seen)
            trial._real, trial._unruled = dict(self._real), set(self._unruled)

            def agree(was: str, value: Any, now: Any, name: str) -> bool:
                if type(now) is not str:
                    return False
                if PLACEHOLDER.fullmatch(was) and PLACEHOLDER.fullmatch(now):
                    pairs = [(was, now, value)]
                else:
                    parts = placeholders.behind(was, self._aliased(value)) or ()
                    pairs = [trial._behind(held, text) for held, text, _ in parts]
                for held, new, _ in pairs:
                    if not new or (placeholders.is_pseudonym(held) and held != new):
                        return False
                for held, _, secret in pairs:
                    if is_distinct(held) and secret is not None:
                        self._real[held] = secret
                        if type(secret) is str and secret not in self._seen:
                            self._learn(secret, held, hunt=_is_worth_hunting(secret))
                return bool(pairs)

            return _overlay(recorded, real, trial.tree(real, b"again"), agree)

    def holds_unknown(self, raw: bytes) -> bool:
        """Whether JSON holds the placeholder of one value that this run has not met."""
        found = PLACEHOLDER.findall(raw.decode())
        return any(is_distinct(held) and held not in self._real for held in found)

    def restore(self, tree: Any) -> Any:
        """Put back the real values that are known, for a real tool."""
        if type(tree) is list:
            return [self.restore(item) for item in tree]
        if type(tree) is dict:
            return {str(self.restore(name)): self.restore(item) for name, item in tree.items()}
        if type(tree) is not str or "~" not in tree:
            return tree
        tree = EITHER.sub(lambda either: either[1 if either[1] in self._real else 2], tree)
        # Inside longer text, a value that the agent would have escaped stays a placeholder.
        plain = r"[\w.~@-]+" if "?" in tree else r"[\w.~@+/=:|-]+"

        def real(found: re.Match[str]) -> str:
            value = self._real.get(found[0])
            return value if type(value) is str and re.fullmatch(plain, value) else found[0]

        return self._real[tree] if tree in self._real else PLACEHOLDER.sub(real, tree)

    def _read_environment(self) -> None:
        for name in filter(names.test_for, os.environ):
            value = os.environ.get(name, "")
            if names.is_setting(name, value) and not (value in self._seen or self.revealed(name)):
                self._settings.add(value)
                if names.is_opaque(value):
                    self._unruled.add(value)
                    self._real[shared(name)] = value
                    self._learn(value, shared(name), hunt=True)

    def _stands_for(self, held: str, text: str, field: str) -> bool:
        seen = self._placeholder_for(text)
        if held in (text, seen):
            return True
        if placeholders.is_digest(held):
            recorded = filter(None, map(self._digests.recorded_secret, layers(text)))
            return any(held.split(".")[2:] == found.split(".")[2:] for found in recorded)
        if is_distinct(held) or PLACEHOLDER.search(text) or (seen and text not in self._unruled):
            return False
        variable = os.environ.get(placeholders.label_of(held))
        if variable == text:
            return True
        if variable and (not text or _variable_of(text)):
            return False  # the credential is at hand, and the agent passed another or none
        if placeholders.is_digest(seen) and self._digests.tells_apart(field):
            return False  # the recording shows that this field's value matters
        in_field = names.test_for(field) and not re.search(r"[\s&;]", text)
        return text in self._unruled or bool(in_field and not self._rules.field((field,)))

    def _behind(self, held: str, text: str) -> tuple[str, str, Any]:
        """For text where a recording has `held`: that, this run's placeholder, and the secret."""
        if now := self._placeholder_for(text):
            return held, now, self._real.get(now)
        # Nothing here gives it away, so it was another call that showed it to be a secret.
        if is_own(held) or not is_distinct(held):
            return held, held if names.is_opaque(text) else "", text
        same = self._digests.pseudonym(text) == held or self._stands_for(held, text, "")
        return held, held if same else "", text

    def _placeholder_for(self, text: str) -> str:
        return self._seen.get(text) or self._known.placeholder_for(text) or ""

    def _hide(self, value: str, field: Field) -> str:
        """The placeholder for the whole of a value."""
        return _note(self._dummies, self._placeholder(value, field), value)

    def _placeholder(self, value: str, field: Field) -> str:
        brought = self._origin is None
        if PLACEHOLDER.fullmatch(value) or not (value or brought):
            return value
        if is_own(seen := self._seen.get(value, "")) or placeholders.is_pseudonym(seen):
            return seen
        if field.pseudonym:
            return self._conceal(value, field)
        # A token that a tool gave out stays distinct, also inside "Bearer <token>".
        if (brought or value.startswith("Bearer ")) and (held := self._given_out_in(value)):
            return held
        if PLACEHOLDER.search(value) or not value:
            return shared(field.name)
        placeholder = self._conceal(value, field)
        for start, end in credentials(value):
            self._conceal(value[start:end], CREDENTIAL)
        if brought and field.ruled and not is_own(placeholder):
            # By the field, not the value: CI may pass one dummy for several secrets.
            return placeholder if placeholders.is_pseudonym(placeholder) else shared(field.name)
        return placeholder

    def _given_out_in(self, value: str) -> str:
        spans = _outermost([*placeholders.spans(value), *self._known.find(value)])
        return "".join(held for *_, held in spans if is_own(held))

    def _conceal(self, value: str, field: Field) -> str:
        """The placeholder for `value`, made the first time that it is met."""
        by_name = self._rules.by_name
        if self._in_call and value in self._overheard and value in self._unruled:
            self._overheard.remove(value)
            if self._digests.salt and not (field.ruled or self._ambient or _variable_of(value)):
                self._learn(value, self._digests.secret(field.name, value), hunt=len(value) >= 8)
        if field.pseudonym:
            placeholder = (self._digests.pseudonym if by_name else placeholders.old_pseudonym)(
                value
            )
        elif found := self._placeholder_for(value):
            if value in self._unruled and not (field.ruled or is_distinct(found)):
                # A value that was recorded by its digest may since have moved to the environment.
                return self._digests.recorded_secret(value) or found
            return found
        elif self._origin is not None:
            self._given_out += 1
            placeholder = placeholders.own(field.name, b"%b %d" % (self._origin, self._given_out))
        elif field.ruled or not by_name:
            placeholder = shared(field.name)
        else:
            self._unruled.add(value)
            variable = _variable_of(value)
            if variable or self._ambient or self._digests.salt is None:
                placeholder = self._digests.recorded_secret(value) or shared(variable or field.name)
            else:
                placeholder = self._digests.secret(field.name, value)
        if value not in self._seen:
            if field.ruled:
                hunt = len(value) >= _SHORTEST
            elif by_name and self._origin is None and len(value) >= 8:
                hunt = value.lower() not in _COMMON
            else:
                hunt = _is_worth_hunting(value) if by_name else names.is_opaque(value)
            self._learn(value, placeholder, hunt=hunt)
        return placeholder

    def _learn(self, value: str, placeholder: str, *, hunt: bool) -> None:
        if self._seen.get(value) == placeholder:
            return
        self._seen[value] = placeholder
        if is_distinct(placeholder):
            self._real.setdefault(placeholder, value)
        if hunt:
            self._known.add(value, placeholder)
            self.learned += 1

    def _scrub(self, text: str, field: Field | None) -> str:
        """Redact inside text. `field` is a name that may give it away, or that is revealed."""
        if field is None and self._clean.get(text) == self.learned:
            return text
        if not (field or self.may_change(b'"%b"' % _in_json(text))):
            self._clean[text] = self.learned
            return text
        text = self._aliased(text)
        standing, bare = [], text
        if "~" in text:
            standing = placeholders.spans(text)
            # Blanked, so that no pattern matches in or across a placeholder.
            bare = PLACEHOLDER.sub(lambda match: " " * len(match[0]), text)
        spans = [*self._fields_in(text), *self._patterns_in(bare)]
        if not (field and field.revealed):
            spans += self._credentials_in(text, bare, field)
        spans += self._known.find(bare)
        if not spans:
            if not (field or self.aliases):
                self._clean[text] = self.learned
            return text
        pieces, done = [], 0
        for start, end, placeholder in _outermost(spans + standing):
            pieces += [text[done:start], _note(self._dummies, placeholder, text[start:end])]
            done = end
        return "".join([*pieces, text[done:]])

    def _aliased(self, text: str) -> str:
        for value, placeholder in self.aliases.items():
            text = text.replace(value, placeholder)
        return text

    def _patterns_in(self, text: str) -> Iterator[Span]:
        for pattern in self._rules.patterns:
            group = "secret" if "secret" in pattern.groupindex else 0
            for match in pattern.finditer(text):
                if (match[group] or "").strip():
                    yield *match.span(group), self._conceal(match[group], PATTERN)

    def _credentials_in(self, text: str, bare: str, field: Field | None) -> Iterator[Span]:
        named = []
        if field and (either := self._either(text, field.name)):
            yield 0, len(text), either
        if field:
            whole = text in self._unruled or text in self._settings
            spans = names.secrets_in(field.name, text) or ([(0, len(text))] if whole else [])
            named = [(start, end, field.name, text[start:end], False) for start, end in spans]
        if self._rules.by_name:
            named += names.named_in(text)
        taken = 0
        for start, end, name, value, is_number in named:
            # One that holds a tool's token, or its placeholder, must read alike in both runs.
            made_of_others = PLACEHOLDER.search(value) or (
                self._origin is None and self._given_out_in(value)
            )
            if start >= taken and not (made_of_others or self._rules.revealed(name)):
                placeholder, taken = self._conceal(value, Field(name, ruled=False)), end
                yield start, end, f'"{placeholder}"' if is_number else placeholder
        for start, end in credentials(bare):
            yield start, end, self._conceal(bare[start:end], CREDENTIAL)

    def _either(self, value: str, name: str) -> str | None:
        given = self._seen.get(value, "")
        if not (self._in_call and is_own(given) and self._digests.salt and names.is_lasting(name)):
            return None
        digest = self._digests.secret(name, value)
        return None if ".0." in digest else given + digest

    def _fields_in(self, text: str) -> Iterator[Span]:
        if text.lstrip().startswith(("{", "[", '"')) and (self.has_fields or self._rules.by_name):
            with suppress(ValueError, RecursionError):
                if self.may_change(raw := text.encode()):
                    # To learn what lies under nested fields, and in JSON text within this.
                    walk = Walk(self._rules, self._hide, self._scrub, self.may_change)
                    walk.visit(msgspec.json.decode(raw))
        for match in self._rules.field_in_text.finditer(text) if self._rules.field_in_text else ():
            name = match["key"] or match["keyword"] or match["parameter"] or match["setting"]
            if (field := self._rules.field((name,))) and (form := match.lastgroup):
                placeholder = self._placeholder(names.unescape(match[form], form), field)
                yield *match.span(form), f'"{placeholder}"' if form == "number" else placeholder


def _in_json(text: str) -> bytes:
    return msgspec.json.encode(text.encode(errors="replace").decode())[1:-1]


def _is_worth_hunting(value: str) -> bool:
    """A password may be a plain word or a small number, which elsewhere is ordinary data."""
    return len(value) >= 16 or (len(value) >= 6 and not value.isalpha())


def _variable_of(value: str) -> str | None:
    """The environment variable that a credential came from."""
    for name, text in dict(os.environ).items():
        whole = text == value and (names.is_opaque(value) or names.is_setting(name, value))
        if whole or f":{value}@" in text or text == f"Bearer {value}":
            return name
    return None


def _note(dummies: Dummies, placeholder: str, text: str) -> str:
    if text and text != placeholder and not is_distinct(placeholder):
        held = dummies.get(placeholder, ())
        dummies[placeholder] = held if text in held else (*held, text)
    return placeholder


def _overlay(
    recorded: Any, real: Any, redacted: Any, agree: Callable[..., bool], name: str = ""
) -> Any:
    """`redacted`, with the recording's spelling wherever the two stand for the same thing."""
    if recorded == real and msgspec.json.encode(recorded) == msgspec.json.encode(real):
        return recorded
    if type(recorded) is str:
        return recorded if agree(recorded, real, redacted, name) else redacted
    if not type(recorded) is type(real) is type(redacted):
        return redacted
    if type(recorded) is list and len(recorded) == len(real):
        return [_overlay(*row, agree, name) for row in zip(recorded, real, redacted, strict=True)]
    if type(recorded) is not dict or len(real) != len(redacted):
        return redacted
    merged = {}
    for (clear, value), (hidden, now) in zip(real.items(), redacted.items(), strict=True):
        key = clear if clear in recorded else hidden
        inner = name if key.startswith("!") else key
        merged[key] = _overlay(recorded[key], value, now, agree, inner) if key in recorded else now
    return merged


def _outermost(spans: list[Span]) -> Iterator[Span]:
    """In order, less those that lie inside another."""
    done = 0
    for span in sorted(spans, key=lambda span: (span[0], -span[1])):
        if span[1] > done:
            yield span
            done = span[1]

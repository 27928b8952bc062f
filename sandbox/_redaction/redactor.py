"""A run's redactor: hiding its secrets, and telling when a recording's stand for the same."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from sandbox._codec.stored import parse
from sandbox._errors import CassetteError, SandboxError
from sandbox._redaction import looks, names, placeholders
from sandbox._redaction.escapes import layers, recoded, replaced
from sandbox._redaction.labels import Answer, Labels
from sandbox._redaction.placeholders import EITHER, PLACEHOLDER, is_distinct, is_own, shared
from sandbox._redaction.rules import Rule, Rules, Secret
from sandbox._redaction.scrub import Dummies as Dummies
from sandbox._redaction.scrub import Scrub, is_worth_hunting, note, variable_of
from sandbox._redaction.vault import Vault

_encode = msgspec.json.encode


class Redactor:
    """One run's secrets.

    One that a tool gives out gets a placeholder of its own, made from the `origin` of that result.
    One that the agent brings gets a digest. One that a rule names, or that came from a default or
    the environment, gets a shared placeholder, so CI can bring a dummy.
    """

    _labels_type, _scrub_type = Labels, Scrub
    refuse_guessable = staticmethod(placeholders.refuse_guessable)

    def __init__(self, rules: Rule | Iterable[Rule] = (), reveal: str | Iterable[str] = ()) -> None:
        self._rules = Rules(rules, reveal)
        self._labels = self._labels_type(self._rules)
        self._vault = vault = Vault()
        self._digests, self.recorded = vault.digests, vault.digests.recorded
        self._lock = threading.RLock()
        self._latest = 0, b""  # a result that is clean until another secret is learned
        self.aliases = vault.aliases  # placeholders, by value
        self.eager, self.has_fields = self._rules.any, bool(self._rules.fields)
        self.rule_for, self.revealed = self._rules.field, self._rules.revealed
        for secret in self._rules.secrets:
            self.add(secret)
        self._read_environment()

    @property
    def learned(self) -> int:
        """It grows with each secret that is looked for outside its field."""
        return self._vault.learned

    def open(self, cassette: Path) -> None:
        """From now on, what the agent brings matches by value."""
        # A salt need only be unique. This one is the same for all processes that fill a cassette.
        self._digests.salt = hashlib.sha256(os.fsencode(cassette)).hexdigest()[:12]

    def require_key(self) -> None:
        """Refuse, before any real call, a recording that is bound to need a key."""
        if self._rules.has_pseudonyms and not (self._digests.key or self._digests.has_pseudonyms()):
            raise SandboxError(placeholders.NO_KEY)

    def add(self, secret: Secret) -> None:
        """Hunt for one more literal. A value that has a placeholder keeps it."""
        with self._lock:
            if secret.value and secret.value not in self._vault.seen:
                self._vault.learn(secret.value, shared(secret.name), hunt=True)

    def learn(self, name: str, tree: Any) -> None:
        """Hunt for the secrets in a value that is no part of a call, such as a context.

        One that the agent goes on to pass, or a tool to give out, is then treated as if new.
        """
        with self._lock:
            before = len(seen := self._vault.seen)
            self.tree({name: tree}, ambient=True)
            new = islice(reversed(seen), len(seen) - before)
            self._vault.overheard |= {v for v in self._vault.unruled & {*new} if not variable_of(v)}

    def digest(self, name: str, value: str) -> str:
        """A placeholder that is the same for this value, and no other, in every run."""
        with self._lock:
            return self._digests.secret(name, value)

    def alias(self, placeholder: str, value: str) -> None:
        """Store a value that is no secret but differs in each run, such as a world's folder."""
        self.aliases[value] = placeholder
        self._vault.watch(value)

    def unalias(self, raw: bytes) -> bytes:
        """JSON with this run's value for each alias."""
        for value, placeholder in self.aliases.items():
            raw = raw.replace(_in_json(placeholder), _in_json(value))
        return raw

    def may_change(self, raw: bytes) -> bool:
        """A quick look at JSON, for a secret or a placeholder. It errs only towards yes."""
        return bool(
            (looks.glance(looks.ANY)(raw) and looks.may_hold_credential(raw))
            or (self.eager and self._rules.may_apply(raw))
            or (self._vault.needles and self._vault.may_occur(raw))
        )

    def json(self, raw: bytes, origin: bytes | None = None, **how: bool) -> bytes:
        """Redact a stored value. Where it holds no secret, `raw` itself comes back."""
        if not self.may_change(raw):
            return raw
        redacted = self.tree(tree := parse(raw), origin, **how)
        return raw if redacted == tree else _encode(redacted)

    def again(self, raw: bytes) -> bytes:
        """Take out of what was redacted before the secrets that have been learned since."""
        return (
            raw if self._latest == (self.learned, raw) else self.json(raw, finds=False, hunts=True)
        )

    def outcome(self, parts: dict[str, Any], origin: bytes) -> dict[str, bytes]:
        """The JSON of each part of what a tool gave out."""
        with self._lock:
            trees = self.tree([[tree] for tree in parts.values()], origin)
            raws = {name: _encode(tree) for name, [tree] in zip(parts, trees, strict=True)}
            self._latest = self.learned, raws.get("result", b"")
        placeholders.refuse_unkeyed_pseudonyms(b"".join(raws.values()))
        return raws

    def text(self, text: str) -> str:
        return str(self.tree(text))

    def tree(self, tree: Any, origin: bytes | None = None, **how: bool) -> Any:
        """`origin` tells where a tool gave it out, and `ambient=True` that no agent chose it."""
        return self._redact(tree, self._vault, origin, **how)[0]

    def arguments(self, tree: Any, *, ambient: bool = False) -> tuple[Any, Dummies]:
        """Redact a call, and tell which of its values the result no longer distinguishes."""
        redacted, dummies = self._redact(tree, self._vault, None, ambient=ambient, in_call=True)
        if ambient or b"~redacted." not in (raw := _encode(redacted)):
            return redacted, dummies
        return parse(self.with_digests(raw, _encode(tree))), dummies

    def with_digests(self, redacted: bytes, real: bytes) -> bytes:
        """Let each secret that a tool gave out, and that `real` spells, match by its value too."""
        passed = placeholders.all_in(real)

        def passed_back(found: re.Match[str]) -> str:
            value = None if (held := found[0]) in passed else self._vault.real.get(held)
            return self._digests.passed_back(held, value) if is_own(held) else held

        with self._lock:
            return placeholders.UNIT.sub(passed_back, redacted.decode()).encode()

    def hides(self, recorded: Any, value: Any) -> bool:
        """Whether a recorded value is this one with its secrets out. With no digest, any may be."""
        if type(recorded) is str and placeholders.needs_its_value(recorded.encode()):
            return bool(placeholders.behind(recorded, str(value)))
        return self.fits(recorded, value, value)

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
        vault, found, dummies = self._vault, list[tuple[str, str]](), Dummies()

        def agree(was: str, value: Any, now: Any, name: str) -> bool:
            before = len(found)
            for held, text, field in self._behind(
                was, value, name if PLACEHOLDER.fullmatch(was) else ""
            ):
                either = PLACEHOLDER.findall(held)
                if not any(self._stands_for(each, text, field) for each in either):
                    return False
                found.append((either[0], text))
                note(dummies, either[0], text)
            return len(found) > before

        with self._lock:
            if _overlay(recorded, real, redacted, agree) != recorded or not allow(dummies):
                return False
            for held, text in found:
                if text != held and (is_own(held) or placeholders.is_digest(held)):
                    vault.learn(text, held, hunt=not is_own(held) or is_worth_hunting(text))
                elif text in vault.unruled:  # so that the next call is found at once
                    vault.learn(text, held, hunt=names.is_opaque(text))
            return True

    def recall(self, recorded: Any, real: Any) -> Any:
        """Redact an outcome as its recording was, and learn what the placeholders stand for."""
        vault = self._vault

        def secret_for(held: str, text: str, name: str) -> Any:
            if now := trial.placeholder_for(text):
                same = held == now or not placeholders.is_pseudonym(held)
                return trial.real.get(now, text) if same else None
            # Nothing here gives it away, so another call, or an earlier release, took it for one.
            if is_own(held) or not is_distinct(held):
                was_one = (
                    names.is_opaque(text) or names.secrets_in(name, text) or looks.is_sample(text)
                )
                return text if was_one else None
            same = self._digests.pseudonym(text) == held or self._stands_for(held, text, "")
            return text if same else None

        def agree(was: str, value: Any, now: Any, name: str) -> bool:
            if type(now) is not str:
                return False
            if PLACEHOLDER.fullmatch(was) and PLACEHOLDER.fullmatch(now):
                pairs = [(was, value)] if was == now or not placeholders.is_pseudonym(was) else []
            else:
                pairs = [(part[0], secret_for(*part)) for part in self._behind(was, value, name)]
            if any(secret is None for _, secret in pairs):
                return False
            for held, secret in (pair for pair in pairs if is_distinct(pair[0])):
                vault.real[held] = secret
                if type(secret) is str and (secret not in vault.seen or secret in vault.overheard):
                    vault.learn(secret, held, hunt=is_worth_hunting(secret))
            return bool(pairs)

        with self._lock:
            trial = vault.copy()  # since what this teaches must take the recording's placeholders
            return _overlay(recorded, real, self._redact(real, trial, b"again")[0], agree)

    def holds_unknown(self, raw: bytes) -> bool:
        """Whether JSON holds the placeholder of one value that this run has not met."""
        found = placeholders.all_in(raw) if looks.glance(looks.OURS)(raw) else ()
        return any(is_distinct(held) and held not in self._vault.real for held in found)

    def restore(self, tree: Any) -> Any:
        """Put back the real values that are known, for a real tool."""
        if type(tree) is list:
            return [self.restore(item) for item in tree]
        if type(tree) is dict:
            return {str(self.restore(name)): self.restore(item) for name, item in tree.items()}
        if type(tree) is not str:
            return tree
        tree = replaced(tree, recoded(tree, lambda text: str(self.restore(text))))
        tree = EITHER.sub(lambda either: either[1 if either[1] in self._vault.real else 2], tree)
        # Inside longer text, a value that the agent would have escaped stays a placeholder.
        plain = r"[\w.~@-]+" if "?" in tree else r"[\w.~@+/=:|-]+"

        def real(found: re.Match[str]) -> str:
            value = self._vault.real.get(found[0])
            return value if type(value) is str and re.fullmatch(plain, value) else found[0]

        return self._vault.real[tree] if tree in self._vault.real else PLACEHOLDER.sub(real, tree)

    def _redact(
        self, tree: Any, vault: Vault, origin: bytes | None, **how: Any
    ) -> tuple[Any, Dummies]:
        try:
            with self._lock:
                return self._scrub_type(self._labels, vault, origin, **how).tree(tree)
        except RecursionError:
            raise CassetteError("A value nests too deeply to be redacted.") from None

    def _read_environment(self) -> None:
        vault = self._vault
        for name in filter(names.test_for, os.environ):
            value = os.environ.get(name, "")
            if names.is_setting(name, value) and not (value in vault.seen or self.revealed(name)):
                vault.settings.add(value)
                vault.watch(value)
                if names.is_opaque(value):
                    vault.unruled.add(value)
                    vault.real[shared(name)] = value
                    vault.learn(value, shared(name), hunt=not names.is_stand_in(value))

    def _behind(self, recorded: str, value: Any, name: str) -> Iterator[tuple[str, str, str]]:
        """Each of a recording's placeholders, the text in its place, and the name of its field."""
        text = "" if value is None else self._vault.aliased(str(value))
        parts = type(value) not in (dict, list) and placeholders.behind(recorded, text)
        for held, part, before in parts or ():
            setting = re.search(r"""([\w-]+)["']? ?[:=] ?(?:\w+ |["'])?$""", before[-80:])
            yield held, part, setting[1] if setting else name

    def _stands_for(self, held: str, text: str, field: str) -> bool:
        seen, unruled = self._vault.placeholder_for(text), text in self._vault.unruled
        if held in (text, seen):
            return True
        if placeholders.is_digest(held):
            recorded = filter(None, map(self._digests.recorded_secret, layers(text)))
            return any(held.split(".")[2:] == found.split(".")[2:] for found in recorded)
        if is_distinct(held) or PLACEHOLDER.search(text) or (seen and not unruled):
            return False
        variable = os.environ.get(placeholders.label_of(held))
        if variable == text:
            return True
        if variable and (not text or variable_of(text)):
            return False  # the credential is at hand, and the agent passed another or none
        if placeholders.is_digest(seen) and self._digests.tells_apart(field):
            return False  # the recording shows that this field's value matters
        in_field = names.test_for(field) and not re.search(r"[\s&;]", text)
        return unruled or bool(in_field and not self.rule_for(field))


def _in_json(text: str) -> bytes:
    return _encode(text.encode(errors="replace").decode())[1:-1]


def _overlay(
    recorded: Any, real: Any, redacted: Any, agree: Callable[..., bool], name: str = ""
) -> Any:
    """`redacted`, with the recording's spelling wherever the two stand for the same thing."""
    real = real.tree if type(real) is Answer else real
    if recorded == real and _encode(recorded) == _encode(real):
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

"""A run's redactor: hiding its secrets, and telling when a recording's stand for the same."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from sandbox._codec.stored import parse
from sandbox._errors import CassetteError
from sandbox._redaction import encoded, glance, looks, names, placeholders
from sandbox._redaction.known import layers
from sandbox._redaction.labels import Answer, Labels
from sandbox._redaction.named import named_in
from sandbox._redaction.placeholders import EITHER, PLACEHOLDER, is_distinct, is_own, shared
from sandbox._redaction.rules import Field, Rule, Rules, Secret
from sandbox._redaction.scrub import Dummies as Dummies
from sandbox._redaction.scrub import Scrub, note
from sandbox._redaction.vault import Vault, is_worth_hunting, variable_of

# How we write a placeholder: as it is, and at each of three offsets in base64.
_OURS = (b"~", b"fnJlZGFjdGVk", b"ZWRhY3RlZC", b"cmVkYWN0ZW")


class Redactor:
    """One run's secrets.

    One that a tool gives out gets a placeholder of its own, made from the `origin` of that result.
    One that the agent brings gets a digest. One that a rule names, or that came from a default or
    the environment, gets a shared placeholder, so CI can bring a dummy.
    """

    _labels_type, _scrub_type = Labels, Scrub

    def __init__(self, rules: Rule | Iterable[Rule] = (), reveal: str | Iterable[str] = ()) -> None:
        self._rules = Rules(rules, reveal)
        self._labels = self._labels_type(self._rules)
        self._vault = Vault()
        self._digests = self._vault.digests
        self._lock = threading.RLock()
        self._latest = 0, b""  # a result that is clean until another secret is learned
        self.aliases: dict[str, str] = {}
        self.recorded = self._digests.recorded
        self.has_fields = bool(self._rules.fields)
        for secret in self._rules.secrets:
            self.add(secret)
        self._read_environment()

    refuse_guessable = staticmethod(placeholders.refuse_guessable)

    @property
    def eager(self) -> bool:
        """Whether a rule may change a value, or teach a secret that a later call repeats."""
        return self._rules.any

    @property
    def learned(self) -> int:
        """It grows with each secret that is looked for outside its field."""
        return self._vault.learned

    @cached_property
    def _has_sign(self) -> Callable[[bytes], bool]:
        return glance.any_sign()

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
            if secret.value and secret.value not in self._vault.seen:
                self._vault.learn(secret.value, shared(secret.name), hunt=True)

    def learn(self, name: str, tree: Any) -> None:
        """Hunt for the secrets in a value that is no part of a call, such as a context.

        One that the agent goes on to pass still matches by value.
        """
        with self._lock:
            before = len(seen := self._vault.seen)
            self.tree({name: tree}, ambient=True)
            self._vault.overheard.update(islice(reversed(seen), len(seen) - before))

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
        if self._has_sign(raw) and glance.may_hold_credential(raw):
            return True
        if self._vault.known.needles and self._vault.known.may_occur(raw):
            return True
        if self.aliases and any(_in_json(value) in raw for value in self.aliases):
            return True
        return self._rules.any and self._rules.may_apply(raw)

    def json(self, raw: bytes, origin: bytes | None = None) -> bytes:
        """Redact a stored value. Where it holds no secret, `raw` itself comes back."""
        if not self.may_change(raw):
            return raw
        tree = parse(raw)
        redacted = self.tree(tree, origin)
        return raw if redacted == tree else msgspec.json.encode(redacted)

    def again(self, raw: bytes) -> bytes:
        """Take out of what was redacted before the secrets that have been learned since."""
        if self._latest == (self.learned, raw) or not self.may_change(raw):
            return raw
        redacted, _ = self._redact(tree := parse(raw), self._vault, finds=False)
        return raw if redacted == tree else msgspec.json.encode(redacted)

    def outcome(self, parts: dict[str, Any], origin: bytes) -> dict[str, bytes]:
        """The JSON of each part of what a tool gave out."""
        with self._lock:
            trees = self.tree([[tree] for tree in parts.values()], origin)
            raws = {n: msgspec.json.encode(tree) for n, [tree] in zip(parts, trees, strict=True)}
            self._latest = self.learned, raws.get("result", b"")
        placeholders.refuse_unkeyed_pseudonyms(b"".join(raws.values()))
        return raws

    def text(self, text: str) -> str:
        return str(self.tree(text))

    def tree(self, tree: Any, origin: bytes | None = None, *, ambient: bool = False) -> Any:
        """`origin` tells where a tool gave it out, and `ambient` that no agent chose it."""
        return self._redact(tree, self._vault, origin=origin, ambient=ambient)[0]

    def arguments(self, tree: Any, *, ambient: bool = False) -> tuple[Any, Dummies]:
        """Redact a call, and tell which of its values the result no longer distinguishes."""
        redacted, dummies = self._redact(tree, self._vault, ambient=ambient, in_call=True)
        if ambient or b"~redacted." not in (raw := msgspec.json.encode(redacted)):
            return redacted, dummies
        return parse(self.with_digests(raw, msgspec.json.encode(tree))), dummies

    def with_digests(self, redacted: bytes, real: bytes) -> bytes:
        """Let each secret that a tool gave out, and that `real` spells, match by its value too."""
        passed = placeholders.all_in(real)

        def passed_back(found: re.Match[str]) -> str:
            if not is_own(held := found[0]):
                return held
            value = None if held in passed else self._vault.real.get(held)
            return self._digests.passed_back(held, value if type(value) is str else None)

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
        found: list[tuple[str, str]] = []

        def agree(was: str, value: Any, now: Any, name: str) -> bool:
            parts = placeholders.behind(was, "" if value is None else self._aliased(str(value)))
            if not parts or type(value) in (dict, list):
                return False
            for held, text, before in parts:
                field = _name_before(before) or (name if was == held else "")
                if either := EITHER.fullmatch(held):
                    held = either[1]
                    if not any(self._stands_for(each, text, "") for each in either.groups()):
                        return False
                elif not self._stands_for(held, text, field):
                    return False
                found.append((held, text))
            return True

        with self._lock:
            if _overlay(recorded, real, redacted, agree) != recorded:
                return False
            dummies: Dummies = {}
            for held, text in found:
                note(dummies, held, text)
            if not allow(dummies):
                return False
            for held, text in found:
                if placeholders.is_digest(held) and text != held:
                    self._vault.learn(text, held, hunt=True)
                elif is_own(held) and text != held:
                    self._vault.learn(text, held, hunt=is_worth_hunting(text))
                elif text in self._vault.unruled:  # so that the next call is found at once
                    self._vault.learn(text, held, hunt=names.is_opaque(text))
            return True

    def recall(self, recorded: Any, real: Any) -> Any:
        """Redact an outcome as its recording was, and learn what the placeholders stand for."""
        with self._lock:
            # On a copy, since what this outcome teaches must take the recording's placeholders.
            trial = self._vault.copy()

            def agree(was: str, value: Any, now: Any, name: str) -> bool:
                if type(now) is not str:
                    return False
                if PLACEHOLDER.fullmatch(was) and PLACEHOLDER.fullmatch(now):
                    pairs = [(was, now, value)]
                else:
                    parts = placeholders.behind(was, self._aliased(value)) or ()
                    pairs = [
                        self._behind(held, text, trial, _name_before(before) or name)
                        for held, text, before in parts
                    ]
                for held, new, _ in pairs:
                    if not new or (placeholders.is_pseudonym(held) and held != new):
                        return False
                for held, _, secret in pairs:
                    if is_distinct(held) and secret is not None:
                        self._vault.real[held] = secret
                        if type(secret) is str and secret not in self._vault.seen:
                            self._vault.learn(secret, held, hunt=is_worth_hunting(secret))
                return bool(pairs)

            return _overlay(recorded, real, self._redact(real, trial, origin=b"again")[0], agree)

    def holds_unknown(self, raw: bytes) -> bool:
        """Whether JSON holds the placeholder of one value that this run has not met."""
        found = placeholders.all_in(raw) if any(map(raw.__contains__, _OURS)) else ()
        return any(is_distinct(held) and held not in self._vault.real for held in found)

    def restore(self, tree: Any) -> Any:
        """Put back the real values that are known, for a real tool."""
        if type(tree) is list:
            return [self.restore(item) for item in tree]
        if type(tree) is dict:
            return {str(self.restore(name)): self.restore(item) for name, item in tree.items()}
        if type(tree) is not str:
            return tree
        tree = encoded.replaced(tree, encoded.changes(tree, lambda text: str(self.restore(text))))
        tree = EITHER.sub(lambda either: either[1 if either[1] in self._vault.real else 2], tree)
        # Inside longer text, a value that the agent would have escaped stays a placeholder.
        plain = r"[\w.~@-]+" if "?" in tree else r"[\w.~@+/=:|-]+"

        def real(found: re.Match[str]) -> str:
            value = self._vault.real.get(found[0])
            return value if type(value) is str and re.fullmatch(plain, value) else found[0]

        return self._vault.real[tree] if tree in self._vault.real else PLACEHOLDER.sub(real, tree)

    def _redact(self, tree: Any, vault: Vault, **source: Any) -> tuple[Any, Dummies]:
        scrub = self._scrub_type(
            self._rules, self._labels, vault, self._aliased, self.may_change, **source
        )
        try:
            with self._lock:
                return scrub.tree(tree), scrub.dummies
        except RecursionError:
            raise CassetteError("A value nests too deeply to be redacted.") from None

    def _read_environment(self) -> None:
        for name in filter(names.test_for, os.environ):
            value = os.environ.get(name, "")
            if names.is_setting(name, value) and not (
                value in self._vault.seen or self.revealed(name)
            ):
                self._vault.add_setting(value)
                if names.is_opaque(value):
                    self._vault.unruled.add(value)
                    self._vault.real[shared(name)] = value
                    self._vault.learn(value, shared(name), hunt=not names.is_stand_in(value))

    def _stands_for(self, held: str, text: str, field: str) -> bool:
        seen = self._vault.placeholder_for(text)
        if held in (text, seen):
            return True
        if placeholders.is_digest(held):
            recorded = filter(None, map(self._digests.recorded_secret, layers(text)))
            return any(held.split(".")[2:] == found.split(".")[2:] for found in recorded)
        if (
            is_distinct(held)
            or PLACEHOLDER.search(text)
            or (seen and text not in self._vault.unruled)
        ):
            return False
        variable = os.environ.get(placeholders.label_of(held))
        if variable == text:
            return True
        if variable and (not text or variable_of(text)):
            return False  # the credential is at hand, and the agent passed another or none
        if placeholders.is_digest(seen) and self._digests.tells_apart(field):
            return False  # the recording shows that this field's value matters
        in_field = names.test_for(field) and not re.search(r"[\s&;]", text)
        return text in self._vault.unruled or bool(in_field and not self._rules.field((field,)))

    def _behind(self, held: str, text: str, vault: Vault, name: str) -> tuple[str, str, Any]:
        """For text where a recording has `held`: that, this run's placeholder, and the secret."""
        if now := vault.placeholder_for(text):
            return held, now, vault.real.get(now)
        # Nothing here gives it away, so another call, or an earlier release, took it for a secret.
        if is_own(held) or not is_distinct(held):
            was_one = names.is_opaque(text) or names.secrets_in(name, text) or looks.is_sample(text)
            return held, held if was_one else "", text
        same = self._digests.pseudonym(text) == held or self._stands_for(held, text, "")
        return held, held if same else "", text

    def _aliased(self, text: str) -> str:
        for value, placeholder in self.aliases.items():
            text = text.replace(value, placeholder)
        return text


def is_credential(name: str, value: object) -> bool:
    """Whether a value is or holds a credential or a dummy, going by its name or its own look."""
    if type(value) not in (str, bytes, int):
        return False
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return bool(names.secrets_in(name, text)) or (
        glance.may_hold_credential(text.encode(errors="replace"))
        and any((*looks.credentials(text), *looks.more_credentials(text), *named_in(text)))
    )


def _in_json(text: str) -> bytes:
    return msgspec.json.encode(text.encode(errors="replace").decode())[1:-1]


def _name_before(text: str) -> str:
    setting = re.search(r"""([\w-]+)["']? ?[:=] ?(?:\w+ |["'])?$""", text[-80:])
    return setting[1] if setting else ""


def _overlay(
    recorded: Any, real: Any, redacted: Any, agree: Callable[..., bool], name: str = ""
) -> Any:
    """`redacted`, with the recording's spelling wherever the two stand for the same thing."""
    real = real.tree if type(real) is Answer else real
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

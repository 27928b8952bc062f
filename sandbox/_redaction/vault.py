"""The secrets that one run has met, and the placeholder of each."""

import copy
import os
from typing import Any, Self

from sandbox._redaction import names
from sandbox._redaction.known import Known
from sandbox._redaction.placeholders import Digests, is_distinct, is_own, label_of

_COMMON = frozenset({"password", "incorrect", "postgres", "administrator"})


class Vault:
    def __init__(self) -> None:
        self.digests = Digests()
        self.known = Known()  # those that are hunted for in all text
        self.seen: dict[str, str] = {}
        self.real: dict[str, Any] = {}  # by placeholder
        self.words: set[str] = set()  # too plain to hunt for, but known as the whole of a text
        self.unruled: set[str] = set()  # brought, and found with no rule
        self.overheard: set[str] = set()  # from a context, and in no call yet
        self.settings: set[str] = set()  # the environment's credentials
        self.learned = 0  # grows with each secret that is looked for

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.known, twin.seen, twin.real = self.known.copy(), dict(self.seen), dict(self.real)
        twin.words, twin.unruled = set(self.words), set(self.unruled)
        return twin

    def placeholder_for(self, text: str) -> str:
        return self.seen.get(text) or self.known.placeholder_for(text) or ""

    def learn(self, value: str, placeholder: str, *, hunt: bool) -> None:
        if self.seen.get(value) == placeholder:
            return
        self.seen[value] = placeholder
        if is_distinct(placeholder):
            self.real.setdefault(placeholder, value)
        if hunt:
            self.known.add(value, placeholder)
        elif is_own(placeholder) and _is_telling(value, label_of(placeholder)):
            self.words.add(value)
            self.known.watch(value)
        else:
            return
        self.learned += 1

    def add_setting(self, value: str) -> None:
        self.settings.add(value)
        self.known.watch(value)


def is_worth_hunting(value: str, *, brought: bool = False) -> bool:
    """A password may be a plain word or a small number, which elsewhere is ordinary data."""
    if brought and len(value) >= 8:
        return value.lower() not in _COMMON and not names.is_stand_in(value)
    return len(value) >= 16 or (len(value) >= 6 and not value.isalpha())


def _is_telling(value: str, name: str) -> bool:
    if len(value) >= 8:
        return value.lower() not in _COMMON
    return len(value) >= 3 and not (value.isalpha() or value.isdigit() or names.is_lasting(name))


def variable_of(value: str) -> str | None:
    """The environment variable that a credential came from."""
    for name, text in dict(os.environ).items():
        whole = text == value and (names.is_opaque(value) or names.is_setting(name, value))
        if whole or f":{value}@" in text or text == f"Bearer {value}":
            return name
    return None

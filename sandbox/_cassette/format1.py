"""The keys that format 1 made, which stored files still hold."""

from collections.abc import Iterator
from typing import TypeVar

from sandbox._redaction import Redactor, looks, names, placeholders
from sandbox._redaction.escapes import Span
from sandbox._redaction.labels import Labels
from sandbox._redaction.rules import CREDENTIAL, Field
from sandbox._redaction.scrub import Scrub

V = TypeVar("V")

_HEADERS = ("anthropic-beta", "anthropic-version", "openai-beta", "range", "x-amz-target")


def kept_headers(headers: dict[str, V]) -> dict[str, V]:
    """Those that a request was matched on."""
    return {name: value for name, value in headers.items() if name in _HEADERS}


class _NoLabels(Labels):
    def named(self, name: str | None, *, guessed: bool = False) -> None: ...


class _Scrub(Scrub):
    def _found(self, text: str, *_: object) -> Iterator[Span]:
        for start, end in looks.credentials(text, looks.UNMISTAKABLE):
            if not placeholders.BEGUN.search(text[start:end]):
                yield start, end, self._conceal(text[start:end], CREDENTIAL)

    def _encoded(self, text: str) -> Iterator[Span]:
        yield from ()

    def _conceal(self, value: str, field: Field) -> str:
        found = "" if field.ruled and value in self._met else self.vault.placeholder_for(value)
        if field.pseudonym or not found:
            new = placeholders.unkeyed_pseudonym(value) if field.pseudonym else ""
            hunt = self._is_hunted(value, field) if field.ruled else names.is_opaque(value)
            self.vault.learn(value, found := new or placeholders.shared(field.name), hunt=hunt)
            self._met = self._met - {value} if field.ruled else self._met | {value}
        return found


class Format1Redactor(Redactor):
    """For a case's hash, which baselines hold. No name gives a secret away, so it hides less."""

    _labels_type, _scrub_type = _NoLabels, _Scrub

    def _read_environment(self) -> None: ...

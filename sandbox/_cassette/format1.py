"""The keys that format 1 made, which stored files still hold."""

from collections.abc import Iterator
from typing import TypeVar

from sandbox._redaction import Redactor, looks, names, placeholders
from sandbox._redaction.known import Span
from sandbox._redaction.labels import Labels
from sandbox._redaction.rules import CREDENTIAL, Field
from sandbox._redaction.scrub import Scrub

V = TypeVar("V")

_HEADERS = ("anthropic-beta", "anthropic-version", "openai-beta", "range", "x-amz-target")


def kept_headers(headers: dict[str, V]) -> dict[str, V]:
    """Those that a request was matched on."""
    return {name: value for name, value in headers.items() if name in _HEADERS}


class _NoLabels(Labels):
    def named(self, name: str | None, *, guessed: bool = False) -> None:
        return None

    def is_command(self, items: object) -> bool:
        return False


class _Scrub(Scrub):
    def _named(self, *_: object) -> Iterator[Span]:
        yield from ()

    def _encoded(self, text: str) -> Iterator[Span]:
        yield from ()

    def _shown(self, text: str, bare: str) -> Iterator[Span]:
        for start, end in looks.credentials(bare):
            yield start, end, self._conceal(bare[start:end], CREDENTIAL)

    def _conceal(self, value: str, field: Field) -> str:
        if field.pseudonym:
            placeholder = placeholders.unkeyed_pseudonym(value)
        elif found := self.vault.placeholder_for(value):
            return found
        else:
            placeholder = placeholders.shared(field.name)
        if value not in self.vault.seen:
            hunt = self._is_hunted(value, field) if field.ruled else names.is_opaque(value)
            self.vault.learn(value, placeholder, hunt=hunt)
        return placeholder


class Format1Redactor(Redactor):
    """For a case's hash, which baselines hold. No name gives a secret away, so it hides less."""

    _labels_type, _scrub_type = _NoLabels, _Scrub

    def _read_environment(self) -> None: ...

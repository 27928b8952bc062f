"""The secrets that one run has met, and finding them again in text, however they were escaped."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sandbox._calls import CUT_MARKER
from sandbox._redaction.escapes import Span, layers, origins
from sandbox._redaction.looks import glance
from sandbox._redaction.names import is_lasting
from sandbox._redaction.placeholders import Digests, is_distinct, is_own

COMMON = frozenset({"password", "incorrect", "postgres", "administrator"})

_HEAD = 4  # so many characters tell where a secret may begin, or end
_WHOLE_WORD = 8  # a shorter secret inside a longer word is taken for chance
_FEW = 32  # up to here a search for each beats one pass in Python
_WORDS = bytes(byte if bytes([byte]).isalnum() else ord(" ") for byte in range(256))
_ESCAPABLE = re.compile(r"[^!-~]|[\\%&]")
# Our own cut, pydantic's, and any other ellipsis, which is more often prose.
_GAP = re.compile(rf"(?P<ours>{re.escape(CUT_MARKER)})|\.\.\.")
_UNFINISHED = re.compile(r"(?:\\(?:[uUx][0-9A-Fa-f]*)?|%[0-9A-Fa-f]?|&#?[0-9a-z]*)*\Z")


@dataclass
class Vault:
    digests: Digests = field(default_factory=Digests)
    seen: dict[str, str] = field(default_factory=dict)  # each secret's placeholder
    real: dict[str, Any] = field(default_factory=dict)  # by placeholder
    aliases: dict[str, str] = field(default_factory=dict)
    unruled: set[str] = field(default_factory=set)  # brought, and found with no rule
    overheard: set[str] = field(default_factory=set)  # from a tool's surroundings, in no call yet
    settings: set[str] = field(default_factory=set)  # the environment's credentials
    learned: int = 0  # grows with each secret that is looked for
    needles: set[bytes] = field(default_factory=set)  # of each, a part that no escaping changes
    may_occur: Callable[[bytes], bool] = bool  # a quick look for them
    _sizes: frozenset[int] = frozenset()
    _spellings: dict[str, str] = field(default_factory=dict)  # of those that are hunted
    _lengths: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # by head
    _ends: set[str] = field(default_factory=set)
    _longest: int = 0

    def copy(self) -> Self:
        """It shares the spellings, which count only where their secret is `seen`."""
        sets: dict[str, Any] = {"unruled": set(self.unruled), "overheard": set(self.overheard)}
        return replace(self, seen=dict(self.seen), real=dict(self.real), **sets)

    def learn(self, value: str, placeholder: str, *, hunt: bool) -> None:
        self.overheard.discard(value)
        if self.seen.get(value) == placeholder:
            return
        self.seen[value] = placeholder
        if is_distinct(placeholder):
            self.real.setdefault(placeholder, value)
        for spelling in (spellings := _spellings(value) if hunt else ()):
            if spelling == value or spelling not in self._spellings:
                self._spellings[spelling] = value
                self._lengths[spelling[:_HEAD]].add(len(spelling))
                self._ends.add(spelling[-_HEAD:])
                if len(spelling) > self._longest:
                    self._longest = len(spelling)
        if hunt or is_telling(value, placeholder):
            self.watch(*spellings or [value])

    def watch(self, *texts: str) -> None:
        """Have `may_occur` notice them, and any ellipsis, which may have left a part of one."""
        for text in texts:
            raw = text.encode(errors="replace")
            needle = (raw if raw.isalnum() else max(_words(raw), key=len))[:_WHOLE_WORD]
            self.needles.add(needle)
            if len(needle) not in self._sizes:
                self._sizes |= {len(needle)}
        if len(self.needles) <= _FEW:
            self.may_occur = glance(b"|".join([*sorted(self.needles), rb"\.\.\."]).decode())
        else:
            self.may_occur = self._may_hold_any
        self.learned += 1

    def _may_hold_any(self, raw: bytes) -> bool:
        return b"..." in raw or not self.needles.isdisjoint(
            word[start : start + size]
            for word in set(_words(raw))
            for size in self._sizes
            for start in range(len(word) - size + 1)
        )

    def aliased(self, text: str) -> str:
        for value in sorted(self.aliases, key=len, reverse=True):
            text = text.replace(value, self.aliases[value])
        return text

    def placeholder_for(self, text: str) -> str:
        """Of the secret that the whole of `text` spells."""
        for layer in layers(text) if text not in self.seen else ():
            if layer in self._spellings:
                return self.seen.get(self._spellings[layer], "")
        return self.seen.get(text, "")

    def find(self, text: str) -> list[Span]:
        """Each secret in `text`. One may be listed twice, with and without its escapes."""
        spans: list[Span] = []
        for layer in reversed(layers(text)) if self._spellings else ():
            places = origins(layer) if spans else []
            spans = [(places[start], places[end], value) for start, end, value in spans]
            spans += [*self._whole(layer), *self._fragments(layer)]
        return [span for span in spans if span[2] in self.seen]

    def _whole(self, text: str) -> Iterator[Span]:
        heads: Iterable[str] = self._lengths
        if len(self._lengths) > _FEW:
            sizes = range(1, _HEAD + 1)
            heads = {
                text[n : n + size] for n in range(len(text)) for size in sizes
            } & self._lengths.keys()
        for head in heads:
            start = -1
            while (start := text.find(head, start + 1)) >= 0:
                for end in (start + length for length in self._lengths[head]):
                    glued = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
                    value = end <= len(text) and self._spellings.get(text[start:end])
                    if value and (end - start >= _WHOLE_WORD or not glued):
                        yield start, end, value

    def _fragments(self, text: str) -> Iterator[Span]:
        """What is left of a secret before a cut, and after it."""
        for gap in _GAP.finditer(text):
            cut, start = gap.span()
            sure = gap["ours"] or "input_value=" in text[max(0, cut - 37) : cut]
            least = _HEAD if sure else _HEAD + 2
            whole = _UNFINISHED.search(text, max(0, cut - 24), cut)  # less half an escape
            for end in {cut, whole.start() if whole else cut}:
                for at in range(max(0, end - self._longest), end - least + 1):
                    if text[at : at + _HEAD] in self._lengths:
                        yield from self._fitting(at, cut, str.startswith, text[at:end])
            for end in range(start + least, min(start + 128, len(text)) + 1):
                if not gap["ours"] and text[end - _HEAD : end] in self._ends:
                    yield from self._fitting(start, end, str.endswith, text[start:end])

    def _fitting(
        self, start: int, end: int, fits: Callable[[str, str], bool], part: str
    ) -> list[Span]:
        return [(start, end, v) for s, v in self._spellings.items() if fits(s, part)][:1]


def is_telling(value: str, placeholder: str) -> bool:
    """Whether a secret that a tool gave out is known as the whole of a text, however plain."""
    if not is_own(placeholder) or value.lower() in COMMON:
        return False
    plain = value.isalpha() or value.isdigit() or is_lasting(placeholder)
    return len(value) >= (8 if plain else 3)


def _words(raw: bytes) -> list[bytes]:
    return raw.translate(_WORDS).split(b" ")


def _spellings(secret: str) -> set[str]:
    data, found = secret.encode(errors="surrogatepass"), {secret}
    if _ESCAPABLE.search(secret):
        # As text, as bytes, and as the surrogate pairs that JSON writes for an emoji.
        found |= {data.decode("latin-1"), layers(json.dumps(secret)[1:-1])[:2][-1]}
        found |= {form.replace(" ", "+") for form in found}
        # A secret may itself look escaped, and is then unescaped along with the text around it.
        found = {layer for form in found for layer in layers(form)}
    if len(secret) >= _WHOLE_WORD:
        found.add(base64.b64encode(data).decode().rstrip("="))
    return found

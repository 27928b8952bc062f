"""Finding the secrets that are already known inside longer text, however they were escaped."""

import base64
import copy
import html
import json
import re
from collections.abc import Iterator

from sandbox._calls import CUT_MARKER

Span = tuple[int, int, str]  # start, end and placeholder

_HEAD = 4
_FEW = 200  # up to here one search per spelling beats one pass in Python
_WHOLE_WORD = 8  # a shorter secret inside a longer word is taken for chance
_CUT = re.compile(re.escape(CUT_MARKER))
_ABRIDGED = re.compile(r"input_value=.{0,25}(\.\.\.)")  # in pydantic's error messages
_ABRIDGED_TAIL = 128
_TELLING = 6
_ESCAPABLE = re.compile(r"[^!-~]|[\\%&]")


class Known:
    """Maps each secret, as it reads once unescaped, to its placeholder."""

    def __init__(self) -> None:
        self._placeholders: dict[str, str] = {}
        self._lengths: dict[tuple[str, ...], set[int]] = {}  # by a spelling's first characters
        self._ends: set[str] = set()
        self._longest = 0
        self._short: set[str] = set()  # with fewer characters than that
        self.needles: set[bytes] = set()  # of each spelling, a part that no escaping changes

    def add(self, secret: str, placeholder: str) -> None:
        for spelling in _spellings(secret):
            if spelling == secret or spelling not in self._placeholders:
                self._placeholders[spelling] = placeholder
                self._lengths.setdefault(tuple(spelling[:_HEAD]), set()).add(len(spelling))
                self._ends.add(spelling[-_HEAD:])
                self._longest = max(self._longest, len(spelling))
                if len(spelling) < _HEAD:
                    self._short.add(spelling)
                self.watch(spelling)

    def watch(self, text: str) -> None:
        """Have `may_occur` notice it, though `find` is not to."""
        if len(self.needles) <= _FEW:
            self.needles.add(max(re.split("[^A-Za-z0-9]", text), key=len).encode())

    def copy(self) -> "Known":
        twin = Known()
        vars(twin).update({name: copy.copy(part) for name, part in vars(self).items()})
        return twin

    def may_occur(self, raw: bytes) -> bool:
        """A quick look at JSON."""
        return len(self.needles) > _FEW or any(map(raw.__contains__, self.needles)) or b"..." in raw

    def placeholder_for(self, text: str) -> str | None:
        """The placeholder of the secret that the whole of `text` spells."""
        return next(filter(None, map(self._placeholders.get, layers(text))), None)

    def find(self, text: str) -> list[Span]:
        """Each secret in `text`. One may be listed twice, with and without its escapes."""
        spans: list[Span] = []
        if self._placeholders:
            for layer in reversed(layers(text)):
                if spans:
                    places = _origins(layer)
                    spans = [(places[start], places[end], held) for start, end, held in spans]
                spans += self._whole(layer)
                if "..." in layer:
                    spans += self._fragments(layer)
        return spans

    def _whole(self, text: str) -> Iterator[Span]:
        for spelling in self._placeholders if len(self._placeholders) <= _FEW else self._in(text):
            start = text.find(spelling)
            while start >= 0:
                end = start + len(spelling)
                if len(spelling) >= _WHOLE_WORD or _is_whole_word(text, start, end):
                    yield start, end, self._placeholders[spelling]
                start = text.find(spelling, end)

    def _fragments(self, text: str) -> Iterator[Span]:
        """What is left of a secret that was cut."""
        for cut in _CUT.finditer(text):
            yield from self._heads(text, cut.start())
        for gap in _ABRIDGED.finditer(text):
            yield from self._heads(text, gap.start(1))
            yield from self._tails(text, gap.end())
        # Any other ellipsis, such as pytest's, is more often prose, so it takes a longer part.
        for gap in re.finditer(r"\.\.\.", text):
            found = *self._heads(text, gap.start()), *self._tails(text, gap.end())
            yield from (span for span in found if span[1] - span[0] >= _TELLING)

    def _in(self, text: str) -> set[str]:
        """The spellings in `text`, with no search for each of many."""
        found, heads = set(self._short), zip(text, text[1:], text[2:], text[3:], strict=False)
        for head in self._lengths.keys() & heads:
            start = -1
            while (start := text.find("".join(head), start + 1)) >= 0:
                found.update(text[start : start + length] for length in self._lengths[head])
        return {spelling for spelling in found if spelling in self._placeholders}

    def _heads(self, text: str, cut: int) -> Iterator[Span]:
        for end in {cut, _before_unfinished(text, cut)}:
            for start in range(max(0, end - self._longest), end - _HEAD + 1):
                if tuple(text[start : start + _HEAD]) in self._lengths:
                    part = text[start:end]
                    if spelling := next((s for s in self._placeholders if s.startswith(part)), ""):
                        yield start, cut, self._placeholders[spelling]
                        break

    def _tails(self, text: str, start: int) -> Iterator[Span]:
        for end in range(min(start + _ABRIDGED_TAIL, len(text)), start + _HEAD - 1, -1):
            if text[end - _HEAD : end] in self._ends:
                part = text[start:end]
                if spelling := next((s for s in self._placeholders if s.endswith(part)), ""):
                    yield start, end, self._placeholders[spelling]
                    break


def _is_whole_word(text: str, start: int, end: int) -> bool:
    return not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())


def _spellings(secret: str) -> set[str]:
    data = secret.encode(errors="surrogatepass")
    found = {secret}
    if _ESCAPABLE.search(secret):
        # As text, as bytes, and as the surrogate pairs that JSON writes for an emoji.
        found |= {data.decode("latin-1"), layers(json.dumps(secret)[1:-1])[:2][-1]}
        found |= {form.replace(" ", "+") for form in found}
        # A secret may itself look escaped, and is then unescaped along with the text around it.
        found = {layer for form in found for layer in layers(form)}
    if len(secret) >= _WHOLE_WORD:
        found.add(base64.b64encode(data).decode().rstrip("="))
    return found


MAX_LAYERS = 8

_ESCAPE = re.compile(
    r"""\\(?P<letter>[\\"'/bfnrt])"""
    r"|(?P<code>(?:%|\\x)[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U000[0-9A-Fa-f]{5})"
    r"|&(?:amp|apos|gt|lt|quot|#[0-9]{1,7}|#x[0-9A-Fa-f]{1,6});"
)
_UNFINISHED = re.compile(r"(?:\\(?:[uUx][0-9A-Fa-f]*)?|%[0-9A-Fa-f]?|&#?[0-9a-z]*)+\Z")
_LONGEST_UNFINISHED = 24
_LETTERS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))


def layers(text: str) -> list[str]:
    """`text`, and what is left after each round of unescaping. An escaped byte reads as Latin-1."""
    found = [text]
    while len(found) <= MAX_LAYERS and ("\\" in text or "%" in text or "&" in text):
        text, count = _ESCAPE.subn(_character, text)
        if not count:
            break
        found.append(text)
    return found


def _origins(text: str) -> list[int]:
    """For each place in the next layer, the same place in `text`."""
    places: list[int] = []
    done = 0
    for match in _ESCAPE.finditer(text):
        places += range(done, match.start() + 1)
        done = match.end()
    return [*places, *range(done, len(text) + 1)]


def _before_unfinished(text: str, end: int) -> int:
    """Where `text[:end]` ends without the escape that a cut left half written."""
    match = _UNFINISHED.search(text, max(0, end - _LONGEST_UNFINISHED), end)
    return match.start() if match else end


def _character(escape: re.Match[str]) -> str:
    if letter := escape["letter"]:
        return _LETTERS.get(letter, letter)
    if code := escape["code"]:
        return chr(int(code.lstrip("%\\xuU"), 16))
    return html.unescape(escape[0]) or "\ufffd"

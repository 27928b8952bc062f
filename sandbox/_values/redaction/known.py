"""Finding the secrets that are already known inside longer text, however they were escaped."""

import base64
import html
import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

from sandbox._values.calls import CUT_MARKER

_HEAD = 4
_FEW = 200  # up to here one search per spelling beats one pass in Python
_WHOLE_WORD = 8  # a shorter secret inside a longer word is taken for chance


class Known:
    """Maps every spelling of every secret to its placeholder."""

    def __init__(self) -> None:
        self.placeholders: dict[str, str] = {}
        self._lengths: dict[str, set[int]] = {}  # by a spelling's first characters

    def add(self, secret: str, placeholder: str) -> None:
        for spelling in _spellings(secret):
            self.placeholders.setdefault(spelling, placeholder)
            self._lengths.setdefault(spelling[:_HEAD], set()).add(len(spelling))

    def find(self, text: str) -> Iterator[tuple[int, int, str]]:
        """The start, end and placeholder of each secret in `text`."""
        for start, spelling in self._occurrences(text):
            end = start + len(spelling)
            if len(spelling) >= _WHOLE_WORD or _is_whole_word(text, start, end):
                yield start, end, self.placeholders[spelling]
        if self.placeholders and CUT_MARKER in text:
            yield from self._fragments(text)

    def _occurrences(self, text: str) -> Iterator[tuple[int, str]]:
        if len(self.placeholders) <= _FEW:
            for spelling in self.placeholders:
                start = text.find(spelling)
                while start >= 0:
                    yield start, spelling
                    start = text.find(spelling, start + len(spelling))
            return
        for start in range(len(text)):
            for size in range(1, _HEAD + 1):
                for length in self._lengths.get(text[start : start + size], ()):
                    if (spelling := text[start : start + length]) in self.placeholders:
                        yield start, spelling

    def _fragments(self, text: str) -> Iterator[tuple[int, int, str]]:
        """The start of a secret whose end a truncation cut off."""
        for marker in re.finditer(re.escape(CUT_MARKER), text):
            end = marker.start()
            for spelling, placeholder in self.placeholders.items():
                start = text.find(spelling[:_HEAD], max(0, end - len(spelling)), end)
                while start >= 0 and not spelling.startswith(text[start:end]):
                    start = text.find(spelling[:_HEAD], start + 1, end)
                if start >= 0:
                    yield start, end, placeholder


def _is_whole_word(text: str, start: int, end: int) -> bool:
    before = text[max(0, start - 3) : start]
    opens = not before[-1:].isalnum() or re.search(r"(%[0-9A-Fa-f]{2}|\\[nrt])$", before)
    return bool(opens) and not text[end : end + 1].isalnum()


def _spellings(secret: str) -> set[str]:
    data = secret.encode(errors="surrogatepass")
    in_url = {quote(data), quote(data, safe=""), quote_plus(data), quote(data, safe="!*'()")}
    in_json = {json.dumps(secret, ensure_ascii=only)[1:-1] for only in (True, False)}
    found = {
        secret,
        data.decode("latin-1"),  # as stored bytes read
        repr(secret)[1:-1],
        repr(data)[2:-1],
        html.escape(secret),
        *in_url,
        *(re.sub("%[0-9A-F]{2}", lambda code: code[0].lower(), text) for text in in_url),
        *(quote(text, safe="") for text in in_url),
        *in_json,
        *(text.replace("/", "\\/") for text in in_json),
        *(json.dumps(text)[1:-1] for text in in_json),
    }
    if len(secret) >= _WHOLE_WORD:
        found.add(base64.b64encode(data).decode().rstrip("="))
    return found

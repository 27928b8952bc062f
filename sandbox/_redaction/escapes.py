"""Undoing the escapes of URLs, JSON, HTML and `repr`, one layer at a time."""

import html
import re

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


def origins(text: str) -> list[int]:
    """For each place in the next layer, the same place in `text`."""
    places: list[int] = []
    done = 0
    for match in _ESCAPE.finditer(text):
        places += range(done, match.start() + 1)
        done = match.end()
    return [*places, *range(done, len(text) + 1)]


def before_unfinished(text: str, end: int) -> int:
    """Where `text[:end]` ends without the escape that a cut left half written."""
    match = _UNFINISHED.search(text, max(0, end - _LONGEST_UNFINISHED), end)
    return match.start() if match else end


def _character(escape: re.Match[str]) -> str:
    if letter := escape["letter"]:
        return _LETTERS.get(letter, letter)
    if code := escape["code"]:
        return chr(int(code.lstrip("%\\xuU"), 16))
    return html.unescape(escape[0]) or "\ufffd"

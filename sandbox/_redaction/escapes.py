"""Reading text through its escapes and its base64."""

import base64
import html
import re
from collections.abc import Callable, Iterable, Iterator

from sandbox._redaction.looks import ENCODED, glance

Span = tuple[int, int, str]  # a start, an end, and what takes that place

_MAX_LAYERS = 8
_ESCAPE = re.compile(
    r"""\\(?P<letter>[\\"'/bfnrt])"""
    r"|(?P<code>(?:%|\\x)[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U000[0-9A-Fa-f]{5})"
    r"|&(?:amp|apos|gt|lt|quot|#[0-9]{1,7}|#x[0-9A-Fa-f]{1,6});"
)
_CONTROLS = str.maketrans("bfnrt", "\b\f\n\r\t")
_LETTER = "[A-Za-z0-9+/_-]"
_BASE64 = re.compile(
    rf"(?:(?<!{_LETTER})(?<!\\)|(?<=\\[nrt]))(?={_LETTER}{{12}})"
    rf"(?:(?:{_LETTER}{{4}}){{15,19}}\r?\n(?={_LETTER}))*+{_LETTER}++={{0,2}}"
)


def replaced(text: str, spans: Iterable[Span]) -> str:
    pieces, done = [], 0
    for start, end, new in spans:
        pieces += [text[done:start], new]
        done = end
    return "".join([*pieces, text[done:]])


def layers(text: str) -> list[str]:
    """`text`, and what is left after each round of unescaping. An escaped byte reads as Latin-1."""
    found = [text]
    while len(found) <= _MAX_LAYERS and _ESCAPE.search(found[-1]):
        found.append(_ESCAPE.sub(_character, found[-1]))
    return found


def origins(text: str) -> list[int]:
    """For each place in the next layer, the same place in `text`."""
    inside = {at for found in _ESCAPE.finditer(text) for at in range(*found.span())[1:]}
    return [at for at in range(len(text) + 1) if at not in inside]


def _character(escape: re.Match[str]) -> str:
    if code := escape["code"]:
        return chr(int(code.lstrip("%\\xuU"), 16))
    return (escape["letter"] or "").translate(_CONTROLS) or html.unescape(escape[0]) or "\ufffd"


def opened(text: str) -> str:
    """With each text in base64 decoded where it stands."""
    return replaced(text, ((start, end, opened(plain)) for start, end, plain in _decoded(text)))


def recoded(text: str, change: Callable[[str], str]) -> Iterator[Span]:
    """Where `change` alters a text in base64, and the base64 of what it gives."""
    for start, end, plain in _decoded(text):
        if (changed := change(plain)) != plain:
            for_urls = b"-_" if re.search("[-_]", text[start:end]) else None
            yield start, end, base64.b64encode(changed.encode(), for_urls).decode()


def _decoded(text: str) -> Iterator[Span]:
    for run in _BASE64.finditer(text) if glance(ENCODED)(text.encode(errors="replace")) else ():
        try:
            plain = base64.urlsafe_b64decode(f"{run[0]}==").decode()
        except ValueError:
            continue
        if not re.search("[\0-\x08\x0e-\x1f]", plain):
            yield *run.span(), plain

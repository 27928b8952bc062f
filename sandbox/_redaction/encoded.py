"""Text inside base64, which is redacted decoded and put back, so that a replay can decode it."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator

from sandbox._redaction.glance import may_encode

_LETTER = "[A-Za-z0-9+/_-]"
_RUN = re.compile(
    rf"(?:(?<!{_LETTER})(?<!\\)|(?<=\\[nrt]))(?={_LETTER}{{12}})"
    rf"(?:(?:{_LETTER}{{4}}){{15,19}}\r?\n(?={_LETTER}))*+{_LETTER}++={{0,2}}"
)
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f]")


def changes(text: str, change: Callable[[str], str]) -> Iterator[tuple[int, int, str]]:
    """Where `change` alters a text in base64, and the base64 of what it gives."""
    for run, plain in _texts(text):
        if (changed := change(plain)) != plain:
            url_safe = "-" in run[0] or "_" in run[0]
            letters = base64.b64encode(changed.encode(), b"-_" if url_safe else None)
            yield *run.span(), letters.decode()


def opened(text: str) -> str:
    """With each text in base64 decoded where it stands."""
    return replaced(text, ((*run.span(), opened(plain)) for run, plain in _texts(text)))


def replaced(text: str, spans: Iterable[tuple[int, int, str]]) -> str:
    pieces, done = [], 0
    for start, end, new in spans:
        pieces += [text[done:start], new]
        done = end
    return "".join([*pieces, text[done:]])


def _texts(text: str) -> Iterator[tuple[re.Match[str], str]]:
    for run in _RUN.finditer(text) if may_encode(text.encode(errors="replace")) else ():
        try:
            plain = base64.urlsafe_b64decode(f"{run[0]}==").decode()
        except ValueError:
            continue
        if not _NOT_TEXT.search(plain):
            yield run, plain

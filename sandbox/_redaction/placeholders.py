"""What stands in for a secret. No escaping, for a URL, JSON or HTML, changes these characters."""

import hashlib
import re

from sandbox._redaction.credentials import basic_logins

PLACEHOLDER = re.compile(r"~(?:redacted\.[\w-]+(?:\.[0-9a-f]+)?|pseudonym\.[0-9a-f]+)~", re.ASCII)
_SUFFIXED = re.compile(rb"~redacted\.[\w-]+(?:\.[0-9a-f]+)?~")
_TILDE, _B = b"~B"  # as ints, which are the quickest to search for


def shared(name: str) -> str:
    """Stands for any value under `name`, so a dummy matches the real thing."""
    return f"~redacted.{_label(name)}~"


def own(name: str, origin: bytes) -> str:
    """Stands for one secret that a tool gave out. It depends on where, not on the value."""
    return f"~redacted.{_label(name)}.{hashlib.sha256(origin).hexdigest()[:12]}~"


def pseudonym(value: str) -> str:
    """Stands for one value under any name, so an agent may move it from one field to another."""
    digest = hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()
    return f"~pseudonym.{digest[:16]}~"


def is_own(placeholder: str) -> bool:
    return placeholder.count(".") == 2


def is_distinct(placeholder: str) -> bool:
    """Whether it stands for one value only."""
    return is_own(placeholder) or placeholder.startswith("~pseudonym")


def spans(text: str) -> list[tuple[int, int, str]]:
    return [(*match.span(), match[0]) for match in PLACEHOLDER.finditer(text)]


def find_placeholder(raw: bytes) -> str | None:
    """The first placeholder in some JSON, even one that was encoded into a Basic header."""
    if _TILDE not in raw and (_B not in raw or b"Basic " not in raw):
        return None
    text = raw.decode()
    match = PLACEHOLDER.search(" ".join([text, *(login for _, login in basic_logins(text))]))
    return match and match[0]


def without_suffixes(raw: bytes) -> bytes:
    """Make two replies comparable although each gave out a secret of its own."""
    return _SUFFIXED.sub(b"~redacted~", raw)


def _label(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name) or "_"

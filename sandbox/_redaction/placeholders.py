"""What stands in for a secret. No escaping, for a URL, JSON or HTML, changes these characters."""

import base64
import hashlib
import hmac
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache

from sandbox._errors import SandboxError
from sandbox._redaction.escapes import Span, opened
from sandbox._redaction.names import is_lasting, is_random

_KEY = "TOOL_SANDBOX_KEY"
_SET_IT = f"Set {_KEY} to a long random secret, here and in CI"
NO_KEY = (
    f"A Pseudonym can't be recorded without a key, as anyone could undo it by guessing. {_SET_IT}."
)

_REDACTED = r"~redacted\.[\w-]+(?:(?:\.key|\.[0-9a-f]+)?\.[0-9a-f]+)?~"
PLACEHOLDER = re.compile(rf"{_REDACTED}|~pseudonym\.(?:0\.)?[0-9a-f]+~", re.ASCII)
BEGUN = re.compile(r"~(?:redacted|pseudonym)\.")
# A secret that a tool gave out and the agent then passed. On replay it may pass either the
# placeholder that it was served or the value, if it knows that from elsewhere.
EITHER = re.compile(r"(~redacted\.[\w-]+\.\w+~)(~redacted\.[\w-]+\.\w+\.\w+~)", re.ASCII)
UNIT = re.compile(rf"{EITHER.pattern.replace('(', '(?:')}|{PLACEHOLDER.pattern}", re.ASCII)

# A value that could be guessed from a digest gets one that holds only in this process: salt "0".
_FLEETING_KEY = os.urandom(32)
_FLEETING = re.compile(r"~(?:redacted\.([\w-]+)|pseudonym)\.0\.[0-9a-f]+~")
_UNGUESSABLE = "1"  # the salt of a long random value, which needs no slow digest
# The claims that differ between two tokens of one person.
_ISSUANCE = frozenset(
    {"iat", "exp", "nbf", "jti", "auth_time", "nonce", "sid", "session_id", "session_state"}
    | {"at_hash", "c_hash", "origin_jti", "event_id", "aio", "rh", "uti"}
)


@lru_cache(maxsize=1024)
def shared(name: str) -> str:
    """Stands for any value under `name`, so a dummy matches the real thing."""
    return f"~redacted.{re.sub('[^A-Za-z0-9_-]', '_', name) or '_'}~"


def own(name: str, origin: bytes) -> str:
    """Stands for one secret that a tool gave out. It depends on where, not on the value."""
    return f"{shared(name)[:-1]}.{hashlib.sha256(origin).hexdigest()[:12]}~"


def unkeyed_pseudonym(value: str) -> str:
    """As format 1 made them."""
    return f"~pseudonym.{hashlib.sha256(_bytes(value)).hexdigest()[:16]}~"


class Digests:
    """Makes the placeholders that follow from a value, and prefers those that a cassette holds."""

    def __init__(self) -> None:
        self.key = os.environ.get(_KEY)
        self.salt: str | None = None  # without one, nothing is matched and no digest is needed
        self.recorded: list[Callable[[], Iterable[bytes]]] = []  # read when first needed
        self._pseudonyms: set[str] = set()
        self._secrets: dict[str, dict[str, str]] = {}  # by salt and digest
        self._passed_back: dict[str, str] = {}  # by a secret's own placeholder

    def secret(self, name: str, value: str) -> str:
        """Stands for one value that the agent passed."""
        is_weak = len(value) < 8 or value.isdigit()
        return self.recorded_secret(value) or self._made(name, value, "0" if is_weak else None)

    def passed_back(self, own: str, value: object) -> str:
        """Stands in a call for a secret that a tool gave out. It is spelled one way in a run."""
        self._read()
        if own not in self._passed_back:
            name, digest = label_of(own), ""
            if type(value) is str and value and self.salt:
                # A session's token is worth little once the session is over, however short.
                salt = _UNGUESSABLE if len(value) >= 20 and is_random(value) else None
                lasts = is_lasting(name) and not salt
                digest = self.secret(name, value) if lasts else self._made(name, value, salt)
            self._passed_back[own] = own if _FLEETING.search(digest) else own + digest
        return self._passed_back[own]

    def recorded_secret(self, value: str) -> str | None:
        self._read()
        found = (held.get(self._digest(_identity(value), s)) for s, held in self._secrets.items())
        return next(filter(None, found), None)

    def tells_apart(self, name: str) -> bool:
        """Whether the cassette holds a value of this field by its digest."""
        labels = (label_of(each) for held in self._secrets.values() for each in held.values())
        return label_of(shared(name)) in labels

    def pseudonym(self, value: str) -> str:
        """Stands for one value under any name, so an agent may move it between fields."""
        if self.has_pseudonyms() and (old := unkeyed_pseudonym(value)) in self._pseudonyms:
            return old
        salt, mark = ("key", "") if self.key else ("0", "0.")
        return f"~pseudonym.{mark}{self._digest(value, salt)}~"

    def has_pseudonyms(self) -> bool:
        self._read()
        return bool(self._pseudonyms)

    def _made(self, name: str, value: str, salt: str | None) -> str:
        salts = (salt for salt in self._secrets if salt not in ("key", _UNGUESSABLE))
        salt = "key" if self.key else salt or next(salts, str(self.salt))
        return f"{shared(name)[:-1]}.{salt}.{self._digest(_identity(value), salt)}~"

    def _digest(self, value: str, salt: str) -> str:
        if salt == _UNGUESSABLE:
            return hashlib.sha256(_bytes(value)).hexdigest()[:16]
        if salt not in ("key", "0"):
            return _slow(value, salt).hex()[:16]
        key = _slow(self.key, _KEY) if self.key and salt == "key" else _FLEETING_KEY
        return hmac.digest(key, _bytes(value), "sha256").hex()[:16]

    def _read(self) -> None:
        while self.recorded:
            text = opened(b" ".join(self.recorded.pop()()).decode(errors="replace"))
            self._passed_back |= {found[1]: found[0] for found in EITHER.finditer(text)}
            for found in PLACEHOLDER.findall(text):
                if is_digest(found):
                    *_, salt, digest = found.strip("~").split(".")
                    self._secrets.setdefault(salt, {}).setdefault(digest, found)
                elif is_pseudonym(found):
                    self._pseudonyms.add(found)


@lru_cache(maxsize=1024)
def _slow(value: str, salt: str) -> bytes:
    return hashlib.scrypt(_bytes(value), salt=salt.encode(), n=2**14, r=8, p=1, dklen=32)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _identity(value: str) -> str:
    """A JSON Web Token counts by whom it is for, so a fresh one for the same person matches."""
    if value.startswith("eyJ") and value.count(".") == 2:
        with suppress(ValueError, AttributeError, RecursionError):
            claims = json.loads(base64.urlsafe_b64decode(value.split(".")[1] + "=="))
            if lasting := {name: claims[name] for name in claims.keys() - _ISSUANCE}:
                return json.dumps(lasting, sort_keys=True)
    return value


def refuse_guessable(raw: bytes) -> None:
    """Stop JSON from being recorded if a value in it could be guessed from a lasting digest."""
    refuse_unkeyed_pseudonyms(raw)
    if found := _FLEETING.search(text := opened(raw.decode())):
        name = found[1]
        if name == "credential":  # known by its look, so it is the field around it that has a name
            name = [name, *re.findall(r'"([^"!\\]+)":', text[: found.start()])][-1]
        raise SandboxError(
            f"The {name} is all digits or under 8 characters, so it could be guessed from its "
            f'digest. {_SET_IT}, or pass reveal=["{name}"] if it is only test data.'
        )


def refuse_unkeyed_pseudonyms(raw: bytes) -> None:
    if re.search(rb"~pseudonym\.0\.[0-9a-f]+~", raw):
        raise SandboxError(NO_KEY)


def is_pseudonym(placeholder: str) -> bool:
    return placeholder.startswith("~pseudonym")


def is_own(placeholder: str) -> bool:
    return placeholder.count(".") == 2 and not is_pseudonym(placeholder)


def is_digest(placeholder: str) -> bool:
    return placeholder.count(".") == 3


def is_distinct(placeholder: str) -> bool:
    """Whether it stands for one value only."""
    return placeholder.count(".") > 1 or is_pseudonym(placeholder)


def label_of(placeholder: str) -> str:
    return placeholder.strip("~").split(".")[1]


def spans(text: str) -> list[Span]:
    return [(*match.span(), match[0]) for match in PLACEHOLDER.finditer(text)]


def behind(recorded: str, text: str) -> list[tuple[str, str, str]]:
    """If `text` reads as `recorded`: each placeholder, the text in its place, and that before."""
    if PLACEHOLDER.findall(plain := opened(recorded)) != PLACEHOLDER.findall(recorded):
        recorded, text = plain, opened(text)
    first, *literals = UNIT.split(recorded)
    if not (literals and text.startswith(first) and text.endswith(literals[-1])):
        return []
    parts, start = [], len(first)
    for left, literal in zip(range(len(literals), 0, -1), literals, strict=True):
        if (end := text.find(literal, start + 1) if left > 1 else len(text) - len(literal)) < start:
            return []
        parts.append(text[start:end])
        start = end + len(literal)
    return [*zip(UNIT.findall(recorded), parts, [first, *literals], strict=False)]


def all_in(raw: bytes) -> list[str]:
    """The placeholders in some JSON, even those that were encoded, as into a Basic header."""
    return PLACEHOLDER.findall(opened(raw.decode()))


def find_placeholder(raw: bytes) -> str | None:
    return next(iter(all_in(raw)), None)


def needs_its_value(after: bytes, before: bytes = b"") -> bool:
    """Whether a second redaction brought in a placeholder that replay can't tell from the text."""
    added = {*all_in(EITHER.sub("", after.decode()).encode())} - {*all_in(before)}
    return not all(map(is_digest, added))


def without_suffixes(raw: bytes) -> bytes:
    """Make two replies comparable although each gave out a secret of its own."""
    return re.sub(_REDACTED.encode(), b"~redacted~", raw)

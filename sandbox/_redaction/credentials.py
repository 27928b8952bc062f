"""The credentials that their look gives away, and the quick look for these and for named ones."""

import base64
import re
import string
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby

# A key starts a word, or follows an escape such as \n or %20.
_START = r"(?:(?<![\w-])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_SLUG = r"(?:[a-z]{0,22}\d{0,4}-){2,32}[a-z]{0,22}\d{0,4}(?![\w-])"
_KEYS = (
    rf"sk-(?=[\w-]{{0,200}}?[A-Za-z0-9]{{16}})(?!{_SLUG})[\w-]{{20,}}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    r"gh[pousr]_[A-Za-z0-9]{30,}",
    r"github_pat_\w{30,}",
    r"glpat-[\w-]{20,}",
    r"hf_[A-Za-z0-9]{30,}",
    r"xox[abeprs]-\d+-[A-Za-z0-9-]{8,}",
    r"(?:AKIA[A-Z0-9]{16}|ASIA(?=[A-Z]{0,15}[2-7])[A-Z2-7]{16})(?!\w)",
    r"AIza[\w-]{35,}",
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",
)
_TOKEN = r"[\w.~+/%-]"
# What error messages and manuals write in a token's place.
_NO_TOKEN = r"(?:(?i:token|header|scheme|auth[a-z]{0,11})|YOUR_[A-Z_]{1,32})(?![\w~+/%=-]|\.\w)"
_TEMPLATE = r"(?:\$?\{[^@]{0,256}\}|\$[A-Z_]{1,256}|%s|\*{1,256})@"  # where a password would go
_PATTERNS = (
    rf"{_START}(?P<secret>{'|'.join(_KEYS)})",
    # Prose has bearers too, so a token needs a digit, great length or its header's name.
    rf"(?:Bearer|{_START}bearer)(?: |%20|\+)"
    rf"(?P<secret>(?:(?={_TOKEN}{{0,32}}\d){_TOKEN}{{15,}}|{_TOKEN}{{31,}})[\w+/-]=*)",
    rf"(?i:authorization)\W{{1,6}}[Bb]earer (?!{_NO_TOKEN})(?P<secret>{_TOKEN}*[\w+/-]=*)",
    # Code and manuals quote the first line too, so a key's body must follow it.
    r"(?P<secret>-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?=(?:\s|\\{1,8}[nr]){0,64}(?:[A-Za-z0-9+/]{16}|Proc-Type:|Version:|Comment:))"
    r"(?:[\w\s+/=:,\\]|-(?!----))*(?:-----END [A-Z ]{0,40}-----)?)",
    # Not a host or port in text that goes on to an email address, and not an image's digest.
    r"://(?![\w.-]{1,256}\.[a-z]{2,24}\\[nrt])[^\s/:\"',|;<>()]{0,256}:(?!\d{1,5}[,;|')\]\\])"
    rf"(?!{_TEMPLATE})(?P<secret>[^\s/?#\"<>]{{1,256}})@(?!sha256:)",
)
BEARER_HEADER = re.compile(rf"(?P<scheme>[Bb]earer )(?P<secret>{_TOKEN}+=*)", re.ASCII)
_BASIC = re.compile(r"Basic ([A-Za-z0-9+/]{6,}={0,2})")

# Each pattern above, and a stored SecretStr, holds one of these signs. Every call is searched for
# them, so a sign is tried only where its rarest byte occurs, and looks behind from a literal.
_SIGNS = tuple(
    (ord(rarest), re.compile(sign).search)
    for rarest, sign in (
        ("-", rb"-(?<=[-abekprst]-)(?:(?<=sk-)|(?<=glpat-)|(?<=xox.-)|BEGIN)"),
        ("_", rb"_(?:(?<=gh[pousr]_)|(?<=hf_)|(?<=k_)(?:live|test)_|pat_)"),
        ("I", rb"I(?:(?<=A[KS]I)A|za)"),
        ("J", rb"J(?<=eyJ)"),
        ("B", rb"Basic "),
        ("@", rb'/(?<=:/)/[^/"@ ]*+@'),
        ("r", rb"earer"),
        ("!", rb"!pydantic\.secret"),
    )
)


def may_hold_credential(raw: bytes) -> bool:
    """A quick look, so that the patterns run on almost nothing."""
    for byte, search in _SIGNS:  # noqa: SIM110 (a generator is slower)
        if byte in raw and search(raw):
            return True
    return False


def credentials(text: str) -> Iterator[tuple[int, int]]:
    """Where the credentials in `text` lie."""
    if may_hold_credential(text.encode(errors="ignore")):
        for pattern in _compiled():
            yield from (match.span("secret") for match in pattern.finditer(text))
        yield from (span for span, _ in basic_logins(text))


def basic_logins(text: str) -> Iterator[tuple[tuple[int, int], str]]:
    """Each Basic header's value, where it really decodes to `user:password`."""
    for match in _BASIC.finditer(text):
        with suppress(ValueError):
            # Some clients send a letter such as é in Latin-1, which leaves a few bytes unread.
            login = base64.b64decode(match[1]).decode(errors="replace")
            if ":" in login and login.isprintable() and login.count("\ufffd") <= len(login) // 10:
                yield match.span(1), login


@cache
def _compiled() -> list[re.Pattern[str]]:
    return [re.compile(pattern, re.ASCII) for pattern in _PATTERNS]


# Every credential's name ends in a stem, which an "s", digits and these suffixes may follow.
STEMS = (
    "password|passwd|passphrase|passcode|pass|pwd|secret|token|key|cookie|auth|authorization"
    "|credential|jwt|pin|otp|cvv|cvc|sig|signature"
)
SUFFIXES = "base|confirm|confirmation|digest|hash|pem|string|value"

# Every recorded byte passes here. With the noise deleted and the text reversed, one search tries
# the names only at each colon, several times faster than a search for each.
_FOLD = bytes.maketrans(
    f"{string.ascii_uppercase}=>".encode(), f"{string.ascii_lowercase}::".encode()
)
_NOISE = b"\"'\\ _-0123456789"
_PAIR = re.compile(rf'\[(?:\{{"!(?:enum|bytes)|"(?i:[\w-]{{0,64}}(?:{STEMS}))",)'.encode()).search
_PROSE = re.compile(rb"word is ").search
_FLAG = re.compile(rb"--(?<= --)").search


def _branching(words: Iterable[str]) -> str:
    """A pattern for the words that tries each letter once: three times faster than `a|b|c`."""
    groups = [(first, [*rest]) for first, rest in groupby(sorted(words), key=lambda w: w[:1])]
    if not groups[0][0]:
        return ""
    return f"(?:{'|'.join(first + _branching(w[1:] for w in rest) for first, rest in groups)})"


_ENDINGS = f"{STEMS}|{STEMS.replace('|', 's|')}s|{SUFFIXES}"[::-1].split("|")
_MAY_END = re.compile(f":{_branching(_ENDINGS)}".encode()).search
_NAME = f":(?:{SUFFIXES[::-1]})?s?(?:{STEMS[::-1]})".encode()
_BESIDE_VALUE = rb"drowssap|terces|nekot|yek|eikooc|noitazirohtua"


def may_name_credential(raw: bytes) -> bool:
    """A quick look at JSON or text, so that the walk and the patterns run on almost nothing."""
    backwards = raw.translate(_FOLD, _NOISE)[::-1]
    if _MAY_END(backwards) and (
        re.search(_NAME, backwards)
        # As in {"name": "TOKEN", "value": ...}.
        or (b":eulav" in backwards and re.search(_BESIDE_VALUE, backwards))
    ):
        return True
    return bool(_PAIR(raw) or _PROSE(raw) or _FLAG(raw))

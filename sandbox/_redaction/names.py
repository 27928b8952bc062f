"""The credentials that a name gives away: a field's, or one that stands before a value in text."""

import json
import re
import string
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from urllib.parse import unquote_plus

from sandbox._redaction.credentials import STEMS, SUFFIXES, credentials, may_name_credential

Test = Callable[[str], bool]

_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_SCHEME = r"(?i:bearer|basic|token|bot|api-?key) "
# What masks, templates, schemas and error messages put in a credential's place.
_NO_VALUE = (
    r"(?i:none|null|true|false|yes|no|n/a|str|string|text|varchar.*|required|optional|hidden)"
    r"|[\s*•#.xX-]*|\$?\{+[\w. :-]*\}+|\$[A-Z_]+|%s|<[\w -]*>|\[[A-Za-z ]+\]|YOUR_[A-Z_]+|\*{3}.*"
    r"|(?=.* ).*\b(?i:required|must|invalid|incorrect|missing|too (?:short|long|common))\b.*"
)
_COOKIE = r"(?:^|[;,]\s*)(?!(?i:path|domain|expires|max-age|samesite)=)[\w.-]+=\"?([^\s;,\"]+)"


def _is_random(value: str) -> bool:
    """Whether it looks like a key. A slug, a path, a UUID and a page's JSON in base64 do not."""
    if not re.fullmatch(r"[\w.~+/=:-]{16,}", value, re.ASCII):
        return False
    if re.search(rf"{_UUID}|\.[a-z]{{2,5}}$|://|^eyJ[^r][^.]*$", value):
        return False
    if re.search(r"[a-z](?=[A-Z])", value) and not re.search(r"\d", value):
        return len(re.findall(r"[A-Z]{2}", value)) > 2  # more than camelCase has
    turns = re.findall(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])|[a-z](?=[A-Z])", value)
    runs = re.findall(r"[A-Za-z0-9]{16,}", value)
    return len(turns) >= 5 or any(not (run.isalpha() or run.isdigit()) for run in runs)


def is_opaque(value: str) -> bool:
    """Whether it is too long or too odd to be a word."""
    return len(value) >= 8 and " " not in value and not (value.isalpha() and len(value) < 16)


def _is_mask(value: str) -> bool:
    return len(value) < 200 and re.fullmatch(_NO_VALUE, value) is not None


def _is_cookie(value: str) -> bool:
    return is_opaque(value) or (len(value) >= 6 and value.isalnum() and not value.isalpha())


# By a name's words, in lower case. The first that fits says which values count.
_TESTS: tuple[tuple[str, Test | None], ...] = (
    (r"pass ?(?:word|wd|phrase|code)s?|secret", lambda value: value not in ("0", "1", "-1")),
    (r"\b(?:old ?)?pwd", lambda value: not re.match(r"/|~|\w:\\", value)),
    (r"\b(?:db|smtp|mail|ftp|admin|user|root) ?(?:pass|pwd)", bool),
    (
        r"(?:page|paging|pagination|cursor|next|prev|previous|continuation|sync|resume|request"
        r"|idempotency|idempotence) ?(?:token|key)s?|client ?token"
        r"|\b(?:pub|public|publishable|primary|foreign|sort|partition|row|cache|object) ?keys?",
        None,
    ),
    (r"(?:api|secret|private|access|signing|encryption|subscription|auth) ?keys?", bool),
    (r"(?:access|refresh|\bid|auth|authorization|api|bearer|session|security) ?tokens?", bool),
    (r"\b(?:pin|otp|cvv|cvc)", lambda value: value.isdigit() and len(value) >= 3),
    (r"cookies?", _is_cookie),
    (r". ?token|\b(?:auth|authorization|credential|jwt|secrets)|^pass", is_opaque),
    (r"tokens?|\bkeys?|credentials|\bsig|(?:amz|goog) signature", _is_random),
)


@lru_cache(maxsize=4096)
def test_for(name: str) -> Test | None:
    """What a field of this name must hold to be a credential. `None` if it never is one."""
    words = " ".join(re.findall(_WORD, name[-80:])).lower()
    words = re.sub(rf"(?<=.)(?: ?(?:{SUFFIXES}))+$", "", words)
    return next((test for ending, test in _TESTS if re.search(f"(?:{ending})$", words)), None)


@lru_cache(maxsize=1024)
def gives_token(tool: str) -> bool:
    """Whether a tool's name says that text which it returns on its own may be a credential."""
    return bool(test_for(tool) or re.search(r"(?i)(?:log|sign)[_-]?[io]n|authenticate", tool))


def is_lasting(name: str) -> bool:
    """Whether a field holds what an agent may have been told, as opposed to a session's token."""
    return re.search(r"(?i)pass|pwd|secret|key", name) is not None


def secrets_in(name: str, value: str) -> list[tuple[int, int]]:
    """Where the credentials lie in the value of a field."""
    test = test_for(name)
    if test is None:
        return []
    if test is _is_cookie and (cookies := list(re.finditer(_COOKIE, value.rstrip("=")))):
        return [found.span(1) for found in cookies if test(found[1])]
    scheme = re.match(_SCHEME, value)
    start = scheme.end() if scheme and test is not _is_random else 0
    if _is_mask(value[start:]) or value.lower() == name.lower():
        return []
    return [(start, len(value))] if test(value[start:]) else []


def is_setting(name: str, value: str) -> bool:
    """Whether an environment variable is a credential. There a UUID is one, and a path is not."""
    is_uuid = test_for(name) is not None and re.fullmatch(_UUID, value) is not None
    return is_uuid or (value[:1] != "/" and secrets_in(name, value) == [(0, len(value))])


def is_credential(name: str, value: object) -> bool:
    """Whether a value is or holds a credential, going by its field's name or its own look."""
    if type(value) not in (str, bytes, int):
        return False
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return bool(secrets_in(name, text) or any(credentials(text)) or any(named_in(text)))


# A value ends at the next setting, or calls that differ only there would share a key.
NEXT_SETTING = r"[\w-][\w -]{0,64}=[^=]"
_LONG = 1_000
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_CODE = r"(?:[A-Za-z_]+|[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+)(?:[(\[].*)?|[(\[{`].*"
_ATTRIBUTE = r"(?:self|os|args|request|settings|config|process|env)\.|[\w.]*[(\[]$"


@cache
def _patterns() -> list[re.Pattern[str]]:
    """A name's end; and what follows it in a URL, in a cookie's header and anywhere else."""
    value = (
        # A quote with a separator after it closes a string, as in "?key=", and opens none.
        r"""["']?\s?(?::|=>?)\s*b?(?=["'][^\s,:)}\]])"""
        r"""(?:"(?P<json>(?:[^"\\\n]+|\\.)++)|'(?P<quoted>(?:[^'\\\n]+|\\.)++))"""
        r"""|["']\s?:\s*(?P<number>\d+)(?![\w.])"""
        r"|>(?P<element>[^<>\n]{1,1024})</"
        rf"""|=(?P<bare>[^\s"'=][^\s"']*?)(?=[\s"']|\Z|\\+[nr"]|[&;,]{NEXT_SETTING})"""
        rf"""|(?:: +| += +| is | )(?P<loose>(?:{_SCHEME})?[^\s"'<>\\]{{6,1024}}+)"""
    )
    patterns = (
        rf"""(?i)(?:{STEMS})s?(?:[_-]?(?:{SUFFIXES}))?\d*(?=["']?[\s:=>])""",
        rf"""=(?P<query>[^&#;\s"'<>\\]++)|{value}""",
        rf"""[:=] ?(?P<cookies>[\w.-]+=[^\r\n"'\\]++)|{value}""",
        value,
    )
    return [*map(re.compile, patterns)]


def named_in(text: str) -> Iterator[tuple[int, int, str, str, bool]]:
    """Each credential that text names: start, end, name, value, and whether it is a JSON number."""
    if not may_name_credential(text.encode(errors="ignore")):
        return
    ends, in_url, in_cookie, elsewhere = _patterns()
    done = 0
    for end in (found.end() for found in ends.finditer(text)):
        head = text[max(0, end - 80) : end]
        before = head.rstrip(_NAME_CHARACTERS)
        name = head[len(before) :]
        if end < done or not (test := test_for(name)):
            continue
        pattern = in_url if before.endswith(("?", "&", ";", "#")) else elsewhere
        found = (in_cookie if test is _is_cookie else pattern).match(text, end)
        if not found or not (form := found.lastgroup):
            continue
        start, written = found.start(form), found[form]
        if len(written) > _LONG and form not in ("json", "quoted"):
            done = found.end()  # or each name inside it would cost its length again
        if form in ("bare", "loose"):
            written = _unquoted(name, text[end:start], written)
        value = unescape(written, form)
        for left, right in secrets_in(name, value):
            span = (left, right) if value == written else (0, len(written))
            done = start + span[1]
            secret = value[left:right] if value == written else value
            yield start + span[0], done, name.lstrip("-."), secret, form == "number"


def _unquoted(name: str, separator: str, written: str) -> str:
    """The value among words without quotes, or "" for what reads as code or prose."""
    value = written.rstrip(".,;:)")
    if re.match(_ATTRIBUTE, value):
        return ""
    if separator == "=" and not written.endswith((",", ";", ")")):
        return "" if not name.isupper() and re.fullmatch(r"[\w.]*[(\[{].*", value) else value
    if separator == " " and not name.startswith("--"):
        return ""
    if separator == " is " and not (name.lower() == "password" and re.search(r"\d", value)):
        return ""
    return "" if len(value) < 6 or re.fullmatch(_CODE, value) else value


def unescape(value: str, form: str) -> str:
    if form == "query":
        return unquote_plus(value)
    if form == "quoted":
        value = value.replace("\\'", "'").replace('"', '\\"')
    if form in ("json", "quoted") and "\\" in value:
        with suppress(ValueError):
            return str(json.loads(f'"{value}"'))
    return value

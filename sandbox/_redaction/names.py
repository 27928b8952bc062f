"""Which names say "credential", and which values under them are one."""

import re
from collections.abc import Callable
from functools import lru_cache

Test = Callable[[str], bool]

# Every credential's name ends in a stem, which an "s", these suffixes and digits may follow.
STEMS = (
    "password|pass_word|passwd|passphrase|passcode|pass|pwd|pw|secret|token|key|cookie|auth|authorization"
    "|credential|jwt|pin|otp|cvv|cvc|sig|signature"
)
SUFFIXES = (
    "base|confirmation|confirm|digest|hash|pem|string|value|plaintext|plain|raw|encrypted"
    "|new|old|production|prod|staging|dev"
)
_WIDGETS = "field|input|textbox|box"  # as a selector calls a form's field
_PLAINLY = "password|passwd|api[_ -]?key"  # which may also say whose it is, as in API_KEY_STRIPE
# These may too, but mostly describe, as token_count does. So only a random value counts.
_LOOSELY = "token|secret"
_PAGE_OR_COIN = (
    r"page|next|cursor|address|mint|account|program|contract|pool|\b(?:in|out|to|from)\b"
)
WHOSE = f"(?:{_LOOSELY})[a-z_-]{{3,24}}"
# Rarer words for a credential, and other languages' for a password.
_OTHERS = (
    "secure_?string|psk|_pat|(?:recovery|backup)_?code|(?:seed|recovery|secret)_?phrase|mnemonic"
    "|jsessionid|phpsessid|(?-i:sessionid)|passwort|kennwort|wachtwoord|senha"
    "|contrase[nñ]a|mot_?de_?passe|пароль|密码|密碼|パスワード|비밀번호"
)
_ENDING = f"(?:{STEMS})s?(?:[_ -]?(?:{SUFFIXES}|{_WIDGETS}))*[_-]?[0-9]*"
NAME_END = f"(?:{_ENDING}|(?:{_OTHERS})s?|(?:{_PLAINLY})[a-z_-]{{2,24}})"
# The names of what only describes a credential, or tells where it is.
DESCRIBES = re.compile(
    r"(?i).*(?:ref|frame|page|tab|session|id|arn|url|uri|link|type|name|state|status|error|code|date"
    r"|time|version|policy|rule|hint|prefix|file|path|env|host|user|owner|region|scope"
    r"|[ _](?:by|at|on)|(?-i:By|At|On))s?"
)
SCHEME = r"(?i:bearer|basic|token|bot|api-?key) "

_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_NO_KEY = re.compile(rf"{UUID}|\.[a-z]{{2,5}}$|://|^eyJ[^r][^.]*$|^0x[0-9a-fA-F]{{40}}$")
# Of several words, only those that can't be a title, as "The Secret" is.
_LABEL = (
    r"(?i)[\w.$-]+(?::[\w.-]+)*|(?:\w+ ){0,2}(?:password|(?:api|access|client|secret|auth) \w+)"
)
_NO_ANSWER = (
    r"(?i)ok|done|set|unset|success\w*|[a-z]+ed|(?:in)?(?:valid|correct|visible)|unknown|missing"
    r"|(?:.*[ _])?(?:not|no|error|denied)(?:[ _:].*)?|\S+\.[a-z]{2,4}|[\[{].*|(?s:.*\n.*)"
)
MAY_BE_RANDOM = r"[A-Za-z0-9]{16}|(?:(?:[A-Za-z][0-9A-Z]|[0-9][A-Za-z]).*){3}"
_JARGON = r"(?i)(?:sha|md|base|utf|pbkdf|argon|oauth|aes|rsa|[hr]s|x|v)-?\d.*|[\d.-]+[a-z-]*"
_JARGON += r"|\d{4}-\d\d-\d\dT[\d:.+-]+Z?"
_WALLET = r"[a-z]{3,8}(?: [a-z]{3,8}){11}(?:(?: [a-z]{3,8}){3}){0,4}"  # BIP 39's 12 to 24 words
_TURN = re.compile(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])|[a-z](?=[A-Z])")
_COOKIE = r"(?:^|[;,]\s*)(?!(?i:path|domain|expires|max-age|samesite)=)[\w.-]+=\"?([^\s;,\"]+)"
# What masks, templates, schemas and error messages put in a credential's place.
_MASK = (
    r"(?i:none|null|true|false|yes|no|n/a|str|string|text|varchar.*|required|optional|hidden)"
    r"|[\s*•#.xX-]*|\$?\{+[\w. :-]*\}+|\$[A-Z_]+|%s|<[\w -]*>|\[[A-Za-z ]+\]|YOUR_[A-Z_]+|\*{3}.*"
    r"|(?=.* ).*\b(?i:required|must|invalid|incorrect|missing|too (?:short|long|common))\b.*"
)
_STAND_IN = (
    rf"{_MASK}|"
    # A sample, or a type.
    r"(?i:(?:change|replace)[ _-]?(?:me|it|this)\w*|your[ _-][a-z _-]+|[a-z_-]+[_-]here|todo|tbd"
    r"|placeholder|example|redacted|undefined|bytea|bytes|blob|integer|boolean|object"
    r"|n?char(?:acter)?(?: varying)?(?:\(\d+\))?|scram-sha-\d+)|<[^<>]*>|_[a-z_]+"
    # A variable, or the command that gives it.
    rf"|(?:\$[\w.:]*|[A-Z][A-Z\d_]*_)(?i:{NAME_END}(?:_v\d)?)|\$[A-Z_][A-Z\d_]*"
    r"|\$\d|:[a-z_]+|\?|%\w+%"
    r"|%\(\w+\)s|\$\(.*|`.*`|\$?\{\{.*|\$\{[^}]*\}?|\{[\w.]+(?:[(\[!].*)?\}?"
    # The place where it is kept.
    r"|[a-z][a-z\d+.-]*://.*|arn:aws.*|(?:~|\.{0,2})(?:/[a-z\d._-]+){2,}|\.\.?/\S+"
)


def is_random(value: str) -> bool:
    """Whether it looks like a key. A slug, a path, a UUID and a page's JSON in base64 do not."""
    if not re.fullmatch(r"(?a)[\w.~+/=:-]{16,}", value) or _NO_KEY.search(value):
        return False
    if re.search(r"[a-z](?=[A-Z])", value) and not re.search(r"\d", value):
        return len(re.findall(r"[A-Z]{2}", value)) > 2  # more than camelCase has
    runs = re.findall(r"[A-Za-z0-9]{16,}", value)
    return len(_TURN.findall(value)) >= 5 or any(not (r.isalpha() or r.isdigit()) for r in runs)


def is_opaque(value: str) -> bool:
    """Whether it is too long or too odd to be a word."""
    return len(value) >= 8 and " " not in value and not (value.isalpha() and len(value) < 16)


def is_odd(value: str) -> bool:
    """Whether it mixes letters and digits as a secret does, and no word of a sentence."""
    mixed = re.search(r"\d", value) and re.search("[A-Za-z]", value) and " " not in value
    return bool(len(value) >= 6 and mixed and not re.fullmatch(_JARGON, value))


def looks_secret(value: str) -> bool:
    """Enough to count where a credential's name is only somewhere near."""
    return is_random(value) or (is_odd(value) and _is_token(value))


def is_stand_in(value: str) -> bool:
    """Whether it is plainly no secret, though it stands where one would."""
    return len(value) < 1000 and bool(re.fullmatch(_STAND_IN, value))


def _is_token(value: str) -> bool:
    """Anything but a page's, or a slug whose parts are words and numbers."""
    if not is_opaque(value) or _NO_KEY.search(value):
        return False
    if re.search(r"(?i)page|cursor|offset|^next|^\d{4}-\d\d-\d\d", value):
        return is_random(value)
    mixed = re.search(r"[A-Za-z]\d|\d[A-Za-z]|[a-z](?:-[a-z]{3,}){3}", value)
    return bool(mixed) or is_random(value)


def _is_no_reference(value: str) -> bool:
    """A card's authorization and a nurse's credential have a number, such as AUTH-20260114."""
    return is_opaque(value) and not re.fullmatch(r"[A-Z]{2,6}(?:-\d{1,10})+", value)


def _is_no_word(value: str) -> bool:
    return is_odd(value) or is_random(value) or bool(re.fullmatch(_WALLET, value))


def _is_cookie(value: str) -> bool:
    return is_opaque(value) or (len(value) >= 6 and value.isalnum() and not value.isalpha())


def _is_password(value: str) -> bool:
    return value not in ("0", "1", "-1")


# By a name's words, in lower case. The first that fits says which values count.
_TESTS: tuple[tuple[str, Test | None], ...] = (
    (
        r"^(?:is|has|use|show|needs?|requires?|forgot) .*|(?:trade|top) ?secrets?|fortune cookie",
        None,
    ),
    (r"pass ?(?:word|wd|phrase|code)s?|secret|\bpw", _is_password),
    (r"\b(?:old ?)?pwd", lambda value: not re.match(r"/|~|\w:\\", value)),
    (r"\b(?:db|smtp|mail|ftp|admin|user|root|require|store|key) ?(?:pass|pwd)", bool),
    (
        r"(?:page|paging|pagination|cursor|next|prev|previous|continuation|sync|resume|request"
        r"|idempotency|idempotence) ?(?:token|key)s?|client ?token"
        r"|\b(?:eos|bos|pad|unk|stop|design) tokens?"
        r"|\b(?:pub|public|publishable|primary|foreign|sort|partition|row|cache|object) ?keys?",
        None,
    ),
    (r"(?:api|secret|private|access|signing|encryption|subscription|auth) ?keys?", bool),
    (r"(?:access|refresh|\bid|auth|authorization|api|bearer|session|security) ?tokens?", bool),
    (r"\b(?:pin|otp|cvv|cvc)", lambda value: value.isdigit() and len(value) >= 3),
    (r"cookies?", _is_cookie),
    # A word's mere ending: a prior authorization is an insurer's.
    (r"^(?!.*\b(?:x|http|proxy|header|headers|api)\b).+ authorization", is_random),
    (r"\b(?:prior|pre|card|teaching|medical|professional) (?:auth|credential)", is_random),
    (r". ?token|\b(?:auth|authorization|credential|jwt|secrets)|^pass", _is_no_reference),
    (r"^token|credentials", _is_token),
    (r"tokens|\bkeys?|\bsig|(?:amz|goog|url) signature", is_random),
)


@lru_cache(maxsize=4096)
def test_for(name: str) -> Test | None:
    """What a field of this name must hold to be a credential. `None` if it never is one."""
    if re.search(f"(?i)(?:{_OTHERS})s?$", name := name[-80:]):
        return _is_no_word
    if not re.search(f"(?i)(?:{STEMS})", name) or name.endswith("."):
        return None
    words = " ".join(re.findall(_WORD, name)).lower()
    words = re.sub(rf"(?<=.)(?: ?(?:{SUFFIXES}))+$", "", words)
    return next((test for ending, test in _TESTS if re.search(f"(?:{ending})$", words)), None)


@lru_cache(maxsize=4096)
def test_of_field(name: str) -> Test | None:
    """As `test_for`, where a value is at hand to settle what the name leaves in doubt."""
    words = " ".join(re.findall(_WORD, name)).lower() if re.fullmatch(r"[\w.-]{,80}", name) else ""
    if (test := test_for(name)) or DESCRIBES.fullmatch(words):
        return test
    if re.search(f"(?:{_PLAINLY}) ", words):
        return looks_secret
    return is_random if re.match(f"(?:{_LOOSELY}) (?!.*(?:{_PAGE_OR_COIN}))", words) else None


@lru_cache(maxsize=4096)
def name_in(text: str) -> str | None:
    """The credential's name that a short text is, or ends in, as a selector or a path does."""
    bare = re.sub(rf"(?i)(?:[\W_]*(?:{_WIDGETS}))?\W*$", "", text)
    name = re.split(r"""[="#/(\[]|(?<!\w)'| [.>]""", bare)[-1].strip(" .-:")
    return name if re.fullmatch(_LABEL, name) and "://" not in text and test_for(name) else None


@lru_cache(maxsize=1024)
def given_by(tool: str) -> str | None:
    """The credential that a tool's name says it may return, as text on its own."""
    if test_for(tool) and re.search(
        "(?i)get|read|fetch|show|reveal|generate|create|new|issue|rotate", tool
    ):
        return tool
    return (
        "token"
        if test_for(tool) or re.search("(?i)(?:log|sign)[_-]?[io]n|authenticate", tool)
        else None
    )


def may_be_meant(value: str, name: str) -> bool:
    """Whether a value that is only next to a name may be its secret, and not a word about it."""
    if re.fullmatch(_NO_ANSWER, value) or name.lower() in value.lower().split():
        return False
    return name.isupper() or (
        " " not in value and (len(value) >= 8 or not (name + value).isalpha())
    )


def is_cursor(name: str) -> bool:
    return re.search(r"(?i)cursor$|(?:page|next|continuation).?token$", name) is not None


def is_lasting(name: str) -> bool:
    """Whether a field holds what stays good, as opposed to a session's token."""
    return re.search(r"(?i)pass|pwd|secret|key|pin|cv[vc]", name) is not None


def secrets_in(name: str, value: str) -> list[tuple[int, int]]:
    """Where the credentials, or the dummies for them, lie in the value of a field."""
    if (test := test_of_field(name)) is None:
        return []
    if test is _is_cookie and (cookies := list(re.finditer(_COOKIE, value.rstrip("=")))):
        return [found.span(1) for found in cookies if test(found[1])]
    scheme = re.match(SCHEME, value)
    start = scheme.end() if scheme else 0
    if not test(secret := value[start:]) or value.lower() == name.lower():
        return []
    return [] if len(secret) < 200 and re.fullmatch(_MASK, secret) else [(start, len(value))]


def is_setting(name: str, value: str) -> bool:
    """Whether an environment variable is a credential. There a UUID is one, and a path is not."""
    is_uuid = test_for(name) is not None and re.fullmatch(UUID, value) is not None
    return is_uuid or (value[:1] != "/" and secrets_in(name, value) == [(0, len(value))])

"""The credentials that their look gives away, and those that a command takes by a letter."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from sandbox._redaction.names import is_random, is_stand_in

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

# More providers' keys, each a prefix and then random text. Most are from gitleaks' rules.
PREFIXES = (
    r"xai-|gsk_|pplx-|r8_|nvapi-|tvly-|csk-|fw_|pcsk_|lsv2_|jina_|ABSK|bedrock-api-key-|api_org_"
    r"|gl(?:pat|cbt|dt|ffct|ft|imt|agent|oas|ptt|rt|soat)-|gl(?:c|sa)_|npm_|pypi-AgE|rubygems_"
    r"|dckr_pat_|do[opr]_v1_|dapi|dp\.(?:pt|st)\.|HRKU-|fo1_|fm[12][ar]?_|hv[sb]\.|LTAI|AKCp"
    r"|GOCSPX-|ya29\.|SG\.|xkeysib-|xapp-|xoxe\.|whsec_|[sr]k_prod_|shp(?:at|ca|pa|ss)_|sq0atp-"
    r"|shippo_(?:live|test)_|duffel_(?:live|test)_|lin_api_|ntn_|ATATT|PMAK-|pnu_|pul-|rdme_"
    r"|pscale_(?:tkn|oauth|pw)_|sntry[su]_|sgp_|sbp_|sb_secret_|ops_eyJ|AGE-SECRET-KEY-|dt0c01\."
)
_PREFIXED = rf"{_START}(?P<secret>(?:{PREFIXES})(?P<body>[\w=+-]{{20,}}+(?:\.[\w-]{{7,}}+)*))"
# Where the address is all that it takes to post as someone.
WEBHOOKS = (
    r"hooks\.slack\.com/[a-z]+/|discord(?:app)?\.com/api/webhooks/|/IncomingWebhook/"
    r"|hooks\.zapier\.com/hooks/catch/"
)
_GAP = r"""(?:[\s"',]|\\")"""  # between a command's words, also as a printed list
_WORD = r"""(?P<secret>(?<=")[^"\n]+|(?<=')[^'\n]+|(?![-\[{]|\d+:\d+)[^\s"'`\\;|]+)"""
_LOGIN = rf"""(?:=|{_GAP}*)[^\s:"']*:(?!//)["']?{_WORD}"""
_FLAGS = {
    "curl": rf"(?:-[a-zA-Z]{{0,6}}[uU]|--(?:proxy-)?user){_LOGIN}",
    "https?(?!:)|xh": rf"(?:-a|--auth){_LOGIN}",
    r"mysql\w*|mariadb|7z": rf"""-p["']?(?![\s,\]]){_WORD}""",
    rf"sshpass|mongo\w*|(?:docker|podman|registry|az|oc|cf){_GAP}+login": rf"-p{_GAP}*{_WORD}",
    "(?:redis|valkey)-cli": rf"-a{_GAP}+{_WORD}",
    r"sqlcmd|bcp|(?:un)?zip|mosquitto_\w+": rf"-P{_GAP}+{_WORD}",
    r"ldap\w+": rf"-w{_GAP}+{_WORD}",
}
_IN_PLACE = (
    r"(?:/bot|(?<![\w:-]))(?P<secret>\d{6,12}(?::|%3A)A[\w-]{33,})",  # Telegram's
    rf"(?:{WEBHOOKS})(?:\w+/){{0,3}}(?P<secret>[\w-]{{6,}})",
    rf"""(?:IDENTIFIED (?:WITH \w+ )?BY |(?i:identified (?:with \w+ )?by )(?=["']))["']?{_WORD}""",
    # A user and a password, as a client is given them in code.
    rf"""(?:\bauth ?= ?|Auth|\.login)\([^,()\n]{{1,80}}, ?["']{_WORD}""",
    r"(?m)^[\w.*-]+:(?:\d{4,5}|\*):[\w*-]+:[\w.@*-]+:(?P<secret>[^\s:]+)$",  # .pgpass
    *(
        rf"\b(?:{program})\b(?:(?! [|;]|&&)[^\n]|(?<=\\)\n){{0,400}}?{_GAP}{flag}"
        for program, flag in _FLAGS.items()
    ),
)


def credentials(text: str) -> Iterator[tuple[int, int]]:
    """Where the credentials in `text` lie. Stored hashes depend on it, so it gains no pattern."""
    for pattern in _compiled(_PATTERNS, re.ASCII):
        yield from (match.span("secret") for match in pattern.finditer(text))
    yield from _basic_logins(text)


def more_credentials(text: str) -> Iterator[tuple[int, int]]:
    for match in re.finditer(_PREFIXED, text, re.ASCII):
        if is_random(match["body"]):
            yield match.span("secret")
    for pattern in _compiled(_IN_PLACE):
        yield from (match.span("secret") for match in pattern.finditer(text))


def is_sample(secret: str) -> bool:
    """As a manual writes `postgres://user:password@host`, or a script `-p$PASSWORD`."""
    return secret.lower() in ("password", "pass", "secret") or is_stand_in(secret)


def _basic_logins(text: str) -> Iterator[tuple[int, int]]:
    """Each Basic header's value, where it really decodes to `user:password`."""
    for match in _BASIC.finditer(text):
        with suppress(ValueError):
            # Some clients send a letter such as é in Latin-1, which leaves a few bytes unread.
            login = base64.b64decode(match[1]).decode(errors="replace")
            if ":" in login and login.isprintable() and login.count("\ufffd") <= len(login) // 10:
                yield match.span(1)


@cache
def _compiled(patterns: tuple[str, ...], flags: int = 0) -> list[re.Pattern[str]]:
    return [re.compile(pattern, flags) for pattern in patterns]

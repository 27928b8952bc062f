"""The credentials that their look gives away, and the quick looks that spare us most searches."""

import base64
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache

from sandbox._redaction.names import MAY_BE_RANDOM, NAME_END, UUID, WHOSE, is_random, is_stand_in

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
# Stored hashes depend on these, so they gain no pattern.
UNMISTAKABLE = (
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
    r"Basic (?P<secret>(?P<login>[A-Za-z0-9+/]{6,}={0,2}))",
)
BEARER_HEADER = re.compile(rf"(?ai)(?:proxy-)?authorization:\sbearer {_TOKEN}+=*")  # however short

# More providers' keys, each a prefix and then random text. Most are from gitleaks' rules.
PREFIXES = (
    r"xai-|gsk_|pplx-|r8_|nvapi-|tvly-|csk-|fw_|pcsk_|lsv2_|jina_|ABSK|bedrock-api-key-|api_org_"
    r"|gl(?:pat|cbt|dt|ffct|ft|imt|agent|oas|ptt|rt|soat)-|gl(?:c|sa)_|npm_|pypi-AgE|rubygems_"
    r"|dckr_pat_|do[opr]_v1_|dapi|dp\.(?:pt|st)\.|HRKU-|fo1_|fm[12][ar]?_|hv[sb]\.|LTAI|AKCp"
    r"|GOCSPX-|ya29\.|SG\.|xkeysib-|xapp-|xoxe\.|whsec_|[sr]k_prod_|shp(?:at|ca|pa|ss)_|sq0atp-"
    r"|shippo_(?:live|test)_|duffel_(?:live|test)_|lin_api_|ntn_|ATATT|PMAK-|pnu_|pul-|rdme_"
    r"|pscale_(?:tkn|oauth|pw)_|sntry[su]_|sgp_|sbp_|sb_secret_|ops_eyJ|AGE-SECRET-KEY-|dt0c01\."
)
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
    "twine": rf"-p{_GAP}+{_WORD}",
    "(?:redis|valkey)-cli": rf"(?:-a|AUTH){_GAP}+{_WORD}",
    r"sqlcmd|bcp|(?:un)?zip|mosquitto_\w+": rf"-P{_GAP}+{_WORD}",
    r"ldap\w+": rf"-w{_GAP}+{_WORD}",
    r"smb\w+|rpcclient": rf"""-U{_GAP}*[^\s%"']+%{_WORD}""",
    "ssh-keygen": rf"-[NP]{_GAP}{{1,4}}(?![\s,]){_WORD}",
    f"secret{_GAP}+set": rf"(?:-b|--body|--value)(?:=|{_GAP}+){_WORD}",
    "htpasswd": rf"-[A-Za-z]*b[A-Za-z]*(?:{_GAP}+[\w./@-]+){{1,2}}{_GAP}+{_WORD}",
    "rabbitmqctl": rf"(?:add_user|change_password){_GAP}+[\w.@-]+{_GAP}+{_WORD}",
    "openssl": rf"pass:{_WORD}",
}
_ALL = (
    *UNMISTAKABLE,
    rf"{_START}(?P<secret>(?:{PREFIXES})(?P<body>[\w=+-]{{20,}}+(?:\.[\w-]{{7,}}+)*))",
    r"https?://(?P<secret>(?P<body>[\w-]{16,256}+))@",  # a token as the user, as git takes one
    r"\bvault login (?=[\w.-]{0,256}\d)(?P<secret>\w[\w.-]{7,256}+)(?!=)",
    r"(?:/bot|(?<![\w:-]))(?P<secret>\d{6,12}(?::|%3A)A[\w-]{33,})",  # Telegram's
    rf"(?:{WEBHOOKS})(?:\w+/){{0,3}}(?P<secret>[\w-]{{6,}})",
    rf"""(?:IDENTIFIED (?:WITH \w+ )?BY |(?i:identified (?:with \w+ )?by )(?=["']))["']?{_WORD}""",
    # A user and a password, as a client is given them in code.
    rf"""(?:\bauth ?= ?|Auth|\.login)\([^,()\n]{{1,80}}, ?["']{_WORD}""",
    r"(?m)(?<!\S)[\w.*-]+:(?:\d{4,5}|\*):[\w*-]+:[\w.@*-]+:(?P<secret>[^\s:]+)$",  # .pgpass
    rf"""\becho (?:-n )?["']?(?:\w+:)?{_WORD}["']? ?\|.{{0,80}}(?:-stdin|chpasswd)""",
    *(
        rf"\b(?:{program})\b(?:(?! [|;]|&&)[^\n]|(?<=\\)\n){{0,400}}?{_GAP}{flag}"
        for program, flag in _FLAGS.items()
    ),
)

# The signs that a quick look is for, in JSON or in plain text. Each errs only towards yes.
_SHOWN = (
    rf"(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|hf_|xox.-|A[KS]IA|AIza|eyJ|{PREFIXES})"
    r"[A-Za-z0-9_=+-]{3}|-----BEGIN |Basic |[Bb]earer|://[^/ ]*@|(?:auth ?= ?|Auth|\.login)\("
    rf"|[0-9](?::|%3A)A|{WEBHOOKS}|(?i:identified (?:with|by) )|:(?:[0-9]{{4,5}}|\*):"
    r"""|(?:[\s"',]|\\[ntr]|\\u00..)-(?:[a-zA-Z]*[uU]|[pPaw]|-user|-proxy-user|-auth)"""
    r"|AUTH|-stdin|passwd|ssh-keygen|rabbitmqctl|openssl|vault login|secret\W+set"
)
NAMED = rf"(?i:{NAME_END})(?:[^A-Za-z_-]|$)|(?i:{WHOSE})[^A-Za-z0-9_]{{1,8}}[A-Za-z0-9_.+/=-]{{16}}"
# Base64 takes three bytes at a time, and these are the letters that it gives for ASCII.
_THREE = "(?:[CDI-Za-f][A-HQ-Xg-nw-z0-3][ABEFIJMNQRUVYZcdghklopstwx014589][A-Za-z0-9+/_-])"
ENCODED = rf"(?:^|[^A-Za-z0-9+/_-]|\\[nrt]){_THREE}{{3}}|{_THREE}{{6}}"
# An escaped letter or digit, which would hide a name or a known secret.
DISGUISED = (
    r"(?:%(?:25)*|\\(?:x|u00|U000000))(?i:3[0-9]|[46][1-9a-f]|[57][0-9a])"
    r"|[&;]#(?i:x[3-7][0-9a-f]|4[89]|[5-9][0-9]|1[0-2][0-9]);"
)
# A placeholder as we write one: as it is, and at each of three offsets in base64.
OURS = r"~redacted\.|~pseudonym\.|fnJlZGFjdGVk|ZWRhY3RlZC|cmVkYWN0ZW"
ANY = rf"{_SHOWN}|{NAMED}|{ENCODED}|{DISGUISED}|{OURS}|!pydantic\.secret"
_LONG_KEY = re.compile(rf'"[Kk]ey":(?:"(?!{UUID})([^"\\]{{16,}}+)"|[^"\dntf-])'.encode())


@lru_cache(maxsize=512)
def glance(signs: str) -> Callable[[bytes], bool]:
    # Python's engine tries each sign at each byte. Rust's, which pydantic brings, tries them all.
    from pydantic_core import SchemaValidator

    return SchemaValidator({"type": "str", "pattern": signs}).isinstance_python


def may_hold_credential(raw: bytes) -> bool:
    """Many a table has a `key` in each row, and it is rarely a credential."""
    if not glance(ANY)(raw):
        return False
    if glance(ANY)(raw.replace(b'"key":', b'"":').replace(b'"Key":', b'"":')):
        return True
    keys = _LONG_KEY.findall(raw)
    odd = filter(glance(MAY_BE_RANDOM), keys)
    return b"" in keys or any(is_random(key.decode().rpartition(" ")[2]) for key in odd)


def credentials(text: str, patterns: tuple[str, ...] = _ALL) -> Iterator[tuple[int, int]]:
    for pattern in patterns if glance(_SHOWN)(text.encode(errors="replace")) else ():
        for found in re.finditer(pattern, text, re.ASCII):
            body, login = map(found.groupdict().get, ("body", "login"))
            if (not body or is_random(body)) and (not login or _is_login(login)):
                yield found.span("secret")


def is_sample(secret: str) -> bool:
    """As a manual writes `postgres://user:password@host`, or a script `-p$PASSWORD`."""
    return secret.lower() in ("password", "pass", "secret") or is_stand_in(secret)


def _is_login(letters: str) -> bool:
    """Whether a Basic header's value really decodes to `user:password`."""
    with suppress(ValueError):
        # Some clients send a letter such as é in Latin-1, which leaves a few bytes unread.
        login = base64.b64decode(letters).decode(errors="replace")
        return ":" in login and login.isprintable() and login.count("\ufffd") <= len(login) // 10
    return False

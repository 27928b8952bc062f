"""Invented secrets, tools that spill them everywhere, and a scanner for what a writer left.

    with Sandbox(path, mode="record", redact=planted.REDACT) as box:
        answer = planted.agent(box.wrap(planted.TOOLS, writes=planted.WRITES))
    planted.assert_clean(path.parent)

`agent` returns text that quotes every secret, for writers that keep an answer.
"""

import base64
import dataclasses
import json
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, quote_plus

from sandbox import Pseudonym, Secret

# A secret starts and ends with a mark, which no escaping but base64 changes.
_MARKS = {
    "API_KEY": ("Zq7Xw9Lm", "Vb3Nc5Rt"),
    "PASSWORD": ("Hj4Kp8Ws", "Gd6Fy2Qx"),
    "SESSION": ("Mn5Bv7Cz", "Lk9Jh3Gf"),
    "EMAIL": ("wq8zr4tk", "xj6vp2mh"),
    "ACCOUNT": ("73916482", "50827394"),
    "PROVIDER_KEY": ("Tg8Yh2Uj", "Rf4Ed6Wz"),
    "BEARER": ("Pz3Qx5Wc", "Ev7Rb9Tn"),
    "URL_PASSWORD": ("Ym2Uk4Iq", "Oj6Pw8Az"),
    "PRIVATE_KEY": ("Sx9Dc7Fv", "Gb5Hn3Jm"),
}

API_KEY = '/+ "é&'.join(_MARKS["API_KEY"])  # the agent brings it, as the field api_key
PASSWORD = "@:'\\<ü".join(_MARKS["PASSWORD"])  # named by its value
SESSION = "/=".join(_MARKS["SESSION"])  # a tool gives it out, as the field session
EMAIL = "{}@{}.example".format(*_MARKS["EMAIL"])  # personal data, as the field email
ACCOUNT = "ACCT-{}-{}".format(*_MARKS["ACCOUNT"])  # named by a pattern
# The rest go by default. They are put together here so that no scanner takes them for real.
PROVIDER_KEY = "sk-" + "0a1b2c3d".join(_MARKS["PROVIDER_KEY"])
BEARER = ".".join(_MARKS["BEARER"])
URL_PASSWORD = "-".join(_MARKS["URL_PASSWORD"])
PRIVATE_KEY = "-----BEGIN {0}-----\n{1}0a1b2c3d4e5f\n{2}\n-----END {0}-----".format(
    "PRIVATE KEY", *_MARKS["PRIVATE_KEY"]
)
DATABASE_URL = f"postgres://app:{URL_PASSWORD}@db.example/shop"

REDACT = [
    "api_key",
    "session",
    Secret("password", PASSWORD),
    Pseudonym("email"),
    re.compile(r"ACCT-\d{8}-\d{8}"),
]


@dataclasses.dataclass
class Profile:
    email: str
    note: str


class Denied(Exception):
    def __init__(self, message, *, headers):
        super().__init__(message)
        self.headers = headers


def escaped(secret):
    """The ways that a tool might pass a secret on."""
    return [
        f"the value is {secret}, keep it safe",
        f"https://api.example/v1?q={quote(secret, safe='')}&r={quote_plus(secret)}",
        json.dumps({"said": json.dumps(secret)}),
        repr([secret]),
        "Basic " + base64.b64encode(f"app:{secret}".encode()).decode(),
        secret.encode(),
    ]


def log_in(user, api_key):
    return {"user": user, "auth": [{"session": SESSION}], "echo": escaped(api_key)}


def profile(session):
    return Profile(EMAIL, f"{session} belongs to {EMAIL}, who holds {ACCOUNT}")


def settings():
    return {
        "database": DATABASE_URL,
        "headers": [("Authorization", f"Bearer {BEARER}")],
        "keys": {PROVIDER_KEY: "active", PASSWORD: {(ACCOUNT, 1): {PRIVATE_KEY}}},
        "echo": escaped(PASSWORD),
    }


def send(to, text):
    return f"sent {text!r} to {to}"


def deny(api_key):
    error = Denied(f"{api_key} may not use {DATABASE_URL}", headers={"X-Key": PROVIDER_KEY})
    error.add_note(f"try {PASSWORD}")
    raise error


def tail(session):
    yield f"opened with {session}"
    yield {"line": escaped(SESSION)}
    raise ConnectionError(f"lost {DATABASE_URL}")


TOOLS = {tool.__name__: tool for tool in (log_in, profile, settings, send, deny, tail)}
WRITES = ["send"]


def agent(tools, api_key=API_KEY):
    """A scripted agent. It calls each tool once, quotes all that it saw, and replays."""
    seen = [tools["log_in"]("app", api_key)]
    session = seen[0]["auth"][0]["session"]
    person = tools["profile"](session)
    found = tools["settings"]()
    text = f"Use {PASSWORD} or {next(iter(found['keys']))}: {person.note}"
    seen += [person, found, tools["send"](person.email, text)]
    with suppress(Denied):
        tools["deny"](api_key)
    with suppress(ConnectionError):
        seen.extend(tools["tail"](session))
    return f"I used {api_key} and saw {seen}"


def _signs(mark):
    """Any six characters of a mark, so that a cut secret counts, and the mark in base64."""
    data = mark.encode()
    yield from (data[start : start + 6] for start in range(len(data) - 5))
    for shift in range(3):
        whole = data[shift:][:6]  # base64 takes bytes three at a time
        yield base64.b64encode(whole)


_SIGNS = {sign: name for name, marks in _MARKS.items() for m in marks for sign in _signs(m)}


def leaks(data):
    """The names of the secrets of which text or bytes hold any part."""
    if isinstance(data, str):
        data = data.encode(errors="backslashreplace")
    return {name for sign, name in _SIGNS.items() if sign in data}


def assert_clean(target):
    """No secret is in `target`: text, bytes, or the `Path` of a file or of a whole folder."""
    __tracebackhide__ = True
    if isinstance(target, Path):
        files = [path for path in [target, *target.rglob("*")] if path.is_file()]
        found = {str(path): path.name.encode() + b"\n" + path.read_bytes() for path in files}
    else:
        found = {"the text": target} if target else {}
    assert found, f"there is nothing to scan in {target!r}"
    for place, data in found.items():
        for line in data.splitlines():
            assert not leaks(line), f"{place} leaks {sorted(leaks(line))}: {line[:2000]!r}"

"""What users pass as `redact=`, and the walk that finds those fields in a stored tree."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from sandbox._errors import SandboxError
from sandbox._redaction.credentials import BEARER_HEADER
from sandbox._redaction.placeholders import PLACEHOLDER


@dataclass(frozen=True, slots=True)
class Secret:
    """A literal value to redact wherever it appears. `name` labels its placeholder.

    A value of `None` or `""`, as from an unset environment variable, redacts nothing.
    """

    name: str
    value: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class Pseudonym:
    """A field of personal data whose values must stay distinct.

    Each value becomes a digest of itself, so someone who guesses a value can confirm the guess.
    """

    field: str


Rule = str | re.Pattern[str] | Secret | Pseudonym


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    pseudonym: bool = False


CREDENTIAL = Field("credential")
PATTERN = Field("pattern")

# A value ends at the next setting, or calls that differ only there would share a key.
_NEXT = r"[\w-][\w -]{0,64}=[^=]"

Path = tuple[object, ...]  # the keys that lead to a value


class Rules:
    """The rules, sorted by kind."""

    def __init__(self, rules: Rule | Iterable[Rule]) -> None:
        self.secrets: list[Secret] = []
        self.patterns: list[re.Pattern[str]] = []
        self.fields: dict[str, Field] = {}
        for rule in [rules] if isinstance(rules, str | re.Pattern | Secret | Pseudonym) else rules:
            match rule:
                case str() if _fold(rule):
                    self.fields.setdefault(_fold(rule), Field(rule))
                case Pseudonym(field=str() as name) if _fold(name):
                    self.fields[_fold(name)] = Field(name, pseudonym=True)
                case re.Pattern() if isinstance(rule.pattern, str):
                    self.patterns.append(rule)
                case Secret(name=str(), value=str() | None):
                    self.secrets.append(rule)
                case _:
                    raise SandboxError(
                        f"redact= can't use this {type(rule).__name__}. Pass field names, "
                        "re.compile(text), Secret(name, text) or Pseudonym(field)."
                    )
        self.field_in_text = _field_in_text(self.fields) if self.fields else None
        self._dots = max((name.count(".") for name in self.fields), default=0)

    def field(self, path: Path) -> Field | None:
        """The rule for the last key of `path`, however spelled: `api_key`, `apiKey`, `API-Key`."""
        if not self.fields or type(path[-1]) is not str:
            return None
        found = self.fields.get(name := _fold(path[-1]))
        for parent in path[-2 : -2 - self._dots : -1]:
            found = self.fields.get(name := f"{_fold(str(parent))}.{name}", found)
        return found


def _fold(name: str) -> str:
    return name.replace("_", "").replace("-", "").casefold()


def _field_in_text(fields: Iterable[str]) -> re.Pattern[str]:
    """Finds a field's value in JSON, a printed dict or object, a URL, a cookie or a setting."""
    name = "|".join("[_-]?".join(map(re.escape, field)) for field in fields)
    return re.compile(
        rf"""(?:["'](?P<key>{name})["']\s*:\s*"""
        # A quote with a separator after it closes a string, as in "?key=", and opens none.
        rf"""|(?<![\w-])(?P<keyword>{name}) ?= ?(?=b?["'][^\s,:)}}\]]))"""
        r"""(?:b?"(?P<json>(?:[^"\\]+|\\.)+)|b?'(?P<quoted>(?:[^'\\]+|\\.)+)|(?P<number>-?\d[\d.]*))"""
        rf"""|(?:(?<![^?&#;])|(?<=; ))(?P<parameter>{name})="""
        rf"""(?P<query>(?:[^&#;\s"']+|;(?=[^\s"'])(?!{_NEXT}))+)"""
        # As in a .env file or a log line, but not among the arguments of a printed call.
        rf"""|(?<=\s)(?<!, )(?P<setting>{name})=(?!(?:none|null|true|false)\b)"""
        rf"""(?P<bare>[^\s"'(<\[{{=]+?=*)(?<![,)])(?=[\s"']|\Z|[&;,]{_NEXT})""",
        re.IGNORECASE,
    )


def _tags(names: str) -> frozenset[str]:
    return frozenset(f"!{name}" for name in names.split())


_TAG = re.compile(r"![a-z][a-z0-9.]*")
# These hold names from the program, and no data.
_NAMES = _tags(
    "enum flag float timezone zoneinfo pydantic.tz bson.tz dateutil.offset dateutil.zone "
    "pytz.offset pytz.zone decimal.signal"
)
# No placeholder fits inside these, so one stands for the whole value or for none of it.
_SCALARS = _tags(
    "int decimal fraction complex range uuid ipaddress ipnetwork ipinterface date time datetime "
    "timedelta bson.objectid bson.decimal128 bson.int64 bson.datetimems bson.timestamp "
    "pydantic.bytesize"
)
# Under a named field these keep their type, and any other tagged value becomes a placeholder.
_KEEP_TYPE = _tags(
    "bytes tuple dict ordereddict mappingproxy namespace bson.son dataclass namedtuple model "
    "pydantic.secret"
)
# A payload's parts, where not all are data: n for names, f for a class's fields, d for data.
_PARTS = {
    "!dataclass": "nf",
    "!namedtuple": "nff",
    "!model": "nfndf",
    "!exception": "ndf",
    "!custom": "nd",
    "!pydantic.secret": "nd",
    "!pydantic.url": "nd",
    "!defaultdict": "dn",
}
_LARGEST_BY_CHANCE = 99_999
_AUTHORIZATION = ("authorization", "proxy-authorization")


@dataclass(frozen=True, slots=True)
class Walk:
    """`hide` replaces a value under a named field, and `scrub` searches all other text."""

    rules: Rules
    hide: Callable[[str, Field], str]
    scrub: Callable[[str], str]

    def visit(self, node: Any, path: Path = (), field: Field | None = None) -> Any:
        # Loops, as a comprehension costs one more stack frame a level on Python 3.11.
        if type(node) is list:
            items = []
            for item in node:
                items.append(self.visit(item, path, field))
            return items
        if type(node) is dict:
            if len(node) == 1 and _TAG.fullmatch(str(tag := next(iter(node)))):
                return self._tagged(tag, node[tag], path, field)
            return dict(self._pairs(node.items(), path, field))
        if node is None or type(node) is bool:
            return node
        if field:
            return self.hide(str(node), field)
        if type(node) is str:
            return self.scrub(node)
        if type(node) is int and abs(node) > _LARGEST_BY_CHANCE:
            return self._as_a_whole(node) or node
        return node

    def _pairs(
        self, pairs: Iterable[Any], path: Path, field: Field | None, *, fixed: bool = False
    ) -> list[list[Any]]:
        """The keys of a dict are data too, unless they are `fixed` by a class."""
        visited: list[list[Any]] = []
        taken = set()
        for name, item in pairs:
            inner = (*path, label := _label(name))
            named = self.rules.field(inner)
            key = name if fixed or named else self.visit(name)
            if key != name and type(key) is str:
                if key in taken:  # two secrets can share a placeholder, and both entries must stay
                    key += str(len(visited))
                taken.add(key)
            if not (field or named) and (header := _bearer_header(label, item)):
                item = header["scheme"] + self.hide(header["secret"], CREDENTIAL)
            visited.append([key, self.visit(item, inner, field or named)])
        return visited

    def _tagged(self, tag: str, payload: Any, path: Path, field: Field | None) -> Any:
        if tag == "!pydantic.secret":
            field = field or CREDENTIAL
        if tag in _NAMES or tag in _SCALARS:
            visited = payload
            if not field and tag in _SCALARS and (placeholder := self._as_a_whole(payload)):
                return placeholder
        elif tag == "!dict" and type(payload) is list and all(map(_is_pair, payload)):
            visited = self._pairs(payload, path, field)
        elif tag in _PARTS and type(payload) is list:
            visited = []
            for part, kind in zip(payload, _PARTS[tag].ljust(len(payload), "d"), strict=False):
                if kind == "f" and type(part) is dict:
                    visited.append(dict(self._pairs(part.items(), path, field, fixed=True)))
                else:
                    visited.append(part if kind == "n" else self.visit(part, path, field))
        else:
            visited = self.visit(payload, path, field)
        if field and tag not in _KEEP_TYPE:
            return self.hide(payload if type(payload) is str else json.dumps(payload), field)
        match tag, visited:
            case "!pydantic.url", [_, str(text)] if visited != payload and not _is_url(text):
                return text
        return {tag: visited}

    def _as_a_whole(self, scalar: Any) -> str | None:
        text = self.scrub(str(scalar)) if type(scalar) in (str, int) else ""
        return text if PLACEHOLDER.fullmatch(text) else None


def _is_pair(item: object) -> bool:
    return type(item) is list and len(item) == 2


def _label(key: object) -> object:
    """What a dict's key names. Redis gives its keys as bytes."""
    match key:
        case str():
            return key
        case {"!bytes": name} | {"!enum": [_, name]}:
            return name
    return None


def _is_url(text: str) -> bool:
    from pydantic_core import MultiHostUrl

    try:
        MultiHostUrl(text)
    except ValueError:
        return False
    return True


def _bearer_header(name: object, item: object) -> re.Match[str] | None:
    if type(name) is str and type(item) is str and name.lower() in _AUTHORIZATION:
        return BEARER_HEADER.fullmatch(item)
    return None

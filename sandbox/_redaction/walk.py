"""Visiting the data in a stored tree, so that what is redacted can still be loaded."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeGuard

import msgspec

from sandbox._redaction import names
from sandbox._redaction.credentials import BEARER_HEADER
from sandbox._redaction.placeholders import PLACEHOLDER
from sandbox._redaction.rules import CREDENTIAL, Field, Path, Rules


def _tags(names: str) -> frozenset[str]:
    return frozenset(f"!{name}" for name in names.split())


_TAG = re.compile(r"![a-z][a-z0-9.]*")
# These hold names from the program, or pixels, and no text.
_NAMES = _tags(
    "enum flag float timezone zoneinfo pydantic.tz bson.tz dateutil.offset dateutil.zone "
    "pytz.offset pytz.zone decimal.signal pil.image"
)
# No placeholder fits inside these, so one stands for the whole value or for none of it.
_SCALARS = _tags(
    "int decimal fraction complex range uuid ipaddress ipnetwork ipinterface date time datetime "
    "timedelta bson.objectid bson.decimal128 bson.int64 bson.datetimems bson.timestamp "
    "pydantic.bytesize"
)
# Under a named field these keep their type, and any other tagged value becomes a placeholder.
_KEEP_TYPE = _tags(
    "bytes tuple dict ordereddict mappingproxy namespace bson.son dataclass attrs namedtuple model "
    "pydantic.secret"
)
# A payload's parts, where not all are data: n for names, f for a class's fields, d for data.
_PARTS = {
    "!dataclass": "nf",
    "!attrs": "nf",
    "!lost": "n",
    "!namedtuple": "nff",
    "!model": "nfndf",
    "!exception": "ndf",
    "!custom": "nd",
    "!pydantic.secret": "nd",
    "!pydantic.url": "nd",
    "!defaultdict": "dn",
}
_LARGEST_BY_CHANCE = 99_999
_LARGEST_COUNT = 99  # {"password": 0} is a projection
_BATCH, _FEW = 64, 8
_NAMING = ("name", "Name", "key", "Key")
_HOLDING = ("value", "Value", "$eq", "$ne", "$in")
_PAGING = ("page", "paging", "pagination", "cursor", "next")
_AUTHORIZATION = ("authorization", "proxy-authorization")


@dataclass(frozen=True, slots=True)
class Walk:
    """`hide` replaces a value that a rule names, and `scrub` searches all other text.

    `worth` is the quick look that lets the walk pass over most of a long list.
    """

    rules: Rules
    hide: Callable[[str, Field], str]
    scrub: Callable[[str, Field | None], str]
    worth: Callable[[bytes], bool]

    def visit(self, node: Any, path: Path = (), field: Field | None = None) -> Any:
        # Loops, as a comprehension costs one more stack frame a level on Python 3.11.
        if type(node) is list:
            if len(node) == 2 and not field and (name := self._name_in_pair(*node)):
                return [node[0], self.visit(node[1], path, Field(name, ruled=False))]
            items = []
            for start in range(0, len(node), _BATCH):
                batch = node[start : start + _BATCH]
                if len(node) > _FEW and not field and self._is_clean(batch):
                    items += batch
                    continue
                for item in batch:
                    items.append(self.visit(item, path, field))
            return items
        if type(node) is dict:
            if len(node) == 1 and _TAG.fullmatch(str(tag := next(iter(node)))):
                return self._tagged(tag, node[tag], path, field)
            return dict(self._pairs(node.items(), path, field))
        if node is None or type(node) is bool:
            return node
        if _hides_all(field):
            return self.hide(str(node), field)
        if type(node) is str:
            return self.scrub(node, field)
        if type(node) is int and abs(node) > (_LARGEST_COUNT if field else _LARGEST_BY_CHANCE):
            return self._as_a_whole(node, field) or node
        return node

    def _is_clean(self, batch: list[Any]) -> bool:
        try:
            return not self.worth(msgspec.json.encode(batch))
        except (TypeError, ValueError):
            return False

    def _name_in_pair(self, first: Any, second: Any) -> str | None:
        """As in a list of headers. In ["password", "created_at"] both are names."""
        name, value = _label(first), _label(second)
        if self.rules.by_name and name and value and names.test_for(name):
            return None if re.fullmatch(r"[A-Za-z_ -]*", value) else name
        return None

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
            below = field if _hides_all(field) else named or self._field(label, pairs, path, field)
            header = _bearer_header(label, item)
            if header and not (below and (below.ruled or below.revealed)):
                item = header["scheme"] + self.hide(header["secret"], CREDENTIAL)
            visited.append([key, self.visit(item, inner, below)])
        return visited

    def _field(
        self, name: str | None, pairs: Iterable[Any], path: Path, above: Field | None
    ) -> Field | None:
        """What a key says of its value with no rule."""
        if above and above.revealed:
            return above
        if name is None or not self.rules.by_name:
            return None
        if name in ("value", "Value") and not above:
            beside = (_label(item) for key, item in pairs if key in _NAMING)
            name = next(filter(None, beside), name)
        if self.rules.revealed(name):
            return Field(name, ruled=False, revealed=True)
        if names.test_for(name):
            return None if path and path[-1] in _PAGING else Field(name, ruled=False)
        if above and (name in _HOLDING or (above.name[-1] in "sS" and _is_by_name(pairs))):
            return above
        return None

    def _tagged(self, tag: str, payload: Any, path: Path, field: Field | None) -> Any:
        if tag == "!pydantic.secret" and not (field and (field.ruled or field.revealed)):
            field = CREDENTIAL
        if tag in _NAMES or tag in _SCALARS:
            visited = payload
            scalar = tag in _SCALARS and not _hides_all(field)
            if scalar and (placeholder := self._as_a_whole(payload, field)):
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
        if _hides_all(field) and tag not in _KEEP_TYPE:
            return self.hide(payload if type(payload) is str else json.dumps(payload), field)
        match tag, visited:
            case "!pydantic.url", [_, str(text)] if visited != payload and not _is_url(text):
                return text
        return {tag: visited}

    def _as_a_whole(self, scalar: Any, field: Field | None) -> str | None:
        text = self.scrub(str(scalar), field) if type(scalar) in (str, int) else ""
        return text if PLACEHOLDER.fullmatch(text) else None


def _hides_all(field: Field | None) -> TypeGuard[Field]:
    return field is not None and (field.ruled or field is CREDENTIAL)


def _is_by_name(pairs: Iterable[Any]) -> bool:
    """Whether a dict under `cookies` or `secrets` holds several, rather than describing one."""
    return not any(key in _NAMING or key == "id" for key, _ in pairs)


def _is_pair(item: object) -> bool:
    return type(item) is list and len(item) == 2


def _label(key: object) -> str | None:
    """What a dict's key names. Redis gives its keys as bytes."""
    match key:
        case str():
            return key
        case {"!bytes": str(name)} | {"!enum": [_, str(name)]}:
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

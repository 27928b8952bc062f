"""Visiting the data in a stored tree, so that what is redacted can still be loaded."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import msgspec

from sandbox._redaction.labels import Answer, Header, Labels, holds_rows, is_table, text_of
from sandbox._redaction.looks import BEARER_HEADER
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
_CONTAINERS = frozenset({list, dict})
_AUTHORIZATION = ("authorization", "proxy-authorization")


@dataclasses.dataclass(frozen=True, slots=True)
class Walk:
    """`hide` replaces a value that a rule names, and `scrub` searches all other text.

    `worth` is the quick look that lets the walk pass over most of a long list.
    """

    rules: Rules
    labels: Labels
    hide: Callable[[str, Field], str]
    scrub: Callable[[str, Field | None, Header | None], str]
    worth: Callable[[bytes], bool]
    _shapes: dict[object, tuple[list[Field | None], list[Any]]] = dataclasses.field(
        default_factory=dict
    )

    def visit(
        self, node: Any, path: Path = (), field: Field | None = None, header: Header | None = None
    ) -> Any:
        """`field` names the node, and `header` the cells of any row in it."""
        kind = type(node)
        if header and node is header.source:
            header = None
        if kind is list:
            return self._items(node, path, field, header)
        if kind is dict:
            if len(node) == 1 and _TAG.fullmatch(str(tag := next(iter(node)))):
                return self._tagged(tag, node[tag], path, field, header)
            return dict(self._pairs([*node], [*node.values()], path, field, header))
        if kind is Answer:
            name = node.name or (node.columns[0] if len(node.columns) == 1 else None)
            field = self.labels.named(name, guessed=True)
            return self.visit(node.tree, path, field, self.labels.columns(node.columns))
        if node is None or kind is bool:
            return node
        if field and _hides_all(field):
            return self.hide(str(node), field)
        if kind is str:
            return self.scrub(node, field, header)
        if kind is int and abs(node) > (_LARGEST_COUNT if field else _LARGEST_BY_CHANCE):
            return self._as_a_whole(node, None if field and field.guessed else field) or node
        return node

    def _items(
        self, node: list[Any], path: Path, field: Field | None, header: Header | None
    ) -> list[Any]:
        fields: list[Field | None]
        if field and (_hides_all(field) or field.revealed):
            fields, header = [None] * len(node), None
        elif header and header.fits(node) and not is_table(node):
            fields, header = self.labels.of_list(node, header), None
        else:
            fields, header = self.labels.of_list(node), self.labels.header_of(node) or header
            if self.labels.is_command(node):  # whose flags are read as its line's would be
                words = self.scrub("\x1f".join(node), None, None).split("\x1f")
                node = words if len(words) == len(node) else node
        # Loops, as a comprehension costs one more stack frame a level on Python 3.11.
        items = []
        for start in range(0, len(node), _BATCH):
            batch, named = node[start : start + _BATCH], fields[start : start + _BATCH]
            if len(node) > _FEW and not (field or header or any(named)) and self._is_clean(batch):
                items += batch
                continue
            for item, own in zip(batch, named, strict=True):
                items.append(self.visit(item, path, own or field, header))
        return items

    def _is_clean(self, batch: list[Any]) -> bool:
        try:
            return not self.worth(msgspec.json.encode(batch))
        except (TypeError, ValueError):
            return False

    def _pairs(
        self,
        keys: list[Any],
        items: list[Any],
        path: Path,
        above: Field | None,
        header: Header | None,
        *,
        fixed: bool = False,
    ) -> Iterator[tuple[Any, Any]]:
        """The keys of a dict are data too, unless they are `fixed` by a class."""
        names = [key if type(key) is str else text_of(key) or _number(key) for key in keys]
        shape = (fixed, *path[len(path) - self.rules.dots :], *names)
        if shape not in self._shapes or names != keys:  # rows repeat their keys
            rules = [self.rules.field((*path, name)) for name in names]
            self._shapes[shape] = rules, keys if fixed else self._keys(keys, rules)
        rules, keys = self._shapes[shape] if names == keys else self._shapes.pop(shape)
        fields = self.labels.of_record(names, items, path, above)
        if not _CONTAINERS.isdisjoint(map(type, items)):
            header = self.labels.header_among(items) or header
        visited = []
        for name, item, rule, field in zip(names, items, rules, fields, strict=True):
            if above and (_hides_all(above) or (above.revealed and not rule)):
                field = above
            elif rule:
                field = rule
            elif type(item) is str and (bearer := item[1:7] == "earer " and _bearer(name, item)):
                hides = not (field and field.revealed)
                item = bearer["scheme"] + self.hide(bearer["secret"], CREDENTIAL) if hides else item
            rows = header if header and holds_rows(name) else None
            visited.append(self.visit(item, (*path, name), field, rows))
        return zip(keys, visited, strict=True)

    def _keys(self, keys: list[Any], rules: list[Field | None]) -> list[Any]:
        visited, taken = [], set()
        for place, (key, rule) in enumerate(zip(keys, rules, strict=True)):
            hidden = key if rule else self.visit(key)
            if hidden != key and type(hidden) is str:
                if hidden in taken:  # two secrets can share a placeholder, and both must stay
                    hidden += str(place)
                taken.add(hidden)
            visited.append(hidden)
        return visited

    def _tagged(
        self, tag: str, payload: Any, path: Path, field: Field | None, header: Header | None
    ) -> Any:
        if tag == "!pydantic.secret" and not (field and (field.ruled or field.revealed)):
            field = CREDENTIAL
        if tag in _NAMES or tag in _SCALARS:
            visited = payload
            scalar = tag in _SCALARS and not _hides_all(field)
            if scalar and (placeholder := self._as_a_whole(payload, field)):
                return placeholder
        elif tag == "!dict" and type(payload) is list and all(map(_is_pair, payload)):
            keys, items = [key for key, _ in payload], [item for _, item in payload]
            visited = [*map(list, self._pairs(keys, items, path, field, header))]
        elif tag in _PARTS and type(payload) is list:
            visited = []
            for part, kind in zip(payload, _PARTS[tag].ljust(len(payload), "d"), strict=False):
                if kind == "f" and type(part) is dict:
                    pairs = self._pairs([*part], [*part.values()], path, field, header, fixed=True)
                    visited.append(dict(pairs))
                else:
                    visited.append(part if kind == "n" else self.visit(part, path, field))
        else:
            visited = self.visit(payload, path, field, header)
        if _hides_all(field) and tag not in _KEEP_TYPE:
            return self.hide(payload if type(payload) is str else json.dumps(payload), field)
        match tag, visited:
            case "!pydantic.url", [_, str(text)] if visited != payload and not _is_url(text):
                return text
        return {tag: visited}

    def _as_a_whole(self, scalar: Any, field: Field | None) -> str | None:
        text = self.scrub(str(scalar), field, None) if type(scalar) in (str, int) else ""
        return text if PLACEHOLDER.fullmatch(text) else None


def _hides_all(field: Field | None) -> TypeGuard[Field]:
    return field is not None and (field.ruled or field is CREDENTIAL)


def _is_pair(item: object) -> bool:
    return type(item) is list and len(item) == 2


def _number(key: object) -> str:
    """As a data frame numbers its rows."""
    return str(key) if type(key) is int else ""


def _is_url(text: str) -> bool:
    from pydantic_core import MultiHostUrl

    try:
        MultiHostUrl(text)
    except ValueError:
        return False
    return True


def _bearer(name: str, item: str) -> re.Match[str] | None:
    return BEARER_HEADER.fullmatch(item) if name.lower() in _AUTHORIZATION else None

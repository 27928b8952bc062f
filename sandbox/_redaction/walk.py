"""Visiting the data in a stored tree, so that what is redacted can still be loaded."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from sandbox._redaction.labels import Answer, Header, Labels, cells_of, hides_all, text_of
from sandbox._redaction.looks import BEARER_HEADER
from sandbox._redaction.placeholders import PLACEHOLDER
from sandbox._redaction.rules import CREDENTIAL, Field, Path

_TAG = re.compile(r"![a-z][a-z0-9.]*")
# These hold names from the program, or pixels, and no text.
_NAMES = re.compile(
    r"!(?:enum|flag|float|timezone|zoneinfo|\w+\.(?:tz|offset|zoned?|dtype)|decimal\.signal|pil\.image)"
)
# No placeholder fits inside these, so one stands for the whole value or for none of it.
_SCALARS = re.compile(
    r"!(?:int|decimal|fraction|complex|range|uuid|ip\w+|date|time|datetime|timedelta"
    r"|bson\.(?:objectid|decimal128|int64|datetimems|timestamp)|pydantic\.bytesize"
    r"|asyncpg\.uuid|pandas\.(?:timestamp|period))"
)
# Under a named field these keep their type, and any other tagged value becomes a placeholder.
_KEEPS_TYPE = re.compile(
    r"!(?:bytes|tuple|dict|ordereddict|mappingproxy|namespace|bson\.son|dataclass|attrs"
    r"|namedtuple|model|pydantic\.secret)"
)
# A payload's parts, where not all are data: n for names, f for a class's fields, d for data.
_PARTS = {"!namedtuple": "nff", "!model": "nfndf", "!exception": "ndf", "!defaultdict": "dn"}
_PARTS |= dict.fromkeys(("!dataclass", "!attrs", "!postgres"), "nf")
_PARTS |= dict.fromkeys(("!lost", "!custom", "!pydantic.secret", "!pydantic.url"), "n")
_NOT_ROWS = re.compile(r"(?i)type|label|width|index|null|format|desc|title")
_LARGEST_BY_CHANCE = 99_999
_LARGEST_COUNT = 99  # {"password": 0} is a projection
_BATCH, _FEW = 64, 8
_TEXT, _CONTAINERS = frozenset({str}), frozenset({list, dict})


class Walk:
    """`hide` replaces a value that a rule names, and `scrub` searches all other text.

    `worth` is the quick look that lets the walk pass over most of a long list.
    """

    def __init__(
        self,
        labels: Labels,
        hide: Callable[[str, Field], str],
        scrub: Callable[[str, Field | None, Header | None], str],
        worth: Callable[[bytes], bool],
    ) -> None:
        self._labels, self._hide, self._scrub, self._worth = labels, hide, scrub, worth
        self._keys: dict[tuple[str, ...], list[Any]] = {}  # as redacted, since rows repeat theirs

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
            field = self._labels.named(node.name, guessed=True)
            return self.visit(node.tree, path, field, self._labels.header(node.columns))
        if field and hides_all(field) and node is not None and kind is not bool:
            return self._hide(str(node), field)
        if kind is str:
            if node[1:7] == "earer " and not (field and field.revealed):
                bearer = BEARER_HEADER.fullmatch(f"{path[-1] if path else ''}: {node}")
                node = node[:7] + self._hide(node[7:], CREDENTIAL) if bearer else node
            return self._scrub(node, field, header)
        if kind is int and abs(node) > (_LARGEST_COUNT if field else _LARGEST_BY_CHANCE):
            return self._as_a_whole(node, None if field and field.guessed else field) or node
        return node

    def _items(
        self, node: list[Any], path: Path, field: Field | None, header: Header | None
    ) -> list[Any]:
        labels, fields = self._labels, list[Field | None]()
        if field and (hides_all(field) or field.revealed):
            fields, header = [None] * len(node), None
        elif header and header.fits(node) and not _is_table(node):
            fields, header = labels.of_list(node, header), None
        else:
            own = labels.first_row(node)
            if not own and len(node) <= 3 and any(map(_is_table, node)):  # `return columns, rows`
                own = labels.header_among(node, depth=0)
            fields, header = labels.of_list(node), own or header
            if all(type(item) is str for item in node) and any(item[:1] == "-" for item in node):
                words = self._scrub("\v".join(node), None, None).split("\v")  # a command's
                node = words if len(words) == len(node) else node
        # Loops, as a comprehension costs one more stack frame a level on Python 3.11.
        items = []
        for start in range(0, len(node), _BATCH):
            batch, named = node[start : start + _BATCH], fields[start : start + _BATCH]
            if len(node) > _FEW and not (field or header or any(named)) and self._is_clean(batch):
                items += batch
                continue
            for item, name in zip(batch, named, strict=True):
                items.append(self.visit(item, path, name or field, header))
        return items

    def _is_clean(self, batch: list[Any]) -> bool:
        with suppress(TypeError, ValueError):
            return not self._worth(msgspec.json.encode(batch))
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
    ) -> "zip[tuple[Any, Any]]":
        """The keys of a dict are data too, unless they are `fixed` by a class."""
        names = keys
        if not _TEXT.issuperset(map(type, keys)):  # a data frame numbers its rows
            names = [str(key) if type(key) is int else text_of(key) or "" for key in keys]
        fields = self._labels.of_record(names, items, path, above)
        if not (fixed or names is keys):
            keys = self._visited(keys, names, path)
        elif not (fixed or (keys := self._keys.get(shape := tuple(names), []))):
            keys = self._keys[shape] = self._visited(names, names, path)
        if not _CONTAINERS.isdisjoint(map(type, items)):
            header = self._labels.header_among(items) or header
        visited = []
        for name, item, field in zip(names, items, fields, strict=True):
            rows = header and (None if _NOT_ROWS.search(name) else header)
            visited.append(self.visit(item, (*path, name), field, rows))
        return zip(keys, visited, strict=True)

    def _visited(self, keys: list[Any], names: list[str], path: Path) -> list[Any]:
        visited, taken = [], set()
        for place, (key, name) in enumerate(zip(keys, names, strict=True)):
            hidden = key if self._labels.rules.field(name, path) else self.visit(key)
            if hidden != key and type(hidden) is str:
                hidden += str(place) * (hidden in taken)  # two secrets can share a placeholder
                taken.add(hidden)
            visited.append(hidden)
        return visited

    def _tagged(
        self, tag: str, payload: Any, path: Path, field: Field | None, header: Header | None
    ) -> Any:
        if tag == "!pydantic.secret" and not (field and (field.ruled or field.revealed)):
            field = CREDENTIAL
        if _NAMES.fullmatch(tag) or _SCALARS.fullmatch(tag):
            visited = payload
            scalar = _SCALARS.fullmatch(tag) and not hides_all(field)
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
        if field and hides_all(field) and not _KEEPS_TYPE.fullmatch(tag):
            return self._hide(payload if type(payload) is str else json.dumps(payload), field)
        match tag, visited:
            case "!pydantic.url", [_, str(text)] if visited != payload and not _is_url(text):
                return text
        return {tag: visited}

    def _as_a_whole(self, scalar: Any, field: Field | None) -> str | None:
        text = self._scrub(str(scalar), field, None) if type(scalar) in (str, int) else ""
        return text if PLACEHOLDER.fullmatch(text) else None


def _is_table(node: object) -> bool:
    return bool(rows := cells_of(node)) and all(map(cells_of, rows[:3]))


def _is_pair(item: object) -> bool:
    return type(item) is list and len(item) == 2


def _is_url(text: str) -> bool:
    from pydantic_core import MultiHostUrl

    with suppress(ValueError):
        return bool(MultiHostUrl(text))
    return False

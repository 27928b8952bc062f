"""What gives a value its name: its key, its column's header, a name beside it, or a look-up."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from sandbox._redaction.names import (
    DESCRIBES,
    given_by,
    is_cursor,
    looks_secret,
    name_in,
    test_for,
    test_of_field,
)
from sandbox._redaction.rules import CREDENTIAL, Field, Path, Rules

Fields = list[Field | None]

_NAMING = frozenset({"name", "Name", "key", "Key", "id"})  # of one thing, not of several
_PAGING = ("page", "paging", "pagination", "cursor", "next")
_VALUE = re.compile(r"(?i).*values?|val|v")
_HOLDS = re.compile(
    rf"{_VALUE.pattern}|(?:new_?)?(?:text|contents?|data|input|keys|string|s|default|value_?string|setting)"
)
# Under a credential's name, these keys hold it rather than describe it.
_HOLDS_IT = re.compile(
    rf"{_HOLDS.pattern}|\$\w+|\d+|old|new|before|after|from|to|current|previous|plain.*|raw|result|stdout"
)
_ABOUT = re.compile(r"(?i)q|.*query|title|subject|topic|category|tag|word|term|action|event|status")
_SELECTOR = re.compile(r"(?i).*selector|locator|xpath|css|element")
_LABELS = re.compile(r"(?i).*(?:name|key|var|variable|field|label|option|param|property|question)")
_NAME = re.compile(r"(?:(?:[^\W\d]|[#\ufeff])[\w./#()-]*(?: [\w./#()-]+){0,3})?")
NO_NAME = re.compile(r"[A-Z]\w*\d|\d\W?[A-Za-z]{2}|[A-Za-z]\W\d|[!@#$%^&*]")
_USUAL_COLUMN = re.compile(r"(?i).*(?:id|name|user|mail|login|host|account|service|role|value)")
_SEARCHES = re.compile(r"(?i)search|grep|list|translat|define|explain|help|docs|click|delete")
_STATEMENT = re.compile(r"(?i)\s*(?:select|with|insert|update|delete|create|alter)\b")


class Header(NamedTuple):
    """The names of a table's columns."""

    names: Sequence[str]
    sure: bool = True  # and not, perhaps, a first row of data
    source: object = None  # the node that spells them, which is no row
    ragged: bool = False  # a row may lack its last cells, as a spreadsheet's does

    def fits(self, cells: Sequence[object]) -> bool:
        return len(cells) == len(self.names) or (self.ragged and len(cells) < len(self.names))


@dataclass(frozen=True, slots=True)
class Answer:
    """A result's tree, with what its call says of it. Redacting it gives the bare tree."""

    tree: Any
    name: str | None
    columns: list[str]


def answer(tool: str, args: Any, result: Any) -> Any:
    """The result, as an `Answer` if the tool's name or an argument may label it."""
    given = [item for v in args.values() for item in (v if type(v) is list else [v])]
    texts = [item for item in given if type(item) is str]
    columns = next(filter(None, map(_selected, texts)), [])
    sets_one = len(texts) > 1 and any(map(_HOLDS.fullmatch, args))  # and says how that went
    names = () if sets_one or _SEARCHES.search(tool) else filter(None, map(name_of, texts))
    name = next(iter(names), given_by(tool) if type(result) is str else None)
    name = name or (columns[0] if len(columns) == 1 else None)
    return Answer(result, name, columns) if name or columns else result


class Labels:
    """Gives each value in a record or a list the `Field` that it lies in, if any."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._by_keys: dict[tuple[object, ...], tuple[Fields, bool]] = {}

    def named(self, name: str | None, *, guessed: bool = False) -> Field | None:
        if not name or self.rules.revealed(name):
            return Field(name, revealed=True) if name else None
        tells = test_of_field(name) or is_cursor(name)
        return self.rules.field(name) or (Field(name, guessed=guessed) if tells else None)

    def of_record(
        self,
        keys: Sequence[str],
        values: Sequence[Any],
        path: Path = (),
        above: Field | None = None,
        *,
        sure: bool = True,
    ) -> Fields:
        if (shape := (sure, path[-1 - self.rules.dots :], *keys)) not in self._by_keys:
            paged = path and path[-1] in _PAGING
            by_key = [
                self.rules.field(key, path)
                or (None if paged else self.named(key, guessed=not sure))
                for key in keys
            ]
            tells = (_HOLDS, _SELECTOR, *[_LABELS] * (len(keys) <= 4))
            may_label = any(any(map(pattern.fullmatch, keys)) for pattern in tells)
            self._by_keys[shape] = by_key, may_label  # for the next row
        fields, may_label = self._by_keys[shape]
        if not above:
            return self._beside(keys, values, fields) if may_label else fields
        if hides_all(above) or above.revealed:
            return [own if above.revealed and own and own.ruled else above for own in fields]
        several = above.name[-1] in "sS" and not above.guessed and _NAMING.isdisjoint(keys)
        held = (above if several or _HOLDS_IT.fullmatch(key) else None for key in keys)
        return [own or field for own, field in zip(fields, held, strict=True)]

    def _beside(self, keys: Sequence[str], values: Sequence[Any], fields: Fields) -> Fields:
        """As in {"name": "DB_PASSWORD", "value": ...}, or a selector and what to type there."""
        for by, value in zip(keys, values, strict=True):
            if (name := name_of(value)) and not (_HOLDS.fullmatch(by) or _ABOUT.fullmatch(by)):
                break
        else:
            return fields
        selects, fields = bool(_SELECTOR.fullmatch(by)), list(fields)
        is_open = (selects or _LABELS.fullmatch(by)) and not any(map(_HOLDS.fullmatch, keys))
        for place, (key, value, own) in enumerate(zip(keys, values, fields, strict=True)):
            if _HOLDS.fullmatch(key) and not (own and (own.revealed or own.ruled)):
                sure = selects or (by.lower().endswith(("name", "key")) and _VALUE.fullmatch(key))
                fields[place] = self.named(name, guessed=not sure)
            elif is_open and key != by and not (own or DESCRIBES.fullmatch(key)):
                may_be = selects or looks_secret(text_of(value) or "")
                fields[place] = self.named(name, guessed=True) if may_be else None
        return fields

    def of_list(self, values: Sequence[Any], header: Header | None = None) -> Fields:
        """By a header; else each name labels what follows it, as in a list of HTTP headers."""
        if header and header.fits(values):
            return self.of_record(header.names[: len(values)], values, sure=header.sure)
        fields: Fields = [None] * len(values)
        is_rows = len(values) > 64 and text_of(values[0]) is None
        for place, (label, value) in enumerate(
            pairwise(() if is_rows else map(text_of, values)), 1
        ):
            if not (value and (name := name_of(label))) or value[0] == "-":
                continue
            if label[0] in "-#":  # a flag or a selector
                fields[place] = self.named(name)
            elif len(values) > 2:
                is_value = place % 2 and not len(values) % 2 and NO_NAME.search(value)
                fields[place] = self.named(name, guessed=True) if is_value else None
            # In ["password", "created_at"] both are names.
            elif re.search("[^A-Za-z_ -]", value) or (name.isupper() and not value.isupper()):
                fields[place] = self.named(name)
        return fields

    def first_row(self, rows: list[Any]) -> Header | None:
        """The header of a table whose first row of names is one."""
        for row in rows[:3]:
            names = [text_of(cell) for cell in cells_of(row)]
            if len(names) > 1 and all(n is not None and _NAME.fullmatch(n) for n in names):
                usual = any(_USUAL_COLUMN.fullmatch(n) and not test_for(n) for n in names)
                # Pairs, as in [("Authorization", ...), ("Accept", ...)], have no header.
                firsts = (str(text_of(cell)) for row in rows[:3] for cell in cells_of(row)[:1])
                paired = len(names) == 2 and test_for(names[0]) and not usual
                paired = paired and not any(map(NO_NAME.search, firsts))
                return None if paired else self.header(names, usual, row, ragged=True)
        return None

    def header_among(self, nodes: Iterable[Any], depth: int = 3) -> Header | None:
        """The names of columns in one of these parts, which are then those of the other parts."""
        for node in nodes:
            found = None
            if type(node) is str:
                found = self.header(_parameters(node))
            elif cells := cells_of(node):
                if _column(cells[0]) is not None and None not in (names := [*map(_column, cells)]):
                    found = self.header(names, True, node)
            elif type(node) is dict and depth:
                found = self.header_among(node.values(), depth - 1)
            if found:
                return found
        return None

    def header(
        self, names: list[Any], sure: bool = True, source: object = None, *, ragged: bool = False
    ) -> Header | None:
        tells = any(self.named(name) or _VALUE.fullmatch(name) for name in names)
        return Header(names, sure, source, ragged) if tells else None


def hides_all(field: Field | None) -> bool:
    return field is not None and (field.ruled or field is CREDENTIAL)


def name_of(node: object) -> str | None:
    return name_in(text) if (text := text_of(node)) and len(text) <= 120 else None


def text_of(node: object) -> Any:
    """What a key or a label says. Redis gives its own as bytes, and DynamoDB under "S"."""
    match node:
        case str(text) | {"!bytes": str(text)} | {"S": str(text)} | {"!enum": [_, str(text)]}:
            return text
    return None


def cells_of(node: object) -> list[Any]:
    cells = node.get("!tuple") if type(node) is dict else node
    return cells if type(cells) is list else []


def _column(node: Any) -> Any:
    """A column's name, alone or in a description such as a cursor's."""
    if cells := cells_of(node):
        node = cells[0]
    elif type(node) is dict and "!bytes" not in node:
        fields = node["!namedtuple"][1] if "!namedtuple" in node else node
        keys = (key for key in fields if re.fullmatch(r"(?i)(?:column_?)?name|label|id", key))
        node = fields.get(min(keys, key=lambda key: "name" not in key.lower(), default=""))
    return text if (text := text_of(node)) is None or len(text) <= 120 else None


def _selected(sql: str) -> list[str]:
    """The columns of a query's result."""
    if not _STATEMENT.match(sql):
        return []
    for _ in range(8):
        sql = re.sub(r"'[^']*'|\([^()]*\)", " ", sql)
    listed = re.search(r"(?is)\b(?:select|returning)\b(.*?)(?:\bfrom\b|$)", sql)
    columns = [re.findall(r"\w+", item) or [""] for item in listed[1].split(",")] if listed else []
    return [next(filter(test_for, words), words[-1]) for words in columns]


def _parameters(sql: str) -> list[str]:
    """The column that each of a statement's parameters is for."""
    if not _STATEMENT.match(sql):
        return []
    mark = r"\?|%s|[$:]\d+"
    if insert := re.search(r"(?is)\(([^()]*)\)\s*values\s*\(((?:[^()]|\([^()]*\))*)\)", sql):
        given = re.findall(r"(?:[^,(]|\([^()]*\))+", insert[2])
        pairs = zip(insert[1].split(","), given, strict=False)
        return [name.strip(' \n"`') for name, value in pairs if re.search(mark, value)]
    return re.findall(rf"""\b(\w*)["`]?[\s=<>!(]{{0,9}}(?:{mark})""", sql)

"""What gives a value its name: its key, its column's header, a name beside it, or a look-up."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from sandbox._redaction.names import WIDGETS, is_cursor, test_for
from sandbox._redaction.rules import Field, Path, Rules

_NAMING = frozenset({"name", "Name", "key", "Key", "id"})  # of one thing, not of several
_PAGING = ("page", "paging", "pagination", "cursor", "next")
_VALUE = re.compile(r"(?i).*values?|val|v")
_TEXT = re.compile(r"(?i)(?:new_?)?(?:text|content|contents|data|input|keys|string|s|default)")
# Under a credential's name, these keys hold it rather than describe it.
_HOLDING = re.compile(
    r"(?i)\$\w+|\d+|old|new|before|after|from|to|current|previous|plain.*|raw|result|stdout"
)
_ABOUT = re.compile(r"(?i)q|.*query|title|subject|topic|category|tag|word|term|action|event|status")
_SELECTOR = re.compile(r"(?i).*selector|locator|xpath|css|element")
_PLACE = re.compile(r"(?i).*(?:ref|frame|page|tab|session|id|url|type|name|state|error)")
_NAME = re.compile(r"(?:(?:[^\W\d]|[#\ufeff])[\w./#()-]*(?: [\w./#()-]+){0,3})?")
# Of several words, only those that can't be a title, as "The Secret" is.
_LABEL = re.compile(
    r"(?i)[\w.$-]+(?::[\w.-]+)*|(?:\w+ ){0,2}(?:password|(?:api|access|client|secret|auth) \w+)"
)
NO_NAME = re.compile(r"[A-Z]\w*\d|\d\W?[A-Za-z]{2}|[A-Za-z]\W\d|[!@#$%^&*]")
_PLAIN_NAME = re.compile(r"[A-Za-z_ -]*")
_USUAL_COLUMN = re.compile(r"(?i).*(?:id|name|user|mail|login|host|account|service|role|value)")
_NOT_ROWS = re.compile(r"(?i)type|label|width|index|null|format|desc|title")
_SEARCHES = re.compile(r"(?i)search|grep|list|translat|define|explain|help|docs|click|delete")
_GETS = re.compile(r"(?i)get|read|fetch|show|reveal|generate|create|new|issue|rotate")
_NO_ANSWER = re.compile(
    r"(?i)ok|done|set|unset|success\w*|[a-z]+ed|(?:in)?(?:valid|correct|visible)|unknown|missing"
    r"|(?:.*[ _])?(?:not|no|error|denied)(?:[ _:].*)?|\S+\.[a-z]{2,4}|[\[{].*|(?s:.*\n.*)"
)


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
    names = [] if _SEARCHES.search(tool) else [*filter(None, map(name_in, texts))]
    if any(map(_holds, args)) and len(texts) > 1:  # it sets one, and the result says how that went
        names = []
    name = next(iter(names), given_by(tool) if type(result) is str else None)
    return Answer(result, name, columns) if name or columns else result


@lru_cache(maxsize=1024)
def given_by(tool: str) -> str | None:
    """The credential that a tool's name says it may return, as text on its own."""
    if test_for(tool) and _GETS.search(tool):
        return tool
    logs_in = re.search(r"(?i)(?:log|sign)[_-]?[io]n|authenticate", tool)
    return "token" if logs_in or test_for(tool) else None


def name_in(text: object) -> str | None:
    """The credential's name that a short text is, or ends in, as a selector or a path does."""
    return _name_in(text) if type(text) is str and len(text) <= 120 else None


@lru_cache(maxsize=4096)
def _name_in(text: str) -> str | None:
    bare = re.sub(rf"(?i)(?:[\W_]*(?:{WIDGETS}))?\W*$", "", text)
    name = re.split(r"""[="#/(\[]|(?<!\w)'| [.>]""", bare)[-1].strip(" .-:")
    return name if _LABEL.fullmatch(name) and "://" not in text and test_for(name) else None


def may_be_meant(value: str, name: str) -> bool:
    """Whether a value that is only next to a name may be its secret, and not a word about it."""
    if _NO_ANSWER.fullmatch(value) or name.lower() in value.lower().split():
        return False
    if " " in value:
        return name.isupper()
    return not value.isalpha() or len(value) >= 8 or name.isupper() or not name.isalpha()


class Labels:
    """Gives each value in a record or a list the `Field` that it lies in, if any."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._by_keys: dict[tuple[object, ...], tuple[list[Field | None], bool]] = {}

    def named(self, name: str | None, *, guessed: bool = False) -> Field | None:
        if not name:
            return None
        if self._rules.revealed(name):
            return Field(name, ruled=False, revealed=True)
        found = self._rules.field((name,))
        tells = test_for(name) or is_cursor(name)
        return found or (Field(name, ruled=False, guessed=guessed) if tells else None)

    def of_record(
        self,
        keys: Sequence[str],
        values: Sequence[Any],
        path: Path = (),
        above: Field | None = None,
        *,
        sure: bool = True,
    ) -> list[Field | None]:
        if (shape := (sure, *keys)) not in self._by_keys:  # rows repeat theirs
            by_key = [self.named(key, guessed=not sure) for key in keys]
            self._by_keys[shape] = by_key, any(_holds(k) or _SELECTOR.fullmatch(k) for k in keys)
        fields, may_label = self._by_keys[shape]
        if path and path[-1] in _PAGING:
            fields = [field if field and field.ruled else None for field in fields]
        if above:
            several = above.name[-1] in "sS" and not above.guessed and _NAMING.isdisjoint(keys)
            return [
                field or (above if several or _holds(key) or _HOLDING.fullmatch(key) else None)
                for key, field in zip(keys, fields, strict=True)
            ]
        return self._beside(keys, values, fields) if may_label else fields

    def _beside(
        self, keys: Sequence[str], values: Sequence[Any], fields: list[Field | None]
    ) -> list[Field | None]:
        """As in {"name": "DB_PASSWORD", "value": ...}, or a selector and what to type there."""
        for by, value in zip(keys, values, strict=True):
            if not (_holds(by) or _ABOUT.fullmatch(by)) and (name := name_in(text_of(value))):
                break
        else:
            return fields
        selects, fields = bool(_SELECTOR.fullmatch(by)), list(fields)
        names_it = by.lower().endswith(("name", "key"))
        for place, (key, own) in enumerate(zip(keys, fields, strict=True)):
            if _holds(key) and not (own and own.revealed):
                sure = selects or (names_it and _VALUE.fullmatch(key))
                fields[place] = self.named(name, guessed=not sure)
            elif selects and key != by and not (_PLACE.fullmatch(key) or any(map(_holds, keys))):
                fields[place] = own or self.named(name, guessed=True)
        return fields

    def of_list(self, values: Sequence[Any], header: Header | None = None) -> list[Field | None]:
        """By a header; else each name labels what follows it, as in a list of HTTP headers."""
        if header and header.fits(values):
            return self.of_record(header.names[: len(values)], values, sure=header.sure)
        fields: list[Field | None] = [None] * len(values)
        if len(values) > 64 and text_of(values[0]) is None:  # rows
            return fields
        for place, (label, value) in enumerate(pairwise(map(text_of, values)), 1):
            if not ((name := name_in(label)) and value) or value[0] == "-":
                continue
            if label[0] in "-#":  # a flag or a selector
                fields[place] = self.named(name)
            elif len(values) > 2:
                is_value = place % 2 and not len(values) % 2 and NO_NAME.search(value)
                fields[place] = self.named(name, guessed=True) if is_value else None
            # In ["password", "created_at"] both are names.
            elif not _PLAIN_NAME.fullmatch(value) or (name.isupper() and not value.isupper()):
                fields[place] = self.named(name)
        return fields

    def is_command(self, items: list[Any]) -> bool:
        return all(type(item) is str for item in items) and any(item[:1] == "-" for item in items)

    def header_of(self, items: list[Any]) -> Header | None:
        """A list's first row; or, as in `return columns, rows`, one of its few parts."""
        found = self.first_row(items[:3])
        if not found and len(items) <= 3 and any(map(is_table, items)):
            return self.header_among(items, depth=0)
        return found

    def first_row(self, rows: list[Any]) -> Header | None:
        """The header of a table whose first row of names is one."""
        for row in rows:
            names = [text_of(cell) for cell in cells_of(row)]
            if len(names) > 1 and all(n is not None and _NAME.fullmatch(n) for n in names):
                usual = any(_USUAL_COLUMN.fullmatch(n) and not test_for(n) for n in names)
                # Pairs, as in [("Authorization", ...), ("Accept", ...)], have no header.
                firsts = (str(text_of(cell)) for row in rows for cell in cells_of(row)[:1])
                paired = len(names) == 2 and test_for(names[0]) and not usual
                paired = paired and not any(map(NO_NAME.search, firsts))
                return None if paired else self._header(names, usual, row, ragged=True)
        return None

    def header_among(self, nodes: Iterable[Any], depth: int = 3) -> Header | None:
        """The names of columns in one of these parts, which are then those of the other parts."""
        for node in nodes:
            found = None
            if type(node) is str:
                found = self.columns(_parameters(node))
            elif cells := cells_of(node):
                if _column(cells[0]) is not None and None not in (names := [*map(_column, cells)]):
                    found = self._header(names, True, node)
            elif type(node) is dict and depth:
                found = self.header_among(node.values(), depth - 1)
            if found:
                return found
        return None

    def columns(self, names: list[str]) -> Header | None:
        return self._header(names, True, None)

    def _header(
        self, names: list[Any], sure: bool, source: object, *, ragged: bool = False
    ) -> Header | None:
        tells = any(self.named(name) or _VALUE.fullmatch(name) for name in names)
        return Header(names, sure, source, ragged) if tells else None


def holds_rows(key: str) -> bool:
    """Whether a part that is as long as a table's header may be a row of it."""
    return not _NOT_ROWS.search(key)


def is_table(node: object) -> bool:
    return bool(rows := cells_of(node)) and all(map(cells_of, rows[:3]))


def text_of(node: object) -> Any:
    """What a key or a label says. Redis gives its own as bytes."""
    if type(node) is not dict:
        return node if type(node) is str else None
    match node:
        case {"!bytes": str(text)} | {"!enum": [_, str(text)]}:
            return text
    return None


def cells_of(node: object) -> list[Any]:
    cells = node.get("!tuple") if type(node) is dict else node
    return cells if type(cells) is list else []


@lru_cache(maxsize=4096)
def _holds(key: str) -> bool:
    return bool(_VALUE.fullmatch(key) or _TEXT.fullmatch(key))


def _column(node: Any) -> str | None:
    """A column's name, alone or in a description such as a cursor's."""
    if cells := cells_of(node):
        node = cells[0]
    elif type(node) is dict and "!bytes" not in node:
        fields = node["!namedtuple"][1] if "!namedtuple" in node else node
        keys = (key for key in fields if re.fullmatch(r"(?i)(?:column_?)?name|label|id", key))
        node = fields.get(min(keys, key=lambda key: "name" not in key.lower(), default=""))
    text = text_of(node)
    return text if text is not None and len(text) <= 120 else None


def _selected(sql: str) -> list[str]:
    """The columns of a query's result."""
    if not re.match(r"(?i)\s*(?:select|with|insert|update|delete)\b", sql):
        return []
    for _ in range(8):
        sql = re.sub(r"'[^']*'|\([^()]*\)", " ", sql)
    listed = re.search(r"(?is)\b(?:select|returning)\b(.*?)(?:\bfrom\b|$)", sql)
    columns = [re.findall(r"\w+", item) or [""] for item in listed[1].split(",")] if listed else []
    return [next(filter(test_for, words), words[-1]) for words in columns]


def _parameters(sql: str) -> list[str]:
    """The column that each of a statement's parameters is for."""
    if not re.match(r"(?i)\s*(?:select|insert|update|delete|create|alter)\b", sql):
        return []
    mark = r"\?|%s|[$:]\d+"
    if insert := re.search(r"(?is)\(([^()]*)\)\s*values\s*\(((?:[^()]|\([^()]*\))*)\)", sql):
        given = re.findall(r"(?:[^,(]|\([^()]*\))+", insert[2])
        pairs = zip(insert[1].split(","), given, strict=False)
        return [name.strip(' \n"`') for name, value in pairs if re.search(mark, value)]
    return re.findall(rf"""\b(\w*)["`]?[\s=<>!(]{{0,9}}(?:{mark})""", sql)

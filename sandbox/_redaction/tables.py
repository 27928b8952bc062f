"""Tables in text: CSV, Markdown, a database shell's, HTML, and rows as Python or SQL spell them."""

import re
from collections.abc import Iterator
from itertools import filterfalse, groupby
from typing import NamedTuple

from sandbox._redaction.labels import NO_NAME, Header, Labels
from sandbox._redaction.rules import Field


class Cell(NamedTuple):
    start: int
    end: int
    text: str


Table = list[list[Cell]]

_RULE = re.compile(r"[\s|:=+─━┼╇-]*")
_QUOTED = r"""[bNE]?(?:'(?:[^'\\\n]|\\.|'')*+'|"(?:[^"\\\n]|\\.)*+")"""
_ITEM = re.compile(rf"""{_QUOTED}|[\w.$+-]++(?:\([^()]*\))?+""")
_ROW = re.compile(rf"[(\[]((?:\s*+(?:{_ITEM.pattern})\s*+,?)++)\s*+[)\]]")
_BETWEEN_ROWS = re.compile(r"(?i)[^\w;]*+(?:values|rows|data)?[^\w;]*+")


def labelled_in(text: str, labels: Labels, header: Header | None) -> Iterator[tuple[Cell, Field]]:
    """Each cell that has a name. `header` is for a table that has none of its own."""
    fewest = 1 if header or "FROM stdin" in text else 2
    for table in *_delimited(text, fewest), *_aligned(text), *_marked_up(text), *_bracketed(text):
        rows = [[cell.text for cell in row] for row in table]
        own = labels.first_row(rows[:3]) if rows[1:] else None
        if rows[1:] and len(rows[0]) == 1 and not rows[0][0].istitle():
            own = Header(rows[0], sure=False, source=rows[0]) if labels.named(rows[0][0]) else None
        elif rows and rows[0] and text.endswith(" FROM stdin;\n", 0, start := table[0][0].start):
            listed = text[text.rfind("(", 0, start) : start].partition(")")[0]  # as pg_dump does
            own = labels.columns(re.findall(r"\w+", listed))
        for cells, row in zip(table, rows, strict=True):
            if not (own and row is own.source):
                fields = labels.of_list(row, own or header)
                yield from ((c, f) for c, f in zip(cells, fields, strict=True) if c.end and f)


def _delimited(text: str, fewest: int) -> Iterator[Table]:
    for mark in (mark for mark in ",;\t|│" if mark in text):
        marks = "│┃" if mark == "│" else mark
        rows: Table = [[]]
        edge, escape = ("", "") if mark in ",;\t" else ("[ *`]*+", r"\\.|")
        quoted = rf'"((?:[^"]|"")*+)"(?=[ \r]*(?:[{marks}\n]|\Z))'
        cell = rf"{edge}(?:{quoted}|((?:{escape}[^{marks}\n])*+))[ \r]*([{marks}\n]|\Z)"
        for found in re.finditer(cell, text):
            form = 2 if found[1] is None else 1
            start, written = found.start(form), found[form].rstrip(" *`\r" if form == 2 else "")
            if form == 1 or not (written[:1] == " " or (mark in ",;" and '"' in written)):
                rows[-1].append(_cell(start, written, '"'))
            # After a comma and a space, a cell is more often a word of prose or code.
            elif rows[-1] and re.fullmatch(r" [^\s\"'()]+", written) and NO_NAME.search(written):
                rows[-1].append(_cell(start + 1, written[1:]))
            else:
                rows[-1].append(Cell(0, 0, written[1:] if rows[-1] else " "))
            if found[3] in ("\n", ""):
                rows.append([])
        tables = (list(table) for _, table in groupby(filterfalse(_is_rule, rows), len))
        yield from (table for table in tables if len(table) >= fewest and len(table[0]) > 1)


def _is_rule(row: list[Cell]) -> bool:
    line = "".join(cell.text for cell in row)
    return bool(line.strip() and re.fullmatch(r"[\W_]*[-=─━]{2}[\W_]*", line[:200]))


def _aligned(text: str) -> Iterator[Table]:
    """Columns that only spaces keep apart, or one column alone."""
    heads: list[re.Match[str]] = []
    table: Table = []
    for line in re.finditer(r"(?m)^.*$", text):
        if table and line[0].strip() and _RULE.fullmatch(line[0]):
            continue
        words = list(re.finditer(r"\S+", line[0])) if len(line[0]) < 2000 else []
        edges = {w.start(): w for w in words}, {w.end(): w for w in words}
        under = [edges[0].get(head.start()) or edges[1].get(head.end()) for head in heads]
        if heads and all(under) and (len(heads) > 1 or len(words) == 1):
            table.append([_cell(line.start() + w.start(), w[0]) for w in under if w])
            continue
        yield table if table[1:] else []
        alone = len(words) == 1 and not text[max(0, line.start() - 2) : line.start()].strip("\n")
        spaced = re.search(r"\S  +\S|^ +\S+ \S+ \S|^ +\S+ \S+$(?<![,:])", line[0])
        heads = words if (alone or spaced) and not re.search(r"""[=:(,"'#]""", line[0]) else []
        table = [[Cell(0, 0, head[0]) for head in heads]] if heads else []
    yield table if table[1:] else []


def _marked_up(text: str) -> Iterator[Table]:
    table: Table = []
    for tag in re.finditer(r"(?i)<(table|tr|t[dh])\b[^<>]*>(?:\s*<\w\b[^<>]*>)?\s*([^<]*)", text):
        if tag[1].lower() == "table":
            yield table
            table = []
        elif tag[1].lower() == "tr":
            table.append([])
        elif table:
            table[-1].append(_cell(tag.start(2), tag[2].rstrip()))
    yield table


def _bracketed(text: str) -> Iterator[Table]:
    """Only quoted text is a value here, and a bare word is a name only before SQL's `VALUES`."""
    table: Table = []
    done = 0
    for row in _ROW.finditer(text):
        items = list(_ITEM.finditer(text, *row.span(1)))
        wider = table and len(items) > len(table[-1]) > 1
        if wider or not _BETWEEN_ROWS.fullmatch(text, done, row.start()):
            yield table
            table = []
        names = text[row.end() : row.end() + 20].lstrip().lower().startswith("values")
        table.append([])
        for item in items:
            if quoted := re.match(r"""[bNE]?(['"])""", item[0]):
                inner = item[0][quoted.end() : -1]
                table[-1].append(_cell(item.start() + quoted.end(), inner, quoted[1]))
            else:
                table[-1].append(Cell(0, 0, item[0] if names else " "))
        done = row.end()
    yield table


def _cell(start: int, written: str, quote: str = "") -> Cell:
    return Cell(start, start + len(written), written.replace(quote * 2, quote))

"""Tables in text: CSV, Markdown, a database shell's, HTML, and rows as Python or SQL spell them.

Each reader gives rows of cells, and a table is a run of rows of one width.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from sandbox._redaction.labels import NO_NAME, Header, Labels
from sandbox._redaction.names import test_for
from sandbox._redaction.rules import Field


class Cell(NamedTuple):
    text: str
    start: int = 0
    end: int = 0  # unless it can only be a name


Rows = Iterator[list[Cell]]

_is_rule = re.compile(r"(?=.{0,200}[-=─━]{2})[\W_]*").fullmatch
_QUOTED = r"""[bNE]?(?:'(?:[^'\\\n]|\\.|'')*+'|"(?:[^"\\\n]|\\.)*+")"""
_ITEM = re.compile(rf"""{_QUOTED}|[\w.$+-]++(?:\([^()]*\))?+""")
_ROW = re.compile(rf"[(\[]((?:\s*+(?:{_ITEM.pattern})\s*+,?)++)\s*+[)\]](?=(\s*+(?i:values))?)")
_BETWEEN_ROWS = re.compile(r"(?i)[^\w;]*+(?:values|rows|data)?[^\w;]*+")
_SERIES = re.compile(r"(?m)^Name: (.{1,80}?), (?:Length: \d+, )?dtype: ")  # pandas puts it last
_IN_SERIES = re.compile(r"(?m)^\S.{0,80}?  +(?!NaN|\.\.\.)(\S.*)")
# What stands before a header on its line, as an error's type does.
_LEAD_IN = re.compile(r"(?m)^.{1,200}: (?![(\[{])(?=(.{1,2000}+)\n)")
_TAGGED = re.compile(r"(?i)<t[dh]\b[^<>]*>(?:\s*<\w\b[^<>]*>)?\s*+([^<]*)")


def labelled_in(text: str, labels: Labels, header: Header | None) -> Iterator[tuple[Cell, Field]]:
    """Each cell that has a name. `header` is for a table that has none of its own."""
    done = 0
    for series in _SERIES.finditer(text) if "dtype: " in text else ():
        if field := labels.named(series[1]):
            start = max(done, text.rfind("\n\n", done, series.start()))
            values = _IN_SERIES.finditer(text, start, series.start())
            yield from ((_cell(value[1], value.start(1)), field) for value in values)
        done = series.end()
    yield from _in_tables(text, labels, header)

    def blanked(line: re.Match[str]) -> str:
        has_name = any(map(labels.named, re.findall(r"[\w.-]+", line[1])))
        return "\n" * len(line[0]) if has_name else line[0]

    if (alone := _LEAD_IN.sub(blanked, text)) != text:
        yield from _in_tables(alone, labels, header)


def _in_tables(text: str, labels: Labels, header: Header | None) -> Iterator[tuple[Cell, Field]]:
    readers = [_delimited(text, mark) for mark in ",;\t|│" if mark in text]
    for reader in *readers, _aligned(text), _marked_up(text), _bracketed(text):
        above = None  # the header of the rows just before, as a row may be longer or shorter
        for table in (list(rows) for _, rows in groupby(reader, len)):
            rows = [[cell.text for cell in row] for row in table]
            own = _header_of(rows, text, table[0][0].start, labels) if rows[0] else None
            its = (own if rows[1:] or not (own and own.source) else None) or above or header
            is_table = rows[0] and (its or len(rows) > 1 or reader not in readers)
            for cells, row in zip(table, rows, strict=True):
                if is_table and not (its and row is its.source):
                    fields = labels.of_list(row[: len(its.names)] if its and above else row, its)
                    yield from ((c, f) for c, f in zip(cells, fields, strict=False) if c.end and f)
            above = (own if own and own.sure else above) if rows[0] else None


def _header_of(rows: list[list[str]], text: str, start: int, labels: Labels) -> Header | None:
    if text.endswith(" FROM stdin;\n", 0, start):  # as pg_dump does
        listed = text[text.rfind("(", 0, start) : start].partition(")")[0]
        return labels.header(re.findall(r"\w+", listed))
    if len(rows[0]) == 1 and not rows[0][0].istitle() and labels.named(rows[0][0]):
        return Header(rows[0], sure=False, source=rows[0])
    return labels.first_row(rows)


def _delimited(text: str, mark: str) -> Rows:
    marks, row = "│┃" if mark == "│" else mark, []
    count, is_spaced, after_gap = 0, False, False
    edge, escape = ("", "") if mark in ",;\t" else ("[ *`]*+", r"\\.|")
    quoted = rf'"((?:[^"]|"")*+)"(?=[ \r]*(?:[{marks}\n]|\Z))'
    cell = rf"{edge}(?:{quoted}|((?:{escape}[^{marks}\n])*+))[ \r]*([{marks}\n]|\Z)"
    for found in re.finditer(cell, text):
        form = 2 if found[1] is None else 1
        start, written = found.start(form), found[form].rstrip(" *`\r" if form == 2 else "")
        if form == 1 or not (written[:1] == " " or (mark in ",;" and '"' in written)):
            row.append(_cell(written, start, '"'))
        # After a comma and a space, a cell is more often a word of prose or code.
        elif row and re.fullmatch(r" [^\s\"'()]+", written) and NO_NAME.search(written):
            row.append(_cell(written[1:], start + 1))
        else:
            row.append(Cell(written[1:] if row else " "))
        if found[3] in ("\n", ""):
            if not (row[1:] or written):  # some writers leave a blank line after each row
                is_spaced, after_gap = is_spaced or count == 1, True
            elif not _is_rule(line := "".join(cell.text for cell in row)):
                goes_on = mark in ",;\t" and (is_spaced or NO_NAME.search(line))
                if not row[1:] or (after_gap and (not goes_on or any(map(_is_name, row)))):
                    count, is_spaced = 0, False
                    yield []
                yield from [row] * (len(row) > 1)
                count, after_gap = count + (len(row) > 1), False
            row = []


def _is_name(cell: Cell) -> bool:
    return not cell.text[-1:].isdigit() and test_for(cell.text) is not None


def _aligned(text: str) -> Rows:
    """Columns that only spaces keep apart, or one column alone."""
    heads: list[re.Match[str]] = []
    for line in re.finditer(r"(?m)^.{0,2000}$", text):
        words, start = list(re.finditer(r"\S+", line[0])), line.start()
        edges = {word.start(): word for word in words} | {-word.end(): word for word in words}
        under = [edges.get(head.start()) or edges.get(-head.end()) for head in heads]
        names_index = words and line[0].endswith("  ") and not any(under)  # of a data frame
        if heads and (_is_rule(line[0]) or names_index):
            continue
        if heads and all(under) and (heads[1:] or len(words) == 1 + (heads[0].start() > 4)):
            yield [_cell(word[0], start + word.start()) for word in under if word]
        else:
            alone = len(words) == 1 and not text[max(0, start - 2) : start].strip("\n")
            spaced = re.search(r"\S  +\S|^ +\S+ \S+ \S|^ +\S+ \S+$(?<![,:])", line[0])
            heads = words if (alone or spaced) and not re.search(r"""[=:(,"'#]""", line[0]) else []
            yield from ([], [Cell(head[0]) for head in heads])


def _marked_up(text: str) -> Rows:
    for row in re.finditer(r"(?is)<table|<tr\b.*?(?=<tr\b|<table|\Z)", text):
        yield [_cell(tag[1].rstrip(), tag.start(1)) for tag in _TAGGED.finditer(text, *row.span())]


def _bracketed(text: str) -> Rows:
    """Only quoted text is a value here, and a bare word is a name only before SQL's `VALUES`."""
    done = 0
    for found in _ROW.finditer(text):
        row = []
        for item in _ITEM.finditer(text, *found.span(1)):
            if opens := re.match(r"""[bNE]?(['"])""", item[0]):
                row.append(_cell(item[0][opens.end() : -1], item.start() + opens.end(), opens[1]))
            else:
                row.append(Cell(item[0] if found[2] else " "))
        if not _BETWEEN_ROWS.fullmatch(text, done, found.start()):
            yield []
        yield row
        done = found.end()


def _cell(written: str, start: int, quote: str = "") -> Cell:
    return Cell(written.replace(quote * 2, quote), start, start + len(written))

"""Tables and lists as plain text."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sandbox._text import one_line

_LISTED = 8


class Table(NamedTuple):
    """For any format to draw. Each row begins with its name."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


def percent(share: float) -> str:
    # Rounding must not show a run with a failure as 100%.
    return f"{min(share, 0.999) if share < 1 else share:.1%}"


def amount(number: float) -> str:
    """Whole from 1,000, and otherwise to four figures, with no exponent."""
    decimals = 3 - math.floor(math.log10(number)) if 0 < number < 1000 else 0
    return f"{number:,.{decimals}f}".rstrip("0").rstrip(".") if decimals else f"{number:,.0f}"


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def listed(items: Iterable[object]) -> str:
    """The first few, and how many more there are."""
    shown = [one_line(item) for item in items]
    more = f" and {len(shown) - _LISTED} more" if len(shown) > _LISTED else ""
    return ", ".join(shown[:_LISTED]) + more

"""Plain text, for `str()` and for reports."""

import re
from collections.abc import Iterable, Sequence

_LISTED = 8

# What steers a terminal, reorders text, or can't be in XML or UTF-8.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escaped(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(text: object) -> str:
    """One line with no control codes, since an agent's words end up on a terminal."""
    return escaped(str(text)).replace("\n", "\\n").replace("\t", "\\t")


def percent(share: float) -> str:
    # Rounding must not show a run with a failure as 100%.
    return f"{min(share, 0.999) if share < 1 else share:.1%}"


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def listed(items: Iterable[object]) -> str:
    """The first few, and how many more there are."""
    shown = [printable(item) for item in items]
    more = f" and {len(shown) - _LISTED} more" if len(shown) > _LISTED else ""
    return ", ".join(shown[:_LISTED]) + more


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

"""When two values are the same: by content, with `1`, `True` and `"1"` all different."""

from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from sandbox._shapes import fields_of


def same(ours: Any, theirs: Any) -> bool:
    return key_of(ours) == key_of(theirs)


def key_of(value: Any) -> Hashable:
    """A key that is equal for equal content, whether it is in a list or tuple, dict or record."""
    if isinstance(value, str | bytes):
        return value
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        value = value.tolist()
    if isinstance(value, bool):
        return bool, value
    if isinstance(value, float | Decimal):
        number = as_decimal(value)
        return (float, "nan") if number.is_nan() else number
    if isinstance(value, Sequence):
        return list, tuple(map(key_of, value))
    if isinstance(value, Set):
        return set, frozenset(map(key_of, value))
    if (fields := fields_of(value)) is not None:
        return dict, frozenset((key_of(name), key_of(item)) for name, item in fields.items())
    return value if isinstance(value, Hashable) else _Unhashable(value)


def as_decimal(number: Any) -> Decimal:
    """The number as it is written, so that the float 0.1 is one tenth."""
    return Decimal(str(number))


@dataclass(frozen=True)
class _Unhashable:
    value: Any

    def __hash__(self) -> int:
        return 0

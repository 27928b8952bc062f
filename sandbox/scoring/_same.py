"""What counts as the same value, and how an end state differs from the expected one."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from numbers import Integral
from typing import Any

from sandbox._calls import matches
from sandbox._shapes import fields_of, from_json_text
from sandbox.scoring._spelling import label

Path = tuple[str, ...]

_FLAGS: dict[str, Any] = {"true": True, "false": False}


def same(ours: Any, theirs: Any) -> bool:
    return key_of(ours) == key_of(theirs)


def alike(ours: Any, theirs: Any) -> bool:
    """Whether a tool may take them for the same, as it may `3`, `"3"` and `"3.00"`."""
    if isinstance(ours, str) != isinstance(theirs, str):
        with suppress(ArithmeticError):
            return as_decimal(ours) == as_decimal(theirs)
    return same(ours, theirs) or key_of(ours, as_text=True) == key_of(theirs, as_text=True)


def key_of(value: Any, *, as_text: bool = False) -> Hashable:
    """A key that is equal for equal content, whether it is in a list or tuple, dict or record.

    With `as_text`, it is also equal for a value and the text that a model may send in its place.
    """
    inner = partial(key_of, as_text=as_text)
    if as_text and isinstance(value, str):
        value = from_json_text(value) or _FLAGS.get(value.lower(), value)
    if isinstance(value, str | bytes):
        return value
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        value = value.tolist()
    if isinstance(value, bool):
        return bool, value
    if isinstance(value, int | float | Decimal):
        number = Decimal(value) if isinstance(value, int) else as_decimal(value)
        if as_text:
            return str(number).removesuffix(".0")
        return (float, "nan") if number.is_nan() else number
    if isinstance(value, Sequence):
        return list, tuple(map(inner, value))
    if isinstance(value, Set):
        return set, frozenset(map(inner, value))
    if (fields := fields_of(value)) is not None:
        return dict, frozenset((inner(name), inner(item)) for name, item in fields.items())
    return value if isinstance(value, Hashable) else _Unhashable(value)


def is_number(value: Any) -> bool:
    numeric = isinstance(value, Integral | float | Decimal) and not isinstance(value, bool)
    return numeric and as_decimal(value).is_finite()


def as_decimal(number: Any) -> Decimal:
    """The number as it is written, so that the float 0.1 is one tenth."""
    return Decimal(str(number))


@dataclass(frozen=True)
class _Unhashable:
    value: Any

    def __hash__(self) -> int:
        return 0


@dataclass(frozen=True)
class Comparison:
    any_order: Sequence[str]
    redact: Callable[[Any], Any]

    def differences(self, found: Any, expected: Any, path: Path) -> Iterator[str]:
        at = f"{'.'.join(path)}: " if path else ""
        ours, theirs = _tables(found), _tables(expected)
        if ours is not None and theirs is not None:
            for name in {**theirs, **ours}:
                inner = (*path, str(name))
                if name in ours and name in theirs:
                    yield from self.differences(ours[name], theirs[name], inner)
                else:
                    yield f"{'.'.join(inner)} is {'unexpected' if name in ours else 'missing'}"
            return
        if _is_rows(found) and (_is_rows(expected) or isinstance(expected, tuple)):
            unordered = len(path) < 2 or self._is_free(path) or isinstance(found, Set)
            columns = [column[0] for column in getattr(found, "description", None) or ()]
            found, expected = list(found), list(expected)
            if unordered:
                for row in self._surplus(expected, found, path):
                    yield f"{at}missing row {row}"
                for row in self._surplus(found, expected, path, columns):
                    yield f"{at}unexpected row {row}"
                return
        if self._key(found, path) != self._key(expected, path):
            yield f"{at}found {self._shown(found, path)}, not {self._shown(expected, path)}"

    def _surplus(
        self, rows: list[Any], others: list[Any], path: Path, columns: Sequence[str] = ()
    ) -> Iterator[str]:
        unmatched = Counter(self._key(row, path, row=True) for row in others)
        for row in rows:
            unmatched[key := self._key(row, path, row=True)] -= 1
            if unmatched[key] < 0:
                if columns and isinstance(row, tuple):  # only its cursor names its fields
                    self.redact(dict(zip(columns, row, strict=False)))
                yield self._shown(row, path)

    def _key(self, value: Any, path: Path, *, row: bool = False) -> Hashable:
        if self.any_order and (fields := _tables(value)) is not None:
            keys = ((key_of(n), self._key(item, (*path, str(n)))) for n, item in fields.items())
            return dict, frozenset(keys)
        if self.any_order and isinstance(value, Sequence) and not isinstance(value, str | bytes):
            items = tuple(self._key(item, path, row=True) for item in value)
            free = not row and self._is_free(path)
            return list, frozenset(Counter(items).items()) if free else items
        return key_of(value)

    def _is_free(self, path: Path) -> bool:
        return any(matches(".".join(path[n:]), *self.any_order) for n in range(len(path)))

    def _shown(self, value: Any, path: Path) -> str:
        """A secret in the world may never have passed through a call, so its field must tell."""
        hidden = self.redact({path[-1] if path else "row": value})
        if type(value) in (str, int) and isinstance(hidden, dict):
            [value] = hidden.values()
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            value = list(value)  # a `sqlite3.Row` does not show its values
        return label(value)


def _tables(value: Any) -> dict[Any, Any] | None:
    return None if isinstance(value, tuple) else fields_of(value)


def _is_rows(value: Any) -> bool:
    if isinstance(value, str | bytes) or _tables(value) is not None:
        return False
    if isinstance(value, Sequence) and not isinstance(value, list):
        # A tuple of plain values is one row, as `fetchone()` gives it.
        return all(isinstance(item, tuple | list | Mapping) for item in value)
    if hasattr(value, "columns"):  # iterating a data frame gives only its column names
        raise TypeError('checks.state compares rows: pass frame.to_dict("records").')
    return isinstance(value, Iterable)

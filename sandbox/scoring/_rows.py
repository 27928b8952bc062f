"""How an end state differs from the expected one, whatever the order of its rows."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from sandbox._calls import matches
from sandbox._shapes import fields_of
from sandbox.scoring._check import key_of
from sandbox.scoring._spelling import label

Path = tuple[str, ...]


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

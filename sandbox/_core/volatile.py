"""What varies from run to run and does not matter, as `volatile=` names it."""

import re
from collections.abc import Iterable
from typing import Any

from sandbox._calls import matches
from sandbox._shapes import from_json_text


class Volatile:
    def __init__(self, rules: str | re.Pattern[str] | Iterable[str | re.Pattern[str]]) -> None:
        listed = list(rules) if isinstance(rules, Iterable) and type(rules) is not str else [rules]
        self._names = [rule for rule in listed if isinstance(rule, str)]
        self._patterns = [rule for rule in listed if isinstance(rule, re.Pattern)]
        if len(self._names) + len(self._patterns) < len(listed):
            raise TypeError(
                f'volatile takes field names and patterns, such as ["reason", re.compile(...)]; '
                f"got {rules!r}."
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Volatile) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((*self._names, *self._patterns))

    def masked(self, tree: Any) -> Any:
        """A stored tree less those fields, at any depth and in JSON text, and those matches."""
        if type(tree) is list:
            return [self.masked(item) for item in tree]
        if type(tree) is dict:
            return {k: self.masked(v) for k, v in tree.items() if not matches(k, *self._names)}
        if type(tree) is not str:
            return tree
        for pattern in self._patterns:
            tree = pattern.sub("...", tree)
        parsed = self._names and from_json_text(tree)
        return masked if parsed and (masked := self.masked(parsed)) != parsed else tree

"""Finding the recorded answer to a call in the state that a run has reached."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from sandbox._cassette.format import Cassette, Line, Slots, grouped
from sandbox._codec.ignore import Paths
from sandbox._codec.keys import flat_keys
from sandbox._errors import CassetteError


class Declaration(Protocol):
    """What this run says of a tool, which may be more than was said when it was recorded."""

    @property
    def name(self) -> str: ...
    @property
    def writes(self) -> bool | None: ...
    def with_defaults(self, args: Any) -> Any: ...
    @property
    def ignored(self) -> Paths: ...
    @property
    def volatile(self) -> Hashable: ...
    def matched(self, args: Any) -> Any: ...


class Matcher:
    """Walks one path down a cassette's tree. A state is indexed only when the run reaches it.

    The recordings of one call in one state are a *slot*: a list of line indexes, in file order.
    """

    def __init__(
        self,
        cassette: Cassette,
        declared: Callable[[str], Declaration | None],
        *,
        fills_defaults: bool = False,
    ) -> None:
        """`fills_defaults` finds a line after its tool has gained a parameter."""
        self.cassette = cassette
        self.used = bytearray(len(cassette.lines))
        self.lock = threading.RLock()
        self.path: list[Line] = []  # the writes that led here
        self._declared, self._fills_defaults = declared, fills_defaults
        self._anchors: list[str | None] = [None]
        self._by_tool: dict[str, list[int]] | None = None
        self._slots: dict[str, Slots] = {}
        self._served: dict[int, int] = {}  # by a slot's first index
        self._varies: dict[int, bool] = {}

    @property
    def state(self) -> str | None:
        return self._anchors[0]

    def slot(self, tool: Declaration, key: bytes, under: str = "") -> list[int] | None:
        """A line that was recorded `under` faults is found by no call without the same."""
        slots = self._slots.get(tool.name)
        if slots is None:
            slots = self._slots[tool.name] = self._index(tool)
        return slots.get(key + under.encode() if under else key)

    def _index(self, tool: Declaration) -> Slots:
        """It is kept with the cassette, for the next trial, unless it depends on this run."""
        if self.cassette.has_unknown or self._fills_defaults:
            return self._slots_of(tool)
        kept = self.cassette.slots
        name = tuple(self._anchors), tool.name, frozenset(tool.ignored), tool.volatile
        return kept[name] if name in kept else kept.setdefault(name, self._slots_of(tool))

    def _slots_of(self, tool: Declaration) -> Slots:
        indexes, slots = self.in_state(tool.name), Slots()
        lines, keys = [self.cassette.lines[index] for index in indexes], None
        if not (tool.ignored or tool.volatile or self._fills_defaults):
            keys = flat_keys([line.args for line in lines if not (line.vary or line.under)])
        if keys is None or len(keys) < len(lines):
            keys = [self.key(i, tool) + self.cassette.lines[i].under.encode() for i in indexes]
        for index, key in zip(indexes, keys, strict=True):
            slots.setdefault(key, []).append(index)
        return slots

    def take(self, slot: list[int]) -> int | None:
        """Use up the slot's next recording, and move on if it is a write."""
        served = self._served.get(slot[0], 0)
        self._served[slot[0]] = served + 1
        if served >= len(slot):
            return None
        index, lines = slot[served], self.cassette.lines
        self.used[index] = 1
        line = lines[index]
        if line.id is not None and self.is_write(line):
            # A later `ignore` can make two writes one. If they ended alike, both lead here.
            twins = [lines[i].id for i in slot[served + 1 :] if line.same_ending(lines[i])]
            self.enter(line, *filter(None, twins))
        return index

    def served(self, slot: list[int]) -> int:
        """How often this run has asked for the slot."""
        return self._served.get(slot[0], 0)

    def varies(self, slot: list[int]) -> bool:
        if slot[0] not in self._varies:
            first, *rest = (self.cassette.lines[index] for index in slot)
            self._varies[slot[0]] = not all(map(first.same_outcome, rest))
        return self._varies[slot[0]]

    def enter(self, write: Line, *twins: str) -> None:
        self.path.append(write)
        self._anchors = list(dict.fromkeys([write.id, *twins])) if twins else [write.id]
        self._forget()

    def jump(self, path: list[Line]) -> None:
        self.path = path
        self._anchors = [path[-1].id if path else None]
        self._forget()

    def leave(self) -> None:
        """Go to a state that no recording belongs to."""
        self._anchors = [""]
        self._forget()

    def redeclare(self) -> None:
        """A new declaration may turn calls of unknown effect into reads, and so merge states."""
        if self.cassette.has_unknown:
            self._forget()

    def _forget(self) -> None:
        self._by_tool, self._slots = None, {}

    def is_write(self, line: Line) -> bool:
        if line.effect != "unknown":
            return line.effect is not None
        tool = self._declared(line.tool)
        return tool is None or tool.writes is not False

    def key(self, index: int, tool: Declaration) -> bytes:
        try:
            line = self.cassette.lines[index]
            if self._fills_defaults:
                return line.key(lambda args: tool.matched(tool.with_defaults(args)))
            return line.key(tool.matched if tool.ignored or tool.volatile else None)
        except CassetteError as error:
            raise CassetteError(f"{self.cassette.where(index)}: {error}") from None

    def in_state(self, tool: str) -> list[int]:
        if self._by_tool is None:
            lines = self.cassette.lines
            self._by_tool = grouped(self._gather(), lambda index: lines[index].tool)
        return self._by_tool.get(tool, [])

    def _gather(self) -> list[int]:
        """The state's lines, and those behind calls that are now known to be reads."""
        cassette, anchors, found = self.cassette, list(self._anchors), list[int]()
        seen = set(anchors)
        for anchor in anchors:  # which grows
            found += (indexes := cassette.children.get(anchor, ()))
            for line in map(cassette.lines.__getitem__, indexes if cassette.has_unknown else ()):
                if line.id and line.id not in seen and not self.is_write(line):
                    seen.add(line.id)
                    anchors.append(line.id)
        return sorted(found)

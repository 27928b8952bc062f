"""A digest of a graph of Python objects that owes nothing to addresses or the hash seed."""

import hashlib
import types
from collections import ChainMap, deque
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

from sandbox._errors import SandboxError
from sandbox.worlds._object.parts import SCALARS, Attribute, attributes, constant, contents

_COMMON = {cls: SCALARS[f"builtins.{cls.__name__}"] for cls in (str, int, float, bool, type(None))}
_NO_IDENTITY = (tuple, frozenset, types.MethodType, types.BuiltinFunctionType)

_Trail = tuple["_Trail", Any] | None  # the labels that lead to an object, last one outermost


@dataclass(frozen=True, slots=True)
class Found:
    """An object that can change, numbered in the order of the walk."""

    number: int
    value: Any  # held so that no other object takes its id
    trail: _Trail

    @property
    def path(self) -> str:
        """Where it is, such as `state['orders'][0].lines`."""
        return _path(self.trail)


def digest(root: object) -> tuple[str, dict[int, Found]]:
    """The digest of everything that `root` leads to, and the mutable objects there, by id."""
    found: dict[int, Found] = {}
    walk = _Walk(found, 0)
    walk.add(root, None)
    # Sets go last, when most of their members have a number to be sorted by.
    while walk.sets:
        members, trail = walk.sets.popleft()
        walk.write(f"members {len(members)}")
        for member in sorted(members, key=lambda member: walk.preview(member, trail)):
            walk.add(member, trail)
    return walk.hasher.hexdigest(), found


class _Walk:
    """A depth-first walk without recursion, so that a long chain of objects is no trouble."""

    def __init__(self, found: MutableMapping[int, Found], count: int) -> None:
        self.hasher = hashlib.sha256()
        self.sets: deque[tuple[Any, _Trail]] = deque()
        self._found = found
        self._count = count

    def write(self, text: str) -> None:
        self.hasher.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))

    def preview(self, value: object, trail: _Trail) -> bytes:
        """A key to sort a set's member by, which leaves this walk as it is."""
        walk = _Walk(ChainMap({}, self._found), self._count)
        walk.add(value, trail)
        for members, _ in walk.sets:
            walk.write(ascii(sorted(constant(member) or "" for member in members)))
        return walk.hasher.digest()

    def add(self, value: object, trail: _Trail) -> None:
        stack: list[tuple[Iterator[tuple[Any, Any]], _Trail]] = [(iter([(None, value)]), trail)]
        while stack:
            children, parent = stack[-1]
            for label, child in children:
                if text := _COMMON.get(type(child)):
                    self.write(f"{type(child).__name__} {text(child)}")
                elif seen := self._found.get(id(child)):
                    # A write through one name shows through the other, so sharing is state.
                    self.write(f"same as {seen.number}")
                elif type(child) not in (dict, list) and (whole := constant(child)):
                    self.write(whole)
                else:
                    here = (parent, label)
                    stack.append((self._open(child, here), here))
                    break
            else:
                self.write("end")
                stack.pop()

    def _open(self, value: object, trail: _Trail) -> Iterator[tuple[Any, Any]]:
        cls = type(value)
        # The module is left out: one file is `__main__` in one process and imported in another.
        self.write(f"object {cls.__qualname__}")
        if cls is dict or cls is list:  # most of most states, so they take a short cut
            self._number(value, trail)
            return iter(contents(value))
        named = list(attributes(value))
        if named or not isinstance(value, _NO_IDENTITY):
            self._number(value, trail)
        if isinstance(value, set | frozenset):
            self.sets.append((value, trail))
        try:
            children = list(contents(value))
        except Exception as error:
            raise SandboxError(
                f"ObjectWorld can't digest {_path(trail)}, a {cls.__module__}.{cls.__qualname__}, "
                "because its state can't be read. Keep it outside the world, or keep plain data "
                "in its place (a list for a generator, a string for a file)."
            ) from error
        self.write(ascii([name for name, _ in named]))
        return iter(children + [(Attribute(name), item) for name, item in named])

    def _number(self, value: object, trail: _Trail) -> None:
        self._found[id(value)] = Found(self._count, value, trail)
        self._count += 1


def _path(trail: _Trail) -> str:
    steps = []
    while trail is not None:
        trail, label = trail
        if label is not None:
            steps.append(f".{label}" if isinstance(label, Attribute) else f"[{label!r}]")
    return "state" + "".join(reversed(steps))

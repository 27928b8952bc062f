"""Checks and their arguments as text that is the same in every process."""

import dataclasses
import hashlib
import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_CONSTANTS = (str, bytes, int, float, tuple, frozenset, re.Pattern, FunctionType, partial)


class Spelled:
    """Something whose `repr` is the call that makes it."""

    def _call(self) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return exact(self)


def exact(value: Any) -> str:
    """`value` as text that changes when a function in it is edited."""
    return _Speller(exact=True).spell(value)


def label(value: Any) -> str:
    """`value` as a reader would name it: a function is only its name."""
    return _Speller(exact=False).spell(value)


class _Speller:
    """With `exact`, a function carries a digest, so that editing it changes the text."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._open: set[int] = set()

    def spell(self, value: Any) -> str:
        if id(value) in self._open:
            return "..."
        self._open.add(id(value))
        text = self._spell(value)
        self._open.remove(id(value))
        return text

    def _spell(self, value: Any) -> str:
        match value:
            case str() | bytes():
                return repr(value)
            case re.Pattern():  # its own repr stops at 200 characters
                return self._call("re.compile", (value.pattern, value.flags), {})
            case Spelled():
                return self._call(*value._call())
            case partial():
                return self._call(self.spell(value.func), value.args, value.keywords)
            case FunctionType():
                return f"{value.__name__}#{self._digest(value)}" if self._exact else value.__name__
            case Mapping():
                pairs = (f"{self.spell(key)}: {self.spell(item)}" for key, item in value.items())
                return "{" + ", ".join(sorted(pairs)) + "}"
            case set() | frozenset():
                return "{" + ", ".join(sorted(map(self.spell, value))) + "}"
            case list() | tuple():
                return "[" + ", ".join(map(self.spell, value)) + "]"
        if inspect.ismethod(value):
            return self.spell(value.__func__)
        if inspect.isclass(value) or inspect.isbuiltin(value):
            return value.__name__
        if dataclasses.is_dataclass(value):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
            return self._call(type(value).__name__, (), fields)
        if hasattr(value, "__wrapped__"):  # such as a cached function
            return self.spell(value.__wrapped__)
        return type(value).__name__ if _ADDRESS.search(text := repr(value)) else text

    def _call(self, name: str, args: tuple[Any, ...], named: Mapping[str, Any]) -> str:
        parts = [self.spell(value) for value in args]
        parts += [f"{key}={self.spell(value)}" for key, value in named.items() if value is not None]
        return f"{name}({', '.join(parts)})"

    def _digest(self, fn: FunctionType) -> str:
        """Of its source and the constants it holds. Bytecode would differ between Pythons."""
        held = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # not bound yet
                held.append(cell.cell_contents)
        parts = [self.spell(value) for value in held if isinstance(value, (*_CONSTANTS, Spelled))]
        with suppress(OSError):  # typed at a prompt
            parts += inspect.getsource(fn).split()
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]

"""Checks and their arguments as text that is the same in every process."""

import dataclasses
import hashlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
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
    return _spell(True, (), value)


def label(value: Any) -> str:
    """`value` as a reader would name it: a function is only its name."""
    return _spell(False, (), value)


def _spell(digests: bool, within: tuple[int, ...], value: Any) -> str:
    def call(name: str, args: Iterable[Any], named: Mapping[str, Any]) -> str:
        keywords = (f"{key}={spell(item)}" for key, item in named.items() if item is not None)
        return f"{name}({', '.join([*map(spell, args), *keywords])})"

    spell = partial(_spell, digests, (*within, id(value)))
    match value:
        case _ if id(value) in within:
            return "..."
        case str() | bytes():
            return repr(value)
        case re.Pattern():  # its own repr stops at 200 characters
            return call("re.compile", (value.pattern, value.flags), {})
        case Spelled():
            return call(*value._call())
        case partial():
            return call(spell(value.func), value.args, value.keywords)
        case FunctionType():
            return f"{value.__name__}#{_digest(value, spell)}" if digests else value.__name__
        case Mapping():
            return (
                "{" + ", ".join(sorted(f"{spell(k)}: {spell(v)}" for k, v in value.items())) + "}"
            )
        case set() | frozenset():
            return "{" + ", ".join(sorted(map(spell, value))) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(spell, value)) + "]"
    if inspect.ismethod(value):
        return spell(value.__func__)
    if inspect.isclass(value) or inspect.isbuiltin(value):
        return value.__name__
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
        return call(type(value).__name__, (), fields)
    if hasattr(value, "__wrapped__"):  # such as a cached function
        return spell(value.__wrapped__)
    return type(value).__name__ if _ADDRESS.search(text := repr(value)) else text


def _digest(fn: FunctionType, spell: Callable[[Any], str]) -> str:
    """Of its source and the constants it holds. Bytecode would differ between Pythons."""
    held = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # not bound yet
            held.append(cell.cell_contents)
    parts = [spell(value) for value in held if isinstance(value, (*_CONSTANTS, Spelled))]
    with suppress(OSError):  # typed at a prompt
        parts += inspect.getsource(fn).split()
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]

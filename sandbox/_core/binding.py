"""Binding a call's arguments to their names, prepared once per tool."""

import functools
import inspect
import typing
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any, Literal

from sandbox._values.codec import Coder
from sandbox._values.errors import UnstorableValue

Kind = Literal["sync", "async", "stream", "async stream"]
Binder = Callable[..., dict[str, Any]]

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


def function_of(fn: Any) -> Any:
    """The function behind a partial or a callable object."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn if inspect.isroutine(fn) or inspect.isclass(fn) else fn.__call__


def kind_of(fn: Any) -> Kind:
    function = function_of(fn)
    if inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(function):
        return "async"
    if inspect.isasyncgenfunction(function):
        return "async stream"
    return "stream" if inspect.isgeneratorfunction(function) else "sync"


def signature_of(fn: Any, *, follow_wrapped: bool = True) -> Signature:
    try:
        return inspect.signature(fn, follow_wrapped=follow_wrapped)
    except ValueError:  # some builtins have none
        return _ANYTHING


def hints_of(fn: Any) -> dict[str, Any]:
    """The annotations that can be resolved. One that can't must not hide the others."""
    function = inspect.unwrap(function_of(fn))
    scope = getattr(function, "__globals__", {})
    hints: dict[str, Any] = {}
    for name, annotation in getattr(function, "__annotations__", {}).items():
        holder = type("Holder", (), {"__annotations__": {name: annotation}})
        try:
            hints |= typing.get_type_hints(holder, scope)
        except Exception:
            continue
    return hints


def defaults_of(signature: Signature) -> dict[str, Any]:
    return {p.name: p.default for p in signature.parameters.values() if p.default is not p.empty}


def make_binder(name: str, fn: Any, coder: Coder) -> Binder:
    """A function with the tool's signature that returns its arguments by name."""
    bind = _compile(name, signature_of(fn), coder)
    if not hasattr(fn, "__wrapped__"):
        return bind
    outer = _compile(name, signature_of(fn, follow_wrapped=False), coder)

    def bind_either(*args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            return bind(*args, **kwargs)
        except TypeError:  # a decorator may supply an argument that its signature still shows
            return outer(*args, **kwargs)

    return bind_either


def _compile(name: str, signature: Signature, coder: Coder) -> Binder:
    """Generated, as dataclasses do, since `Signature.bind` costs as much as a whole replay.

    Only parameter names go into the source, and `inspect` has checked that they are identifiers.
    """
    defaults = defaults_of(signature)
    parameters = signature.parameters.values()
    bare = [
        p.replace(annotation=p.empty, default=None if p.name in defaults else p.empty)
        for p in parameters
    ]
    named = ", ".join(f"{p.name!r}: {p.name}" for p in parameters if p.kind is not p.VAR_KEYWORD)
    body = f"{{{named}}}"
    for p in parameters:
        if p.kind is p.VAR_KEYWORD:
            body = f"__flatten__({body}, {p.name})"
    if sentinels := {k: v for k, v in defaults.items() if not _storable(v, coder)}:
        body = f"__drop__({body})"
    scope: dict[str, Any] = {
        "__flatten__": _flatten,
        "__drop__": lambda args: {k: v for k, v in args.items() if v is not sentinels.get(k, args)},
    }
    exec(f"def bind{Signature(bare)}: return {body}", scope)
    bind = scope["bind"]
    keyword_only = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    bind.__defaults__ = tuple(v for k, v in defaults.items() if k not in keyword_only)
    bind.__kwdefaults__ = {k: v for k, v in defaults.items() if k in keyword_only}
    bind.__qualname__ = name  # for the TypeError of a wrong call
    return typing.cast(Binder, bind)


def _flatten(named: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    # `**kwargs` may repeat the name of `*args` or of a positional-only parameter.
    return named | {f"**{k}" if k in named else k: value for k, value in extra.items()}


def _storable(value: Any, coder: Coder) -> bool:
    try:
        coder.encode(value)
    except UnstorableValue:
        return False
    return True


def unbind(signature: Signature, args: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turn arguments by name back into a call."""
    keywords, positional = dict(args), []
    parameters = signature.parameters.values()
    spread = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    for p in parameters:
        if p.kind is p.VAR_POSITIONAL:
            positional += keywords.pop(p.name, ())
        elif p.kind is p.POSITIONAL_ONLY or (spread and p.kind is p.POSITIONAL_OR_KEYWORD):
            positional.append(keywords.pop(p.name, p.default))
    return tuple(positional), {name.removeprefix("**"): v for name, v in keywords.items()}

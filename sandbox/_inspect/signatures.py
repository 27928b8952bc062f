"""Binding a call's arguments to their names, prepared once per tool."""

import functools
import inspect
import json
import operator
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Literal
from weakref import WeakKeyDictionary

# From 3.14 annotations are evaluated when read, and one may name what only a type checker imports.
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    _signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
    annotations_of = functools.partial(get_annotations, format=Format.FORWARDREF)
else:
    _signature, annotations_of = inspect.signature, inspect.get_annotations

Kind = Literal["sync", "async", "stream", "async stream"]
Spread = tuple[tuple[Any, ...], dict[str, Any]]  # positional and keyword arguments
Binder = Callable[..., dict[str, Any]]

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANYTHING = inspect.signature(lambda *args, **kwargs: None)
# Of functions, then of methods, each with the parts that it was read from.
_signatures = [WeakKeyDictionary[Any, tuple[Signature, tuple[object, ...]]]() for _ in range(2)]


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
    """Remembered for a plain function or method, since each test and trial wraps its tools anew."""
    is_method = type(fn) is MethodType
    function = fn.__func__ if is_method else fn
    if type(function) is not FunctionType or vars(function):
        try:
            return _signature(fn, follow_wrapped=follow_wrapped)
        except ValueError:  # some builtins have none
            return _ANYTHING
    parts = function.__code__, function.__defaults__, function.__kwdefaults__
    known = _signatures[is_method].get(function)
    if not (known and all(map(operator.is_, known[1], parts))):
        known = _signatures[is_method][function] = _signature(fn), parts
    return known[0]


def hints_of(fn: Any) -> dict[str, Any]:
    """The annotations that can be resolved. One that can't must not hide the others."""
    function = inspect.unwrap(function_of(fn))
    scope = getattr(function, "__globals__", {})
    hints: dict[str, Any] = {}
    for name, annotation in annotations_of(function).items():
        if type(annotation) is type:
            hints[name] = annotation
            continue
        with suppress(Exception):
            holder = SimpleNamespace(__annotations__={name: annotation})
            hints |= typing.get_type_hints(holder, scope)
    return hints


def defaults_of(signature: Signature) -> dict[str, Any]:
    return {p.name: p.default for p in signature.parameters.values() if p.default is not p.empty}


def make_binder(name: str, fn: Any, storable: Callable[[Any], bool]) -> Binder:
    """A function with the tool's signature that returns its arguments by name.

    It leaves out a default that is not `storable`, such as a sentinel.
    """
    bind = _binder(name, signature_of(fn), storable)
    if not hasattr(fn, "__wrapped__"):
        return bind
    outer = _binder(name, signature_of(fn, follow_wrapped=False), storable)

    def bind_either(*args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            return bind(*args, **kwargs)
        except TypeError:  # a decorator may supply an argument that its signature still shows
            return outer(*args, **kwargs)

    return bind_either


def _binder(name: str, signature: Signature, storable: Callable[[Any], bool]) -> Binder:
    defaults = defaults_of(signature)
    parameters = signature.parameters.values()
    sentinels = {k: v for k, v in defaults.items() if not storable(v)}
    scope: dict[str, Any] = {
        "__flatten__": _flatten,
        "__drop__": lambda args: {k: v for k, v in args.items() if v is not sentinels.get(k, args)},
    }
    exec(_code(tuple((p.name, p.kind) for p in parameters), bool(sentinels)), scope)
    bind = scope["bind"]
    keyword_only = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    bind.__defaults__ = tuple(v for k, v in defaults.items() if k not in keyword_only)
    bind.__kwdefaults__ = {k: v for k, v in defaults.items() if k in keyword_only}
    bind.__qualname__ = name  # for the TypeError of a wrong call
    return typing.cast(Binder, bind)


@functools.lru_cache(maxsize=1024)  # each trial wraps its tools afresh
def _code(kinds: tuple[tuple[str, Any], ...], has_sentinels: bool) -> CodeType:
    """Generated, as dataclasses do, since `Signature.bind` costs as much as a whole replay.

    Only parameter names go into the source, and `inspect` has checked that they are identifiers.
    """
    named = ", ".join(f"{name!r}: {name}" for name, kind in kinds if kind != Parameter.VAR_KEYWORD)
    body = f"{{{named}}}"
    for name, kind in kinds:
        if kind == Parameter.VAR_KEYWORD:
            body = f"__flatten__({body}, {name})"
    if has_sentinels:
        body = f"__drop__({body})"
    signature = Signature([Parameter(name, kind) for name, kind in kinds])
    return compile(f"def bind{signature}: return {body}", "<binder>", "exec")


def _flatten(named: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    # `**kwargs` may repeat the name of `*args` or of a positional-only parameter.
    return named | {f"**{k}" if k in named else k: value for k, value in extra.items()}


def unbind(signature: Signature, args: dict[str, Any]) -> Spread:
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


def unbind_dispatched(tool: str, fn: Any, args: dict[str, Any]) -> Spread:
    """A line holds the tool's arguments and the dispatcher's own side by side."""
    _, second, *others = signature_of(fn).parameters.values()
    if second.kind in VARIADIC:
        return (tool,), args
    args, own = dict(args), {}
    for name in (parameter.name for parameter in others):
        if stored := next((k for k in (f"**{name}", name) if k in args), None):
            own[name] = args.pop(stored)
    as_text = hints_of(fn).get(second.name) is str
    return (tool, json.dumps(args) if as_text else args), own

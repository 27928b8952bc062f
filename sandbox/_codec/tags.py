"""What a tag is, and the table of them."""

import operator
from collections.abc import Callable
from functools import cache, lru_cache, reduce
from importlib import import_module
from types import UnionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
Fits = Callable[[type], bool]
Fields = dict[str, Any]
Items = list[Any]

MAX_BYTES = 64 * 2**20
CUSTOM = "!custom"  # written for a user's Codec


class Unfit(Exception):
    """A tag can't take this value or payload. The message is the cause, as a clause."""


class Tag(NamedTuple):
    """`split` takes a value apart, into any storable parts, and `build` undoes it.

    The payload is the only part, or a list of the parts less those at its end that are `None`.
    A tag that `fits` many classes has the class's name in front of them, and its `build` must run
    none of that class's code, since the file chose it.
    """

    name: str
    split: Function
    build: Function
    shape: tuple[Any, ...]  # the type of each part, which is checked before `build` sees it
    fits: Fits | None


BY_NAME: dict[str, Tag] = {}
_BY_LABEL: dict[str, Tag] = {}


def define(name: str, types: str | Fits, split: Function, build: Function, *shape: Any) -> None:
    """`types` names classes as "package:Class", so that none has to be imported to encode.

    "package:Class*" stands for the subclasses in that package too.
    """
    BY_NAME[name] = Tag(name, split, build, shape, None if isinstance(types, str) else types)
    _BY_LABEL.update(dict.fromkeys(types.split() if isinstance(types, str) else (), BY_NAME[name]))


def builds(name: str, types: str | Fits, split: Function) -> Callable[[F], F]:
    """Define a tag by its `build`, whose annotations are the shape."""

    def checkable(hint: Any) -> Any:
        if isinstance(hint, UnionType):
            return reduce(operator.or_, map(checkable, get_args(hint)))
        return object if hint is Any else get_origin(hint) or hint

    def decorate(build: F) -> F:
        hints = [checkable(hint) for hint in build.__annotations__.values()][:-1]  # less its result
        define(name, types, split, build, *hints if isinstance(types, str) else [str, *hints[1:]])
        return build

    return decorate


def by_arguments(name: str, label: str, /, **shape: Any) -> None:
    """For a class whose constructor takes these attributes of an instance, in this order."""
    define(name, label, operator.attrgetter(*shape), lazy(label), *shape.values())


def as_text(name: str, label: str) -> None:
    define(name, label, str, lazy(label), str)


@cache
def lazy(name: str) -> Function:
    """A fixed "module:function", which is imported only if a cassette needs it."""
    module, _, function = name.partition(":")
    found = cache(lambda: getattr(import_module(module), function))
    return lambda *args, **named: found()(*args, **named)


def label_of(cls: type) -> str:
    """A library's class without its submodule, which changes between versions."""
    return f"{cls.__module__.partition('.')[0]}:{cls.__qualname__}"


def inherits(cls: type, *labels: str) -> bool:
    return any(label_of(base) in labels for base in cls.__mro__)


@lru_cache(maxsize=1024)
def tag_for(cls: type) -> Tag | None:
    """The one tag that stores exactly this class, if any does."""
    package = label_of(cls).partition(":")[0]
    labels = [label_of(cls), *(f"{package}:{base.__qualname__}*" for base in cls.__mro__)]
    fitting = (tag for tag in BY_NAME.values() if tag.fits and tag.fits(cls))
    return next(filter(None, map(_BY_LABEL.get, labels)), None) or next(fitting, None)

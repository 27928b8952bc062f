"""Leaving ignored arguments out, by dotted path."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from sandbox._codec import Coder
from sandbox._errors import UnstorableValue

Paths = tuple[tuple[str, ...], ...]


def paths(names: Iterable[str]) -> Paths:
    # A name may itself hold a dot, as `user.id` does in a flat schema.
    return tuple({path for name in names for path in ((name,), tuple(name.split(".")))})


def without(value: Any, ignored: Paths, dropped: list[Any] | None = None) -> Any:
    """Copy arguments, or their stored tree, less what `ignored` names, which goes to `dropped`.

    Lists and tags are looked through, so a path reaches the fields of rows and of models.
    """
    if not ignored:
        return value
    if type(value) is list:
        return [without(item, ignored, dropped) for item in value]
    if type(value) is not dict:
        return value
    kept = {}
    for name, item in value.items():
        if type(name) is not str:
            kept[name] = item
        elif name.startswith("!"):
            kept[name] = without(item, ignored, dropped)
        elif () not in (rest := tuple(p[1:] for p in ignored if fnmatchcase(name, p[0]))):
            kept[name] = without(item, rest, dropped)
        elif dropped is not None:
            dropped.append(item)
    return kept


def encode_without(args: Mapping[str, Any], ignored: Paths, coder: Coder) -> Any:
    """Drop before encoding, since a context can't be stored, and after, to reach into models."""
    try:
        return without(coder.encode(without(args, ignored)), ignored)
    except RecursionError:
        raise UnstorableValue("An argument is nested too deeply, or holds itself.") from None

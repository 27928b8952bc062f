"""A key's value: as a seed gives it, as the server does, and as `changes()` shows it."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import redis

from sandbox._files import read_text
from sandbox.worlds._shared import SeedError, check_seed_file, portable, text_or_bytes

Value = tuple[str, list[Any]]  # a type, and its items in an order that every server gives alike

_encode: Any = redis.ConnectionPool(encoding_errors="surrogateescape").get_encoder().encode


def read_seed(seed: object, globs: list[str]) -> dict[bytes, Value]:
    where, values = seed if isinstance(seed, Path) else "The seed", {}
    if isinstance(seed, Path):
        check_seed_file(seed)
        try:
            seed = json.loads(read_text(seed, error=SeedError), parse_float=str)
        except json.JSONDecodeError as error:
            raise SeedError(f"{where}, line {error.lineno}: {error.msg} in JSON.") from None
    if not isinstance(seed, Mapping):
        raise SeedError(f"{where} holds a {type(seed).__name__}, and not keys with values.")
    for name, given in seed.items():
        kinds = {"hash": Mapping, "set": set | frozenset, "list": list | tuple, "string": object}
        kind = next(kind for kind, classes in kinds.items() if isinstance(given, classes))
        items = _flat(given.items()) if kind == "hash" else [given] if kind == "string" else given
        try:
            values[_encode(name)] = in_order(kind, [bytes(_encode(item)) for item in items])
        except redis.DataError:
            raise SeedError(
                f"{where} has at {name!r} what Redis can't hold. Give text, bytes or a number, or "
                "a flat list, set or dict of those. For anything else, seed with a function."
            ) from None
    # Redis keeps no empty collection.
    return {key: value for key, value in values.items() if value[1] and not is_ignored(key, globs)}


def is_ignored(key: bytes, globs: list[str]) -> bool:
    return any(fnmatchcase(os.fsdecode(key), glob) for glob in globs)


def in_order(kind: str, items: list[Any]) -> Value:
    if kind == "hash":
        items = _flat(sorted(_pairs(items).items()))
    elif kind == "zset":  # versions spell a score differently
        items[1::2] = map(float, items[1::2])
    elif kind == "string" and items[0].startswith((b"HYLL\0\0\0\0", b"HYLL\1\0\0\0")):
        items = [items[0][:8] + b"\xff" * 8 + items[0][16:]]  # PFCOUNT caches its answer there
    return kind, sorted(set(items)) if kind == "set" else items


def digest_of(key: bytes, value: Value) -> int:
    return int.from_bytes(hashlib.sha256(portable(repr((key, value))).encode()).digest()[:16])


def shown(value: Value) -> Any:
    kind, items = value[0], _decoded(value[1])
    if kind == "stream":
        return {name: _pairs(fields) for name, fields in items}
    shape: Any = {"list": list, "set": set, "hash": _pairs, "zset": _pairs}.get(kind)
    return shape(items) if shape else next(iter(items), None)


def _flat(pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    return [item for pair in pairs for item in pair]


def _pairs(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _decoded(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(_decoded, item))
    return text_or_bytes(item) if isinstance(item, bytes) else item

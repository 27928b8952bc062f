"""Tags for the user's own classes: enums, named tuples, dataclasses and attrs classes."""

import dataclasses
from enum import Enum, Flag
from typing import Any

from sandbox._codec.classes import (
    ClassChanged,
    ClassTag,
    Unfit,
    attributes,
    is_bare,
    is_inert,
    require,
    restore,
)
from sandbox._inspect.attributes import native_base

MAX_FLAG_BITS = 4_096  # the enum module takes quadratic time over a flag's bits


def _member(cls: Any, name: str) -> Any:
    if name not in cls.__members__:
        raise ClassChanged(f"it has no member {name!r}")
    return cls.__members__[name]


def _split_enum(member: Enum) -> tuple[str]:
    if type(member).__members__.get(member._name_) is not member:
        raise Unfit("it is not one of the members that its class declares")
    return (member._name_,)


def _flag_bits(bits: int) -> int:
    if bits.bit_length() > MAX_FLAG_BITS:
        raise Unfit(f"it is past the limit of {MAX_FLAG_BITS:,} bits")
    return bits


def _split_flag(flag: Flag) -> tuple[list[str | None], int | None]:
    # Names, since auto() renumbers the members when one is added.
    unnamed = _flag_bits(flag._value_)
    names = []
    for member in type(flag):
        if member._value_ & unnamed:
            names.append(member._name_)
            unnamed &= ~member._value_
    return names, unnamed or None


def _build_flag(cls: Any, names: list[str], unnamed: int | None) -> Any:
    bits = _flag_bits(unnamed or 0)
    for name in names:
        bits |= _member(cls, name)._value_
    flag = cls._value2member_map_.get(bits)
    if flag is None:
        flag = vars(Flag)["_missing_"].__func__(cls, bits)  # Flag's own, not an override
    if type(flag) is not cls:
        raise ClassChanged(f"it has no value {bits}")
    return flag


def _is_namedtuple(cls: type) -> bool:
    return (
        native_base(cls) is tuple
        and any(type(vars(base).get("_fields")) is tuple for base in cls.__mro__)
        and is_inert(cls)
    )


def _split_namedtuple(row: Any) -> tuple[dict[str, Any], dict[str, Any] | None]:
    return dict(zip(row._fields, tuple.__iter__(row), strict=True)), attributes(row) or None


def _build_namedtuple(cls: Any, fields: dict[str, Any], extra: dict[str, Any] | None) -> Any:
    if fields.keys() != set(cls._fields):
        raise ClassChanged(f"its fields are now {', '.join(cls._fields)}")
    return restore(tuple.__new__(cls, [fields[name] for name in cls._fields]), extra or {})


def _is_dataclass(cls: type) -> bool:
    return any("__dataclass_fields__" in vars(base) for base in cls.__mro__) and is_bare(cls)


def _init_fields(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if field.init]


def _split_dataclass(record: Any) -> tuple[dict[str, Any]]:
    # Not only the fields: __post_init__ does not run again, so what it set must be kept.
    held = attributes(record)
    fields = {
        name: held[name] if name in held else getattr(record, name) for name in _init_fields(record)
    }
    return (fields | held,)


def _build_dataclass(cls: type, fields: dict[str, Any]) -> Any:
    require(_init_fields(cls), fields)
    return restore(object.__new__(cls), fields)


def _is_attrs(cls: type) -> bool:
    return any("__attrs_attrs__" in vars(base) for base in cls.__mro__) and is_bare(cls)


def _split_attrs(record: Any) -> tuple[dict[str, Any]]:
    fields = attributes(record)
    if "_attrs_cached_hash" in fields:
        fields["_attrs_cached_hash"] = None  # it holds in one process only
    return (fields,)


def _build_attrs(cls: Any, fields: dict[str, Any]) -> Any:
    require((field.name for field in cls.__attrs_attrs__ if field.init), fields)
    return restore(object.__new__(cls), fields)


TAGS = (
    ClassTag(
        "!flag", lambda cls: Flag in cls.__mro__, (list, int | None), _split_flag, _build_flag
    ),
    ClassTag("!enum", lambda cls: Enum in cls.__mro__, (str,), _split_enum, _member),
    ClassTag(
        "!namedtuple",
        _is_namedtuple,
        (dict, dict | None),
        _split_namedtuple,
        _build_namedtuple,
        paths=(".", "."),
    ),
    ClassTag("!dataclass", _is_dataclass, (dict,), _split_dataclass, _build_dataclass, (".",)),
    ClassTag("!attrs", _is_attrs, (dict,), _split_attrs, _build_attrs, (".",)),
)

"""Tags for the user's own classes: enums, named tuples, dataclasses, attrs classes and models."""

import dataclasses
from collections import namedtuple
from collections.abc import Set
from enum import Enum, Flag
from functools import lru_cache
from typing import Any

from sandbox._codec.classes import ClassChanged, attributes, is_bare, is_inert, layout, restore
from sandbox._codec.tags import BY_NAME, Fields, Fits, Unfit, builds, inherits, tag_for
from sandbox._inspect.attributes import native_base

MAX_FLAG_BITS = 4_096  # the enum module takes quadratic time over a flag's bits
DRIVERS_ROWS = ("psycopg.rows:Row", "psycopg2.extras:Record")  # a class is made for each query
_EXTRA, _PRIVATE, _SET = "__pydantic_extra__", "__pydantic_private__", "__pydantic_fields_set__"


def _flag_bits(bits: int) -> int:
    if bits.bit_length() > MAX_FLAG_BITS:
        raise Unfit(f"it is past the limit of {MAX_FLAG_BITS:,} bits")
    return bits


def _split_flag(flag: Flag) -> tuple[list[str | None], int | None]:
    # Names, since auto() renumbers the members when one is added.
    members = [member for member in type(flag) if member._value_ & _flag_bits(flag._value_)]
    unnamed = _flag_bits(flag._value_) & ~sum(member._value_ for member in members)
    return [member._name_ for member in members], unnamed or None


@builds("!flag", lambda cls: Flag in cls.__mro__, _split_flag)
def _flag(cls: Any, names: list[str], unnamed: int | None) -> Any:
    bits = _flag_bits(unnamed or 0)
    for name in names:
        bits |= _member(cls, name)._value_
    flag = cls._value2member_map_.get(bits)
    if flag is None:
        flag = vars(Flag)["_missing_"].__func__(cls, bits)  # Flag's own, not an override
    if type(flag) is not cls:
        raise ClassChanged(f"it has no value {bits}")
    return flag


def _split_enum(member: Enum) -> tuple[str]:
    if type(member).__members__.get(member._name_) is not member:
        raise Unfit("it is not one of the members that its class declares")
    return (member._name_,)


@builds("!enum", lambda cls: Enum in cls.__mro__, _split_enum)
def _member(cls: Any, name: str) -> Any:
    if name not in cls.__members__:
        raise ClassChanged(f"it has no member {name!r}")
    return cls.__members__[name]


def _is_namedtuple(cls: type) -> bool:
    has_fields = any(type(vars(base).get("_fields")) is tuple for base in cls.__mro__)
    return has_fields and native_base(cls) is tuple and is_inert(cls)


def _split_namedtuple(row: Any) -> tuple[Fields, Fields | None]:
    return dict(zip(row._fields, tuple.__iter__(row), strict=True)), attributes(row) or None


@builds("!namedtuple", _is_namedtuple, _split_namedtuple)
def _namedtuple(cls: Any, fields: Fields, extra: Fields | None) -> Any:
    if fields.keys() != set(cls._fields):
        raise ClassChanged(f"its fields are now {', '.join(cls._fields)}")
    return restore(tuple.__new__(cls, [fields[name] for name in cls._fields]), extra or {})


@lru_cache(maxsize=512)
def row_class(name: str, *columns: str) -> type:
    module, _, title = name.partition(":")
    return namedtuple(title, columns, module=module)  # which takes only identifiers


@lru_cache(maxsize=512)
def declared(cls: Any) -> Set[str]:
    """The fields that every instance has, in their order."""
    if inherits(cls, "pydantic:BaseModel"):
        return dict(cls.__pydantic_fields__).keys()
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else cls.__attrs_attrs__
    return {field.name: None for field in fields if field.init}.keys()


@lru_cache(maxsize=512)
def quick_fields(cls: type) -> Set[str] | None:
    """Those of a dataclass that keeps them all in its `__dict__`."""
    return declared(cls) if tag_for(cls) is BY_NAME["!dataclass"] and not layout(cls)[0] else None


def _declares(marker: str) -> Fits:
    return lambda cls: any(marker in vars(base) for base in cls.__mro__) and is_bare(cls)


def _split_model(model: Any) -> tuple[Any, ...]:
    fields = attributes(model)
    extra, private, given = (fields.pop(name, None) for name in (_EXTRA, _PRIVATE, _SET))
    _require(type(model), fields)
    return fields, sorted({*fields, *(extra or ())} ^ set(given or ())) or None, extra, private


@builds("!model", lambda cls: inherits(cls, "pydantic:BaseModel") and is_bare(cls), _split_model)
def _model(
    cls: Any, fields: Fields, unset: list[str] | None, extra: Fields | None, private: Fields | None
) -> Any:
    model, given = _record(cls, fields), {*fields, *(extra or ())}.symmetric_difference(unset or ())
    for name, item in (_SET, given), (_EXTRA, extra), (_PRIVATE, private):
        if item is not None or not cls.__pydantic_root_model__:  # which has no slot for these
            object.__setattr__(model, name, item)
    return model


def _split_dataclass(record: Any) -> tuple[Fields]:
    # Not only the fields: __post_init__ does not run again, so what it set must be kept.
    held, names = attributes(record), declared(record.__class__)
    return ({name: held[name] if name in held else getattr(record, name) for name in names} | held,)


def _split_attrs(record: Any) -> tuple[Fields]:
    held = attributes(record)  # a hash holds in one process only
    return (held | dict.fromkeys(held.keys() & {"_attrs_cached_hash"}),)


@builds("!attrs", _declares("__attrs_attrs__"), _split_attrs)
@builds("!dataclass", _declares("__dataclass_fields__"), _split_dataclass)
def _record(cls: Any, fields: Fields) -> Any:
    _require(cls, fields)
    return restore(object.__new__(cls), fields)


def _require(cls: type, fields: Fields) -> None:
    if not declared(cls) <= fields.keys():
        raise ClassChanged(f"there is no value for its field {min(declared(cls) - set(fields))!r}")

"""Classes and values for round trips: `SPECIMENS` uses every tag, and `values` nests at random.

Decode them with `types=TYPES`, and compare with `assert_same`, which is stricter than `==`.
"""

import dataclasses
import datetime as dt
import enum
import ipaddress
import json
import re
import sqlite3
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import bson
import bson.tz_util
import pydantic
import pymongo.errors
from dateutil import tz
from hypothesis import strategies as st
from pymongo import results

from sandbox._codec import Codec

T = TypeVar("T")


class Colour(enum.Enum):
    RED = 1
    GREEN = (0, 255, 0)


class Tier(enum.StrEnum):
    FREE = "free"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: Any
    y: Any = 0


@dataclasses.dataclass
class Order:
    item: Any
    quantity: int = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Price:
    """Running `__post_init__` twice would double the cents again."""

    cents: int
    label: str = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "cents", self.cents * 2)
        object.__setattr__(self, "label", f"{self.cents}c")


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(alias="petName")


class Dog(Pet):
    tricks: int = 0

    @pydantic.field_validator("tricks")
    @classmethod
    def learn_one_more(cls, tricks):
        return tricks + 1


class Owner(pydantic.BaseModel, extra="allow"):
    pet: Pet | None = None
    data: Any = None
    _visits: int = pydantic.PrivateAttr(default=0)


class Page(pydantic.BaseModel, Generic[T]):
    rows: list[T]


class Scores(pydantic.RootModel[list[int]]):
    pass


class Refused(Exception):
    """Its constructor does not take its args, so pickle and copy both fail on it."""

    def __init__(self, *, code, detail):
        super().__init__(f"refused with {code}")
        self.code = code
        self.detail = detail


class Money:
    """Storable only through the Codec in `TYPES`."""

    def __init__(self, amount):
        self.amount = amount

    def __repr__(self):
        return f"Money({self.amount!r})"


TYPES = [Codec(Money, lambda money: money.amount, Money)]


def raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError(f"{function} did not raise")


def _regular():
    owner = Owner(pet=Dog(petName="Rex", tricks=1), nickname="R")
    owner._visits = 3
    return owner


def _noted():
    error = ValueError("bad row")
    error.add_note("row 7")
    return error


def _pytz_values():
    if find_spec("pytz") is None:
        return []
    import pytz

    summer = pytz.timezone("Europe/Paris").localize(dt.datetime(2020, 7, 1))
    return [summer, pytz.utc, pytz.timezone("Etc/GMT+1"), pytz.FixedOffset(90)]


_NOON = dt.datetime(2020, 5, 1, 12, 0, 0, 250)
_ID = bson.ObjectId("65f1c0de0000000000000001")
_WRITTEN = {"nInserted": 1, "writeErrors": []}

SPECIMENS = [
    None,
    {"z": [1, 1.0, True, "1", -0.0], "a": {"": "é\u2028\x00😀"}},
    [2**63 - 1, -(2**63), 2**63, 2**70, -(2**2001)],
    [float("nan"), float("inf"), float("-inf")],
    "lone \ud800 and split \ud83d\ude00",
    {1: "a", (2, 3): "b", None: "c", "\udc80": "d"},
    {"!tuple": [1, 2]},
    (1, ("two",)),
    {"b", "a", 3},
    frozenset({(1, 2)}),
    b"text \x00\xff\r\n",
    bytearray(b"\x80"),
    complex(1.5, float("inf")),
    range(1, 10, 3),
    deque([1, 2], maxlen=5),
    OrderedDict(b=1, a=2),
    Counter("abca"),
    MappingProxyType({"a": 1}),
    defaultdict(list, {1: ["x"]}),
    SimpleNamespace(b=1, a=(2,)),
    [Decimal("1.10"), Decimal("-0E-8"), Decimal("NaN")],
    Fraction(-1, 3),
    [re.compile(r"^a\d+", re.IGNORECASE), re.compile(b"\xff")],
    [Path("a/b.txt"), PurePosixPath("/etc"), PureWindowsPath(r"C:\Users")],
    UUID(int=7),
    [ipaddress.ip_address("192.0.2.1"), ipaddress.ip_address("::1")],
    [ipaddress.ip_network("192.0.2.0/24"), ipaddress.ip_interface("2001:db8::1/64")],
    [_NOON, _NOON.date(), _NOON.time(), _NOON.replace(tzinfo=dt.UTC), dt.timedelta(-1, 2, 3)],
    dt.time(1, 30, fold=1, tzinfo=dt.timezone(dt.timedelta(hours=5.5), "IST")),
    dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    pydantic.TypeAdapter(dt.datetime).validate_python("2020-05-01T12:00+02:00"),
    [_NOON.replace(tzinfo=bson.tz_util.utc), bson.tz_util.FixedOffset(60, "CET")],
    [_NOON.replace(tzinfo=z) for z in (tz.UTC, tz.tzoffset("X", 60), tz.gettz("Asia/Tokyo"))],
    tz.tzlocal(),
    *_pytz_values(),
    [Colour.GREEN, Tier.FREE, Access.READ | Access.WRITE, Access(0), Access(9)],
    Point(1, (2,)),
    [Order(Order("nested"), 2), Price(5)],
    _regular(),
    Page[Pet](rows=[Pet(petName="Tom")]),
    Scores([1, 2]),
    [pydantic.SecretStr(""), pydantic.SecretBytes(b"")],  # any other content is redacted
    [pydantic.HttpUrl("https://example.com/a?b=1"), pydantic.MongoDsn("mongodb://a:1,b:2/db")],
    [pydantic.NameEmail("Support", "support@example.com"), pydantic.ByteSize(1024)],
    raised(Dog, tricks="many"),
    [_ID, bson.Decimal128("1.10"), bson.Int64(5), bson.DatetimeMS(-(2**62))],
    [bson.Binary(b"\xff", 128), bson.Regex("^a", "i"), bson.Timestamp(5, 1)],
    [bson.MinKey(), bson.MaxKey(), bson.Code("x + 1", {"x": 1}), bson.SON([("b", 1), ("a", 2)])],
    bson.DBRef("players", _ID, "league", note="captain"),
    [results.InsertOneResult(_ID, True), results.InsertManyResult([1, 2], False)],
    [results.UpdateResult({"n": 1, "nModified": 1}, True), results.DeleteResult({"n": 0}, True)],
    [results.BulkWriteResult(_WRITTEN, True), results.ClientBulkWriteResult(_WRITTEN, True, False)],
    pymongo.errors.DuplicateKeyError("E11000", 11000, {"keyValue": {"_id": _ID}}),
    pymongo.errors.BulkWriteError(_WRITTEN),
    sqlite3.IntegrityError("UNIQUE constraint failed: t.id"),
    KeyError("k"),
    FileNotFoundError(2, "No such file or directory", "a.txt"),
    raised(b"\xff".decode),
    json.JSONDecodeError("Expecting value", "[1,", 3),
    Refused(code=402, detail={"due": Decimal("1.10")}),
    ExceptionGroup("two failed", [_noted(), ExceptionGroup("inner", [TimeoutError()])]),
    Money(Decimal("9.99")),
    raised(Decimal, "ten"),
]


def describe(value):
    """Everything that a program could observe of a value, as data that `==` compares exactly."""
    if type(value) is int:
        return hex(value)  # repr refuses the longest
    if isinstance(value, enum.Enum):
        inside = value.value
    elif isinstance(value, pydantic.BaseModel):
        inside = describe(value.__getstate__())
    elif isinstance(value, pydantic.SecretStr | pydantic.SecretBytes):
        inside = value.get_secret_value()
    elif isinstance(value, pydantic.ValidationError):
        inside = str(value), describe(value.errors())
    elif isinstance(value, BaseException):
        # str() shows a set in hash order, which is no part of its value.
        text = None if "{" in str(value) else str(value)
        inside = text, describe(value.args), describe(vars(value))
    elif dataclasses.is_dataclass(value):
        inside = [describe(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        pairs = [(describe(name), describe(item)) for name, item in value.items()]
        inside = pairs, getattr(value, "default_factory", None)
    elif isinstance(value, set | frozenset):
        inside = sorted(map(describe, value), key=repr)
    elif isinstance(value, list | tuple | deque):
        inside = [describe(item) for item in value], getattr(value, "maxlen", None)
    else:
        inside = repr(value)
    return type(value), inside


def assert_same(got, expected):
    assert describe(got) == describe(expected)


_any_character = st.characters(exclude_categories=()) | st.sampled_from("\ud800\udfff!")
_text = st.text(_any_character, max_size=8) | st.sampled_from(["!tuple", "!dict", '"!', "\\u0021"])
_zones = st.sampled_from(
    [None, dt.UTC, dt.timezone(dt.timedelta(microseconds=5)), ZoneInfo("America/New_York")]
)
_hashable = st.one_of(
    st.none(),
    st.booleans(),
    st.integers() | st.integers(-(2**80), 2**80),
    st.floats(),
    _text,
    st.binary(max_size=8),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.uuids(),
    st.dates(),
    st.times(timezones=_zones),
    st.datetimes(timezones=_zones),
    st.timedeltas(),
    st.sampled_from([*Colour, *Tier, *Access]),
)
_keys = _hashable | st.tuples(_hashable, _hashable) | st.frozensets(_hashable, max_size=2)


def _containers(inner):
    lists = st.lists(inner, max_size=4)
    dicts = st.dictionaries(_text | _keys, inner, max_size=4)
    return st.one_of(
        lists,
        dicts,
        lists.map(tuple),
        lists.map(deque),
        dicts.map(OrderedDict),
        dicts.map(lambda content: defaultdict(int, content)),
        st.builds(Point, inner, inner),
        st.builds(Order, inner),
        inner.map(lambda data: Owner(data=data)),
        inner.map(lambda detail: Refused(code=1, detail=detail)),
    )


values = st.recursive(
    _keys | st.sets(_keys, max_size=3) | st.sampled_from(SPECIMENS), _containers, max_leaves=12
)

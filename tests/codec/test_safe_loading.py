"""A cassette is data: nothing that it names is imported or called."""

import dataclasses
import enum
import json
import subprocess
import sys
import types
from typing import NamedTuple

import pydantic
import pytest
from psycopg.types.range import Range

from sandbox import CassetteError, Sandbox
from sandbox._codec.tags import BY_NAME

RAN = []
PARTS = {
    "!attrs": [{"a": 1}],
    "!dataclass": [{"a": 1}],
    "!enum": ["A"],
    "!exception": [["a"], {"a": 1}],
    "!flag": [["A"], 4],
    "!model": [{"a": 1}],
    "!namedtuple": [{"a": 1}],
    "!postgres": [{"a": 1}],
    "!pydantic.secret": ["a"],
    "!pydantic.url": ["https://example.com/"],
}


class Noisy:
    def __new__(cls, *args, **kwargs):
        RAN.append("new")

    def __init__(self, *args, **kwargs):
        RAN.append("init")

    def __setattr__(self, name, value):
        RAN.append("setattr")

    def __setstate__(self, state):
        RAN.append("setstate")


@dataclasses.dataclass(init=False)
class NoisyRecord(Noisy):
    a: int


class NoisyAttrs(Noisy):
    __attrs_attrs__ = ()


class NoisyError(Noisy, Exception):
    pass


class NoisyModel(pydantic.BaseModel):
    a: int

    def model_post_init(self, context):
        RAN.append("post_init")

    @pydantic.field_validator("a")
    @classmethod
    def check(cls, value):
        RAN.append("validator")


class Row(NamedTuple):
    a: int


class NoisyRow(Noisy, Row):
    pass


class NoisyFlag(enum.IntFlag):
    A = 1

    @classmethod
    def _missing_(cls, value):
        RAN.append("missing")


class NoisyEnum(enum.Enum):
    A = 1


class NoisyRange(Noisy, Range):
    pass


class NoisySecret(Noisy, pydantic.SecretStr):
    pass


class NoisyUrl(Noisy, pydantic.AnyUrl):
    pass


@dataclasses.dataclass
class Finalized:
    a: int

    def __del__(self):
        RAN.append("del")


def function(*args):
    RAN.append("function")


KINDS = {
    "!attrs": NoisyAttrs,
    "!dataclass": NoisyRecord,
    "!enum": NoisyEnum,
    "!exception": NoisyError,
    "!flag": NoisyFlag,
    "!model": NoisyModel,
    "!namedtuple": NoisyRow,
    "!postgres": NoisyRange,
    "!pydantic.secret": NoisySecret,
    "!pydantic.url": NoisyUrl,
}


@pytest.fixture
def load(cassette):
    """Replay a call whose result is this JSON, and check that no code of this module ran."""

    def load(tree):
        line = json.dumps({"tool": "tool", "args": {}, "result": tree})
        cassette.write_text(f'{{"cassette":"tool-sandbox","format":1}}\n{line}\n')
        RAN.clear()
        try:
            with Sandbox(cassette) as box:
                return box.wrap({"tool": lambda: function()})["tool"]()
        finally:
            assert RAN == []

    return load


def name(thing):
    return f"{thing.__module__}:{thing.__qualname__}"


def test_these_tests_cover_every_tag_that_names_a_class():
    assert {tag.name for tag in BY_NAME.values() if tag.fits} == set(KINDS)


@pytest.mark.parametrize("tag", KINDS)
class TestATagThatNamesAClass:
    def test_no_constructor_validator_or_hook_runs(self, load, tag):
        assert type(load({tag: [name(KINDS[tag]), *PARTS[tag]]})) is KINDS[tag]

    def test_a_class_of_another_kind_is_refused(self, load, tag):
        for cls in {*KINDS.values(), Noisy, Finalized, subprocess.Popen, type} - {KINDS[tag]}:
            with pytest.raises(
                CassetteError, match=f"line 2: .* not of the kind that {tag} stores"
            ):
                load({tag: [name(cls), *PARTS[tag]]})

    def test_a_function_is_not_called(self, load, tag):
        with pytest.raises(CassetteError, match="is not loaded"):
            load({tag: [name(function), *PARTS[tag]]})

    def test_a_module_is_not_imported(self, load, tag, tmp_path, monkeypatch):
        (tmp_path / "not_yet_imported.py").write_text("class Thing(Exception): pass")
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(CassetteError, match=r"never imports one.*types="):
            load({tag: ["not_yet_imported:Thing", *PARTS[tag]]})
        assert "not_yet_imported" not in sys.modules


def test_an_exception_with_a_message_of_its_own_runs_no_hook_and_no_finalizer(load):
    class Hooked(NoisyError):
        __init_subclass__ = __del__ = __str__ = function

    assert str(load({"!exception": [name(Hooked), [], {}, "said"]})) == "said"
    assert RAN == []


def test_a_module_that_loads_its_names_on_demand_is_not_asked(load, monkeypatch):
    module = types.ModuleType("on_demand")
    module.__getattr__ = function
    monkeypatch.setitem(sys.modules, "on_demand", module)
    with pytest.raises(CassetteError, match="is not loaded"):
        load({"!dataclass": ["on_demand:Thing", {}]})


@pytest.mark.parametrize(
    ("tree", "says"),
    [
        ({"!custom": [name(function), 1]}, "a Codec that this sandbox lacks"),
        ({"!defaultdict": [{}, name(function)]}, "its factory must be one of"),
        ({"!decimal.signal": "Decimal"}, "the only classes that are stored"),
        ({"!pickle": "..."}, "unknown.*upgrade"),
        ({"!tuple": [], "a": 1}, "not alone in its object"),
        ({"!tuple": {"!range": [0, 10**12, 1]}}, "range in place of list"),
        ({"!bytes": 10**12}, "int in place of str"),
        ({"!dict": [["a", 1], ["a", 2]]}, "a key appears twice"),
        ({"!set": [[]]}, "unhashable"),
        ({"!dateutil.zone": "../../calls.jsonl"}, "no zone name"),
        ({"!zoneinfo": "/calls"}, "no zone name"),
        ({"!datetime": ["2020-01-01T00:00:00+09:00", {"!zoneinfo": "Asia/Baku"}, 0]}, "rules"),
        ({"!pattern": ["a" * 4097, 0]}, "limit of 4,096 characters"),
        ({"!pattern": ["a", 128]}, "would print"),
        ({"!fraction": [{"!int": hex(2**65536)}, 3]}, "limit of 65,536 bits"),
        ({"!flag": [name(NoisyFlag), [], {"!int": hex(2**4096)}]}, "limit of 4,096 bits"),
        (
            {"!exception": ["builtins:UnicodeDecodeError", [], {"object": "text", "start": 0}]},
            "its object must be bytes",
        ),
        ({"!dataclass": [name(NoisyRecord), {}]}, "has changed.*no value for its field 'a'"),
        ({"!model": [name(NoisyModel), {"b": 1}]}, "has changed.*no value for its field 'a'"),
        ({"!namedtuple": [name(Row), {"b": 1}]}, "has changed.*fields are now a"),
        ({"!namedtuple": ["psycopg.rows:Row", {"a=print()": 1}]}, "valid identifiers"),
        ({"!numpy.array": [["a"] * 9, {"!numpy.dtype": "U100000000"}, [9]]}, "past the limit"),
        ({"!numpy.array": [[1], {"!numpy.dtype": "i8"}, [10**12]]}, "cannot reshape"),
        ({"!pandas.dtype": "datetime64[s, dateutil/../calls.jsonl]"}, "names a file"),
        ({"!pandas.timestamp": ["2020-01-01", "s", "dateutil/../calls.jsonl"]}, "str in place"),
        ({"!enum": [name(NoisyEnum), "B"]}, "has changed.*no member 'B'"),
    ],
    ids=lambda item: next(iter(item)) if type(item) is dict else "",
)
def test_a_value_that_cannot_be_rebuilt_is_refused_with_its_line_and_cause(load, tree, says):
    with pytest.raises(CassetteError, match=rf"calls\.jsonl, line 2: .*{says}"):
        load(tree)

"""What the agent gets on replay is what it got when recording: type, value and key order."""

import dataclasses
import datetime as dt
import enum
import io
import os
import socket
import subprocess
import sys
from collections import OrderedDict, defaultdict
from decimal import Decimal
from zoneinfo import ZoneInfo

import freezegun
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import CassetteError, CassetteMiss, Codec, Sandbox
from sandbox._codec import MAX_DEPTH
from tests.values.specimens import SPECIMENS, TYPES, Money, Order, assert_same, values


def record(cassette, tool, *args, types=TYPES):
    with Sandbox(cassette, mode="record", types=types) as box:
        return box.wrap({"tool": tool}, writes=[])["tool"](*args)


def replay(cassette, tool, *args, types=TYPES):
    with Sandbox(cassette, types=types, check_code=False) as box:
        return box.wrap({"tool": tool}, writes=[])["tool"](*args)


def echo(value):
    return value


def never(value):
    raise AssertionError("a real tool ran on replay")


def assert_round_trip(cassette, value):
    """As an argument, which must match itself, and as the result."""
    assert_same(record(cassette, echo, value), value)
    assert_same(replay(cassette, never, value), value)


@pytest.mark.parametrize("value", SPECIMENS, ids=lambda value: type(value).__name__)
def test_a_specimen_comes_back_as_it_was(cassette, value):
    assert_round_trip(cassette, value)


@settings(max_examples=50)
@given(values)
def test_a_generated_value_comes_back_as_it_was(cassette, value):
    assert_round_trip(cassette, value)


def test_values_come_back_under_freezegun(cassette):
    # freezegun takes seconds to patch every framework that other tests have loaded.
    ours = {"sandbox", "tests", "bson", "dateutil", "pytz", *sys.stdlib_module_names}
    others = {f"{name.partition('.')[0]}." for name in sys.modules} - {f"{name}." for name in ours}
    with freezegun.freeze_time("2020-05-01 12:00", ignore=list(others)):
        assert_round_trip(cassette, SPECIMENS)
        frozen = [dt.datetime.now(), dt.date.today(), dt.datetime.now(dt.UTC)]
        assert type(frozen[0]).__name__ == "FakeDatetime"
        record(cassette, echo, frozen)
        assert replay(cassette, never, frozen) == frozen
    real = [dt.datetime(2020, 5, 1, 12), dt.date(2020, 5, 1)]
    real.append(real[0].replace(tzinfo=dt.UTC))
    assert_same(replay(cassette, never, real), real)


@settings(max_examples=30)
@given(st.text(st.characters(exclude_categories=())) | st.sampled_from(["\r\n", "\x85", "\ufeff"]))
def test_any_text_comes_back_as_a_value_and_as_a_key(cassette, text):
    assert_round_trip(cassette, [text, {text: 1}])


@pytest.mark.parametrize(
    "value",
    [{"!tuple": [1]}, {"!": 1, "a": 2}, {"!dict": [["a", 1]]}, '{"!tuple":[1]}', ["!enum", "a:B"]],
)
def test_data_that_looks_like_a_tag_stays_data(cassette, value):
    assert_round_trip(cassette, value)


def test_plain_data_is_stored_as_plain_json(cassette):
    record(cassette, lambda: {"b": [1, 2.0, None], "a": "é"})
    assert '"result":{"b":[1,2.0,null],"a":"é"}' in cassette.read_text(encoding="utf-8")


def test_a_set_is_written_the_same_in_every_process():
    code = (
        "from sandbox._codec import Coder;"
        "print(Coder().dumps({frozenset('abcdef'), *'ghijkl', ('m', 1)}))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": s}
        )
        for s in "12"
    }
    assert len(outputs) == 1


class TestAsAnArgument:
    def test_values_that_python_calls_equal_are_told_apart(self, cassette):
        arguments = [1, True, 1.0, "1", Decimal(1), [1], (1,), {1}, b"1", {1: 1}, {"1": 1}]
        for mode, order in ("record", arguments), ("replay", arguments[::-1]):
            with Sandbox(cassette, mode=mode) as box:
                show = box.wrap({"show": lambda value: repr(value)}, writes=[])["show"]
                assert list(map(show, order)) == list(map(repr, order))

    def test_order_counts_only_where_equality_counts_it(self, cassette):
        record(cassette, echo, [{"a": 1, "b": 2}, {1: 1, 2: 2}, OrderedDict(a=1, b=2)])
        assert replay(cassette, never, [{"b": 2, "a": 1}, {2: 2, 1: 1}, OrderedDict(a=1, b=2)])
        with pytest.raises(CassetteMiss):
            replay(cassette, never, [{"a": 1, "b": 2}, {1: 1, 2: 2}, OrderedDict(b=2, a=1)])


@pytest.mark.parametrize(
    "error",
    [value for value in SPECIMENS if isinstance(value, Exception)],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_is_raised_again_as_its_own_class(cassette, error):
    def fail(value):
        raise error

    with Sandbox(cassette, mode="record") as box, pytest.raises(type(error)):
        box.wrap({"tool": fail})["tool"](1)
    with pytest.raises(type(error)) as replayed:
        replay(cassette, never, 1)
    assert replayed.value is not error
    assert_same(replayed.value, error)


class TestClassesMadeAtRunTime:
    @staticmethod
    def make():
        class Size(enum.Enum):
            SMALL = 1

        @dataclasses.dataclass
        class Parcel:
            size: Size

        class Reply(pydantic.BaseModel):
            parcels: list[Parcel]

        return Reply, Reply(parcels=[Parcel(Size.SMALL)])

    def test_the_tools_annotation_picks_among_classes_of_one_name(self, cassette):
        record(cassette, lambda: self.make()[1])
        cls, expected = self.make()
        _newer = self.make()

        def tool() -> cls: ...

        assert replay(cassette, tool) == expected

    def test_types_picks_among_classes_of_one_name(self, cassette):
        record(cassette, lambda: self.make()[1])
        cls, expected = self.make()
        _newer = self.make()
        assert replay(cassette, lambda: None, types=[cls]) == expected


class Name(str):
    pass


def nested(levels, wrap):
    value = None
    for _ in range(levels):
        value = wrap(value)
    return value


def cycle():
    rows = [1]
    rows.append({"all": rows})
    return rows


class TestWhatCannotBeStored:
    @pytest.mark.parametrize(
        ("value", "says"),
        [
            ({"rows": [Order(object())]}, r"object at value\['rows'\]\[0\]\.item.*Codec\(object,"),
            (Name("a subclass"), r"Name at value: it would not come back as it is"),
            (echo, "function"),
            (Order, "the only classes that are stored"),
            (io.BytesIO(), r"Codec\(BytesIO,"),
            ([iter([1])], "return a list"),
            (defaultdict(lambda: 0), "default_factory"),
            (cycle(), r"value\[1\]\['all'\]: it contains itself"),
            (nested(MAX_DEPTH + 1, lambda inner: [inner]), "limit of 128 levels"),
            (nested(10_000, lambda inner: {"a": inner}), "limit of 128 levels"),
            (dt.datetime(2020, 1, 1, tzinfo=dt.tzinfo()), "datetime"),
        ],
        ids=lambda item: type(item).__name__,
    )
    def test_it_is_an_error_while_recording_that_says_where(self, cassette, value, says):
        with pytest.raises(CassetteError, match=rf"tool\(\) can't be recorded.*{says}"):
            record(cassette, lambda: value)
        assert not cassette.exists()

    def test_a_socket_as_an_argument_names_ignore(self, cassette):
        with socket.socket() as unconnected, pytest.raises(CassetteError) as error:
            record(cassette, echo, unconnected)
        assert 'ignore=["value"]' in str(error.value)

    @pytest.mark.parametrize(
        "wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}, Order], ids=lambda f: repr(f(0))
    )
    def test_the_deepest_value_within_the_limit_is_stored(self, cassette, wrap):
        value = nested(MAX_DEPTH, wrap)
        record(cassette, lambda: value)
        assert replay(cassette, lambda: None) == value


class TestCodecs:
    def test_one_wins_over_the_built_in_handling(self, cassette):
        types = [Codec(ZoneInfo, lambda zone: zone.key.upper(), str.lower)]
        assert record(cassette, lambda: ZoneInfo("Asia/Baku"), types=types) == "asia/baku"

    def test_replay_without_it_names_the_fix(self, cassette):
        record(cassette, lambda: Money(1))
        with pytest.raises(CassetteError, match=r"line 2: .*Pass the same types="):
            replay(cassette, lambda: None, types=[])

    @pytest.mark.parametrize(
        ("codec", "says"),
        [
            (Codec(Money, lambda money: 1 / 0, Money), "encode raised ZeroDivisionError"),
            (Codec(Money, repr, int), "decode of the Codec .* raised ValueError"),
            (Codec(Money, echo, echo), "gave the same type"),
            (Codec(Money, lambda money: [money], echo), "contains itself"),
        ],
    )
    def test_a_broken_one_fails_while_recording(self, cassette, codec, says):
        with pytest.raises(CassetteError, match=says):
            record(cassette, lambda: Money(1), types=[codec])

    def test_one_does_not_cover_subclasses(self, cassette):
        with pytest.raises(CassetteError, match="does not cover subclasses"):
            record(cassette, lambda: type("Coins", (Money,), {})(1))

    @pytest.mark.parametrize(
        ("make", "says"),
        [
            (lambda: Codec(Money(1), echo, echo), "takes a class first"),
            (lambda: Codec(dict, echo, echo), "can't replace dict"),
            (lambda: Codec(Money, echo, None), "needs two functions"),
            (lambda: Sandbox(types=Money), r"Write types=\["),
            (lambda: Sandbox(types=["Money"]), "a class or a Codec"),
            (lambda: Sandbox(types=[*TYPES, Codec(Money, echo, echo)]), "two Codecs"),
        ],
    )
    def test_a_wrong_declaration_is_refused_at_once(self, make, says):
        with pytest.raises((TypeError, ValueError), match=says):
            make()

import copy
import enum
import io
import itertools
import logging
import os
import random
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Generic, TypeVar

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox import Sandbox
from sandbox._errors import SandboxError
from sandbox.worlds import Change, ObjectWorld

Point = namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED BLUE")


@dataclass(frozen=True, slots=True)
class Basket:
    items: list = field(default_factory=list)


class Account(pydantic.BaseModel, extra="allow", validate_assignment=True):
    items: list[int] = []
    _pin: int = 1


class Node(Generic[TypeVar("T")]):
    def __init__(self, name=""):
        self.name, self.items, self.links = name, [], set()


class Car:
    def __init__(self):
        self.fuel = 0

    def fill(self, litres):
        self.fuel += litres
        return self.fuel


class Hidden:
    __slots__ = ("__count", "unset")

    def __init__(self):
        self.__count = 0

    def bump(self):
        self.__count += 1


def counter():
    count = 0

    def bump():
        nonlocal count
        count += 1

    return bump


def graph():
    nodes = [Node(f"n{n}") for n in range(12)]
    for node in nodes:
        node.links = set(nodes) - {node}
    return set(nodes)


CHANGES = {
    "dict order": (lambda: {"a": 1, "b": 2}, lambda value: value.update(a=value.pop("a"))),
    "ordered dict": (lambda: OrderedDict(a=1, b=2), lambda value: value.move_to_end("a")),
    "defaultdict": (lambda: defaultdict(lambda: 0), lambda value: value["read"]),
    "counter": (Counter, lambda value: value.update("a")),
    "list": (lambda: [1, 2], list.reverse),
    "deque": (lambda: deque([1, 2], maxlen=2), deque.rotate),
    "bytearray": (bytearray, lambda value: value.append(1)),
    "set": (lambda: {"a", "b", ("c", frozenset("de")), frozenset("fg")}, set.pop),
    "graph": (graph, lambda value: next(iter(value)).links.pop()),
    "dataclass": (Basket, lambda value: value.items.append(1)),
    "model": (Account, lambda value: value.items.append(1)),
    "model extra": (Account, lambda value: setattr(value, "note", "x")),
    "model private": (Account, lambda value: setattr(value, "_pin", 2)),
    "instance": (Node, lambda value: setattr(value, "added", 1)),
    "namespace": (SimpleNamespace, lambda value: setattr(value, "added", 1)),
    "private slot": (Hidden, Hidden.bump),
    "empty slot": (Hidden, lambda value: setattr(value, "unset", None)),
    "count": (lambda: [itertools.count(1)], lambda value: next(value[0])),
    "iterator": (lambda: [iter([1, 2])], lambda value: next(value[0])),
    "random": (lambda: [random.Random(1)], lambda value: value[0].random()),
    "closure": (lambda: [counter()], lambda value: value[0]()),
    "bound method": (lambda: [Hidden().bump], lambda value: value[0]()),
    "renamed key": (lambda: {"a": 1}, lambda value: value.update(b=value.pop("a"))),
    "equal value": (lambda: [[1]], lambda value: value[0].__setitem__(0, True)),
    "moved item": (lambda: [[1], []], lambda value: value[1].append(value[0].pop())),
    "renamed attribute": (Node, lambda value: vars(value).update(to=vars(value).pop("links"))),
    "class": (
        lambda: [Car()],
        lambda value: setattr(value[0], "__class__", type("Van", (Car,), {})),
    ),
    "buffer": (lambda: [io.StringIO()], lambda value: value[0].write("x")),
}
VALUES = [
    *(None, 0, 1, True, 1.0, 0.0, -0.0, float("nan"), 10**5000, "1", b"1", "\ud800", "end"),
    *((), [], {}, set(), frozenset(), [[], []], [[[]]], ["a", "b"], ["ab"], (1, 2), Point(1, 2)),
    *(Decimal("1.1"), Decimal("1.10"), Fraction(1, 3), Colour.RED, Colour.BLUE, int, len),
    *(date(2026, 5, 1), datetime(2026, 5, 1), datetime(2026, 5, 1, tzinfo=UTC), timedelta(1)),
    *(uuid.UUID(int=1), PurePosixPath("a"), threading.Lock(), logging.getLogger("shop")),
]


def fingerprint(value):
    return ObjectWorld(lambda: [value]).fingerprint()


def all_fingerprints():
    seeds = [ObjectWorld(factory).fingerprint() for factory, _ in CHANGES.values()]
    return seeds + [fingerprint(value) for value in VALUES]


@pytest.mark.parametrize(("factory", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen_and_a_reset_undoes_it_in_place(factory, change):
    world = ObjectWorld(factory)
    state = world.state
    for _ in range(2):
        assert world.fingerprint() == world.seed_hash()
        change(state)
        assert world.seed_hash() != world.fingerprint()
        assert ObjectWorld(factory).fingerprint() == world.seed_hash()
        world.reset()
        assert world.state is state


def test_values_that_a_tool_could_tell_apart_have_different_fingerprints():
    assert len({fingerprint(value) for value in VALUES}) == len(VALUES)


def test_fingerprints_are_the_same_in_a_process_with_another_hash_seed():
    code = "from tests.worlds.test_object import all_fingerprints as f; print(*f())"
    output = subprocess.check_output(
        [sys.executable, "-c", code],
        env={**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)},
        text=True,
    )
    assert output.split() == all_fingerprints()


def test_sharing_a_list_is_state_and_sharing_a_tuple_is_not():
    items, pair = [1], (1, 2)
    assert fingerprint([items, items]) != fingerprint([items, [1]])
    assert fingerprint([pair, pair]) == fingerprint([pair, (*pair,)])


def test_dates_made_under_freezegun_digest_like_real_ones():
    freezegun = pytest.importorskip("freezegun")
    real = [datetime(2026, 5, 1, 9, tzinfo=UTC), date(2026, 5, 1)]
    expected = fingerprint(real)
    # Patching every library that the test run has loaded would take seconds.
    libraries = [name for name in sys.modules if not name.startswith(("sandbox", "test"))]
    with freezegun.freeze_time("2026-05-01 09:00", ignore=libraries):
        assert type(date.today()).__name__ == "FakeDate"
        assert fingerprint([datetime.now(UTC), date.today()]) == fingerprint(real) == expected


def test_a_write_to_an_array_is_seen():
    numpy = pytest.importorskip("numpy")
    world = ObjectWorld(lambda: {"grid": numpy.zeros(5000)})
    assert world.state["grid"].sum() == 0
    assert world.fingerprint() == world.seed_hash()
    world.state["grid"][2500] = 1
    assert world.fingerprint() != world.seed_hash()


def test_pandas_values_are_state_and_reading_them_changes_nothing():
    pandas, numpy = pytest.importorskip("pandas"), pytest.importorskip("numpy")

    def build():
        days = pandas.date_range("2026-05-01", periods=2, tz="UTC")
        frame = pandas.DataFrame({"item": ["bat", None], "price": [1.5, 2], "day": days})
        frame["size"] = pandas.Categorical(["S", "M"])
        others = [days, days[0], days[1] - days[0], pandas.NA, pandas.NaT, numpy.float32(1)]
        return {"frame": frame, "stock": pandas.Series({"bat": 3}), "others": others}

    world = ObjectWorld(build)
    frame, stock = world.state["frame"], world.state["stock"]
    for change in (
        lambda: frame.loc.__setitem__((0, "price"), 1.5 + 1e-15),
        lambda: frame.loc.__setitem__((1, "item"), "cap"),
        lambda: frame.rename(columns={"price": "cost"}, inplace=True),
        lambda: stock.__setitem__("cap", 1),
        lambda: world.state["others"].__setitem__(1, pandas.Timestamp("2026-05-02", tz="UTC")),
    ):
        assert (frame.price.sum(), stock["bat"], len(frame.groupby("item"))) == (3.5, 3, 1)
        assert world.state["others"][0].is_monotonic_increasing
        assert world.fingerprint() == world.seed_hash()
        change()
        assert len(world.changes()) >= 1
        world.reset()


@pytest.mark.parametrize(
    "held", [lambda db: db, lambda db: {"db": db}, lambda db: [db.client, db.orders, [db]]]
)
def test_a_mongomock_database_extends_under_freezegun(cassette, held):
    mongomock, freezegun = pytest.importorskip("mongomock"), pytest.importorskip("freezegun")
    built = []

    def build():
        built.append(db := mongomock.MongoClient().shop)
        db.orders.insert_one({"item": "bat", "at": datetime.now()})
        return held(db)

    def run(mode, *items):
        with Sandbox(cassette, mode=mode, world=world) as box:
            tools = box.wrap([order, count, index])
            counts = [(tools[0](item), tools[1]())[1] for item in items]
            tools[2](items[-1])
        assert [step.write for step in box.trace] == [True, False] * len(items) + [True]
        return counts

    def order(item):
        db.orders.insert_one({"item": item, "at": datetime.now()})

    def count():
        return db.orders.count_documents({}) + db.unused.count_documents({})

    def index(field):
        db.orders.create_index(field)

    libraries = [n for n in sys.modules if not n.startswith(("sandbox", "test", "mongomock"))]
    with freezegun.freeze_time("2026-05-01", ignore=libraries), ObjectWorld(build) as world:
        db = world.state is not None and built[-1]
        assert run("record", "cap") == [2]
        assert run("extend", "cap", "ball") == run("replay", "cap", "ball") == [2, 3]


def test_nesting_may_go_deeper_than_pythons_stack():
    def chain(end):
        for _ in range(sys.getrecursionlimit() + 1):
            end = [end]
        return end

    assert fingerprint(chain(1)) != fingerprint(chain(2))


def test_what_refers_back_to_the_state_still_does_after_a_reset():
    class Shop:
        def __init__(self):
            self.sold = 0
            self.till = SimpleNamespace(shop=self)
            self.handlers = {"sell": self.sell, "peek": lambda: self.sold}

        def sell(self):
            self.sold += 1

    world = ObjectWorld(Shop)
    shop = world.state
    shop.sell()
    world.reset()
    shop.handlers["sell"]()
    assert shop.till.shop is shop
    assert shop.sold == shop.handlers["peek"]() == 1


def test_a_reference_back_that_cannot_be_moved_is_named():
    def factory():
        state = {}
        state["pair"] = (state, 1)
        return state

    world = ObjectWorld(factory)
    world.state["x"] = 1
    with pytest.raises(SandboxError, match=r"state\['pair'\]\[0\] refers back.*one level down"):
        world.reset()


def test_what_cannot_be_digested_is_named_and_a_reset_clears_it():
    world = ObjectWorld(lambda: {"nodes": [Node()]})
    world.state["nodes"][0].items = (n for n in range(3))
    with pytest.raises(SandboxError, match=r"state\['nodes'\]\[0\]\.items, a builtins\.generator"):
        world.fingerprint()
    world.reset()
    assert world.fingerprint() == world.seed_hash()


@pytest.mark.parametrize("state", [None, 3, "text", (1, []), Colour.RED, dict])
def test_a_state_that_cannot_be_refilled_is_refused(state):
    with pytest.raises(SandboxError, match="in place"):
        ObjectWorld(lambda: state).fingerprint()


def test_a_state_given_in_place_of_a_factory_is_refused():
    with pytest.raises(TypeError, match="deepcopy"):
        ObjectWorld({"stock": 1})


@pytest.mark.parametrize("hand_out", [lambda seed: seed, copy.copy])
def test_a_factory_that_shares_an_object_is_caught_once_that_is_written(hand_out):
    seed = {"orders": []}
    world = ObjectWorld(lambda: hand_out(seed))
    assert world.fingerprint() == world.seed_hash()
    world.state["orders"].append(1)
    for method in world.fingerprint, world.reset:
        with pytest.raises(SandboxError, match=r"same objects.*state\['orders'\].*deepcopy"):
            method()
    assert seed == {"orders": [1]}


def test_a_factory_that_does_not_repeat_is_caught_at_first_use_or_at_a_reset():
    with pytest.raises(SandboxError, match=r"at state\['shop'\]\.opened, .*now="):
        ObjectWorld(lambda: {"shop": SimpleNamespace(opened=time.time_ns())}).fingerprint()
    seed = [1]
    world = ObjectWorld(lambda: list(seed))
    world.state.append(2)
    seed.clear()
    with pytest.raises(SandboxError, match="different state"):
        world.reset()
    assert world.state == [1, 2]


def test_a_factory_draws_the_same_ids_each_time():
    def build():
        return [uuid.uuid4(), uuid.uuid4(), random.random()]

    assert ObjectWorld(build).state == ObjectWorld(build).state != build()
    assert len(set(ObjectWorld(build).state)) == 3


def test_what_a_factory_installs_is_the_state_after_each_reset():
    app = SimpleNamespace()

    def build():
        nonlocal state
        state = {"orders": []}
        app.orders = state["orders"]
        return state

    state, world = None, ObjectWorld(build)
    for _ in range(3):
        assert (world.state, state) == ({"orders": []},) * 2
        app.orders.append(1)
        state["open"] = True
        assert len(world.changes()) == 2
        assert world.state is state
        world.reset()


def test_the_factory_runs_neither_before_first_use_nor_for_a_reset_at_the_seed():
    built = []
    with ObjectWorld(lambda: built.append(1) or {"orders": []}) as world:
        world.reset()
        assert not built
        orders = world.state["orders"]
        built.clear()
        world.reset()
        assert not built
        assert world.state["orders"] is orders


def test_uuids_change_the_world_and_repeat_after_a_reset():
    world = ObjectWorld(lambda: [world.uuid()])
    drawn = [world.uuid(), world.uuid()]
    assert world.fingerprint() != world.seed_hash()
    assert len({*drawn, *world.state}) == 3
    assert {(value.version, value.variant) for value in drawn} == {(4, uuid.RFC_4122)}
    world.reset()
    assert world.fingerprint() == world.seed_hash()
    assert [world.uuid(), world.uuid()] == drawn


EDITS = [
    lambda a, b: a.append(b),
    lambda a, b: a.append([{"n": len(b)}, (b, 1), {len(a), "x"}]),
    lambda a, b: a and a.pop(0),
    lambda a, b: a.reverse(),
    lambda a, b: a.insert(0, 1.0),
    lambda a, b: a and b.append(a.pop()),
    lambda a, b: a.append(SimpleNamespace(held=b, buffer=bytearray(len(a)))),
]


@given(st.lists(st.tuples(st.sampled_from(EDITS), *[st.integers(0, 69)] * 2), max_size=12))
def test_a_fingerprint_kept_up_edit_by_edit_equals_one_taken_at_the_end(edits):
    def build(edits=(), after_each=lambda: None, state=None):
        state = state or [[n] for n in range(70)]
        lists = list(state)
        for edit, a, b in edits:
            edit(lists[a], lists[b])
            after_each()
        return state

    world = ObjectWorld(build)
    build(edits, world.fingerprint, world.state)
    assert world.fingerprint() == ObjectWorld(lambda: build(edits)).fingerprint()
    world.reset()
    assert world.state == build()


def test_an_object_directly_in_the_state_survives_a_reset():
    def build():
        car = Car()
        return {"car": car, "garage": {"parked": car, "pump": car.fill}}

    world = ObjectWorld(build)
    car = world.state["car"]
    for litres in 10, 5:
        with Sandbox(world=world) as box:
            assert box.wrap(car).fill(litres) == litres
        assert [step.write for step in box.trace] == [True]
    assert world.state["garage"]["parked"] is car
    assert world.state["garage"]["pump"](1) == car.fuel == 6


def test_an_object_that_is_deeper_or_also_in_a_tuple_is_left_behind():
    def build():
        pinned = Car()
        return {"kept": Car(), "pinned": pinned, "pair": (pinned,), "garage": [Car()]}

    world = ObjectWorld(build)
    for _ in range(2):
        cars = [world.state["kept"], world.state["pinned"], world.state["garage"][0]]
        cars[0].fill(1)
        world.reset()
        assert [world.left_behind(car) for car in (*cars, Car())] == [False, True, True, False]
        assert world.fingerprint() == world.seed_hash()


def test_changes_are_listed_under_each_top_level_key():
    world = ObjectWorld(
        lambda: {"funds": 100, "orders": {7: {"paid": 0}}, "log": ["a", "b"], "car": Car(), "x": 1}
    )
    assert world.changes() == []
    state = world.state
    state["funds"], state["orders"][7]["paid"], state["user"] = 70, 30, Account(note="new")
    state["car"].fill(5), state["log"].pop(0), state["log"].append("c"), state.pop("x")
    changes = world.changes()
    world.reset()
    assert changes == [
        Change("funds", None, 100, 70),
        Change("orders", 7, {"paid": 0}, {"paid": 30}),
        Change("log", None, "a", None),
        Change("log", None, None, "c"),
        Change("car", None, {"fuel": 0}, {"fuel": 5}),
        Change("x", None, 1, None),
        Change("user", None, None, {"items": [], "note": "new", "_pin": 1}),
    ]

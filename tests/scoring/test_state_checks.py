import copy
import sqlite3
from collections import namedtuple
from contextlib import closing
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import Sandbox, SandboxError
from sandbox.scoring import Chain, Run, Verdict, checks
from sandbox.worlds import MongoWorld, ObjectWorld

Pair = namedtuple("Pair", "a b")


@dataclass
class Shop:
    orders: list


class Unhashable:
    def __init__(self, n):
        self.n = n

    def __eq__(self, other):
        return self.n == other.n


def compare(found, expected, **options):
    return checks.state(lambda world: found, expected, **options)(Run(world="world"))


ROWS = st.lists(st.dictionaries(st.sampled_from("ab"), st.integers(0, 2)), max_size=5)


@settings(max_examples=40)
@given(ROWS, ROWS, st.randoms())
def test_two_end_states_are_equal_when_they_hold_the_same_rows_in_any_order(rows, others, random):
    def in_order(rows):
        return sorted(sorted(row.items()) for row in rows)

    assert compare(rows, random.sample(rows, len(rows)))
    assert compare(rows, others).passed == (in_order(rows) == in_order(others))


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ({"orders": [1, 2]}, {"orders": [2, 1]}),
        (Shop([1, 2]), {"orders": [2, 1]}),
        ([Shop([1])], [{"orders": [1]}]),
        (((1, 2), (3, 4)), [[3, 4], [1, 2]]),
        ([1, 2], (2, 1)),
        ({1, 2}, [2, 1]),
        (Pair(1, 2), (1, 2)),
        ([Unhashable(1), Unhashable(2)], [Unhashable(2), Unhashable(1)]),
        ([1], lambda: [1]),
        (70, 70.0),
    ],
)
def test_rows_may_be_held_in_any_kind_of_container(found, expected):
    assert compare(found, expected) == Verdict(True, "the end state is as expected")


@pytest.mark.parametrize(
    ("found", "expected", "reason"),
    [
        (["a", "a"], ["a"], "unexpected row 'a'"),
        ([(1, 2)], [(2, 1)], "missing row [2, 1]; unexpected row [1, 2]"),
        ((1, 2), (2, 1), "found [1, 2], not [2, 1]"),
        (
            [{"l": [1, 2]}],
            [{"l": [2, 1]}],
            "missing row {'l': [2, 1]}; unexpected row {'l': [1, 2]}",
        ),
        (Pair([1, 2], 0), Pair([2, 1], 0), "found [[1, 2], 0], not [[2, 1], 0]"),
        ({"a": {"b": [1]}}, {"a": {"b": []}}, "a.b: found [1], not []"),
        ({"a": 1}, {"b": 1}, "b is missing; a is unexpected"),
        ({"paid": 1}, {"paid": True}, "paid: found 1, not True"),
        ("ab", "ba", "found 'ab', not 'ba'"),
        (None, [], "found None, not []"),
        ([], {}, "found [], not {}"),
        ({}, [], "found {}, not []"),
        ([], [1, 2, 3], "missing row 1; missing row 2; missing row 3"),
        ([], [1, 2, 3, 4], "missing row 1; missing row 2; missing row 3; and 1 more"),
    ],
)
def test_a_difference_is_named(found, expected, reason):
    assert compare(found, expected) == Verdict(False, reason)


def test_unhashable_values_are_told_apart():
    assert not compare([Unhashable(1)], [Unhashable(2)])


def test_cursors_are_read_as_rows():
    with MongoWorld({"t": [{"n": 1}, {"n": 2}]}) as world:
        check = checks.state(lambda w: w.db.t.find({}, {"_id": 0}), [{"n": 2}, {"n": 1}])
        assert check(Run(world=world))
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        assert compare(db.execute("VALUES (1, 2), (3, 4)"), [(3, 4), (1, 2)])
        assert compare(db.execute("VALUES (1, 2)"), []).reason == "unexpected row [1, 2]"


def test_an_expected_generator_serves_every_run():
    check = checks.state(lambda world: world, (n for n in [1]))
    assert [check(Run(world=rows)).passed for rows in ([1], [1], [])] == [True, True, False]


def test_arrays_are_rows_and_a_data_frame_is_refused():
    numpy, pandas = pytest.importorskip("numpy"), pytest.importorskip("pandas")
    assert compare(numpy.array([[1, 2], [3, 4]]), [[3, 4], [1, 2]])
    with pytest.raises(TypeError, match="to_dict"):
        compare(pandas.DataFrame({"a": [1]}), pandas.DataFrame({"a": [2]}))


def test_a_state_check_says_what_it_lacks():
    with pytest.raises(ValueError, match=r"world=box\.catch_up\(\)"):
        checks.state(len, 0)(Run())
    with pytest.raises(TypeError, match="function of the world first"):
        checks.state([], len)
    with pytest.raises(TypeError, match="function of no arguments"):
        checks.state(len, lambda world: 0)


@pytest.mark.parametrize(
    "shape", [lambda row: {"trips": {"R1": row}}, lambda row: {"trips": [row]}, lambda row: [row]]
)
def test_a_list_inside_a_row_keeps_its_order_unless_any_order_names_it(shape):
    found, expected = shape({"legs": ["A-B", "B-C"]}), shape({"legs": ["B-C", "A-B"]})
    assert not compare(found, expected)
    assert not compare(found, expected, any_order="stops")
    assert compare(found, expected, any_order="legs")
    assert compare(found, expected, any_order=["*legs"])
    assert not compare(found, shape({"legs": ["B-C", "A-B", "A-B"]}), any_order="legs")


def shop():
    seed = {"orders": {"A1": {"status": "paid", "total": 30}}, "refunds": [], "funds": 100}
    return ObjectWorld(lambda: copy.deepcopy(seed))


def refunding(cassette, mode, world, watched=True):
    def refund(order):
        world.state["orders"][order]["status"] = "refunded"
        world.state["refunds"].append({"order": order})
        world.state["funds"] -= 30

    with Sandbox(cassette, mode=mode, world=world if watched else None) as box:
        box.wrap(refund, writes=["refund"])("A1")
    return box


@pytest.mark.parametrize("passed", [True, False])
def test_a_check_catches_the_world_up_and_only_if_it_reads_it(cassette, passed):
    refunding(cassette, "record", shop())
    box = refunding(cassette, "replay", world := shop())
    given = {"world": world} if passed else {}
    assert Chain(rules=[checks.called("refund")]).score(box.trace, **given).passed
    assert world.state["funds"] == 100
    chain = Chain(rules=[checks.state(lambda world: world.state["funds"], 70)] * 2)
    assert chain.score(box.trace, **given).passed


def test_a_world_that_the_sandbox_never_had_is_refused_after_replayed_writes(cassette):
    refunding(cassette, "record", shop())
    box = refunding(cassette, "replay", world := shop(), watched=False)
    with pytest.raises(SandboxError, match=r"Sandbox\(\.\.\., world=world\)"):
        checks.state(lambda world: world.state["funds"], 100)(Run(box.trace, world=world))


@pytest.mark.parametrize(
    ("globs", "reason"),
    [
        (["refunds", "orders.status", "funds"], "nothing else changed"),
        (["*unds", "orders"], "nothing else changed"),
        (["refunds.*", "orders.A1.status", "funds"], "nothing else changed"),
        (["refunds", "orders.total", "funds"], "orders['A1'].status changed"),
        (["refunds.order", "orders", "funds"], "refunds was added"),
        (["refunds", "orders"], "funds changed"),
    ],
)
def test_changed_only_names_whatever_else_changed(cassette, globs, reason):
    for mode in "record", "replay":
        verdict = checks.changed_only(*globs)(Run(refunding(cassette, mode, shop()).trace))
        assert verdict == Verdict(reason == "nothing else changed", reason)


def test_what_a_test_arranged_is_no_change():
    world = shop()
    with Sandbox(world=world) as box:
        box.arrange(lambda: world.state.update(funds=5))
    assert checks.changed_only()(Run(box.trace)) == Verdict(True, "nothing changed")
    assert not checks.changed_only()(Run(world=world))


def test_a_world_that_nothing_replayed_or_wrote_to_is_read_as_it_is():
    with Sandbox(world=(world := shop())) as box:
        box.wrap({"pay": lambda: world.state.update(funds=70)}, passthrough="pay")["pay"]()
    assert checks.state(lambda world: world.state["funds"], 70)(Run(box.trace, world=world))


def test_a_list_of_a_runs_steps_is_caught_up_as_its_trace_is(cassette):
    refunding(cassette, "record", shop())
    box = refunding(cassette, "replay", world := shop())
    assert checks.state(lambda world: world.state["funds"], 70)(Run(list(box.trace), world=world))


@pytest.mark.parametrize("row_factory", [None, sqlite3.Row])
def test_a_secret_in_a_cursors_row_is_not_shown(row_factory):
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = row_factory
        check = checks.state(lambda db: db.execute("SELECT 'ann', 'correct-horse' AS password"), [])
        assert "['ann', '~redacted" in str(Chain(rules=[check]).score([], world=db))

"""Random runs against one growing cassette, each compared with the same tools run bare.

The model knows only which calls were made after which writes. From that it says what must be
served, run for real or missed, so a sandbox can't pass by missing or by running everything.

STATE_MACHINE_EXAMPLES=2000 runs that many examples on each world, from a fresh seed. It also
shrinks a failure, which takes minutes.
"""

import os
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

from sandbox import CassetteMiss, Sandbox, WorldDiverged, faults
from sandbox.worlds import MongoWorld, ObjectWorld, SqliteWorld

STOCK = {"cup": 1, "pot": 0}


class ObjectShelf:
    def __init__(self, _folder):
        self.world = ObjectWorld(lambda: {"stock": dict(STOCK), "orders": []})

    def get(self, item):
        return self.world.state["stock"][item]

    def put(self, item, count):
        self.world.state["stock"][item] = count

    def order(self, item):
        self.world.state["orders"].append((str(self.world.uuid()), item))

    def orders(self):
        return list(self.world.state["orders"])

    def drop_orders(self):
        self.world.state["orders"].clear()


class SqliteShelf:
    def __init__(self, folder):
        (folder / "seed.sql").write_text(
            "CREATE TABLE stock (item PRIMARY KEY, count);"
            "CREATE TABLE orders (id INTEGER PRIMARY KEY AUTOINCREMENT, code, item);"
            f"INSERT INTO stock VALUES {', '.join(map(repr, STOCK.items()))};"
        )
        self.world = SqliteWorld(folder / "seed.sql")

    def get(self, item):
        return dict(self._sql("SELECT * FROM stock"))[item]

    def put(self, item, count):
        self._sql("UPDATE stock SET count = ? WHERE item = ?", count, item)

    def order(self, item):
        self._sql("INSERT INTO orders (code, item) VALUES (hex(randomblob(4)), ?)", item)

    def orders(self):
        return self._sql("SELECT * FROM orders")

    def drop_orders(self):
        self._sql("DELETE FROM orders")

    def _sql(self, sql, *values):
        with self.world.connection as db:
            return db.execute(sql, values).fetchall()


class MongoShelf:
    def __init__(self, _folder, uri=None):
        stock = [{"_id": item, "count": count} for item, count in STOCK.items()]
        self.world = MongoWorld({"stock": stock, "orders": []}, uri)

    def get(self, item):
        return {row["_id"]: row["count"] for row in self.world.db.stock.find()}[item]

    def put(self, item, count):
        self.world.db.stock.update_one({"_id": item}, {"$set": {"count": count}})

    def order(self, item):
        self.world.db.orders.insert_one({"item": item})

    def orders(self):
        return list(self.world.db.orders.find())

    def drop_orders(self):
        self.world.db.orders.delete_many({})


class Shop:
    """Only `take` is declared a write, and only `notify` external."""

    def __init__(self, shelf):
        self._shelf = shelf
        self.sent = 0

    def count(self, item):
        return self._shelf.get(item)

    def orders(self, _item):
        return self._shelf.orders()

    def add(self, item):
        self._shelf.put(item, self._shelf.get(item) + 1)
        return "ok"

    def clear(self, item):
        self._shelf.put(item, 0)  # a write only if there was stock

    def take(self, item):
        if not self._shelf.get(item):
            return "Error: none left"
        self._shelf.put(item, self._shelf.get(item) - 1)
        return "ok"

    def order(self, item):
        self._shelf.order(item)
        return self._shelf.orders()[-1]

    def quote(self, _item):
        return self._shelf.world.uuid()

    def get_unread(self, _item):
        orders = self._shelf.orders()
        self._shelf.drop_orders()
        return orders

    def spill(self, item):
        self._shelf.put(item, self._shelf.get(item) + 10)
        raise ValueError(f"spilled {item}")

    def sell(self, item):
        return self.take(item), self.count(item)

    def notify(self, _item):
        self.sent += 1

    def checkout(self, item):
        self.notify(item)
        return self.add(item)


DECLARED = {"take", "sell"}
EXTERNAL = {"notify", "checkout"}
READS = ["count", "orders"]
WRITES = ["add", "clear", "take", "order", "quote", "get_unread", "spill", "sell"]

# Each fault, whether the call behind it is made, and what the agent sees of its true answer.
FAULTS = {
    None: (None, True, lambda answer: answer),
    "error": (faults.error(OSError("down")), False, lambda _: (OSError, ("down",))),
    "empty": (faults.empty([]), False, lambda _: ("returned", [])),
    "lost reply": (faults.error(OSError("lost"), after=True), True, lambda _: (OSError, ("lost",))),
    "rewrite": (
        faults.rewrite(lambda result: [result]),
        True,
        lambda answer: ("returned", [answer[1]]) if answer[0] == "returned" else answer,
    ),
}


@dataclass(frozen=True)
class Move:
    tool: str  # or "catch_up"
    item: str
    fault: str | None


moves = st.lists(
    st.builds(
        Move,
        st.sampled_from(READS * 5 + WRITES * 2 + ["catch_up", *sorted(EXTERNAL)]),
        st.sampled_from(["cup", "cup", "pot", "unknown"]),
        st.sampled_from([None] * 6 + list(FAULTS)),
    ),
    max_size=6,
)
modes = st.sampled_from(["extend"] * 4 + ["replay"] * 2 + ["record", "live"])


def answer_of(tool, item):
    try:
        return "returned", tool(item)
    except (KeyError, ValueError, OSError) as error:
        return type(error), error.args


def contents(shelf):
    return [shelf.get(item) for item in STOCK], shelf.orders(), shelf.world.fingerprint()


class AgentCrashed(Exception):
    pass


class Run:
    """One sandbox, in step with the bare tools and the model of its cassette."""

    def __init__(self, box, shelf, bare, recorded):
        self.box, self.shelf, self.bare, self.recorded = box, shelf, bare, recorded
        self.shop, self.bare_shop = Shop(shelf), Shop(bare)
        self.made = Counter()  # by state and call, as `recorded` is
        self.state = ()
        self.replayed_external = self.unrepeatable = False
        self.numbers = Counter()
        bare.world.reset()
        box.patch(self.shop, writes=["take"], external=["notify"])

    def play(self, move):
        if move.tool == "catch_up":
            return self.check_end_state()
        fault, is_made, seen = FAULTS[move.fault]
        self.numbers[move.tool] += 1
        if fault:
            self.box.inject(move.tool, fault, calls=[self.numbers[move.tool]])
        source = self.expected_source(move) if is_made else "fault"
        tool, steps, sent = getattr(self.shop, move.tool), len(self.box.trace), self.shop.sent
        if source == "miss":
            with pytest.raises(CassetteMiss):
                tool(move.item)
            self.box.errors.clear()
        else:
            truth = self.make_bare(move, source) if is_made else None
            assert answer_of(tool, move.item) == seen(truth)
            assert [step.source for step in self.box.trace[steps:]] == [source]
        assert self.shop.sent - sent == (source == "live" and move.tool in EXTERNAL)
        return None

    def expected_source(self, move):
        call = self.state, move.tool, move.item
        if self.box.mode in ("record", "live"):
            return "live"
        if self.box.mode == "replay" or self.replayed_external:
            return "cassette" if self.recorded[call] else "miss"
        return "cassette" if self.made[call] < self.recorded[call] else "live"

    def make_bare(self, move, source):
        call, before = (self.state, move.tool, move.item), contents(self.bare)
        truth = answer_of(getattr(self.bare_shop, move.tool), move.item)
        changed = contents(self.bare) != before
        if source == "live" or self.made[call] < self.recorded[call]:
            self.made[call] += 1
        if changed or move.tool in DECLARED | EXTERNAL:
            self.state += (call[1:],)
        if source == "cassette" and move.tool in EXTERNAL:
            self.replayed_external = True
            self.unrepeatable |= changed
        return truth

    def check_end_state(self):
        sent = self.shop.sent
        if self.unrepeatable:
            with pytest.raises(WorldDiverged, match="external"):
                self.box.catch_up()
            self.box.errors.clear()
        else:
            self.box.catch_up()
            assert contents(self.shelf) == contents(self.bare)
        assert self.shop.sent == sent


class Machine(RuleBasedStateMachine):
    scripts = Bundle("scripts")

    def __init__(self, cassette, shelf, bare):
        super().__init__()
        self.cassette, self.shelf, self.bare = cassette, shelf, bare
        self.recorded = Counter()
        cassette.unlink(missing_ok=True)

    @initialize(target=scripts, script=moves)
    def first_run(self, script):
        return self.play("extend", script, crash=False)

    @rule(
        target=scripts,
        mode=modes,
        old=scripts,
        keep=st.integers(0, 8),
        new=moves,
        crash=st.booleans(),
    )
    def branch_off(self, mode, old, keep, new, crash):
        return self.play(mode, old[:keep] + new, crash)

    @rule(target=scripts, mode=modes, old=scripts, data=st.data())
    def reorder_repeat_and_skip(self, mode, old, data):
        script = data.draw(st.lists(st.sampled_from(old), max_size=8)) if old else []
        return self.play(mode, script, crash=False)

    @rule(mode=st.sampled_from(["replay", "extend"]), old=scripts)
    def repeat(self, mode, old):
        self.play(mode, old, crash=False)

    def play(self, mode, script, crash):
        before = self.cassette.read_bytes() if self.cassette.exists() else None
        box = Sandbox(self.cassette, mode=mode, world=self.shelf.world)
        run = Run(box, self.shelf, self.bare, self.recorded)
        with suppress(AgentCrashed), box:
            for move in script:
                run.play(move)
            if crash:
                raise AgentCrashed
        run.check_end_state()
        for partial in self.cassette.parent.glob("*.partial"):
            partial.unlink()

        recorded = self.recorded
        if mode == "record" and not crash and run.made:  # one that makes no call keeps the file
            self.recorded = run.made
        elif mode == "extend":
            self.recorded = recorded | run.made
        if self.recorded == recorded and before is not None and (mode != "record" or crash):
            assert self.cassette.read_bytes() == before
        return script


def check_against_bare_tools(make_shelf, examples):
    options = settings(max_examples=examples, stateful_step_count=8, phases=[Phase.generate])
    if more := os.environ.get("STATE_MACHINE_EXAMPLES"):
        options = settings(options, max_examples=int(more), derandomize=False, phases=list(Phase))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shelf, bare = make_shelf(folder), make_shelf(folder)
        with shelf.world, bare.world:
            run_state_machine_as_test(
                lambda: Machine(folder / "calls.jsonl", shelf, bare), settings=options
            )


@pytest.mark.parametrize("make_shelf", [ObjectShelf, SqliteShelf, MongoShelf])
@pytest.mark.filterwarnings("ignore:Tools were wrapped")
def test_every_answer_and_end_state_equals_the_bare_tools(make_shelf):
    check_against_bare_tools(make_shelf, examples=20)

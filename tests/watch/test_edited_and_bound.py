"""Edited tools, other users and changed objects, as a user of a sandbox meets them."""

import functools
import importlib.util
import sqlite3
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError
from sandbox.worlds import ObjectWorld

PRICES = '''
VAT = 20

def with_vat(net):
    return net + net * VAT // 100

def price(count: int) -> int:
    """The price of some bats."""
    return with_vat(count * 100)

def name():
    return "bat"

def dispatch(name, args):
    return TOOLS[name](**args)

TOOLS = {"price": price, "name": name}
'''


@pytest.fixture
def app(tmp_path):
    def load(old="", new=""):
        path = tmp_path / f"checkout{len(list(tmp_path.iterdir()))}" / "prices.py"
        path.parent.mkdir()
        path.write_text(PRICES.replace(old, new) if old else PRICES)
        spec = importlib.util.spec_from_file_location("prices", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return load


def ask(cassette, mode, tool, *args, **options):
    with Sandbox(cassette, mode=mode, **options) as box:
        return box.wrap({"tool": tool}, writes=[])["tool"](*args)


@pytest.mark.parametrize(
    ("old", "new", "part", "now"),
    [
        ("count * 100", "count * 50", "price", 60),
        ("net + net", "net - net", "with_vat", 80),
        ("VAT = 20", "VAT = 25", "VAT", 125),
    ],
)
def test_after_an_edit_replay_misses_and_extend_asks_again(cassette, app, old, new, part, now):
    assert ask(cassette, "record", app().price, 1) == 120
    edited = app(old, new).price
    with pytest.raises(CassetteMiss, match=rf"(?s){part}.*refresh"):
        ask(cassette, "replay", edited, 1)
    assert ask(cassette, "replay", edited, 1, check_code=False) == 120
    assert ask(cassette, "extend", edited, 1) == ask(cassette, "replay", edited, 1) == now


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("The price of some bats.", "What bats cost."),
        ("count: int) -> int:", "\n    count,  # how many\n):"),
        ('"bat"', '"ball"'),
    ],
)
def test_a_new_comment_layout_or_neighbour_still_replays(cassette, app, old, new):
    ask(cassette, "record", app().price, 1)
    assert ask(cassette, "replay", app(old, new).price, 1) == 120


def test_a_stand_in_of_another_name_still_replays(cassette, app):
    def unreachable(count):
        raise AssertionError

    ask(cassette, "record", app().price, 1)
    assert ask(cassette, "replay", unreachable, 1) == 120


def test_behind_a_dispatcher_only_the_edited_tool_misses(cassette, app):
    with Sandbox(cassette, mode="record") as box:
        call = box.wrap_dispatcher(app().dispatch, writes=[])
        call("name", {}), call("price", {"count": 1})
    edited = app("VAT = 20", "VAT = 25").dispatch
    with Sandbox(cassette) as box:
        assert box.wrap_dispatcher(edited, writes=[])("name", {}) == "bat"
    with pytest.raises(CassetteMiss, match="VAT"), Sandbox(cassette) as box:
        box.wrap_dispatcher(edited, writes=[])("price", {"count": 1})


def test_what_a_script_recorded_replays_when_it_is_imported(cassette, app):
    main = f"""
        if __name__ == "__main__":
            from sandbox import Sandbox
            with Sandbox({str(cassette)!r}, mode="record") as box:
                box.wrap({{"tool": price}}, writes=[])["tool"](1)
    """
    script = app("def name", f"{textwrap.dedent(main)}\ndef name")
    subprocess.run([sys.executable, script.__file__], check=True, timeout=60)
    assert ask(cassette, "replay", script.price, 1) == 120
    with pytest.raises(CassetteMiss, match="VAT"):
        ask(cassette, "replay", app("VAT = 20", "VAT = 25").price, 1)


@dataclass
class Account:
    user: str
    db: object = None
    api_key: str = "dummy"
    folder: str = "/nowhere"

    def whoami(self):
        return whoami(self.db, self.api_key, self.folder, self.user)


def whoami(db, api_key, folder, user):
    return db.execute("select ?", [user]).fetchone()[0]


def by_closure(user, db=None, api_key="dummy", folder="/nowhere"):
    return lambda: whoami(db, api_key, folder, user)


def by_partial(user, db=None, api_key="dummy", folder="/nowhere"):
    return functools.partial(whoami, db, api_key, folder, user)


def by_keywords(user, db=None, api_key="dummy", folder="/nowhere"):
    return functools.partial(whoami, db=db, api_key=api_key, folder=folder, user=user)


def by_object(*args):
    return Account(*args).whoami


@pytest.mark.parametrize("make", [by_object, by_closure, by_partial, by_keywords])
def test_another_user_misses_but_no_client_a_dummy_key_or_another_folder_does_not(cassette, make):
    real = sqlite3.connect(":memory:"), "hunter2-hunter2", str(cassette.parent)
    assert ask(cassette, "record", make("ann", *real)) == "ann"
    assert "hunter2" not in cassette.read_text()
    assert ask(cassette, "replay", make("ann")) == "ann"
    with pytest.raises(CassetteMiss, match="user"):
        ask(cassette, "replay", make("bob"))
    assert ask(cassette, "extend", make("bob", *real)) == "bob"
    assert [ask(cassette, "replay", make(user)) for user in ("ann", "bob")] == ["ann", "bob"]


def test_a_partials_keywords_that_format_1_stored_still_match(cassette):
    line = (
        '{"tool":"tool","args":{"db":null,"api_key":"dummy","folder":"/a","user":"ann"},"result":1}'
    )
    cassette.write_text(f'{{"cassette":"tool-sandbox","format":1}}\n{line}\n')
    assert ask(cassette, "replay", by_keywords("ann", folder="/a")) == 1


def test_a_user_who_changes_between_calls_gets_their_own_answer(cassette):
    for mode, users in ("record", ["ann", "bob"]), ("replay", ["bob", "ann"]):
        with Sandbox(cassette, mode=mode) as box:
            account = box.wrap(Account("", sqlite3.connect(":memory:")), writes=[])
            for account.user in users:
                assert account.whoami() == account.user


def test_a_bound_password_still_tells_a_wrong_one_from_the_right_one(cassette):
    password = "correct-horse"

    def login(password_given):
        return password_given == password

    def tool(password):
        return login(password)

    for mode, tries in ("record", ["wrong-horse", password]), ("replay", [password, "wrong-horse"]):
        with Sandbox(cassette, mode=mode) as box:
            assert [box.wrap(tool, writes=[])(one) for one in tries] == [
                one == password for one in tries
            ]
    with pytest.raises(CassetteMiss), Sandbox(cassette) as box:
        box.wrap(tool, writes=[])("other-horse")


def test_a_test_that_counts_real_calls_replays_in_any_order(cassette):
    calls, count, tally = [], 0, {"n": 0}

    def double(number):
        nonlocal count
        calls.append(number)
        count = count + 1
        tally["n"] = tally["n"] + 1
        return 2 * number

    ask(cassette, "record", double, 1)
    double(5)
    assert ask(cassette, "replay", double, 1) == 2
    assert (calls, count, tally) == ([1, 5], 2, {"n": 2})


def test_a_change_to_an_argument_is_replayed(cassette):
    def tidy(order):
        order["items"].sort()
        del order["draft"]

    for mode in "record", "replay":
        items = ["cap", "bat"]
        ask(cassette, mode, tidy, order := {"items": items, "draft": True})
        assert (order, items) == ({"items": ["bat", "cap"]}, ["bat", "cap"])


@dataclass
class Bank:
    funds: int = 100
    unread: list = field(default_factory=lambda: ["hello"])
    hits: int = 0

    def balance(self):
        return self.funds

    def pay(self, amount):
        self.funds -= amount

    def settle(self):
        self.pay(10)

    def read(self):
        unread, self.unread = self.unread, []
        return unread

    def ping(self):
        self.hits += 1
        return "pong"


def test_an_attribute_that_a_replayed_call_left_behind_is_not_read(cassette):
    with Sandbox(cassette, mode="record") as box:
        bank = box.wrap(Bank())
        bank.pay(30)
        assert bank.funds == 70
    with pytest.raises(SandboxError, match="funds"), Sandbox(cassette) as box:  # noqa: PT012
        bank = box.wrap(Bank())
        bank.pay(30)
        assert bank.funds == 70


@pytest.mark.parametrize("world", [None, ObjectWorld(dict)], ids=["no world", "another world"])
def test_a_method_that_changes_its_object_is_a_write_whatever_was_declared(cassette, world):
    def visit(mode, bank):
        with Sandbox(cassette, mode=mode, world=world) as box:
            tools = box.wrap(bank, writes=["pay"])
            return [tools.balance(), tools.settle(), tools.balance(), tools.read(), tools.read()]

    used = Bank()
    assert visit("record", used) == [100, None, 90, ["hello"], []]
    assert visit("replay", Bank()) == visit("replay", used) == [100, None, 90, ["hello"], []]
    with pytest.raises(CassetteMiss, match=r"self\.funds"):
        visit("replay", Bank(funds=500))


def test_a_worlds_attribute_is_read_only_once_it_is_caught_up(cassette):
    world = ObjectWorld(Bank)
    with Sandbox(cassette, mode="record", world=world) as box:
        box.wrap(world.state).pay(30)
    world.reset()
    with Sandbox(cassette, world=world) as box:
        bank = box.wrap(world.state)
        bank.pay(30)
        with pytest.raises(SandboxError, match="catch_up"):
            assert bank.funds == 100
        box.errors.clear()
        box.catch_up()
        assert bank.funds == 70


def test_a_clients_members_are_served(cassette):
    @dataclass
    class Refunds:
        def create(self, amount):
            sent.append(amount)
            return {"refunded": amount}

    class Client:
        def __init__(self):
            self.refunds, self.region = Refunds(), "eu"

        @functools.cached_property
        def v2(self):
            return Client()

        def __getattr__(self, name):
            if name != "ping":
                raise AttributeError(name)
            return lambda: sent.append(name)

    sent = []
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            client = box.wrap(Client(), external=["*.create"])
            assert (client.refunds.create(30), client.region) == ({"refunded": 30}, "eu")
            assert client.v2.refunds.create(5) == {"refunded": 5}
            client.ping()
    assert sent == [30, 5, "ping"]
    assert [step.tool for step in box.trace] == ["refunds.create", "v2.refunds.create", "ping"]


def test_extend_catches_the_object_up(cassette):
    with Sandbox(cassette, mode="record") as box:
        box.wrap(Bank(), writes=[]).pay(30)
    with Sandbox(cassette, mode="extend") as box:
        bank = box.wrap(Bank(), writes=[])
        bank.pay(30)
        assert bank.balance() == 70


def test_an_ignored_counter_leaves_its_call_a_read(cassette):
    for mode, times in ("record", 1), ("replay", 3):
        with Sandbox(cassette, mode=mode) as box:
            bank = box.wrap(Bank(hits=times), writes=["pay"], ignore=["self.hits"])
            assert [bank.ping() for _ in range(times)] == ["pong"] * times

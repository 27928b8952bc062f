"""Which values a tool is bound to, and what a call is seen to change."""

import contextvars
import datetime
import enum
import functools
import sqlite3
import threading
import uuid
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from pydantic import BaseModel

from sandbox import CassetteMiss
from sandbox._codec.ignore import paths
from sandbox._redaction import Redactor
from sandbox._watch.bound import Bindings, differing
from sandbox.worlds import ObjectWorld

CURRENT_USER = contextvars.ContextVar("user")
REGION = "eu"


def bindings(*tools, ignore=(), world=None, redact=()):
    made = Bindings(world, Redactor(redact))
    for tool in tools:
        made.add(getattr(tool, "__name__", "tool"), tool, paths(ignore))
    return made


def values(tool, contexts=None, **options):
    return bindings(tool, **options).values(getattr(tool, "__name__", "tool"), contexts or {})


def touched(made, tool, contexts=None, **args):
    with made.watching(tool.__name__, args, contexts or {}) as seen:
        tool(**args, **contexts or {})
    return seen


@dataclass(slots=True)
class User:
    id: int
    name: str = "ann"


class Scope(BaseModel):
    tenant: str


class Seat(NamedTuple):
    row: int
    side: str


class Role(enum.Enum):
    CLERK = 1


def logged(fn):
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


class Api:
    def __init__(self, user):
        self.user, self.unread = user, 3

    def get(self, path):
        return path, self.user


class Base:
    def greet(self):
        return self.language


class Desk(Base):
    FEE = 5

    def __init__(self):
        self.user, self.language, self.other = "ann", "no", "unread"
        self.api, self.account = Api("bo"), User(7)
        self.settings = {"tenant": "acme", "theme": "dark"}

    def plain(self):
        return self.user.upper(), self.FEE, REGION

    def indirect(self):
        return self._who, self.api.get("/me")

    @property
    def _who(self):
        return self.account.id

    def aliased(self):
        settings = self.settings
        return settings.get("tenant"), settings.get("team")

    @logged
    def decorated(self):
        return name_of(self.account)

    def greet(self):
        return super().greet()

    def dispatch(self, name, args):
        return getattr(self, name)(**args)

    def __call__(self):
        return self.user


def name_of(user):
    return user.name


@pytest.mark.parametrize(
    ("tool", "read"),
    [
        (Desk().plain, {"self.user": "ann"}),
        (Desk().indirect, {"self.account.id": 7, "self.api.user": "bo"}),
        (Desk().aliased, {"self.settings.tenant": "acme", "self.settings.team": None}),
        (Desk().decorated, {"self.account.name": "ann"}),
        (Desk().greet, {"self.language": "no"}),
        (Desk(), {"self.user": "ann"}),
        (functools.partial(Desk.plain, Desk()), {"self.user": "ann"}),
        (functools.partial(name_of, User(1)), {"user.name": "ann"}),
        (functools.partial(lambda db, user: user, None, user=3), {"user": 3}),
        (functools.lru_cache(Desk().plain), {"self.user": "ann"}),
        (name_of, {}),
        (len, {}),
    ],
)
def test_only_what_a_tool_reads_counts(tool, read):
    assert values(tool) == read


class Person:
    team = "red"

    def __init__(self, name):
        self.__name = name

    def __str__(self):
        return self.__name

    def teamed(self):
        return self.team


def with_person(person):
    def local():
        def show(someone):
            return someone

        return show(person)

    people = (person,)
    return [person.__str__, lambda: f"{person}", lambda: Api(person), local, lambda: people[0]]


@pytest.mark.parametrize("way", range(5))
def test_an_object_that_is_handed_to_code_that_is_not_followed_counts_whole(way):
    ann, bob = (values(with_person(Person(name))[way]) for name in ("ann", "bob"))
    assert len(differing(ann, bob)) == 1


def test_a_classs_own_value_counts_until_the_object_has_one():
    made = bindings((person := Person("ann")).teamed)
    assert made.values("teamed", {}) == {"self.team": "red"}
    person.team = "blue"
    assert made.values("teamed", {}) == {"self.team": "blue"}


def test_a_guest_differs_from_a_user():
    def read(user):
        return values(lambda: user.name if user else "guest")

    assert differing(read(User(1)), read(None)) == ["user.name"]


def test_a_function_with_no_source_counts_all_that_it_holds():
    assert values(eval("lambda user: lambda: user.id")(User(7)))["user.id"] == 7


def test_a_dispatcher_reads_what_its_named_tool_does():
    table = {"plain": Desk().plain, "greet": Desk().greet}
    for dispatcher in Desk().dispatch, lambda name, args: table[name](**args):
        made = Bindings(None, Redactor(()))
        made.add("plain", dispatcher, ())
        assert made.values("plain", {}) == {"self.user": "ann"}


@pytest.mark.parametrize(
    ("value", "read"),
    [
        (7, {"value": 7}),
        (None, {"value": None}),
        (("a", 1), {"value": ["a", 1]}),
        (frozenset("ba"), {"value": ["a", "b"]}),
        (Role.CLERK, {"value": "CLERK"}),
        (float("nan"), {"value": "nan"}),
        (uuid.UUID(int=1), {"value": "00000000-0000-0000-0000-000000000001"}),
        (User(7), {"value.id": 7, "value.name": "ann"}),
        (Scope(tenant="acme"), {"value.tenant": "acme"}),
        (Seat(3, "aisle"), {"value.row": 3, "value.side": "aisle"}),
        (["a list"], {}),
        ({"a": "dict"}, {}),
        (threading.Lock(), {}),
        ("/tmp/run-1", {}),
        ("C:\\runs\\1", {}),
        ("shop.db", {}),
        ("postgresql://localhost:5433/shop", {}),
        ("127.0.0.1", {}),
        ("ghp_" + "a1" * 18, {}),
    ],
)
def test_a_closure_counts_by_its_scalars_but_for_places_and_credentials(value, read):
    assert values(lambda: f"{value}") == read


@pytest.mark.parametrize(
    "name", ["api_key", "password", "token", "_secret", "base_url", "db_path", "request_id", "port"]
)
def test_a_dummy_is_left_out_by_its_name(name):
    settings = {name: 8080 if name == "port" else "dummy", "user": "ann"}
    assert values(lambda client: client.get(headers=settings)) == {"settings.user": "ann"}


def test_what_is_long_or_may_be_a_secret_is_kept_as_a_digest():
    def read(text):
        return values(lambda: text)["text"]

    for text in "word " * 100, "9fK2mQ7xLp4vRt8zWc1b":
        assert read(text) == read(text) != read(text + "x")
        assert read(text).startswith("sha256:")


def test_a_field_that_is_named_in_redact_is_not_shown():
    email = "ann@example.com"
    assert "ann" not in str(values(lambda: email, redact=["email"]))


def test_a_table_that_is_read_by_an_argument_is_data():
    stock = {"bat": 5}
    assert values(lambda item: (stock[item], stock.get(item), sorted(stock), len(stock))) == {}


def test_a_missing_client_differs_in_nothing_but_a_missing_user_does():
    def read(api, user):
        return values(lambda: (api.get("/me"), user))

    recorded = read(Api("ann"), "ann")
    assert differing(recorded, read(None, "ann")) == []
    assert differing(recorded, read(sqlite3.connect(":memory:"), None)) == ["user"]
    assert differing(recorded, read(Api("bob"), "ann")) == ["api.user"]


def test_a_context_counts_by_its_parameter_but_for_the_frameworks_ids():
    def tool(ctx, config, client=None):
        settings = (config or {}).get("configurable", {})
        client.ask(config)
        return ctx.deps.id, settings["user"], settings["thread_id"]

    config = {"configurable": {"user": "ann", "thread_id": "t1", "team": 4}}
    assert values(tool, {"ctx": SimpleNamespace(deps=User(7)), "config": config}) == {
        "ctx.deps.id": 7,
        "config.configurable.user": "ann",
        "config.configurable.team": 4,
    }


def test_an_apps_own_thread_counts_unless_it_is_made_up_for_the_run():
    def read(thread_id):
        return values(lambda: thread_id)

    assert (read(5), read(str(uuid.uuid4()))) == ({"thread_id": 5}, {})


def current_user():
    return CURRENT_USER.get()


def test_a_context_variable_counts():
    def look():
        made = bindings(tool := lambda: current_user())
        guest = made.values(tool.__name__, {})
        CURRENT_USER.set("ann")
        return guest, made.values(tool.__name__, {})

    assert contextvars.copy_context().run(look) == ({"CURRENT_USER": None}, {"CURRENT_USER": "ann"})


def test_a_value_that_the_test_sets_between_calls_is_the_current_one():
    made = bindings((desk := Desk()).plain, desk.indirect)
    assert made.values("plain", {}) == {"self.user": "ann"}
    assert made.values("indirect", {})["self.account.id"] == 7
    desk.user, desk.account = "bob", User(8)
    assert made.values("plain", {}) == {"self.user": "bob"}
    assert made.values("indirect", {})["self.account.id"] == 8


@dataclass
class Bank:
    funds: int = 100
    hits: int = 0
    notes: list = field(default_factory=list)
    connection: object = None

    def balance(self):
        self.connection = self.connection or sqlite3.connect(":memory:")
        return self.funds, self.limit

    @functools.cached_property
    def limit(self):
        return 50

    def pay(self, amount):
        self.funds -= amount
        self.hits += 1

    def note(self):
        self.notes.append({"read": False})

    def read(self):
        self.notes[0]["read"] = True


def test_what_real_calls_changed_is_left_out_in_later_runs_too():
    made = bindings((bank := Bank()).balance, bank.pay)
    assert touched(made, bank.balance).bound == {"self.funds": 100}
    assert touched(made, bank.pay, amount=30).bound == {}
    assert "self.funds" not in made.values("balance", {}) | values(bank.balance)
    bank.funds = 5
    assert values(bank.balance)["self.funds"] == 5


def test_a_tests_own_counters_are_neither_bound_nor_a_change():
    count, calls, tally = 0, [], Counter()

    def tool():
        nonlocal count
        count += 1
        tally["tool"] += 1
        calls.append(count)
        return count, len(calls), tally["tool"]

    for _ in range(2):
        seen = touched(bindings(tool), tool)
        assert (seen.bound, seen.own, seen.given) == ({}, [], {})


def test_a_change_to_the_tools_own_data_is_seen_but_not_a_connection_or_a_cache():
    made = bindings((bank := Bank()).balance, bank.pay, bank.note, bank.read)
    assert touched(made, bank.balance).own == []
    assert touched(made, bank.pay, amount=1).own == ["funds", "hits"]
    assert touched(made, bank.note).own == touched(made, bank.read).own == ["notes"]
    assert touched(made, bank.read).own == []


def test_ignore_drops_a_value_from_both():
    bank = Bank()
    assert touched(bindings(bank.pay, ignore=["self.hits"]), bank.pay, amount=0).own == []
    assert values(Desk().indirect, ignore=["self.api"]) == {"self.account.id": 7}


def test_the_objects_can_be_put_back_as_they_were_first_seen_and_then_as_they_are():
    made = bindings((bank := Bank()).pay, bank.note)
    touched(made, bank.pay, amount=1), touched(made, bank.note)
    with made.kept():
        made.restore()
        assert bank == Bank()
    assert bank == Bank(99, 1, [{"read": False}])


def test_looking_runs_none_of_the_users_code():
    class Zone(datetime.tzinfo):
        def utcoffset(self, when):
            raise RuntimeError

    class Lazy(dict):
        def items(self):
            raise RuntimeError

        __iter__ = items

    def tool(given):
        return when, Scope, rows.get("user")

    when, rows = datetime.datetime(2026, 5, 1, tzinfo=Zone()), Lazy(user="ann")
    seen = touched(bindings(tool), tool, given=rows)
    assert seen.bound == {"rows.user": "ann", "when": "2026-05-01 00:00:00"}


def test_a_worlds_state_is_in_neither():
    world = ObjectWorld(lambda: {"bank": Bank()})
    bank = world.state["bank"]
    seen = touched(bindings(bank.pay, world=world), bank.pay, amount=1)
    assert (seen.own, values(Bank().balance)["self.funds"]) == ([], 100)
    assert values(lambda: (bank.funds, world.state["bank"].funds), world=world) == {}


@dataclass
class Deps:
    user: User
    cart: list
    seen: set
    by_id: dict


def deps():
    return Deps(User(7), [{"item": "bat"}], {1}, {1: {"n": 0}, "a.b": 0})


@pytest.mark.parametrize(
    "change",
    [
        lambda deps: setattr(deps.user, "name", "bob"),
        lambda deps: setattr(deps, "user", None),
        lambda deps: setattr(deps, "extra", [1]),
        lambda deps: delattr(deps, "seen"),
        lambda deps: deps.cart.append("ball"),
        lambda deps: deps.cart.insert(0, "ball"),
        lambda deps: deps.cart.pop().clear(),
        lambda deps: deps.cart[0].update(item="cap", count=2),
        lambda deps: (deps.cart[0].pop("item"), deps.cart.append({})),
        lambda deps: deps.seen.add(2),
        lambda deps: deps.by_id[1].update(n=1),
        lambda deps: deps.by_id.update({"a.b": 1}),
    ],
)
@pytest.mark.parametrize("injected", [False, True])
def test_an_edit_is_made_again_in_place_and_can_be_taken_back(change, injected):
    made, real, replayed = bindings(change), deps(), deps()
    cart = replayed.cart
    seen = touched(made, change, {"deps": real}) if injected else touched(made, change, deps=real)
    roots = [{}, {"deps": replayed}][:: 1 if injected else -1]
    before = made.apply(change.__name__, *roots, seen.given)
    assert vars(replayed) == vars(real) != vars(deps())
    assert replayed.cart is cart
    with before.rewound():
        assert replayed == deps()
        change(replayed)
    assert vars(replayed) == vars(real)


def test_a_contexts_value_counts_as_it_was_before_the_call_changed_it():
    def spend(ctx):
        ctx["funds"] = ctx["funds"] - 30

    seen = touched(bindings(spend), spend, {"ctx": {"funds": 100}})
    assert (seen.bound, seen.given) == ({"ctx.funds": 100}, {"ctx.funds": 70})


def test_an_ignored_argument_is_not_watched():
    def tool(log):
        log.append(1)

    assert touched(bindings(tool, ignore=["log"]), tool, log=[]).given == {}


def test_an_edit_of_a_missing_client_is_skipped_but_one_that_does_not_fit_is_a_miss():
    def replay(deps):
        bindings().apply("add", {}, {"ctx": {"deps": deps}}, {"ctx.deps.cart extended": [1]})

    replay(None)
    with pytest.raises(CassetteMiss, match=r"changed ctx\.deps\.cart, which"):
        replay({"cart": "full"})

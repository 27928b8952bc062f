"""Which values a tool is bound to, and what a call is seen to change."""

import contextlib
import contextvars
import datetime
import enum
import functools
import re
import sqlite3
import sys
import threading
import uuid
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlencode

import pytest
from pydantic import BaseModel

from sandbox import CassetteMiss, Sandbox
from sandbox.worlds import ObjectWorld
from tests.watch.calls import WorldAt, lines, scratch_cassette

CURRENT_USER = contextvars.ContextVar("user")
REGION = "eu"


def line_of(tool, *args, ignore=(), **options):
    """What is recorded of one call. An error of the tool's own is an answer like any other."""
    with scratch_cassette() as cassette:
        with Sandbox(cassette, mode="record", **options) as box, contextlib.suppress(LookupError):
            box.wrap({"tool": tool}, ignore=ignore)["tool"](*args)
        return lines(cassette)[0]


def values(tool, *args, **options):
    return line_of(tool, *args, **options).get("bound", {})


def miss(recorded, replayed):
    """Why the recording of one tool is not served to another, if it is not."""
    with scratch_cassette() as cassette:
        try:
            for mode, tool in ("record", recorded), ("replay", replayed):
                with Sandbox(cassette, mode=mode) as box:
                    box.wrap({"tool": tool})["tool"]()
        except CassetteMiss as error:
            assert mode == "replay"
            return str(error).partition("\n")[2]
    return None


def agent_tool(fn):
    """As a framework calls it, with a context that holds `deps`."""
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.test import TestModel

    def tool(ctx: pydantic_ai.RunContext):
        fn(ctx.deps)

    def run(box, deps):
        pydantic_ai.Agent(TestModel(), tools=[box.wrap(tool)]).run_sync("Go.", deps=deps)

    return run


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
        (Desk().aliased, {"self.settings.tenant": "acme"}),
        (Desk().decorated, {"self.account.name": "ann"}),
        (Desk().greet, {"self.language": "no"}),
        (Desk(), {"self.user": "ann"}),
        (functools.partial(Desk.plain, Desk()), {"self.user": "ann"}),
        (functools.partial(name_of, User(1)), {"user.name": "ann"}),
        (functools.partial(lambda db, user: user, None, user=3), {"user": 3}),
        (functools.lru_cache(Desk().plain), {"self.user": "ann"}),
        (lambda: name_of(User(1)), {}),
        (sys.getrecursionlimit, {}),
    ],
)
def test_only_what_a_tool_reads_counts(tool, read):
    assert values(tool) == read


def test_a_key_that_was_missing_counts():
    in_a_team = Desk()
    in_a_team.settings["team"] = "red"
    assert "self.settings.team" in miss(Desk().aliased, in_a_team.aliased)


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

        return f"{show(person)}"

    people = (person,)
    return [
        person.__str__,
        lambda: f"{person}",
        lambda: bool(Api(person)),
        local,
        lambda: len(f"{people[0]}"),
    ]


@pytest.mark.parametrize("way", range(5))
def test_an_object_that_is_handed_to_code_that_is_not_followed_counts_whole(way):
    ann, again, bob = (with_person(Person(name))[way] for name in ("ann", "ann", "bob"))
    assert miss(ann, again) is None
    assert re.search("_Person__name|people", miss(ann, bob))


def test_a_classs_own_value_counts_until_the_object_has_one(cassette):
    with Sandbox(cassette, mode="record") as box:
        teamed = box.wrap((person := Person("ann")).teamed)
        teamed()
        person.team = "blue"
        teamed()
    assert [line["bound"] for line in lines(cassette)] == [
        {"self.team": "red"},
        {"self.team": "blue"},
    ]


def test_a_guest_differs_from_a_user():
    def greeter(user):
        return lambda: user.name if user else "guest"

    assert "user.name" in miss(greeter(User(1)), greeter(None))


def test_a_function_with_no_source_counts_all_that_it_holds():
    assert values(eval("lambda user: lambda: user.id")(User(7)))["user.id"] == 7


def test_a_dispatcher_reads_what_its_named_tool_does(cassette):
    table = {"plain": Desk().plain, "greet": Desk().greet}
    for dispatcher in Desk().dispatch, lambda name, args: table[name](**args):
        with Sandbox(cassette, mode="record") as box:
            box.wrap_dispatcher(dispatcher)("plain", {})
        assert lines(cassette)[0]["bound"] == {"self.user": "ann"}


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
        ("shop.db", {"value": "shop.db"}),
        ("postgresql://localhost:5433/shop", {}),
        ("127.0.0.1", {}),
        (("127.0.0.1", 50751), {}),
        ("ghp_" + "a1" * 18, {}),
    ],
)
def test_a_closure_counts_by_its_scalars_but_for_addresses_and_credentials(value, read):
    assert values(lambda: f"{value}") == read


@pytest.mark.parametrize("name", ["api_key", "password", "token", "_secret", "host", "port"])
def test_a_dummy_is_left_out_by_its_name(name):
    def tool(value, user="ann"):
        settings = {name: value if name == "port" else f"dummy{value}", "user": user}
        return lambda: bool(urlencode(settings))

    assert miss(tool(8080), tool(8081)) is None
    assert "settings" in miss(tool(8080), tool(8080, "bob"))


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
    assert (
        values(lambda item: (stock[item], stock.get(item), sorted(stock), len(stock)), "bat") == {}
    )


def test_a_missing_client_differs_in_nothing_but_a_missing_user_does():
    def tool(api, user):
        return lambda: (api.get("/me"), user)

    recorded = tool(Api("ann"), "ann")
    assert miss(recorded, tool(None, "ann")) is None
    assert " user" in miss(recorded, tool(sqlite3.connect(":memory:"), None))
    assert "api.user" in miss(recorded, tool(Api("bob"), "ann"))


def test_a_context_counts_by_its_parameter_but_for_the_frameworks_ids(cassette):
    tools = pytest.importorskip("langchain_core.tools")
    from langchain_core.runnables import RunnableConfig

    @tools.tool
    def whoami(config: RunnableConfig):
        """Who is asking."""
        settings = (config or {}).get("configurable", {})
        return settings["user"], settings["thread_id"], bool(urlencode(config))

    with Sandbox(cassette, mode="record") as box:
        config = {"configurable": {"user": "ann", "thread_id": "t1", "team": 4}}
        box.wrap(whoami).invoke({}, config)
        agent_tool(lambda deps: deps.id)(box, User(7))
    by_config, by_deps = (line["bound"] for line in lines(cassette))
    assert by_config["config.configurable.user"] == "ann"
    assert by_config["config.configurable.team"] == 4
    assert "thread_id" not in str(by_config)
    assert by_deps == {"ctx.deps.id": 7}


def test_an_apps_own_thread_counts_unless_it_is_made_up_for_the_run():
    def read(thread_id):
        return values(lambda: thread_id)

    assert (read(5), read(str(uuid.uuid4()))) == ({"thread_id": 5}, {})


def current_user():
    return CURRENT_USER.get()


def test_a_context_variable_counts():
    def look():
        guest = values(tool := lambda: current_user() and CURRENT_USER.get() and current_user())
        CURRENT_USER.set("ann")
        return guest, values(tool)

    assert contextvars.copy_context().run(look) == ({"CURRENT_USER": None}, {"CURRENT_USER": "ann"})


def test_a_value_that_the_test_sets_between_calls_is_the_current_one(cassette):
    desk = Desk()
    with Sandbox(cassette, mode="record") as box:
        plain, indirect = box.wrap([desk.plain, desk.indirect])
        plain(), indirect()
        desk.user, desk.account = "bob", User(8)
        plain(), indirect()
    bound = [line["bound"] for line in lines(cassette)]
    assert [each["self.user"] for each in bound[::2]] == ["ann", "bob"]
    assert [each["self.account.id"] for each in bound[1::2]] == [7, 8]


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


def test_what_real_calls_changed_counts_only_in_later_runs(cassette):
    bank = Bank()
    with Sandbox(cassette, mode="record") as box:
        tools = box.wrap(bank)
        tools.balance(), tools.pay(30), tools.balance()
    assert [line.get("bound", {}) for line in lines(cassette)] == [
        {"self.funds": 100},
        {},
        {"self.funds": 100},
    ]
    assert values(bank.balance)["self.funds"] == 70
    bank.funds = 5
    assert values(bank.balance)["self.funds"] == 5


def test_a_tests_own_counters_are_neither_bound_nor_a_change():
    count, calls, tally = 0, [], Counter()

    def tool():
        nonlocal count
        count += 1
        tally["tool"] += 1
        calls.append("tool")

    for _ in range(2):
        assert line_of(tool).keys().isdisjoint({"bound", "own", "edits", "changed"})


def test_a_change_to_the_tools_own_data_is_seen_but_not_a_connection_or_a_cache(cassette):
    with Sandbox(cassette, mode="record") as box:
        bank = box.wrap(Bank())
        bank.balance(), bank.pay(1), bank.note(), bank.read(), bank.read()
    own = [line.get("own") for line in lines(cassette)]
    assert own == [None, ["funds", "hits"], ["notes"], ["notes"], None]


def test_ignore_drops_a_value_from_both():
    assert "own" not in line_of(Bank().pay, 0, ignore=["self.hits"])
    assert values(Desk().indirect, ignore=["self.api"]) == {"self.account.id": 7}


def test_a_refresh_takes_other_paths_from_the_object_as_it_was_and_then_puts_it_back(cassette):
    def run(mode, amount):
        with Sandbox(cassette, mode=mode, world=WorldAt()) as box:
            tools = box.wrap(bank := Bank())
            tools.pay(amount), tools.note()
            return bank, tools.balance()

    run("extend", 30), run("extend", 1)
    bank, _ = run("refresh", 1)
    assert (bank.funds, bank.hits, bank.notes) == (99, 1, [{"read": False}])
    assert run("replay", 30)[1] == (70, 50)


def test_looking_runs_none_of_the_users_code():
    class Zone(datetime.tzinfo):
        def utcoffset(self, when):
            raise RuntimeError

    class Lazy(dict):
        def items(self):
            raise RuntimeError

        __iter__ = items

    def tool(looks):
        return looks and (when, Scope, rows.get("user"))

    when, rows = datetime.datetime(2026, 5, 1, tzinfo=Zone()), Lazy(user="ann")
    assert values(tool, False) == {"when": "2026-05-01 00:00:00"}


def test_a_worlds_state_is_in_neither():
    world = ObjectWorld(lambda: {"bank": Bank()})
    bank = world.state["bank"]
    assert "own" not in line_of(bank.pay, 1, world=world)
    assert values(Bank().balance)["self.funds"] == 100
    assert values(lambda: (bank.funds, world.state["bank"].funds), world=world) == {}


@dataclass
class Deps:
    user: User
    cart: list
    seen: set
    by_id: dict


def fresh():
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
def test_an_edit_is_made_again_in_place_and_is_taken_back_to_catch_up(change, injected, cassette):
    def tool(deps):
        world.writes += 1
        began.append(deps == fresh())
        change(deps)

    def run(mode, deps):
        with Sandbox(cassette, mode=mode, world=world) as box:
            agent_tool(tool)(box, deps) if injected else box.wrap(tool)(deps)
        return box

    world, began, real, replayed = WorldAt(), [], fresh(), fresh()
    cart = replayed.cart
    run("record", real)
    box = run("replay", replayed)
    assert vars(replayed) == vars(real) != vars(fresh())
    assert replayed.cart is cart
    box.catch_up()
    assert began == [True, True]
    assert vars(replayed) == vars(real)


def test_a_contexts_value_counts_as_it_was_before_the_call_changed_it(cassette):
    def spend(deps):
        deps["funds"] = deps["funds"] - 30

    with Sandbox(cassette, mode="record") as box:
        agent_tool(spend)(box, {"funds": 100})
    [line] = lines(cassette)
    assert (line["bound"], line["edits"]) == ({"ctx.deps.funds": 100}, {"ctx.deps.funds": 70})


def test_an_ignored_argument_is_not_watched():
    assert "edits" not in line_of(lambda log: log.append(1), [], ignore=["log"])


def test_an_edit_of_a_missing_client_is_skipped_but_one_that_does_not_fit_is_a_miss(cassette):
    def run(mode, deps):
        with Sandbox(cassette, mode=mode) as box:
            agent_tool(lambda deps: deps["cart"].append(1))(box, deps)

    run("record", {"cart": []})
    run("replay", None)
    with pytest.raises(CassetteMiss, match=r"changed ctx\.deps\.cart, which"):
        run("replay", {"cart": "full"})
